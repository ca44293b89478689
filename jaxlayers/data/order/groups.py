"""The order of an epoch whose batches are runs of rows with one label.

Saved states stand for this order, so it may never change.
"""

import hashlib

import numpy as np

from jaxlayers.data.order.permutation import make_key, permutation
from jaxlayers.data.order.row_order import WINDOW_ROWS, Positions


class GroupOrder:
    """Cuts the rows of each label into runs, and gives a label's runs to different batches.

    Args:
        labels: For each row, a number from 0 up. None is left out.
        size: The rows in a run.
        per_batch: The runs in a batch.
        fill: Whether a label's last rows are repeated to fill a run, or left out of the epoch.
    """

    def __init__(
        self, labels: np.ndarray, size: int, per_batch: int, fill: bool, seed: int, shuffle: bool
    ) -> None:
        self._labels, self._size, self._per_batch = labels, size, per_batch
        self._seed, self._shuffle = seed, shuffle
        self.counts = np.bincount(labels)
        self._runs = -(-self.counts // size) if fill else self.counts // size
        self.rows = int(self._runs.sum()) * size
        digest = hashlib.blake2b(labels.astype("<i8").data, digest_size=8).hexdigest()
        self.layout = f"groups-{size}-{digest}"
        self._epochs: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def window(self, epoch: int, index: int) -> np.ndarray:
        """Returns the rows at the positions of one window."""
        return self._epoch(epoch)[0][index * WINDOW_ROWS :][:WINDOW_ROWS]

    def real(self, epoch: int, positions: Positions) -> np.ndarray:
        """Returns which positions hold no row that is repeated to fill a run."""
        return self._epoch(epoch)[1][np.asarray(positions)]

    def _epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        epochs = self._epochs
        if epoch not in epochs:
            # A slower worker may still need the epoch before.
            self._epochs = epochs = dict(list(epochs.items())[-1:]) | {epoch: self._lay_out(epoch)}
        return epochs[epoch]

    def _order(self, size: int, *purpose: int | str) -> np.ndarray:
        if not self._shuffle:
            return np.arange(size)
        return permutation(make_key(self._seed, "groups", *purpose), size)

    def _lay_out(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        rows = self._order(len(self._labels), epoch, "rows")
        rows = rows[np.argsort(self._labels[rows], kind="stable")]
        labels = self._order(len(self.counts), epoch, "labels")
        runs = self._runs[labels]
        # Each run's label, and which of that label's runs it is.
        label = np.repeat(labels, runs)
        nth = np.arange(len(label)) - np.repeat(np.cumsum(runs) - runs, runs)
        order = self._into_batches(epoch, label)
        label, slots = label[order, None], nth[order, None] * self._size + np.arange(self._size)
        counts, starts = self.counts[label], (np.cumsum(self.counts) - self.counts)[label]
        return rows[(starts + slots % counts).ravel()], (slots < counts).ravel()

    def _into_batches(self, epoch: int, label: np.ndarray) -> np.ndarray:
        """Orders runs whose labels stand together, in rounds that give each batch one run."""
        batches = len(label) // self._per_batch
        runs = self._order(len(label), epoch, "runs")
        if not batches or self._per_batch == 1:
            return runs
        whole = batches * self._per_batch
        rounds = np.sort(runs[:whole]).reshape(self._per_batch, batches)
        table = np.empty((batches, self._per_batch), np.int64)
        for number, given in enumerate(rounds):
            to = self._order(batches, epoch, "round", number)
            if number:
                # A label that spans two rounds first takes the batches that do not have it yet.
                has_it = label[table[to, number - 1]] == label[given[0]]
                first = np.argsort(has_it, kind="stable")[: (label[given] == label[given[0]]).sum()]
                to = np.concatenate([to[first], np.delete(to, first)])
            table[to, number] = given
        return np.concatenate([table.ravel(), runs[whole:]])
