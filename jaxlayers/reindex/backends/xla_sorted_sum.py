"""Sums rows by sorted ids in plain JAX, adding in the same order in every run.

In sorted order, the positions that share an id form a *run*. Runs have any length, but a compiled
program needs arrays and loops of fixed lengths, and a GPU needs equal work for its threads however
skewed the lengths are. So each run is cut into *pieces* of a fixed length, counted from its start:

1. Every piece but the first of its run is summed into a table of *partial sums*. The piece that
   starts at position p gets the row p // length, which no other such piece can get.
2. A run's rows in that table lie side by side, so they are summed in the same way. When the table
   is small, or at the second level, `_fold` finishes it in a few passes.
3. Each run sums its first piece, and adds the result of step 2.

With pieces of 3, the ids [0 0 1 1 1 1 1 1 1] and the rows a to i, run 0 has the piece a + b, and
run 1 has c + d + e, f + g + h and i. The last two start at positions 5 and 8, so the partial sums
are [0, f + g + h, i], and run 1 adds rows 1 and 2 of them to its first piece.

Each level is one kernel on a GPU, in which neighbouring threads read neighbouring columns. Each row
is read once, by a gather that XLA fuses into the additions. No floating scatter-add or `reduce` is
used, so neither a race nor autotuning can change the order. The same steps find maxima, given
another `Monoid`.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim

from jaxlayers import compat

# Takes positions and a mask. Gives the rows at those positions in the dtype of the sums, with the
# monoid's identity (for a sum, zero) where the mask is False.
Load = Callable[[jax.Array, jax.Array], jax.Array]

# The most rows that are summed as one piece, and the same for rows of partial sums. Longer pieces
# leave fewer partial sums. But even an id with a single row executes the loads of a whole piece,
# and each load adds to the compile time.
_LONGEST_PIECE, _PIECE_OF_PARTIAL_SUMS = 24, 16
# A GPU adds a piece in groups of this many rows. XLA unrolls such a group, and gives each thread 16
# bytes of every row. For a longer group, XLA keeps a loop and loads single elements.
_GROUP = 8
# The largest table of partial sums that goes straight to `_fold`, each of whose passes rewrites the
# whole table.
_MOST_ELEMENTS_TO_FOLD = 1 << 18


class Monoid(NamedTuple):
    """An associative operation on two arrays, and the value that leaves the other operand as is."""

    combine: Callable[[jax.Array, jax.Array], jax.Array]
    identity: float


SUM = Monoid(lax.add, 0)


class Runs(NamedTuple):
    """The id of each position, and for each id the first position and the length of its run."""

    ids: jax.Array
    starts: jax.Array
    lengths: jax.Array


def take(x: jax.Array, index: jax.Array) -> jax.Array:
    """Returns the rows of `x` at a vector of indices, each clamped into range."""
    numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim)), (0,), (0,))
    index = lax.expand_dims(index, [1])
    # XLA's gather clamps by definition, so the "clip" mode would only do it twice.
    return lax.gather(x, index, numbers, (1, *x.shape[1:]), mode="promise_in_bounds")


@functools.partial(jax.jit, static_argnums=(2, 3))
def take_and_broadcast(
    x: jax.Array, index: jax.Array, shape: tuple[int, ...], axes: tuple[int, ...]
) -> jax.Array:
    """Returns `lax.broadcast_in_dim(take(x, index), shape, axes)`, in a form that XLA fuses."""

    def broadcast_last() -> jax.Array:
        return lax.broadcast_in_dim(take(x, index), shape, axes)

    def broadcast_first() -> jax.Array:
        # XLA's GPU compiler would store what a broadcast reads, in a kernel and an array of its
        # own. A broadcast that a gather reads is fused, and so is whatever computes the index.
        return take(lax.broadcast_in_dim(x, (x.shape[0], *shape[1:]), axes), index)

    return lax.platform_dependent(
        cuda=broadcast_first, rocm=broadcast_first, default=broadcast_last
    )


def where_rows(condition: jax.Array, rows: jax.Array, other: float = 0) -> jax.Array:
    """Replaces the rows for which `condition` is False by `other`."""
    if rows.ndim > 1:
        # This only broadcasts the condition, in the way that a GPU's compiler fuses.
        bits = lax.iota(np.int32, 2)
        condition = take_and_broadcast(bits, condition.astype(np.int32), rows.shape, (0,)) != 0
    return lax.select(condition, rows, lax.full_like(rows, other))


def set_where(
    table: jax.Array, condition: jax.Array, index: jax.Array, values: jax.Array
) -> jax.Array:
    """Sets `table[index] = values` where `condition` holds. Those indices must be distinct."""
    # Where `condition` is false, the index becomes a distinct negative number. The scatter drops
    # those values, and the promise of unique indices still holds.
    index = lax.select(condition, index, ~lax.iota(index.dtype, index.shape[0]))
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, table.ndim)), (0,), (0,))
    index = lax.expand_dims(index, [1])
    return lax.scatter(table, index, values, numbers, unique_indices=True, mode="drop")


def load_from(table: jax.Array, identity: float = 0) -> Load:
    """Returns a `Load` that reads from a table of partial sums."""
    # The barrier makes XLA store these sums. If it fused them into the next level instead, a few
    # threads would be left with a thousand loads each.
    table = lax.optimization_barrier(table)
    # Loads whose result is not used all read one row, which stays in the cache.
    return lambda at, used: where_rows(used, take(table, where_rows(used, at)), identity)


def bag_ids(num_bags: int, size: int) -> jax.Array:
    """Returns the bag of each position, for bags of `size` consecutive positions."""
    return lax.broadcasted_iota(np.int32, (num_bags, size), 0).ravel()


def sum_bags(load: Load, num_bags: int, size: int, monoid: Monoid = SUM) -> jax.Array:
    """Sums bags of `size` consecutive positions. Long bags are summed in pieces first."""
    if is_symbolic_dim(size):
        return sum_sorted(load, bag_ids(num_bags, size), num_bags, monoid)  # type: ignore[arg-type]
    pieces = -(-size // _LONGEST_PIECE)
    length = -(-size // pieces)
    bag, piece = (lax.broadcasted_iota(np.int32, (num_bags, pieces), i).ravel() for i in (0, 1))
    sums = _sum_pieces(load, bag * size + piece * length, size - piece * length, length, monoid)
    if pieces == 1:
        return sums
    return sum_bags(load_from(sums, monoid.identity), num_bags, pieces, monoid)


def sum_sorted(load: Load, ids: jax.Array, num_segments: int, monoid: Monoid = SUM) -> jax.Array:
    """Sums the positions by their sorted `ids`, dropping those whose id is `num_segments`."""
    runs = _find_runs(ids, num_segments)
    width = math.prod(jax.eval_shape(lambda: load(runs.starts, runs.lengths > 0)).shape[1:])
    length = _piece_length(ids.shape[0], num_segments, width)
    return _sum_runs(load, runs, length, monoid, is_last_level=False)


def _piece_length(count: int, num_segments: int, width: int) -> int:
    """Returns how many rows to sum as one piece: few, but enough to keep partial sums small."""
    # The partial sums of narrow rows take no more memory than the ids do.
    if any(map(is_symbolic_dim, (count, num_segments, width))) or width <= _GROUP:
        return _GROUP
    # If a piece is twice as long as the mean segment, the partial sums take at most half the memory
    # of the result.
    return min(_GROUP * -(-2 * count // (_GROUP * num_segments)), _LONGEST_PIECE)


def _find_runs(ids: jax.Array, num_segments: int) -> Runs:
    """Finds the run of each id in one scatter. An id with no run gets the length 0."""
    shape, outside = (2, ids.shape[0]), np.array(-1, ids.dtype)
    # Row 0 of these arrays is about the starts of runs, and row 1 about their ends.
    side, position = (lax.broadcasted_iota(ids.dtype, shape, axis) for axis in (0, 1))
    neighbours = jnp.stack([lax.pad(ids, outside, [(shift, -shift, 0)]) for shift in (1, -1)])
    ids_twice = lax.broadcast(ids, [2])
    # Each position inside a run gets a negative index of its own, as in `set_where`.
    index = lax.select(ids_twice != neighbours, ids_twice, ~position)
    bounds = lax.full_like(ids, 0, np.int32, (2, num_segments)).at[side, index]
    values = (position + side).astype(np.int32)
    found = bounds.set(values, unique_indices=True, mode="drop", wrap_negative_indices=False)
    return Runs(ids, found[0], found[1] - found[0])


def _sum_runs(
    load: Load, runs: Runs, length: int, monoid: Monoid, is_last_level: bool
) -> jax.Array:
    """Returns the sum of each run, from pieces of `length` positions."""
    ids, starts, lengths = runs
    count, step = ids.shape[0], np.int32(length)
    if not is_symbolic_dim(count) and count <= length:
        return _sum_pieces(load, starts, lengths, count, monoid)
    first_pieces = _sum_pieces(load, starts, lengths, length, monoid)

    # If row r of the partial sums has a piece, that piece belongs to the run at position
    # r * length. A row with no piece is never read, and loads nothing.
    row = lax.iota(np.int32, (count - 1) // length + 1)
    owners = take(ids, row * length)
    start = take(starts, owners)
    piece_start = row * length + lax.rem(start, step)
    remaining = where_rows(piece_start > start, take(lengths, owners) - (piece_start - start))
    partial_sums = _sum_pieces(load, piece_start, remaining, length, monoid)

    rest = Runs(owners, lax.div(starts, step) + 1, lax.div(lengths - 1, step))
    size = math.prod(partial_sums.shape)
    if is_last_level or (not is_symbolic_dim(size) and size <= _MOST_ELEMENTS_TO_FOLD):
        folded = _fold(partial_sums, lax.div(remaining + (step - 1), step), monoid)
        sums = load_from(folded, monoid.identity)(rest.starts, rest.lengths > 0)
    else:
        load = load_from(partial_sums, monoid.identity)
        sums = _sum_runs(load, rest, _PIECE_OF_PARTIAL_SUMS, monoid, is_last_level=True)
    return monoid.combine(first_pieces, sums)


def _fold(table: jax.Array, remaining: jax.Array, monoid: Monoid) -> jax.Array:
    """Replaces each row by the sum of the `remaining` rows from there to the end of its run.

    This is a segmented suffix sum. Before each pass, a row holds the sum of `stride` rows.
    """
    row = lax.iota(np.int32, table.shape[0])
    # Two levels of pieces leave at most 2**24 partial sums of 2**31 positions. Row 0 has no piece.
    longest = 2**24 if is_symbolic_dim(table.shape[0]) else len(table) - 1
    stride = 1
    while stride < longest:
        length = min(-(-longest // stride), _LONGEST_PIECE)
        load = load_from(table, monoid.identity)
        table = _sum_pieces(load, row, remaining, length, monoid, stride)
        stride *= length
    return table


def _number_slots(pieces: int, length: int) -> tuple[jax.Array, jax.Array]:
    """Returns the piece of each of `pieces * length` slots, and the slot's place in that piece."""
    if is_symbolic_dim(pieces) or pieces * length >= 2**31:
        piece, place = (lax.broadcasted_iota(np.int32, (pieces, length), i) for i in (0, 1))
        return piece.ravel(), place.ravel()
    # This gives the same numbers where int32 can count the slots. Given the form above, XLA's GPU
    # compiler stores a mask of the used slots, which costs a kernel and a byte for each slot.
    slot = lax.iota(np.int32, pieces * length)
    return lax.div(slot, np.int32(length)), lax.rem(slot, np.int32(length))


