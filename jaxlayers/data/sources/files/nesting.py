"""Takes Arrow's nested types apart, into one column for each innermost field.

For example, a field `jet` of type `list<struct<pt: float, id: int>>` has two parts, which become
the columns `jet.pt` and `jet.id`. Each is a list of numbers in every row.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from jaxlayers.data.core import arrow
from jaxlayers.data.sources.files.conversion import Cells, Fixed, Lists, Nulls


class Part(NamedTuple):
    """A column inside a field. Parquet stores one column for each part, in the same order.

    Attributes:
        names: The names of the fields that lead to it.
        steps: The same path as pyarrow takes it. A map's key and value are the steps 0 and 1.
        type: The type of its values.
    """

    names: tuple[str, ...]
    steps: tuple[str | int, ...]
    type: pa.DataType


def _is_wrapper(type_: pa.DataType) -> bool:
    """Whether this is an extension type that is read as the type in which it is stored."""
    return isinstance(type_, pa.BaseExtensionType) and not isinstance(
        type_, pa.FixedShapeTensorType
    )


def parts(type_: pa.DataType) -> Iterator[Part]:
    """Yields the columns inside a type. A map is a list of records of `key` and `value`."""
    children: list[tuple[str, str | int, pa.DataType]] = []
    if _is_wrapper(type_):
        yield from parts(type_.storage_type)
    elif types.is_struct(type_):
        children = [(field.name, field.name, field.type) for field in type_]
    elif types.is_map(type_):
        children = [("key", 0, type_.key_type), ("value", 1, type_.item_type)]
    elif types.is_fixed_size_list(type_) or arrow.is_jagged(type_):
        yield from parts(type_.value_type)
    else:
        yield Part((), (), type_)
    for name, step, child in children:
        for part in parts(child):
            yield Part((name, *part.names), (step, *part.steps), part.type)


def cells(array: pa.Array, steps: tuple[str | int, ...], null: np.dtype, where: str) -> Cells:
    """Returns the innermost field of a nested Arrow array that the path `steps` leads to.

    `null` is the dtype to use if that field has Arrow's null type.
    """
    levels: list[Lists | Fixed | Nulls] = []
    while True:
        type_ = array.type
        if _is_wrapper(type_):
            array = array.storage
            continue
        if types.is_struct(type_):
            array, steps = pc.struct_field(array, [steps[0]]), steps[1:]
            continue
        if types.is_string_view(type_) or types.is_binary_view(type_):
            # pyarrow cannot drop the nulls of these types.
            array = array.cast("large_string" if types.is_string_view(type_) else "large_binary")
        if array.null_count:
            levels.append(Nulls(np.asarray(array.is_null())))
            # Null floats and times become NaN and NaT, and `flatten` skips null lists by itself.
            # Any other nulls must be dropped here.
            kept = (types.is_floating, types.is_temporal, types.is_fixed_size_list, arrow.is_jagged)
            if not any(is_kind(type_) for is_kind in kept):
                array = array.drop_null()
        if types.is_map(type_):
            array = pa.ListArray.from_arrays(array.offsets, array.values)
        elif types.is_fixed_size_list(type_):
            levels.append(Fixed(len(array) - array.null_count, type_.list_size))
            array = array.flatten()
        elif arrow.is_jagged(type_):
            levels.append(Lists(array.value_lengths().drop_null().to_numpy()))
            array = array.flatten()
        elif types.is_null(type_):
            return Cells(np.empty(0, null), levels)
        elif types.is_dictionary(type_) and len(array.dictionary) <= len(array):
            # Equal strings share one object, so they take as little memory as they do on disk.
            values = arrow.rectangular(array.dictionary, where)
            return Cells(values.take(array.indices.to_numpy(), axis=0), levels)
        elif types.is_dictionary(type_):
            used, indices = np.unique(array.indices.to_numpy(), return_inverse=True)
            return Cells(arrow.rectangular(array.dictionary.take(used), where)[indices], levels)
        else:
            return Cells(arrow.rectangular(array, where), levels)
