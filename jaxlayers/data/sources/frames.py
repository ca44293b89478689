"""The columns of pandas frames, as NumPy arrays."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxlayers.data.core.trees import null_error
from jaxlayers.data.sources.items import stack


def columns(names: Sequence[Hashable], values: Sequence[Any], where: str) -> dict[Hashable, Any]:
    """Returns a table's columns by name, unless a name is used twice."""
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{where} has {count} columns named {name!r}; rename all but one.")
    return dict(zip(names, values, strict=True))


def from_series(series: Any, where: str) -> np.ndarray:
    """Returns the values in their stored order, whatever the index is."""
    dtype = series.dtype
    if hasattr(dtype, "categories"):
        dtype = dtype.categories.dtype
    if dtype.kind == "f":
        return series.to_numpy(getattr(dtype, "numpy_dtype", dtype), na_value=np.nan)
    if dtype.kind in "mM":
        times = getattr(dtype, "numpy_dtype", dtype.base if hasattr(dtype, "tz") else dtype)
        return series.astype(dtype).to_numpy(times, na_value=np.array("NaT", times)[()])
    values = series.to_numpy()
    if (missing := np.asarray(series.isna())).any():
        present = values[~missing]
        if dtype.kind != "O" or not len(present) or isinstance(present[0], str | bytes):
            raise null_error(where, dtype)
        values = np.where(missing, np.array(None), values)  # `stack` takes them among floats.
    if values.dtype == object and len(values) and not isinstance(values[0], str | bytes):
        return stack(values, range(len(values)), where)
    return values
