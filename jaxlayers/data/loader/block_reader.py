"""Reads a source in the order of a `BlockOrder`, decoding each block once and ahead of time.

The work is a graph of tasks in three steps. Decoder threads read blocks, mixer threads copy rows
from those blocks into shuffled windows, and the loader's workers cut batches out of the windows.
Asking for a position in window 3 submits windows 3 and 4, the blocks that they need, and the blocks
that come soon after. A task refers to its inputs, so a decoded block is freed once the last window
that needs it has been filled.
"""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from jaxlayers.data.core.host_arrays import MIB
from jaxlayers.data.core.row_lists import unstack
from jaxlayers.data.core.threads import Pool, Task, Threads
from jaxlayers.data.core.trees import Batch, Structure
from jaxlayers.data.loader.window_shuffle import Decoded, Leaves, decode, shuffle_window
from jaxlayers.data.order.blocks import BlockOrder
from jaxlayers.data.order.row_order import Positions, by_window
from jaxlayers.data.sources.loadable import Block

# The most bytes of blocks to decode before they are needed. Within this limit, the reader looks
# ahead by 3/4 of a block in each lane. If it looked ahead by a whole block, a lane would briefly
# hold three blocks whenever it moved on: the old block, the new block and the block after.
_AHEAD_BYTES = 112 * MIB


class ReadContext:
    """The threads and open files that all readers of one iterator share.

    An iterator has several readers if it reads a mix or partitions: one for each source or
    partition.

    Attributes:
        as_rows: Whether readers give lists of rows, for `row_transform` or `collate`.
        decoders: The threads that decode blocks. They are separate from the loader's workers, so
            that a slow block does not hold up batches whose rows are decoded already.
        mixers: The threads that shuffle windows.
        streams: File readers that stay open after a block, so that the next block can use them.
        block_readers: How many `BlockReader`s share the memory for decoding ahead.
    """

    def __init__(self, threads: Threads, workers: int, as_rows: bool) -> None:
        self.as_rows = as_rows
        self.decoders = Pool(threads, workers, "decoder")
        self.mixers = Pool(threads, workers, "mixer")
        self.streams: dict = {}
        self.block_readers = 0


class BlockReader:
    """The `Reader` of a source that is read in blocks. Only one thread may call it."""

    def __init__(
        self, blocks: list[Block], like: Batch, order: BlockOrder, context: ReadContext
    ) -> None:
        self._blocks = blocks
        self._structure = jax.tree.structure(like)
        self._order = order
        self._context = context
        context.block_readers += 1
        self._epoch: int | None = None

    def _start(self, epoch: int) -> None:
        """Lays out the lanes of an epoch, and decides how many rows to decode ahead."""
        order = self._order
        self._lanes = order.lanes(epoch)
        block_rows = self._order.rows // sum(len(lane.reads) for lane in self._lanes)
        readers, memory = self._context.block_readers, order.memory.total
        blocks_ahead = 0.75 * max(len(self._lanes), 2 * self._context.decoders.size / readers)
        ahead_bytes = (_AHEAD_BYTES if memory is None else memory * 7 // 8) // readers
        self._rows_ahead = min(ahead_bytes // order.row_bytes, int(blocks_ahead * block_rows))
        self._open: dict[tuple[int, int], Task[Decoded]] = {}
        self._windows: dict[int, Task[Leaves]] = {}
        self._permutations = order.permutations(epoch)
        self._epoch = epoch

    def __call__(self, epoch: int, positions: Positions) -> Callable[[], Batch]:
        """Returns a function that reads the rows at these positions."""
        if epoch != self._epoch:
            self._start(epoch)
        parts = []
        for index, places in by_window(positions, self._order.window_rows):
            self._windows = {
                i: self._windows.get(i) or self._window(epoch, i)
                for i in (index, index + 1)
                if i * self._order.window_rows < self._order.rows
            }
            parts.append((self._windows[index], places))
        read = partial(_gather, self._structure, parts)
        return (lambda: unstack(read())) if self._context.as_rows else read

    def _window(self, epoch: int, index: int) -> Task[Leaves]:
        """Starts decoding the blocks of window `index`, and returns a task that shuffles its rows.

        It also starts decoding blocks that later windows will soon need. `_open` holds the decoding
        tasks. A block that no later window needs is dropped from it, so that it can be freed.
        """
        window = self._order.window(epoch, self._lanes, index, self._rows_ahead)
        pieces = [(self._decode(epoch, *read), rows) for read, rows in window.pieces]
        for read in window.soon:
            self._decode(epoch, *read)
        self._open = {
            (lane, place): task
            for (lane, place), task in self._open.items()
            if self._lanes[lane].edges[place + 1] > window.reached[lane]
        }
        permutation = self._permutations.get(window.rows)
        return self._context.mixers.submit(
            partial(shuffle_window, pieces, permutation, window.shift)
        )

    def _decode(self, epoch: int, lane: int, place: int) -> Task[Decoded]:
        """Returns the task that decodes the block at index `place` in a lane.

        The task is submitted to a thread on the first request, and kept in `_open` for later ones.
        """
        if (lane, place) not in self._open:
            order, read = self._order, self._lanes[lane].reads[place]
            block = self._blocks[read.block]
            if read.first_draw is not None:
                block = block.select(read.rows, partial(order.draws, epoch, read))
            after = self._open.get((lane, place - 1)) if block.continues else None
            key = order.runs_key(epoch, lane, place)
            self._open[lane, place] = self._context.decoders.submit(
                partial(decode, block, key, order.run_rows, self._context.streams, after)
            )
        return self._open[lane, place]


def _gather(structure: Structure, parts: list[tuple[Task[Leaves], slice | np.ndarray]]) -> Batch:
    # A batch may be a view of the window's arrays, with no copy. Batches do not overlap, so a user
    # who changes one batch in place cannot affect another.
    columns = zip(*([leaf[at] for leaf in window.result()] for window, at in parts), strict=True)
    return structure.unflatten(x[0] if len(x) == 1 else np.concatenate(x) for x in columns)
