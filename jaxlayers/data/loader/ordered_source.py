"""A source together with the order in which each epoch goes through its rows.

Reading has two steps, so that planning stays in one thread while the work is shared among many:

    reader = ordered.reader(context)     # Once for each iterator.
    read = reader(epoch, range(64, 96))  # In one thread, with positions that go up.
    batch = read()                       # In any thread.
"""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxlayers.data.core.trees import Batch
from jaxlayers.data.loader.block_reader import BlockReader, ReadContext
from jaxlayers.data.order.blocks import BlockOrder, ShuffleMemory
from jaxlayers.data.order.groups import GroupOrder
from jaxlayers.data.order.permutation import make_key
from jaxlayers.data.order.row_order import WINDOW_ROWS, Positions, RowOrder, by_window
from jaxlayers.data.order.versions import OrderVersion
from jaxlayers.data.sources.cached import Cached, fits_in_memory
from jaxlayers.data.sources.loadable import Block, Loadable

# Given an epoch and positions in it, returns a function that reads the rows at those positions.
Reader: TypeAlias = Callable[[int, Positions], Callable[[], Batch]]
# Given an epoch and the index of a window, returns the row numbers at the window's positions.
RowNumbers: TypeAlias = Callable[[int, int], np.ndarray]


@dataclasses.dataclass(frozen=True)
class OrderOptions:
    """What the order of any source depends on, besides the source itself."""

    seed: int
    shuffle: bool
    memory: ShuffleMemory
    version: OrderVersion

    def reseeded(self, *name: str | int) -> "OrderOptions":
        """Returns these options with a new seed, for one source of a mix or for one partition."""
        return dataclasses.replace(self, seed=make_key(self.seed, *name))


class OrderedSource(NamedTuple):
    """A source and its order. It can be pickled, and holds nothing that belongs to an iterator.

    Attributes:
        source: The rows.
        layout: A string that names the order, including details such as the sizes of the blocks. A
            saved state stores it, and only a loader with the same layout accepts that state.
        reader: Returns a new reader, for one iterator.
        row_numbers: The order as row numbers, if the source is read by row.
        block_orders: What `shuffle_warning.py` needs to warn of a poor shuffle. Each underlying
            source that is shuffled in blocks has one list, with a pair of blocks and their
            `BlockOrder` for each partition.
        groups: The `GroupOrder`, if the loader was given `groups`. It tells which rows are padding.
        in_version: Returns the same source in the order of a given `OrderVersion`, for resuming a
            state that an older release saved.
    """

    source: Loadable
    layout: str | None
    reader: Callable[[ReadContext], Reader]
    row_numbers: RowNumbers | None = None
    block_orders: Sequence[list[tuple[list[Block], BlockOrder]]] = ()
    groups: GroupOrder | None = None
    in_version: "Callable[[OrderVersion], OrderedSource] | None" = None

    def for_layout(self, layout: str | None) -> "OrderedSource":
        """Returns this source in the `OrderVersion` whose layout is `layout`, or else `self`."""
        if layout == self.layout or self.in_version is None:
            return self
        versions = map(self.in_version, reversed(OrderVersion))
        return next((ordered for ordered in versions if ordered.layout == layout), self)


def order_plain(
    source: Loadable, options: OrderOptions, weights: np.ndarray | None = None, in_mix: bool = False
) -> OrderedSource:
    """Orders a source that is not a mix: in blocks if it is large, and otherwise by row."""
    seed, shuffle = options.seed, options.shuffle
    if not source.in_blocks:
        rows = RowOrder(len(source), seed, shuffle, weights)
        return by_row(source, rows.layout if shuffle else None, rows.window)
    blocks = source.blocks()
    order = BlockOrder(blocks, seed, shuffle, weights, options.memory)
    if fits_in_memory(blocks, options.memory.partitions):
        cached = Cached(source.like, blocks)
        blocks = cached.blocks()
        # If this source is part of a mix and fits into one window, it is read by row from the
        # cache. The mix may go through many epochs of so small a source in one batch, and planning
        # each epoch in blocks is slow. Reading by row decodes no more blocks, since the first
        # window would need all of them anyway.
        if in_mix and options.version == OrderVersion.CURRENT and order.rows <= order.window_rows:
            return order_plain(cached, options)._replace(block_orders=[[]] if shuffle else ())
    reader = partial(BlockReader, blocks, source.like, order)
    if not shuffle:
        return OrderedSource(source, None, reader)
    return OrderedSource(source, order.layout, reader, block_orders=[[(blocks, order)]])


def by_row(source: Loadable, layout: str | None, row_numbers: RowNumbers) -> OrderedSource:
    """Orders a source in which any row is as cheap to read as any other."""
    return OrderedSource(source, layout, partial(_source_reader, source, row_numbers), row_numbers)


def _source_reader(source: Loadable, row_numbers: RowNumbers, context: ReadContext) -> Reader:
    return row_reader(source.read_rows if context.as_rows else source.read, row_numbers)


def row_reader(
    read: Callable[[np.ndarray], Batch], row_numbers: RowNumbers, window_rows: int = WINDOW_ROWS
) -> Reader:
    """Returns a reader that passes row numbers to `read`. Any thread may call this reader."""
    # Several windows are cached, since a slower worker may still need an earlier window.
    window = lru_cache(4)(row_numbers)
    # The lock keeps several workers from computing the same window at once.
    lock = threading.Lock()

    def read_at(epoch: int, positions: Positions) -> Batch:
        with lock:
            parts = [window(epoch, index)[at] for index, at in by_window(positions, window_rows)]
        return read(np.concatenate(parts))

    return lambda epoch, positions: partial(read_at, epoch, positions)
