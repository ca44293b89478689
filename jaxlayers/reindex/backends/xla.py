"""The sums and dots in plain JAX, for any platform.

Only the entries are sorted, never the rows. In sorted order a segment is a run of entries, whose
rows `runs` gathers and adds in one pass.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim
from jax.typing import DTypeLike

from jaxlayers.reindex.backends import xla_sorted_sum
from jaxlayers.reindex.backends.entries import Entries, in_range, sum_dtype
from jaxlayers.reindex.backends.xla_sorted_sum import take, where_rows

# Positions are int32, and the last block may reach past the last entry.
_MOST_ENTRIES = 2**31 - 64

# Dots are computed this many products at a time, so that scratch is small even where a compiler
# keeps the gathers apart from the sum. A CPU's batch fits its cache; an accelerator's fills it.
_PRODUCTS_ON_A_CPU, _PRODUCTS_ELSEWHERE = 1 << 16, 1 << 26


def gather_sum(
    x: jax.Array, entries: Entries, num_segments: int, out_dtype: DTypeLike, poison: bool
) -> jax.Array:
    """Sums the weighted rows that the entries link to each segment.

    Args:
        x: `[outer, rows, heads, width]`, of a real floating dtype.
        entries: Their sources are rows of `x`, and their targets are segments.
        num_segments: The number of targets.
        out_dtype: The dtype that the complete sums are rounded to.
        poison: Whether a source out of range makes its segment NaN, and is not just dropped.

    Returns:
        `[outer, num_segments, heads, width]`.
    """
    count = entries.length(x)
    if not is_symbolic_dim(count) and count > _MOST_ENTRIES:
        first, second = (
            gather_sum(*half, num_segments, sum_dtype(x.dtype), poison)
            for half in _halves(x, entries, num_segments)
        )
        return (first + second).astype(out_dtype)
    sources, targets, weights, _ = in_sorted_order(entries, x.shape[1], num_segments)

    # With axes of size 1, XLA's CPU loops may each take a copy of the table in another layout.
    row_shape = (x.shape[0], *x.shape[2:])
    table = x.swapaxes(0, 1).reshape(x.shape[1], math.prod(row_shape))

    def load(position: jax.Array, used: jax.Array) -> jax.Array:
        # Loads that are not used all read one row, which stays in the cache.
        position = where_rows(used, position)
        source = position if sources is None else take(sources, position)
        rows = take(table, source).reshape(*source.shape, *row_shape).astype(sum_dtype(x.dtype))
        if weights is not None:
            rows *= lax.broadcast_in_dim(take(weights, position), rows.shape, [0, 2])
        if entries.sources is None:
            return where_rows(used, rows)
        if poison:
            return where_rows(used, where_rows(source >= 0, rows, np.nan))
        return where_rows(used & (source >= 0), rows)

    if targets is None:
        sums = xla_sorted_sum.sum_bags(load, num_segments, count // num_segments)
    else:
        sums = xla_sorted_sum.sum_sorted(load, targets, num_segments)
    return sums.astype(out_dtype).swapaxes(0, 1)


def _halves(x: jax.Array, entries: Entries, num_segments: int) -> list[tuple[jax.Array, Entries]]:
    count = entries.length(x)
    sources, targets, weights = _by_position(entries)
    if targets is None:
        targets = xla_sorted_sum.bag_ids(num_segments, count // num_segments)
    return [
        (
            x[:, half] if sources is None else x,
            Entries(*(None if a is None else a[half] for a in (sources, targets, weights))),
        )
        for half in (slice(count // 2), slice(count // 2, count))
    ]


def _by_position(entries: Entries) -> tuple[jax.Array | None, ...]:
    """Returns the sources, targets and weights, all in one order."""
    sources, targets, weights, order = entries
    if order is None:
        return sources, targets, weights
    weights = None if weights is None else take(weights, order)
    return order if sources is None else sources, targets, weights


def in_sorted_order(entries: Entries, num_rows: int, num_segments: int) -> Entries:
    """Returns the entries sorted by target, weights and all, and so with no `order`.

    A source out of range becomes -1, and a target out of range `num_segments`.
    """
    sources, targets, weights = _by_position(entries)
    if sources is not None and entries.sources is not None:
        sources = _or_else(sources, num_rows, -1)
    if targets is not None:
        targets = _or_else(targets, num_segments, num_segments)
    if targets is None or entries.order is not None:
        return Entries(sources, targets, weights)
    if sources is not None and weights is None:
        targets, sources = sort_by_id(targets, sources, num_segments)
        return Entries(sources, targets)
    # A GPU's radix sort carries only one array along.
    targets, order = sort_by_id(targets, lax.iota(np.int32, targets.shape[0]), num_segments)
    sources = None if sources is None else take(sources, order)
    return Entries(*_by_position(Entries(sources, targets, weights, order)))


def sort_by_id(ids: jax.Array, values: jax.Array, largest: int) -> tuple[jax.Array, jax.Array]:
    """Returns `ids`, which lie in [0, largest], and `values`, both stably sorted by id."""
    # A GPU sorts by radix, in one pass for each byte of the key.
    key_dtype = ids.dtype if is_symbolic_dim(largest) else np.min_scalar_type(largest)
    if np.dtype(key_dtype).itemsize > ids.dtype.itemsize:
        key_dtype = ids.dtype
    keys, values = lax.sort((ids.astype(key_dtype), values), num_keys=1, is_stable=True)
    return keys.astype(ids.dtype), values


def _or_else(ids: jax.Array, size: int, other: int) -> jax.Array:
    return jnp.where(in_range(ids, size), ids, other)


def gather_dot(x: jax.Array, y: jax.Array, entries: Entries) -> jax.Array:
    """Returns the dot product of each entry's two rows, and 0 for an entry that is dropped.

    Args:
        x: `[rows, heads, width]`, which the sources point into.
        y: `[targets, heads, width]`, whose dtype has the same `sum_dtype`.
        entries: Their weights are not used.

    Returns:
        `[count, heads]` in the dtype of sums, in the entries' own order.
    """
    count, dtype = entries.length(x), sum_dtype(x.dtype)
    sources, targets, _ = _by_position(entries._replace(weights=None))
    if sources is None:
        sources = lax.iota(np.int32 if targets is None else targets.dtype, count)
    if targets is None:
        targets = xla_sorted_sum.bag_ids(y.shape[0], count // y.shape[0])

    def dots(sources: jax.Array, targets: jax.Array) -> jax.Array:
        products = take(x, sources).astype(dtype) * take(y, targets).astype(dtype)
        kept = in_range(sources, x.shape[0]) & in_range(targets, y.shape[0])
        return jnp.where(kept[:, None], products.sum(-1), 0)

    def in_batches(products: int) -> jax.Array:
        row = math.prod(x.shape[1:])
        if is_symbolic_dim(count) or is_symbolic_dim(row):
            size = jax.core.max_dim(jax.core.min_dim(count, products // row), 1)
        elif count * row <= products:
            return dots(sources, targets)
        else:
            size = -(-count // -(-count // max(products // row, 1)))
        batches = (count - 1) // size + 1
        padded = [
            jnp.pad(ids, (0, batches * size - count)).reshape(batches, size)
            for ids in (sources, targets)
        ]
        result = lax.map(lambda ids: dots(*ids), padded).reshape(batches * size, x.shape[1])
        return lax.dynamic_slice_in_dim(result, 0, count)

    result = lax.platform_dependent(
        cpu=functools.partial(in_batches, _PRODUCTS_ON_A_CPU),
        default=functools.partial(in_batches, _PRODUCTS_ELSEWHERE),
    )
    if entries.order is None:
        return result
    return xla_sorted_sum.set_where(
        jnp.zeros_like(result), entries.order >= 0, entries.order, result
    )
