"""`mix`, which draws rows from several sources in fixed proportions.

`order/mix_order.py` computes which source fills each position, and a source starts over when it
runs out of rows. For example, the sources A (100 rows) and B (2 rows) with the weights `[2, 1]`
give these rows when they are not shuffled:

    A0 B0 A1 A2 B1 A3 A4 B0 A5
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxlayers.data.core import checks, host_arrays, promotion, trees
from jaxlayers.data.core.row_lists import ragged
from jaxlayers.data.core.trees import Batch
from jaxlayers.data.order import mix_order
from jaxlayers.data.order.versions import OrderVersion
from jaxlayers.data.sources.adapt import as_source
from jaxlayers.data.sources.joined import Joined, check_categories, one_for_each
from jaxlayers.data.sources.loadable import Loadable
from jaxlayers.data.sources.source import Source


def mix(
    sources: Sequence[Any],
    weights: ArrayLike,
    *,
    labels: ArrayLike | None = None,
    length: int | None = None,
) -> Source:
    """Mixes sources in fixed proportions, and copies nothing.

    Every batch holds the sources in proportion to `weights`, and over time so does every shard of
    a shuffled loader. Each source gives all its rows before it repeats any, across epochs too, in
    an order that the loader shuffles.

    Args:
        sources: A list of anything that `DataLoader` takes, with one structure. Dtypes and
            categories are treated as in `concatenate`.
        weights: One number for each source. They need not add up to 1.
        labels: One value for each source, which its rows get as in `concatenate`.
        length: The rows in an epoch. The default is as many as the sources have together.

    Returns:
        A source for `DataLoader` or another `mix`. Indexing it gives its first epoch, unshuffled.

    Examples:
        >>> import numpy as np
        >>> import jaxlayers as jl
        >>> jl.mix([np.arange(100), -np.arange(1, 3)], [2, 1], length=9)[:]
        array([ 0, -1,  1,  2, -2,  3,  4, -1,  5])
    """
    if not isinstance(sources, list | tuple) or not sources:
        raise TypeError(f"mix takes a list of one or more sources, but got {sources!r:.80}.")
    parts = [source if isinstance(source, Loadable) else as_source(source) for source in sources]
    weights = one_for_each(parts, weights, "weights").astype(float)
    if weights.ndim > 1 or not (np.isfinite(weights).all() and weights.min() >= 0 < weights.max()):
        raise ValueError(
            f"weights must be finite numbers, none negative and not all zero, but got {weights}."
        )
    for index, part in enumerate(parts):
        if weights[index] and not len(part):
            raise ValueError(f"sources[{index}] is empty, so its weight must be 0.")
    check_categories(parts)
    return Mix(
        parts,
        mix_order.to_shares(weights.tolist()),
        None if labels is None else one_for_each(parts, labels, "labels"),
        sum(map(len, parts)) if length is None else checks.integer("length", length, 1),
    )


class Mix(Joined):
    """The source that `mix` returns.

    A loader shuffles each of the mixed sources (`parts`) separately, in `loader/mix_reader.py`.
    """

    changes_by_epoch = True

    def __init__(
        self, parts: list[Loadable], shares: list[int], labels: np.ndarray | None, length: int
    ) -> None:
        super().__init__(parts, labels, {})
        self.shares = shares
        self._length = length

    def __len__(self) -> int:
        return self._length

    @property
    def in_blocks(self) -> bool:
        """Whether any of the mixed sources is read in blocks."""
        return any(part.in_blocks for part in self.parts)

    def with_parts(self, parts: list[Loadable]) -> "Mix":
        """Returns a mix of the given sources, with this mix's weights, labels and length."""
        return Mix(parts, self.shares, self.labels, self._length)

    def earlier(self, version: OrderVersion) -> Loadable:
        """Returns this mix, with its sources cut into the blocks of an older `OrderVersion`."""
        return self.with_parts([part.earlier(version) for part in self.parts])

    @cached_property
    def _unlabelled(self) -> Batch:
        """A batch of zero rows that shows the structure, shapes and dtypes of the mixed sources.

        It lacks the column that the `labels` of `mix` add. If a source has a ragged column (one
        whose rows differ in shape), that source's empty batch is returned. The loader then sees the
        ragged column, and asks the user for a `collate` function to make batches of such rows.
        """
        for part in filter(len, self.parts):
            if any(map(ragged, jax.tree.leaves(part.like))):
                return part.like
        return super()._unlabelled

    def _by_part(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Finds which of the mixed sources gives each of `rows`, and from which of its own rows.

        `rows` are positions in the mix's first epoch, unshuffled, as `mix[rows]` shows them. Yields
        tuples `(i, places, numbers)`: `rows[places]` are the rows `numbers` of source `i`.
        """
        # `mix_order.pattern` says which source fills each position `start + offset`, and overflows
        # on offsets of 2**30 or more. So the rows are grouped into ranges of 2**30, with one call
        # for each range.
        starts = rows >> 30 << 30
        for start in np.unique(starts).tolist():
            near = np.flatnonzero(starts == start)
            draws = mix_order.pattern(self.shares, start, rows[near] - start)
            for i, places, first, offsets in draws:
                yield i, near[places], np.add(first, offsets) % len(self.parts[i])

    @property
    def can_gather(self) -> bool:
        """Whether batches may be built with `Mix.gather`, the faster alternative to `Joined.join`.

        Both put rows of several sources into one batch, but `gather` does not check that shapes
        match or that casts are exact. So it is ruled out if rows come from a user's dataset or
        code, or if casting a source to the batch's dtype could change a value.
        """
        if self.opaque or self.runs_user_code:
            return False
        common = jax.tree.leaves(self._unlabelled)
        return not any(
            promotion.may_change(leaf.dtype, like.dtype)
            for part in filter(len, self.parts)
            for leaf, like in zip(jax.tree.leaves(part.like), common, strict=False)
        )

    def gather(self, owners: np.ndarray, rows: np.ndarray) -> Batch:
        """Returns a batch whose row `i` is row `rows[i]` of the mixed source number `owners[i]`."""
        likes, structure = trees.flatten(self._unlabelled)
        results = [host_arrays.empty((len(rows), *like.shape[1:]), like.dtype) for like in likes]
        is_first = True
        # The source that is read first may fill all of `results` with one `take`, which saves a
        # temporary array. The other sources then overwrite their own rows. The saving is greatest
        # for the source with the largest share of the mix, so that one is read first.
        for source in sorted(range(len(self.parts)), key=lambda i: -self.shares[i]):
            (places,) = (owners == source).nonzero()
            if places.size:
                self.parts[source].read_into(results, places, rows[places], is_first)
                is_first = False
        return self._labelled(structure.unflatten(results), lambda labels: labels[owners])

    def __repr__(self) -> str:
        total = sum(self.shares)
        parts = (f"{s / total:.1%} {p!r}" for s, p in zip(self.shares, self.parts, strict=True))
        return f"<{len(self):,} rows, a mix of {', '.join(parts)}>"
