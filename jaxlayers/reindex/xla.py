"""The segment sum in plain JAX, for any platform.

Only the ids are sorted. In sorted order a segment is a run of rows, which is cut into whole blocks
of `RADIX` rows and a shorter tail. The block sums form a table `RADIX` times shorter, in which each
segment is again a run, and so on until no block is left. A segment's sum is the sum of its tails.

Each row is thus read once, by a gather that XLA fuses into the additions. The order of those is
spelled out: neither a scatter nor a reduction is left for a compiler to order.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

# A larger radix shrinks the tables, but spends more masked loads on each short segment.
RADIX = 8


def segment_sum(
    data: jax.Array, ids: jax.Array, num_segments: int, out_dtype: DTypeLike
) -> jax.Array:
    """Sums the rows of `data` by `ids`, dropping those whose id is `num_segments`."""
    count = data.shape[0]
    positions = lax.iota(jnp.int32, count)
    ids, order = lax.sort((ids, positions), num_keys=1, is_stable=True)
    edges = jnp.searchsorted(ids, lax.iota(ids.dtype, num_segments + 1)).astype(order.dtype)
    start, length = edges[:-1], edges[1:] - edges[:-1]
    runs = _take(start, ids), _take(length, ids)
    return _sum_runs(data, order, runs, start, length).astype(out_dtype)


def _sum_runs(rows, order, runs, start, length):  # type: ignore[no-untyped-def]
    size = rows.shape[0]
    tail = length % RADIX
    total = _add_rows(rows, order, start + length - tail, tail, min(RADIX - 1, size))
    if size < RADIX:
        return total
    run_start, run_length = (x[RADIX - 1 :: RADIX] for x in runs)
    slot = lax.iota(start.dtype, size // RADIX)
    runs = run_start // RADIX, run_length // RADIX
    rank = slot - runs[0]
    whole = jnp.where(rank < runs[1], jnp.full_like(slot, RADIX), 0)
    blocks = _add_rows(rows, order, run_start + rank * RADIX, whole, RADIX)
    if start.shape[0] <= slot.shape[0]:
        return total + _sum_runs(blocks, None, runs, start // RADIX, length // RADIX)
    sums = _sum_runs(blocks, None, runs, slot, jnp.where(rank == 0, runs[1], 0))
    return total + _add_rows(sums, None, start // RADIX, length // RADIX, 1)


def _add_rows(rows, order, start, length, limit):  # type: ignore[no-untyped-def]
    narrow = jnp.issubdtype(rows.dtype, jnp.floating) and rows.dtype.itemsize < 4
    dtype = jnp.float32 if narrow else rows.dtype
    total = jnp.zeros((start.shape[0], rows.shape[1]), dtype)
    for step in range(limit):
        used = step < length
        index = jnp.where(used, start + step, 0)
        row = _take(rows, index if order is None else _take(order, index))
        total += jnp.where(used[:, None], row.astype(dtype), 0)
    return total


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take(x, index, axis=0, mode="clip")
