"""Wraps any data that a user passes as a source in a `Loadable`, which the loader can read.

Arrays, tables, and tuples or dicts of them become `Arrays`. A list, or any other object with
`__len__` and `__getitem__`, becomes `Items`. A user's subclass of `Source` becomes `Custom`. For
example, `{"x": np.zeros((3, 2))}` becomes `Arrays`, and `[{"x": 1}, {"x": 2}]` becomes `Items`.
"""

import os
import sys
from typing import Any

import jax
import numpy as np

from jaxlayers.data.core import tables
from jaxlayers.data.core.trees import is_instance, is_mapping, is_sparse, to_numpy
from jaxlayers.data.sources import ragged
from jaxlayers.data.sources.arrays import Arrays
from jaxlayers.data.sources.columns import Sparse, Stored
from jaxlayers.data.sources.items import Items
from jaxlayers.data.sources.loadable import Custom, Loadable
from jaxlayers.data.sources.source import Source


def as_source(source: Any) -> Loadable:
    """Returns `source` as a `Loadable`, without reading or copying the arrays in it."""
    if isinstance(source, Loadable):
        if source.changes_by_epoch:
            raise TypeError(
                "A mix holds other rows in each epoch, and some of them twice, so it cannot be cut "
                "or joined. Split, cut or join its sources, and mix the results."
            )
        return source
    if isinstance(source, Source):
        return Custom(source)
    if isinstance(source, str | bytes | os.PathLike):
        raise TypeError(
            f"Expected data but got the path {source!r}; open it with from_parquet, from_root, "
            "numpy.load or h5py.File."
        )
    if type(source) is getattr(sys.modules.get("torch.utils.data"), "TensorDataset", None):
        return Arrays(_arrays(source.tensors, "source"))
    if not isinstance(source, list) and (_is_container(source) or _is_array(source)):
        return Arrays(_arrays(source, "source"))
    if hasattr(source, "__len__") and hasattr(source, "__getitem__"):
        return Items(source)
    raise TypeError(
        "A source is an array, a tuple or dict of arrays, a table, or an object with __len__ and "
        f"__getitem__, but got a {type(source).__name__}. For a stream, use rebatch if it gives "
        "batches, and jl.batch if it gives single examples."
    )


def _is_container(value: Any) -> bool:
    return (
        is_mapping(value)
        or tables.is_table(value)
        or is_instance(value, "zarr", "Group")
        or not jax.tree_util.all_leaves([value])
    )


def _is_array(value: Any) -> bool:
    return (
        all(hasattr(value, name) for name in ("shape", "dtype", "__getitem__"))
        or tables.is_column(value)
        or is_sparse(value)
    )


def _arrays(value: Any, name: str) -> Any:
    """Converts each leaf of a pytree, or each column of a table, with `_array` or `_column`.

    Each becomes a NumPy array, or a wrapper from which rows can be read by their numbers.
    """
    if is_instance(value, "jax.experimental.sparse", "JAXSparse"):
        raise TypeError(
            f"{name} is a {type(value).__name__}, whose leaves are entries and not rows; pass a "
            "dense array or a SciPy sparse one."
        )
    if tables.is_table(value):
        columns = tables.columns(value, name)
        return {key: _column(column, f"{name}[{key!r}]") for key, column in columns.items()}
    if is_instance(value, "xarray", "Dataset"):
        _check_first_dimensions(value, name)
    if is_instance(value, "zarr", "Group"):
        value = {key: value[key] for key in sorted(value)}
    elif is_mapping(value) and jax.tree_util.all_leaves([value]):
        value = dict(value)
    if isinstance(value, list) or jax.tree_util.all_leaves([value]):
        return _array(value, name)
    return jax.tree.map_with_path(
        lambda path, child: _arrays(child, name + jax.tree_util.keystr(path)),
        value,
        is_leaf=lambda child: child is not value,
    )


def _check_first_dimensions(dataset: Any, name: str) -> None:
    """Raises if the variables of an xarray dataset do not all have the same first dimension."""
    firsts = {key: variable.dims[0] for key, variable in dataset.items() if variable.dims}
    if len(set(firsts.values())) > 1:
        raise ValueError(
            f"The variables of {name} start with different dimensions, {firsts}, so their rows do "
            "not belong together. Put the dimension of the rows first, with .transpose(dim, ...)."
        )


def _array(value: Any, name: str) -> Any:
    """Converts one leaf to a NumPy array, or wraps it so that its rows can be read on demand."""
    if isinstance(value, np.memmap):
        return value
    if tables.is_column(value):
        column = _column(value, name)
        # A polars series of numbers is in memory, but is wrapped as `Stored` like an array on disk,
        # so a large one is shuffled in blocks. This must stay, because saved states depend on the
        # order of rows that it gives.
        is_stored = is_instance(value, "polars", "Series") and not column.dtype.hasobject
        return Stored(column, name) if is_stored else column
    if isinstance(value, list) and value:
        if all(type(row) in (int, float, bool) for row in value):
            return to_numpy(value, name)
        return ragged.columns_of(value, name)
    if isinstance(value, np.ndarray | jax.Array) or is_instance(value, "torch", "Tensor"):
        return to_numpy(value, name)
    if is_sparse(value):
        return Sparse(value)
    if is_instance(value, "tensorstore", "TensorStore") and value.shape:
        # A slice of a TensorStore keeps the indices that it had in the full array, so its first
        # axis is shifted to start at 0.
        value = value.translate_to[0]
    if _is_array(value) and value.shape:
        return Stored(value, name)
    if hasattr(value, "__getitem__") and not isinstance(value, list | range | str | np.generic):
        raise TypeError(
            f"{name} is a {type(value).__name__}, but inside a tuple or dict every leaf must be an "
            "array, a list or a table. Pass it alone, or give it `shape`, `dtype` and slicing."
        )
    return to_numpy(value, name)


def _column(column: Any, name: str) -> Any:
    """Converts a pandas, polars or Arrow column. Lists of different lengths become a `Ragged`."""
    if (arrow := tables.as_arrow(column)) is not None:
        return ragged.from_arrow(arrow, name)
    values = tables.values(column, name)
    if values.dtype == object and len(values) and not isinstance(values[0], str | bytes):
        return ragged.columns_of(values.tolist(), name)
    return values
