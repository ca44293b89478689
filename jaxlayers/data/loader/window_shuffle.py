"""Copies rows from decoded blocks into a shuffled window.

Gathering single values from all over main memory costs several times as much as decoding them. So
each column is copied in two steps. First, whole runs of consecutive rows go from the blocks into a
scratch array that fits in the cache. Then the window gathers single rows from that array.

For example, with runs of 4 rows, a block of 10 rows has the runs 0-3 and 4-7 and the tail 8-9. If
its runs are in the order [1, 0], it gives its rows as 4 5 6 7 0 1 2 3 8 9. A window that takes the
first six copies both runs into the scratch array, and then gathers six of the eight rows there.
"""

from typing import NamedTuple

import numpy as np

from jaxlayers.data.core import host_arrays
from jaxlayers.data.core.threads import Task
from jaxlayers.data.order.permutation import permutation
from jaxlayers.data.sources.loadable import Block

Leaves = list[np.ndarray]


class Decoded(NamedTuple):
    """A decoded block, cut into short runs of consecutive rows that are shuffled as units.

    Its rows are handed out run by run, in `order`, followed by the leftover rows in `tails`.

    Attributes:
        runs: Each leaf, with the shape `[runs, rows in a run, ...]`.
        tails: The rows of each leaf that fill no run.
        order: A permutation of the runs.
        places: If only some of the block's rows are wanted, as in a split or a subset, their
            indices in the shuffled sequence of rows. None means all rows.
    """

    runs: Leaves
    tails: Leaves
    order: np.ndarray
    places: np.ndarray | None


def decode(block: Block, key: int | None, run: int, streams: dict, after: Task | None) -> Decoded:
    """Reads a block and, given a random `key`, shuffles it in runs of `run` consecutive rows."""
    # Some blocks continue from the file reader that the previous block leaves open, as the parts of
    # a very large row group do. `after` is then the previous block's task, which must finish first.
    if after is not None:
        after.result()
    pick = None if block.pick is None else block.pick()
    # `pick` lists the wanted rows of the block. If they ascend and are most of the rows, the block
    # is kept whole, and `shuffle_window` skips the unwanted rows in the gather that it makes
    # anyway. That is cheaper than copying the wanted rows out here.
    pick_later = pick is not None and 2 * len(pick) > pick[-1] and bool((np.diff(pick) > 0).all())
    leaves = [
        np.ascontiguousarray(leaf, host_arrays.native(leaf.dtype))
        if pick is None or pick_later
        else host_arrays.take(leaf, pick)
        for leaf in block.read(streams)
    ]
    count = 0 if key is None else len(leaves[0]) // run
    order = permutation(key or 0, count)
    places = None
    if pick_later:
        wanted = np.zeros(len(leaves[0]), bool)
        wanted[pick] = True
        wanted[: count * run] = (
            wanted[: count * run].reshape(count, run).take(order, axis=0).ravel()
        )
        places = np.flatnonzero(wanted)
    runs = [leaf[: count * run].reshape(count, run, *leaf.shape[1:]) for leaf in leaves]
    return Decoded(runs, [leaf[count * run :] for leaf in leaves], order, places)


def shuffle_window(
    pieces: list[tuple[Task[Decoded], slice]], order: np.ndarray | None, shift: int
) -> Leaves:
    """Copies a window's rows out of their blocks and shuffles them, into one array for each leaf.

    Args:
        pieces: Each block, and which of its rows the window takes.
        order: The permutation of the window's rows, or None to keep them as they come.
        shift: A number that is added to the permutation's entries, modulo its length. Windows of
            one size share a permutation, and the shift makes their shuffles differ.
    """
    # The rows are first copied into a scratch array that fits the cache, and shuffled from there.
    # Each item of `copies` has a block, what to take from it (the indices of some runs, or a slice
    # of its tail), and the slice of the scratch array to fill.
    copies: list[tuple[Decoded, np.ndarray | slice, slice]] = []
    wanted = []
    size = 0
    for task, rows in pieces:
        block = task.result()
        places = np.arange(rows.start, rows.stop) if block.places is None else block.places[rows]
        count, run = block.runs[0].shape[:2]
        first, end, whole = int(places[0]), int(places[-1]) + 1, count * run
        first -= first % run if first < whole else 0
        wanted.append(places + (size - first))
        if first < whole:
            runs = block.order[first // run : -(-end // run)]
            copies.append((block, runs, slice(size, size := size + len(runs) * run)))
        if end > whole:
            tail = slice(max(first - whole, 0), end - whole)
            copies.append((block, tail, slice(size, size := size + tail.stop - tail.start)))
    index = np.concatenate(wanted)
    if order is not None:
        index = index.take(order + shift, mode="wrap")

    results = []
    scratch = np.empty(0)
    targets: Leaves = []
    for column, like in enumerate(block.runs):
        if (scratch.shape, scratch.dtype) != ((size, *like.shape[2:]), like.dtype):
            scratch = np.empty((size, *like.shape[2:]), like.dtype)
            targets = [
                scratch[to]
                if isinstance(at, slice)
                else scratch[to].reshape(len(at), *like.shape[1:])
                for _, at, to in copies
            ]
        for (block, at, _), target in zip(copies, targets, strict=True):
            if isinstance(at, slice):
                target[...] = block.tails[column][at]
            else:
                block.runs[column].take(at, 0, target, "wrap")
        results.append(host_arrays.take(scratch, index))
    return results
