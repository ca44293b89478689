"""Several sources, one after the other."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxlayers.data.core import host_arrays
from jaxlayers.data.core.trees import Batch, Structure, describe, leaf_name, to_array, to_numpy
from jaxlayers.data.sources.adapt import as_source
from jaxlayers.data.sources.source import Block, Source


def concatenate(
    sources: Sequence[Any], *, labels: Any = None, constants: Mapping[str, ArrayLike] | None = None
) -> Source:
    """Joins sources of one structure end to end, and copies nothing.

    Args:
        sources: A list of anything that `DataLoader` takes. Their dtypes are promoted as in NumPy.
        labels: One value for each source, which all its rows get. A dict gains the column
            `"label"`, a tuple gains a last entry, and a lone array becomes `(array, label)`.
        constants: More such columns by name, as in `{"cross_section": [0.2, 831.8]}`, for sources
            whose rows are dicts.

    Returns:
        A source for `DataLoader` or `split`.

    Examples:
        >>> import numpy as np
        >>> import jaxlayers as jl
        >>> signal, background = {"x": np.ones(2)}, {"x": np.zeros(3)}
        >>> jl.concatenate([signal, background], labels=[1, 0])[:]
        {'label': array([1, 1, 0, 0, 0]), 'x': array([1., 1., 0., 0., 0.])}
    """
    if not isinstance(sources, list | tuple) or not sources:
        raise TypeError(f"Expected a list of one or more sources, but got {sources!r:.80}.")
    parts = [as_source(source) for source in sources]
    if constants is not None and not isinstance(constants, Mapping):
        raise TypeError(f"constants must be a dict of columns, but got {constants!r:.80}.")
    columns = {
        name: _one_for_each(parts, to_array, values, f"constants[{name!r}]")
        for name, values in (constants or {}).items()
    }
    if labels is not None:
        labels = _one_for_each(parts, to_numpy, labels, "labels")
    return _Concatenation(parts, labels, columns)


def _one_for_each(
    parts: list[Source],
    convert: Callable[[ArrayLike, str], np.ndarray],
    given: ArrayLike,
    name: str,
) -> np.ndarray:
    values = convert(given, name)
    if values.shape[:1] != (len(parts),):
        raise ValueError(
            f"{name} has shape {values.shape} but there are {len(parts)} sources; give one "
            "value for each source."
        )
    return values


def _common_like(parts: dict[int, Source]) -> Batch:
    """Returns a batch of no rows into which the rows of every part fit."""
    first = next(iter(parts))
    like = parts[first].like
    structure: Structure
    leaves, structure = jax.tree.flatten(like)
    for index, part in parts.items():
        if structure != jax.tree.structure(part.like):
            raise ValueError(
                f"sources[{index}] has rows of {describe(part.like)} but sources[{first}] has "
                f"{describe(like)}; all sources need one structure."
            )
        for slot, (ours, theirs) in enumerate(zip(leaves, jax.tree.leaves(part.like), strict=True)):
            numeric = {
                jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool for x in (ours, theirs)
            }
            if ours.shape != theirs.shape or len(numeric) > 1:
                raise ValueError(
                    f"{leaf_name(f'sources[{index}]', structure, slot)} has rows of "
                    f"{describe(theirs)} but {leaf_name(f'sources[{first}]', structure, slot)} "
                    f"has {describe(ours)}; they need one shape and one kind of value."
                )
            leaves[slot] = ours.astype(np.promote_types(ours.dtype, theirs.dtype))
    return structure.unflatten(leaves)


def _with_constant(like: Batch, name: str, column: np.ndarray) -> Batch:
    if not isinstance(like, dict):
        raise TypeError(
            f"constants adds columns to dicts, but the sources have rows of {describe(like)}; "
            "use labels."
        )
    if name in like:
        raise ValueError(f"The sources have a {name!r} column already; name the constant anew.")
    return {**like, name: column}


def _with_label(like: Batch, label: np.ndarray) -> Batch:
    if isinstance(like, dict):
        if "label" in like:
            raise ValueError(
                "The sources have a 'label' column already; rename it, or drop labels."
            )
        return {**like, "label": label}
    return (*like, label) if type(like) in (tuple, list) else (like, label)


class _Concatenation(Source):
    def __init__(
        self, parts: list[Source], labels: np.ndarray | None, constants: dict[str, np.ndarray]
    ) -> None:
        self._parts = parts
        self._labels = labels
        self._constants = constants
        self._edges = np.cumsum([0, *map(len, parts)])
        self.opaque = any(part.opaque for part in parts)
        self.block_bytes = sum(part.block_bytes for part in parts)
        self.like = _common_like({i: p for i, p in enumerate(parts) if len(p)} or {0: parts[0]})
        added = {}
        for name, values in constants.items():
            self.like = _with_constant(self.like, name, empty := values[:0])
            added[id(empty)] = values
        if labels is not None:
            self.like = _with_label(self.like, empty := labels[:0])
            added[id(empty)] = labels
        self._structure: Structure
        self._leaves, self._structure = jax.tree.flatten(self.like)
        # For each leaf, its value in each part if it is one of ours.
        self._added = [added.get(id(leaf)) for leaf in self._leaves]

    def __len__(self) -> int:
        return int(self._edges[-1])

    def read(self, rows: np.ndarray) -> Batch:
        owners = np.searchsorted(self._edges, rows, side="right") - 1
        results = [host_arrays.empty((len(rows), *x.shape[1:]), x.dtype) for x in self._leaves]
        for index in np.flatnonzero(np.bincount(owners)).tolist():
            places = np.flatnonzero(owners == index)
            leaves = jax.tree.leaves(self._parts[index].read(rows[places] - self._edges[index]))
            for result, leaf in zip(results, self._conform(index, iter(leaves)), strict=True):
                result[places] = leaf
        return self._structure.unflatten(results)

    def _conform(self, index: int, leaves: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """Adds a part's constants to its leaves, and gives them the common dtypes."""
        ahead = [next(leaves)]  # It tells the number of rows, should a constant come first.
        rows = len(ahead[0])
        for slot, like in enumerate(self._leaves):
            if (values := self._added[slot]) is not None:
                yield np.broadcast_to(values[index, ...], (rows, *like.shape[1:]))
                continue
            leaf = ahead.pop() if ahead else next(leaves)
            # Only the first row of a source with its own `__getitem__` has been seen before.
            if leaf.shape[1:] != like.shape[1:] or not np.can_cast(leaf.dtype, like.dtype):
                raise ValueError(
                    f"{leaf_name(f'sources[{index}]', self._structure, slot)} gave rows of "
                    f"{describe(leaf)} after {describe(like)}; all its rows need one type."
                )
            yield leaf.astype(like.dtype, copy=False)
        yield from leaves  # There are none, but a file's reader tidies up once it has run out.

    def earlier(self) -> Source:
        return _Concatenation(
            [part.earlier() for part in self._parts], self._labels, self._constants
        )

    def _read_block(self, index: int, read: Callable, streams: dict) -> Iterator[np.ndarray]:
        return self._conform(index, read(streams))

    def blocks(self) -> list[Block]:
        read = self._read_block
        return [
            dataclasses.replace(b, read=partial(read, index, b.read), part=(index, *b.part))
            for index, part in enumerate(self._parts)
            if len(part)
            for b in part.blocks()
        ]
