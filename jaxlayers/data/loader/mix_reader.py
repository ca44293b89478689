"""Reads a mix: `MixOrder` picks the source of each position, and that source picks the row.

Each source has an order and epochs of its own, which are independent of the mix's. If a source has
40 rows and has given 100 so far, its next row is the one at position 20 of its epoch 2.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np

from jaxlayers.data.core.trees import Batch
from jaxlayers.data.loader.block_reader import ReadContext
from jaxlayers.data.loader.ordered_source import (
    OrderedSource,
    OrderOptions,
    Reader,
    order_plain,
    row_reader,
)
from jaxlayers.data.order.mix_order import MixOrder, Span, Stagger
from jaxlayers.data.order.permutation import make_key
from jaxlayers.data.order.row_order import WINDOW_ROWS, Positions
from jaxlayers.data.sources.mix import Mix


def order_mix(
    mix: Mix, options: OrderOptions, batch_size: int = 1, stagger: Stagger | None = None
) -> OrderedSource:
    """Returns the mix with its order: which source fills each position, and with which row.

    The sources repeat in a regular sequence, such as A A B A. That sequence is rotated at random
    within each batch of `batch_size` positions, so that no shard always gets the same source. With
    `batch_size=1`, nothing is rotated.

    Under the loader's `partitions` option, each slice of a batch comes from a separate mix.
    `stagger` shifts each mix's sequence by a different amount, so that the slices do not all get a
    row of a rare source in the same batch.
    """
    stagger = stagger or Stagger()
    parts: dict[int, OrderedSource] = {}
    for index, part in enumerate(mix.parts):
        its_options = options.reseeded("mix", index)
        if mix.shares[index] and isinstance(part, Mix):
            halvings = (len(mix.parts) - 1).bit_length()
            parts[index] = order_mix(part, its_options, stagger=stagger.deeper(halvings))
        elif mix.shares[index]:
            parts[index] = order_plain(part, its_options, in_mix=True)
    # The layout names each source's index in the mix, because the source's seed depends on that
    # index. Adding a source of weight 0 can shift the indices, and so change the order.
    named = [(i, mix.shares[i], len(part.source), part.layout) for i, part in parts.items()]
    layout = f"mix-{make_key(str(named)):016x}"
    layout += "-rotated" * (batch_size > 1) + "-staggered" * (stagger.partitions > 1)
    # The mix is rebuilt from the ordered sources, since `order_plain` may have replaced a small
    # source with a `Cached` one that keeps its rows in memory.
    mix = mix.with_parts([parts[i].source if i in parts else x for i, x in enumerate(mix.parts)])
    order = MixOrder(mix.shares, len(mix), options.seed, batch_size, stagger)
    block_orders = [each for part in parts.values() for each in part.block_orders]
    return OrderedSource(mix, layout, partial(_reader, mix, order, parts), None, block_orders)


def _reader(
    mix: Mix, order: MixOrder, parts: dict[int, OrderedSource], context: ReadContext
) -> Reader:
    numbers = {i: row_reader(np.asarray, x.row_numbers) for i, x in parts.items() if x.row_numbers}
    if len(numbers) == len(parts) and not context.as_rows and mix.can_gather:
        # All sources are read by row, so `mix.gather` can write their rows straight into the batch.
        # The source and row number of each position are computed for many batches at once, because
        # many short NumPy calls would make the threads keep passing the GIL back and forth.
        size = max(WINDOW_ROWS // order.span_rows, 1) * order.span_rows
        window = partial(_sources_and_rows, mix, order, numbers, size)
        return row_reader(lambda table: mix.gather(*table.T), window, size)
    readers = {i: part.reader(context) for i, part in parts.items()}
    span_at = lru_cache(1)(order.span)

    def plan(epoch: int, positions: Positions) -> Callable[[], Batch]:
        span = span_at(epoch, order.around(positions))
        reads = [
            (source, places, readers[source](its_epoch, its_positions))
            for source, places, its_epoch, its_positions in _locate(mix, span, positions)
        ]
        return partial(mix.join_rows if context.as_rows else mix.join, reads, len(positions))

    return plan


def _sources_and_rows(
    mix: Mix, order: MixOrder, numbers: dict[int, Reader], size: int, epoch: int, index: int
) -> np.ndarray:
    """Returns a source and a row number for each position of one window of `size` positions."""
    positions = range(len(mix))[index * size :][:size]
    table = np.empty((2, len(positions)), np.int64)
    span = order.span(epoch, positions)
    table[0] = span.owners
    for source, places, its_epoch, its_positions in _locate(mix, span, positions):
        table[1][places] = numbers[source](its_epoch, its_positions)()
    return table.T


def _locate(
    mix: Mix, span: Span, positions: Positions
) -> Iterator[tuple[int, np.ndarray, int, Positions]]:
    """Translates positions in an epoch of the mix into positions in the epochs of its sources.

    Yields:
        Tuples `(source, places, epoch, own)`. They say that `positions[places]` of the mix are the
        positions `own` in epoch `epoch` of the source with the index `source`.
    """
    for source, places, first, offsets in span.draws(positions):
        rows = len(mix.parts[source])
        first_epoch, first = divmod(first, rows)
        if isinstance(offsets, range):
            # The source fills these places from consecutive positions of its own order. So one
            # range is yielded for each of the source's epochs that those positions reach into.
            first, done = first + offsets.start, 0
            while done < len(places):
                later, start = divmod(first + done, rows)
                count = min(rows - start, len(places) - done)
                filled = places[done : done + count]
                yield source, filled, first_epoch + later, range(start, start + count)
                done += count
            continue
        epochs, within = np.divmod(first + offsets, rows)
        cuts = [0, *(np.flatnonzero(np.diff(epochs)) + 1).tolist(), len(epochs)]
        for low, high in itertools.pairwise(cuts):
            yield source, places[low:high], first_epoch + int(epochs[low]), within[low:high]
