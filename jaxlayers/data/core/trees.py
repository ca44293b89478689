"""The one way in for the user's data: what counts as a leaf, what it becomes, and its name."""

import contextlib
import functools
import math
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

# Pytrees, which no type can describe. A batch's leaves have a first axis of rows.
Batch: TypeAlias = Any
Row: TypeAlias = Any
Leaf: TypeAlias = Any
# A `PyTreeDef`, whose stubs differ between JAX versions.
Structure: TypeAlias = Any

# Stands in for the size of a string or another object, which is unknown until it is read.
_OBJECT_BYTES = 64


class Shaped(Protocol):
    """An array, or something that reads one."""

    @property
    def shape(self) -> tuple[int, ...]: ...  # noqa: D102

    @property
    def dtype(self) -> np.dtype: ...  # noqa: D102


def is_instance(value: object, module: str, *names: str) -> bool:
    """Tests for a class of an optional library without importing the library."""
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for name in names))


def is_sparse(value: object) -> bool:
    """Whether this is one of SciPy's sparse matrices."""
    return is_instance(value, "scipy.sparse", "sparray", "spmatrix")


def is_mapping(value: object) -> bool:
    """Whether this holds its parts by name. One kind of sparse matrix only looks so."""
    return isinstance(value, Mapping) and not is_sparse(value)


@functools.lru_cache(maxsize=256)
def _is_plain(kind: type) -> bool:
    """Whether `np.asarray` is all that a leaf of this class needs, which saves the other tests."""
    return kind is np.ndarray or issubclass(kind, (int, float, np.number, np.bool_, jax.Array))


def flatten(
    tree: Batch, is_leaf: Callable[[Leaf], bool] | None = None
) -> tuple[list[Leaf], Structure]:
    """Flattens a pytree in which any mapping that JAX does not know counts as a dict."""
    leaves, structure = jax.tree_util.tree_flatten(tree, is_leaf)
    for leaf in leaves:
        if not _is_plain(leaf.__class__) and is_mapping(leaf):
            opened = (dict(x) if is_mapping(x) else x for x in leaves)
            return flatten(jax.tree.unflatten(structure, opened), is_leaf)
    return leaves, structure


def is_list_of_values(value: Leaf) -> bool:
    """Whether this is a list, nested or not, that stands for an array of numbers or strings."""
    if type(value) is not list:
        return False
    return holds_text(value) or all(
        isinstance(x, numbers.Number | np.bool_) or x is None or is_list_of_values(x)
        for x in value[:1] + value[-1:]
    )


def holds_text(value: Leaf) -> bool:
    """Whether this is a string or bytes, or a list of nothing else, nested or not."""
    if type(value) is list:
        return bool(value) and all(map(holds_text, value))
    return isinstance(value, (str, bytes))


def to_numpy(value: Leaf, where: str = "The data") -> np.ndarray:
    """Returns `value` as a plain NumPy array, sharing its memory where that is possible."""
    if type(value) is np.ndarray:
        return value
    if is_instance(value, "torch", "Tensor"):
        torch = sys.modules["torch"]
        if value.dtype == torch.bfloat16:
            return to_numpy(value.detach().view(torch.int16)).view(jnp.bfloat16)
        return value.numpy(force=True)
    if is_instance(value, "numpy.ma", "MaskedArray") and 1 in np.ma.getmask(value).tobytes():
        raise ValueError(
            f"{where} is a masked array, whose masked values would be read as data; call "
            ".filled(value)."
        )
    return np.asarray(value)


def to_array(value: Leaf, where: str = "The data") -> np.ndarray:
    """As `to_numpy`, but Python's strings stay objects, and a null in a list is NaN or NaT."""
    # NumPy's own strings have a width that would differ between batches, and lose trailing zeros.
    if holds_text(value):
        return np.array(value, object)
    if type(value) is not list:
        return to_numpy(value, where)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{where} holds lists that differ in length; pad them.") from error
    if array.dtype.kind in "SU" and array.size and not holds_text(np.array(value, object).tolist()):
        raise ValueError(f"{where} mixes strings and numbers in one list; use a tuple or a dict.")
    if array.dtype.hasobject:
        nulls = np.array([is_null(x) for x in array.flat], bool).reshape(array.shape)
        if nulls.any():
            present = np.array(array[~nulls].tolist())
            array = np.full(array.shape, missing(present.dtype, where))
            array[~nulls] = present
    return array


def to_arrays(leaves: Sequence[Leaf], structure: Structure, root: str) -> list[np.ndarray]:
    """Calls `to_array` on each leaf. An error names the leaf."""
    try:
        return [np.asarray(x) if _is_plain(x.__class__) else to_array(x) for x in leaves]
    except ValueError:
        pass  # Names cost more than the rest, so only a second attempt looks them up.
    return [to_array(x, leaf_name(root, structure, slot)) for slot, x in enumerate(leaves)]


def widened(array: np.ndarray, dtype: np.dtype, name: Callable[[], str]) -> np.ndarray:
    """Casts to a promoted dtype. Among times that is the finer unit, which spans fewer years."""
    with contextlib.suppress(OverflowError):  # Newer versions of NumPy notice a time that wraps.
        cast = array.astype(dtype, copy=False)
        if array.dtype.kind not in "mM" or np.array_equal(cast.astype(array.dtype), array, True):
            return cast
    raise ValueError(
        f"{name()} has a time in {array.dtype} that the {dtype} of other rows cannot hold; store "
        "all in the coarser unit, or leave the column out."
    )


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


def is_null(value: Leaf) -> bool:
    """Whether this is None, or pandas's NA or NaT."""
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def missing(dtype: np.dtype, where: str) -> np.ndarray:
    """Returns the NaN or NaT that stands for a null among values of `dtype`."""
    if dtype.kind not in "mM" and not jnp.issubdtype(dtype, jnp.inexact):
        raise null_error(where, dtype)
    return np.array("NaT" if dtype.kind in "mM" else np.nan, dtype)


def null_error(where: str, dtype: object) -> ValueError:
    """Returns the error for a missing value that no NaN can stand for."""
    return ValueError(
        f"{where} holds a null, which {dtype} cannot express. Fill the nulls, store the column as "
        "floats to get NaN, or leave it out."
    )


def leaf_name(root: str, structure: Structure, slot: int) -> str:
    """Names a leaf as in `source['label']`."""
    paths = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    return root + jax.tree_util.keystr(paths[slot][0])


class _Unquoted(str):
    __repr__ = str.__str__


def describe(batch: Batch, scalar: str = "") -> str:
    """Writes one row of a batch as in `{'x': float32[28, 28], 'y': int64}`."""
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
