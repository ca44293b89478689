"""Sums runs of rows in plain JAX, in an order that is spelled out.

A run is cut into whole blocks of one size and a shorter tail. The block sums form a much shorter
table, in which each run is again a run. That table is cut once more if it is large, and is then
folded by a loop, which keeps the program short and so quick to compile.

Each row is read once, by a gather that XLA fuses into the additions. No float scatter-add or
reduction is left for a compiler to order. Rows are `[outer, n, heads, width]` throughout.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

# Gives the rows at some positions, in the dtype of the sums, and zeros for the position -1.
Load = Callable[[jax.Array], jax.Array]

_RADIX = 8
# Every pass of the fold rewrites its whole table, which is cheap while that stays in a cache.
_MOST_ELEMENTS_TO_FOLD = 1 << 20
_LONGEST_PIECE_OF_A_BAG = 16


class _Runs(NamedTuple):
    """Ranges of positions."""

    start: jax.Array
    length: jax.Array

    def in_blocks(self, block: int) -> "_Runs":
        """Returns where each run's blocks lie in the table of block sums.

        The block that starts at position p has slot p // block. Blocks do not overlap, so no two
        share a slot, and the slots need no counting out.
        """
        return _Runs(*(lax.div(x, np.int32(block)) for x in self))


def take(x: jax.Array, index: jax.Array, axis: int = 0) -> jax.Array:
    """Returns the slices of `x` at a vector of indices, each moved into range if it is not."""
    others = tuple(i for i in range(x.ndim) if i != axis)
    numbers = lax.GatherDimensionNumbers(others, (axis,), (axis,))
    sizes = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    # XLA's gather clamps by definition, so the "clip" mode would only do it twice.
    return lax.gather(x, lax.expand_dims(index, [1]), numbers, sizes, mode="promise_in_bounds")


def where_rows(condition: jax.Array, rows: jax.Array, other: float = 0) -> jax.Array:
    """Replaces the rows for which `condition` fails."""
    condition = lax.broadcast_in_dim(condition, rows.shape, [1])
    return lax.select(condition, rows, lax.full_like(rows, other))


def set_where(
    table: jax.Array, condition: jax.Array, index: jax.Array, values: jax.Array
) -> jax.Array:
    """Sets `table[index] = values` where `condition` holds, for which the indices must differ."""
    # The others aim out of range, each at its own index, so that none repeats.
    index = lax.select(condition, index, ~lax.iota(index.dtype, index.shape[0]))
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, table.ndim)), (0,), (0,))
    index = lax.expand_dims(index, [1])
    return lax.scatter(table, index, values, numbers, unique_indices=True, mode="drop")


def load_from(table: jax.Array) -> Load:
    """Returns the loader of a table of partial sums."""
    # Fused into the next level, these sums would leave a few threads with a thousand loads each.
    table = lax.optimization_barrier(table)
    return lambda position: where_rows(position >= 0, take(table, position, 1))


def sum_bags(load: Load, num_bags: int, size: int) -> jax.Array:
    """Sums each `size` positions in turn."""
    if is_symbolic_dim(size):
        ids = lax.broadcasted_iota(np.int32, (num_bags, size), 0)
        return sum_sorted(load, ids.ravel(), num_bags)
    pieces = -(-size // _LONGEST_PIECE_OF_A_BAG)
    length = -(-size // pieces)
    bag, piece = (lax.broadcasted_iota(np.int32, (num_bags, pieces), i).ravel() for i in (0, 1))
    sums = _add_rows(load, _Runs(bag * size + piece * length, size - piece * length), length)
    return sums if pieces == 1 else sum_bags(load_from(sums), num_bags, pieces)


def sum_sorted(load: Load, ids: jax.Array, num_segments: int) -> jax.Array:
    """Sums the positions by their sorted `ids`, dropping those whose id is out of range."""
    position = lax.iota(np.int32, ids.shape[0])
    neighbours = lax.pad(ids, np.array(-1, ids.dtype), [(1, 1, 0)])
    zeros = lax.full_like(ids, 0, np.int32, (num_segments,))
    kept = (ids >= 0) & (ids < num_segments)
    start = set_where(zeros, kept & (ids != neighbours[:-2]), ids, position)
    end = set_where(zeros, kept & (ids != neighbours[2:]), ids, position + 1)
    segments = _Runs(start, end - start)
    owners = _Runs(take(start, ids), take(segments.length, ids) * kept.astype(np.int32))
    return _sum_runs(load, segments, owners, is_first_level=True)


def _sum_runs(load: Load, wanted: _Runs, owners: _Runs, *, is_first_level: bool) -> jax.Array:
    """Sums the `wanted` runs. `owners` gives the run around each position."""
    count, num_wanted = owners.start.shape[0], wanted.start.shape[0]
    mean = 0 if is_symbolic_dim(count) or is_symbolic_dim(num_wanted) else count // num_wanted
    # Large blocks keep the next table small, but every tail costs as many loads as the longest, and
    # they are slow to compile. So they serve only long runs, and only in the first, largest table.
    block = 16 if is_first_level and mean >= 16 else _RADIX
    if not is_symbolic_dim(count) and count <= block:
        return _add_rows(load, wanted, count)

    tail = wanted.length & (block - 1)
    total = _add_rows(load, _Runs(wanted.start + wanted.length - tail, tail), block - 1)

    # If slot s holds a block at all, that block covers the position s * block + block - 1.
    slot = lax.iota(np.int32, (count - 1) // block + 1)
    owners = _Runs(*(take(x, slot * block + (block - 1)) for x in owners))
    above = owners.in_blocks(block)
    rank = slot - above.start
    length = (rank < above.length).astype(np.int32) * block
    blocks = _add_rows(load, _Runs(owners.start + rank * block, length), block)

    wanted, size = wanted.in_blocks(block), math.prod(blocks.shape)
    if not is_first_level or (not is_symbolic_dim(size) and size <= _MOST_ELEMENTS_TO_FOLD):
        sums = _fold(blocks, rank, above.length)
    elif mean >= block:
        return total + _sum_runs(load_from(blocks), wanted, above, is_first_level=False)
    else:
        # There are fewer slots than runs, so each run's blocks are summed in its first slot.
        firsts = _Runs(slot, above.length * (rank == 0).astype(np.int32))
        sums = _sum_runs(load_from(blocks), firsts, above, is_first_level=False)
    return total + _add_rows(load_from(sums), wanted, 1)


def _fold(table: jax.Array, rank: jax.Array, length: jax.Array) -> jax.Array:
    """Sums each run into its first row, given each row's `rank` in a run of `length` rows."""
    slots = table.shape[1]

    def one_pass(level: jax.Array, table: jax.Array) -> jax.Array:
        stride = 1 << (level.astype(np.int32) * (_RADIX.bit_length() - 1))
        leads = (rank & (stride * _RADIX - 1)) == 0
        left = lax.div(length - rank + stride - 1, stride) * leads.astype(np.int32)
        return _add_rows(load_from(table), _Runs(lax.iota(np.int32, slots), left), _RADIX, stride)

    longest = 2**28 if is_symbolic_dim(slots) else slots
    passes = next(n for n in itertools.count() if _RADIX**n >= longest)
    return lax.fori_loop(np.int32(0), np.int32(passes), one_pass, table)


def _add_rows(load: Load, runs: _Runs, limit: int, stride: ArrayLike = 1) -> jax.Array:
    """Adds up the first `limit` rows of each run, from left to right."""

    def row(step: ArrayLike) -> jax.Array:
        # Runs that have ended all load one row, which stays in the cache.
        position = runs.start + step * stride
        return load(lax.select(runs.length > step, position, lax.full_like(position, -1)))

    def add_row(step: jax.Array, total: jax.Array) -> jax.Array:
        return total + row(step)

    if limit == 1:  # JAX would not unroll a loop of one step.
        return row(0)
    # Inside `shard_map`, these zeros must vary over the same axes as the rows.
    zeros = lax.full_like(row(0), 0)
    add_all = functools.partial(lax.fori_loop, np.int32(0), np.int32(limit), add_row, zeros)
    # XLA fuses the unrolled gathers into one kernel, but not for a CPU: there they would add up to
    # a second copy of the rows.
    return lax.platform_dependent(cpu=add_all, default=functools.partial(add_all, unroll=True))
