"""The order of an epoch over a source that reads any row as cheaply as any other."""

from collections.abc import Iterator

import numpy as np

from jaxlayers.data.order.permutation import draw, make_key, permutation

# Indices into an epoch's sequence of rows: a range if they are consecutive, and otherwise an array,
# as when a shard takes only a slice of each batch.
Positions = range | np.ndarray

# The order is computed for a window of this many positions at once, to amortise NumPy's overhead.
WINDOW_ROWS = 1 << 16


def by_window(positions: Positions, size: int) -> Iterator[tuple[int, slice | np.ndarray]]:
    """Yields the index of each window that `positions` pass through, and their offsets in it."""
    if isinstance(positions, range):
        for window in range(positions.start // size, (positions.stop - 1) // size + 1):
            start = window * size
            yield window, slice(max(positions.start - start, 0), min(positions.stop - start, size))
    else:
        for piece in np.split(positions, np.flatnonzero(np.diff(positions // size)) + 1):
            window = int(piece[0]) // size
            yield window, piece - window * size


class RowOrder:
    """Maps a position in an epoch to a row: in stored order, shuffled, or drawn by weight."""

    layout = "rows"

    def __init__(self, rows: int, seed: int, shuffle: bool, weights: np.ndarray | None) -> None:
        self._rows = rows
        self._seed = seed
        self._shuffle = shuffle
        self._cumulative = None if weights is None else np.cumsum(weights)

    def window(self, epoch: int, index: int) -> np.ndarray:
        """Returns the rows at the positions of one window."""
        start = index * WINDOW_ROWS
        stop = min(start + WINDOW_ROWS, self._rows)
        if self._cumulative is not None:
            return draw(make_key(self._seed, "draws", epoch), self._cumulative, start, stop)
        if self._shuffle:
            return permutation(make_key(self._seed, "rows", epoch), self._rows, start, stop)
        return np.arange(start, stop)
