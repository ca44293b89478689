"""`gather_sum` and `gather_dot`, which use gathered rows without ever holding them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxlayers.reindex import arguments, backends
from jaxlayers.reindex.backends import Implementation
from jaxlayers.reindex.backends.entries import in_range, sum_dtype
from jaxlayers.reindex.edges import Edges, check_pairs, sorted_arrays
from jaxlayers.reindex.indices import (
    Indices,
    Mode,
    as_indices,
    as_mode,
    marks_bad_rows,
    resolve,
)
from jaxlayers.reindex.layout import ROWS, SEGMENTS, Layout, names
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

    It equals `segment_sum` of the weighted `batch_reindex`, with all that function's promises, and
    neither it nor its gradients hold the gathered rows.

    Args:
        x: The table, whose first axis is indexed.
        indices: Integers of any shape, or `Edges`, which stand for this and the next two.
        segment_ids: The segment of each index. With None, the sum is over the last axis of
            `indices`: an embedding bag, or the combine step of a mixture of experts.
        num_segments: As in `segment_sum`.
        weights: One for each index, so in the shape of `indices`. The leading axes of a row may
            follow: for attention heads, `x` is `[N, H, D]` and `weights` is `[E, H]`.
        mean: Divides by the number of entries kept, or by the sum of their weights. Where that is
            0, so is the result.
        mode: As in `batch_reindex`, for both arrays of ids. `"fill"` drops the entry, so -1 pads a
            bag. With None, a traced index out of range makes its segment NaN.
        implementation: What computes the sums. `None` picks the best for the platform.
        dtype: The floating dtype of the result, by default that of `weights * x`.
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
    table, mode = _as_table(x, "x", 1), as_mode(mode)
    arrays, num_segments = _read_entries(table, indices, segment_ids, num_segments, mode)
    shape = arrays["source_ids"].shape
    entries, row = names("e", len(shape)), names("w", table.ndim - 1)
    target = (*entries[:-1], *row) if num_segments is None else (SEGMENTS, *row)
    layout = Layout((ROWS, *row), target, entries, presorted="order_by_target" in arrays)

    common = table.dtype
    if weights is not None:
        scales = arguments.as_array(weights, "weights")
        if scales.shape != (*shape, *table.shape[1:])[: max(scales.ndim, len(shape))]:
            raise ValueError(
                f"weights has shape {scales.shape}, but must have that of the indices, {shape}, "
                f"which leading axes of a row of x, {table.shape[1:]}, may follow; reshape it."
            )
        layout = layout._replace(weights=(*entries, *row)[: scales.ndim])
        common, arrays["weights"] = _common_dtype(table, scales), scales
    if not jnp.issubdtype(common, jnp.inexact) and (mean or dtype is not None):
        common = jax.dtypes.canonicalize_dtype(float)
    out_dtype = arguments.result_dtype(common, dtype)
    arrays["source"] = arguments.summable_as(arguments.summable_as(table, common), out_dtype)
    if weights is not None:
        arrays["weights"] = arguments.summable_as(arrays["weights"], common)

    mesh_axes = () if num_segments is None else explicit_axes(out_sharding, len(target))[0]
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

    These are attention logits or link scores. Half precision is summed in float32 and rounded once,
    and neither this nor its gradients hold the gathered rows.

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
    x, y, mode = _as_table(x, "x", 2), _as_table(y, "y", 2), as_mode(mode)
    if x.shape[1:] != y.shape[1:]:
        raise ValueError(
            f"x has rows of shape {x.shape[1:]} but y has {y.shape[1:]}; both need one shape."
        )
    if isinstance(indices, Edges):
        _check_edges(indices.num_segments, "num_segments", y, "y")
        arrays, _ = _read_entries(x, indices, other_indices, None, mode)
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
    entries, row = names("e", arrays["source_ids"].ndim), names("w", x.ndim - 1)
    presorted = "order_by_target" in arrays
    layout = Layout((ROWS, *row), (SEGMENTS, *row), entries, entries + row[:-1], presorted)
    dots = bind(dot_p, layout, arrays, out_dtype=common, implementation=implementation)
    if not marks_bad_rows(mode):
        return dots
    return _mark_bad_dots(dots, arrays["source_ids"], arrays["target_ids"], x.shape[0], y.shape[0])


def _as_table(x: ArrayLike, name: str, ndim: int) -> jax.Array:
    table = arguments.as_numbers(x, name)
    if table.ndim < ndim:
        raise ValueError(
            f"{name} has shape {table.shape}, but needs {ndim} or more axes; add [..., None]."
        )
    return table


def _common_dtype(x: jax.Array, y: jax.Array) -> np.dtype:
    if x.dtype == y.dtype:
        return x.dtype
    if any(jax.typeof(a).weak_type or not jnp.issubdtype(a.dtype, jnp.inexact) for a in (x, y)):
        operands: Sequence[jax.Array | DTypeLike] = x, y
    else:
        # JAX promotes no 8-bit float, but such a table often has wider weights. bfloat16 holds all.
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


def _check_edges(size: int, field: str, table: jax.Array, name: str) -> None:
    if size != table.shape[0]:
        raise ValueError(
            f"{name} has {table.shape[0]} rows but the Edges have {field}={size}; "
            "make them for this table."
        )


def _read_entries(
    table: jax.Array,
    indices: Indices | Edges,
    segment_ids: Indices | None,
    num_segments: int | None,
    mode: Mode | None,
) -> tuple[dict[str, jax.Array], int | None]:
    """Returns the arrays of ids by role, and the number of segments or, for bags, None."""
    edges = indices if isinstance(indices, Edges) else None
    if isinstance(indices, Edges):
        if segment_ids is not None or num_segments is not None:
            raise TypeError(
                "Edges hold both arrays of ids and the sizes; pass no others with them."
            )
        _check_edges(indices.num_rows, "num_rows", table, "x")
        segment_ids, num_segments = indices.segment_ids, indices.num_segments
        indices = indices.indices
    sources = as_indices(indices, "indices")
    if segment_ids is None:
        if num_segments is not None or sources.ndim == 0:
            raise ValueError(
                "With no segment_ids the sum is over the last axis of indices, which needs one, "
                f"and no num_segments; got shape {sources.shape} and num_segments={num_segments}."
            )
        return {"source_ids": resolve(sources, table.shape[0], mode, "indices")}, None
    targets = as_indices(segment_ids, "segment_ids")
    check_pairs(sources, targets)
    num_segments = arguments.count_segments(num_segments, targets)
    arrays = {
        "source_ids": resolve(sources, table.shape[0], mode, "indices"),
        "target_ids": resolve(targets, num_segments, mode, "segment_ids"),
    }
    # A mode that changes the ids, or that ties a check to them, leaves their order behind.
    if edges is not None and arrays["source_ids"] is sources and arrays["target_ids"] is targets:
        arrays |= sorted_arrays(edges)
    return arrays, num_segments


def _mean(
    layout: Layout, arrays: dict[str, jax.Array], *, out_dtype: np.dtype, **params: Any
) -> jax.Array:
    table = arrays["source"]
    dtype = sum_dtype(table.dtype)
    sums = bind_sum(layout, arrays, out_dtype=dtype, **params)
    # The divisors are the same sum, over a table whose one row is ones.
    weighted = [
        n if d in layout.heads else 1 for d, n in zip(layout.source, table.shape, strict=True)
    ]
    ids = arrays["source_ids"]
    first_row = jnp.where(in_range(ids, table.shape[0]), 0, jnp.full_like(ids, -1))
    ones = arrays | {"source": jnp.ones(weighted, dtype), "source_ids": first_row}
    params["poison"] = False
    totals = bind_sum(layout._replace(presorted=False), ones, out_dtype=dtype, **params)
    axes = zip(axes_of(jax.typeof(sums)), layout.target, strict=True)
    totals = with_axes(totals, (() if d in layout.width else each for each, d in axes))
    # A product, so that the NaN of a bad index stays.
    nonzero = (totals != 0).astype(dtype)
    return (sums * nonzero / jnp.where(totals == 0, 1, totals)).astype(out_dtype)


@functools.partial(jax.jit, static_argnums=(3, 4), inline=True)
def _mark_bad_dots(
    dots: jax.Array, sources: jax.Array, targets: jax.Array, rows: int, other_rows: int
) -> jax.Array:
    axes = axes_of(jax.typeof(dots))[: sources.ndim]
    good = with_axes(in_range(sources, rows), axes) & with_axes(in_range(targets, other_rows), axes)
    if jnp.issubdtype(dots.dtype, jnp.inexact):
        fill: float = np.nan
    else:
        fill = jnp.iinfo(dots.dtype).min or jnp.iinfo(dots.dtype).max
    good = lax.expand_dims(good, range(sources.ndim, dots.ndim))
    return jnp.where(good, dots, np.array(fill, dots.dtype))
