"""Which source of a mixture fills each position, and with which of its draws.

Saved states stand for this order, so it may never change.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

# Weights become integers with about this sum, so an offset below 2**30 overflows no product.
_TOTAL = 1 << 32


class Draws(NamedTuple):
    """The positions that one source fills. Its draws, counted from 0, are `first + offsets`."""

    source: int
    places: np.ndarray
    first: int
    offsets: np.ndarray


def to_shares(weights: Sequence[float]) -> list[int]:
    """Returns integers in the proportions of `weights`. A positive weight stays positive."""
    total = sum(map(Fraction, weights))
    return [max(round(Fraction(w) / total * _TOTAL), int(w > 0)) for w in weights]


def draws(shares: Sequence[int], start: int, offsets: np.ndarray) -> Iterator[Draws]:
    """Shares out the positions `start + offsets`, which count on through all epochs.

    The sources are halved again and again. At each step the first half has filled its exact share
    of the positions so far, rounded, so no stretch is off by more than a row for each halving.
    """

    def share_out(
        sources: list[int], places: np.ndarray | None, start: int, offsets: np.ndarray
    ) -> Iterator[Draws]:
        if len(sources) == 1:
            places = np.arange(len(offsets)) if places is None else places
            yield Draws(sources[0], places, start, offsets)
            return
        first, second = sources[: len(sources) // 2], sources[len(sources) // 2 :]
        share, total = (sum(shares[i] for i in half) for half in (first, sources))
        given, rest = divmod(start * share + total // 2, total)
        due = offsets * share + rest
        before = due // total
        is_first = due - before * total >= total - share
        for half, mask, its_start, its_offsets in (
            (first, is_first, given, before),
            (second, ~is_first, start - given, offsets - before),
        ):
            if (at := np.flatnonzero(mask)).size:
                its_places = at if places is None else places.take(at)
                yield from share_out(half, its_places, its_start, its_offsets.take(at))

    if len(offsets):
        yield from share_out([i for i, share in enumerate(shares) if share], None, start, offsets)
