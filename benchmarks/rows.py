"""Loaders whose rows take Python code to make.

Processes: each row is a text of 200 words, which a tokenizer written in Python cuts into word
pieces. Every contender shuffles and makes batches of 64. The rate is taken from the tenth batch of
an epoch to its last, and the time to the first batch is given beside it. PyTorch forks its workers;
jaxlayers and Grain start new interpreters, which import their libraries again.

Epochs: the usual loop, a shuffled epoch of 640 JPEGs and then a validation pass over 128, each with
a loader of its own with two worker processes. A row is decoded from 500 x 375 pixels, cropped at
random and resized to 224 x 224. PyTorch's workers are persistent. The first epoch includes starting
the workers.

Further details:

The leak check runs 200 shorter epochs, and leaves every other one after one batch.

Packing: rows of token ids have log-normal lengths, cut at the bin's length, and come from a list in
memory through each library's own loader. Grain's `FirstFitPackIterDataset` is timed with as many
open bins as a batch has, and with 1,000, which packs tighter. Fullness is tokens over the room in
all batches, the last one too.

Subsets and mixtures: whole shuffled epochs, put on the device. The subset is nine rows in ten, at
random, and the mixture takes 70% from one half of the array and 30% from the other. The Parquet
file has 16 float32 columns, and is large enough to be read in blocks. NumPy cannot gather from two
arrays in one call, so a mixture copies the smaller share twice, or large rows one by one.
"""

import random
import statistics
import tempfile
import threading
import time
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import jaxlayers as jl
from benchmarks.harness import argument_parser, interleave, report

PARTS = ("processes", "epochs", "leaks", "pack", "choosing")
WARM_BATCHES = 10
SYLLABLES = [a + b for a in "bdfgklmnprst" for b in "aeiou"]
PIECES = {piece: i for i, piece in enumerate([*SYLLABLES, *(a + "na" for a in SYLLABLES)])}


def tokenize(text):
    """Takes the longest known piece from the front of each word, again and again."""
    ids = []
    for word in text.split():
        start = 0
        while start < len(word):
            end = len(word)
            while word[start:end] not in PIECES:
                end -= 1
            ids.append(PIECES[word[start:end]])
            start = end
    return np.array(ids[:512] + [0] * (512 - len(ids)), np.int32)


class Tokenized:
    def __init__(self, texts):
        self.texts = texts

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, row):
        return tokenize(self.texts[row])


def processes(batches, rounds):
    import grain
    import torch

    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(SYLLABLES, n)) for n in rng.integers(1, 7, 5000)]
    texts = [" ".join(words[i] for i in rng.integers(5000, size=200)) for _ in range(1024)]
    texts = (texts * batches)[: 64 * batches]
    ours = partial(jl.DataLoader, texts, 64, row_transform=lambda text, rng: tokenize(text))
    theirs = grain.MapDataset.source(texts).shuffle(seed=0).map(tokenize).batch(64)
    loaders = {
        "jaxlayers, 1 thread": ours(workers=1),
        "jaxlayers, 2 processes": ours(workers=2, processes=True),
        "PyTorch, 2 workers": torch.utils.data.DataLoader(
            Tokenized(texts), 64, shuffle=True, num_workers=2
        ),
        "Grain, 2 processes": theirs.to_iter_dataset(grain.ReadOptions(0, 0)).mp_prefetch(
            grain.MultiprocessingOptions(num_workers=2, per_worker_buffer_size=4)
        ),
    }
    runs = {name: [] for name in loaders}
    for _ in range(rounds):
        for name in rng.permutation(list(loaders)):
            start = time.perf_counter()
            times = [time.perf_counter() - start for _ in loaders[name]]
            rate = 64 * (batches - WARM_BATCHES) / (times[-1] - times[WARM_BATCHES - 1])
            runs[name].append((rate, times[0]))
            if isinstance(loaders[name], jl.DataLoader):
                loaders[name].close()  # So that every round includes the start, as the others' do.
    medians = {name: [*map(statistics.median, zip(*x, strict=True))] for name, x in runs.items()}
    return [
        {
            "loader": name,
            "rows a second": rate,
            "times one thread": rate / medians["jaxlayers, 1 thread"][0],
            "seconds to the first batch": start,
        }
        for name, (rate, start) in medians.items()
    ]


