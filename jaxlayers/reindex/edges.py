"""`Edges`: pairs of ids that are sorted once, for all the sums over them.

A sum needs the entries grouped by segment, and its gradient needs them grouped by the row that they
read. So `Edges` keeps the ids in their original order, and also sorted by each end (segment id or
row index). For the indices [2, 0, 1] and the segment ids [1, 1, 0], the arrays are:

| Sorted by | Ids carried along | Sorted ids | Original positions |
| --- | --- | --- | --- |
| segment (`BY_TARGET`) | indices [1, 2, 0] | segment ids [0, 1, 1] | [2, 0, 1] |
| row (`BY_SOURCE`) | segment ids [1, 0, 1] | indices [0, 1, 2] | [1, 2, 0] |

The public functions pass these six arrays to their primitive as further operands, and `local.py`
hands the three `BY_TARGET` arrays to the backend. In the transposed primitive, which computes a
gradient, `BY_TARGET` and `BY_SOURCE` change places.

Checkpoints and exported programs store these arrays by name and by position, so adding a leaf to
`Edges` would break saved files. That is why `Edges` holds no CSR offsets: a sum computes the
offsets from the sorted ids, in one pass.
"""

import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlayers.reindex import arguments
from jaxlayers.reindex.backends.entries import in_range
from jaxlayers.reindex.indices import (
    Ids,
    Indices,
    Mode,
    as_indices,
    index_dtype,
    is_known,
    narrow_for_any_mode,
    resolve,
)
from jaxlayers.reindex.layout import BY_SOURCE, BY_TARGET, gather_layout, reverse
from jaxlayers.reindex.mesh_axes import axes_of
from jaxlayers.reindex.primitives import bind_sum, order_p

_SORTED = (*BY_TARGET, *BY_SOURCE)


@jax.tree_util.register_pytree_with_keys_class
class Edges:
    """The edges of a graph, as `indices` and `segment_ids` that are sorted once in both directions.

    Every function that takes ids takes `Edges` in their place, and then sorts nothing. Building
    `Edges` pays off where several layers or steps use one graph. `batch_reindex(x, edges)` reads
    `edges.indices`, `segment_sum(data, edges)` sums by `edges.segment_ids`, and `edges.T` swaps the
    indices and the segment ids.

    `Edges` is a pytree of 34 bytes for each edge, and can be made inside or outside `jit`. Its
    leaves belong together, so make a new `Edges` to change or reorder the edges. If all leaves are
    sliced or indexed alike, so that their shapes change, the edges are sorted again in each call.
    Any edit of the leaves that keeps their shapes gives wrong sums.

    In some cases the stored order cannot be used. The result is still right, but each call sorts
    the ids again. That happens with the modes "clip" and "wrap", with the mode "raise" on traced
    ids, under `vmap` over the edges or over the weights alone, and where the edges, the rows or the
    segments are split over devices.

    Args:
        indices: The row that each edge reads. `mode` applies where the edges are used.
        segment_ids: The segment that each edge adds to, in the shape of `indices`.
        num_rows: The number of rows of the tables that will be read.
        num_segments: The number of segments.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> edges = jl.Edges([0, 2, 1], [1, 1, 0], num_rows=3, num_segments=2)
        >>> jl.gather_sum(jnp.array([1.0, 2.0, 4.0]), edges)
        Array([2., 5.], dtype=float32)
        >>> jl.gather_sum(jnp.array([10.0, 20.0]), edges.T)
        Array([20., 10., 20.], dtype=float32)
        >>> edges
        Edges(3 edges, num_rows=3 of degree 1, num_segments=2 of degree 1 to 2)
    """

    def __init__(
        self, indices: Indices, segment_ids: Indices, num_rows: int, num_segments: int
    ) -> None:
        sources, targets = as_indices(indices, "indices"), as_indices(segment_ids, "segment_ids")
        _check_pairs(sources, targets)
        num_rows = arguments.as_size(num_rows, "num_rows")
        num_segments = arguments.as_size(num_segments, "num_segments")
        dtype = index_dtype(num_rows, num_segments)
        self._ids = (
            jnp.array(narrow_for_any_mode(sources, num_rows, dtype)),
            jnp.array(narrow_for_any_mode(targets, num_segments, dtype)),
        )
        self._sizes = num_rows, num_segments, sources.size
        self._sorted: tuple[jax.Array, ...] = ()
        # Edges that are split over devices are not sorted, because a device that holds only some of
        # the edges could not use an order of all of them.
        split = any(axes for ids in self._ids for axes in axes_of(jax.typeof(ids)))
        if not split and 0 not in self._sizes:
            self._sorted = _sort_both_ways(*self._ids, num_rows, num_segments)

    @property
    def indices(self) -> jax.Array:
        """The table row that each edge reads, with the edges in the order they were given."""
        return self._ids[0]

    @property
    def segment_ids(self) -> jax.Array:
        """The output row that each edge adds to, with the edges in the order they were given."""
        return self._ids[1]

    @property
    def num_rows(self) -> int:
        """The number of rows of the tables that are read."""
        return self._sizes[0]

    @property
    def num_segments(self) -> int:
        """The number of segments, which are the output rows that the edges add to."""
        return self._sizes[1]

    @property
    def T(self) -> "Edges":
        """The same edges in the same order, each pointing the other way. Nothing is sorted."""
        num_rows, num_segments, count = self._sizes
        leaves = [*self._ids[::-1]]
        if self._sorted:
            swapped = reverse(dict(zip(_SORTED, self._sorted, strict=False)))
            leaves += [*(swapped[role] for role in _SORTED), self._sorted[-1]]
        return self.tree_unflatten((num_segments, num_rows, count), leaves)

    def __repr__(self) -> str:
        num_rows, num_segments, count = self._sizes
        count = getattr(self.indices, "size", count)
        return (
            f"Edges({count} edge{'' if count == 1 else 's'}, "
            f"num_rows={num_rows}{_describe_degrees(self.indices, num_rows)}, "
            f"num_segments={num_segments}{_describe_degrees(self.segment_ids, num_segments)})"
        )

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[int, int, int]]:
        """Flattens `Edges` as a pytree: the arrays are its leaves, and the sizes are static."""
        names = ("indices", "segment_ids", *_SORTED, "seal")
        keys = map(jax.tree_util.GetAttrKey, names)
        return list(zip(keys, (*self._ids, *self._sorted), strict=False)), self._sizes

    @classmethod
    def tree_unflatten(cls, sizes: tuple[int, int, int], leaves: Any) -> "Edges":
        """Rebuilds `Edges` from the output of `tree_flatten_with_keys`, without sorting."""
        edges = object.__new__(cls)
        edges._ids, edges._sorted, edges._sizes = (leaves[0], leaves[1]), (*leaves[2:],), sizes
        return edges


