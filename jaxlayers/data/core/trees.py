"""Converts the user's data to pytrees of NumPy arrays, and names their leaves for errors.

Sources, streams and the prefetcher all `flatten` what they are given and convert the leaves with
`to_array`, so the same data gives the same arrays wherever it enters. For example, the frame
`pd.DataFrame({"id": [2**60, 1], "x": [0.5, None]})` always becomes a dict of an int64 array and a
float64 array that holds a NaN. A value that no array can hold exactly is an error.
"""

import functools
import math
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxlayers.data.core import promotion, tables
from jaxlayers.data.core.nulls import is_null, missing, null_error
from jaxlayers.data.core.tables import is_instance

# Batches and rows are pytrees, which no type annotation can describe. Each leaf of a batch has a
# first axis that runs over the rows.
Batch: TypeAlias = Any
Row: TypeAlias = Any
Leaf: TypeAlias = Any
# A pytree's structure, a `PyTreeDef`. It is `Any` because its type stubs vary with JAX's version.
Structure: TypeAlias = Any

# The assumed size of a string or another object, whose true size is unknown until it is read.
_OBJECT_BYTES = 64


class Shaped(Protocol):
    """An array, or an object that reads one from a file."""

    @property
    def shape(self) -> tuple[int, ...]: ...  # noqa: D102

    @property
    def dtype(self) -> np.dtype: ...  # noqa: D102


def is_sparse(value: object) -> bool:
    """Whether `value` is one of SciPy's sparse matrices."""
    return is_instance(value, "scipy.sparse", "sparray", "spmatrix")


def is_mapping(value: object) -> bool:
    """Whether `value` is a mapping. SciPy's DOK matrices subclass dict, but count as arrays."""
    return isinstance(value, Mapping) and not is_sparse(value)


@functools.lru_cache(maxsize=256)
def _is_plain(kind: type) -> bool:
    """Whether leaves of this class need only `np.asarray`, and no test for tables or tensors."""
    return kind is np.ndarray or issubclass(kind, (int, float, np.number, np.bool_, jax.Array))


def _needs_opening(leaf: Leaf) -> bool:
    if _is_plain(leaf.__class__) or leaf is None or type(leaf) in (str, bytes, list):
        return False
    return is_mapping(leaf) or tables.is_table(leaf) or tables.is_column(leaf)


def flatten(
    tree: Batch, is_leaf: Callable[[Leaf], bool] | None = None, root: str = "batch"
) -> tuple[list[Leaf], Structure]:
    """Flattens a pytree that may hold containers which JAX does not know.

    Any mapping, and any pandas, polars or Arrow table, counts as a dict. The columns of those
    libraries are converted to NumPy arrays. Errors name a leaf by `root` and its path, as in
    `batch['x']`.
    """
    leaves, structure = jax.tree_util.tree_flatten(tree, is_leaf)
    for leaf in leaves:
        if type(leaf) is not np.ndarray and _needs_opening(leaf):
            opened = jax.tree.map_with_path(functools.partial(_opened, root), tree, is_leaf=is_leaf)
            return flatten(opened, is_leaf, root)
    return leaves, structure


def _opened(root: str, path: tuple, leaf: Leaf) -> Batch:
    if not _needs_opening(leaf):
        return leaf
    if is_mapping(leaf):
        return dict(leaf)
    where = root + jax.tree_util.keystr(path)
    if not tables.is_table(leaf):
        return to_numpy(leaf, where)
    columns = tables.columns(leaf, where)
    return {name: _opened_column(x, f"{where}[{name!r}]") for name, x in columns.items()}


