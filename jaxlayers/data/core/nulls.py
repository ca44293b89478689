"""The rule for missing values: NaN among floats, NaT among times, and an error anywhere else."""

import jax.numpy as jnp
import numpy as np


def is_null(value: object) -> bool:
    """Whether `value` is None, or pandas's NA or NaT."""
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def missing(dtype: np.dtype, where: str) -> np.ndarray:
    """Returns the NaN or NaT that stands for a null in `dtype`, and raises if there is neither."""
    if dtype.kind not in "mM" and not jnp.issubdtype(dtype, jnp.inexact):
        raise null_error(where, dtype)
    return np.array("NaT" if dtype.kind in "mM" else np.nan, dtype)


def null_error(where: str, dtype: object) -> ValueError:
    """Returns the error for a null in a column whose type has no NaN or NaT."""
    return ValueError(
        f"{where} holds a null, which {dtype} cannot express. Fill the nulls, store the column as "
        "floats to get NaN, or leave it out."
    )
