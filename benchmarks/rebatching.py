"""Rows a second through RebatchingQueue and rebatch.

Two producer threads put in blocks of 1,000 x 64 float32, and one consumer takes 250 rows at a time.
The ceiling is one thread that copies each block once whole and once in slices of 250, as any queue
that copies on the way in and out must. The usual alternative, a queue.Queue of rows with np.stack,
gets a fiftieth of the blocks because it is slow. Thread start-up is included.

The queue stays far below that ceiling, whose copies never leave one core's cache and take about as
long as a call's own Python code. `rebatch` has no threads, and copies each row only once.
"""

import functools
import queue
import threading

import numpy as np

from benchmarks.harness import argument_parser, interleave, report
from jaxlayers import RebatchingQueue, rebatch

BLOCK = np.random.default_rng(0).standard_normal((1000, 64), np.float32)
BATCH = 250
PRODUCERS = 2


def bare_copies(blocks):
    for _ in range(blocks):
        copy = BLOCK.copy()
        for start in range(0, len(copy), BATCH):
            copy[start : start + BATCH].copy()


def through_threads(put, take, blocks):
    def produce():
        for _ in range(blocks // PRODUCERS):
            put(BLOCK)

    threads = [threading.Thread(target=produce) for _ in range(PRODUCERS)]
    for thread in threads:
        thread.start()
    for _ in range(blocks * len(BLOCK) // BATCH):
        assert take().shape == (BATCH, 64)
    for thread in threads:
        thread.join()


def rebatching_queue(blocks, capacity):
    rows = RebatchingQueue(capacity)
    through_threads(rows.enqueue_many, lambda: rows.dequeue(BATCH), blocks)


def standard_queue(blocks):
    rows = queue.Queue(4096)

    def put(block):
        for row in block.copy():
            rows.put(row)

    through_threads(put, lambda: np.stack([rows.get() for _ in range(BATCH)]), blocks)


def without_threads(blocks):
    for batch in rebatch([BLOCK] * blocks, BATCH):
        assert batch.shape == (BATCH, 64)


def main():
    args = argument_parser(__doc__).parse_args()
    blocks, rounds = (100, 1) if args.small else (1000, 11)
    contenders = {
        "two bare copies": (bare_copies, blocks),
        **{
            f"RebatchingQueue({capacity})": (
                functools.partial(rebatching_queue, capacity=capacity),
                blocks,
            )
            for capacity in (1024, 4096, 16384)
        },
        "rebatch": (without_threads, blocks),
        "queue.Queue(4096) and np.stack": (standard_queue, blocks // 50),
    }
    calls = {name: functools.partial(run, count) for name, (run, count) in contenders.items()}
    seconds = interleave(calls, rounds)
    speeds = {name: contenders[name][1] * len(BLOCK) / seconds[name] for name in seconds}
    table = [
        {
            "contender": name,
            "million rows a second": speed / 1e6,
            "share of two bare copies": speed / speeds["two bare copies"],
        }
        for name, speed in speeds.items()
    ]
    report({"Rebatching blocks of 1,000 x 64 float32 to 250 rows": table}, args.json)


if __name__ == "__main__":
    main()
