"""The columns of pandas frames, as NumPy arrays."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxlayers.data.items import stack


def columns(names: Sequence[Hashable], values: Sequence[Any], where: str) -> dict[Hashable, Any]:
    """Returns a table's columns by name, unless a name is used twice."""
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{where} has {count} columns named {name!r}; rename all but one.")
    return dict(zip(names, values, strict=True))


def null_error(where: str, dtype: Any) -> ValueError:
    """Returns the error for a missing value that no NaN can stand for."""
    return ValueError(
        f"{where} holds a null, which {dtype} cannot express. Fill the nulls, store the column as "
        "floats to get NaN, or leave it out."
    )


def from_series(series: Any, where: str) -> np.ndarray:
    """Returns the values in their stored order, whatever the index is."""
    dtype = series.dtype
    if hasattr(dtype, "categories"):
        dtype = dtype.categories.dtype
    if dtype.kind == "f":
        return series.to_numpy(getattr(dtype, "numpy_dtype", dtype), na_value=np.nan)
    if series.isna().any():
        raise null_error(where, dtype)
    if dtype.kind == "M" and hasattr(dtype, "tz"):
        return series.to_numpy(f"datetime64[{dtype.unit}]")
    values = series.to_numpy()
    if values.dtype == object and len(values) and not isinstance(values[0], str | bytes):
        return stack(values, range(len(values)), where)
    return values
