"""Reads a `mix`: each source goes round its rows on a route of its own, an epoch to a lap."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxlayers.data.core.threads import Threads
from jaxlayers.data.core.trees import Batch
from jaxlayers.data.loader.readers import Reader, Route, RowReader
from jaxlayers.data.order import shares
from jaxlayers.data.order.permutation import make_key
from jaxlayers.data.order.rows import WINDOW_ROWS, Positions
from jaxlayers.data.sources.mix import Mix


class MixRoute(Route):
    """The routes of a mix's sources, as one."""

    source: Mix

    def __init__(self, source: Mix, seed: int, shuffle: bool) -> None:
        self.source = source
        self._routes: dict[int, Route] = {}
        for index, part in enumerate(source.parts):
            key = make_key(seed, "mix", index)
            if isinstance(part, Mix):
                self._routes[index] = MixRoute(part, key, shuffle)
            elif source.shares[index]:
                self._routes[index] = Route(part, key, shuffle, None)
        parts = [(source.shares[i], len(r.source), r.layout) for i, r in self._routes.items()]
        self.layout = f"mix-{make_key(str(parts)):016x}"

    def warn_of_a_poor_shuffle(self) -> None:
        """Warns for each source."""
        for route in self._routes.values():
            route.warn_of_a_poor_shuffle()

    def reader(self, threads: Threads, workers: int, as_rows: bool = False) -> Reader:
        """Returns a reader for one run."""
        readers = {i: route.reader(threads, workers, as_rows) for i, route in self._routes.items()}
        by_row = {i: reader for i, reader in readers.items() if isinstance(reader, RowReader)}
        if by_row == readers and not (as_rows or self.source.opaque):
            return _Gathering(self.source, by_row)
        return _Joining(self.source, readers, as_rows)


class _Joining:
    """Has each source read its rows, and joins what they give."""

    def __init__(self, source: Mix, readers: dict[int, Reader], as_rows: bool) -> None:
        self._source = source
        self._readers = readers
        self._join = source.join_rows if as_rows else source.join

    def plan(self, epoch: int, positions: Positions) -> Callable[[], Batch]:
        plans = [
            (source, places, self._readers[source].plan(lap, at))
            for source, places, lap, at in _laps(self._source, epoch, positions)
        ]
        return lambda: self._join(((i, to, read()) for i, to, read in plans), len(positions))


class _Gathering:
    """Has sources that are cheap to read by row write straight into the batch.

    It plans a window at a time: every short NumPy call would make the workers swap the GIL.
    """

    def __init__(self, source: Mix, readers: dict[int, RowReader]) -> None:
        self._source = source
        self._table = RowReader(source, _Table(source, readers), as_rows=False)

    def plan(self, epoch: int, positions: Positions) -> Callable[[], Batch]:
        return lambda: self._source.gather(*self._table.numbers(epoch, positions).T)


class _Table(NamedTuple):
    source: Mix
    readers: dict[int, RowReader]

    def window(self, epoch: int, index: int) -> np.ndarray:
        """Returns a source and one of its rows for each position."""
        positions = range(len(self.source))[index * WINDOW_ROWS :][:WINDOW_ROWS]
        table = np.empty((2, len(positions)), np.int64)
        for source, places, lap, at in _laps(self.source, epoch, positions):
            table[0][places], table[1][places] = source, self.readers[source].numbers(lap, at)
        return table.T


def _laps(
    mix: Mix, epoch: int, positions: Positions
) -> Iterator[tuple[int, np.ndarray, int, Positions]]:
    """Yields a source, the places that it fills from one lap, that lap, and where in it."""
    unbroken = isinstance(positions, range)
    start = positions[0] if unbroken else int(np.min(positions))
    offsets = np.arange(len(positions)) if unbroken else np.subtract(positions, start)
    start += epoch * len(mix)
    for source, places, first, offset in shares.draws(mix.shares, start, offsets):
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
