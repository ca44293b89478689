"""`split`, which divides a source's rows at random into disjoint sources.

`order/split_order.py` computes which rows go to which part.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxlayers.data.core import checks
from jaxlayers.data.order.split_order import Members, divide
from jaxlayers.data.order.versions import OrderVersion
from jaxlayers.data.sources.adapt import as_source
from jaxlayers.data.sources.loadable import Block, Loadable, View
from jaxlayers.data.sources.source import Source


def split(source: Any, fractions: Sequence[float], *, seed: int = 0) -> tuple[Source, ...]:
    """Splits a source at random into disjoint sources that cover it, and copies nothing.

    The parts depend on the number of rows, `fractions` and `seed` alone. So two sources of one
    length split alike, whatever their columns and however they are stored. A loader's state
    resumes only on the part that it was saved on.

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
    return tuple(
        _Part(whole, members, f"part {index} of split(sizes={sizes}, seed={seed})")
        for index, members in enumerate(divide(sizes, seed))
    )


class _Part(View):
    """One of the sources that `split` returns: the rows of `whole` that `members` selects."""

    def __init__(self, whole: Loadable, members: Members, name: str) -> None:
        super().__init__(whole, int(members.before[-1]), members.at)
        self._members, self._name = members, name

    @property
    def selection(self) -> str:
        return self._selection_within_whole(self._name)

    def check_length(self) -> None:
        self._whole.check_length()

    def earlier(self, version: OrderVersion) -> Loadable:
        return _Part(self._whole.earlier(version), self._members, self._name)

    def blocks(self) -> list[Block]:
        blocks = []
        start = 0
        for block in self._whole.blocks():
            pick = partial(self._members.between, start, start := start + block.rows)
            if count := len(pick()):
                blocks.append(block.select(count, pick))
        return blocks
