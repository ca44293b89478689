"""Gives values of different dtypes one dtype, and raises where that would change a value.

NumPy's own promotion is exact except in two cases. It turns 64-bit integers into float64 when they
meet floats or integers of the other signedness, which rounds ids and hashes above 2**53. And it
converts times to the finer of two units, in which a distant date can overflow.

So the functions here compare the values before and after a cast of either kind. For example,
concatenating the int64 array [3] with the float64 array [0.5] gives [3.0, 0.5], but with
[2**53 + 1] in place of [3] it raises an error.
"""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np

# float64 holds every integer up to this size.
EXACT_IN_FLOAT64 = 2**53


def common_dtype(one: np.dtype, other: np.dtype) -> np.dtype:
    """Promotes two dtypes as NumPy does, except that a signed integer and uint64 give uint64."""
    dtype = np.promote_types(one, other)
    return (
        np.dtype(np.uint64) if dtype.kind == "f" and {one.kind, other.kind} == {"i", "u"} else dtype
    )


def may_change(given: np.dtype, common: np.dtype) -> bool:
    """Whether a cast from `given` to the promoted dtype `common` can change a value."""
    if given.kind in "mM":
        return given != common
    if common.kind in "fc":
        return given.kind in "iu" and given.itemsize == 8
    return (given.kind, common.kind) == ("i", "u")


def cast(array: np.ndarray, dtype: np.dtype, name: Callable[[], str]) -> np.ndarray:
    """Casts `array` to a `dtype` from `common_dtype`, and raises if any value would change.

    `name()` returns what the error calls the array.
    """
    if not may_change(array.dtype, dtype):
        return array.astype(dtype, copy=False)
    if array.dtype.kind in "mM":
        # The times fit if casting them back restores them. On overflow, older versions of NumPy
        # wrap around and newer ones raise `OverflowError`; both lead to the error below.
        with contextlib.suppress(OverflowError):
            result = array.astype(dtype)
            if np.array_equal(result.astype(array.dtype), array, equal_nan=True):
                return result
        raise ValueError(
            f"{name()} has a time in {array.dtype} that the {dtype} of other rows cannot hold; "
            "store all in the coarser unit, or leave the column out."
        )
    result = array.astype(dtype)
    _check_integers(array, result, name)
    return result


def concatenate(arrays: Sequence[np.ndarray], where: str) -> np.ndarray:
    """Joins arrays along their first axis, in their `common_dtype`."""
    dtype, *others = dict.fromkeys(array.dtype for array in arrays)
    for other in others:
        dtype = common_dtype(dtype, other)
    return np.concatenate([cast(x, dtype, lambda: where) for x in arrays] if others else arrays)


def from_sequence(values: Sequence[object], where: str) -> np.ndarray:
    """Returns `np.asarray(values)`, but never rounds an integer to a float.

    Integers such as `[1, 2**63]`, which NumPy would make float64, become uint64. In any other case
    where an integer would change, this raises an error that calls the values `where`.
    """
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{where} holds lists that differ in length; pad them.") from error
    # NumPy can have rounded a large integer only if it chose float64 or complex128. A list of
    # Python floats alone has no integer to round. That is tested only for a short list, where it is
    # faster than the search for large values below.
    if array.dtype.char not in "dD" or (len(values) < 64 and set(map(type, values)) == {float}):
        return array
    if _is_large(array).any():
        given = np.array(values, object)
        if all(isinstance(x, int | np.integer) and x >= 0 for x in given.flat):
            return given.astype(np.uint64)
        _check_integers(given, array, lambda: where)
    return array


def _is_large(array: np.ndarray) -> np.ndarray:
    return np.abs(array) >= EXACT_IN_FLOAT64


def _check_integers(given: np.ndarray, result: np.ndarray, name: Callable[[], str]) -> None:
    """Raises if an integer in `given` has another value in `result`."""
    # Only results of 2**53 or more in size can be wrong. This test also catches a negative integer
    # that was cast to uint64, since it wraps around to a huge value.
    large = _is_large(result)
    for before, after in zip(given[large].tolist(), result[large].tolist(), strict=True):
        # Python compares an int with a float exactly, whereas NumPy would round the int first.
        if isinstance(before, int | np.integer) and int(before) != after:
            raise ValueError(
                f"{name()} holds the integer {before}, which would change in the {result.dtype} "
                "that its other values need. Give all its values one dtype, or leave it out."
            )
