"""`gather_sum` and `gather_dot`, which reduce gathered rows without storing those rows."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxlayers.reindex import arguments, backends, reductions
from jaxlayers.reindex.backends import Implementation
from jaxlayers.reindex.backends.entries import in_range, sum_dtype
from jaxlayers.reindex.edges import Edges, check_rows, read_entries
from jaxlayers.reindex.indices import Indices, Mode, as_indices, as_mode, marks_bad_rows, resolve
from jaxlayers.reindex.layout import Dims, Layout, fused_layout
from jaxlayers.reindex.mesh_axes import Placement, axes_of, explicit_axes, place, with_axes
from jaxlayers.reindex.primitives import bind, bind_sum, dot_p


def gather_sum(
    x: ArrayLike,
    indices: Indices | Edges,
    segment_ids: Indices | None = None,
    num_segments: int | None = None,
    *,
    weights: ArrayLike | None = None,
    mean: bool = False,
    mode: Mode | None = None,
    implementation: Implementation | None = None,
    dtype: DTypeLike | None = None,
    out_sharding: Placement = None,
) -> jax.Array:
    """Sums `weights[e] * x[indices[e]]` over the entries `e` of each segment.

    The result equals `segment_sum` of the weighted `batch_reindex`, and is as accurate and
    deterministic, but neither this function nor its gradients store the gathered rows. Integer
    tables work too, but their gathered rows may be stored.

    Args:
        x: The table, whose first axis is indexed.
        indices: Integers of any shape, or `Edges`, which replace `indices`, `segment_ids` and
            `num_segments`.
        segment_ids: The segment of each index. With None, the sum is over the last axis of
            `indices`: an embedding bag, or the combine step of a mixture of experts.
        num_segments: As in `segment_sum`.
        weights: They multiply the gathered rows, with the axes matched from the left: first those
            of `indices`, then any leading axes of a row. Any axis may have size 1. For attention
            heads, `x` is `[N, H, D]` and `weights` is `[E, H]` or `[E, H, 1]`. A scalar works too.
        mean: Divides each sum by the number of its entries whose ids are in range, or by the sum of
            their weights. Where that divisor is 0, the result is 0.
        mode: As in `batch_reindex`, for both arrays of ids. `"fill"` drops the entry, so -1 pads a
            bag. With None, a traced index out of range makes its segment NaN.
        implementation: What computes the sums. `None` picks the best for the platform.
        dtype: The floating dtype of the result, by default that of `weights * x`. An 8-bit
            float beside another float counts as bfloat16.
        out_sharding: The result's sharding. By default, on an Explicit mesh, bags are sharded as
            the indices, segments are replicated, and the other axes are sharded as in `x`.

    Returns:
        An array of shape `(num_segments, *x.shape[1:])` or `(*indices.shape[:-1], *x.shape[1:])`.

    Raises:
        IndexError: If a known id is out of range and `mode` is `None` or `"raise"`.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> x = jnp.array([1.0, 2.0, 4.0])
        >>> jl.gather_sum(x, [0, 2, 1], [1, 1, 0], 2, weights=jnp.array([10.0, 1.0, 0.5]))
        Array([ 1., 14.], dtype=float32)
        >>> jl.gather_sum(x, [[0, 1], [2, -1]], mode="fill", mean=True)
        Array([1.5, 4. ], dtype=float32)
    """
    backends.check(implementation)
    arguments.check_options({"dtype": dtype, "mean": mean})
    table, mode = arguments.as_table(x, "x", 1), as_mode(mode)
    arrays, num_segments = read_entries(table.shape[0], indices, segment_ids, num_segments, mode)
    layout = fused_layout(table.ndim, arrays)

    common = table.dtype
    if weights is not None:
        shapes = arrays["source_ids"].shape, table.shape[1:]
        scales, dims = _read_weights(arguments.as_array(weights, "weights"), layout, *shapes)
        layout = layout._replace(weights=dims)
        common, arrays["weights"] = _common_dtype(table, scales), scales
    if not jnp.issubdtype(common, jnp.inexact) and (mean or dtype is not None):
        common = jax.dtypes.canonicalize_dtype(float)
    out_dtype = arguments.result_dtype(common, dtype)
    arrays["source"] = arguments.summable_as(arguments.summable_as(table, common), out_dtype)
    if weights is not None:
        arrays["weights"] = arguments.summable_as(arrays["weights"], common)

    mesh_axes = () if num_segments is None else explicit_axes(out_sharding, len(layout.target))[0]
    result = (_mean if mean else bind_sum)(
        layout,
        arrays,
        out_dtype=out_dtype,
        implementation=implementation,
        num_segments=num_segments,
        segment_axes=mesh_axes,
        poison=marks_bad_rows(mode),
    )
    return place(result, out_sharding)


def gather_dot(
    x: ArrayLike,
    indices: Indices | Edges,
    y: ArrayLike,
    other_indices: Indices | None = None,
    *,
    mode: Mode | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Returns `dot(x[indices[e]], y[other_indices[e]])` over the last axis, for each entry `e`.

    Typical uses are attention logits and link scores. Half precision is summed in float32 and
    rounded once, and neither this function nor its gradients store the gathered rows. The order of
    the additions is fixed, unless `jax.export` makes the width symbolic.

    Args:
        x: A table `[N, ..., D]`.
        indices: Integers of any shape, or `Edges`, whose `segment_ids` are the `other_indices`.
        y: A table `[M, ..., D]`.
        other_indices: Integers whose shape broadcasts with that of `indices`.
        mode: As in `batch_reindex`, for both arrays of ids. `"fill"` gives 0.
        implementation: What computes the dots and the gradients.

    Returns:
        An array with the shape of the indices, and then the tables' middle axes.

    Raises:
        IndexError: If a known index is out of range and `mode` is `None` or `"raise"`.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> x = jnp.array([[1.0, 0.0], [3.0, 4.0]])
        >>> jl.gather_dot(x, [0, 1], x, [1, 1])
        Array([ 3., 25.], dtype=float32)
    """
    backends.check(implementation)
    x, y, mode = arguments.as_table(x, "x", 2), arguments.as_table(y, "y", 2), as_mode(mode)
    if x.shape[1:] != y.shape[1:]:
        raise ValueError(
            f"x has rows of shape {x.shape[1:]} but y has {y.shape[1:]}; both need one shape."
        )
    if isinstance(indices, Edges):
        check_rows(indices.num_segments, "num_segments", y.shape[0], "y")
        arrays, _ = read_entries(x.shape[0], indices, other_indices, None, mode)
    elif other_indices is None:
        raise TypeError("gather_dot needs other_indices, the row of y for each index, or Edges.")
    else:
        ids = as_indices(indices, "indices"), as_indices(other_indices, "other_indices")
        sources = resolve(ids[0], x.shape[0], mode, "indices")
        targets = resolve(ids[1], y.shape[0], mode, "other_indices")
        arrays = dict(zip(("source_ids", "target_ids"), _broadcast(sources, targets), strict=True))

    common = _common_dtype(x, y)
    arrays |= {
        "source": arguments.summable_as(x, common),
        "target": arguments.summable_as(y, common),
    }
    layout = fused_layout(x.ndim, arrays)
    layout = layout._replace(weights=layout.entries + layout.source[1:-1])
    dots = bind(dot_p, layout, arrays, out_dtype=common, implementation=implementation)
    if not marks_bad_rows(mode):
        return dots
    return _mark_bad_dots(dots, arrays["source_ids"], arrays["target_ids"], x.shape[0], y.shape[0])


