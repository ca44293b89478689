"""Names the dimensions of a primitive's arrays, as `einsum` does.

Every primitive here works through *entries*, each of which links a row of a *source* table to a row
of a *target* table, perhaps with a *weight*. Given source and weights, a sum finds the target;
given both tables, a dot finds the weights. Each is a transpose of the other.

A table with an indexed dimension has an array of ids that says which row an entry links. A table
that has dimensions of the entries has rows of its own along them. So one layout covers them all:

| | source | target | entries |
| --- | --- | --- | --- |
| `batch_reindex` | rows, w | e, w | e |
| `segment_sum` | e, w | segments, w | e |
| `gather_sum` | rows, w | segments, w | e |
| an embedding bag | rows, w | b, w | b, e |
| `vmap` of `gather_sum` over the ids | rows, w | m, segments, w | m, e |

No dimensions are merged before the arrays are local to a device: a merge would lose the shardings.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Dims = tuple[str, ...]

# The names of indexed dimensions.
ROWS, SEGMENTS = "rows", "segments"

# What `Edges` prepared: the stable order by one end, and the ids of both ends in that order.
BY_TARGET = ("source_ids_by_target", "target_ids_by_target", "order_by_target")
BY_SOURCE = ("target_ids_by_source", "source_ids_by_source", "order_by_source")
IDS = ("source_ids", "target_ids")
_OPPOSITE = dict(
    zip(
        ("source", "target", *IDS, *BY_TARGET, *BY_SOURCE),
        ("target", "source", *reversed(IDS), *BY_SOURCE, *BY_TARGET),
        strict=True,
    )
)


@functools.cache
def names(prefix: str, count: int) -> Dims:
    """Returns names for `count` dimensions."""
    return tuple(f"{prefix}{i}" for i in range(count))


def indexed(table: Dims) -> str | None:
    """Returns the indexed dimension of a table, if it has one."""
    return ROWS if ROWS in table else SEGMENTS if SEGMENTS in table else None


def reverse(arrays: Mapping[str, T]) -> dict[str, T]:
    """Gives arrays the roles that they have in `Layout.reversed`."""
    return {_OPPOSITE.get(role, role): array for role, array in arrays.items()}


class Layout(NamedTuple):
    """The dimensions of each array.

    Attributes:
        source: Those of the table that a sum reads.
        target: Those of the table that it gives.
        entries: Those of the ids.
        weights: All of `entries`, and those dimensions of a row that have weights of their own.
        presorted: Whether the arrays `BY_TARGET` and `BY_SOURCE` come too.
    """

    source: Dims
    target: Dims
    entries: Dims
    weights: Dims | None = None
    presorted: bool = False

    def reversed(self) -> "Layout":
        """Returns the layout in which the entries point the other way."""
        return self._replace(source=self.target, target=self.source)

    def dims(self) -> dict[str, Dims]:
        """Returns the dimensions of each array that is present, by its role."""
        dims = {"source": self.source, "target": self.target}
        if self.weights is not None:
            dims["weights"] = self.weights
        for table, ids in zip((self.source, self.target), IDS, strict=True):
            if indexed(table):
                dims[ids] = self.entries
        return dims | dict.fromkeys((*BY_TARGET, *BY_SOURCE) * self.presorted, ("sorted",))

    def by_role(self, operands: Sequence[T], result: str) -> dict[str, T]:
        """Names the operands of the primitive that computes the array with the role `result`."""
        return dict(zip(self.roles(result), operands, strict=True))

    def roles(self, result: str) -> tuple[str, ...]:
        """Returns the roles of that primitive's operands, in their order."""
        return tuple(role for role in self.dims() if role != result)

    def sizes(
        self, shapes: Mapping[str, Sequence[int]], num_segments: int | None
    ) -> dict[str, int]:
        """Returns the size of each dimension, given the shapes of the operands by role."""
        dims = self.dims()
        sizes = {d: n for role in shapes for d, n in zip(dims[role], shapes[role], strict=True)}
        if num_segments is not None and (segments := indexed(self.target)):
            sizes[segments] = num_segments
        return sizes

    @property
    def heads(self) -> Dims:
        """The dimensions of a row that have weights of their own."""
        return tuple(d for d in self.weights or () if d not in self.entries)

    @property
    def width(self) -> Dims:
        """The other dimensions of a row."""
        others = (*self.entries, *self.heads, ROWS, SEGMENTS)
        return tuple(d for d in self.source if d not in others)

    @property
    def is_gather(self) -> bool:
        """Whether the target has a row for each entry, so that a sum has nothing to add."""
        whole = set(self.entries) <= set(self.target) and not indexed(self.target)
        return whole and self.weights is None and indexed(self.source) is not None


@functools.cache
def gather_layout(table_ndim: int, axis: int, ids_ndim: int) -> Layout:
    """Returns the layout in which the ids take the place of a table's `axis`."""
    others, entries = names("w", table_ndim - 1), names("e", ids_ndim)
    before, after = others[:axis], others[axis:]
    return Layout((*before, ROWS, *after), (*before, *entries, *after), entries)