class Photos:
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, row):
        from PIL import Image

        left, top = random.randrange(200), random.randrange(75)
        with Image.open(self.paths[row]) as photo:
            crop = photo.resize((224, 224), Image.BILINEAR, (left, top, left + 300, top + 300))
        return np.array(crop), row % 10


def write_photos(folder, count):
    from PIL import Image

    rng = np.random.default_rng(0)
    paths = [f"{folder}/{index}.jpg" for index in range(count)]
    for path in paths:
        coarse = Image.fromarray(rng.integers(0, 256, (47, 63, 3), np.uint8))
        coarse.resize((500, 375), Image.BILINEAR).save(path, quality=90)
    return paths


def epochs(train, validation, rounds):
    import torch

    ours = partial(jl.DataLoader, batch_size=32, last_batch="keep", workers=2, processes=True)
    theirs = partial(
        torch.utils.data.DataLoader, batch_size=32, num_workers=2, persistent_workers=True
    )

    def epoch(*loaders):
        assert sum(len(images) for x in loaders for images, _ in x) == len(train) + len(validation)

    loops = {
        name: partial(epoch, make(train, shuffle=True), make(validation, shuffle=False))
        for name, make in {"PyTorch": theirs, "jaxlayers": ours}.items()
    }
    first = {}
    for name, loop in loops.items():
        start = time.perf_counter()
        loop()
        first[name] = time.perf_counter() - start
    later = interleave(loops, rounds)
    return [
        {
            "loader": name,
            "first epoch, seconds": first[name],
            "later epochs, seconds": later[name],
            "times PyTorch's speed": later["PyTorch"] / later[name],
        }
        for name in reversed(loops)
    ]


