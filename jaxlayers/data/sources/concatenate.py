"""Several sources as one: what joins their rows, and the source that has them end to end."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxlayers.data.core import host_arrays, promotion, trees
from jaxlayers.data.core.row_lists import RAGGED_REMEDY, RaggedRows, copied, unstack
from jaxlayers.data.core.trees import Batch, Row, Structure, describe, leaf_name
from jaxlayers.data.sources.adapt import as_source
from jaxlayers.data.sources.loadable import Block, Loadable
from jaxlayers.data.sources.source import Source

# A part, the places of some of its rows in a result, and a function that reads those.
Piece: TypeAlias = tuple[int, np.ndarray, Callable[[], Batch]]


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
        name: one_for_each(parts, values, f"constants[{name!r}]")
        for name, values in (constants or {}).items()
    }
    if labels is not None:
        labels = one_for_each(parts, trees.to_numpy(labels, "labels"), "labels")
    whole = Concatenation(parts, labels, columns)
    # A dataset's rows may be ragged, and then only `read_rows` will be called.
    if not whole.opaque:
        _ = whole.like  # Raises if the parts do not fit together.
    return whole


def one_for_each(parts: list[Loadable], given: ArrayLike, name: str) -> np.ndarray:
    """Returns an argument that has a value for each source."""
    values = trees.to_array(given, name)
    if values.shape[:1] != (len(parts),):
        raise ValueError(
            f"{name} has shape {values.shape} but there are {len(parts)} sources; give one "
            "value for each source."
        )
    return values


def _common_like(parts: dict[int, Loadable]) -> Batch:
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
                leaves[slot] = ours.astype(promotion.common_dtype(ours.dtype, theirs.dtype))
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
    is_pair = type(like) in (tuple, list) and not trees.is_list_of_values(like)
    return (*like, label) if is_pair else (like, label)


def _copy_of(index: int, values: np.ndarray) -> np.ndarray:
    return copied(values[index])


def _changed(name: str, rows: Batch, like: Batch) -> RaggedRows:
    # Only the first row of a source with its own `__getitem__` has been seen before.
    return RaggedRows(
        f"{name} gave rows of {describe(rows)} after {describe(like)}; all its rows need one type, "
        f"going by each source's first row. {RAGGED_REMEDY} If only the dtypes differ, any "
        "row_transform lets each batch take the widest."
    )


class _Form(NamedTuple):
    """A flattened batch of no rows, and where each of its leaves comes from."""

    leaves: list[np.ndarray]
    structure: Structure
    # Its place among a part's leaves, as a scalar, or else a constant's value in each part.
    origins: list[np.ndarray]


class Joined(Loadable):
    """Rows of several parts in one form, with the label and the constants of their part."""

    def __init__(
        self, parts: list[Loadable], labels: np.ndarray | None, constants: dict[str, np.ndarray]
    ) -> None:
        self.parts, self.labels, self._constants = parts, labels, constants
        self.opaque = any(part.opaque for part in parts)

    @abc.abstractmethod
    def _by_part(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yields each part that has some of these rows, their places, and its numbers for them."""

    @property
    def runs_user_code(self) -> bool:
        """Whether any of its parts does."""
        return any(part.runs_user_code for part in self.parts)

    @cached_property
    def _unlabelled(self) -> Batch:
        parts = {i: part for i, part in enumerate(self.parts) if len(part)}
        return _common_like(parts or {0: self.parts[0]})

    def _labelled(self, rows: Row | Batch, pick: Callable[[np.ndarray], np.ndarray]) -> Row | Batch:
        """Adds what `pick` takes from each column that has a value for each part."""
        for name, values in self._constants.items():
            rows = _with_constant(rows, name, pick(values))
        return rows if self.labels is None else _with_label(rows, pick(self.labels))

    @cached_property
    def like(self) -> Batch:
        """A batch of no rows, into which those of every part fit."""
        return self._labelled(self._unlabelled, lambda values: values[:0])

    @cached_property
    def _form(self) -> _Form:
        # Adding a column sorts the keys of an OrderedDict, so the leaves may change places.
        structure: Structure = jax.tree.structure(self._unlabelled)
        places = structure.unflatten(map(np.array, range(structure.num_leaves)))
        origins = jax.tree.leaves(self._labelled(places, lambda values: values))
        return _Form(*jax.tree.flatten(self.like), origins)

    def read(self, rows: np.ndarray) -> Batch:
        """Has each part read its share of these rows."""
        pieces = ((i, to, partial(self.parts[i].read, at)) for i, to, at in self._by_part(rows))
        return self.join(pieces, len(rows))

    def read_rows(self, rows: np.ndarray) -> list[Row]:
        """As `read`, but as a list."""
        found = self._by_part(rows)
        pieces = ((i, to, partial(self.parts[i].read_rows, at)) for i, to, at in found)
        return self.join_rows(pieces, len(rows))

    def join(self, pieces: Iterable[Piece], size: int) -> Batch:
        """Copies batches from the parts into one."""
        results = [host_arrays.empty((size, *x.shape[1:]), x.dtype) for x in self._form.leaves]
        expected: Structure = jax.tree.structure(self._unlabelled)
        for index, places, read in pieces:
            leaves, structure = trees.flatten(batch := read())
            if structure != expected:
                raise _changed(f"sources[{index}]", batch, self._unlabelled)
            for result, leaf in zip(results, self._conform(index, iter(leaves)), strict=True):
                host_arrays.put(result, places, leaf)
        return self._form.structure.unflatten(results)

    def join_rows(self, pieces: Iterable[Piece], size: int) -> list[Row]:
        """Puts lists of rows from the parts into one."""
        result: list[Row] = [None] * size
        for index, places, read in pieces:
            pick = partial(_copy_of, index)
            for place, row in zip(places.tolist(), read(), strict=True):
                result[place] = self._labelled(row, pick)
        return result

    def _conform(self, index: int, leaves: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """Adds a part's constants to its leaves, and gives them the common dtypes."""
        ahead = {0: next(leaves)}  # It tells the number of rows, should a constant come first.
        rows, later = len(ahead[0]), enumerate(leaves, 1)
        likes, structure, origins = self._form
        for slot, (like, origin) in enumerate(zip(likes, origins, strict=True)):
            if origin.ndim:
                yield np.broadcast_to(origin[index, ...], (rows, *like.shape[1:]))
                continue
            while int(origin) not in ahead:
                ahead.update([next(later)])
            leaf = ahead.pop(int(origin))
            if leaf.shape[1:] != like.shape[1:] or leaf.dtype != like.dtype:
                name = partial(leaf_name, f"sources[{index}]", structure, slot)
                fits = np.can_cast(leaf.dtype, like.dtype) or (
                    leaf.dtype.kind == "i" and like.dtype == np.uint64
                )
                if leaf.shape[1:] != like.shape[1:] or not fits:
                    raise _changed(name(), leaf, like)
                leaf = promotion.cast(leaf, like.dtype, name)
            yield leaf
        yield from leaves  # There are none, but a file's reader tidies up once it has run out.


class Concatenation(Joined):
    """Its parts, one after the other."""

    def __init__(
        self, parts: list[Loadable], labels: np.ndarray | None, constants: dict[str, np.ndarray]
    ) -> None:
        super().__init__(parts, labels, constants)
        self._edges = np.cumsum([0, *map(len, parts)])
        self.block_bytes = sum(part.block_bytes for part in parts)

    def __len__(self) -> int:
        return int(self._edges[-1])

    def _by_part(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        owners = np.searchsorted(self._edges, rows, side="right") - 1
        for index in np.flatnonzero(np.bincount(owners)).tolist():
            places = np.flatnonzero(owners == index)
            yield index, places, rows[places] - self._edges[index]

    def read_rows(self, rows: np.ndarray) -> list[Row]:
        """Returns a dataset's rows as they are, and those of arrays in the common dtypes."""
        return super().read_rows(rows) if self.opaque else unstack(self.read(rows))

    def earlier(self) -> Loadable:
        """Joins the parts as the first release had them."""
        return Concatenation([part.earlier() for part in self.parts], self.labels, self._constants)

    def _read_block(self, index: int, read: Callable, streams: dict) -> Iterator[np.ndarray]:
        return self._conform(index, read(streams))

    def blocks(self) -> list[Block]:
        """Returns those of all parts."""
        read = self._read_block
        return [
            dataclasses.replace(b, read=partial(read, index, b.read), part=(index, *b.part))
            for index, part in enumerate(self.parts)
            if len(part)
            for b in part.blocks()
        ]
