"""Recognises the tables and columns of pandas, polars and Arrow, and converts them to NumPy.

`np.asarray` is no safe way to convert them: it makes one float matrix of a whole table, and turns
integers into floats if one of them is null. This module imports none of the three libraries until
it is given one of their objects.
"""

import sys
from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxlayers.data.core.nulls import null_error

_TABLES = {"pandas": ["DataFrame"], "polars": ["DataFrame"], "pyarrow": ["Table", "RecordBatch"]}
_COLUMNS = {
    "pandas": ["Series", "Index"],
    "pandas.api.extensions": ["ExtensionArray"],
    "polars": ["Series"],
    "pyarrow": ["Array", "ChunkedArray"],
}


def is_instance(value: object, module: str, *names: str) -> bool:
    """Tests for a class of an optional library without importing the library."""
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for name in names))


def is_table(value: object) -> bool:
    """Whether `value` is a pandas or polars frame, or an Arrow table or record batch."""
    return any(is_instance(value, module, *names) for module, names in _TABLES.items())


def is_column(value: object) -> bool:
    """Whether `value` is a pandas or polars series, or an Arrow array."""
    return any(is_instance(value, module, *names) for module, names in _COLUMNS.items())


def columns(table: Any, where: str) -> dict[Hashable, Any]:
    """Returns a table's columns by name, still in the table's library."""
    if is_instance(table, "pandas", "DataFrame"):
        named = list(table.items())
    elif is_instance(table, "polars", "DataFrame"):
        named = list(table.to_dict().items())
    else:
        named = list(zip(table.column_names, table.columns, strict=True))
    for name, count in Counter(name for name, _ in named).items():
        if count > 1:
            raise ValueError(f"{where} has {count} columns named {name!r}; rename all but one.")
    return dict(named)


def as_arrow(column: Any) -> Any:
    """Returns the column as an Arrow array if Arrow is needed to convert it, and else None."""
    if is_instance(column, "pyarrow", "Array", "ChunkedArray"):
        return column
    if is_instance(column, "polars", "Series"):
        # Arrow is avoided where possible, because a user of Polars may not have pyarrow. Polars'
        # own `to_numpy` is exact for a column of plain scalars that has no nulls.
        is_flat = column.dtype.to_python() in (bool, int, float, str, object)
        return None if is_flat and not column.null_count() else column.to_arrow()
    if is_instance(column.dtype, "pandas", "ArrowDtype") and column.dtype.type is list:
        return sys.modules["pyarrow"].array(column)
    return None


def values(column: Any, where: str) -> np.ndarray:
    """Returns a column's values in their stored order, as a NumPy array.

    A null becomes NaN among floats and NaT among times. Among integers or strings it is an error.

    A categorical column gives its values, not its codes, and strings give an object array. Lists of
    different lengths, and any other Python objects in a pandas column, give an object array with
    one element for each row.
    """
    if (array := as_arrow(column)) is not None:
        from jaxlayers.data.core import arrow

        return arrow.from_column(array, where)
    if is_instance(column, "polars", "Series"):
        return column.to_numpy()
    return _from_pandas(column, where)


def _from_pandas(series: Any, where: str) -> np.ndarray:
    dtype = series.dtype
    if hasattr(dtype, "categories"):
        dtype = dtype.categories.dtype
    if dtype.kind == "f":
        return series.to_numpy(getattr(dtype, "numpy_dtype", dtype), na_value=np.nan)
    if dtype.kind in "mM":
        times = getattr(dtype, "numpy_dtype", dtype.base if hasattr(dtype, "tz") else dtype)
        return series.astype(dtype).to_numpy(times, na_value=np.array("NaT", times)[()])
    result = series.to_numpy()
    if (is_missing := np.asarray(series.isna())).any():
        present = result[~is_missing]
        if dtype.kind != "O" or not len(present) or isinstance(present[0], str | bytes):
            raise null_error(where, dtype)
        # Nulls in a column of objects are passed on as None. Whether they can become NaN depends on
        # whether the other objects are floats, which `trees.to_numpy` finds out when it stacks
        # them.
        result = np.where(is_missing, np.array(None), result)
    return result
