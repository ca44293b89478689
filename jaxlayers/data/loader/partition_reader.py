"""Reads a source in stretches, of which a shard opens only its own."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from jaxlayers.data.core.trees import Batch
from jaxlayers.data.loader.block_reader import Run
from jaxlayers.data.loader.mix_reader import route_of
from jaxlayers.data.loader.routes import Reader, Route, by_row
from jaxlayers.data.order.blocks import Budget
from jaxlayers.data.order.partitions import PartitionedRows, Partitions, edges
from jaxlayers.data.order.permutation import make_key
from jaxlayers.data.order.row_order import Positions
from jaxlayers.data.sources.concatenate import Concatenation
from jaxlayers.data.sources.loadable import Block, Loadable, View
from jaxlayers.data.sources.mix import Mix


def partitioned_route(
    source: Loadable, partitions: Partitions, seed: int, shuffle: bool, budget: Budget
) -> Route:
    """Returns the routes of a source's stretches, as one. It checks the loader's arguments."""
    count, batch_size = partitions.count, partitions.batch_size
    if batch_size % count:
        raise ValueError(f"batch_size={batch_size} must be a multiple of partitions={count}.")
    stretches = _cut(source, count)
    # Even without a shuffle the order is another, so every state names it.
    name = f"{count}-partitions"
    if not (isinstance(source, Mix) or source.in_blocks):
        # One gather for all of a shard's slices costs less than one for each.
        order = PartitionedRows(partitions, seed, shuffle)
        return by_row(source, f"{name}-{order.layout}", order.window)
    routes = [
        route_of(stretch, make_key(seed, "stretch", index), shuffle, budget)
        for index, stretch in enumerate(stretches)
    ]
    layout = f"{name}-{make_key(str([route.layout for route in routes])):016x}"
    by_source = zip(*(route.shuffles for route in routes), strict=True)
    shuffles = [list(itertools.chain(*each)) for each in by_source]
    return Route(source, layout, partial(_reader, partitions, routes), shuffles=shuffles)


def _reader(partitions: Partitions, routes: list[Route], run: Run) -> Reader:
    whole = Concatenation([route.source for route in routes], None, {})
    opened = cache(lambda stretch: routes[stretch].reader(run))

    def plan(epoch: int, positions: Positions) -> Callable[[], Batch]:
        # All are opened first, so that each knows with how many it shares the memory.
        located = [(opened(found[0]), *found) for found in partitions.locate(positions)]
        reads = []
        for reader, stretch, indices, places in located:
            unbroken = (np.diff(places) == 1).all()
            at = range(int(places[0]), int(places[-1]) + 1) if unbroken else places
            reads.append((stretch, indices, reader(epoch, at)))
        return partial(whole.join_rows if run.as_rows else whole.join, reads, len(positions))

    return plan


def _cut(source: Loadable, count: int) -> list[Loadable]:
    """Returns a stretch for each partition. That of a mix is a mix of its sources' stretches."""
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
    return [_Stretch(source, span, list(_within(span, blocks, starts))) for span in spans]


def _within(span: range, blocks: list[Block], starts: list[int]) -> Iterator[Block]:
    low, high = bisect.bisect(starts, span.start) - 1, bisect.bisect_left(starts, span.stop)
    for block, start in zip(blocks[low:high], starts[low:high], strict=False):
        first, end = max(span.start - start, 0), min(span.stop - start, block.rows)
        whole = end - first == block.rows
        yield block if whole else block.select(end - first, partial(np.arange, first, end))


class _Stretch(View):
    def __init__(self, whole: Loadable, span: range, blocks: list[Block]) -> None:
        super().__init__(whole, len(span), partial(np.add, span.start))
        self._blocks = blocks

    def blocks(self) -> list[Block]:
        return self._blocks
