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
    """One innermost field of a nested Arrow type, such as `pt` in `list<struct<pt, id>>`.

    Parquet stores one column for each innermost field, in the order in which `parts` yields them.

    Attributes:
        names: The names of the struct fields on the path to the innermost field.
        steps: That path in the form that `pyarrow.compute.struct_field` takes: a name for a
            struct's field, 0 for a map's key, and 1 for a map's value.
        type: The type of the innermost field's values.
    """

    names: tuple[str, ...]
    steps: tuple[str | int, ...]
    type: pa.DataType


def _is_wrapper(type_: pa.DataType) -> bool:
    """Whether `type_` is an Arrow extension type that is read as its underlying storage type.

    A fixed-shape tensor is not, because its storage is a flat list that lacks the tensor's shape.
    """
    return isinstance(type_, pa.BaseExtensionType) and not isinstance(
        type_, pa.FixedShapeTensorType
    )


def parts(type_: pa.DataType) -> Iterator[Part]:
    """Yields the innermost fields of a type. A map counts as a list of `key`, `value` structs."""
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

    Each step is the name of a struct's field, or 0 for a map's key and 1 for its value. `null` is
    the dtype to use if the field has Arrow's null type.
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
            # pyarrow's `drop_null`, used below, does not support string views and binary views, so
            # they are cast to the ordinary types first.
            array = array.cast("large_string" if types.is_string_view(type_) else "large_binary")
        if array.null_count:
            levels.append(Nulls(np.asarray(array.is_null())))
            # Nulls are dropped from the array, since the mask above records where they were. Floats
            # and times are exempt because their nulls convert to NaN and NaT, and lists because
            # `flatten` skips null lists by itself.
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
            # The array is dictionary-encoded: a list of distinct values, and an index into it for
            # each element. Converting the values before indexing makes equal strings share one
            # Python object, which saves memory.
            values = arrow.rectangular(array.dictionary, where)
            return Cells(values.take(array.indices.to_numpy(), axis=0), levels)
        elif types.is_dictionary(type_):
            used, indices = np.unique(array.indices.to_numpy(), return_inverse=True)
            return Cells(arrow.rectangular(array.dictionary.take(used), where)[indices], levels)
        else:
            return Cells(arrow.rectangular(array, where), levels)
