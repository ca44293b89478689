"""Sums runs of rows in plain JAX, in an order that is spelled out.

The positions are cut into chunks of one length. A run's sum is its part of the chunk that it starts
in, plus what it carries into later chunks. The carries form a much shorter table, with a row for
each chunk, in which a run is again a run. That table is cut once more if it is large, and is then
folded by a loop. Unrolled, that would save a GPU a copy in each pass, but take a third longer to
compile.

Each row is read once, by a gather that XLA fuses into the additions. No float scatter-add or
reduction is left for a compiler to order.
"""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

# Gives the rows at some positions, in the dtype of the sums, with zeros where a mask is False.
Load = Callable[[jax.Array, jax.Array], jax.Array]

# Long chunks keep the carries few, but every run costs a chunk's loads, which are slow to compile.
_CHUNK, _LONG_CHUNK = 8, 16
# Every pass of the fold rewrites its whole table, which costs little only while that is small.
_MOST_ELEMENTS_TO_FOLD = 1 << 18


def take(x: jax.Array, index: jax.Array) -> jax.Array:
    """Returns the rows of `x` at a vector of indices, each moved into range if it is not."""
    numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim)), (0,), (0,))
    index = lax.expand_dims(index, [1])
    # XLA's gather clamps by definition, so the "clip" mode would only do it twice.
    return lax.gather(x, index, numbers, (1, *x.shape[1:]), mode="promise_in_bounds")


def where_rows(condition: jax.Array, rows: jax.Array, other: float = 0) -> jax.Array:
    """Replaces the rows for which `condition` fails."""
    condition = lax.broadcast_in_dim(condition, rows.shape, [0])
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
    # Loads that are not used all read one row, which stays in the cache.
    return lambda position, used: where_rows(used, take(table, where_rows(used, position)))


def bag_ids(num_bags: int, size: int) -> jax.Array:
    """Returns each position's bag."""
    return lax.broadcasted_iota(np.int32, (num_bags, size), 0).ravel()


def sum_bags(load: Load, num_bags: int, size: int) -> jax.Array:
    """Sums each `size` positions in turn."""
    if is_symbolic_dim(size):
        return sum_sorted(load, bag_ids(num_bags, size), num_bags)  # type: ignore[arg-type]
    pieces = -(-size // _LONG_CHUNK)
    length = -(-size // pieces)
    bag, piece = (lax.broadcasted_iota(np.int32, (num_bags, pieces), i).ravel() for i in (0, 1))

    def row(step: ArrayLike) -> jax.Array:
        offset = piece * length + step
        return load(bag * size + offset, offset < size)

    sums = _add_up(row, length)
    return sums if pieces == 1 else sum_bags(load_from(sums), num_bags, pieces)


def sum_sorted(load: Load, ids: jax.Array, num_segments: int) -> jax.Array:
    """Sums the positions by their sorted `ids`, dropping those whose id is `num_segments`."""
    zeros = lax.full_like(ids, 0, np.int32, (num_segments,))
    starts = set_where(zeros, _is_first(ids), ids, lax.iota(np.int32, ids.shape[0]))
    return _sum_runs(load, ids, lax.iota(ids.dtype, num_segments), starts, dropped=num_segments)


def _is_first(ids: jax.Array) -> jax.Array:
    return ids != lax.pad(ids, np.array(-1, ids.dtype), [(1, -1, 0)])


def _sum_runs(
    load: Load, ids: jax.Array, wanted: jax.Array, starts: jax.Array, dropped: int | None = None
) -> jax.Array:
    """Sums the run of each `wanted` id, which begins at its place in `starts` unless it is empty.

    Only the first level is told the id of `dropped` rows, which it does not read.
    """
    is_first_level = dropped is not None
    count, num_wanted = ids.shape[0], wanted.shape[0]
    mean = 0 if is_symbolic_dim(count) or is_symbolic_dim(num_wanted) else count // num_wanted
    length = _LONG_CHUNK if is_first_level and mean >= 2 * _LONG_CHUNK else _CHUNK

    def sum_in_chunks(chunks: jax.Array, wanted: jax.Array, steps: int = length) -> jax.Array:
        def row(step: ArrayLike) -> jax.Array:
            position = chunks * length + step
            return load(position, (position < count) & (take(ids, position) == wanted))

        return _add_up(row, steps)

    first_chunks = lax.div(starts, np.int32(length))
    if not is_symbolic_dim(count) and count <= length:
        return sum_in_chunks(first_chunks, wanted, count)
    total = sum_in_chunks(first_chunks, wanted)

    # A chunk's carry is what the next chunk holds of its last run.
    chunks = lax.iota(np.int32, (count - 1) // length + 1)
    last_ids = take(ids, chunks * length + (length - 1))
    carried = last_ids if dropped is None else where_rows(last_ids < dropped, last_ids, -1)
    carries = sum_in_chunks(chunks + 1, carried)

    size = math.prod(carries.shape)
    if not is_first_level or (not is_symbolic_dim(size) and size <= _MOST_ELEMENTS_TO_FOLD):
        sums = _fold(carries, last_ids)
    elif mean >= length:
        return total + _sum_runs(load_from(carries), last_ids, wanted, first_chunks)
    else:
        # There are fewer chunks than runs, so each run's carries are summed in its first chunk.
        firsts = where_rows(_is_first(last_ids), last_ids, -1)
        sums = _sum_runs(load_from(carries), last_ids, firsts, chunks)
    return total + load_from(sums)(first_chunks, take(last_ids, first_chunks) == wanted)


def _fold(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Gives each row the sum of its run from there on. Every pass reaches `_CHUNK` times as far."""
    count = ids.shape[0]

    def one_pass(level: jax.Array, table: jax.Array) -> jax.Array:
        load, stride = load_from(table), 1 << (level.astype(np.int32) * (_CHUNK.bit_length() - 1))

        def row(step: ArrayLike) -> jax.Array:
            position = lax.iota(np.int32, count) + step * stride
            return load(position, (position < count) & (take(ids, position) == ids))

        return _add_up(row, _CHUNK)

    # After two levels, no table is longer than this.
    longest = 2**25 if is_symbolic_dim(count) else count
    passes = next(n for n in itertools.count() if _CHUNK**n >= longest)
    return lax.fori_loop(0, passes, one_pass, table)


def _add_up(row: Callable[[ArrayLike], jax.Array], steps: int) -> jax.Array:
    """Returns `row(0) + row(1) + ...`, added from left to right."""
    if steps == 1:  # JAX would not unroll a loop of one step.
        return row(0)

    def add_row(step: jax.Array, total: jax.Array) -> jax.Array:
        return total + row(step.astype(np.int32))

    # Inside `shard_map`, these zeros must vary over the same axes as the rows.
    add_all = functools.partial(lax.fori_loop, 0, steps, add_row, lax.full_like(row(0), 0))
    # XLA fuses the unrolled gathers into one kernel, but not for a CPU: there they would add up to
    # a second copy of the rows.
    return lax.platform_dependent(cpu=add_all, default=functools.partial(add_all, unroll=True))
