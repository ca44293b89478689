"""Carries out a `BlockOrder`: decodes each block once, ahead of time, and mixes the windows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxlayers.data.block_order import BlockOrder
from jaxlayers.data.mixing import Decoded, Leaves, decode, mix
from jaxlayers.data.order import Positions, by_window
from jaxlayers.data.permutation import apportion, make_key, permutation
from jaxlayers.data.source import MIB, Block
from jaxlayers.data.threads import Pool, Task, Threads

# Blocks are decoded most of a block ahead in each lane, or for each thread, up to this much. A
# whole block ahead would keep three of each lane in memory as it passes from one to the next.
_AHEAD_BYTES = 112 * MIB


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
        self._mixers = Pool(threads, workers, "mixer")
        self._streams: dict = {}
        self._epoch: int | None = None

    def _start(self, epoch: int) -> None:
        order = self._order
        self._lanes = order.lanes(epoch)
        self._sizes = [lane.edges[-1] for lane in self._lanes]
        block_rows = self._rows // sum(len(lane.blocks) for lane in self._lanes)
        blocks_ahead = 0.75 * max(len(self._lanes), 2 * self._decoders.size)
        self._ahead = min(_AHEAD_BYTES // order.row_bytes, int(blocks_ahead * block_rows))
        self._open: list[dict[int, Task[Decoded]]] = [{} for _ in self._lanes]
        self._latest: dict[int, Task[Leaves]] = {}
        # The windows hold different rows, so one permutation, turned, serves all the full ones.
        self._mixes = {
            size: permutation(make_key(order.seed, "window", epoch), size)
            for size in (order.window_rows, self._rows % order.window_rows)
            if order.shuffle
        }
        self._epoch = epoch

    def plan(self, epoch: int, positions: Positions) -> Callable[[], Any]:
        """Returns a function that reads the rows at these positions."""
        if epoch != self._epoch:
            self._start(epoch)
        parts = []
        for index, places in by_window(positions, self._order.window_rows):
            self._latest = {
                i: self._latest.get(i) or self._window(epoch, i)
                for i in (index, index + 1)
                if i * self._order.window_rows < self._rows
            }
            parts.append((self._latest[index], places))
        return partial(_gather, self._structure, parts)

    def _window(self, epoch: int, index: int) -> Task[Leaves]:
        start = index * self._order.window_rows
        stop = min(start + self._order.window_rows, self._rows)
        starts, stops, aheads = (
            apportion(position, self._sizes)
            for position in (start, stop, min(stop + self._ahead, self._rows))
        )
        pieces = [
            (self._block(epoch, number, block), rows)
            for number, lane in enumerate(self._lanes)
            for block, rows in lane.between(starts[number], stops[number])
        ]
        for number, lane in enumerate(self._lanes):
            for block, _ in lane.between(stops[number], aheads[number]):
                self._block(epoch, number, block)
            tasks = self._open[number].items()
            self._open[number] = {b: task for b, task in tasks if lane.edges[b + 1] > stops[number]}
        turn = make_key(self._order.seed, "turn", epoch, index) % (stop - start)
        return self._mixers.submit(partial(_mix, pieces, self._mixes.get(stop - start), turn))

    def _block(self, epoch: int, number: int, index: int) -> Task[Decoded]:
        tasks = self._open[number]
        if index not in tasks:
            order, block = self._order, self._lanes[number].blocks[index]
            key = make_key(order.seed, "block", epoch, number, index) if order.shuffle else None
            after = tasks.get(index - 1) if block.continues else None
            tasks[index] = self._decoders.submit(
                partial(_decode, after, block, key, order.run_rows, self._streams)
            )
        return tasks[index]


def _decode(after: Task | None, block: Block, key: int | None, run: int, streams: dict) -> Decoded:
    if after is not None:
        after.result()
    return decode(block, key, run, streams)


def _mix(pieces: list[tuple[Task[Decoded], slice]], order: np.ndarray | None, turn: int) -> Leaves:
    blocks = [(block.result(), rows) for block, rows in pieces]
    return mix(blocks, None if order is None else order + turn)


def _gather(structure: Any, parts: list[tuple[Task[Leaves], slice | np.ndarray]]) -> Any:
    # A view will do, since a run gives out each position of a window once.
    columns = zip(*([leaf[at] for leaf in window.result()] for window, at in parts), strict=True)
    return structure.unflatten(x[0] if len(x) == 1 else np.concatenate(x) for x in columns)