def leaks(photos, count):
    here = psutil.Process()
    others = set(here.children())

    def usage(when):
        time.sleep(0.2)  # The threads of an epoch that was left early take a moment to end.
        workers = set(here.children()) - others
        return {
            "after": when,
            "training process, MB": here.memory_info().rss / 1e6,
            "workers, MB": sum(worker.memory_info().rss for worker in workers) / 1e6,
            "workers": len(workers),
            "threads": threading.active_count(),
            "open files": sum(process.num_fds() for process in (here, *workers)),
        }

    rows = [usage("no epoch")]
    loader = jl.DataLoader(photos, 4, workers=2, processes=True)
    for epoch in range(1, count + 1):
        for _ in loader:
            if epoch % 2:
                break
        if epoch in (count // 20, count // 2, count):
            rows.append(usage(f"{epoch} epochs"))
    del loader
    return [*rows, usage("dropping the loader")]


def packing(count, median, length, bins, rounds):
    import grain

    rng = np.random.default_rng(0)
    sizes = rng.lognormal(np.log(median), 0.9, count).astype(int).clip(1, length)
    rows = [{"x": rng.integers(1, 50_000, n, np.int32)} for n in sizes]

    def grain_with(open_bins):
        dataset = grain.MapDataset.source(rows).to_iter_dataset(grain.ReadOptions(0, 0))
        return grain.experimental.FirstFitPackIterDataset(
            dataset, length_struct={"x": length}, num_packing_bins=open_bins, shuffle_bins=False
        ).batch(bins)

    loader = jl.DataLoader(rows, 256, shuffle=False, collate=list, last_batch="keep")
    packers = {
        "jaxlayers": lambda: jl.pack(loader, length, bins),
        f"Grain, {bins} open bins": lambda: grain_with(bins),
        "Grain, 1,000 open bins": lambda: grain_with(1000),
    }
    batches = {}

    def run(name):
        batches[name] = sum(1 for _ in packers[name]())

    seconds = interleave({name: partial(run, name) for name in packers}, rounds)
    return [
        {
            "workload": f"median {median} tokens, {bins} bins of {length:,}",
            "packer": name,
            "million tokens a second": int(sizes.sum()) / seconds[name] / 1e6,
            "% full": f"{100 * sizes.sum() / (batches[name] * bins * length):.1f}",
        }
        for name in packers
    ]


def rates(sources, batch_size, epochs, rounds):
    def run(source):
        loader = jl.DataLoader(source, batch_size, epochs=epochs)
        return deque(jl.prefetch_to_device(loader), maxlen=1).pop()

    seconds = interleave({name: partial(run, x) for name, x in sources.items()}, rounds)
    return {
        name: epochs * (len(source) // batch_size * batch_size) / seconds[name] / 1e6
        for name, source in sources.items()
    }


def arrays(shape, dtype, batch_size, epochs, rounds):
    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, shape, np.uint8).astype(dtype)
    sources = {
        "plain": data,
        "subset": jl.subset(data, rng.random(len(data)) < 0.9),
        "mix": jl.mix(np.split(data, 2), [0.7, 0.3]),
    }
    rate = rates(sources, batch_size, epochs, rounds)
    return {
        "workload": f"{' x '.join(f'{n:,}' for n in shape)} {data.dtype}, batch {batch_size:,}",
        "plain, million rows a second": rate["plain"],
        "subset / plain": rate["subset"] / rate["plain"],
        "mix / plain": rate["mix"] / rate["plain"],
    }


def folds(rows, rounds):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "events.parquet"
        table = pa.table({f"x{i}": rng.random(rows, np.float32) for i in range(16)})
        pq.write_table(table, path, row_group_size=250_000, use_dictionary=False)
        source = jl.from_parquet(path)
        sources = {
            "a 90% split": jl.split(source, [0.9, 0.1])[0],
            "nine folds of ten": jl.subset(source, rng.integers(10, size=rows) != 3),
        }
        rate = rates(sources, 4096, 1, rounds)
    return [
        {"source": name, "million rows a second": x, "times the split": x / rate["a 90% split"]}
        for name, x in rate.items()
    ]


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    args = parser.parse_args()
    shrink, few, many = (20, 1, 1) if args.small else (1, 3, 9)
    tables = {}
    if "processes" in args.only:
        tables["A tokenizer in Python"] = processes(12 if args.small else 80, few)
    with tempfile.TemporaryDirectory() as folder:
        if "epochs" in args.only:
            paths = write_photos(folder, 768 // shrink)
            train, validation = Photos(paths[128 // shrink :]), Photos(paths[: 128 // shrink])
            tables["An epoch of JPEGs, and validation"] = epochs(train, validation, 2 * few + 1)
        if "leaks" in args.only:
            tables["Many epochs"] = leaks(Photos(write_photos(folder, 24)), 200 // shrink)
    if "pack" in args.only:
        tables["Packing"] = [
            *packing(12_000 // shrink, 300, 2048, 32, few),
            *packing(12_000 // shrink, 40, 512, 8, few),
        ]
    if "choosing" in args.only:
        tables["Subsets and mixtures of arrays"] = [
            arrays((60_000 // shrink, 28, 28), np.uint8, 128, 5, many),
            arrays((1_000_000 // shrink, 28), np.float32, 1024, 2, many),
            arrays((2560 // shrink, 224, 224, 3), np.uint8, 64, 2, many),
        ]
        tables["Folds of a Parquet file of 5,000,000 rows"] = folds(5_000_000 // shrink, many)
    report(tables, args.json)


if __name__ == "__main__":
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # Grain's processes read absl's flags.
    main()
