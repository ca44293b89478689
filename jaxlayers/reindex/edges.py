"""`Edges`: pairs of ids that are sorted once, for all the sums over them."""

import functools
import json
from typing import Any

import jax
import jax.numpy as jnp

from jaxlayers.reindex import arguments
from jaxlayers.reindex.backends.entries import in_range
from jaxlayers.reindex.indices import (
    Ids,
    Indices,
    as_indices,
    index_dtype,
    narrow_for_any_mode,
)
from jaxlayers.reindex.layout import BY_SOURCE, BY_TARGET, gather_layout
from jaxlayers.reindex.mesh_axes import axes_of
from jaxlayers.reindex.primitives import bind_sum, order_p


def check_pairs(indices: Ids, segment_ids: Ids) -> None:
    """Raises unless each index has a segment."""
    if indices.shape != segment_ids.shape:
        raise ValueError(
            f"indices has shape {indices.shape} but segment_ids has {segment_ids.shape}; "
            "give one segment for each index."
        )


@jax.tree_util.register_pytree_with_keys_class
class Edges:
    """The `indices` and `segment_ids` of `gather_sum`, sorted once for both directions.

    It pays where several layers or steps sum over one graph. It is a pytree, made inside or outside
    `jit`, that holds 34 bytes for each edge. To change or reorder the edges, make a new one.

    Args:
        indices: The row that each edge reads. `mode` applies where the edges are used.
        segment_ids: The segment that it adds to, in the same shape.
        num_rows: The number of rows of the tables that will be read.
        num_segments: The number of segments.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> edges = jl.Edges([0, 2, 1], [1, 1, 0], num_rows=3, num_segments=2)
        >>> jl.gather_sum(jnp.array([1.0, 2.0, 4.0]), edges)
        Array([2., 5.], dtype=float32)
    """

    def __init__(
        self, indices: Indices, segment_ids: Indices, num_rows: int, num_segments: int
    ) -> None:
        sources, targets = as_indices(indices, "indices"), as_indices(segment_ids, "segment_ids")
        check_pairs(sources, targets)
        num_rows = arguments.as_size(num_rows, "num_rows")
        num_segments = arguments.as_size(num_segments, "num_segments")
        dtype = index_dtype(num_rows, num_segments)
        self._ids = (
            jnp.array(narrow_for_any_mode(sources, num_rows, dtype)),
            jnp.array(narrow_for_any_mode(targets, num_segments, dtype)),
        )
        self._sizes = num_rows, num_segments, sources.size
        self._sorted: tuple[jax.Array, ...] = ()
        # Devices that each have some of the edges cannot use an order of them all.
        split = any(axes for ids in self._ids for axes in axes_of(jax.typeof(ids)))
        if not split and 0 not in self._sizes:
            self._sorted = _sort_both_ways(*self._ids, num_rows, num_segments)

    @property
    def indices(self) -> jax.Array:
        """The row of each edge, in the original order."""
        return self._ids[0]

    @property
    def segment_ids(self) -> jax.Array:
        """The segment of each edge, in the original order."""
        return self._ids[1]

    @property
    def num_rows(self) -> int:
        """The number of rows of the tables that are read."""
        return self._sizes[0]

    @property
    def num_segments(self) -> int:
        """The number of segments."""
        return self._sizes[1]

    def __repr__(self) -> str:
        return "Edges(<{2} edges>, num_rows={0}, num_segments={1})".format(*self._sizes)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[int, int, int]]:
        """For JAX: the arrays are leaves, and the sizes are static."""
        names = ("indices", "segment_ids", *BY_TARGET, *BY_SOURCE, "seal")
        keys = map(jax.tree_util.GetAttrKey, names)
        return list(zip(keys, (*self._ids, *self._sorted), strict=False)), self._sizes

    @classmethod
    def tree_unflatten(cls, sizes: tuple[int, int, int], leaves: Any) -> "Edges":
        """For JAX: the inverse of `tree_flatten_with_keys`."""
        edges = object.__new__(cls)
        edges._ids, edges._sorted, edges._sizes = (leaves[0], leaves[1]), (*leaves[2:],), sizes
        return edges


jax.export.register_pytree_node_serialization(
    Edges,
    serialized_name="jaxlayers.Edges",
    serialize_auxdata=lambda sizes: json.dumps(sizes).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
)


def sorted_arrays(edges: Edges) -> dict[str, jax.Array]:
    """Returns the sorted arrays by role, or none once they have been cut, shuffled or stacked."""
    count = edges._sizes[2]
    shapes = [(count,)] * len(BY_TARGET + BY_SOURCE) + [(2 * count,)]
    if edges.indices.size != count or [x.shape for x in edges._sorted] != shapes:
        return {}
    return dict(zip((*BY_TARGET, *BY_SOURCE), edges._sorted, strict=False))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _sort_both_ways(
    sources: jax.Array, targets: jax.Array, num_rows: int, num_segments: int
) -> tuple[jax.Array, ...]:
    sources, targets = sources.ravel(), targets.ravel()
    # A shuffle or a mask of every leaf would spoil the order unseen. It cannot keep this longer
    # leaf's shape, so it either shows there or raises.
    seal = jnp.zeros_like(sources, bool, 2 * sources.size)
    return *_sort(sources, targets, num_segments), *_sort(targets, sources, num_rows), seal


def _sort(others: jax.Array, keys: jax.Array, size: int) -> tuple[jax.Array, ...]:
    keys = jnp.where(in_range(keys, size), keys, size)
    order = order_p.bind(keys, size=size)

    def in_order(ids: jax.Array) -> jax.Array:
        arrays = {"source": ids, "source_ids": order}
        return bind_sum(gather_layout(1, 0, 1), arrays, out_dtype=ids.dtype, implementation=None)

    return in_order(others), in_order(keys), order
