"""Several sources, drawn from in fixed proportions."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxlayers.data.core import checks, host_arrays, trees
from jaxlayers.data.core.rows import RAGGED_REMEDY, RaggedRows, ragged
from jaxlayers.data.core.trees import Batch, Row, describe
from jaxlayers.data.order import shares
from jaxlayers.data.sources.adapt import as_source
from jaxlayers.data.sources.concatenate import concatenate
from jaxlayers.data.sources.source import Source

# Which source gave some rows, their places in the result, and the rows.
Piece = tuple[int, np.ndarray, Batch]


def mix(
    sources: Sequence[Any],
    weights: ArrayLike,
    *,
    labels: ArrayLike | None = None,
    length: int | None = None,
) -> Source:
    """Mixes sources in fixed proportions, and copies nothing.

    Every stretch of an epoch holds the sources in proportion to `weights`. Each source gives all
    its rows before it repeats any, across epochs too, in an order that the loader shuffles.

    Args:
        sources: A list of anything that `DataLoader` takes, with one structure.
        weights: One number for each source. They need not add up to 1.
        labels: One value for each source, which its rows get as in `concatenate`.
        length: The rows in an epoch. The default is as many as the sources have together.

    Returns:
        A source for `DataLoader` or another `mix`. Indexing shows its first epoch, unshuffled.

    Examples:
        >>> import numpy as np
        >>> import jaxlayers as jl
        >>> jl.mix([np.arange(100), -np.arange(1, 3)], [2, 1], length=9)[:]
        array([ 0, -1,  1,  2, -2,  3,  4, -1,  5])
    """
    if not isinstance(sources, list | tuple) or not sources:
        raise TypeError(f"mix takes a list of one or more sources, but got {sources!r:.80}.")
    parts = [source if isinstance(source, Source) else as_source(source) for source in sources]
    weights = _one_each(weights, "weights", len(parts)).astype(float)
    if weights.ndim > 1 or not (np.isfinite(weights).all() and weights.min() >= 0 < weights.max()):
        raise ValueError(
            f"weights must be finite numbers, none negative and not all zero, but got {weights}."
        )
    for index, part in enumerate(parts):
        if weights[index] and not len(part):
            raise ValueError(f"sources[{index}] is empty, so its weight must be 0.")
    return Mix(
        parts,
        shares.to_shares(weights.tolist()),
        None if labels is None else _one_each(labels, "labels", len(parts)),
        sum(map(len, parts)) if length is None else checks.integer("length", length, 1),
    )


def _one_each(values: ArrayLike, name: str, sources: int) -> np.ndarray:
    array = trees.to_array(values, name)
    if array.shape[:1] != (sources,):
        raise ValueError(
            f"{name} has shape {array.shape} but there are {sources} sources; give one for each."
        )
    return array


def _labelled(rows: Row | Batch, label: np.ndarray) -> Row | Batch:
    if not isinstance(rows, dict):
        is_pair = type(rows) in (tuple, list) and not trees.is_list_of_values(rows)
        return (*rows, label) if is_pair else (rows, label)
    if "label" in rows:
        raise ValueError("The rows have a 'label' already; rename it, or drop mix's labels.")
    return rows | {"label": label}


class Mix(Source):
    """A loader reads each of its `parts` in an order of its own, and has it `join` the rows."""

    changes_by_epoch = True

    def __init__(
        self, parts: list[Source], shares: list[int], labels: np.ndarray | None, length: int
    ) -> None:
        self.parts = parts
        self.shares = shares
        self._labels = labels
        self._length = length
        self.opaque = any(part.opaque for part in parts)

    def __len__(self) -> int:
        return self._length

    @property
    def runs_user_code(self) -> bool:
        """Whether any of its parts does."""
        return any(part.runs_user_code for part in self.parts)

    @property
    def in_blocks(self) -> bool:
        """Whether any of its parts is."""
        return any(part.in_blocks for part in self.parts)

    @cached_property
    def like(self) -> Batch:
        """A batch of no rows, into which those of every part fit."""
        return self._with_labels(self._unlabelled, 0, 0)

    @cached_property
    def _unlabelled(self) -> Batch:
        for part in filter(len, self.parts):
            if any(map(ragged, jax.tree.leaves(part.like))):
                return part.like
        return concatenate([_Modelled(part) for part in self.parts]).like

    def _with_labels(self, batch: Batch, source: int, rows: int) -> Batch:
        if self._labels is None:
            return batch
        return _labelled(batch, self._labels[source : source + 1].repeat(rows, axis=0))

    def _in_stored_order(self, rows: np.ndarray) -> Iterable[Piece]:
        # Far apart, rows would overflow the arithmetic, which counts from a common start.
        starts = rows >> 30 << 30
        for start in np.unique(starts).tolist():
            near = np.flatnonzero(starts == start)
            for i, places, first, offsets in shares.draws(self.shares, start, rows[near] - start):
                yield i, near[places], (first + offsets) % len(self.parts[i])

    def read(self, rows: np.ndarray) -> Batch:
        """Returns rows of the first epoch, with each source in its stored order."""
        pieces = self._in_stored_order(rows)
        return self.join(((i, to, self.parts[i].read(at)) for i, to, at in pieces), len(rows))

    def read_rows(self, rows: np.ndarray) -> list[Row]:
        """As `read`, but as a list."""
        pieces = ((i, to, self.parts[i].read_rows(at)) for i, to, at in self._in_stored_order(rows))
        return self.join_rows(pieces, len(rows))

    def gather(self, owners: np.ndarray, rows: np.ndarray) -> Batch:
        """Returns these rows of these parts, which are not opaque, with few copies."""
        likes, structure = trees.flatten(self._unlabelled)
        results = [host_arrays.empty((len(rows), *like.shape[1:]), like.dtype) for like in likes]
        blank = True
        for source in sorted(range(len(self.parts)), key=lambda i: -self.shares[i]):
            (places,) = (owners == source).nonzero()
            if places.size:
                self.parts[source].read_into(results, places, rows[places], blank)
                blank = False
        if self._labels is None:
            return structure.unflatten(results)
        return _labelled(structure.unflatten(results), self._labels[owners])

    def join(self, pieces: Iterable[Piece], size: int) -> Batch:
        """Puts batches from the parts into one."""
        likes, structure = trees.flatten(self.like)
        results = [host_arrays.empty((size, *like.shape[1:]), like.dtype) for like in likes]
        for source, places, batch in pieces:
            batch = self._with_labels(batch, source, len(places))
            leaves, its_structure = trees.flatten(batch)
            # Only the first row of a source with its own `__getitem__` has been seen before.
            if its_structure != structure or not all(
                leaf.shape[1:] == like.shape[1:] and np.can_cast(leaf.dtype, like.dtype)
                for leaf, like in zip(leaves, likes, strict=True)
            ):
                raise RaggedRows(
                    f"sources[{source}] gave rows of {describe(batch)}, but the mix has rows of "
                    f"{describe(self.like)}, going by each source's first row. {RAGGED_REMEDY} "
                    "If only the dtypes differ, any row_transform lets each batch take the widest."
                )
            for result, leaf in zip(results, leaves, strict=True):
                host_arrays.put(result, places, leaf)
        return structure.unflatten(results)

    def join_rows(self, pieces: Iterable[Piece], size: int) -> list[Row]:
        """Puts lists of rows from the parts into one."""
        result: list[Row] = [None] * size
        for source, places, rows in pieces:
            if self._labels is not None:
                labels = self._labels[source : source + 1].repeat(len(rows), axis=0)
                rows = map(_labelled, rows, labels)
            for place, row in zip(places.tolist(), rows, strict=True):
                result[place] = row
        return result

    def __repr__(self) -> str:
        total = sum(self.shares)
        parts = (f"{s / total:.1%} {p!r}" for s, p in zip(self.shares, self.parts, strict=True))
        return f"<{len(self):,} rows, a mix of {', '.join(parts)}>"


class _Modelled(Source):
    """Shows `concatenate` what a part's rows are like, even if the part is a mix itself."""

    def __init__(self, part: Source) -> None:
        self._part = part

    def __len__(self) -> int:
        return len(self._part)

    def read(self, rows: np.ndarray) -> Batch:
        return self._part.like