def _opened_column(column: Any, where: str) -> Batch:
    """Converts a table's column. A column of dicts or tuples gives a dict or tuple of arrays."""
    array = to_numpy(column, where)
    if array.dtype != object or array.ndim != 1:
        return array
    first = next((cell for cell in array if not is_null(cell)), None)
    if not (is_mapping(first) or isinstance(first, tuple)):
        return array
    cells = [flatten(cell, is_leaf_of_row, where) for cell in array]
    structure = cells[0][1]
    for index, (_, other) in enumerate(cells):
        if other != structure:
            raise ValueError(
                f"{where}[{index}] is a {other} but {where}[0] is a {structure}; all rows need one "
                "structure. Fill the gaps, or leave the column out."
            )
    fields = zip(*(leaves for leaves, _ in cells), strict=True)
    return structure.unflatten(
        _stacked_field(field, leaf_name(where, structure, slot))
        for slot, field in enumerate(fields)
    )


def _stacked_field(values: Sequence[Leaf], where: str) -> np.ndarray:
    """Stacks the values that one field has in a column of dicts or tuples."""
    array = _stacked_objects(np.fromiter(values, object), where)
    if array.dtype == object and any(map(is_null, values)):
        raise null_error(where, array.dtype)
    return array


def is_leaf_of_row(value: Leaf) -> bool:
    """Whether `value` is None, or a list of numbers or strings such as `[1, 2, 3]`.

    Passed as `is_leaf` when a row is flattened, this keeps such a value whole as one leaf. JAX
    would otherwise treat it as a container.
    """
    return value is None or is_list_of_values(value)


def is_list_of_values(value: Leaf) -> bool:
    """Whether `value` is a list, nested or not, that stands for an array of numbers or strings."""
    if type(value) is not list:
        return False
    return holds_text(value) or all(
        isinstance(x, numbers.Number | np.bool_) or x is None or is_list_of_values(x)
        for x in value[:1] + value[-1:]
    )


def holds_text(value: Leaf) -> bool:
    """Whether `value` is a string or bytes, or a possibly nested list that holds only those."""
    if type(value) is list:
        return bool(value) and all(map(holds_text, value))
    return isinstance(value, (str, bytes))


def to_numpy(value: Leaf, where: str = "The data") -> np.ndarray:
    """Returns `value` as a plain NumPy array, sharing its memory where that is possible."""
    if _is_plain(value.__class__):
        return np.asarray(value)
    if isinstance(value, list | tuple | range):
        return promotion.from_sequence(value, where)
    if is_instance(value, "torch", "Tensor"):
        torch = sys.modules["torch"]
        if value.dtype == torch.bfloat16:
            return to_numpy(value.detach().view(torch.int16)).view(jnp.bfloat16)
        return value.numpy(force=True)
    if tables.is_column(value):
        array = tables.values(value, where)
        return (
            _stacked_objects(array, where) if array.dtype == object and array.ndim == 1 else array
        )
    if tables.is_table(value):
        # The table's columns become the columns of one matrix. A table gets here only as an
        # argument that must be one array, such as `labels`, because `flatten` turns each table in a
        # batch into a dict.
        columns = [to_numpy(x, where)[None] for x in tables.columns(value, where).values()]
        return np.moveaxis(promotion.concatenate(columns, where), 0, 1)
    if is_instance(value, "numpy.ma", "MaskedArray") and 1 in np.ma.getmask(value).tobytes():
        raise ValueError(
            f"{where} is a masked array, whose masked values would be read as data; call "
            ".filled(value)."
        )
    return np.asarray(value)


def to_array(value: Leaf, where: str = "The data") -> np.ndarray:
    """Converts `value` to a NumPy array, with care for Python strings and for nulls in a list.

    Unlike `to_numpy`, it keeps strings as objects, and turns a null such as None into NaN or NaT.
    """
    # Strings are kept as Python objects. NumPy's fixed-width string dtypes would differ from batch
    # to batch, and would drop trailing NUL characters.
    if holds_text(value):
        return np.array(value, object)
    if type(value) is not list:
        return to_numpy(value, where)
    array = promotion.from_sequence(value, where)
    if array.dtype.kind in "SU" and array.size and not holds_text(np.array(value, object).tolist()):
        raise ValueError(f"{where} mixes strings and numbers in one list; use a tuple or a dict.")
    if array.dtype.hasobject:
        nulls = np.array([is_null(x) for x in array.flat], bool).reshape(array.shape)
        if nulls.any():
            return _with_nulls(to_numpy(array[~nulls].tolist(), where), nulls, where)
    return array