def _read_weights(
    weights: jax.Array, layout: Layout, ids: tuple[int, ...], row: tuple[int, ...]
) -> tuple[jax.Array, Dims]:
    """Checks the user's weights, and returns them with the names of their dimensions.

    `ids` is the shape of the indices, and `row` the shape of a table's row. The weights are
    broadcast to `ids` along their leading axes. Any later axis of size 1 is removed, and not
    broadcast to the row's size, so that the weights stay small.
    """
    full = (*ids, *row)
    if weights.ndim == 0:
        return jnp.broadcast_to(weights, ids), layout.entries
    fits = all(n in (1, size) for n, size in zip(weights.shape, full, strict=False))
    if not fits or not len(ids) <= weights.ndim <= len(full):
        raise ValueError(
            f"weights has shape {weights.shape}, but needs the axes of the indices, {ids}, which "
            f"leading axes of a row of x, {row}, may follow. Each must have that size or size 1; "
            "reshape it."
        )
    shared = [axis for axis in range(len(ids), weights.ndim) if weights.shape[axis] == 1]
    dims = (*layout.entries, *layout.source[1:])[: weights.ndim]
    weights = lax.squeeze(weights, shared)
    weights = jnp.broadcast_to(weights, (*ids, *weights.shape[len(ids) :]))
    return weights, tuple(dim for axis, dim in enumerate(dims) if axis not in shared)


