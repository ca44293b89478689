"""The arithmetic of the segment reductions, on one array whose arguments have been checked.

The reductions are built from the primitives in `primitives.py`, so they inherit their accuracy,
their fixed order of additions and their rules for `vmap` and meshes. (`softmax_kernel.py` replaces
a narrow softmax on a CPU by one C++ kernel.) For example, the softmax of the logits [1, 5, 1] with
the segment ids [0, 1, 0] takes these steps:

    maximum of each segment       [1, 5]
    gathered back to the rows     [1, 5, 1]
    exp(logit - maximum)          [1, 1, 1]
    sum of each segment           [2, 1]
    gathered back to the rows     [2, 1, 2]
    quotient                      [0.5, 1, 0.5]

Throughout, `ids` is a dict that holds "target_ids" (the segment ids, which bags lack), "source_ids"
in the case of `gather_max`, and the sorted arrays of `Edges` if there are any.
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
        layout: The reduction's dimensions, with the array to reduce as the source table. That array
            has one row for each entry, except in `gather_max`, which reads it through ids.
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
        """Gives each entry the row of its segment, as `values[segment_ids]` would.

        An entry whose segment id is out of range gets 0. The result is sharded as `like` is.
        """
        rows = bind_sum(
            self.layout.reversed(),
            {"source": values, **reverse(ids)},
            out_dtype=values.dtype,
            implementation=self.implementation,
        )
        return with_axes(rows, axes_of(jax.typeof(like)))

    def for_each_row(self, values: jax.Array, like: jax.Array) -> jax.Array:
        """Adds axes to `values`, which has the ids' shape, so it broadcasts against `like`."""
        source, entries = self.layout.source, self.layout.entries
        axes = axes_of(jax.typeof(like))
        values = with_axes(values, (axes[source.index(d)] for d in entries))
        return lax.expand_dims(values, [source.index(d) for d in self.layout.width])

    def kept(self, ids: Arrays, like: jax.Array) -> jax.Array:
        """Returns a mask, to broadcast against `like`, of rows whose segment id is in range."""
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
        """Counts each segment's ties, and sums the elements of `terms` at those ties.

        A tie is an element of `data` that equals its segment's value in `extremes`.
        """
        dtype = sum_dtype(data.dtype)
        if not indexed(self.layout.source):
            ties = data == self.spread(extremes, ids, data)
            counts = self.sum(ties.astype(dtype), ids, dtype)
            return counts, self.sum(jnp.where(ties, terms, 0), ids, dtype)
        # In `gather_max`, `data` is a table that is read through ids. A mask of the ties would be
        # as large as the gathered rows, so `tie_sum_p` is used, which compares while it sums and
        # stores no mask.
        data, extremes = lax.stop_gradient((data, extremes))
        arrays = {"source_keys": data, "target_keys": extremes, **ids}
        params: dict[str, Any] = self.params | {"out_dtype": dtype}
        counts = bind_tie_sum(self.layout, {"source": data, **arrays}, count=True, **params)
        return counts, bind_tie_sum(self.layout, {"source": terms, **arrays}, **params)


def total_weights(
    layout: Layout, arrays: Arrays, like: jax.Array, dtype: DTypeLike, **params: Any
) -> jax.Array:
    """Sums the weights of each segment's entries, or counts the entries if they have no weights.

    It runs the weighted sum that `layout` and `arrays` describe on a source table of ones. If each
    entry has several weights (one for each head), each segment gets as many totals. The totals
    broadcast against `like`, which is the result of the reduction over the real table.
    """
    rows, *row = arrays["source"].shape
    heads = [n if d in layout.heads else 1 for d, n in zip(layout.source[1:], row, strict=True)]
    if not layout.presorted:
        # A table of ones with as many rows as the source could be huge. So it gets a single row,
        # and every source id that is in range is replaced by 0.
        ids = arrays["source_ids"]
        first_row = jnp.where(in_range(ids, rows), 0, jnp.full_like(ids, -1))
        arrays, rows = {**arrays, "source_ids": first_row}, 1
    ones = jnp.ones((rows, *heads), dtype)
    totals = bind_sum(layout, {**arrays, "source": ones}, out_dtype=dtype, **params)
    axes = zip(axes_of(jax.typeof(like)), layout.target, strict=True)
    return with_axes(totals, (() if d in layout.width else each for each, d in axes))


