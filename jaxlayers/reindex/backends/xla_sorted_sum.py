"""Sums rows by sorted ids in plain JAX, always adding in the same order.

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

Each round of summing pieces (a *level*) is one kernel on a GPU, in which neighbouring threads read
neighbouring columns. Each row is read once, by a gather that XLA fuses into the additions. No
floating scatter-add or `reduce` is used, so neither a race nor autotuning can change the order. The
same steps find maxima, given another `Monoid`.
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

# A function `load(positions, used)` that returns the rows to be summed at those positions, with
# half precision widened. Where the mask `used` is False, it returns the reduction's identity, which
# is zero for a sum.
Load = Callable[[jax.Array, jax.Array], jax.Array]

# A run of rows with one id is cut into pieces of a fixed length, and each piece is summed. A piece
# has at most `_LONGEST_PIECE` rows. If the pieces' sums are cut into pieces again, those have
# `_PIECE_OF_PARTIAL_SUMS` rows. Longer pieces leave fewer sums to store. But even a run of one row
# executes the loads of a whole piece, and each load adds to the compile time.
_LONGEST_PIECE, _PIECE_OF_PARTIAL_SUMS = 24, 16
# On a GPU, `_sum_pieces` adds consecutive rows in groups of at most this many. XLA unrolls the
# additions of such a group, and each thread loads 16 bytes of every row at once. For a longer
# group, XLA keeps a loop and loads single elements, which is slower.
_GROUP = 8
# A long run of rows with one id is first summed in short stretches, into a table of partial sums.
# If that table has at most this many elements, `_fold` adds up each run's partial sums in a few
# passes. Each pass rewrites the whole table, so a larger table is first shrunk by summing it in
# stretches too, with `_sum_runs`.
_MOST_ELEMENTS_TO_FOLD = 1 << 18


class Monoid(NamedTuple):
    """A reduction: an associative operation and its identity, such as addition and 0."""

    combine: Callable[[jax.Array, jax.Array], jax.Array]
    identity: float


SUM = Monoid(lax.add, 0)


class Runs(NamedTuple):
    """The runs of equal ids in a sorted vector `ids`, with each id's start and length."""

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
        # On a GPU, `x` is broadcast before the gather. If the broadcast came last, XLA would
        # compute the gather in a separate kernel and store its result. In this order, XLA fuses the
        # broadcast, the gather and the computation of `index` into the consumer.
        return take(lax.broadcast_in_dim(x, (x.shape[0], *shape[1:]), axes), index)

    return lax.platform_dependent(
        cuda=broadcast_first, rocm=broadcast_first, default=broadcast_last
    )


def where_rows(condition: jax.Array, rows: jax.Array, other: float = 0) -> jax.Array:
    """Replaces the rows for which `condition` is False by `other`."""
    if rows.ndim > 1:
        # These two lines only broadcast `condition` to the shape of `rows`. They do it by gathering
        # from the table [0, 1], because XLA's GPU compiler fuses that form, whereas it would
        # compute and store the input of a plain broadcast separately.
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
    """Returns `load(at, used)`, which gives `table[at]`, or `identity` where `used` is False."""
    # `table` holds sums of a few rows each, which the caller will sum further. `materialize` makes
    # XLA store them. If XLA fused both rounds of additions into one GPU kernel, a few threads would
    # be left with a thousand loads each.
    table = compat.materialize(table)
    # Where `used` is False, the loaded row is discarded. Those indices become 0, so that they all
    # read one row, which stays in the cache.
    return lambda at, used: where_rows(used, take(table, where_rows(used, at)), identity)


def bag_ids(num_bags: int, size: int) -> jax.Array:
    """Returns each entry's bag. For two bags of three entries, that is [0, 0, 0, 1, 1, 1]."""
    return lax.broadcasted_iota(np.int32, (num_bags, size), 0).ravel()


def sum_bags(load: Load, num_bags: int, size: int, monoid: Monoid = SUM) -> jax.Array:
    """Sums the rows that `load` gives for the entries, in bags of `size` consecutive entries.

    A long bag is cut into shorter pieces, whose sums are then summed in the same way.
    """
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
    """Sums the rows of the entries by segment. `ids` is sorted, and has each entry's segment.

    `load` gives the rows for given indices into `ids`. Entries whose id is `num_segments` are
    dropped.
    """
    runs = _find_runs(ids, num_segments)
    width = math.prod(jax.eval_shape(lambda: load(runs.starts, runs.lengths > 0)).shape[1:])
    length = _piece_length(ids.shape[0], num_segments, width)
    return _sum_runs(load, runs, length, monoid, is_last_level=False)


