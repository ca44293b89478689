"""How the dimensions of a table, of its indices and of the gathered rows correspond."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Dims(NamedTuple):
    """Something for each dimension, such as its size or its mesh axes, grouped by role."""

    batch: tuple[Any, ...]
    outer: tuple[Any, ...]
    indexed: tuple[Any, ...]
    inner: tuple[Any, ...]

    def rows(self) -> tuple[Any, ...]:
        """Arranges the items as the dimensions of the gathered rows."""
        return (*self.batch, *self.outer, *self.indexed, *self.inner)

    def ids(self) -> tuple[Any, ...]:
        """Arranges the items as the dimensions of the indices."""
        return (*self.batch, *self.indexed)

    def table(self, segments: Any) -> tuple[Any, ...]:
        """Arranges the items as the dimensions of the table, with `segments` for its axis."""
        return (*self.batch, *self.outer, segments, *self.inner)


class Layout(NamedTuple):
    """Says that `rows[b, o, i, n]` belongs to `table[b, o, ids[b, i], n]`.

    Each of b, o, i and n (batch, outer, indexed, inner) stands for any number of dimensions. None
    are merged before the arrays are local to a device, because a merge would lose their shardings.
    Only `vmap` makes batch dimensions.
    """

    batch_dims: int
    axis: int

    def of_rows(self, rows: Sequence[Any], ids_ndim: int) -> Dims:
        """Groups one item for each dimension of the gathered rows."""
        rows, end = tuple(rows), self.axis + ids_ndim - self.batch_dims
        batch, outer = rows[: self.batch_dims], rows[self.batch_dims : self.axis]
        return Dims(batch, outer, rows[self.axis : end], rows[end:])

    def of_table(self, table: Sequence[Any], ids: Sequence[Any]) -> Dims:
        """Groups one item for each dimension of the table and of the indices."""
        return self.of_rows(table, self.batch_dims + 1)._replace(
            indexed=tuple(ids)[self.batch_dims :]
        )
