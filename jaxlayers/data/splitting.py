"""Disjoint random parts of a source."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxlayers.data import checks
from jaxlayers.data.adapt import as_source
from jaxlayers.data.permutation import apportion, make_key, permutation, random_bits
from jaxlayers.data.source import Block, Source

_STRATUM_ROWS = 1 << 16


def split(source: Any, fractions: Sequence[float], *, seed: int = 0) -> tuple[Source, ...]:
    """Splits a source at random into disjoint sources that cover it, and copies nothing.

    The parts depend on the number of rows, `fractions` and `seed` alone. So two sources of one
    length split alike, whatever their columns and however they are stored.

    Args:
        source: Anything that `DataLoader` takes.
        fractions: Each part's share of the rows. They must add up to 1.
        seed: Fixes which rows go where.

    Returns:
        One source for each fraction, its rows in their stored order. `part[:]` reads them all.

    Examples:
        >>> import numpy as np
        >>> import jaxlayers as jl
        >>> train, test = jl.split(np.arange(10), [0.8, 0.2])
        >>> len(train), len(test)
        (8, 2)
        >>> sorted([*train[:], *test[:]]) == list(range(10))
        True
    """
    whole = as_source(source)
    seed = checks.integer("seed", seed, 0)
    if np.ndim(fractions) != 1 or not all(fraction >= 0 for fraction in fractions):
        raise ValueError(f"Expected fractions such as [0.8, 0.2], but got {fractions!r}.")
    ends = list(itertools.accumulate(map(float, fractions), initial=0.0))
    if not math.isclose(ends[-1], 1, abs_tol=1e-6):
        raise ValueError(f"fractions must add up to 1, but {fractions!r} add up to {ends[-1]:g}.")
    sizes = np.diff([round(end / ends[-1] * len(whole)) for end in ends]).tolist()
    for fraction, size in zip(fractions, sizes, strict=True):
        if fraction and not size:
            raise ValueError(
                f"A fraction of {fraction} leaves none of the source's {len(whole):,} rows; use a "
                "larger one."
            )
    # All full strata share a permutation, but each is turned by an amount of its own.
    size = max(_STRATUM_ROWS, math.isqrt(len(whole)))
    edges = [*range(0, len(whole), size), len(whole)]
    before = np.array([apportion(edge, sizes) for edge in edges], np.int64)
    turns = random_bits(make_key(seed, "split", "turns"), 0, len(edges) - 1) % np.uint64(size)
    deals = {n: permutation(make_key(seed, "split", n), n) for n in set(np.diff(edges).tolist())}
    return tuple(
        _Part(whole, _Members(size, before, part, turns.astype(np.int64), deals))
        for part in range(len(sizes))
    )


class _Members:
    """The rows of one part, in their stored order.

    Each stratum of consecutive rows is dealt out to the parts in proportion to their sizes. Both
    directions are then cheap, with nothing stored for each row: where the part's n-th row lies, and
    which rows of a file's block belong to the part.

    Args:
        size: The rows in a stratum. The last may have fewer.
        before: How many rows of each part lie before each stratum, and before the end.
        part: Which part this is.
        turns: How far each stratum's pattern is rotated.
        deals: A permutation for each length of stratum.
    """

    def __init__(
        self, size: int, before: np.ndarray, part: int, turns: np.ndarray, deals: dict[int, Any]
    ) -> None:
        self._size = size
        self.before = before[:, part]
        dealt = np.diff(before, axis=0)
        self._lengths, self._counts = dealt.sum(axis=1), dealt[:, part]
        self._turns = turns % self._lengths
        # Strata differ only by rounding in what they deal, so a few patterns serve them all.
        hands = np.stack([self._lengths, dealt[:, :part].sum(axis=1), self._counts], axis=1)
        hands, hand_of = np.unique(hands, axis=0, return_inverse=True)
        patterns = [np.sort(deals[length][first:][:count]) for length, first, count in hands]
        self._patterns = np.concatenate([*patterns, np.zeros(0, np.int64)])
        self._starts = (np.cumsum(hands[:, 2]) - hands[:, 2])[hand_of.ravel()]
        # The entry of its pattern that a stratum's turn brings to the front.
        self._fronts = np.zeros_like(self._turns)
        for hand, pattern in enumerate(patterns):
            strata = hand_of.ravel() == hand
            self._fronts[strata] = np.searchsorted(pattern, self._turns[strata])

    def at(self, indices: np.ndarray) -> np.ndarray:
        """Returns where these rows of the part lie in the source."""
        strata = np.searchsorted(self.before, indices, side="right") - 1
        entries = (indices - self.before[strata] + self._fronts[strata]) % self._counts[strata]
        places = self._patterns[self._starts[strata] + entries] - self._turns[strata]
        return strata * self._size + places % self._lengths[strata]

    def between(self, start: int, stop: int) -> np.ndarray:
        """Returns the part's rows between two rows of the source, counted from `start`."""
        pieces = []
        for stratum in range(start // self._size, -(-stop // self._size)):
            pattern = self._patterns[self._starts[stratum] :][: self._counts[stratum]]
            front, shift = (
                self._fronts[stratum],
                stratum * self._size - self._turns[stratum] - start,
            )
            for piece, by in (
                (pattern[front:], shift),
                (pattern[:front], shift + self._lengths[stratum]),
            ):
                low, high = np.searchsorted(piece, [-by, stop - start - by])
                pieces.append(piece[low:high] + by)
        return np.concatenate(pieces)


class _Part(Source):
    def __init__(self, whole: Source, members: _Members) -> None:
        self._whole = whole
        self._members = members
        self.opaque = whole.opaque
        self.block_bytes = whole.block_bytes

    def __len__(self) -> int:
        return int(self._members.before[-1])

    @cached_property
    def like(self) -> Any:
        return self._whole.like

    def read(self, rows: np.ndarray) -> Any:
        return self._whole.read(self._members.at(rows))

    def blocks(self) -> list[Block]:
        blocks = []
        start = 0
        for block in self._whole.blocks():
            pick = partial(self._members.between, start, start := start + block.rows)
            if count := len(pick()):
                blocks.append(block.select(count, pick))
        return blocks
