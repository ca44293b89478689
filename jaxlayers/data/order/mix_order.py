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

from jaxlayers.data.order.permutation import make_key, random_bits
from jaxlayers.data.order.row_order import Positions

# Weights become integers with about this sum, so an offset below 2**30 overflows no product.
_TOTAL = 1 << 32
# The multiples of their square roots are spread evenly modulo 1, and independently of each other.
_PRIMES = (2, 5, 3, 13, 7, 29, 11, 17)


class Draws(NamedTuple):
    """The rows that one source gives to some positions.

    Attributes:
        source: The source's index in the mix.
        places: The indices, among the positions asked for, of those that it fills.
        first: A Python integer to add to `offsets`. The sum may be too large for int64.
        offsets: With `first`, how many rows the source has given before each of these.
    """

    source: int
    places: np.ndarray
    first: int
    offsets: np.ndarray


class Stagger(NamedTuple):
    """Gives each partition another rounding offset, so that they take turns.

    The offsets are evenly spaced between 0 and 1, which makes the partitions' rounding errors
    cancel. Each halving of the sources, counted by `depth`, deals them out in another order.
    """

    partition: int = 0
    partitions: int = 1
    depth: int = 0

    def offset(self, total: int) -> int:
        """Returns this partition's rounding offset, in units of `1 / total`."""
        rank = _ranks(self.partitions, self.depth)[self.partition]
        return total * (2 * rank + 1) // (2 * self.partitions)

    def deeper(self, halvings: int) -> "Stagger":
        """Returns the stagger for the halving that comes so many after this one."""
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


def pattern(
    shares: Sequence[int], start: int, offsets: np.ndarray, stagger: Stagger
) -> Iterator[Draws]:
    """Shares out the positions `start + offsets`, which count on through all epochs.

    Each halving of the sources rounds once, so over any range of positions a source is off its
    share by less than one row for each halving.
    """

    def share_out(
        sources: list[int], places: np.ndarray | None, start: int, offsets: np.ndarray, depth: int
    ) -> Iterator[Draws]:
        if len(sources) == 1:
            places = np.arange(len(offsets)) if places is None else places
            yield Draws(sources[0], places, start, offsets)
            return
        first, second = sources[: len(sources) // 2], sources[len(sources) // 2 :]
        share, total = (sum(shares[i] for i in half) for half in (first, sources))
        # The first half has filled `given` positions before `start`, and `before` more since.
        given, rest = divmod(start * share + stagger.deeper(depth).offset(total), total)
        due = offsets * share + rest
        before = due // total
        is_first = due - before * total >= total - share
        for half, mask, its_start, its_offsets in (
            (first, is_first, given, before),
            (second, ~is_first, start - given, offsets - before),
        ):
            if (at := np.flatnonzero(mask)).size:
                its_places = at if places is None else places.take(at)
                yield from share_out(half, its_places, its_start, its_offsets.take(at), depth + 1)

    if len(offsets):
        yield from share_out([i for i, x in enumerate(shares) if x], None, start, offsets, 0)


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

    def draws(self, epoch: int, positions: Positions) -> Iterator[Draws]:
        """Yields the draws of each source that fills some of these positions."""
        size = self.batch_size
        if isinstance(positions, range):
            low, high = positions.start, positions.stop
        else:
            low, high = int(positions.min()), int(positions.max()) + 1
        whole = range(low - low % size, min(high + -high % size, self.rows))
        found = list(self._whole_batches(epoch, whole))
        if isinstance(positions, range) and positions == whole:
            yield from found
            return
        sources, offsets = np.empty((2, len(whole)), np.int64)
        for each in found:
            sources[each.places], offsets[each.places] = each.source, each.offsets
        wanted = np.asarray(positions) - whole.start
        sources, offsets = sources.take(wanted), offsets.take(wanted)
        for each in found:
            if (places := np.flatnonzero(sources == each.source)).size:
                yield Draws(each.source, places, each.first, offsets.take(places))

    def _whole_batches(self, epoch: int, positions: range) -> Iterator[Draws]:
        """Yields the draws for a range that starts and ends at the edges of batches."""
        start, size = epoch * self.rows + positions.start, self.batch_size
        found = pattern(self.shares, start, np.arange(len(positions)), self.stagger)
        if size == 1:
            yield from found
            return
        starts = np.arange(0, len(positions), size)
        sizes = np.minimum(size, len(positions) - starts)
        first = positions.start // size
        bits = random_bits(make_key(self.seed, "rotation", epoch), first, first + len(starts))
        shifts = (bits >> np.uint64(1)).astype(np.int64) % sizes
        # In each batch, the last `shift` positions wrap around to the front.
        moves = np.stack([shifts, shifts - sizes], axis=1).ravel()
        moves = np.repeat(moves, np.stack([sizes - shifts, shifts], axis=1).ravel())
        # Only the pattern moves: each source fills its new places with its rows in their own order.
        *smaller, largest = sorted(found, key=lambda each: len(each.places))
        is_free = np.ones(len(positions), bool)
        for each in smaller:
            places = np.sort(each.places + moves.take(each.places))
            is_free[places] = False
            yield each._replace(places=places)
        yield largest._replace(places=np.flatnonzero(is_free))