jax.export.register_pytree_node_serialization(
    Edges,
    serialized_name="jaxlayers.Edges",
    serialize_auxdata=lambda sizes: json.dumps(sizes).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
)


def _describe_degrees(ids: object, size: int) -> str:
    """Returns text for `repr` on the number of edges per id, such as " of degree 1 to 2".

    The text is empty if the values of `ids` cannot be read, for example because they are traced.
    """
    # `ids` is a pytree leaf of `Edges`, so `jax.tree.map` may have replaced it by any object.
    if not isinstance(ids, np.ndarray | jax.Array) or ids.dtype not in (np.int32, np.int64):
        return ""
    if not is_known(ids) or not size or (isinstance(ids, jax.Array) and ids.is_deleted()):
        return ""
    values = np.asarray(ids)
    kept = values[(values >= 0) & (values < size)]
    degrees = np.unique(kept, return_counts=True)[1]
    lowest, highest = degrees.min() if len(degrees) == size else 0, degrees.max(initial=0)
    text = f" of degree {lowest}" + (f" to {highest}" if highest != lowest else "")
    return text + (f" ({values.size - kept.size} out of range)" if kept.size < values.size else "")


def sorted_arrays(edges: Edges) -> dict[str, jax.Array]:
    """Returns, by name, the ids and permutations of `edges` sorted by target and by source.

    The names are `BY_TARGET` and `BY_SOURCE` in `layout.py`. The dict is empty if the edges were
    never sorted, or if the shapes of the leaves show that they were sliced, shuffled or stacked
    afterwards, which makes the stored order wrong.
    """
    count = edges._sizes[2]
    shapes = [(count,)] * len(_SORTED) + [(2 * count,)]
    if edges.indices.size != count or [x.shape for x in edges._sorted] != shapes:
        return {}
    return dict(zip(_SORTED, edges._sorted, strict=False))


