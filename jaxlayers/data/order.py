"""The order of an epoch over a source that reads any row as cheaply as any other."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from jaxlayers.data.permutation import draw, make_key, permutation
from jaxlayers.data.source import Source
from jaxlayers.data.threads import Pool, Task, Threads

Positions = range | np.ndarray

# The order is worked out this many positions at a time, to spread NumPy's cost for each call.
_WINDOW_ROWS = 1 << 16


def by_window(positions: Positions, size: int) -> Iterator[tuple[int, slice | np.ndarray]]:
    """Cuts positions where they change window. Yields each window and the places in it."""
    if isinstance(positions, range):
        for window in range(positions.start // size, (positions.stop - 1) // size + 1):
            start = window * size
            yield window, slice(max(positions.start - start, 0), min(positions.stop - start, size))
    else:
        for run in np.split(positions, np.flatnonzero(np.diff(positions // size)) + 1):
            window = int(run[0]) // size
            yield window, run - window * size


class RowOrder:
    """Maps a position in an epoch to a row: the same one, a shuffled one or a weighted draw."""

    def __init__(
        self, source: Source, seed: int, shuffle: bool, weights: np.ndarray | None
    ) -> None:
        self.source = source
        self._seed = seed
        self._shuffle = shuffle
        self._cumulative = None if weights is None else np.cumsum(weights)
        # Says what else the order depends on, so that a state is not resumed in another order.
        self.layout = "rows"

    def window(self, epoch: int, index: int) -> np.ndarray:
        """Returns the rows at the positions of one window."""
        start = index * _WINDOW_ROWS
        stop = min(start + _WINDOW_ROWS, len(self.source))
        if self._cumulative is not None:
            return draw(make_key(self._seed, "draws", epoch), self._cumulative, start, stop)
        if self._shuffle:
            return permutation(make_key(self._seed, "rows", epoch), len(self.source), start, stop)
        return np.arange(start, stop)

    def reader(self, threads: Threads, workers: int) -> "RowReader":
        """Returns a reader for one run."""
        return RowReader(self, threads)


class RowReader:
    """Plans reads in one thread, for others to carry out."""

    def __init__(self, order: RowOrder, threads: Threads) -> None:
        self._order = order
        self._on_demand = Pool(threads)
        self._latest: dict[tuple[int, int], Task[np.ndarray]] = {}

    def plan(self, epoch: int, positions: Positions) -> Callable[[], Any]:
        """Returns a function that reads the rows at these positions."""
        parts = []
        for index, places in by_window(positions, _WINDOW_ROWS):
            if (epoch, index) not in self._latest:
                task = self._on_demand.submit(partial(self._order.window, epoch, index))
                self._latest = {(epoch, index): task}
            parts.append((self._latest[epoch, index], places))
        source = self._order.source
        return lambda: source.read(np.concatenate([rows.result()[at] for rows, at in parts]))
