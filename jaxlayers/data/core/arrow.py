"""Converts Arrow's columns to NumPy arrays.

This module imports pyarrow, an optional dependency. Import the module only inside a function that
has been given Arrow data.
"""

from typing import TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import types

from jaxlayers.data.core.nulls import null_error
from jaxlayers.data.core.promotion import EXACT_IN_FLOAT64

Column: TypeAlias = pa.Array | pa.ChunkedArray

_PLAIN = (
    types.is_integer,
    types.is_floating,
    types.is_boolean,
    types.is_timestamp,
    types.is_date,
    types.is_duration,
    types.is_string,
    types.is_large_string,
    types.is_string_view,
    types.is_binary,
    types.is_large_binary,
    types.is_binary_view,
    types.is_fixed_size_binary,
)


def is_jagged(type_: pa.DataType) -> bool:
    """Whether `type_` is a type of lists that may differ in length."""
    kinds = (types.is_list, types.is_large_list, types.is_list_view, types.is_large_list_view)
    return any(is_kind(type_) for is_kind in kinds)


def from_column(column: Column, where: str) -> np.ndarray:
    """Converts an Arrow column to a NumPy array. `where` names the column in errors.

    If the rows are lists that all have the same length, the lists become a second axis. If their
    lengths differ, the result is an object array that holds one array for each row.
    """
    if not is_jagged(column.type):
        return rectangular(column, where)
    _check_no_null(column, where)
    column = _one_piece(column)
    lengths = np.asarray(column.value_lengths())
    values = from_column(column.flatten(), where)
    if (lengths == lengths[:1]).all():
        return values.reshape(len(column), lengths[:1].sum(), *values.shape[1:])
    return np.fromiter(np.split(values, np.cumsum(lengths)[:-1]), object)


def rectangular(column: Column, where: str) -> np.ndarray:
    """Converts a column whose type fixes the shape of a row."""
    type_ = column.type
    if isinstance(type_, pa.FixedShapeTensorType):
        values = rectangular(_one_piece(column).storage, where).reshape(len(column), *type_.shape)
        axes = type_.permutation or range(len(type_.shape))
        return values.transpose(0, *(axis + 1 for axis in axes))
    if types.is_dictionary(type_):
        return rectangular(column.cast(type_.value_type), where)
    if types.is_decimal(type_):
        values = rectangular(column.cast(pa.float64()), where)
        if not type_.scale and (np.abs(values) >= EXACT_IN_FLOAT64).any():
            raise ValueError(
                f"{where} is of {type_} and holds integers that float64 would round. Store it as "
                "int64 or as strings, or leave it out."
            )
        return values
    if types.is_fixed_size_list(type_):
        if not types.is_floating(type_.value_type):
            _check_no_null(column, where)
        values = rectangular(_one_piece(column).flatten(), where)
        values = values.reshape(len(column) - column.null_count, type_.list_size, *values.shape[1:])
        if not column.null_count:
            return values
        filled = np.full((len(column), *values.shape[1:]), np.nan, values.dtype)
        filled[np.asarray(column.is_valid())] = values
        return filled
    if not any(is_kind(type_) for is_kind in _PLAIN):
        raise TypeError(
            f"{where} holds values of type {type_}, which make no array; leave it out, or store "
            "its parts as columns of their own."
        )
    # Only floats and times may hold nulls, which `to_numpy` turns into NaN and NaT.
    if not (types.is_floating(type_) or types.is_temporal(type_)):
        _check_no_null(column, where)
    return column.to_numpy(zero_copy_only=False)


def _check_no_null(column: Column, where: str) -> None:
    if column.null_count:
        raise null_error(where, column.type)


def _one_piece(column: Column) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
