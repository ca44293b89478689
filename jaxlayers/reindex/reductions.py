"""The arithmetic of the segment reductions, on one array whose arguments have been checked.

Everything here is built from the primitives, so it inherits their accuracy, their fixed order and
their rules for `vmap` and meshes. A softmax, for example, is a maximum for each segment, a gather
that spreads it back to the rows, a sum of the exponentials, and a second gather.

Throughout, `ids` is a dict of the arrays of ids by role, with the sorted arrays of `Edges` if any.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxlayers.reindex import arguments, softmax_kernel
from jaxlayers.reindex.backends import Implementation
from jaxlayers.reindex.backends.entries import identity, in_range, sum_dtype
from jaxlayers.reindex.indices import index_dtype
from jaxlayers.reindex.layout import Layout, indexed, reverse
from jaxlayers.reindex.local import Arrays
from jaxlayers.reindex.mesh_axes import Axes, axes_of, with_axes
from jaxlayers.reindex.primitives import bind, bind_sum, bind_tie_sum, extreme_p


class Segments(NamedTuple):
    """How the rows of one array fall into segments.

    Attributes:
        layout: The reduction's dimensions, with the array as the source table. That table is read
            through ids only in `gather_max`.
        size: The number of segments, or None for bags.
        mesh_axes: The Explicit mesh axes that split the segments of the result.
        implementation: The backend.
        poison: Whether an index out of range makes the maximum of its segment NaN.
    """

    layout: Layout
    size: int | None
    mesh_axes: Axes
    implementation: Implementation | None
    poison: bool = False

    @property
    def params(self) -> dict[str, Any]:
        """The parameters that every reduction over these segments takes."""
        return {
            "implementation": self.implementation,
            "num_segments": self.size,
            "segment_axes": self.mesh_axes,
        }

    def sum(self, data: jax.Array, ids: Arrays, dtype: DTypeLike) -> jax.Array:
        """Sums the rows of each segment."""
        return bind_sum(self.layout, {"source": data, **ids}, out_dtype=dtype, **self.params)

    def spread(self, values: jax.Array, ids: Arrays, like: jax.Array) -> jax.Array:
        """Gives each row of `like` the value of its segment, or 0 if the row is dropped."""
        rows = bind_sum(
            self.layout.reversed(),
            {"source": values, **reverse(ids)},
            out_dtype=values.dtype,
            implementation=self.implementation,
        )
        return with_axes(rows, axes_of(jax.typeof(like)))

    def for_each_row(self, values: jax.Array, like: jax.Array) -> jax.Array:
        """Makes an array in the shape of the ids broadcast against the data `like`."""
        source, entries = self.layout.source, self.layout.entries
        axes = axes_of(jax.typeof(like))
        values = with_axes(values, (axes[source.index(d)] for d in entries))
        return lax.expand_dims(values, [source.index(d) for d in self.layout.width])

    def kept(self, ids: Arrays, like: jax.Array) -> jax.Array:
        """Returns which rows of `like` have an id in range."""
        assert self.size is not None
        return self.for_each_row(in_range(ids["target_ids"], self.size), like)

    def lengths(self, data: jax.Array, ids: Arrays, like: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Returns the number of entries of each segment, to broadcast against the result `like`."""
        if indexed(self.layout.source):
            return total_weights(self.layout, {"source": data, **ids}, like, dtype, **self.params)
        return self.sum(jnp.ones_like(self.kept(ids, data), dtype), ids, dtype)

    def count_and_sum_ties(
        self, terms: jax.Array, data: jax.Array, extremes: jax.Array, ids: Arrays
    ) -> tuple[jax.Array, jax.Array]:
        """Counts the elements of `data` that attain their extreme, and sums their `terms`."""
        dtype = sum_dtype(data.dtype)
        if not indexed(self.layout.source):
            ties = data == self.spread(extremes, ids, data)
            counts = self.sum(ties.astype(dtype), ids, dtype)
            return counts, self.sum(jnp.where(ties, terms, 0), ids, dtype)
        # A mask of the ties would have a row for each entry, so the primitive compares as it sums.
        data, extremes = lax.stop_gradient((data, extremes))
        arrays = {"source_keys": data, "target_keys": extremes, **ids}
        params: dict[str, Any] = self.params | {"out_dtype": dtype}
        counts = bind_tie_sum(self.layout, {"source": data, **arrays}, count=True, **params)
        return counts, bind_tie_sum(self.layout, {"source": terms, **arrays}, **params)


