"""Names the dimensions of a primitive's arrays, as `einsum` does.

Every primitive here works through *entries*, each of which links a row of a *source* table to a row
of a *target* table, perhaps with a *weight*. In a graph, the entries are the edges. Given the
source and the weights, a sum computes the target. Given both tables, a dot computes the weights.
The gradient of either operation is made of the same two operations.

A table is *indexed* if it comes with an array of ids that says which of its rows each entry links.
A table that is not indexed has dimensions of the entries instead, and an entry links the row at its
own position along them. So one layout describes all of these, where w is the width of a row:

| | source | target | entries |
| --- | --- | --- | --- |
| `batch_reindex` | rows, w | e, w | e |
| `segment_sum` | e, w | segments, w | e |
| `gather_sum` | rows, w | segments, w | e |
| an embedding bag | rows, w | b, w | b, e |
| `vmap` of `gather_sum` over the ids | rows, w | m, segments, w | m, e |

Arrays are passed around in dicts, under the name of their *role*: "source", "target", "weights",
"source_ids", "target_ids", and the optional roles that are listed below.

No dimensions are merged before the arrays are local to a device: a merge would lose the shardings.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax

T = TypeVar("T")
Dims = tuple[str, ...]

# The names of the two dimensions that ids can point into.
ROWS, SEGMENTS = "rows", "segments"

TABLES = ("source", "target")
IDS = ("source_ids", "target_ids")
# The tables that a sum over ties compares. They have the shapes of the source and of the target.
KEYS = ("source_keys", "target_keys")
# The arrays that `Edges` prepares. Each tuple describes the entries sorted stably by one end: the
# ids of the other end, the ids of that end, and the original position of each entry.
BY_TARGET = ("source_ids_by_target", "target_ids_by_target", "order_by_target")
BY_SOURCE = ("target_ids_by_source", "source_ids_by_source", "order_by_source")
# The one dimension of each sorted array that `Edges` prepares. A mesh never splits it.
SORTED_DIMS = ("sorted",)

_PAIRS = (TABLES, IDS, KEYS, *zip(BY_TARGET, BY_SOURCE, strict=True))
_OPPOSITE = {role: other for pair in _PAIRS for role, other in (pair, pair[::-1])}


@functools.cache
def names(prefix: str, count: int) -> Dims:
    """Returns names for `count` dimensions."""
    return tuple(f"{prefix}{i}" for i in range(count))


def indexed(table: Dims) -> str | None:
    """Returns the indexed dimension of a table, if it has one."""
    return ROWS if ROWS in table else SEGMENTS if SEGMENTS in table else None


def reverse(arrays: Mapping[str, T]) -> dict[str, T]:
    """Renames the arrays to the roles that they have in `Layout.reversed`."""
    return {_OPPOSITE.get(role, role): array for role, array in arrays.items()}


class Layout(NamedTuple):
    """The dimensions of each array of a primitive, and what is known of the entries' order.

    Attributes:
        source: The dimensions of the table that a sum reads.
        target: The dimensions of the table that a sum gives.
        entries: The dimensions of the arrays of ids.
        weights: The dimensions of the weights, or None if there are no weights. They are all of
            `entries`, and those dimensions of a row along which the weights vary.
        presorted: Whether the operands include the arrays that `Edges` prepared.
        ascending: Whether the caller said that the ids ascend. The claim may be false.
        matched: Whether the operands include the `KEYS` of a sum over ties.
    """

    source: Dims
    target: Dims
    entries: Dims
    weights: Dims | None = None
    presorted: bool = False
    ascending: bool = False
    matched: bool = False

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
        if self.matched:
            dims |= zip(KEYS, (self.source, self.target), strict=True)
        if self.presorted:
            dims |= dict.fromkeys(self._sorted_roles(), SORTED_DIMS)
        return dims

    def _sorted_roles(self) -> tuple[str, ...]:
        # A table that is not indexed has no ids, neither to sort by nor to carry along.
        if indexed(self.source) and indexed(self.target):
            return (*BY_TARGET, *BY_SOURCE)
        return (BY_TARGET if indexed(self.target) else BY_SOURCE)[1:]

    def by_role(self, operands: Sequence[T], result: str) -> dict[str, T]:
        """Names the operands of the primitive that computes the array with the role `result`."""
        return dict(zip(self.roles(result), operands, strict=True))

    def roles(self, result: str) -> tuple[str, ...]:
        """Returns, in order, the roles of the operands of the primitive that computes `result`."""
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
        """The dimensions of a row along which the weights vary, such as attention heads."""
        return tuple(d for d in self.weights or () if d not in self.entries)

    @property
    def width(self) -> Dims:
        """The dimensions of a row along which all elements share a weight."""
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


def fused_layout(table_ndim: int, ids: Mapping[str, jax.Array]) -> Layout:
    """Returns the layout of a reduction of gathered rows, given its arrays of ids by role.

    With no target ids, the entries are bags: the reduction is over their last dimension.
    """
    entries, row = names("e", ids["source_ids"].ndim), names("w", table_ndim - 1)
    target = (SEGMENTS, *row) if "target_ids" in ids else (*entries[:-1], *row)
    return Layout((ROWS, *row), target, entries, presorted=BY_TARGET[-1] in ids)
