"""Shuffled epochs over files larger than the memory that the loader may use.

The files hold 28 float32 columns of random numbers, written with each library's defaults (Snappy
for Parquet, zlib for ROOT). Each timing is one epoch of NumPy batches of 1,024 rows in a fresh
process, whose peak resident size includes Python, JAX and the library. The library reads the same
files unshuffled, a row group or cluster at a time, into NumPy columns. Time on the disk can hide
the cost of the shuffle, so a second table repeats two of the files, from the page cache. The class
shares come from a signal file concatenated to a background four times its size. The virtual source
computes each of its billion rows from the row's number.

Shuffled Parquet comes near the library only where reading the files takes much of the library's
time, so expect a wider gap on fast storage. From the cache it is well behind: gathering each column
in shuffled order costs about as much as pyarrow's decoding.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import jaxlayers as jl
from benchmarks.harness import argument_parser, interleave, report

MB = 1e6
COLUMNS = 28
FILES = 10
GROUP_ROWS = 1 << 17
# name: suffix, rows in a row group or cluster (the larger is pyarrow's default)
LAYOUTS = {
    "Parquet, 15 MB row groups": ("parquet", GROUP_ROWS),
    "Parquet, 117 MB row groups": ("parquet", 8 * GROUP_ROWS),
    "ROOT, 15 MB clusters": ("root", GROUP_ROWS),
}


def write(folder, suffix, group_rows, file_rows):
    import pyarrow as pa
    import pyarrow.parquet as pq
    import uproot

    paths = [folder / f"{group_rows}-{file_rows}-{i}.{suffix}" for i in range(FILES)]
    for seed, path in enumerate(paths):
        if path.exists():
            continue
        rng = np.random.default_rng(seed)
        data = {f"x{i}": rng.standard_normal(file_rows, np.float32) for i in range(COLUMNS)}
        unfinished = path.with_suffix(".partial")
        if suffix == "parquet":
            pq.write_table(pa.table(data), unfinished, row_group_size=group_rows)
        else:
            with uproot.recreate(unfinished) as file:
                tree = file.mktree("events", dict.fromkeys(data, np.float32))
                for start in range(0, file_rows, group_rows):
                    tree.extend({k: v[start : start + group_rows] for k, v in data.items()})
        unfinished.rename(path)
    return paths


def open_source(paths):
    return (
        jl.from_root(paths, "events") if str(paths[0]).endswith("root") else jl.from_parquet(paths)
    )


def epoch_of_ours(paths):
    return sum(len(batch["x0"]) for batch in jl.DataLoader(open_source(paths), 1024))


def epoch_of_training_split(paths):
    train, _ = jl.split(jl.concatenate([open_source([p]) for p in paths]), [0.9, 0.1])
    return sum(len(batch["x0"]) for batch in jl.DataLoader(train, 1024))


def epoch_of_library(paths):
    import pyarrow.parquet as pq
    import uproot

    rows = 0
    for path in paths:
        if path.endswith("root"):
            with uproot.open(path, array_cache=None) as file:
                for columns in file["events"].iterate(step_size=GROUP_ROWS, library="np"):
                    rows += len(columns["x0"])
        else:
            with pq.ParquetFile(path) as file:
                for group in range(file.num_row_groups):
                    columns = [column.to_numpy() for column in file.read_row_group(group).columns]
                    rows += len(columns[0])
    return rows


def measure(function, paths):
    """Runs in the fresh process."""
    for library in ("pyarrow.parquet", "pandas") if paths[0].endswith("parquet") else ("uproot",):
        __import__(library)  # pyarrow imports pandas on first use.
    start = time.perf_counter()
    rows = globals()[function](paths)
    seconds = time.perf_counter() - start
    # Unlike `getrusage`, this does not count the parent's memory from before `exec`.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    print(json.dumps([rows / seconds, int(status["VmHWM"].split()[0]) * 1024 / MB]))


def in_fresh_process(function, paths):
    code = "import sys, benchmarks.files as b; b.measure(sys.argv[1], sys.argv[2:])"
    command = [sys.executable, "-c", code, function.__name__, *map(str, paths)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def epochs(name, paths, rounds):
    runs = {epoch_of_library: [], epoch_of_ours: [], epoch_of_training_split: []}
    for path in paths:
        path.read_bytes()  # So that the first contender does not pay for the disk.
    for _ in range(rounds):
        for function, results in runs.items():
            results.append(in_fresh_process(function, paths))
    library, ours, train = (statistics.median(r for r, _ in each) for each in runs.values())
    return {
        "files": name,
        "timings, count": rounds,
        "GB on disk": sum(path.stat().st_size for path in paths) / 1e9,
        "library, million rows a second": library / 1e6,
        "jaxlayers shuffled, million rows a second": ours / 1e6,
        "jaxlayers / library": ours / library,
        "jaxlayers after concatenate and split / library": train / library,
        "peak MB": max(peak for _, peak in runs[epoch_of_ours]),
        "peak MB for a tenth of the rows": in_fresh_process(epoch_of_ours, paths[:1])[1],
    }


def cached_epochs(name, paths):
    contenders = {"library": epoch_of_library, "jaxlayers": epoch_of_ours}
    some = list(map(str, paths[:2]))
    seconds = interleave({who: partial(f, some) for who, f in contenders.items()}, 3)
    rates = {who: len(open_source(some)) / value / 1e6 for who, value in seconds.items()}
    return {
        "files": name,
        **{f"{who}, million rows a second": rate for who, rate in rates.items()},
        "jaxlayers / library": rates["jaxlayers"] / rates["library"],
    }


def class_shares(name, paths):
    sources = [open_source(paths[:1]), open_source(paths[1:5])]
    loader = jl.DataLoader(jl.concatenate(sources, labels=[1, 0]), 256)
    shares = np.array([batch["label"].mean() for batch in loader])
    tenths = [part.mean() for part in np.array_split(shares, 10)]
    return {
        "files": name,
        "true share of rows": 0.2,
        "share in the lowest tenth of the epoch": min(tenths),
        "share in the highest tenth": max(tenths),
        "share in the lowest batch": shares.min(),
        "share in the highest batch": shares.max(),
        "deviation of the share over batches": shares.std(),
        "deviation of the share in a perfect shuffle": (0.2 * 0.8 / 256) ** 0.5,
    }


class Virtual:
    def __len__(self):
        return 10**9

    def __getitem__(self, row):
        return {"row": row, "x": np.full(COLUMNS, row, np.float32)}


def billion_rows():
    table = []
    for name, place in {"first batch": None, "resume at epoch 7, 90%": 3_515_625}.items():
        before = psutil.Process().memory_info().rss
        start = time.perf_counter()
        batches = iter(jl.DataLoader(Virtual(), 256, epochs=10))
        if place is not None:
            batches.set_state(batches.get_state() | {"epoch": 7, "batch": place})
        next(batches)
        seconds = time.perf_counter() - start
        grown = (psutil.Process().memory_info().rss - before) / MB
        batches.close()
        table.append({"action": name, "ms": 1e3 * seconds, "growth MB": grown})
    return table


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--folder", type=Path, help="keep the 15 GB of files here for another run")
    parser.add_argument("--write-only", action="store_true", help="only fill the folder")
    parser.add_argument("--rounds", type=int, default=3, help="timings of each contender")
    parser.add_argument("--only", default="", help="only the files whose name holds this")
    args = parser.parse_args()
    virtual = billion_rows()
    speeds, cached, shares = [], [], []
    with tempfile.TemporaryDirectory() as temporary:
        for name, (suffix, group_rows) in LAYOUTS.items():
            if args.only in name:
                file_rows = 2000 if args.small else 28 * GROUP_ROWS
                paths = write(args.folder or Path(temporary), suffix, group_rows, file_rows)
                if not args.write_only:
                    speeds.append(epochs(name, paths, 1 if args.small else args.rounds))
                    cached.append(cached_epochs(name, paths))
                    shares.append(class_shares(name, paths))
    if not args.write_only:
        tables = {
            "A shuffled epoch beside the library's unshuffled read": speeds,
            "Two cached files, in a warm process": cached,
            "The share of signal in batches of 256": shares,
            "A virtual source of a billion rows": virtual,
        }
        report(tables, args.json)


if __name__ == "__main__":
    main()
