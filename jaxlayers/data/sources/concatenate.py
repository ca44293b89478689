"""Several sources, one after the other."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxlayers.data.core import host_arrays
from jaxlayers.data.core.rows import copied
from jaxlayers.data.core.trees import (
    Batch,
    Row,
    Structure,
    describe,
    is_list_of_values,
    leaf_name,
    to_array,
    to_numpy,
)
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
            if ours.dtype != theirs.dtype:
                leaves[slot] = ours.astype(np.promote_types(ours.dtype, theirs.dtype))
    return structure.unflatten(leaves)


def _with_constant(like: Batch, name: str, column: np.ndarray) -> Batch:
    if not isinstance(like, dict):
        raise TypeError(
            f"constants adds columns to dicts, but the sources' rows are of {type(like).__name__}; "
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
    is_pair = type(like) in (tuple, list) and not is_list_of_values(like)
    return (*like, label) if is_pair else (like, label)


def _wraps(times: np.ndarray, finer: np.dtype) -> bool:
    """Whether some time is too far off for a finer unit."""
    try:
        return not np.array_equal(times.astype(finer).astype(times.dtype), times, equal_nan=True)
    except OverflowError:  # Newer versions of NumPy notice.
        return True


class _Form(NamedTuple):
    """A flattened batch of no rows, and for each leaf that is a constant its value in each part."""

    leaves: list[np.ndarray]
    structure: Structure
    added: list[np.ndarray | None]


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
        # A dataset's rows may be ragged, and then only `read_rows` will be called.
        if not self.opaque:
            self.like = self._form.structure.unflatten(self._form.leaves)

    @cached_property
    def _form(self) -> _Form:
        parts = {i: part for i, part in enumerate(self._parts) if len(part)}
        like = _common_like(parts or {0: self._parts[0]})
        added = {}
        for name, values in self._constants.items():
            like = _with_constant(like, name, empty := values[:0])
            added[id(empty)] = values
        if self._labels is not None:
            like = _with_label(like, empty := self._labels[:0])
            added[id(empty)] = self._labels
        leaves, structure = jax.tree.flatten(like)
        return _Form(leaves, structure, [added.get(id(leaf)) for leaf in leaves])

    def __len__(self) -> int:
        return int(self._edges[-1])

    @property
    def runs_user_code(self) -> bool:
        return any(part.runs_user_code for part in self._parts)

    def _by_part(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yields each part that has some of these rows, their places, and its numbers for them."""
        owners = np.searchsorted(self._edges, rows, side="right") - 1
        for index in np.flatnonzero(np.bincount(owners)).tolist():
            places = np.flatnonzero(owners == index)
            yield index, places, rows[places] - self._edges[index]

    def read_rows(self, rows: np.ndarray) -> list[Row]:
        if not self.opaque:
            return super().read_rows(rows)
        result: list[Row] = [None] * len(rows)
        for index, places, own in self._by_part(rows):
            for place, row in zip(places, self._parts[index].read_rows(own), strict=True):
                for name, values in self._constants.items():
                    row = _with_constant(row, name, copied(values[index]))
                if self._labels is not None:
                    row = _with_label(row, copied(self._labels[index]))
                result[place] = row
        return result

    def read(self, rows: np.ndarray) -> Batch:
        results = [host_arrays.empty((len(rows), *x.shape[1:]), x.dtype) for x in self._form.leaves]
        for index, places, own in self._by_part(rows):
            leaves = jax.tree.leaves(self._parts[index].read(own))
            for result, leaf in zip(results, self._conform(index, iter(leaves)), strict=True):
                result[places] = leaf
        return self._form.structure.unflatten(results)

    def _conform(self, index: int, leaves: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """Adds a part's constants to its leaves, and gives them the common dtypes."""
        ahead = [next(leaves)]  # It tells the number of rows, should a constant come first.
        rows = len(ahead[0])
        for slot, like in enumerate(self._form.leaves):
            if (values := self._form.added[slot]) is not None:
                yield np.broadcast_to(values[index, ...], (rows, *like.shape[1:]))
                continue
            leaf = ahead.pop() if ahead else next(leaves)
            # Only the first row of a source with its own `__getitem__` has been seen before.
            if leaf.shape[1:] != like.shape[1:] or not np.can_cast(leaf.dtype, like.dtype):
                raise ValueError(
                    f"{leaf_name(f'sources[{index}]', self._form.structure, slot)} gave rows of "
                    f"{describe(leaf)} after {describe(like)}; all its rows need one type."
                )
            if leaf.dtype.kind in "mM" and leaf.dtype != like.dtype and _wraps(leaf, like.dtype):
                raise ValueError(
                    f"{leaf_name(f'sources[{index}]', self._form.structure, slot)} has a time in "
                    f"{leaf.dtype} that another source's {like.dtype} cannot hold; store all in "
                    "the coarser unit, or leave the column out."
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
