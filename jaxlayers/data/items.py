"""Objects with `__len__` and `__getitem__` as sources."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxlayers.data import host_arrays
from jaxlayers.data.source import Source, describe, leaf_name


class Items(Source):
    """Stacks the rows that a user's object gives."""

    opaque = True

    def __init__(self, items: Any) -> None:
        self._items = items
        self._length = len(items)

    def __len__(self) -> int:
        return self._length

    @cached_property
    def like(self) -> Any:
        """A batch of no rows, modelled on the first row."""
        return jax.tree.map(lambda leaf: leaf[:0], self.read(np.zeros(1, np.int64)))

    def read(self, rows: np.ndarray) -> Any:
        """Returns these rows, stacked."""
        indices = rows.tolist()
        if not indices:
            return self.like
        if getattr(self._items, "__getitems__", None) is None:
            return stack(map(self._item, indices), indices)
        items = self._items.__getitems__(indices)
        if isinstance(items, list):
            counts = {len(items)}
        else:  # Some datasets stack the rows themselves.
            items = jax.tree.map(
                lambda x: host_arrays.copy(_as_array(x)), items, is_leaf=lambda x: type(x) is list
            )
            counts = {len(leaf) for leaf in jax.tree.leaves(items)}
        if counts != {len(indices)}:
            raise ValueError(
                f"The source's __getitems__ got {len(indices)} indices but gave "
                f"{max(counts - {len(indices)}, default=0)} rows; it must give one for each."
            )
        return stack(items, indices) if isinstance(items, list) else items

    def _item(self, index: int) -> Any:
        try:
            return self._items[index]
        except StopIteration as error:
            raise RuntimeError(f"source[{index}] raised StopIteration.") from error
        except Exception as error:
            error.add_note(f"While reading source[{index}].")
            raise

    def __repr__(self) -> str:
        return f"<{len(self):,} rows of a {type(self._items).__name__}>"


def _is_list_of_numbers(value: Any) -> bool:
    return type(value) is list and all(
        isinstance(x, numbers.Number | np.bool_) or _is_list_of_numbers(x)
        for x in value[:1] + value[-1:]
    )


def _as_array(value: Any) -> np.ndarray:
    # NumPy's own strings have a width that would differ between batches, and lose trailing zeros.
    if isinstance(value, str | bytes):
        return np.array(value, object)
    return host_arrays.to_numpy(value)


def stack(items: Iterable[Any], indices: Sequence[int], name: str = "source") -> Any:
    """Stacks pytrees. Each is copied before the next is made, which may reuse its memory."""
    columns: list[np.ndarray] = []
    expected: Any = None
    for slot, (index, item) in enumerate(zip(indices, items, strict=True)):
        if isinstance(item, Mapping) and not isinstance(item, dict):
            item = dict(item)
        leaves, structure = jax.tree.flatten(item, is_leaf=_is_list_of_numbers)
        arrays = [_as_array(leaf) for leaf in leaves]
        if slot == 0:
            expected = structure
            columns = [host_arrays.empty((len(indices), *x.shape), x.dtype) for x in arrays]
        elif structure != expected:
            raise ValueError(
                f"{name}[{index}] is a {structure} but {name}[{indices[0]}] is a {expected}; all "
                "rows need one structure."
            )
        for position, (column, array) in enumerate(zip(columns, arrays, strict=True)):
            if array.shape != column.shape[1:] or array.dtype.hasobject != column.dtype.hasobject:
                path = leaf_name("", expected.unflatten(columns), position)
                raise ValueError(
                    f"{name}[{index}]{path} is {describe(array[None])} but "
                    f"{name}[{indices[0]}]{path} is {describe(column)}; all rows need one shape "
                    "and one kind of value."
                )
            if array.dtype != column.dtype:
                dtype = np.promote_types(array.dtype, column.dtype)
                if dtype != column.dtype:
                    columns[position] = host_arrays.empty(column.shape, dtype)
                    columns[position][:slot] = column[:slot]
            columns[position][slot, ...] = array
    return expected.unflatten(columns)
