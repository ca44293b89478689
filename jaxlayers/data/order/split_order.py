"""Which rows of a source go to which part of a split, with nothing stored for each row.

The source is cut into strata of consecutive rows, and each stratum is shared among the parts in
proportion to their sizes. One permutation serves all strata of a length, and each stratum rotates
it by a random amount. For example, take strata of 5 rows, the permutation [3 0 4 1 2] and a split
of 60 to 40. The first part's pattern is the first three entries, sorted: rows 0, 3 and 4. A
stratum with a shift of 1 subtracts 1 modulo 5, and so gives that part its rows 2, 3 and 4.
"""

import math

import numpy as np

from jaxlayers.data.order.permutation import apportion, make_key, permutation, random_bits

_STRATUM_ROWS = 1 << 16


def divide(sizes: list[int], seed: int) -> list["Members"]:
    """Divides `sum(sizes)` rows at random into parts of these sizes."""
    rows = sum(sizes)
    size = max(_STRATUM_ROWS, math.isqrt(rows))
    edges = [*range(0, rows, size), rows]
    before = np.array([apportion(edge, sizes) for edge in edges], np.int64)
    shifts = random_bits(make_key(seed, "split", "turns"), 0, len(edges) - 1) % np.uint64(size)
    orders = {n: permutation(make_key(seed, "split", n), n) for n in set(np.diff(edges).tolist())}
    return [Members(size, before, i, shifts.astype(np.int64), orders) for i in range(len(sizes))]


class Members:
    """The rows of a source that belong to one part of a split, in their stored order.

    `at` tells where the part's n-th row lies in the source, for reading by row. `between` tells
    which rows of a range belong to the part, for reading in blocks.

    The source is cut into *strata*, which are ranges of consecutive rows. A random permutation of a
    stratum's rows is cut into one slice for each part, and this part's slice, sorted, is its
    *pattern*. Strata of one length share the permutation, so each *rotates* the pattern by
    subtracting its own random shift, modulo its length. In a stratum of 5 rows with a shift of 1,
    the pattern [0, 3, 4] gives the part the rows 4, 2 and 3.

    Args:
        size: The rows in a stratum. The last may have fewer.
        before: How many rows of each part lie before each stratum, and before the end.
        part: Which part this is.
        shifts: How far each stratum's pattern is rotated.
        orders: A permutation for each length of stratum.
    """

    def __init__(
        self,
        size: int,
        before: np.ndarray,
        part: int,
        shifts: np.ndarray,
        orders: dict[int, np.ndarray],
    ) -> None:
        self._size = size
        self.before = before[:, part]
        given = np.diff(before, axis=0)
        self._lengths, self._counts = given.sum(axis=1), given[:, part]
        self._shifts = shifts % self._lengths
        # The source is cut into strata, which are ranges of consecutive rows. Each part of the
        # split gets a slice of a permutation of a stratum's rows, and that slice, sorted, is its
        # pattern. Strata with the same length, slice start and slice size (`kinds`) have the same
        # pattern. Those three numbers hardly vary, so each distinct pattern is stored only once.
        kinds = np.stack([self._lengths, given[:, :part].sum(axis=1), self._counts], axis=1)
        kinds, kind_of = np.unique(kinds, axis=0, return_inverse=True)
        patterns = [np.sort(orders[length][first:][:count]) for length, first, count in kinds]
        self._patterns = np.concatenate([*patterns, np.zeros(0, np.int64)])
        self._starts = (np.cumsum(kinds[:, 2]) - kinds[:, 2])[kind_of.ravel()]
        # Each stratum (a range of consecutive source rows) gives this part the rows `(pattern -
        # shift) % length`, where `pattern` is sorted. For example, [0, 3, 4] with the shift 1 and
        # the length 5 gives [4, 2, 3]. `_firsts` has, for each stratum, the index of the smallest
        # of those rows, here 1, so that they can be listed in ascending order.
        self._firsts = np.zeros_like(self._shifts)
        for kind, pattern in enumerate(patterns):
            strata = kind_of.ravel() == kind
            self._firsts[strata] = np.searchsorted(pattern, self._shifts[strata])

    def at(self, indices: np.ndarray) -> np.ndarray:
        """Converts row numbers within this part of the split to row numbers in the whole source."""
        strata = np.searchsorted(self.before, indices, side="right") - 1
        entries = (indices - self.before[strata] + self._firsts[strata]) % self._counts[strata]
        places = self._patterns[self._starts[strata] + entries] - self._shifts[strata]
        return strata * self._size + places % self._lengths[strata]

    def between(self, start: int, stop: int) -> np.ndarray:
        """Returns the rows in `[start, stop)` that belong to this part of the split.

        `start` and `stop` are row numbers in the whole source, and the result counts from `start`.
        """
        pieces = []
        for stratum in range(start // self._size, -(-stop // self._size)):
            pattern = self._patterns[self._starts[stratum] :][: self._counts[stratum]]
            first, shift = (
                self._firsts[stratum],
                stratum * self._size - self._shifts[stratum] - start,
            )
            for piece, by in (
                (pattern[first:], shift),
                (pattern[:first], shift + self._lengths[stratum]),
            ):
                low, high = np.searchsorted(piece, [-by, stop - start - by])
                pieces.append(piece[low:high] + by)
        return np.concatenate(pieces)
