"""Arrow's columns as NumPy arrays. Importing this imports pyarrow."""

from typing import TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import types

from jaxlayers.data.core.trees import null_error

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
    """Whether this is a type of lists that may differ in length."""
    kinds = (types.is_list, types.is_large_list, types.is_list_view, types.is_large_list_view)
    return any(is_kind(type_) for is_kind in kinds)


def from_column(column: Column, where: str) -> np.ndarray:
    """Returns a column of a table in memory, where lists can be seen to have one length."""
    if not is_jagged(column.type):
        return rectangular(column, where)
    _check_no_null(column, where)
    column = _one_piece(column)
    lengths = np.unique(column.value_lengths())
    if len(lengths) > 1:
        raise ValueError(
            f"{where} holds lists of {lengths[0]} to {lengths[-1]} values. Pad them to one length, "
            "or read the file with from_parquet and max_lengths."
        )
    values = from_column(column.flatten(), where)
    return values.reshape(len(column), lengths.sum(), *values.shape[1:])


def rectangular(column: Column, where: str) -> np.ndarray:
    """Returns a column whose type fixes the shape of a row."""
    type_ = column.type
    if isinstance(type_, pa.FixedShapeTensorType):
        values = rectangular(_one_piece(column).storage, where).reshape(len(column), *type_.shape)
        axes = type_.permutation or range(len(type_.shape))
        return values.transpose(0, *(axis + 1 for axis in axes))
    if types.is_dictionary(type_):
        return rectangular(column.cast(type_.value_type), where)
    if types.is_decimal(type_):
        return rectangular(column.cast(pa.float64()), where)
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
    if not (types.is_floating(type_) or types.is_temporal(type_)):  # NaN and NaT stand for a null.
        _check_no_null(column, where)
    return column.to_numpy(zero_copy_only=False)


def _check_no_null(column: Column, where: str) -> None:
    if column.null_count:
        raise null_error(where, column.type)


def _one_piece(column: Column) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
