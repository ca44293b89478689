"""Carries out a `BlockOrder`: decodes each block once, ahead of time, and mixes the windows."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from jaxlayers.data.core.host_arrays import MIB
from jaxlayers.data.core.row_lists import unstack
from jaxlayers.data.core.threads import Pool, Task, Threads
from jaxlayers.data.core.trees import Batch, Structure
from jaxlayers.data.loader.window_shuffle import Decoded, Leaves, decode, mix
from jaxlayers.data.order.blocks import BlockOrder
from jaxlayers.data.order.row_order import Positions, by_window
from jaxlayers.data.sources.loadable import Block

# Blocks are decoded most of a block ahead in each lane, or for each thread, up to this much. A
# whole block ahead would keep three of each lane in memory as it passes from one to the next.
_AHEAD_BYTES = 112 * MIB


class Run:
    """What the readers of one run share, since a mix or a partitioned source has several."""

    def __init__(self, threads: Threads, workers: int, as_rows: bool) -> None:
        self.as_rows = as_rows  # Whether they give lists of rows.
        # Threads of their own, or long decodes would hold up batches whose rows are there already.
        self.decoders = Pool(threads, workers, "decoder")
        self.mixers = Pool(threads, workers, "mixer")
        self.streams: dict = {}
        self.block_readers = 0


class BlockReader:
    """Plans reads in one thread, for others to carry out.

    A plan refers to the blocks that it needs, so a block is freed when its last plan has run.
    """

    def __init__(self, blocks: list[Block], like: Batch, order: BlockOrder, run: Run) -> None:
        self._blocks = blocks
        self._structure = jax.tree.structure(like)
        self._order = order
        self._run = run
        run.block_readers += 1
        self._epoch: int | None = None

    def _start(self, epoch: int) -> None:
        order = self._order
        self._lanes = order.lanes(epoch)
        block_rows = self._order.rows // sum(len(lane.visits) for lane in self._lanes)
        readers, memory = self._run.block_readers, order.budget.memory
        blocks_ahead = 0.75 * max(len(self._lanes), 2 * self._run.decoders.size / readers)
        ahead_bytes = (_AHEAD_BYTES if memory is None else memory * 7 // 8) // readers
        self._ahead = min(ahead_bytes // order.row_bytes, int(blocks_ahead * block_rows))
        self._open: dict[tuple[int, int], Task[Decoded]] = {}
        self._latest: dict[int, Task[Leaves]] = {}
        self._permutations = order.permutations(epoch)
        self._epoch = epoch

    def __call__(self, epoch: int, positions: Positions) -> Callable[[], Batch]:
        """Returns a function that reads the rows at these positions."""
        if epoch != self._epoch:
            self._start(epoch)
        parts = []
        for index, places in by_window(positions, self._order.window_rows):
            self._latest = {
                i: self._latest.get(i) or self._window(epoch, i)
                for i in (index, index + 1)
                if i * self._order.window_rows < self._order.rows
            }
            parts.append((self._latest[index], places))
        read = partial(_gather, self._structure, parts)
        return (lambda: unstack(read())) if self._run.as_rows else read

    def _window(self, epoch: int, index: int) -> Task[Leaves]:
        window = self._order.window(epoch, self._lanes, index, self._ahead)
        pieces = [(self._visit(epoch, *visit), rows) for visit, rows in window.pieces]
        for visit in window.soon:
            self._visit(epoch, *visit)
        self._open = {
            (lane, place): task
            for (lane, place), task in self._open.items()
            if self._lanes[lane].edges[place + 1] > window.reached[lane]
        }
        permutation = self._permutations.get(window.rows)
        return self._run.mixers.submit(partial(mix, pieces, permutation, window.shift))

    def _visit(self, epoch: int, lane: int, place: int) -> Task[Decoded]:
        if (lane, place) not in self._open:
            order, visit = self._order, self._lanes[lane].visits[place]
            block = self._blocks[visit.block]
            if visit.first_draw is not None:
                block = block.select(visit.rows, partial(order.draws, epoch, visit))
            after = self._open.get((lane, place - 1)) if block.continues else None
            key = order.runs_key(epoch, lane, place)
            self._open[lane, place] = self._run.decoders.submit(
                partial(decode, block, key, order.run_rows, self._run.streams, after)
            )
        return self._open[lane, place]


def _gather(structure: Structure, parts: list[tuple[Task[Leaves], slice | np.ndarray]]) -> Batch:
    # A view will do, since a run gives out each position of a window once.
    columns = zip(*([leaf[at] for leaf in window.result()] for window, at in parts), strict=True)
    return structure.unflatten(x[0] if len(x) == 1 else np.concatenate(x) for x in columns)