def _sum_pieces(
    load: Load,
    starts: jax.Array,
    remaining: jax.Array,
    length: int,
    monoid: Monoid,
    stride: int = 1,
) -> jax.Array:
    """Sums, from each start, `length` rows that lie `stride` apart, but none past `remaining`."""

    def in_one_kernel() -> jax.Array:
        # XLA's GPU compiler fuses the gather into the additions, so these rows are never stored.
        groups = -(-length // _GROUP)
        size = -(-length // groups)
        piece, place = _number_slots(starts.shape[0], groups * size)
        offset = place * stride
        limit = take(remaining, piece)
        if groups * size > length:
            limit = lax.min(limit, np.int32(length * stride))
        rows = load(take(starts, piece) + offset, offset < limit)
        for count in (size, groups):
            rows = compat.reduce_groups_in_order(rows, count, *monoid)
        return rows

    def in_a_loop() -> jax.Array:
        # On other platforms XLA would store all the gathered rows. So this loop gathers only one
        # row of each piece in each step.
        def add_row(step: jax.Array, total: jax.Array) -> jax.Array:
            offset = step.astype(np.int32) * stride
            return monoid.combine(total, load(starts + offset, offset < remaining))

        # Inside `shard_map`, the initial value must vary over the same axes as the rows.
        initial = lax.full_like(load(starts, remaining > 0), monoid.identity)
        return lax.fori_loop(0, length, add_row, initial)

    return lax.platform_dependent(cuda=in_one_kernel, rocm=in_one_kernel, default=in_a_loop)
