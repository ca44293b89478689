"""Random numbers and permutations that are functions of a key and a position.

Any range of a permutation can be computed without the entries before it, so resuming in the middle
of an epoch costs nothing. Saved states depend on every result here. That is why these functions are
integer arithmetic, and use none of NumPy's generators, whose streams may change between versions.

A large permutation is a Feistel network on a grid. For example, the numbers below 10,000 form a
grid of 100 by 100, in which 1,234 is at row 12 and column 34. The first round adds to the row,
modulo 100, a random amount that depends on the column. The second adds to the column an amount that
depends on the row. Each round can be undone, so no two numbers collide. The cell reached after six
rounds is entry 1,234 of the permutation.
"""

import hashlib
import math

import numpy as np

# `permutation` lays the numbers out on a grid and rotates its rows and columns at random (a Feistel
# network). That method shuffles a small grid poorly, so a permutation of up to this size is made by
# sorting random numbers instead.
_SORTED_UP_TO = 4096
_ROUNDS = 6


def make_key(*parts: int | str) -> int:
    """Hashes the parts, such as a seed, a purpose and an epoch, into a 64-bit random key."""
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def random_bits(key: int, start: int, stop: int) -> np.ndarray:
    """Returns items `[start:stop]` of the random SplitMix64 sequence of `key`. No two are equal."""
    x = np.arange(start + 1, stop + 1, dtype=np.uint64)
    x *= np.uint64(0x9E3779B97F4A7C15)
    x += np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    x ^= x >> np.uint64(31)
    return x


def draw(key: int, cumulative: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Samples indices by weight, with replacement, and returns samples number `start` to `stop`.

    `cumulative` is the running sum of the weights.
    """
    uniform = (random_bits(key, start, stop) >> np.uint64(11)) * 2.0**-53
    return np.searchsorted(cumulative, uniform * cumulative[-1], side="right")


def permutation(key: int, size: int, start: int = 0, stop: int | None = None) -> np.ndarray:
    """Returns the slice `[start:stop]` of the random permutation of `range(size)` for this `key`.

    A large permutation is never built whole. The cost grows with `stop - start`, and with the
    square root of `size`.
    """
    stop = size if stop is None else min(stop, size)
    if size <= _SORTED_UP_TO:
        return np.argsort(random_bits(key, 0, size))[start:stop]

    # The numbers are laid out on a nearly square grid that is just large enough. Even rounds rotate
    # each column by a random amount of its own, and odd rounds each row. This is a Feistel network:
    # every round can be undone, so no two numbers land on the same cell.
    width = math.isqrt(size - 1) + 1
    sides = (-(-size // width), width)
    shifts = random_bits(key, 0, _ROUNDS * width).reshape(_ROUNDS, width)
    for round_, row in enumerate(shifts):
        row %= np.uint64(sides[round_ % 2])

    def network(cells: np.ndarray) -> np.ndarray:
        row = cells // np.uint64(width)
        halves = (row, cells - row * np.uint64(width))
        scratch = np.empty_like(cells)
        for round_, table in enumerate(shifts):
            moved, other = halves[round_ % 2], halves[1 - round_ % 2]
            moved += table.take(other.view(np.int64), out=scratch, mode="wrap")
            # This is `moved % side` without a division. If `moved < side`, the unsigned difference
            # wraps around to a huge number, and the minimum keeps `moved`.
            np.minimum(moved, np.subtract(moved, sides[round_ % 2], out=scratch), out=moved)
        row *= np.uint64(width)
        row += halves[1]
        return row

    entries = network(np.arange(start, stop, dtype=np.uint64))
    # `network` permutes the cells of a grid, which may have a few more than `size` cells. A result
    # of `size` or more is permuted again until it is in range (cycle walking), which keeps the map
    # one to one.
    outside = np.flatnonzero(entries >= size)
    while outside.size:
        entries[outside] = network(entries[outside])
        outside = outside[entries[outside] >= size]
    return entries.view(np.int64)


def apportion(count: int, sizes: list[int]) -> list[int]:
    """Splits `count` into integer shares that are in proportion to `sizes`.

    For example, 10 with the sizes `[1, 3]` gives `[2, 8]`. No share shrinks as `count` grows, so a
    share can say how many of an epoch's first `count` rows come from one lane.
    """
    shares = []
    rest = sum(sizes)
    for size in sizes:
        shares.append(count * size // rest if size else 0)
        count -= shares[-1]
        rest -= size
    return shares