def total_weights(
    layout: Layout, arrays: Arrays, like: jax.Array, dtype: DTypeLike, **params: Any
) -> jax.Array:
    """Sums the weights of each segment's entries, or counts the entries if they have no weights.

    This is the sum that `layout` and `arrays` describe, over a table of ones that has a width of 1.
    The result broadcasts against `like`, the result of the sum itself.
    """
    rows, *row = arrays["source"].shape
    heads = [n if d in layout.heads else 1 for d, n in zip(layout.source[1:], row, strict=True)]
    if not layout.presorted:
        # The table may be huge, and a single row of ones serves all ids that are in range.
        ids = arrays["source_ids"]
        first_row = jnp.where(in_range(ids, rows), 0, jnp.full_like(ids, -1))
        arrays, rows = {**arrays, "source_ids": first_row}, 1
    ones = jnp.ones((rows, *heads), dtype)
    totals = bind_sum(layout, {**arrays, "source": ones}, out_dtype=dtype, **params)
    axes = zip(axes_of(jax.typeof(like)), layout.target, strict=True)
    return with_axes(totals, (() if d in layout.width else each for each, d in axes))


# Takes the segments, the data, its ids, and the dtype of the result.
Reduce = Callable[[Segments, jax.Array, Arrays, np.dtype], jax.Array]
# With this decorator, an eager call compiles and runs one program, and not one for each step.
_as_one_program = functools.partial(jax.jit, static_argnums=(0, 3), inline=True)


def segment_sum(segments: Segments, data: jax.Array, ids: Arrays, dtype: np.dtype) -> jax.Array:
    """Sums the rows of each segment."""
    return segments.sum(arguments.summable_as(data, dtype), ids, dtype)


@_as_one_program
def segment_mean(segments: Segments, data: jax.Array, ids: Arrays, dtype: np.dtype) -> jax.Array:
    """Averages the rows of each segment. The sums are divided before they are rounded."""
    data = arguments.summable_as(data, dtype)
    sums = segments.sum(data, ids, sum_dtype(data.dtype))
    counts = segments.lengths(data, ids, sums, sums.real.dtype)
    return (sums / jnp.maximum(counts, 1).astype(sums.dtype)).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _extreme(largest: bool, segments: Segments, data: jax.Array, ids: Arrays) -> jax.Array:
    params = segments.params | {"largest": largest, "poison": segments.poison}
    return bind(extreme_p, segments.layout, {"source": data, **ids}, out_dtype=data.dtype, **params)


@_extreme.defjvp
def _extreme_jvp(largest: bool, segments: Segments, primals: Any, tangents: Any) -> Any:
    (data, ids), (tangent, _) = primals, tangents
    extremes = _extreme(largest, segments, data, ids)
    if not jnp.issubdtype(data.dtype, jnp.floating):
        return extremes, np.zeros(extremes.shape, jax.dtypes.float0)
    # Rows that tie share the gradient equally. As in JAX, the value that an empty segment would
    # have counts as one more row, which matters where a maximum is -inf.
    counts, total = segments.count_and_sum_ties(tangent, data, extremes, ids)
    counts += (extremes == identity(data.dtype, largest)).astype(counts.dtype)
    return extremes, (total / jnp.maximum(counts, 1)).astype(data.dtype)


@_as_one_program
def segment_max(segments: Segments, data: jax.Array, ids: Arrays, dtype: np.dtype) -> jax.Array:
    """Finds the largest value of each segment."""
    return _extreme(True, segments, data, ids).astype(dtype)


@_as_one_program
def segment_min(segments: Segments, data: jax.Array, ids: Arrays, dtype: np.dtype) -> jax.Array:
    """Finds the smallest value of each segment."""
    return _extreme(False, segments, data, ids).astype(dtype)


def fill_empty(
    segments: Segments, data: jax.Array, ids: Arrays, extremes: jax.Array, value: complex
) -> jax.Array:
    """Gives `value` to the segments with no entry. A segment of only -inf is not empty."""
    return _fill_empty(segments, data, ids, extremes, np.array(value, extremes.dtype))


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _fill_empty(
    segments: Segments, data: jax.Array, ids: Arrays, extremes: jax.Array, value: jax.Array
) -> jax.Array:
    is_empty = segments.lengths(data, ids, extremes, np.float32) == 0
    # A segment whose only index is out of range has no entry, but must keep the NaN that marks it.
    return jnp.where(is_empty & (extremes == extremes), value, extremes)