def _with_nulls(present: np.ndarray, nulls: np.ndarray, where: str) -> np.ndarray:
    """Returns NaN or NaT where `nulls` is true, and the `present` values in the other places."""
    if not nulls.any():
        return present
    result = np.full(nulls.shape + present.shape[1:], missing(present.dtype, where))
    result[~nulls] = present
    return result


def _stacked_objects(column: np.ndarray, where: str) -> np.ndarray:
    """Stacks a column's objects if all are numbers, or all are lists or arrays of equal shape."""
    if not len(column) or isinstance(column[0], str | bytes):
        return column
    nulls = np.array([is_null(cell) for cell in column])
    cells = column[~nulls].tolist()
    if all(isinstance(cell, int | float | np.number | np.bool_) for cell in cells):
        return _with_nulls(to_numpy(cells, where), nulls, where)
    if not all(isinstance(cell, list | np.ndarray) for cell in cells):
        return column
    arrays = [to_array(cell, where) for cell in cells]
    if len({array.shape for array in arrays}) == 1:
        return _with_nulls(promotion.concatenate([x[None] for x in arrays], where), nulls, where)
    if nulls.any():
        raise null_error(where, "a list")
    return np.fromiter(arrays, object)


def to_arrays(leaves: Sequence[Leaf], structure: Structure, root: str) -> list[np.ndarray]:
    """Calls `to_array` on each leaf. An error names the leaf."""
    try:
        return [np.asarray(x) if _is_plain(x.__class__) else to_array(x) for x in leaves]
    except ValueError:
        # Working out the leaves' names is slow, so the first attempt goes without them. After a
        # failure, the conversion is repeated below with names, and raises an error that names the
        # leaf.
        pass
    return [to_array(x, leaf_name(root, structure, slot)) for slot, x in enumerate(leaves)]


def common_length(leaves: Sequence[Shaped], structure: Structure, root: str) -> int:
    """Returns the number of rows, on which all leaves must agree."""
    first = leaves[0].shape[:1]
    for slot, leaf in enumerate(leaves):
        shape = leaf.shape
        if not shape:
            raise ValueError(
                f"{leaf_name(root, structure, slot)} is a scalar, but every leaf needs a first "
                "axis of rows."
            )
        if shape[0] != first[0]:
            raise ValueError(
                f"{leaf_name(root, structure, slot)} has {shape[0]:,} rows but "
                f"{leaf_name(root, structure, 0)} has {first[0]:,}; all leaves need one length."
            )
    return first[0]


def leaf_name(root: str, structure: Structure, slot: int) -> str:
    """Names leaf number `slot` of a pytree, as in `source['label']`."""
    paths = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    return root + jax.tree_util.keystr(paths[slot][0])


class _Unquoted(str):
    """A string that `repr` shows without quotes."""

    __repr__ = str.__str__


def describe(batch: Batch, scalar: str = "") -> str:
    """Describes the dtypes and shapes of one row, as in `{'x': float32[28, 28], 'y': int64}`."""
    return repr(
        jax.tree.map(lambda x: _Unquoted(f"{x.dtype.name}{[*x.shape[1:]] or scalar}"), batch)
    )


def row_bytes(leaves: Sequence[Shaped]) -> int:
    """Returns about how much memory one row of these arrays takes."""
    sizes = (
        math.prod(x.shape[1:]) * (_OBJECT_BYTES if x.dtype.hasobject else x.dtype.itemsize)
        for x in leaves
    )
    return max(sum(sizes), 1)
