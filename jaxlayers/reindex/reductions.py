"""The arithmetic of the segment reductions, on one checked array."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxlayers.reindex import arguments
from jaxlayers.reindex.backends import Implementation
from jaxlayers.reindex.backends.entries import in_range, sum_dtype
from jaxlayers.reindex.layout import Layout
from jaxlayers.reindex.local import identity
from jaxlayers.reindex.mesh_axes import Axes, axes_of, with_axes
from jaxlayers.reindex.primitives import bind_sum, extreme_p


class Segments(NamedTuple):
    """How the rows of one array fall into segments."""

    layout: Layout
    axis: int
    size: int
    mesh_axes: Axes
    implementation: Implementation | None

    def sum(self, data: jax.Array, ids: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Sums the rows of each segment."""
        return bind_sum(
            self.layout,
            {"source": data, "target_ids": ids},
            out_dtype=dtype,
            implementation=self.implementation,
            num_segments=self.size,
            segment_axes=self.mesh_axes,
        )

    def spread(self, values: jax.Array, ids: jax.Array, like: jax.Array) -> jax.Array:
        """Gives each row the value of its segment, or 0 if it has none."""
        rows = bind_sum(
            self.layout.reversed(),
            {"source": values, "source_ids": ids},
            out_dtype=values.dtype,
            implementation=self.implementation,
        )
        return with_axes(rows, axes_of(jax.typeof(like)))

    def kept(self, ids: jax.Array, like: jax.Array) -> jax.Array:
        """Returns which rows have a segment, with a dimension for each of the data's."""
        axes = axes_of(jax.typeof(like))[self.axis : self.axis + ids.ndim]
        kept = with_axes(in_range(ids, self.size), axes)
        return lax.expand_dims(kept, [self.layout.source.index(d) for d in self.layout.width])


# Takes the segments, the data, its ids, and the dtype of the result.
Reduce = Callable[[Segments, jax.Array, jax.Array, np.dtype], jax.Array]
# An eager call then compiles and runs one program, not one for each step.
_as_one_program = functools.partial(jax.jit, static_argnums=(0, 3), inline=True)


def segment_sum(segments: Segments, data: jax.Array, ids: jax.Array, dtype: np.dtype) -> jax.Array:
    """Sums the rows of each segment."""
    return segments.sum(arguments.summable_as(data, dtype), ids, dtype)


@_as_one_program
def segment_mean(segments: Segments, data: jax.Array, ids: jax.Array, dtype: np.dtype) -> jax.Array:
    """Divides the sums before they are rounded."""
    data = arguments.summable_as(data, dtype)
    sums = segments.sum(data, ids, sum_dtype(data.dtype))
    ones = jnp.ones_like(segments.kept(ids, data), sums.real.dtype)
    counts = segments.sum(ones, ids, ones.dtype)
    return (sums / jnp.maximum(counts, 1).astype(sums.dtype)).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _extreme(largest: bool, segments: Segments, data: jax.Array, ids: jax.Array) -> jax.Array:
    return extreme_p.bind(
        data,
        ids,
        layout=segments.layout,
        num_segments=segments.size,
        segment_axes=segments.mesh_axes,
        out_dtype=data.dtype,
        largest=largest,
    )


@_extreme.defjvp
def _extreme_jvp(largest: bool, segments: Segments, primals: Any, tangents: Any) -> Any:
    (data, ids), (tangent, _) = primals, tangents
    extremes = _extreme(largest, segments, data, ids)
    if not jnp.issubdtype(data.dtype, jnp.floating):
        return extremes, np.zeros(extremes.shape, jax.dtypes.float0)
    # Rows that tie share the gradient equally. As in JAX, the value of an empty segment ties too.
    ties, dtype = data == segments.spread(extremes, ids, data), sum_dtype(data.dtype)
    counts = segments.sum(ties.astype(dtype), ids, dtype)
    counts += (extremes == identity(data.dtype, largest)).astype(dtype)
    total = segments.sum(jnp.where(ties, tangent, 0), ids, dtype)
    return extremes, (total / jnp.maximum(counts, 1)).astype(data.dtype)


@_as_one_program
def segment_max(segments: Segments, data: jax.Array, ids: jax.Array, dtype: np.dtype) -> jax.Array:
    """Finds the largest of each segment."""
    return _extreme(True, segments, data, ids).astype(dtype)


@_as_one_program
def segment_min(segments: Segments, data: jax.Array, ids: jax.Array, dtype: np.dtype) -> jax.Array:
    """Finds the smallest of each segment."""
    return _extreme(False, segments, data, ids).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _shares(segments: Segments, logits: jax.Array, ids: jax.Array) -> jax.Array:
    largest = segments.spread(_extreme(True, segments, logits, ids), ids, logits)
    counted = segments.kept(ids, logits) & (logits != -jnp.inf)
    # Comparing first lets logits of +inf share their segment, where inf - inf would be NaN. Even
    # a NaN or a division by zero that is not used would trip `checkify.float_checks`.
    below = counted & (logits != largest)
    gaps = jnp.where(below, logits, 0) - jnp.where(below, largest, 0)
    terms = jnp.where(counted, jnp.exp(gaps), 0)
    totals = segments.spread(segments.sum(terms, ids, terms.dtype), ids, logits)
    return terms / jnp.where(counted, totals, 1)


@_shares.defjvp
def _shares_jvp(segments: Segments, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (logits, ids), (tangent, _) = primals, tangents
    shares = _shares(segments, logits, ids)
    # Masked on both sides, so that whatever a masked row's tangent or cotangent holds stays there.
    weighted = shares * jnp.where(shares != 0, tangent, 0)
    mean = segments.spread(segments.sum(weighted, ids, shares.dtype), ids, logits)
    return shares, jnp.where(shares != 0, weighted - shares * mean, 0)


@_as_one_program
def segment_softmax(
    segments: Segments, data: jax.Array, ids: jax.Array, dtype: np.dtype
) -> jax.Array:
    """Computes in the dtype of the sums throughout."""
    logits = arguments.summable_as(data, dtype)
    logits = logits.astype(sum_dtype(logits.dtype))
    return _shares(segments._replace(mesh_axes=()), logits, ids).astype(dtype)
