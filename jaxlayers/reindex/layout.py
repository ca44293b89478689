"""Names the dimensions of a primitive's arrays, as `einsum` does.

Every primitive in `primitives.py` works through *entries*, each of which links a row of a *source*
table to a row of a *target* table, perhaps with a *weight*. In a graph, the entries are the edges.
Given the source and the weights, a sum computes the target. Given both tables, a dot computes the
weights. The gradient of either operation is made of such sums and dots again.

A table is *indexed* if it comes with an array of ids that says which of its rows each entry links.
A table that is not indexed has the same dimensions as the entries instead, and each entry links the
row at the entry's own position. So one `Layout` class describes all the operations below, where e
counts entries, w is the width of a row, b counts bags and m counts the examples of a `vmap`:

| | source | target | entries |
| --- | --- | --- | --- |
| `batch_reindex` | rows, w | e, w | e |
| `segment_sum` | e, w | segments, w | e |
| `gather_sum` | rows, w | segments, w | e |
| an embedding bag | rows, w | b, w | b, e |
| `vmap` of `gather_sum` over the ids | rows, w | m, segments, w | m, e |

For example, gathering 5 ids from a table of shape (100, 8) has the source `("rows", "w0")`, the
target `("e0", "w0")` and the entries `("e0",)`, with the sizes rows = 100, w0 = 8 and e0 = 5. The
gradient has the same layout with the source and the target swapped.

Arrays are passed around in dicts, under the name of their *role*: "source", "target", "weights",
"source_ids", "target_ids", and the optional roles in `KEYS`, `BY_TARGET` and `BY_SOURCE`.

Dimensions are merged only in `local.py`, where each device has its own shard of the arrays.
Reshaping the whole arrays any earlier would lose their shardings.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax

T = TypeVar("T")
Dims = tuple[str, ...]

# The names of the two dimensions that ids can index: the rows of the table that a gather reads, and
# the segments of the table that a segment sum gives.
ROWS, SEGMENTS = "rows", "segments"

TABLES = ("source", "target")
IDS = ("source_ids", "target_ids")
# The names of the two tables that a sum over ties compares: the data, in the shape of the source,
# and its segments' maxima or minima, in the shape of the target. In the transposed sum the two
# change places.
KEYS = ("source_keys", "target_keys")
# The names of the sorted arrays that `Edges` prepares. `BY_TARGET` describes the entries sorted
# stably by target id: their source ids, their target ids, and their original positions. `BY_SOURCE`
# is the same with source and target swapped.
BY_TARGET = ("source_ids_by_target", "target_ids_by_target", "order_by_target")
BY_SOURCE = ("target_ids_by_source", "source_ids_by_source", "order_by_source")
# `Edges` sorts its entries in advance, and keeps the sorted ids and their original positions. Each
# of those arrays is a vector with this one dimension, which is never split over devices.
SORTED_DIMS = ("sorted",)

_PAIRS = (TABLES, IDS, KEYS, *zip(BY_TARGET, BY_SOURCE, strict=True))
_OPPOSITE = {role: other for pair in _PAIRS for role, other in (pair, pair[::-1])}


@functools.cache
def names(prefix: str, count: int) -> Dims:
    """Returns names for `count` dimensions, such as ("w0", "w1") for the prefix "w"."""
    return tuple(f"{prefix}{i}" for i in range(count))


def indexed(table: Dims) -> str | None:
    """Returns the name of the table's dimension that ids index, or None if there is none.

    For example, it returns "rows" for the source of a gather, which is read through ids. It returns
    None for the gather's result, which has one row for each entry and needs no ids.
    """
    return ROWS if ROWS in table else SEGMENTS if SEGMENTS in table else None


def reverse(arrays: Mapping[str, T]) -> dict[str, T]:
    """Swaps source and target in the arrays' names, to go with `Layout.reversed`.

    For example, the key "source_ids" becomes "target_ids". The key "weights" stays.
    """
    return {_OPPOSITE.get(role, role): array for role, array in arrays.items()}


class Layout(NamedTuple):
    """The dimensions of each array of a primitive, and what is known of the entries' order.

    Attributes:
        source: The dimensions of the table that a sum reads.
        target: The dimensions of the table that a sum gives.
        entries: The dimensions of the arrays of ids.
        weights: The dimensions of the weights, or None if there are no weights. The weights have
            every dimension of `entries`, plus any dimensions of a row along which they vary.
        presorted: Whether the operands include the ids that `Edges` sorted in advance.
        ascending: Whether the caller said that the ids ascend. The claim may be false.
        matched: Whether the operands include the two tables that a sum over ties compares,
            "source_keys" and "target_keys".
    """

    source: Dims
    target: Dims
    entries: Dims
    weights: Dims | None = None
    presorted: bool = False
    ascending: bool = False
    matched: bool = False

    def reversed(self) -> "Layout":
        """Returns the layout with the source and the target swapped, as a transpose needs."""
        return self._replace(source=self.target, target=self.source)

    def dims(self) -> dict[str, Dims]:
        """Maps the name of each array of the primitive, such as "source", to its dimensions."""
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
        # These are the names of the operands that `Edges` sorted in advance. With both source and
        # target ids, there is a set of arrays for each of the two orders. A gather or a segment sum
        # has one array of ids, and needs only those ids, sorted, and their original positions.
        if indexed(self.source) and indexed(self.target):
            return (*BY_TARGET, *BY_SOURCE)
        return (BY_TARGET if indexed(self.target) else BY_SOURCE)[1:]

    def by_role(self, operands: Sequence[T], result: str) -> dict[str, T]:
        """Returns the operands in a dict, under names such as "source" and "source_ids".

        `result` names the array that the primitive computes: "target" for a gather or a sum, and
        "weights" for a dot, which gives a value for each entry.
        """
        return dict(zip(self.roles(result), operands, strict=True))

    def roles(self, result: str) -> tuple[str, ...]:
        """Returns the operands' names, in order, for the primitive that computes `result`.

        `result` is "target" for a gather or a sum, and "weights" for a dot, which gives a value for
        each entry. For example, a gather's operands are ("source", "source_ids").
        """
        return tuple(role for role in self.dims() if role != result)

    def sizes(
        self, shapes: Mapping[str, Sequence[int]], num_segments: int | None
    ) -> dict[str, int]:
        """Returns the size of each dimension, given each operand's shape under its name."""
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
        """Whether this sum is a plain gather: each target row is one unweighted source row."""
        whole = set(self.entries) <= set(self.target) and not indexed(self.target)
        return whole and self.weights is None and indexed(self.source) is not None


@functools.cache
def gather_layout(table_ndim: int, axis: int, ids_ndim: int) -> Layout:
    """Returns the layout of a gather, whose result has the ids' axes in place of `axis`."""
    others, entries = names("w", table_ndim - 1), names("e", ids_ndim)
    before, after = others[:axis], others[axis:]
    return Layout((*before, ROWS, *after), (*before, *entries, *after), entries)


def fused_layout(table_ndim: int, ids: Mapping[str, jax.Array]) -> Layout:
    """Returns the layout of `gather_sum`, `gather_max` or `gather_dot`, without weights.

    `ids` holds "source_ids", and may hold "target_ids" and the sorted arrays of `Edges`. With no
    target ids, the entries are bags: the reduction is over the last axis of the source ids.
    """
    entries, row = names("e", ids["source_ids"].ndim), names("w", table_ndim - 1)
    target = (SEGMENTS, *row) if "target_ids" in ids else (*entries[:-1], *row)
    return Layout((ROWS, *row), target, entries, presorted=BY_TARGET[-1] in ids)
