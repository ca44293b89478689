"""Which source of a mix fills each position, and how many rows that source has given before.

The pattern is regular, so that any batch holds the sources in proportion. After `n` positions, a
source with the share `p` has filled `floor(n * p + 1/2)` of them: at 3 to 1, the pattern is
A A B A, A A B A and so on. More than two sources are halved repeatedly by the same rule.

A regular pattern would line up with the slices of a batch: on four shards, the third would get
every B. So each batch rotates its part of the pattern by a random amount. Partitions would line up
too, by all giving their B in the same batch. So each replaces the 1/2 with an offset of its own.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxlayers.data.order.permutation import make_key, random_bits
from jaxlayers.data.order.row_order import Positions

# The weights of a mix are scaled to integers with about this sum. A weight times a number of
# positions below 2**30 then fits into int64.
_TOTAL = 1 << 32
# `_ranks` makes permutations from the square roots of these primes. The multiples of each root are
# spread evenly modulo 1, and independently of those of the other roots.
_PRIMES = (2, 5, 3, 13, 7, 29, 11, 17)
_SPAN_ROWS = 1 << 12


class Draws(NamedTuple):
    """The rows that one source gives to some positions.

    Attributes:
        source: The source's index in the mix.
        places: The indices, among the positions asked for, of those that it fills.
        first: A Python integer to add to `offsets`. The sum may be too large for int64.
        offsets: With `first`, how many rows the source has given before each of these. It is a
            range if the positions are.
    """

    source: int
    places: np.ndarray
    first: int
    offsets: range | np.ndarray


class Stagger(NamedTuple):
    """Gives each partition another rounding offset, so that they take turns.

    The offsets are evenly spaced between 0 and 1, which makes the partitions' rounding errors
    cancel. Each halving of the sources, counted by `depth`, deals them out in another order.
    """

    partition: int = 0
    partitions: int = 1
    depth: int = 0

    def offset(self, total: int) -> int:
        """Returns this partition's rounding offset, a fraction below 1, multiplied by `total`.

        After `n` positions, a source with the share `p` has given `floor(n * p + offset)` rows.
        """
        rank = _ranks(self.partitions, self.depth)[self.partition]
        return total * (2 * rank + 1) // (2 * self.partitions)

    def deeper(self, halvings: int) -> "Stagger":
        """Returns the offsets to use `halvings` levels further down the tree of sources."""
        return self._replace(depth=self.depth + halvings)


@functools.lru_cache(maxsize=256)
def _ranks(count: int, depth: int) -> list[int]:
    """Ranks the first `count` multiples of a prime's square root by their fractional parts."""
    root = math.isqrt(_PRIMES[depth % len(_PRIMES)] << 64)
    return np.argsort(np.argsort([i * root % (1 << 32) for i in range(count)])).tolist()


def to_shares(weights: Sequence[float]) -> list[int]:
    """Returns integers in the proportions of `weights`. A positive weight stays positive."""
    total = sum(map(Fraction, weights))
    return [max(round(Fraction(w) / total * _TOTAL), int(w > 0)) for w in weights]


