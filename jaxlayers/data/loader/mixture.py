"""Reads a `mix`: each source goes round its rows on a route of its own, an epoch to a lap."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from jaxlayers.data.core.threads import Threads
from jaxlayers.data.core.trees import Batch
from jaxlayers.data.loader.readers import Reader, Route, RowReader
from jaxlayers.data.order import shares
from jaxlayers.data.order.permutation import make_key
from jaxlayers.data.order.rows import Positions
from jaxlayers.data.sources.mix import Mix

_Plan = tuple[int, np.ndarray, Callable[[], Batch]]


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
        return _MixReader(self.source, readers, as_rows)


class _MixReader:
    def __init__(self, source: Mix, readers: dict[int, Reader], as_rows: bool) -> None:
        self._source = source
        self._readers = readers
        self._join = source.join_rows if as_rows else source.join
        self._in_blocks = source.in_blocks
        self._row_readers = {i: x for i, x in readers.items() if isinstance(x, RowReader)}
        self._gathers = self._row_readers == readers and not (as_rows or source.opaque)

    def plan(self, epoch: int, positions: Positions) -> Callable[[], Batch]:
        if self._gathers:
            return partial(self._gather, epoch, positions)
        # Blocks must be planned in order, in this thread. Other plans can wait for the worker.
        plans = list(self._plans(epoch, positions)) if self._in_blocks else None
        return partial(self._read, epoch, positions, plans)

    def _read(self, epoch: int, positions: Positions, plans: list[_Plan] | None) -> Batch:
        pieces = ((i, places, read()) for i, places, read in plans or self._plans(epoch, positions))
        return self._join(pieces, len(positions))

    def _gather(self, epoch: int, positions: Positions) -> Batch:
        pieces = [
            (source, places, self._row_readers[source].numbers(lap, at))
            for source, places, lap, at in self._laps(epoch, positions)
        ]
        return self._source.gather(pieces, len(positions))

    def _plans(self, epoch: int, positions: Positions) -> Iterator[_Plan]:
        for source, places, lap, at in self._laps(epoch, positions):
            yield source, places, self._readers[source].plan(lap, at)

    def _laps(
        self, epoch: int, positions: Positions
    ) -> Iterator[tuple[int, np.ndarray, int, Positions]]:
        """Yields a source, the places that it fills from one lap, that lap, and where in it."""
        unbroken = isinstance(positions, range)
        start = positions[0] if unbroken else int(np.min(positions))
        offsets = np.arange(len(positions)) if unbroken else np.subtract(positions, start)
        start += epoch * len(self._source)
        for source, places, first, offset in shares.draws(self._source.shares, start, offsets):
            rows = len(self._source.parts[source])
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