# The signature of the `segment_*` functions below. Each takes the `Segments`, the data, the dict of
# ids, and the dtype of the result.
Reduce = Callable[[Segments, jax.Array, Arrays, np.dtype], jax.Array]
# This decorator jits a reduction, so that an eager call compiles and runs one program instead of
# one program for each operation inside the reduction.
_as_one_program = functools.partial(jax.jit, static_argnums=(0, 3), inline=True)


def segment_sum(segments: Segments, data: jax.Array, ids: Arrays, dtype: np.dtype) -> jax.Array:
    """Sums the rows of each segment."""
    return segments.sum(arguments.summable_as(data, dtype), ids, dtype)


@_as_one_program
def segment_mean(segments: Segments, data: jax.Array, ids: Arrays, dtype: np.dtype) -> jax.Array:
    """Averages the rows of each segment, and rounds to `dtype` only after the division."""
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
    # Rows that tie for the extreme share the gradient equally. As in `jax.ops.segment_max`, the
    # reduction's initial value (-inf for a maximum) counts as one more tie if the extreme equals
    # it.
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
    """Replaces the maximum or minimum of each segment that has no entries by `value`.

    The entries are counted, so a segment whose values are all -inf is not mistaken for empty.
    """
    return _fill_empty(segments, data, ids, extremes, np.array(value, extremes.dtype))


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _fill_empty(
    segments: Segments, data: jax.Array, ids: Arrays, extremes: jax.Array, value: jax.Array
) -> jax.Array:
    is_empty = segments.lengths(data, ids, extremes, np.float32) == 0
    # In `gather_max`, an index out of range can make its segment NaN, but is not counted as an
    # entry. Such a segment may look empty, so `extremes == extremes` keeps its NaN in place.
    return jnp.where(is_empty & (extremes == extremes), value, extremes)


@_as_one_program
def segment_argmax(segments: Segments, data: jax.Array, ids: Arrays, _: np.dtype) -> jax.Array:
    """Returns the index of the first row that equals each segment's maximum, or -1 if none."""
    data, like_ids = lax.stop_gradient(data), ids["target_ids"]
    largest = segments.spread(_extreme(True, segments, data, ids), ids, data)
    dtype = index_dtype(like_ids.size)
    positions = lax.iota(dtype, like_ids.size).reshape(like_ids.shape)
    # A segment that holds a NaN has the maximum NaN, and `==` is never true for NaN. So
    # `data != data` marks the NaN elements as attaining the maximum.
    attains = (data == largest) | (data != data)
    none = identity(dtype, largest=False)
    candidates = jnp.where(attains, segments.for_each_row(positions, data), none)
    first = _extreme(False, segments, candidates, ids)
    return jnp.where(first == none, -1, first)


def _exponentials(
    segments: Segments, logits: jax.Array, ids: Arrays
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each segment's maximum, a mask of the logits, and `exp(logit - maximum)`.

    The mask is False, and the exponential 0, for a logit that is -inf or whose id is out of range.
    """
    maxima = _extreme(True, segments, logits, ids)
    largest = segments.spread(maxima, ids, logits)
    counted = segments.kept(ids, logits) & (logits != -jnp.inf)
    # A logit that equals its segment's maximum gets the difference 0 without being subtracted. So
    # several logits of +inf get equal probabilities, where inf - inf would give NaN. The
    # subtraction's operands are masked, and not its result, because even an unused NaN would trip
    # `checkify.float_checks`.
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
    """Multiplies the softmax probabilities `shares` by the tangent of the logits.

    Where a probability is 0, the product is 0 even if the tangent is NaN or inf.
    """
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
    # The `where` matters in reverse mode: its transpose zeroes the cotangent of each row whose
    # probability is 0, so that a NaN or inf in that cotangent cannot reach the segment's other
    # rows.
    return jnp.where(shares != 0, weighted - shares * mean, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _logsumexp(segments: Segments, logits: jax.Array, ids: Arrays) -> jax.Array:
    maxima, _, terms = _exponentials(segments, logits, ids)
    # Clamping the sum of exponentials to at least 1 avoids log(0). The largest logit contributes
    # exp(0) = 1, so the clamp affects only a segment whose maximum is -inf, and its result stays
    # -inf.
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
