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
        One source for each fraction. `part[:]` reads all its rows.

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
    edges = list(itertools.accumulate(map(float, fractions), initial=0.0))
    if not math.isclose(edges[-1], 1, abs_tol=1e-6):
        raise ValueError(f"fractions must add up to 1, but {fractions!r} add up to {edges[-1]:g}.")
    sizes = np.diff([round(edge / edges[-1] * len(whole)) for edge in edges]).tolist()
    for fraction, size in zip(fractions, sizes, strict=True):
        if fraction and not size:
            raise ValueError(
                f"A fraction of {fraction} leaves none of the source's {len(whole):,} rows; use a "
                "larger one."
            )
    partition = _Partition(sizes, seed)
    return tuple(_Part(whole, partition, index) for index in range(len(sizes)))


class _Partition:
    """Deals each stratum of consecutive rows out to the parts, in proportion to their sizes.

    Both directions are then cheap, with nothing stored for each row: where a part's n-th row lies,
    and which rows of a file's block belong to a part.
    """

    def __init__(self, sizes: list[int], seed: int) -> None:
        rows = sum(sizes)
        self.size = max(_STRATUM_ROWS, math.isqrt(rows))
        self.full, short = divmod(rows, self.size)
        # before[s, p] rows of part p lie before stratum s.
        edges = [*range(0, rows, self.size), rows]
        self.before = np.array([apportion(edge, sizes) for edge in edges], np.int64)
        counts = np.diff(self.before, axis=0)
        # All full strata share a permutation, but each starts to deal at another place in it.
        turns = random_bits(make_key(seed, "split", "turns"), 0, len(counts)) % np.uint64(self.size)
        self._first = np.cumsum(counts, axis=1) - counts + turns.astype(np.int64)[:, None]
        self._deal = permutation(make_key(seed, "split", "full"), self.size if self.full else 0)
        self._last_deal = permutation(make_key(seed, "split", "last"), short)

    def rows(self, part: int, indices: np.ndarray) -> np.ndarray:
        """Returns where these rows of a part lie in the source."""
        before = self.before[:, part]
        strata = np.searchsorted(before, indices, side="right") - 1
        slots = indices - before[strata] + self._first[strata, part]
        rows = strata * self.size
        last = strata == self.full
        rows[last] += self._last_deal[slots[last] % max(len(self._last_deal), 1)]
        rows[~last] += self._deal[slots[~last] % self.size]
        return rows

    def mask(self, part: int, stratum: int) -> np.ndarray:
        """Returns which rows of a stratum belong to a part."""
        deal = self._deal if stratum < self.full else self._last_deal
        count = self.before[stratum + 1, part] - self.before[stratum, part]
        mask = np.zeros(len(deal), bool)
        mask[np.roll(deal, -self._first[stratum, part])[:count]] = True
        return mask

    def members(self, part: int, start: int, stop: int) -> np.ndarray:
        """Returns which rows from `start` to `stop` belong to a part, counted from `start`."""
        first = start // self.size
        mask = np.concatenate([self.mask(part, s) for s in range(first, -(-stop // self.size))])
        return np.flatnonzero(mask[start - first * self.size :][: stop - start])

    def counts(self, part: int, edges: list[int]) -> list[int]:
        """Returns how many rows of a part lie between each two of these ascending edges."""
        before = []
        for stratum, group in itertools.groupby(edges, lambda edge: edge // self.size):
            offsets = [edge % self.size for edge in group]
            members = np.flatnonzero(self.mask(part, stratum) if any(offsets) else [])
            before.extend(self.before[stratum, part] + np.searchsorted(members, offsets))
        return np.diff(before).tolist()


class _Part(Source):
    def __init__(self, whole: Source, partition: _Partition, index: int) -> None:
        self._whole = whole
        self._partition = partition
        self._index = index
        self.opaque = whole.opaque
        self.block_bytes = whole.block_bytes

    def __len__(self) -> int:
        return int(self._partition.before[-1, self._index])

    @cached_property
    def like(self) -> Any:
        return self._whole.like

    def read(self, rows: np.ndarray) -> Any:
        return self._whole.read(self._partition.rows(self._index, rows))

    def blocks(self) -> list[Block]:
        blocks = self._whole.blocks()
        edges = list(itertools.accumulate((block.rows for block in blocks), initial=0))
        counts = self._partition.counts(self._index, edges)
        return [
            block.select(count, partial(self._partition.members, self._index, *span))
            for block, count, span in zip(blocks, counts, itertools.pairwise(edges), strict=True)
            if count
        ]
