"""The public reductions over the rows that share an id."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlayers.reindex import arguments, backends, reductions
from jaxlayers.reindex.arguments import Tree
from jaxlayers.reindex.backends import Implementation
from jaxlayers.reindex.edges import Edges, usable_order
from jaxlayers.reindex.indices import Ids, Indices, Mode, as_indices, as_mode, resolve
from jaxlayers.reindex.layout import gather_layout
from jaxlayers.reindex.mesh_axes import explicit_axes, place

# Groups of reductions, by the dtypes that they take. The `_COMPARING` reductions refuse complex
# numbers and accept booleans. The `_FLOATING` reductions convert integers to floats.
_EXPONENTIAL = (reductions.segment_softmax, reductions.segment_logsumexp)
_COMPARING = (
    reductions.segment_max,
    reductions.segment_min,
    reductions.segment_argmax,
    *_EXPONENTIAL,
)
_FLOATING = (reductions.segment_mean, *_EXPONENTIAL)


def segment_sum(
    data: Tree,
    segment_ids: Indices | Edges,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Mode | None = None,
    out_sharding: Any = None,
    *,
    axis: int = 0,
    implementation: Implementation | None = None,
    dtype: DTypeLike | None = None,
) -> Tree:
    """Sums the rows of `data` that share an id: the transpose of `batch_reindex`.

    bfloat16 and float16 are summed in float32 and rounded once. The same input gives the same bits
    on every run, and a NaN or inf reaches only its own segment.

    Args:
        data: An array of numbers, or a pytree of them. From `axis` on, each shape starts with that
            of `segment_ids`. A list or tuple is stacked into one array if the stacked array has
            such a shape, with a warning if its items would also fit as the leaves of a pytree. A
            dict is always a pytree.
        segment_ids: Integers of any shape, in any order. `Edges` stand for their `segment_ids` and
            `num_segments`, and then nothing is sorted.
        num_segments: The size of the result along `axis`. It must not be traced. With None, it is
            one more than the largest id, which must then be known.
        indices_are_sorted: Says that the ids ascend in row-major order, not counting those that are
            dropped. The hint saves sorting the ids. If they do not in fact ascend, the sums are
            still right, but any implementation other than `"cpu"` adds the rows that are out of
            order as JAX does in float32: one by one, and on a GPU in no fixed order.
        unique_indices: Accepted as in `jax.ops.segment_sum`, and ignored, so a wrong value does no
            harm.
        bucket_size: Accepted as in `jax.ops.segment_sum`, and ignored, because the sums are
            accurate without buckets.
        mode: What an id out of range does, as in `batch_reindex`. In the cases where
            `batch_reindex` gives a row of NaN or of `fill_value`, the row of `data` is dropped from
            the sum.
        out_sharding: The result's sharding, or a pytree of them. By default, on an Explicit mesh,
            the segments are replicated and the other axes are sharded as in `data`.
        axis: The axis of the result that holds the segments.
        implementation: What computes the sum. `None` picks the best for the platform.
        dtype: A floating dtype for the result of every floating leaf. The sums are rounded straight
            to it, and not first to the dtype of `data`.

    Returns:
        The sums, like `data`. An empty segment is 0.

    Raises:
        IndexError: If a known id is out of range and `mode` is `None` or `"raise"`.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> jl.segment_sum(jnp.array([1.0, 2.0, 4.0]), [2, 0, 2], 3)
        Array([2., 0., 5.], dtype=float32)
    """
    backends.check(implementation)
    options = (num_segments, indices_are_sorted, mode, out_sharding, axis, implementation, dtype)
    return _apply(reductions.segment_sum, data, segment_ids, *options)


def segment_mean(
    data: Tree,
    segment_ids: Indices | Edges,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Mode | None = None,
    out_sharding: Any = None,
    *,
    axis: int = 0,
    implementation: Implementation | None = None,
    dtype: DTypeLike | None = None,
) -> Tree:
    """Averages the rows that share an id. It is called as `segment_sum` is.

    An empty segment is 0, and integers give floats.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> jl.segment_mean(jnp.array([1.0, 2.0, 4.0]), [2, 0, 2], 3)
        Array([2. , 0. , 2.5], dtype=float32)
    """
    backends.check(implementation)
    options = (num_segments, indices_are_sorted, mode, out_sharding, axis, implementation, dtype)
    return _apply(reductions.segment_mean, data, segment_ids, *options)


def segment_max(
    data: Tree,
    segment_ids: Indices | Edges,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Mode | None = None,
    out_sharding: Any = None,
    *,
    axis: int = 0,
    implementation: Implementation | None = None,
    dtype: DTypeLike | None = None,
    empty: float | None = None,
) -> Tree:
    """Finds the largest value of each segment. It is called as `segment_sum` is.

    An empty segment gets the constant `empty`. By default that is the dtype's lowest value, as in
    JAX. Rows that tie share the gradient equally.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> jl.segment_max(jnp.array([1.0, 2.0, 4.0]), [2, 0, 2], 3)
        Array([  2., -inf,   4.], dtype=float32)
    """
    backends.check(implementation)
    options = (num_segments, indices_are_sorted, mode, out_sharding, axis, implementation, dtype)
    return _apply(reductions.segment_max, data, segment_ids, *options, empty)


def segment_min(
    data: Tree,
    segment_ids: Indices | Edges,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Mode | None = None,
    out_sharding: Any = None,
    *,
    axis: int = 0,
    implementation: Implementation | None = None,
    dtype: DTypeLike | None = None,
    empty: float | None = None,
) -> Tree:
    """Finds the smallest value of each segment. It is called as `segment_sum` is.

    An empty segment gets the constant `empty`. By default that is the dtype's highest value, as in
    JAX. Rows that tie share the gradient equally.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> jl.segment_min(jnp.array([1.0, 2.0, 4.0]), [2, 0, 2], 3)
        Array([ 2., inf,  1.], dtype=float32)
    """
    backends.check(implementation)
    options = (num_segments, indices_are_sorted, mode, out_sharding, axis, implementation, dtype)
    return _apply(reductions.segment_min, data, segment_ids, *options, empty)


def segment_argmax(
    data: Tree,
    segment_ids: Indices | Edges,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Mode | None = None,
    out_sharding: Any = None,
    *,
    axis: int = 0,
    implementation: Implementation | None = None,
    dtype: DTypeLike | None = None,
) -> Tree:
    """Finds where each segment has its first maximum. It is called as `segment_sum` is.

    The result holds positions in `data` along `axis`, and -1 for an empty segment. If `segment_ids`
    has several axes, a position counts through them in row-major order. As in `jnp.argmax`, a NaN
    counts as the maximum. The result is an integer, so `dtype` changes nothing.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> jl.segment_argmax(jnp.array([1.0, 2.0, 4.0, 4.0]), [2, 0, 2, 2], 3)
        Array([ 1, -1,  2], dtype=int32)
    """
    backends.check(implementation)
    options = (num_segments, indices_are_sorted, mode, out_sharding, axis, implementation, dtype)
    return _apply(reductions.segment_argmax, data, segment_ids, *options)


def segment_logsumexp(
    data: Tree,
    segment_ids: Indices | Edges,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Mode | None = None,
    out_sharding: Any = None,
    *,
    axis: int = 0,
    implementation: Implementation | None = None,
    dtype: DTypeLike | None = None,
) -> Tree:
    """Computes `log(sum(exp(data)))` for each segment. It is called as `segment_sum` is.

    Large values do not overflow. An empty segment is `-inf`, and integers give floats. The gradient
    is `segment_softmax`, which is 0 for a row of `-inf`, even if its whole segment is `-inf`.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> jl.segment_logsumexp(jnp.array([900.0, 2.0, -jnp.inf]), [2, 0, 2], 3)
        Array([  2., -inf, 900.], dtype=float32)
    """
    backends.check(implementation)
    options = (num_segments, indices_are_sorted, mode, out_sharding, axis, implementation, dtype)
    return _apply(reductions.segment_logsumexp, data, segment_ids, *options)


def segment_softmax(
    data: Tree,
    segment_ids: Indices | Edges,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Mode | None = None,
    out_sharding: Any = None,
    *,
    axis: int = 0,
    implementation: Implementation | None = None,
    dtype: DTypeLike | None = None,
) -> Tree:
    """Takes a softmax over the rows of each segment. It is called as `segment_sum` is.

    The result has the shape of `data`. A row that is `-inf`, or whose id is out of range, gets 0
    and no gradient, even if all rows of its segment are `-inf`. If a segment has rows of `+inf`,
    they get equal probabilities that add up to 1.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> jl.segment_softmax(jnp.array([900.0, 2.0, 900.0, -jnp.inf]), [2, 0, 2, 1], 3)
        Array([0.5, 1. , 0.5, 0. ], dtype=float32)
    """
    backends.check(implementation)
    options = (num_segments, indices_are_sorted, mode, out_sharding, axis, implementation, dtype)
    return _apply(reductions.segment_softmax, data, segment_ids, *options)


def _apply(
    reduce: reductions.Reduce,
    data: Tree,
    segment_ids: Indices | Edges,
    num_segments: int | None,
    indices_are_sorted: bool,
    mode: Mode | None,
    out_sharding: Any,
    axis: int,
    implementation: Implementation | None,
    dtype: DTypeLike | None,
    empty: float | None = None,
) -> Tree:
    """Checks the arguments of a public reduction, and applies `reduce` to each leaf of `data`."""
    arguments.check_dtype(dtype)
    axis, mode = arguments.as_integer(axis, "axis"), as_mode(mode)
    ids, count = _read_segments(segment_ids, num_segments)
    leaves, structure = arguments.named_leaves(_one_array_or_a_tree(data, ids, axis), "data")
    starts = {name: _start(leaf.shape, ids.shape, axis) for name, leaf in leaves.items()}
    for name, leaf in leaves.items():
        if reduce in _COMPARING:
            arguments.check_real(leaf, name)
        if leaf.dtype != bool or reduce not in _COMPARING:
            arguments.as_numbers(leaf, name)
        if starts[name] < 0:
            raise ValueError(
                f"{name} has shape {leaf.shape}, which does not hold the shape {ids.shape} of "
                f"segment_ids at axis {axis}; give one id for each row."
            )
    resolved = resolve(ids, count, mode, "segment_ids")
    order = usable_order(segment_ids, resolved)
    arrays = {"target_ids": resolved, **order}
    # The hint `indices_are_sorted` is ignored with `mode="wrap"`, because ascending ids may be out
    # of order after the modulo.
    ascending = bool(indices_are_sorted) and mode != "wrap"

    results = []
    placements = arguments.placements(out_sharding, structure)
    for (name, leaf), placement in zip(leaves.items(), placements, strict=True):
        if reduce in _FLOATING and not jnp.issubdtype(leaf.dtype, jnp.inexact):
            leaf = leaf.astype(float)
        layout = gather_layout(leaf.ndim - ids.ndim + 1, starts[name], ids.ndim).reversed()
        layout = layout._replace(presorted=bool(order), ascending=ascending)
        mesh_axes = explicit_axes(placement, len(layout.target))[starts[name]]
        segments = reductions.Segments(layout, count, mesh_axes, implementation)
        result = reduce(segments, leaf, arrays, arguments.result_dtype(leaf.dtype, dtype))
        if empty is not None:
            fill = arguments.as_constant(empty, "empty", result.dtype, name)
            result = reductions.fill_empty(segments, leaf, arrays, result, fill)
        results.append(place(result, placement))
    return structure.unflatten(results)


def _read_segments(segment_ids: Indices | Edges, num_segments: int | None) -> tuple[Ids, int]:
    """Returns the ids and the number of segments."""
    if isinstance(segment_ids, Edges):
        size = segment_ids.num_segments
        if num_segments is not None and arguments.as_size(num_segments, "num_segments") != size:
            raise ValueError(
                f"num_segments is {num_segments} but the Edges have num_segments={size}; leave it "
                "out, or use edges.T to reduce by the other end."
            )
        segment_ids, num_segments = segment_ids.segment_ids, size
    ids = as_indices(segment_ids, "segment_ids")
    return ids, arguments.count_segments(num_segments, ids)


def _one_array_or_a_tree(data: Tree, ids: Ids, axis: int) -> Tree:
    """Decides whether a list or tuple is the rows of one array, or a pytree of arrays.

    It is stacked into one array if its items are all scalars, or if the stacked array would have a
    row for each id. Otherwise it is returned unchanged.
    """
    if not isinstance(data, list | tuple):
        return data
    if any(np.ndim(leaf) for leaf in jax.tree.leaves(data)):
        try:
            shape = jax.eval_shape(jnp.asarray, data).shape
        except (TypeError, ValueError):
            return data
        if _start(shape, ids.shape, axis) < 0:
            return data
        leaves = jax.tree.leaves(data)
        if all(_start(np.shape(leaf), ids.shape, axis) >= 0 for leaf in leaves):
            warnings.warn(
                f"data is a {type(data).__name__} of {len(data)} arrays that fits segment_ids of "
                f"shape {ids.shape} both as a pytree and as the rows of one array. It is read as "
                "rows: say so with jnp.stack, or put the arrays of a pytree in a dict.",
                stacklevel=4,
            )
    return arguments.as_array(data, "data")


def _start(shape: tuple[int, ...], ids: tuple[int, ...], axis: int) -> int:
    """Returns the axis of `shape` at which the ids' shape `ids` begins, or -1 if they mismatch.

    That axis is the user's `axis` made non-negative. A negative `axis` counts from the end of the
    reduction's result, in which all axes of the ids have become one. For example, the shape
    `(7, 2, 3)` with ids of shape `(2, 3)` gives 1, for both `axis=1` and `axis=-1`.
    """
    ndim = len(shape) - len(ids) + 1
    start = axis + (ndim if axis < 0 else 0)
    return start if 0 <= start < ndim and shape[start : start + len(ids)] == ids else -1
