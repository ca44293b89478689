"""Objects with `__len__` and `__getitem__` as sources.

Rows are fetched one at a time, or together if the object has `__getitems__`. `stack` copies them
into one array for each leaf, promotes the dtype as it meets wider values, and fills in nulls. For
example, the rows `{"x": 1}`, `{"x": None}` and `{"x": 2.5}` give `{"x": [1.0, nan, 2.5]}`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxlayers.data.core import checks, host_arrays, promotion, trees
from jaxlayers.data.core.row_lists import RAGGED_REMEDY, RaggedRows, copied, unstack
from jaxlayers.data.core.trees import Batch, Leaf, Row, Structure, describe, leaf_name
from jaxlayers.data.sources.loadable import Loadable, check_same_length, name_of_rows

# How many rows of a dataset are sampled to find a leaf's dtype when one batch does not show it, as
# when the leaf is None in every row of the batch.
_SAMPLED_ROWS = 64
# The leaves of most rows have only these types. They are never null, so `arrays_of` converts such
# rows without its checks.
_PLAIN = frozenset([np.ndarray, int, float, np.int32, np.int64, np.float32, np.float64])


class Items(Loadable):
    """A PyTorch-style dataset or a list of rows, whose rows are stacked into batches."""

    opaque = True

    def __init__(self, items: Any) -> None:
        self._items = items
        self._length = len(items)

    def __len__(self) -> int:
        return self._length

    @cached_property
    def like(self) -> Batch:
        """A batch of zero rows, with the structure, shapes and dtypes of the first row."""
        return jax.tree.map(lambda leaf: leaf[:0], self.read(np.zeros(1, np.int64)))

    def read(self, rows: np.ndarray) -> Batch:
        """Returns these rows, stacked."""
        indices = rows.tolist()
        if not indices:
            return self.like
        if getattr(self._items, "__getitems__", None) is None:
            return stack(map(self._item, indices), indices, sample=self._sample)
        items = self._at_once(indices)
        return stack(items, indices, sample=self._sample) if isinstance(items, list) else items

    def read_rows(self, rows: np.ndarray) -> list[Row]:
        """Returns a list of copies of these rows, with their leaves in the dataset's own types."""
        if getattr(self._items, "__getitems__", None) is None:
            return [copied(self._item(index)) for index in rows.tolist()]
        items = self._at_once(rows.tolist())
        return [copied(item) for item in items] if isinstance(items, list) else unstack(items)

    @property
    def runs_user_code(self) -> bool:
        """Whether indexing may run the user's code. Only a plain list or range is known not to."""
        return type(self._items) not in (list, range)

    @cached_property
    def selection(self) -> str:
        """A hash of the indices of a PyTorch `Subset`, or "" for any other dataset.

        It goes into a saved state, so that resuming on a different `random_split` is refused.
        """
        names, dataset = [], self._items
        while trees.is_instance(dataset, "torch.utils.data", "Subset"):
            names.append(name_of_rows(trees.to_numpy(dataset.indices).astype(np.int64)))
            dataset = dataset.dataset
        return " of ".join(names)

    @property
    def categories(self) -> dict[str, list]:
        """For each `ClassLabel` column of a Hugging Face dataset, the names of its classes."""
        if not trees.is_instance(self._items, "datasets", "Dataset"):
            return {}
        return dict(_class_labels(self._items.features.flatten()))

    def check_length(self) -> None:
        """Raises if the dataset has grown or shrunk."""
        check_same_length(self._items, self._length, len(self._items))

    def _at_once(self, indices: list[int]) -> list[Row] | Batch:
        """Calls `__getitems__`, and checks that its list or batch has one row for each index."""
        items = checks.call("The source's __getitems__", self._items.__getitems__, indices)
        if isinstance(items, list):
            counts = {len(items)}
        else:  # Some datasets stack the rows themselves.
            leaves, structure = trees.flatten(items, lambda x: type(x) is list)
            leaves = [host_arrays.copy(x) for x in trees.to_arrays(leaves, structure, "batch")]
            counts, items = {len(leaf) for leaf in leaves}, structure.unflatten(leaves)
        if counts != {len(indices)}:
            raise ValueError(
                f"The source's __getitems__ got {len(indices)} indices but gave "
                f"{max(counts - {len(indices)}, default=0)} rows; it must give one for each."
            )
        return items

    def _sample(self, path: str) -> np.ndarray | None:
        return self._samples.get(path)

    @cached_property
    def _samples(self) -> dict[str, np.ndarray]:
        """Maps a leaf's path to one of its values, from rows sampled evenly over the dataset.

        `stack` takes a leaf's dtype from this value when a batch does not show the dtype: when the
        leaf is null in every row, or holds uint64 hashes that all happen to fit int64. So only
        uint64 and the dtypes with a NaN or NaT (floats, complex numbers and times) are recorded.
        """
        found = {}
        for index in range(0, len(self), -(-len(self) // _SAMPLED_ROWS)):
            arrays, structure = arrays_of(self._item(index), f"source[{index}]")
            for slot, array in enumerate(arrays):
                if array is not None and (array.dtype.kind in "fcmM" or array.dtype == np.uint64):
                    found[leaf_name("", structure, slot)] = array
        return found

    def _item(self, index: int) -> Row:
        try:
            return self._items[index]
        except StopIteration as error:
            raise RuntimeError(f"source[{index}] raised StopIteration.") from error
        except Exception as error:
            error.add_note(f"While reading source[{index}].")
            raise

    def __repr__(self) -> str:
        return f"<{len(self):,} rows of a {type(self._items).__name__}>"


def _class_labels(features: Mapping[str, Any]) -> Iterator[tuple[str, list]]:
    for name, feature in features.items():
        # A list feature, such as one label for each token, holds the type of its elements in
        # `feature`.
        while hasattr(feature, "feature"):
            feature = feature.feature
        if trees.is_instance(feature, "datasets", "ClassLabel"):
            yield name, feature.names


def arrays_of(row: Row, name: str) -> tuple[list[np.ndarray | None], Structure]:
    """Flattens a row into arrays. A null becomes None."""
    if not isinstance(row, (dict, tuple)) and isinstance(row, Mapping):
        row = dict(row)
    leaves, structure = trees.flatten(row, trees.is_leaf_of_row, name)
    if _PLAIN.issuperset(map(type, leaves)):
        return list(map(np.asarray, leaves)), structure
    arrays = trees.to_arrays(leaves, structure, name)
    return [None if trees.is_null(x) else y for x, y in zip(leaves, arrays, strict=True)], structure


def flattened(
    items: Iterable[Row], indices: Sequence[int], name: str
) -> Iterator[tuple[list[np.ndarray | None], Structure]]:
    """Flattens each row with `arrays_of`, and checks that it has the structure of the first."""
    expected: Structure = None
    for index, item in zip(indices, items, strict=True):
        arrays, structure = arrays_of(item, f"{name}[{index}]")
        if expected is not None and structure != expected:
            raise ValueError(
                f"{name}[{index}] is a {structure} but {name}[{indices[0]}] is a {expected}; all "
                "rows need one structure."
            )
        yield arrays, (expected := structure)


def stack(
    items: Iterable[Row],
    indices: Sequence[int],
    name: str = "source",
    sample: Callable[[str], np.ndarray | None] = lambda path: None,
) -> Batch:
    """Stacks rows into a batch. A null among floats or times becomes NaN or NaT.

    Each row is copied before the next is taken from `items`, which may reuse the row's memory.

    Args:
        items: The rows, as pytrees of one structure.
        indices: The rows' numbers in their dataset, for error messages.
        name: The name of the dataset, for error messages.
        sample: Given the path of a leaf, returns its value in some other row of the dataset, or
            None. That value gives the leaf its usual dtype in a batch whose values are all null, or
            whose uint64 hashes all happen to fit int64. Without such a value, a leaf that is null
            in all rows is None in the batch.
    """
    columns: list[Leaf] = []
    missing: dict[int, list[int]] = {}
    for slot, (arrays, expected) in enumerate(flattened(items, indices, name)):
        columns = columns or [None] * len(arrays)
        for position, (column, array) in enumerate(zip(columns, arrays, strict=True)):
            if array is None:
                missing.setdefault(position, []).append(slot)
                continue
            if column is None:
                column = host_arrays.empty((len(indices), *array.shape), array.dtype)
            if array.shape != column.shape[1:] or array.dtype.hasobject != column.dtype.hasobject:
                path = leaf_name("", expected, position)
                raise RaggedRows(
                    f"{name}[{indices[slot]}]{path} is {describe(array[None])} but "
                    f"{name}[{indices[0]}]{path} is {describe(column)}; all rows need one shape "
                    f"and one kind of value. {RAGGED_REMEDY}"
                )
            if array.dtype != column.dtype:
                dtype = promotion.common_dtype(array.dtype, column.dtype)
                where = partial(leaf_name, name, expected, position)
                if dtype != column.dtype:
                    # The column is about to be cast to a wider dtype. Its later rows and its null
                    # rows are still uninitialised, and garbage in them could fail the cast's check
                    # that no value changes. So they are set to zero first.
                    column[slot:] = column[missing.get(position, [])] = np.zeros((), column.dtype)
                    column = promotion.cast(column, dtype, where)
                array = promotion.cast(array, dtype, where)
            column[slot, ...] = array
            columns[position] = column
    for position, slots in missing.items():
        column, path = columns[position], leaf_name("", expected, position)
        if column is None:
            if (other := sample(path)) is not None and other.dtype.kind != "u":
                nan = trees.missing(other.dtype, path)
                columns[position] = np.full((len(slots), *other.shape), nan)
        else:
            column[slots] = trees.missing(column.dtype, f"{name}[{indices[slots[0]]}]{path}")
    for position, column in enumerate(columns):
        if column is not None and _may_be_hashes(column):
            other = sample(leaf_name("", expected, position))
            if other is not None and other.dtype == np.uint64:
                columns[position] = column.astype(np.uint64)
    return expected.unflatten(columns)


def _may_be_hashes(column: np.ndarray) -> bool:
    """Whether a column looks like 64-bit hashes: int64, none negative, and some above 2**53.

    Hashes in other batches of the dataset may exceed int64, so the column may need to be uint64.
    """
    if column.dtype != np.int64:
        return False
    return column.max(initial=0) > promotion.EXACT_IN_FLOAT64 and column.min() >= 0
