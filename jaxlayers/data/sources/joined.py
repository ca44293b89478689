"""`Joined`, the base of `concatenate` and `mix`, which puts rows of several sources in one batch.

The joined sources are called parts. They must have one structure, their dtypes are promoted, and
each can add constant columns, such as a label. For example, the parts `{"x": int32}` and `{"x":
int64}` with `labels=[0, 1]` give batches of `{"label": int64, "x": int64}`.
"""

import abc
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxlayers.data.core import host_arrays, promotion, trees
from jaxlayers.data.core.row_lists import RAGGED_REMEDY, RaggedRows, copied
from jaxlayers.data.core.trees import Batch, Row, Structure, describe, leaf_name
from jaxlayers.data.order.permutation import make_key
from jaxlayers.data.sources.loadable import Loadable

# What one of the joined sources contributes to a batch: the source's index, the indices in the
# batch that its rows go to, and a function that reads those rows.
Piece: TypeAlias = tuple[int, np.ndarray, Callable[[], Batch]]


def one_for_each(parts: list[Loadable], given: ArrayLike, name: str) -> np.ndarray:
    """Converts an argument to an array, and checks that it has one value for each source."""
    values = trees.to_array(given, name)
    if values.shape[:1] != (len(parts),):
        raise ValueError(
            f"{name} has shape {values.shape} but there are {len(parts)} sources; give one "
            "value for each source."
        )
    return values


def check_categories(parts: list[Loadable]) -> None:
    """Raises if two sources give the same code to different categories in a column."""
    longest: dict[str, tuple[int, list]] = {}
    for index, part in enumerate(parts):
        for name, values in part.categories.items():
            other, known = longest.get(name, (index, []))
            for code, (ours, theirs) in enumerate(zip(values, known, strict=False)):
                if ours != theirs:
                    raise ValueError(
                        f"In the column {name!r}, the code {code} means {theirs!r} in "
                        f"sources[{other}] but {ours!r} in sources[{index}]. Give all sources the "
                        f"same codes: open files with categories={{{name!r}: values}}, and map a "
                        "Hugging Face dataset's labels to one ClassLabel."
                    )
            if len(values) > len(known):
                longest[name] = (index, values)


def _common_like(parts: dict[int, Loadable]) -> Batch:
    """Returns a batch of zero rows with the sources' common structure, shapes and promoted dtypes.

    Raises if the sources in `parts` differ in structure, row shape or kind of value.
    """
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
    """Returns the error for a dataset whose later rows differ in type from its first row."""
    return RaggedRows(
        f"{name} gave rows of {describe(rows)} after {describe(like)}; all its rows need one type, "
        f"going by each source's first row. {RAGGED_REMEDY} If only the dtypes differ, any "
        "row_transform lets each batch take the widest."
    )


class _Form(NamedTuple):
    """Describes the leaves of a batch of a `Joined` source, including its label and constants.

    Attributes:
        leaves: The leaves of a batch of zero rows, which show the shapes and dtypes.
        structure: The structure of that batch.
        origins: For each leaf, where its values come from. A 0-d array means that the leaf is read
            from the joined sources, and gives its index among their leaves. Any other array means
            that the leaf is a label or a constant, and holds one value for each source.
    """

    leaves: list[np.ndarray]
    structure: Structure
    origins: list[np.ndarray]


