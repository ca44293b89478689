"""Carries out a `BlockOrder`: decodes each block once, ahead of time, and mixes the windows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxlayers.data import host_arrays
from jaxlayers.data.block_order import BlockOrder, Lane
from jaxlayers.data.order import Positions, by_window
from jaxlayers.data.permutation import apportion, make_key, permutation
from jaxlayers.data.source import MIB, Block
from jaxlayers.data.threads import Pool, Task, Threads

# Blocks are decoded this far ahead, but no more than half a block for each lane or thread.
_AHEAD_BYTES = 96 * MIB

Leaves = list[np.ndarray]


class BlockReader:
    """Plans reads in one thread, for others to carry out.

    A plan refers to the blocks that it needs, so a block is freed when its last plan has run.
    """

    def __init__(self, order: BlockOrder, threads: Threads, workers: int) -> None:
        self._order = order
        self._rows = len(order.source)
        self._structure = jax.tree.structure(order.source.like)
        # Threads of their own, or long decodes would hold up batches whose rows are there already.
        self._decoders = Pool(threads, workers, "decoder")
        self._on_demand = Pool(threads)
        self._streams: dict = {}
        self._epoch: int | None = None

    def _start(self, epoch: int) -> None:
        order = self._order
        self._lanes = order.lanes(epoch)
        self._sizes = [lane.edges[-1] for lane in self._lanes]
        block_rows = self._rows // sum(len(lane.blocks) for lane in self._lanes)
        half_blocks = max(len(self._lanes), 4 * self._decoders.size)
        self._ahead = min(_AHEAD_BYTES // order.row_bytes, half_blocks * block_rows // 2)
        self._open: list[dict[int, Task[Leaves]]] = [{} for _ in self._lanes]
        self._latest: dict[int, Task[Leaves]] = {}
        # The windows hold different rows, so one permutation serves all the full ones.
        key = make_key(order.seed, "window", epoch)
        self._mixes = {
            size: permutation(key, size) if order.shuffle else np.arange(size)
            for size in (order.window_rows, self._rows % order.window_rows)
        }
        self._epoch = epoch

    def plan(self, epoch: int, positions: Positions) -> Callable[[], Any]:
        """Returns a function that reads the rows at these positions."""
        if epoch != self._epoch:
            self._start(epoch)
        order = self._order
        parts = []
        for index, places in by_window(positions, order.window_rows):
            start = index * order.window_rows
            size = min(order.window_rows, self._rows - start)
            if index not in self._latest:
                self._latest = {index: self._window(epoch, start, start + size)}
            rows = self._mixes[size][places]
            if order.shuffle:
                rows = (rows + make_key(order.seed, "turn", epoch, index) % size) % size
            parts.append((self._latest[index], rows))
        return partial(_gather, self._structure, parts)

    def _window(self, epoch: int, start: int, stop: int) -> Task[Leaves]:
        starts, stops, aheads = (
            apportion(min(position, self._rows), self._sizes)
            for position in (start, stop, stop + self._ahead)
        )
        pieces = []
        for number, lane in enumerate(self._lanes):
            for index, rows in lane.between(starts[number], stops[number]):
                pieces.append((self._block(epoch, number, index), rows))
        for number, lane in enumerate(self._lanes):
            self._open[number] = {
                index: self._block(epoch, number, index)
                for index, _ in lane.between(stops[number], aheads[number] or stops[number])
            } | self._unfinished(lane, number, stops[number])
        return self._on_demand.submit(partial(_join, pieces))

    def _unfinished(self, lane: Lane, number: int, position: int) -> dict[int, Task[Leaves]]:
        return {i: task for i, task in self._open[number].items() if lane.edges[i + 1] > position}

    def _block(self, epoch: int, number: int, index: int) -> Task[Leaves]:
        tasks = self._open[number]
        if index not in tasks:
            order, block = self._order, self._lanes[number].blocks[index]
            key = make_key(order.seed, "block", epoch, number, index) if order.shuffle else None
            after = tasks.get(index - 1) if block.continues else None
            decode = partial(_decode, block, key, order.run_rows, self._streams, after)
            tasks[index] = self._decoders.submit(decode)
        return tasks[index]


def _decode(block: Block, key: int | None, run: int, streams: dict, after: Task | None) -> Leaves:
    """Returns the leaves of a block, its runs of rows in the random order of `key`."""
    if after is not None:
        after.result()
    rows = None if block.pick is None else block.pick()
    if key is not None:
        runs = permutation(key, block.rows // run)
        if rows is None:
            return [_permute_runs(leaf, runs, run) for leaf in block.read(streams)]
        rows = _permute_runs(rows, runs, run)
    return [leaf if rows is None else host_arrays.take(leaf, rows) for leaf in block.read(streams)]


def _permute_runs(array: np.ndarray, runs: np.ndarray, run: int) -> np.ndarray:
    # Moving a run costs little more than moving a row: either is one miss in the cache.
    result = host_arrays.empty(array.shape, array.dtype)
    shape, whole = (len(runs), run, *array.shape[1:]), len(runs) * run
    source = np.asarray(array[:whole], result.dtype).reshape(shape)
    source.take(runs, axis=0, out=result[:whole].reshape(shape), mode="wrap")
    result[whole:] = array[whole:]
    return result


def _join(pieces: list[tuple[Task[Leaves], slice]]) -> Leaves:
    slices = [[leaf[rows] for leaf in block.result()] for block, rows in pieces]
    return [np.concatenate(column) for column in zip(*slices, strict=True)]


def _gather(structure: Any, parts: list[tuple[Task[Leaves], np.ndarray]]) -> Any:
    size = sum(len(rows) for _, rows in parts)
    results = [host_arrays.empty((size, *x.shape[1:]), x.dtype) for x in parts[0][0].result()]
    start = 0
    for window, rows in parts:
        for result, leaf in zip(results, window.result(), strict=True):
            leaf.take(rows, axis=0, out=result[start : start + len(rows)], mode="wrap")
        start += len(rows)
    return structure.unflatten(results)
