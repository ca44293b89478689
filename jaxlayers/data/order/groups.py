"""The order of an epoch whose batches consist of groups of rows with one label.

Each label's rows are shuffled and cut into groups. The groups are lined up label by label, and
dealt to the batches like cards, in rounds that give each batch one group. A label's groups are
neighbours in the line, so they go to different batches.

For example, six groups with the labels A A B B C C make three batches of two. The first round deals
A A B. The second deals B C C, and gives its B to a batch that has no B yet. The batches are then,
in some order, [A B], [A C] and [B C].
"""

import copy
import hashlib

import numpy as np

from jaxlayers.data.order.permutation import make_key, permutation
from jaxlayers.data.order.row_order import WINDOW_ROWS, Positions


class GroupOrder:
    """Cuts the rows of each label into groups, and gives a label's groups to different batches.

    Args:
        labels: Each row's label, as an integer from 0 up. Every number up to the largest occurs.
        size: The rows in a group.
        per_batch: The groups in a batch.
        fill: Whether to fill a label's last group by repeating rows. If false, a group that is not
            full is left out.
    """

    def __init__(
        self, labels: np.ndarray, size: int, per_batch: int, fill: bool, seed: int, shuffle: bool
    ) -> None:
        self._labels, self._size, self._per_batch = labels, size, per_batch
        self._seed, self._shuffle = seed, shuffle
        self.counts = np.bincount(labels)
        self._groups = -(-self.counts // size) if fill else self.counts // size
        self.rows = int(self._groups.sum()) * size
        self._digest = hashlib.blake2b(labels.astype("<i8").data, digest_size=8).hexdigest()
        # A group is `size` rows with one label, and a batch is `per_batch` groups. This flag is
        # true if the epoch ends in a short batch whose groups are picked to have distinct labels.
        # If it is false, a short last batch gets random groups.
        self._chooses_last = fill and self.rows % (size * per_batch) > 0
        self._epochs: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    @property
    def layout(self) -> str:
        """Names this order in a saved state, by its rows per group and a hash of the rows' labels.

        The suffix marks an order that picks distinct labels for a short last batch. It tells that
        order apart from the older version (see `earlier`), which fills that batch at random.
        """
        return f"groups-{self._size}-{self._digest}" + "-last-by-label" * self._chooses_last

    def earlier(self) -> "GroupOrder":
        """Returns this order as `OrderVersion.SECOND` had it, for resuming that version's states.

        A batch consists of groups of rows with one label. That version fills a short last batch
        with random groups, whereas later ones pick groups with distinct labels.
        """
        earlier = copy.copy(self)
        earlier._chooses_last, earlier._epochs = False, {}
        return earlier

    def window(self, epoch: int, index: int) -> np.ndarray:
        """Returns the rows at the positions of one window."""
        return self._epoch(epoch)[0][index * WINDOW_ROWS :][:WINDOW_ROWS]

    def real(self, epoch: int, positions: Positions) -> np.ndarray:
        """Returns a mask of `positions` that is false where the row is only padding.

        The rows of each label are cut into groups of equal size. With `fill`, a label's last group
        is padded to that size by repeating rows of the label.
        """
        return self._epoch(epoch)[1][np.asarray(positions)]

    def _epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        epochs = self._epochs
        if epoch not in epochs:
            # The previously computed epoch stays cached too, since a slower worker may still need
            # it.
            self._epochs = epochs = dict(list(epochs.items())[-1:]) | {epoch: self._lay_out(epoch)}
        return epochs[epoch]

    def _order(self, size: int, *purpose: int | str) -> np.ndarray:
        if not self._shuffle:
            return np.arange(size)
        return permutation(make_key(self._seed, "groups", *purpose), size)

    def _lay_out(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the row at each position of an epoch, and a mask that is false on padding.

        Padding is the rows that are repeated to make a label's count a multiple of the group size.
        """
        rows = self._order(len(self._labels), epoch, "rows")
        rows = rows[np.argsort(self._labels[rows], kind="stable")]
        labels = self._order(len(self.counts), epoch, "labels")
        groups = self._groups[labels]
        # The rows of each label are cut into groups of `_size` rows. For each group, `label` holds
        # its label, and `nth` its index among the groups of that label.
        label = np.repeat(labels, groups)
        nth = np.arange(len(label)) - np.repeat(np.cumsum(groups) - groups, groups)
        order = self._into_batches(epoch, label, nth)
        label, slots = label[order, None], nth[order, None] * self._size + np.arange(self._size)
        counts, starts = self.counts[label], (np.cumsum(self.counts) - self.counts)[label]
        return rows[(starts + slots % counts).ravel()], (slots < counts).ravel()

    def _into_batches(self, epoch: int, label: np.ndarray, nth: np.ndarray) -> np.ndarray:
        """Assigns the groups to batches, and returns the groups' indices, batch after batch.

        A group is some rows with one label. Group `i` has the label `label[i]`, and is number
        `nth[i]` among that label's groups, which have consecutive indices. The groups are dealt
        like cards, one to each batch in a round, so that a label's groups go to different batches.
        """
        batches = len(label) // self._per_batch
        groups = self._order(len(label), epoch, "runs")
        if not batches or self._per_batch == 1:
            return groups
        if self._chooses_last:
            # A group is some rows with one label. The short last batch takes the groups at the end
            # of `groups`, so one group of each label is sorted there to give it distinct labels.
            # Labels with more groups than there are full batches go at the very end: unless the
            # short batch takes one of their groups, a full batch must hold that label twice.
            of_label = self._groups[label[groups]]
            groups = groups[np.lexsort((of_label > batches, nth[groups] - of_label))]
        whole = batches * self._per_batch
        rounds = np.sort(groups[:whole]).reshape(self._per_batch, batches)
        table = np.empty((batches, self._per_batch), np.int64)
        for number, given in enumerate(rounds):
            to = self._order(batches, epoch, "round", number)
            if number:
                # Each round gives one group (some rows with one label) to every batch, and a batch
                # should not get a label twice. The groups are sorted by label, so one label can
                # span two rounds, as B does in A A B and B C C. The groups of this round's first
                # label therefore go first to the batches that did not get it in the previous round.
                has_it = label[table[to, number - 1]] == label[given[0]]
                first = np.argsort(has_it, kind="stable")[: (label[given] == label[given[0]]).sum()]
                to = np.concatenate([to[first], np.delete(to, first)])
            table[to, number] = given
        return np.concatenate([table.ravel(), groups[whole:]])
