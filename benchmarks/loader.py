"""Shuffled rows a second from arrays in memory, delivered as device arrays.

Every contender shuffles the same array anew, cuts it into full batches and puts each on the device;
a timing covers whole epochs from the creation of the iterator, and ends when the last batch is
ready. PyTorch's workers are persistent. Grain and PyTorch fetch row by row, so their timings stop
after a fixed number of batches.

The bare gather copies the same rows into one buffer and delivers nothing. Batches of large images
are bound by that copy, which two threads make no faster than one on this machine. Each new iterator
takes a few milliseconds to start its threads and its first batch, and `epochs=n` avoids that.

Further details:

The overlap test has a source and a step that each sleep 5 ms. The memory test follows the resident
size over many epochs, and while the consumer stalls.
"""

import gc
import itertools
import time
from collections import deque

import jax
import numpy as np
import psutil

import jaxlayers as jl
from benchmarks.harness import argument_parser, interleave, report

MB = 1e6
# name: shape, dtype, batch size, epochs in a timing, batches for the row-by-row loaders
WORKLOADS = {
    "60,000 x 28 x 28 uint8, batch 128": ((60_000, 28, 28), np.uint8, 128, 5, 60),
    "1,000,000 x 28 float32, batch 1,024": ((1_000_000, 28), np.float32, 1024, 2, 12),
    "4,096 x 224 x 224 x 3 uint8, batch 64": ((4096, 224, 224, 3), np.uint8, 64, 2, 24),
}


def drain(batches):
    return deque(batches, maxlen=1).pop()


def ours_and_hand_loop(data, batch_size, epochs):
    loader, run = jl.DataLoader(data, batch_size), jl.DataLoader(data, batch_size, epochs=epochs)
    rng = np.random.default_rng(0)

    def hand_loop():
        order = rng.permutation(len(data))
        for start in range(0, len(data) - batch_size + 1, batch_size):
            yield jax.device_put(data.take(order[start : start + batch_size], axis=0))

    order = rng.permutation(len(data))[: len(loader) * batch_size].reshape(-1, batch_size)
    buffer = data[:batch_size].copy()

    def bare_gather():
        for rows in order:
            data.take(rows, axis=0, out=buffer, mode="wrap")

    return {
        "jaxlayers": lambda: drain(jl.prefetch_to_device(run)),
        "jaxlayers, a new iterator each epoch": lambda: [
            drain(jl.prefetch_to_device(loader)) for _ in range(epochs)
        ],
        "hand loop": lambda: [drain(hand_loop()) for _ in range(epochs)],
        "bare gather": lambda: [bare_gather() for _ in range(epochs)],
    }


def row_by_row_peers(data, batch_size, batches):
    import grain
    import torch

    def run(iterable, to_numpy=np.asarray):
        return lambda: drain(
            jax.device_put(to_numpy(b)) for b in itertools.islice(iterable, batches)
        )

    def pytorch(workers):
        # An epoch of just the timed batches, so that the workers read no further.
        dataset = torch.utils.data.TensorDataset(torch.from_numpy(data))
        sampler = torch.utils.data.SubsetRandomSampler(
            torch.randperm(len(data))[: batches * batch_size].tolist()
        )
        loader = torch.utils.data.DataLoader(
            dataset,
            batch_size,
            sampler=sampler,
            num_workers=workers,
            persistent_workers=workers > 0,
        )
        return run(loader, lambda batch: batch[0].numpy())

    def grain_with(threads):
        dataset = grain.MapDataset.source(data).shuffle(seed=0).batch(batch_size)[:batches]
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        return run(dataset.to_iter_dataset(options))

    return {
        "PyTorch": pytorch(0),
        "PyTorch, 2 workers": pytorch(2),
        "Grain": grain_with(0),
        "Grain, 2 threads": grain_with(2),
    }


def jax_dataloader(data, batch_size, epochs):
    import jax_dataloader as jdl

    loader = jdl.DataLoader(jdl.ArrayDataset(data), "jax", batch_size, shuffle=True, drop_last=True)
    return lambda: [drain(jax.device_put(batch[0]) for batch in loader) for _ in range(epochs)]


