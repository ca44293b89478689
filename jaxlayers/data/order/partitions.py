"""An epoch in which each slice of a batch comes from a stretch of the source of its own.

Saved states stand for this order, so it may never change.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxlayers.data.order.permutation import make_key, permutation
from jaxlayers.data.order.row_order import WINDOW_ROWS, Positions, RowOrder


def edges(rows: int, count: int) -> list[int]:
    """Returns where each of `count` equal stretches starts, and the last one ends."""
    return [rows * index // count for index in range(count + 1)]


@dataclasses.dataclass(frozen=True)
class Partitions:
    """Maps positions in an epoch to stretches.

    Each stretch gives a full batch an equal slice, and the short last batch what it has left. What
    they have left is cut as the source is, so any shards that can share that batch get their own.
    """

    rows: int
    batch_size: int
    count: int

    def locate(self, positions: Positions) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yields each stretch with its indices among the positions, and its own positions there."""
        if isinstance(positions, range):
            positions = np.arange(positions.start, positions.stop)
        size = self.batch_size // self.count
        batches, slots = np.divmod(positions, self.batch_size)
        stretches, places = np.divmod(slots, size)
        full, short = divmod(self.rows, self.batch_size)
        if (last := batches == full).any():
            starts = np.array(edges(short, self.count))
            stretches[last] = np.searchsorted(starts, slots[last], side="right") - 1
            places[last] = slots[last] - starts[stretches[last]]
        places += batches * size
        order = np.argsort(stretches, kind="stable")
        for indices in np.split(order, np.flatnonzero(np.diff(stretches[order])) + 1):
            yield int(stretches[indices[0]]), indices, places[indices]

    def padded(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the positions that fill these slots of the last batch, and which are real.

        Each slice is padded from its own stretch: if that has nothing left, with its latest row.
        """
        size, short = self.batch_size // self.count, self.rows % self.batch_size
        stretches, places = np.divmod(slots, size)
        starts = np.array(edges(short, self.count))
        left = np.diff(starts)[stretches]
        latest = (stretches + 1) * size - 1 - self.batch_size
        picks = np.where(left, starts[stretches] + places % np.maximum(left, 1), latest)
        return self.rows - short + picks, places < left


class PartitionedRows(RowOrder):
    """The order of a source that is read by row: each stretch is shuffled by itself."""

    def __init__(self, partitions: Partitions, seed: int, shuffle: bool) -> None:
        super().__init__(partitions.rows, seed, shuffle, None)
        self._partitions = partitions
        self._edges = edges(partitions.rows, partitions.count)

    def window(self, epoch: int, index: int) -> np.ndarray:
        """Returns the rows at the positions of one window."""
        positions = range(index * WINDOW_ROWS, min((index + 1) * WINDOW_ROWS, self._rows))
        rows = np.empty(len(positions), np.int64)
        for stretch, indices, places in self._partitions.locate(positions):
            first, end = self._edges[stretch : stretch + 2]
            if self._shuffle:
                key = make_key(self._seed, "stretch", epoch, stretch)
                places = permutation(key, end - first, int(places[0]), int(places[-1]) + 1)
            rows[indices] = first + places
        return rows
