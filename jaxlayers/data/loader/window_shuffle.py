"""The copies that turn decoded blocks into a shuffled window.

A gather of single values from main memory costs several times their decoding. So each column goes
in two steps: whole runs of rows into a scratch array, and from there, in the cache, row by row.
"""

from typing import NamedTuple

import numpy as np

from jaxlayers.data.core import host_arrays
from jaxlayers.data.core.threads import Task
from jaxlayers.data.order.permutation import permutation
from jaxlayers.data.sources.loadable import Block

Leaves = list[np.ndarray]


class Decoded(NamedTuple):
    """A block in memory. Its rows count through `runs` in the given order, then through `tails`."""

    runs: Leaves
    tails: Leaves
    order: np.ndarray
    # If only some of those rows are meant, which.
    places: np.ndarray | None


def decode(block: Block, key: int | None, run: int, streams: dict, after: Task | None) -> Decoded:
    """Reads a block, and with a key cuts it into runs of `run` rows in a random order."""
    if after is not None:  # It leaves a stream open for this block.
        after.result()
    pick = None if block.pick is None else block.pick()
    # Most of a block is cheaper to pick later, in the gather that each window makes anyway.
    later = pick is not None and 2 * len(pick) > pick[-1] and bool((np.diff(pick) > 0).all())
    leaves = [
        np.ascontiguousarray(leaf, host_arrays.native(leaf.dtype))
        if pick is None or later
        else host_arrays.take(leaf, pick)
        for leaf in block.read(streams)
    ]
    count = 0 if key is None else len(leaves[0]) // run
    order = permutation(key or 0, count)
    places = None
    if later:
        meant = np.zeros(len(leaves[0]), bool)
        meant[pick] = True
        meant[: count * run] = meant[: count * run].reshape(count, run).take(order, axis=0).ravel()
        places = np.flatnonzero(meant)
    runs = [leaf[: count * run].reshape(count, run, *leaf.shape[1:]) for leaf in leaves]
    return Decoded(runs, [leaf[count * run :] for leaf in leaves], order, places)


def mix(pieces: list[tuple[Task[Decoded], slice]], order: np.ndarray | None, shift: int) -> Leaves:
    """Returns these rows of these blocks, in an order that is rotated so far, or as they come."""
    # Each copy is a block, which of its runs or which rows of its tail, and where in the scratch.
    copies: list[tuple[Decoded, np.ndarray | slice, slice]] = []
    meant = []
    size = 0
    for task, rows in pieces:
        block = task.result()
        places = np.arange(rows.start, rows.stop) if block.places is None else block.places[rows]
        count, run = block.runs[0].shape[:2]
        first, end, whole = int(places[0]), int(places[-1]) + 1, count * run
        first -= first % run if first < whole else 0
        meant.append(places + (size - first))
        if first < whole:
            runs = block.order[first // run : -(-end // run)]
            copies.append((block, runs, slice(size, size := size + len(runs) * run)))
        if end > whole:
            tail = slice(max(first - whole, 0), end - whole)
            copies.append((block, tail, slice(size, size := size + tail.stop - tail.start)))
    index = np.concatenate(meant)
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
