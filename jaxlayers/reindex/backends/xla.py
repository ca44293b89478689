"""The segment sum in plain JAX, for any platform.

Only the ids are sorted. In sorted order a segment is a run of rows, which is cut into whole blocks
of one size and a shorter tail. The block sums form a much shorter table, in which each segment is
again a run, and so on until no block is left. A segment's sum is the sum of its tails.

Each row is thus read once, by a gather that XLA fuses into the additions. The order of those is
spelled out: no float scatter-add or reduction is left for a compiler to order.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike, DTypeLike

# Positions are int32.
_MAX_ROWS = 2**31 - 1


class _Runs(NamedTuple):
    """Ranges of positions in sorted order."""

    start: jax.Array
    length: jax.Array

    def in_blocks(self, block: int) -> "_Runs":
        """Returns where each run's blocks lie in the table of block sums.

        The block that starts at position p has slot p // block. Blocks do not overlap, so no two
        share a slot, and the slots need no counting out.
        """
        return _Runs(*(lax.div(x, np.int32(block)) for x in self))


def segment_sum(
    data: jax.Array, ids: jax.Array, num_segments: int, out_dtype: DTypeLike
) -> jax.Array:
    """Sums the rows of `data` by `ids`, dropping those whose id is `num_segments`."""
    count = data.shape[0]
    if not is_symbolic_dim(count) and count > _MAX_ROWS:
        first, second = (
            segment_sum(data[half], ids[half], num_segments, _sum_dtype(data))
            for half in (slice(count // 2), slice(count // 2, count))
        )
        return (first + second).astype(out_dtype)
    ids, order = sort_by_id(ids, lax.iota(np.int32, count), num_segments)
    return sum_sorted(data, order, ids, num_segments).astype(out_dtype)


def sort_by_id(ids: jax.Array, values: jax.Array, largest: int) -> tuple[jax.Array, jax.Array]:
    """Returns `ids`, which lie in [0, largest], and `values`, both stably sorted by id."""
    # A GPU sorts by radix, in one pass for each byte of the key.
    key_dtype = ids.dtype if is_symbolic_dim(largest) else np.min_scalar_type(largest)
    keys, values = lax.sort((ids.astype(key_dtype), values), num_keys=1, is_stable=True)
    return keys.astype(ids.dtype), values


def sum_sorted(
    rows: jax.Array, order: jax.Array | None, ids: jax.Array, num_segments: int
) -> jax.Array:
    """Sums `rows[order]`, or else `rows`, by sorted `ids`. Narrow floats give float32."""
    count = rows.shape[0]
    position = lax.iota(np.int32, count)
    neighbours = jnp.pad(ids, 1, constant_values=-1)
    zeros = jnp.zeros(num_segments, np.int32)
    kept = ids < num_segments
    start = set_where(zeros, kept & (ids != neighbours[:-2]), ids, position)
    end = set_where(zeros, kept & (ids != neighbours[2:]), ids, position + 1)

    segments = _Runs(start, end - start)
    owners = _Runs(*(x.at[ids].get(mode="fill", fill_value=0) for x in segments))
    return _sum_runs(rows, order, segments, owners, _MAX_ROWS if is_symbolic_dim(count) else count)


def set_where(
    table: jax.Array, condition: jax.Array, index: jax.Array, values: jax.Array
) -> jax.Array:
    """Sets `table[index] = values` where `condition` holds, for which the indices must differ."""
    # The others aim out of range, each at its own index, so that none repeats.
    index = jnp.where(condition, index, ~lax.iota(index.dtype, index.shape[0]))
    return table.at[index].set(
        values, mode="drop", unique_indices=True, wrap_negative_indices=False
    )


def _sum_runs(
    rows: jax.Array, order: jax.Array | None, wanted: _Runs, owners: _Runs, longest: int
) -> jax.Array:
    """Sums the `wanted` runs, none over `longest`. `owners` gives the run around each position."""
    count, num_wanted = rows.shape[0], wanted.start.shape[0]
    mean = 0 if is_symbolic_dim(count) or is_symbolic_dim(num_wanted) else count // num_wanted
    # Large blocks keep the next table small, but every tail costs as many loads as the longest, and
    # they are slow to compile. So they serve only long runs, and only in the first, largest table.
    block = 8 if order is None or mean < 16 else 16 if mean < 32 else 32
    if longest <= block:
        return _add_rows(rows, order, wanted, longest)

    tail = wanted.length & (block - 1)
    total = _add_rows(rows, order, _Runs(wanted.start + wanted.length - tail, tail), block - 1)

    # If slot s holds a block at all, that block covers the position s * block + block - 1.
    slot = lax.iota(np.int32, (count - 1) // block + 1)
    owners = _Runs(*(x.at[slot * block + (block - 1)].get(mode="clip") for x in owners))
    above = owners.in_blocks(block)
    rank = slot - above.start
    length = (rank < above.length).astype(np.int32) * block
    blocks = _add_rows(rows, order, _Runs(owners.start + rank * block, length), block)
    # Fused into the next level, these sums would leave a few threads with a thousand loads each.
    blocks = lax.optimization_barrier(blocks)

    wanted, longest = wanted.in_blocks(block), longest // block
    if mean >= block:
        return total + _sum_runs(blocks, None, wanted, above, longest)
    # There are fewer slots than runs, so each run's blocks are summed in its first slot.
    firsts = _Runs(slot, jnp.where(rank == 0, above.length, 0))
    return total + _add_rows(_sum_runs(blocks, None, firsts, above, longest), None, wanted, 1)


def _add_rows(rows: jax.Array, order: jax.Array | None, runs: _Runs, limit: int) -> jax.Array:
    """Adds up the first `limit` rows of each run, from left to right."""

    def load(step: ArrayLike) -> jax.Array:
        used = runs.length > step
        # Runs that have ended all load one row, which stays in the cache.
        index = jnp.where(used, runs.start + step, 0)
        row = _take(rows, index if order is None else _take(order, index))
        return jnp.where(used[:, None], row.astype(_sum_dtype(rows)), 0)

    def add_row(step: jax.Array, total: jax.Array) -> jax.Array:
        return total + load(step)

    if limit == 1:  # JAX would not unroll a loop of one step.
        return load(0)
    # Inside `shard_map`, these zeros must vary over the same axes as the rows.
    zeros = jnp.zeros_like(load(0))

    def add_all(unroll: bool) -> jax.Array:
        return lax.fori_loop(np.int32(0), np.int32(limit), add_row, zeros, unroll=unroll)

    # XLA fuses the unrolled gathers into one kernel, but not for a CPU: there they would add up to
    # a second copy of the rows.
    return lax.platform_dependent(cpu=lambda: add_all(False), default=lambda: add_all(True))


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _sum_dtype(x: jax.Array) -> DTypeLike:
    return np.float32 if jnp.issubdtype(x.dtype, jnp.floating) and x.itemsize < 4 else x.dtype
