"""Reads a `mix`. Each source has its own order, and a lap is one pass over all its rows."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from jaxlayers.data.core.trees import Batch
from jaxlayers.data.loader.block_reader import Run
from jaxlayers.data.loader.routes import Reader, Route, plain_route, row_reader
from jaxlayers.data.order import mix_order
from jaxlayers.data.order.blocks import Budget
from jaxlayers.data.order.permutation import make_key
from jaxlayers.data.order.row_order import WINDOW_ROWS, Positions
from jaxlayers.data.sources.loadable import Loadable
from jaxlayers.data.sources.mix import Mix


def route_of(
    source: Loadable, seed: int, shuffle: bool, budget: Budget, weights: np.ndarray | None = None
) -> Route:
    """Returns the route of any source. That of a mix is the routes of its sources, as one."""
    if not isinstance(source, Mix):
        return plain_route(source, seed, shuffle, budget, weights)
    routes = {
        index: route_of(part, make_key(seed, "mix", index), shuffle, budget)
        for index, part in enumerate(source.parts)
        if source.shares[index]
    }
    # A source's order depends on its place in the list, in which those of weight 0 count too.
    parts = [(i, source.shares[i], len(route.source), route.layout) for i, route in routes.items()]
    layout = f"mix-{make_key(str(parts)):016x}"
    shuffles = [each for route in routes.values() for each in route.shuffles]
    return Route(source, layout, partial(_reader, source, routes), shuffles=shuffles)


def _reader(mix: Mix, routes: dict[int, Route], run: Run) -> Reader:
    numbers = {i: row_reader(np.asarray, x.windows) for i, x in routes.items() if x.windows}
    if len(numbers) == len(routes) and not run.as_rows and mix.can_gather:
        # Sources that are cheap to read by row write straight into the batch. That is planned a
        # window at a time: every short NumPy call would make the workers swap the GIL.
        return row_reader(lambda table: mix.gather(*table.T), partial(_table, mix, numbers))
    readers = {i: route.reader(run) for i, route in routes.items()}

    def plan(epoch: int, positions: Positions) -> Callable[[], Batch]:
        reads = [(i, to, readers[i](lap, at)) for i, to, lap, at in _laps(mix, epoch, positions)]
        return partial(mix.join_rows if run.as_rows else mix.join, reads, len(positions))

    return plan


def _table(mix: Mix, numbers: dict[int, Reader], epoch: int, index: int) -> np.ndarray:
    """Returns a source and one of its rows for each position of a window."""
    positions = range(len(mix))[index * WINDOW_ROWS :][:WINDOW_ROWS]
    table = np.empty((2, len(positions)), np.int64)
    for source, places, lap, at in _laps(mix, epoch, positions):
        table[0][places], table[1][places] = source, numbers[source](lap, at)()
    return table.T


def _laps(
    mix: Mix, epoch: int, positions: Positions
) -> Iterator[tuple[int, np.ndarray, int, Positions]]:
    """Yields a source, the places that it fills from one lap, that lap, and where in it."""
    unbroken = isinstance(positions, range)
    start = positions[0] if unbroken else int(np.min(positions))
    offsets = np.arange(len(positions)) if unbroken else np.subtract(positions, start)
    start += epoch * len(mix)
    for source, places, first, offset in mix_order.draws(mix.shares, start, offsets):
        rows = len(mix.parts[source])
        lap, first = divmod(first, rows)
        if unbroken:  # Then so are its draws.
            first, low = first + int(offset[0]), 0
            while low < len(places):
                later, at = divmod(first + low, rows)
                count = min(rows - at, len(places) - low)
                yield source, places[low : low + count], lap + later, range(at, at + count)
                low += count
            continue
        laps, within = np.divmod(first + offset, rows)
        cuts = [0, *(np.flatnonzero(np.diff(laps)) + 1).tolist(), len(laps)]
        for low, high in itertools.pairwise(cuts):
            yield source, places[low:high], lap + int(laps[low]), within[low:high]
