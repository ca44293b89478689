"""Sums rows by sorted ids in plain JAX, with the order of every addition spelled out.

In sorted order, the positions that share an id form a *run*. Runs have any length, but a compiled
program needs loops of a fixed length. So the positions are cut into *chunks* of equal length, and:

1. Each run sums its rows in the chunk where it starts.
2. Each chunk computes its *carry*: the sum of the rows in the next chunk that continue its last
run. 3. Each run adds the carries that belong to it.

With chunks of 3, the ids [0 0 1 | 1 1 1 | 1 2 2] and the rows a to i, step 1 gives a + b, c and
h + i. The carries are d + e + f and g, and both belong to run 1.

Step 3 is the same problem on a much shorter table, which has one row for each chunk. If that table
is large, it is cut into chunks once more. The carries that remain are summed by `_fold`, a loop of
a few passes. Unrolling that loop would save a GPU one copy in each pass, but take a third longer to
compile.

Each row is read once, by a gather that XLA fuses into the additions. No floating scatter-add or
reduction is used, so the compiler has no order to choose.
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

# Takes positions and a mask. Gives the rows at those positions in the dtype of the sums, with zeros
# where the mask is False.
Load = Callable[[jax.Array, jax.Array], jax.Array]

# Long chunks give fewer carries. But every run, however short, loads a whole chunk's worth of rows,
# and each of those loads adds to the time to compile.
_CHUNK, _LONG_CHUNK = 8, 16
# Every pass of the fold rewrites its whole table, which costs little only while that is small.
_MOST_ELEMENTS_TO_FOLD = 1 << 18


def take(x: jax.Array, index: jax.Array) -> jax.Array:
    """Returns the rows of `x` at a vector of indices, each clamped into range."""
    numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim)), (0,), (0,))
    index = lax.expand_dims(index, [1])
    # XLA's gather clamps by definition, so the "clip" mode would only do it twice.
    return lax.gather(x, index, numbers, (1, *x.shape[1:]), mode="promise_in_bounds")


def where_rows(condition: jax.Array, rows: jax.Array, other: float = 0) -> jax.Array:
    """Replaces the rows for which `condition` is False by `other`."""
    condition = lax.broadcast_in_dim(condition, rows.shape, [0])
    return lax.select(condition, rows, lax.full_like(rows, other))


def set_where(
    table: jax.Array, condition: jax.Array, index: jax.Array, values: jax.Array
) -> jax.Array:
    """Sets `table[index] = values` where `condition` holds. Those indices must be distinct."""
    # Each other value gets a negative index of its own, which is dropped, so all indices are
    # unique.
    index = lax.select(condition, index, ~lax.iota(index.dtype, index.shape[0]))
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, table.ndim)), (0,), (0,))
    index = lax.expand_dims(index, [1])
    return lax.scatter(table, index, values, numbers, unique_indices=True, mode="drop")


def load_from(table: jax.Array) -> Load:
    """Returns a `Load` that reads from a table of partial sums."""
    # The barrier makes XLA store these sums. If it fused them into the next level instead, a few
    # threads would be left with a thousand loads each.
    table = lax.optimization_barrier(table)
    # Loads whose result is not used all read one row, which stays in the cache.
    return lambda position, used: where_rows(used, take(table, where_rows(used, position)))


def bag_ids(num_bags: int, size: int) -> jax.Array:
    """Returns the bag of each position, for bags of `size` consecutive positions."""
    return lax.broadcasted_iota(np.int32, (num_bags, size), 0).ravel()


def sum_bags(load: Load, num_bags: int, size: int) -> jax.Array:
    """Sums bags of `size` consecutive positions. Long bags are summed in pieces first."""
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
    """Returns which positions start a run."""
    return ids != lax.pad(ids, np.array(-1, ids.dtype), [(1, -1, 0)])


def _sum_runs(
    load: Load, ids: jax.Array, wanted: jax.Array, starts: jax.Array, dropped: int | None = None
) -> jax.Array:
    """Returns the sum of the run of each `wanted` id, or zeros if that id has no run.

    Args:
        load: Reads the rows.
        ids: The sorted id of each position.
        wanted: The ids whose sums are returned.
        starts: The first position of each wanted run. It may be anything for an id with no run.
        dropped: The id of the rows that must not be read. It is None when the rows are carries.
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

    # A chunk's carry is the sum of the rows in the next chunk that continue its last run.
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
        # There are fewer chunks than runs, so it is cheaper to compute a sum for each chunk than
        # for each run. A run's carries are summed into the row of the chunk where the run starts.
        firsts = where_rows(_is_first(last_ids), last_ids, -1)
        sums = _sum_runs(load_from(carries), last_ids, firsts, chunks)
    return total + load_from(sums)(first_chunks, take(last_ids, first_chunks) == wanted)


def _fold(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Replaces each row by the sum of the rows from there to the end of its run.

    This is a segmented suffix sum: after pass p, a row holds the sum of up to `_CHUNK ** p` rows.
    """
    count = ids.shape[0]

    def one_pass(level: jax.Array, table: jax.Array) -> jax.Array:
        load, stride = load_from(table), 1 << (level.astype(np.int32) * (_CHUNK.bit_length() - 1))

        def row(step: ArrayLike) -> jax.Array:
            position = lax.iota(np.int32, count) + step * stride
            return load(position, (position < count) & (take(ids, position) == ids))

        return _add_up(row, _CHUNK)

    # Two levels of chunks leave at most 2**25 carries of 2**31 positions.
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
    # On an accelerator, XLA fuses the unrolled gathers into one kernel. On a CPU it would store the
    # result of each gather, which in all is a second copy of the rows, so there the loop stays.
    return lax.platform_dependent(cpu=add_all, default=functools.partial(add_all, unroll=True))