def _halve(
    shares: Sequence[int], sources: list[int], start: int, steps: np.ndarray, stagger: Stagger
) -> tuple[list[int], list[int], int, np.ndarray]:
    """Cuts `sources` into two halves, and counts the positions that the first half fills.

    Each halving rounds once, so over any range of positions a source is off its share by less than
    one row for each halving.

    Returns:
        The two halves, how many positions before `start` the first half has filled, and how many
        more it has filled before each of `start + steps`.
    """
    first, second = sources[: len(sources) // 2], sources[len(sources) // 2 :]
    share, total = (sum(shares[i] for i in half) for half in (first, sources))
    given, rest = divmod(start * share + stagger.offset(total), total)
    return first, second, given, (steps * share + rest) // total


def pattern(shares: Sequence[int], start: int, offsets: np.ndarray) -> Iterator[Draws]:
    """Yields the sources that fill the positions `start + offsets`, which need not be sorted."""

    def share_out(
        sources: list[int], places: np.ndarray, start: int, offsets: np.ndarray
    ) -> Iterator[Draws]:
        if len(sources) == 1:
            yield Draws(sources[0], places, start, offsets)
            return
        steps = np.stack([offsets, offsets + 1])
        first, second, given, (before, after) = _halve(shares, sources, start, steps, Stagger())
        for half, mask, its_start, its_offsets in (
            (first, after > before, given, before),
            (second, after == before, start - given, offsets - before),
        ):
            if (at := np.flatnonzero(mask)).size:
                yield from share_out(half, places.take(at), its_start, its_offsets.take(at))

    if len(offsets):
        sources = [i for i, share in enumerate(shares) if share]
        yield from share_out(sources, np.arange(len(offsets)), start, offsets)


class Span(NamedTuple):
    """The pattern over consecutive positions of an epoch.

    Attributes:
        start: The first position.
        owners: The source that fills each position.
        sources: For each source, its index, the offsets from `start` that it fills, and how many
            rows it has given before `start`.
    """

    start: int
    owners: np.ndarray
    sources: list[tuple[int, np.ndarray, int]]

    def draws(self, positions: Positions) -> Iterator[Draws]:
        """Yields the draws of each source that fills some of these positions."""
        if isinstance(positions, range):
            ends = positions.start - self.start, positions.stop - self.start
            for source, filled, given in self.sources:
                low, high = filled.searchsorted(ends).tolist()
                if low < high:
                    yield Draws(source, filled[low:high] - ends[0], given, range(low, high))
            return
        wanted = positions - self.start
        owners = self.owners.take(wanted)
        for source, filled, given in self.sources:
            if (places := np.flatnonzero(owners == source)).size:
                yield Draws(source, places, given, filled.searchsorted(wanted.take(places)))


@dataclasses.dataclass(frozen=True)
class MixOrder:
    """The pattern of one mix, with its rotation.

    Attributes:
        shares: The sources' weights, as integers.
        rows: The length of an epoch.
        seed: Fixes the rotations.
        batch_size: The pattern is rotated within batches of this size. With 1, it stays as it is.
        stagger: Which partition this mix is.
    """

    shares: Sequence[int]
    rows: int
    seed: int
    batch_size: int
    stagger: Stagger

    def around(self, positions: Positions) -> range:
        """Returns a range of whole batches that holds these positions, to pass to `span`."""
        if isinstance(positions, range):
            low, high = positions.start, positions.stop
        else:
            low, high = int(positions.min()), int(positions.max()) + 1
        size = self.span_rows
        return range(low - low % size, min(high + -high % size, self.rows))

    @property
    def span_rows(self) -> int:
        """How many positions to compute at once, so that small batches share NumPy's overhead."""
        return max(_SPAN_ROWS // self.batch_size, 1) * self.batch_size

    def span(self, epoch: int, positions: range) -> Span:
        """Computes the pattern over a range that `around` has returned."""
        given: dict[int, int] = {}
        dtype = np.min_scalar_type(len(self.shares))

        def share_out(sources: list[int], start: int, count: int, stagger: Stagger) -> np.ndarray:
            if len(sources) == 1:
                given[sources[0]] = start
                return np.full(count, sources[0], dtype)
            steps = np.arange(count + 1)
            first, second, done, before = _halve(self.shares, sources, start, steps, stagger)
            is_first, taken, stagger = before[1:] > before[:-1], int(before[-1]), stagger.deeper(1)
            owners = np.empty(count, dtype)
            owners[is_first.nonzero()] = share_out(first, done, taken, stagger)
            owners[(~is_first).nonzero()] = share_out(second, start - done, count - taken, stagger)
            return owners

        sources = [i for i, share in enumerate(self.shares) if share]
        start = epoch * self.rows + positions.start
        owners = share_out(sources, start, len(positions), self.stagger)
        if self.batch_size > 1:
            # Only the pattern moves: each source fills its new places with its rows in their order.
            self._rotate(owners, epoch, positions.start // self.batch_size)
        found = [(i, np.flatnonzero(owners == i), given[i]) for i in sources]
        return Span(positions.start, owners, found)

    def _rotate(self, owners: np.ndarray, epoch: int, first: int) -> None:
        """Rotates each batch's part of the pattern in place. `owners` starts with batch `first`."""
        full, short = divmod(len(owners), self.batch_size)
        bits = random_bits(make_key(self.seed, "rotation", epoch), first, first + full + 1)
        shifts = (bits >> np.uint64(1)).astype(np.int64)
        if short:
            owners[-short:] = np.roll(owners[-short:], shifts[full] % short)
        if full:
            # Every rotation of a batch is a slice of that batch concatenated with itself.
            size = self.batch_size
            batches = owners[: full * size].reshape(full, size)
            windows = sliding_window_view(np.concatenate([batches, batches], 1), size, 1)
            batches[:] = windows[np.arange(full), size - shifts[:full] % size]
