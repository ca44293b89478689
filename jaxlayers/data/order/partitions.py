"""The order of an epoch in which each slice of a batch comes from a partition of its own.

A partition is a range of consecutive rows. With 11 rows, 2 partitions and batches of 4, the
partitions are rows 0-4 and 5-10, and the unshuffled batches are [0 1 | 5 6], [2 3 | 7 8] and
[4 | 9 10]. A shard that takes the left slices never reads a row of the second partition.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxlayers.data.order.permutation import make_key, permutation
from jaxlayers.data.order.row_order import WINDOW_ROWS, Positions, RowOrder

# This string is hashed into the seed that shuffles each partition (a range of the source's rows).
# The word itself means nothing, but changing it would change the shuffle, on which saved states
# depend.
SEED_NAME = "stretch"


def edges(rows: int, count: int) -> list[int]:
    """Returns the bounds that cut `rows` rows into `count` nearly equal ranges.

    For example, `edges(11, 2)` is `[0, 5, 11]`.
    """
    return [rows * index // count for index in range(count + 1)]


@dataclasses.dataclass(frozen=True)
class Partitions:
    """Maps positions in an epoch to partitions.

    A partition is one of `count` nearly equal ranges of the source's rows, and each shard reads
    only its own partitions. Each partition gives an equal slice to every full batch, and its
    remaining rows to the short last batch. For example, with 11 rows, 2 partitions and batches of
    4, the unshuffled batches are [0 1 | 5 6], [2 3 | 7 8] and [4 | 9 10]. If the last batch divides
    evenly among the shards, each shard's slice of it also comes from that shard's own partitions.
    """

    rows: int
    batch_size: int
    count: int

    def locate(self, positions: Positions) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Finds the partition that fills each of `positions`.

        A partition is a range of the source's rows that fills one slice of every batch. For each
        partition that occurs, yields its number, the indices into `positions` that it fills, and
        for each of those, how many rows the partition has given earlier in the epoch.
        """
        if isinstance(positions, range):
            positions = np.arange(positions.start, positions.stop)
        size = self.batch_size // self.count
        batches, slots = np.divmod(positions, self.batch_size)
        partitions, places = np.divmod(slots, size)
        full, short = divmod(self.rows, self.batch_size)
        if (last := batches == full).any():
            starts = np.array(edges(short, self.count))
            partitions[last] = np.searchsorted(starts, slots[last], side="right") - 1
            places[last] = slots[last] - starts[partitions[last]]
        places += batches * size
        order = np.argsort(partitions, kind="stable")
        for indices in np.split(order, np.flatnonzero(np.diff(partitions[order])) + 1):
            yield int(partitions[indices[0]]), indices, places[indices]

    def padded(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the positions at indices `slots` of the padded last batch, and which are real.

        Each partition (a range of the source's rows) fills one slice of the batch, and pads that
        slice by repeating its own remaining rows. A partition with no rows left repeats the last
        row that it gave to the previous batch. The second result is false on the padding.
        """
        size, short = self.batch_size // self.count, self.rows % self.batch_size
        partitions, places = np.divmod(slots, size)
        starts = np.array(edges(short, self.count))
        left = np.diff(starts)[partitions]
        latest = (partitions + 1) * size - 1 - self.batch_size
        picks = np.where(left, starts[partitions] + places % np.maximum(left, 1), latest)
        return self.rows - short + picks, places < left


class PartitionedRows(RowOrder):
    """The order of a source that is read by row, for a loader with `partitions`.

    A partition is a range of the source's rows that fills one slice of every batch. Each partition
    is shuffled by itself.
    """

    def __init__(self, partitions: Partitions, seed: int, shuffle: bool) -> None:
        super().__init__(partitions.rows, seed, shuffle, None)
        self._partitions = partitions
        self._edges = edges(partitions.rows, partitions.count)

    def window(self, epoch: int, index: int) -> np.ndarray:
        """Returns the rows at the positions of one window."""
        positions = range(index * WINDOW_ROWS, min((index + 1) * WINDOW_ROWS, self._rows))
        rows = np.empty(len(positions), np.int64)
        for partition, indices, places in self._partitions.locate(positions):
            first, end = self._edges[partition : partition + 2]
            if self._shuffle:
                key = make_key(self._seed, SEED_NAME, epoch, partition)
                places = permutation(key, end - first, int(places[0]), int(places[-1]) + 1)
            rows[indices] = first + places
        return rows