def _piece_length(count: int, num_segments: int, width: int) -> int:
    """Returns the length of the pieces that each run of rows is cut into for summing.

    A piece costs its full length in loads even if its run is shorter, so short pieces waste less.
    But each piece stores a row of `width` sums, and there are about `count / length` such rows for
    `count` input rows. So the pieces must be long enough to keep that table small.
    """
    # Narrow rows get the shortest length that is used, `_GROUP`. Pieces of that length store
    # `count / _GROUP * width` sums in all, which takes no more elements than the `count` ids do.
    # Symbolic sizes cannot be compared, so they get that length too.
    if any(map(is_symbolic_dim, (count, num_segments, width))) or width <= _GROUP:
        return _GROUP
    # Rows are summed in pieces of twice the mean length of a segment, `count / num_segments`,
    # rounded up to a multiple of `_GROUP` and capped. Below the cap, the table that holds a sum for
    # each piece then has at most half as many rows as there are segments.
    return min(_GROUP * -(-2 * count // (_GROUP * num_segments)), _LONGEST_PIECE)


def _find_runs(ids: jax.Array, num_segments: int) -> Runs:
    """Finds where each id's run starts in the sorted `ids`, and its length, in one scatter.

    An id that does not occur gets the length 0.
    """
    shape, outside = (2, ids.shape[0]), np.array(-1, ids.dtype)
    # The arrays below have the shape `[2, len(ids)]`. Row 0 compares each id with the previous id
    # to find the starts of runs, and row 1 compares it with the next id to find their ends.
    side, position = (lax.broadcasted_iota(ids.dtype, shape, axis) for axis in (0, 1))
    neighbours = jnp.stack([lax.pad(ids, outside, [(shift, -shift, 0)]) for shift in (1, -1)])
    ids_twice = lax.broadcast(ids, [2])
    # Only the first and the last entry of a run write their index into `bounds`, at the run's id.
    # Every other entry gets a distinct negative index, which the scatter drops, so
    # `unique_indices=True` holds.
    index = lax.select(ids_twice != neighbours, ids_twice, ~position)
    bounds = lax.full_like(ids, 0, np.int32, (2, num_segments)).at[side, index]
    values = (position + side).astype(np.int32)
    found = bounds.set(values, unique_indices=True, mode="drop", wrap_negative_indices=False)
    return Runs(ids, found[0], found[1] - found[0])


def _sum_runs(
    load: Load, runs: Runs, length: int, monoid: Monoid, is_last_level: bool
) -> jax.Array:
    """Returns the sum of each run, by cutting it into pieces of `length` consecutive entries.

    Each run's first piece is summed directly. Its later pieces are summed into a table with a row
    for each piece, and that table is then summed by run: by a recursive call if it is large, and by
    the few passes of `_fold` if it is small or `is_last_level` is set.
    """
    ids, starts, lengths = runs
    count, step = ids.shape[0], np.int32(length)
    if not is_symbolic_dim(count) and count <= length:
        return _sum_pieces(load, starts, lengths, count, monoid)
    first_pieces = _sum_pieces(load, starts, lengths, length, monoid)

    # Each run is cut into pieces of `length` entries, counted from its start. The first pieces are
    # summed above. At most one later piece starts in `[r * length, (r + 1) * length)`, and its sum
    # goes into row r of `partial_sums`. That piece's run includes entry `r * length`, so
    # `owners[r]` is the run's id. `remaining[r]` counts the entries from the piece's start to the
    # run's end. If there is no such piece, it is 0 or less, and row r is never read.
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
    """Replaces each row r of `table` by the sum of the rows from r to the end of its run.

    This is a segmented suffix sum, and `remaining[r]` is the number of rows to add for row r. It
    takes a few passes. Before each pass, a row holds the sum of up to `stride` consecutive original
    rows, and the pass multiplies `stride` by up to `_LONGEST_PIECE`.
    """
    row = lax.iota(np.int32, table.shape[0])
    # `longest` bounds how many rows of `table` belong to one id. `_sum_runs`, which builds the
    # table, leaves row 0 unused, hence the `- 1`. If the table's length is symbolic, the bound is
    # 2**24: there are at most 2**31 input rows, and two rounds of summing have shrunk them by a
    # factor of at least 8, and then of 16.
    longest = 2**24 if is_symbolic_dim(table.shape[0]) else len(table) - 1
    stride = 1
    while stride < longest:
        length = min(-(-longest // stride), _LONGEST_PIECE)
        load = load_from(table, monoid.identity)
        table = _sum_pieces(load, row, remaining, length, monoid, stride)
        stride *= length
    return table


def _number_slots(pieces: int, length: int) -> tuple[jax.Array, jax.Array]:
    """Returns `i // length` and `i % length` for each i in `range(pieces * length)`."""
    if is_symbolic_dim(pieces) or pieces * length >= 2**31:
        piece, place = (lax.broadcasted_iota(np.int32, (pieces, length), i) for i in (0, 1))
        return piece.ravel(), place.ravel()
    # One flat iota is preferred to the 2-D iotas above, which are only for sizes that may overflow
    # int32. `_sum_pieces` computes a mask from the results. With 2-D iotas, XLA's GPU compiler
    # stores that mask, which costs a kernel launch and a byte for each element.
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
    """Returns one sum for each of `starts`, of up to `length` rows that lie `stride` apart.

    Sum i adds the rows that `load` gives at `starts[i] + offset`, for each offset 0, `stride`,
    `2 * stride` and so on that is less than `remaining[i]`.
    """

    def in_one_kernel() -> jax.Array:
        # On a GPU, all rows of all the sums are gathered at once. XLA fuses that gather into the
        # additions, so the gathered rows are never stored.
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
        # On platforms other than GPUs, XLA would store all the rows if they were gathered at once.
        # So this loop gathers only one row for each sum in each step.
        def add_row(step: jax.Array, total: jax.Array) -> jax.Array:
            offset = step.astype(np.int32) * stride
            return monoid.combine(total, load(starts + offset, offset < remaining))

        # The loop's initial value is shaped after a loaded row because, inside `shard_map`, it must
        # vary over the same mesh axes as the rows that are added to it.
        initial = lax.full_like(load(starts, remaining > 0), monoid.identity)
        return lax.fori_loop(0, length, add_row, initial)

    return lax.platform_dependent(cuda=in_one_kernel, rocm=in_one_kernel, default=in_a_loop)