def usable_order(given: Indices | Edges, *resolved: Ids) -> dict[str, jax.Array]:
    """Returns the sorted arrays of `given` if it is `Edges` and they are still valid, else {}.

    `resolved` are the ids after `indices.apply_mode`. The sorted arrays are used only if the mode
    returned the very same objects that `given` holds. Clipping or wrapping changes the ids, which
    makes the stored order wrong. A check at run time keeps their values, but the sum must read the
    ids that the check returns, or XLA would remove the check as unused.
    """
    if isinstance(given, Edges) and all(any(a is b for b in given._ids) for a in resolved):
        return sorted_arrays(given)
    return {}


def check_rows(size: int, field: str, rows: int, name: str) -> None:
    """Raises unless the `rows` of table `name` equal `size`, the value of `Edges.<field>`."""
    if size != rows:
        raise ValueError(
            f"{name} has {rows} rows but the Edges have {field}={size}; "
            "make them for this table, or use edges.T if it belongs to their other end."
        )


def read_entries(
    num_rows: int,
    indices: Indices | Edges,
    segment_ids: Indices | None,
    num_segments: int | None,
    mode: Mode | None,
) -> tuple[dict[str, jax.Array], int | None]:
    """Checks the ids given to `gather_sum`, `gather_max` or `gather_dot`, and applies `mode`.

    The ids are `indices` with `segment_ids`, or `indices` alone (bags), or `Edges`.

    Returns:
        A dict with "source_ids", any "target_ids" and any usable sorted arrays of `Edges`; and the
        number of segments, which is None for bags.
    """
    given = indices
    if isinstance(indices, Edges):
        if segment_ids is not None or num_segments is not None:
            raise TypeError(
                "Edges hold both arrays of ids and the sizes; pass no others with them."
            )
        check_rows(indices.num_rows, "num_rows", num_rows, "x")
        segment_ids, num_segments = indices.segment_ids, indices.num_segments
        indices = indices.indices
    sources = as_indices(indices, "indices")
    if segment_ids is None:
        if num_segments is not None or sources.ndim == 0:
            raise ValueError(
                "With no segment_ids the reduction is over the last axis of indices, which needs "
                f"one, and no num_segments; got shape {sources.shape} and "
                f"num_segments={num_segments}."
            )
        return {"source_ids": resolve(sources, num_rows, mode, "indices")}, None
    targets = as_indices(segment_ids, "segment_ids")
    _check_pairs(sources, targets)
    num_segments = arguments.count_segments(num_segments, targets)
    arrays = {
        "source_ids": resolve(sources, num_rows, mode, "indices"),
        "target_ids": resolve(targets, num_segments, mode, "segment_ids"),
    }
    return arrays | usable_order(given, *arrays.values()), num_segments


def _check_pairs(indices: Ids, segment_ids: Ids) -> None:
    if indices.shape != segment_ids.shape:
        raise ValueError(
            f"indices has shape {indices.shape} but segment_ids has {segment_ids.shape}; "
            "give one segment for each index."
        )


@functools.partial(jax.jit, static_argnums=(2, 3))
def _sort_both_ways(
    sources: jax.Array, targets: jax.Array, num_rows: int, num_segments: int
) -> tuple[jax.Array, ...]:
    sources, targets = sources.ravel(), targets.ravel()
    # `seal` is a dummy leaf that detects edits. A user who shuffles every leaf of `Edges` with
    # `jax.tree.map` would make the stored order wrong without changing any other leaf's shape. The
    # seal is twice as long as the other leaves, so shuffling or masking it in the same way either
    # raises or changes its shape, which `sorted_arrays` notices.
    seal = jnp.zeros_like(sources, bool, 2 * sources.size)
    return *_sort(sources, targets, num_segments), *_sort(targets, sources, num_rows), seal


def _sort(others: jax.Array, keys: jax.Array, size: int) -> tuple[jax.Array, ...]:
    """Sorts edges by the ids `keys`, and returns `others`, `keys` and the original positions.

    `others` are the ids at the edges' other ends. Keys outside `[0, size)` come last.
    """
    keys = jnp.where(in_range(keys, size), keys, size)
    order = order_p.bind(keys, size=size)

    def in_order(ids: jax.Array) -> jax.Array:
        arrays = {"source": ids, "source_ids": order}
        return bind_sum(gather_layout(1, 0, 1), arrays, out_dtype=ids.dtype, implementation=None)

    return in_order(others), in_order(keys), order
