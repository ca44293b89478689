"""Which source of a mix fills each position, and how many rows that source has given before.

The *pattern* is the sequence of sources over the positions. It is regular, so that any batch holds
the sources in proportion. After `n` positions, a source with the share `p` has filled
`floor(n * p + 1/2)` of them: with two sources at 3 to 1, the pattern is A A B A, A A B A and so on.
A list of more than two sources is cut into two halves, the same rule shares the positions between
the halves, and each half is then cut again.

A regular pattern would line up with the shards' slices of a batch: with batches of 4 on four
shards, the third shard would get every B. So each batch rotates its part of the pattern by a random
amount. With the loader's `partitions`, each partition is a mix of its own, and all would give their
B in the same batch. So each partition replaces the 1/2 with a different offset.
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
# `_ranks` makes a permutation from the square root of one of these primes, by ranking the
# fractional parts of the root's multiples. Those fractions are spread evenly between 0 and 1, and
# each prime gives an unrelated permutation. `Stagger` says what the permutations are for.
_PRIMES = (2, 5, 3, 13, 7, 29, 11, 17)
_SPAN_ROWS = 1 << 12


class Draws(NamedTuple):
    """Which of some requested positions one source of a mix fills, and with which of its rows.

    Attributes:
        source: The source's index in the mix.
        places: The indices, among the positions asked for, of those that it fills.
        first: A Python integer to add to `offsets`. It is kept separate because the sum may be too
            large for int64.
        offsets: `first + offsets[i]` is how many rows the source has given before it fills
            `places[i]`. This is a range if the requested positions are a range.
    """

    source: int
    places: np.ndarray
    first: int
    offsets: range | np.ndarray


class Stagger(NamedTuple):
    """Shifts the sequence of a mix's sources, so that partitions take turns with a rare source.

    The loader's `partitions` option cuts each source into parts. A partition is a mix of one part
    of every source, and fills its own slice of each batch. After `n` of its positions, a source
    with the fraction `p` of the weight has given `floor(n * p + offset)` rows. The partitions'
    offsets are evenly spaced between 0 and 1, such as 1/4 and 3/4 for two partitions, so their
    rounding errors cancel within a batch.

    A mix of many sources is split into halves recursively, and `depth` is the level of that
    recursion. Each level assigns the offsets to the partitions in a different order.
    """

    partition: int = 0
    partitions: int = 1
    depth: int = 0

    def offset(self, total: int) -> int:
        """Returns this partition's rounding offset, a fraction below 1, multiplied by `total`.

        After `n` positions of a mix, a source with the fraction `p` of the weight has given
        `floor(n * p + offset)` rows. Each of the loader's `partitions`, which fill separate slices
        of a batch, has a different offset, so that they do not all round up in the same batch.
        """
        rank = _ranks(self.partitions, self.depth)[self.partition]
        return total * (2 * rank + 1) // (2 * self.partitions)

    def deeper(self, halvings: int) -> "Stagger":
        """Returns a copy with `halvings` added to `depth`.

        A mix shares out its positions by cutting its list of sources in half, again and again, and
        `depth` counts the cuts so far. Each cut rounds the halves' numbers of positions, and
        `depth` varies the offset that is added before rounding (see `Stagger.offset`).
        """
        return self._replace(depth=self.depth + halvings)


@functools.lru_cache(maxsize=256)
def _ranks(count: int, depth: int) -> list[int]:
    """Returns a fixed permutation of `range(count)`, which varies with `depth`.

    Entry i is the rank of the fractional part of `i * sqrt(prime)`, where `depth` picks the prime.
    For the prime 2 and a count of 4, the fractions 0, 0.41, 0.83 and 0.24 give [0, 2, 3, 1].
    Neighbouring entries thus tend to get ranks that are far apart.
    """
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

    Callers apply this recursively until one source is left. Each cut rounds to whole rows once. So
    over any range of positions, a source that is reached after k cuts fills its exact share to
    within k rows.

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
    """A range of positions in a mix's epoch, with the source that fills each position.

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
        """Yields which of `positions` each source fills, and with which of its rows."""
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
    """Computes the pattern of a mix: which source fills each position of an epoch.

    Attributes:
        shares: The sources' weights, as integers.
        rows: The length of an epoch.
        seed: Fixes the random amount by which each batch's part of the pattern is rotated.
        batch_size: The pattern is rotated within batches of this size, so that no shard always gets
            the same source. A size of 1 turns rotation off.
        stagger: Shifts the pattern if this mix fills only one slice of each batch, as under the
            loader's `partitions` option, so that the slices take turns with a rare source.
    """

    shares: Sequence[int]
    rows: int
    seed: int
    batch_size: int
    stagger: Stagger

    def around(self, positions: Positions) -> range:
        """Widens `positions` to a range of whole batches, which the method `span` requires."""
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
        """Computes which source fills each of `positions`, which must cover whole batches."""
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
            # Each batch's sequence of sources is rotated at random, so that no shard always gets
            # the same source. Each source still gives the same rows to the batch, in the same
            # order, but at other places.
            self._rotate(owners, epoch, positions.start // self.batch_size)
        found = [(i, np.flatnonzero(owners == i), given[i]) for i in sources]
        return Span(positions.start, owners, found)

    def _rotate(self, owners: np.ndarray, epoch: int, first: int) -> None:
        """Rotates each batch's slice of `owners` in place, by a random amount for each batch.

        `owners` holds the source of each position, starting at batch number `first` of the epoch.
        The sources repeat regularly, so without rotation a shard's slice of every batch could hold
        the same source.
        """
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
