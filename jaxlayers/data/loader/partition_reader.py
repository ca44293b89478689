"""Reads a source in partitions, so that a shard opens only the blocks of its own partitions.

A partition is a range of consecutive rows. Each is ordered as a source by itself, and `Partitions`
says which slice of a batch it fills. A partition's reader starts when a position in its slice is
first asked for, so a shard never starts the readers of other shards' partitions. Partition `p` of a
mix is a mix of each source's partition `p`.

For example, take 1,000 rows in blocks of 100, with 2 partitions, 2 shards and batches of 8. Shard 0
takes the first 4 rows of each batch, which all come from rows 0-499, and so decodes only blocks
0-4.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from jaxlayers.data.core.trees import Batch
from jaxlayers.data.loader.block_reader import ReadContext
from jaxlayers.data.loader.mix_reader import order_mix
from jaxlayers.data.loader.ordered_source import (
    OrderedSource,
    OrderOptions,
    Reader,
    by_row,
    order_plain,
)
from jaxlayers.data.order.mix_order import Stagger
from jaxlayers.data.order.partitions import SEED_NAME, PartitionedRows, Partitions, edges
from jaxlayers.data.order.permutation import make_key
from jaxlayers.data.order.row_order import Positions
from jaxlayers.data.order.versions import OrderVersion
from jaxlayers.data.sources.concatenate import Concatenation
from jaxlayers.data.sources.loadable import Block, Loadable, View
from jaxlayers.data.sources.mix import Mix


def order_partitions(
    source: Loadable, partitions: Partitions, options: OrderOptions
) -> OrderedSource:
    """Cuts the source into partitions, ranges of consecutive rows, and gives each its own order.

    Each partition fills an equal slice of every full batch.
    """
    count, batch_size = partitions.count, partitions.batch_size
    if batch_size % count:
        raise ValueError(f"batch_size={batch_size} must be a multiple of partitions={count}.")
    sources = _cut(source, count)
    # Partitions change the order even without a shuffle, so the layout always names them.
    name = f"{count}-partitions"
    if not (isinstance(source, Mix) or source.in_blocks):
        # A source that is read by row gets one order over all partitions, so that a batch is read
        # with one gather. That costs less than a separate reader and gather for each partition.
        order = PartitionedRows(partitions, options.seed, options.shuffle)
        return by_row(source, f"{name}-{order.layout}", order.window)
    parts = []
    for index, (part, stagger) in enumerate(zip(sources, _staggers(sources), strict=True)):
        its_options = options.reseeded(SEED_NAME, index)
        if not isinstance(part, Mix):
            parts.append(order_plain(part, its_options))
        elif options.version == OrderVersion.CURRENT:
            parts.append(order_mix(part, its_options, stagger=stagger))
        else:
            parts.append(order_mix(part, its_options))
    layout = f"{name}-{make_key(str([part.layout for part in parts])):016x}"
    by_source = zip(*(part.block_orders for part in parts), strict=True)
    block_orders = [list(itertools.chain(*each)) for each in by_source]
    return OrderedSource(source, layout, partial(_reader, partitions, parts), None, block_orders)


def _staggers(partitions: list[Loadable]) -> Iterator[Stagger]:
    """Yields a `Stagger` for each partition of a mix, which shifts its sequence of sources.

    Without the shift, all partitions would draw from a rare source in the same batch. With it, they
    take turns. `Stagger` in `order/mix_order.py` has the formula.

    Partitions are staggered only against partitions of the same length. Lengths can differ by one
    row, and a longer partition moves one position further through the mix's sequence of sources in
    each epoch, so its offset from a shorter partition would drift.
    """
    lengths = [len(partition) for partition in partitions]
    for index, length in enumerate(lengths):
        yield Stagger(lengths[:index].count(length), lengths.count(length))


def _reader(partitions: Partitions, parts: list[OrderedSource], context: ReadContext) -> Reader:
    whole = Concatenation([part.source for part in parts], None, {})
    reader_of = cache(lambda partition: parts[partition].reader(context))

    def plan(epoch: int, positions: Positions) -> Callable[[], Batch]:
        # The readers of all partitions that fill these positions are created before any is called.
        # They divide one memory budget for decoding blocks ahead, and a reader's part of it depends
        # on how many readers exist.
        located = [(reader_of(found[0]), *found) for found in partitions.locate(positions)]
        reads = []
        for reader, partition, places, its_positions in located:
            first, last = int(its_positions[0]), int(its_positions[-1])
            consecutive = (np.diff(its_positions) == 1).all()
            read = reader(epoch, range(first, last + 1) if consecutive else its_positions)
            reads.append((partition, places, read))
        return partial(whole.join_rows if context.as_rows else whole.join, reads, len(positions))

    return plan


def _cut(source: Loadable, count: int) -> list[Loadable]:
    """Returns the rows of each partition as a source."""
    if len(source) < count:
        raise ValueError(
            f"partitions={count} needs at least as many rows, in each source of a mix too, but "
            f"got {source!r}."
        )
    spans = list(itertools.starmap(range, itertools.pairwise(edges(len(source), count))))
    if isinstance(source, Mix):
        cuts = [
            _cut(part, count) if share else [part] * count
            for part, share in zip(source.parts, source.shares, strict=True)
        ]
        return [
            Mix(parts, source.shares, source.labels, len(span))
            for span, *parts in zip(spans, *cuts, strict=True)
        ]
    blocks = source.blocks() if source.in_blocks else []
    starts = list(itertools.accumulate((block.rows for block in blocks), initial=0))
    return [_Partition(source, span, list(_blocks_in(span, blocks, starts))) for span in spans]


def _blocks_in(span: range, blocks: list[Block], starts: list[int]) -> Iterator[Block]:
    """Yields the blocks that hold the rows of `span`, with the first and last cut to fit."""
    low, high = bisect.bisect(starts, span.start) - 1, bisect.bisect_left(starts, span.stop)
    for block, start in zip(blocks[low:high], starts[low:high], strict=False):
        first, end = max(span.start - start, 0), min(span.stop - start, block.rows)
        whole = end - first == block.rows
        yield block if whole else block.select(end - first, partial(np.arange, first, end))


class _Partition(View):
    """Consecutive rows of a source, and the blocks that hold them."""

    def __init__(self, whole: Loadable, span: range, blocks: list[Block]) -> None:
        super().__init__(whole, len(span), partial(np.add, span.start))
        self._blocks = blocks

    def blocks(self) -> list[Block]:
        return self._blocks