def speed(small, peers, rounds):
    table = []
    for name, (shape, dtype, batch_size, epochs, few) in WORKLOADS.items():
        if small:
            shape, few = (4 * batch_size, *shape[1:]), 2
        data = np.random.default_rng(0).integers(0, 256, shape, np.uint8).astype(dtype, copy=False)
        contenders = ours_and_hand_loop(data, batch_size, epochs)
        if peers:
            contenders["jax-dataloader"] = jax_dataloader(data, batch_size, epochs)
        rows = dict.fromkeys(contenders, epochs * (len(data) // batch_size) * batch_size)
        if peers:
            contenders |= row_by_row_peers(data, batch_size, few)
        seconds = interleave(contenders, rounds)
        rates = {who: rows.get(who, few * batch_size) / seconds[who] / 1e3 for who in contenders}
        ratio = rates["jaxlayers"] / rates["hand loop"]
        rates = {f"{who}, thousand rows/s": rate for who, rate in rates.items()}
        table.append({"workload": name, **rates, "jaxlayers / hand loop": ratio})
    return table


def overlap(steps, rounds):
    from flax import jax_utils

    batch = np.zeros((1, 128, 28, 28), np.uint8)  # Flax wants a first axis of devices.

    def source():
        for _ in range(steps):
            time.sleep(0.005)
            yield batch

    def train(batches):
        for _ in batches:
            time.sleep(0.005)

    seconds = interleave(
        {
            "the step alone": lambda: train(range(steps)),
            "jaxlayers": lambda: train(jl.prefetch_to_device(source())),
            "flax.jax_utils": lambda: train(jax_utils.prefetch_to_device(source(), 2)),
            "no prefetch": lambda: train(map(jax.device_put, source())),
        },
        rounds,
    )
    alone = seconds["the step alone"]
    return [
        {"input": name, "ms a step": 1e3 * value / steps, "times the step alone": value / alone}
        for name, value in seconds.items()
    ]


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss / MB


def memory_over_epochs(rows, epochs):
    loader = jl.DataLoader(np.ones((rows, 28, 28), np.uint8), 128)
    sizes = []
    for _ in range(epochs):
        drain(jl.prefetch_to_device(loader))
        sizes.append(psutil.Process().memory_info().rss / MB)
    fifths = np.array_split(np.arange(epochs), 5)
    return [
        {
            "epochs": f"{part[0] + 1} to {part[-1] + 1}",
            "most resident MB": max(sizes[i] for i in part),
        }
        for part in fifths
    ]


def memory_when_stalled(row_bytes):
    # Batches this large get pages of their own from the allocator, so the resident size is exact.
    data = np.ones((1024, row_bytes), np.uint8)
    table = []
    for read_ahead, size in ((1, 1), (4, 2), (8, 4)):
        before = resident()
        loader = jl.DataLoader(data, 256, epochs=None, read_ahead=read_ahead)
        with jl.prefetch_to_device(loader, size):
            time.sleep(0.7)
            held = (resident() - before) / (256 * row_bytes / MB)
        table.append(
            {
                "read_ahead, batches": read_ahead,
                "size, batches": size,
                "batches allowed": read_ahead + size,
                "batches held": held,
            }
        )
    return table


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--no-peers", action="store_true", help="only the hand loop's speed beside")
    args = parser.parse_args()
    small = args.small
    tables = {}
    if not args.no_peers:  # First, while the heap is not yet full of the peers' freed memory.
        tables["Batches in memory while the consumer stalls"] = memory_when_stalled(
            1000 if small else 150_000
        )
        tables["Memory over epochs of 60,000 x 28 x 28 uint8"] = memory_over_epochs(
            *((512, 5) if small else (60_000, 100))
        )
        tables["A source and a step of 5 ms each"] = overlap(*((5, 1) if small else (100, 3)))
    speeds = speed(small, not args.no_peers, 1 if small else 7)
    report(
        {"Shuffled rows, delivered to the device": speeds, **dict(reversed(tables.items()))},
        args.json,
    )


if __name__ == "__main__":
    main()
