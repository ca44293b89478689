"""Columns in memory whose rows differ in shape.

Such a column is stored as one flat array of all its values, and the shape of each row. For example,
the rows `[4, 5]` and `[6]` are stored as the values `[4, 5, 6]` and the shapes `[[2], [1]]`.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxlayers.data.core import promotion, trees
from jaxlayers.data.core.nulls import null_error
from jaxlayers.data.core.row_lists import RaggedRows, ragged_dtype
from jaxlayers.data.core.trees import Batch, Leaf, Row
from jaxlayers.data.sources.items import flattened, stack

if TYPE_CHECKING:
    import pyarrow as pa


class Ragged:
    """A column whose rows differ in shape. Indexing gives an object array of copies of the rows.

    Args:
        values: The values of all rows, flattened and concatenated.
        shapes: The shape of each row.
        name: The column's name in errors.
    """

    def __init__(self, values: np.ndarray, shapes: np.ndarray, name: str) -> None:
        self._values = values
        self._shapes = shapes
        self._edges = np.concatenate([[0], np.cumsum(shapes.prod(axis=1))])
        self.shape = (len(shapes),)
        low, high = (" x ".join(map(str, n)) for n in (shapes.min(axis=0), shapes.max(axis=0)))
        self.dtype = ragged_dtype(f"{name} holds lists of {low} to {high} values")

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        starts, stops = self._edges[:-1][rows].tolist(), self._edges[1:][rows].tolist()
        result = np.empty(len(starts), self.dtype)
        for slot, shape in enumerate(self._shapes[rows].tolist()):
            result[slot] = self._values[starts[slot] : stops[slot]].reshape(shape).copy()
        return result

    take = __getitem__


def columns_of(rows: Sequence[Row], name: str) -> Batch:
    """Stacks rows into a batch. A leaf whose shape varies between rows becomes a `Ragged`."""
    try:
        return stack(rows, range(len(rows)), name)
    except RaggedRows:
        pass
    flat, (structure, *_) = zip(*flattened(rows, range(len(rows)), name), strict=True)
    return structure.unflatten(
        _column(column, trees.leaf_name(name, structure, slot))
        for slot, column in enumerate(zip(*flat, strict=True))
    )


def _column(arrays: Sequence[Leaf], name: str) -> np.ndarray | Ragged:
    if len({x.shape for x in arrays if x is not None}) <= 1:
        return stack(arrays, range(len(arrays)), name)
    if any(x is None for x in arrays):
        raise null_error(name, "a list")
    # Rows of shape (0,) are ignored in working out the column's dtype and number of axes. They may
    # come from empty Python lists, which carry neither.
    typed = [x for x in arrays if x.shape != (0,)]
    if len({(x.ndim, x.dtype.hasobject) for x in typed}) > 1 or not typed[0].ndim:
        raise ValueError(
            f"The rows of {name} may differ in size, but all need one number of axes and one kind "
            "of value."
        )
    empty = (0, *typed[0].shape[1:])
    shapes = np.array([empty if x.shape == (0,) else x.shape for x in arrays])
    return Ragged(promotion.concatenate([x.ravel() for x in typed], name), shapes, name)


def from_arrow(column: "pa.Array | pa.ChunkedArray", name: str) -> Batch:
    """Returns an Arrow column, as a `Ragged` if it holds lists that differ in length."""
    import pyarrow.compute as pc

    from jaxlayers.data.core import arrow

    if not arrow.is_jagged(column.type) or column.null_count:
        return arrow.from_column(column, name)
    lengths = np.asarray(pc.list_value_length(column), np.int64)
    if (lengths == lengths[:1]).all():
        return arrow.from_column(column, name)
    values = from_arrow(pc.list_flatten(column), name)[:]
    others = np.broadcast_to(np.array(values.shape[1:], np.int64), (len(lengths), values.ndim - 1))
    return Ragged(values.ravel(), np.column_stack([lengths, others]), name)