def _common_dtype(x: jax.Array, y: jax.Array) -> np.dtype:
    if x.dtype == y.dtype:
        return x.dtype
    if any(jax.typeof(a).weak_type or not jnp.issubdtype(a.dtype, jnp.inexact) for a in (x, y)):
        operands: Sequence[jax.Array | DTypeLike] = x, y
    else:
        # An 8-bit float is promoted as if it were bfloat16, which holds every 8-bit float exactly.
        # JAX itself refuses to promote 8-bit floats, but an 8-bit table often comes with wider
        # weights.
        operands = [jnp.bfloat16 if a.dtype.itemsize < 2 else a.dtype for a in (x, y)]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*operands)


def _broadcast(sources: jax.Array, targets: jax.Array) -> Sequence[jax.Array]:
    if sources.shape == targets.shape:
        return [sources, targets]
    try:
        return jnp.broadcast_arrays(sources, targets)
    except ValueError:
        raise ValueError(
            f"indices has shape {sources.shape} but other_indices has {targets.shape}; "
            "give them one shape, or shapes that broadcast."
        ) from None


def _mean(
    layout: Layout, arrays: dict[str, jax.Array], *, out_dtype: np.dtype, **params: Any
) -> jax.Array:
    """Divides each sum by its number of entries or its total weight, then casts to `out_dtype`."""
    dtype = sum_dtype(arrays["source"].dtype)
    sums = bind_sum(layout, arrays, out_dtype=dtype, **params)
    totals = reductions.total_weights(layout, arrays, sums, dtype, **params | {"poison": False})
    # A segment whose total weight is 0 is zeroed by multiplying by `nonzero`. Unlike `jnp.where`,
    # the multiplication keeps the NaN that an index out of range has put in the sum.
    nonzero = (totals != 0).astype(dtype)
    return (sums * nonzero / jnp.where(totals == 0, 1, totals)).astype(out_dtype)


@functools.partial(jax.jit, static_argnums=(3, 4), inline=True)
def _mark_bad_dots(
    dots: jax.Array, sources: jax.Array, targets: jax.Array, rows: int, other_rows: int
) -> jax.Array:
    """Replaces each dot product that has an id out of range by NaN.

    Integers have no NaN. As in `jnp.take`, a signed dtype gets its minimum, and an unsigned dtype
    its maximum.
    """
    axes = axes_of(jax.typeof(dots))[: sources.ndim]
    good = with_axes(in_range(sources, rows), axes) & with_axes(in_range(targets, other_rows), axes)
    if jnp.issubdtype(dots.dtype, jnp.inexact):
        fill: float = np.nan
    else:
        fill = jnp.iinfo(dots.dtype).min or jnp.iinfo(dots.dtype).max
    good = lax.expand_dims(good, range(sources.ndim, dots.ndim))
    return jnp.where(good, dots, np.array(fill, dots.dtype))