class Joined(Loadable):
    """A source made of other sources, its `parts`, as `concatenate` and `mix` return.

    `labels` and each array in `constants` hold one value for each part, and become extra columns.
    With `labels=[1, 0]`, every row of the first part gets the label 1.
    """

    def __init__(
        self, parts: list[Loadable], labels: np.ndarray | None, constants: dict[str, np.ndarray]
    ) -> None:
        self.parts, self.labels, self._constants = parts, labels, constants
        self.opaque = any(part.opaque for part in parts)

    @abc.abstractmethod
    def _by_part(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Splits the row numbers `rows` by the source in `self.parts` that each row comes from.

        For each such source it yields `(index, to, at)`, where the joined rows `rows[to]` are the
        rows `at` of `self.parts[index]`.
        """

    @property
    def runs_user_code(self) -> bool:
        """Whether reading any of the parts calls the user's code."""
        return any(part.runs_user_code for part in self.parts)

    @cached_property
    def selection(self) -> str:
        """A hash of which rows the joined sources select, or "" if none is a split or a subset.

        It goes into a saved state, so that resuming on a different split or subset is refused.
        """
        selections = [part.selection for part in self.parts]
        return f"splits or subsets {make_key(str(selections)):016x}" if any(selections) else ""

    @property
    def categories(self) -> dict[str, list]:
        """For each column of category codes, the longest list of categories that any part has.

        `check_categories` has made sure that the other parts' lists are prefixes of the longest.
        """
        found = [item for part in self.parts for item in part.categories.items()]
        return dict(sorted(found, key=lambda item: len(item[1])))

    def check_length(self) -> None:
        """Raises if any part has grown or shrunk."""
        for part in self.parts:
            part.check_length()

    @cached_property
    def _unlabelled(self) -> Batch:
        """A batch of zero rows of the joined sources' own columns, in their common dtypes.

        It lacks the columns that the arguments `labels` and `constants` add.
        """
        parts = {i: part for i, part in enumerate(self.parts) if len(part)}
        return _common_like(parts or {0: self.parts[0]})

    def _labelled(self, rows: Row | Batch, pick: Callable[[np.ndarray], np.ndarray]) -> Row | Batch:
        """Adds to `rows` the columns that the user's `constants` and `labels` ask for.

        Each such column is given as an array with one value for each joined source. `pick` gets
        that array, and returns the values that `rows` should have in the column.
        """
        for name, values in self._constants.items():
            rows = _with_constant(rows, name, pick(values))
        return rows if self.labels is None else _with_label(rows, pick(self.labels))

    @cached_property
    def like(self) -> Batch:
        """A batch of zero rows, with dtypes that can hold the rows of every joined source."""
        return self._labelled(self._unlabelled, lambda values: values[:0])

    @cached_property
    def _form(self) -> _Form:
        # Adding a label or a constant can reorder the leaves: an OrderedDict becomes a dict, whose
        # keys JAX sorts. To track the leaves, each is replaced by its index, and the label and the
        # constants are added to that tree of indices.
        structure: Structure = jax.tree.structure(self._unlabelled)
        places = structure.unflatten(map(np.array, range(structure.num_leaves)))
        origins = jax.tree.leaves(self._labelled(places, lambda values: values))
        return _Form(*jax.tree.flatten(self.like), origins)

    def read(self, rows: np.ndarray) -> Batch:
        """Reads each of `rows` from the joined source that holds it, and returns one batch."""
        pieces = ((i, to, partial(self.parts[i].read, at)) for i, to, at in self._by_part(rows))
        return self.join(pieces, len(rows))

    def read_rows(self, rows: np.ndarray) -> list[Row]:
        """Reads each of `rows` from the joined source that holds it, and returns a list of rows."""
        found = self._by_part(rows)
        pieces = ((i, to, partial(self.parts[i].read_rows, at)) for i, to, at in found)
        return self.join_rows(pieces, len(rows))

    def join(self, pieces: Iterable[Piece], size: int) -> Batch:
        """Reads the rows of each part, and copies them into one new batch of `size` rows.

        Each of `pieces` holds a part's index, the indices in the batch that its rows go to, and a
        function that reads those rows.
        """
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
        """Reads rows from the joined sources into one list, and adds their labels and constants.

        Each of `pieces` holds a source's index in `self.parts`, the indices in the list that the
        source's rows go to, and a function that returns a list of those rows.
        """
        result: list[Row] = [None] * size
        for index, places, read in pieces:
            pick = partial(_copy_of, index)
            for place, row in zip(places.tolist(), read(), strict=True):
                result[place] = self._labelled(row, pick)
        return result

    def _conform(self, index: int, leaves: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """Yields the arrays of a batch from `self.parts[index]`, in the dtypes common to all parts.

        The columns for the user's `labels` and `constants` are yielded too, at their places in the
        pytree. Such a column repeats that part's label or constant in every row.
        """
        # The batch's first leaf is read before the loop to learn the number of rows. A constant
        # column needs that number, and may come before all of the batch's own leaves.
        ahead = {0: next(leaves)}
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
        # `leaves` has no items left, so this yields nothing. But if `leaves` is a generator that
        # decodes a file, this runs it to its end, so that it releases its buffers and open files.
        yield from leaves