@_as_one_program
def segment_argmax(segments: Segments, data: jax.Array, ids: Arrays, _: np.dtype) -> jax.Array:
    """Finds the smallest position among the rows that attain each segment's maximum."""
    data, like_ids = lax.stop_gradient(data), ids["target_ids"]
    largest = segments.spread(_extreme(True, segments, data, ids), ids, data)
    dtype = index_dtype(like_ids.size)
    positions = lax.iota(dtype, like_ids.size).reshape(like_ids.shape)
    # A segment with a NaN has the maximum NaN, which no row equals.
    attains = (data == largest) | (data != data)
    none = identity(dtype, largest=False)
    candidates = jnp.where(attains, segments.for_each_row(positions, data), none)
    first = _extreme(False, segments, candidates, ids)
    return jnp.where(first == none, -1, first)


def _exponentials(
    segments: Segments, logits: jax.Array, ids: Arrays
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each segment's maximum, a mask of the rows that count, and `exp(logit - maximum)`."""
    maxima = _extreme(True, segments, logits, ids)
    largest = segments.spread(maxima, ids, logits)
    counted = segments.kept(ids, logits) & (logits != -jnp.inf)
    # Only logits below the maximum are subtracted from it, so logits of +inf share their segment,
    # where inf - inf would be NaN. The operands are masked, and not the result, because even a NaN
    # that is not used would trip `checkify.float_checks`.
    below = counted & (logits != largest)
    gaps = jnp.where(below, logits, 0) - jnp.where(below, largest, 0)
    return maxima, counted, jnp.where(counted, jnp.exp(gaps), 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _softmax(segments: Segments, logits: jax.Array, ids: Arrays) -> jax.Array:
    return softmax_kernel.apply(_general_softmax, segments, logits, ids)


def _general_softmax(segments: Segments, logits: jax.Array, ids: Arrays) -> jax.Array:
    _, counted, terms = _exponentials(segments, logits, ids)
    totals = segments.spread(segments.sum(terms, ids, terms.dtype), ids, logits)
    return terms / jnp.where(counted, totals, 1)


def _weighted(shares: jax.Array, tangent: jax.Array) -> jax.Array:
    """Returns `shares * tangent`, but 0 for a masked row even if its tangent is NaN or inf."""
    return shares * jnp.where(shares != 0, tangent, 0)


@_softmax.defjvp
def _softmax_jvp(segments: Segments, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (logits, ids), (tangent, _) = primals, tangents
    shares = _softmax(segments, logits, ids)
    return shares, softmax_kernel.apply(_general_softmax_tangent, segments, tangent, ids, shares)


def _general_softmax_tangent(
    segments: Segments, tangent: jax.Array, ids: Arrays, shares: jax.Array
) -> jax.Array:
    weighted = _weighted(shares, tangent)
    mean = segments.spread(segments.sum(weighted, ids, shares.dtype), ids, shares)
    # This second mask does for a masked row's cotangent what `_weighted` does for its tangent.
    return jnp.where(shares != 0, weighted - shares * mean, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _logsumexp(segments: Segments, logits: jax.Array, ids: Arrays) -> jax.Array:
    maxima, _, terms = _exponentials(segments, logits, ids)
    # The maximum adds a term of 1, so a total is below 1 only if the maximum is -inf.
    return maxima + jnp.log(jnp.maximum(segments.sum(terms, ids, terms.dtype), 1))


@_logsumexp.defjvp
def _logsumexp_jvp(segments: Segments, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (logits, ids), (tangent, _) = primals, tangents
    shares = _softmax(segments._replace(mesh_axes=()), logits, ids)
    mean = segments.sum(_weighted(shares, tangent), ids, shares.dtype)
    return _logsumexp(segments, logits, ids), mean


def _as_logits(data: jax.Array, dtype: np.dtype) -> jax.Array:
    logits = arguments.summable_as(data, dtype)
    return logits.astype(sum_dtype(logits.dtype))


@_as_one_program
def segment_softmax(segments: Segments, data: jax.Array, ids: Arrays, dtype: np.dtype) -> jax.Array:
    """Takes the softmax of each segment, in float32 or wider throughout."""
    return _softmax(segments._replace(mesh_axes=()), _as_logits(data, dtype), ids).astype(dtype)


@_as_one_program
def segment_logsumexp(
    segments: Segments, data: jax.Array, ids: Arrays, dtype: np.dtype
) -> jax.Array:
    """Takes the logarithm of each segment's sum of exponentials, in float32 or wider throughout."""
    return _logsumexp(segments, _as_logits(data, dtype), ids).astype(dtype)
