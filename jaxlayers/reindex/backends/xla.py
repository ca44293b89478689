"""The backend in plain JAX, which runs on any platform.

A sum must not be left to XLA's scatter, which on a GPU adds in a different order each time. So the
entries are sorted by target, and `xla_sorted_sum` adds each segment's rows in a fixed order.
Only ids are sorted, never rows. For example, the sources [5, 6, 7] with the targets [1, 0, 1]
become [6, 5, 7] and [0, 1, 1], and the sums are x[6] and x[5] + x[7].

A dot product is summed as a tree of elementwise additions, because a GPU's autotuning may reorder
XLA's own reduction. A maximum is the same in any order, so the entries are never sorted for it. If
floating entries are already grouped by target, `xla_sorted_sum` finds the maximum in the same way
as a sum, and otherwise XLA's scatter does. Every loop in this module has a length that is known
when the program is compiled, because any other loop makes a GPU wait for the host on each trip.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim
from jax.typing import DTypeLike

from jaxlayers import compat
from jaxlayers.reindex.backends import xla_sorted_sum
from jaxlayers.reindex.backends.entries import (
    Entries,
    GatherSum,
    Keys,
    identity,
    in_range,
    sum_dtype,
)
from jaxlayers.reindex.backends.xla_sorted_sum import take, where_rows

# The most entries that are summed in one go, since their positions are int32. The limit is 64 below
# 2**31 because `xla_sorted_sum` reads a fixed number of positions at a time, and so computes some
# positions past the last entry.
_MOST_ENTRIES = 2**31 - 64

# `gather_dot` and `gather_extreme` gather this many elements in one batch, so that temporary memory
# stays small even if XLA stores the gathered rows. On a CPU a batch fits the cache, and on an
# accelerator it is large enough to keep the chip busy. With CUDA a batch can be larger still,
# because XLA fuses the gathers and stores only a dot's partial sums, one for every 16 elements.
_ELEMENTS_ON_A_CPU, _ELEMENTS_WITH_CUDA, _ELEMENTS_ELSEWHERE = 1 << 16, 1 << 30, 1 << 26

# `_sum_last_axis` sums a dot product as a tree, each node of which adds up to this many terms.
_DOT_FAN_IN = 16


def gather_sum(
    x: jax.Array, entries: Entries, num_segments: int, out_dtype: DTypeLike, poison: bool
) -> jax.Array:
    """Sums the weighted rows that the entries link to each segment.

    Args:
        x: `[outer, rows, heads, width]`, of a real floating dtype. Ids point into `rows`, and the
            other three axes hold a row's elements. An entry has one weight for each of the `heads`.
        entries: Their sources are rows of `x`, and their targets are segments.
        num_segments: The number of targets.
        out_dtype: The dtype that the complete sums are rounded to.
        poison: If True, a source id out of range makes its segment NaN. If False, the entry is
            dropped.

    Returns:
        `[outer, num_segments, heads, width]`.
    """
    return _sum(x, entries, num_segments, poison, None).astype(out_dtype)


def sum_ties(x: jax.Array | None, keys: Keys, entries: Entries) -> jax.Array:
    """Sums, for each segment and column, the elements of `x` that lie at ties.

    `keys` holds two tables, such as the data and its segments' maxima. Each entry compares its
    source row of `keys.source` with its target row of `keys.target`. In the columns where they are
    equal, the entry adds its source row of `x` to its target.

    Args:
        x: The terms, in the shape of the source keys. With None, the ties are counted.
        keys: The tables to compare.
        entries: The entries, which must have `sources` and no `weights`.

    Returns:
        An array in the shape of `keys.target`, in the keys' dtype with half precision widened to
        float32.
    """
    terms = jnp.ones_like(keys.source) if x is None else x
    sums = _sum(terms, entries, keys.target.shape[1], False, keys)
    return sums.astype(sum_dtype(keys.source.dtype))


def _sum(
    x: jax.Array, entries: Entries, num_segments: int, poison: bool, keys: Keys | None
) -> jax.Array:
    """Computes `sum_ties` if `keys` is given, and otherwise `gather_sum`, before the final cast."""
    count = entries.length(x)
    if not is_symbolic_dim(count) and count > _MOST_ENTRIES:
        first, second = (
            _sum(*half, num_segments, poison, keys) for half in _halves(x, entries, num_segments)
        )
        return first + second
    return _reduce(x, entries, num_segments, poison, keys, xla_sorted_sum.SUM)


def _reduce(
    x: jax.Array,
    entries: Entries,
    num_segments: int,
    poison: bool,
    keys: Keys | None,
    monoid: xla_sorted_sum.Monoid,
) -> jax.Array:
    """Reduces each segment's rows with `monoid` (a sum, maximum or minimum), in `sum_dtype`."""
    count, is_indexed = entries.length(x), entries.sources is not None
    sources, targets, weights, order = _sort(entries, num_segments)
    rows_at = _row_reader(x)

    # `load` returns the weighted rows at the given positions of the sorted entries, and the
    # reduction's identity where `used` is False. All work on an entry is done inside `load`, so
    # that XLA fuses it into the additions. Anything computed for all entries beforehand could cost
    # a kernel launch and an array of its own.
    def load(position: jax.Array, used: jax.Array) -> jax.Array:
        # Where `used` is False, the row is discarded. Such positions are redirected to position 0,
        # so that they all read one row, which stays in the cache.
        position = where_rows(used, position)
        entry = position if order is None else take(order, position)
        source = entry if sources is None else take(sources, position)
        rows = rows_at(source)
        if weights is not None:
            rows *= xla_sorted_sum.take_and_broadcast(weights, entry, rows.shape, (0, 2))
        if keys is not None:
            bag_size = count // num_segments
            target = position // bag_size if targets is None else take(targets, position)
            ties = _row_reader(keys.source)(source) == _row_reader(keys.target)(target)
            rows = jnp.where(ties, rows, 0)
        if is_indexed and poison:
            rows = where_rows(in_range(source, x.shape[1]), rows, np.nan)
        elif is_indexed:
            used &= in_range(source, x.shape[1])
        return where_rows(used, rows, monoid.identity)

    if targets is None:
        sums = xla_sorted_sum.sum_bags(load, num_segments, count // num_segments, monoid)
    else:
        sums = xla_sorted_sum.sum_sorted(load, targets, num_segments, monoid)
    return sums.swapaxes(0, 1)


def _row_reader(x: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Returns a function that gathers the rows of `x` at given ids, with half precision widened.

    `x` is `[outer, rows, heads, width]`, and the result is `[ids, outer, heads, width]`.
    """
    # `x` is reshaped to a matrix before the gather. If it kept further axes of size 1, each of
    # XLA's loops on a CPU might make its own copy of the table, in another memory layout.
    row_shape = (x.shape[0], *x.shape[2:])
    table = x.swapaxes(0, 1).reshape(x.shape[1], math.prod(row_shape))
    return lambda ids: take(table, ids).reshape(*ids.shape, *row_shape).astype(sum_dtype(x.dtype))


def sum_ascending(
    kernel: GatherSum,
    x: jax.Array,
    entries: Entries,
    num_segments: int,
    out_dtype: DTypeLike,
    poison: bool,
) -> jax.Array:
    """Calls `kernel` so that it sorts nothing, for targets that the caller says are ascending.

    The sums must be right even if the targets do not in fact ascend. So an entry whose target is
    below an earlier target is hidden from the kernel, and added afterwards by XLA's scatter. If the
    targets do ascend, that scatter adds nothing. For the targets [0, 2, 1, 2], the kernel gets
    [0, 2, 2, 2] and skips the third entry.
    """
    if entries.targets is None or any(a is not None for a in (entries.sources, *entries[2:])):
        return kernel(x, entries, num_segments, out_dtype, poison)
    targets = _replace_out_of_range(entries.targets, num_segments, -1)
    highest = lax.cummax(jnp.maximum(targets, 0))
    position, in_order = lax.iota(targets.dtype, targets.shape[0]), targets == highest
    ascending = Entries(jnp.where(in_order, position, -1), highest, order=position)
    sums = kernel(x, ascending, num_segments, sum_dtype(x.dtype), False)
    others = sums.at[:, jnp.where(in_order, -1, targets)]
    sums = others.add(x.astype(sums.dtype), mode="drop", wrap_negative_indices=False)
    return sums.astype(out_dtype)


def _halves(x: jax.Array, entries: Entries, num_segments: int) -> list[tuple[jax.Array, Entries]]:
    """Splits a sum with too many entries for int32 into two pairs of a table and its entries."""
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
    """Returns the entries' sources, targets and weights, all three in the same order.

    Sorted `Entries` keep their weights in the original order, so the weights are permuted here.
    """
    sources, targets, weights, order = entries
    if order is None:
        return sources, targets, weights
    weights = None if weights is None else take(weights, order)
    return order if sources is None else sources, targets, weights


def _sort(entries: Entries, num_segments: int) -> Entries:
    """Sorts the entries by target, unless they are sorted already or are bags.

    The result has an `order`, the original position of each sorted entry, only if that is needed to
    look up the weights or, with `sources=None`, the rows.
    """
    sources, targets, weights, order = entries
    if targets is None or order is not None:
        return entries
    targets = _replace_out_of_range(targets, num_segments, num_segments)
    if sources is not None and weights is None:
        targets, sources = sort_by_id(targets, sources, num_segments)
        return Entries(sources, targets)
    # A GPU's fast radix sort can carry only one array along with the keys. So the sort carries the
    # entries' positions, and the sources and weights are looked up through those.
    targets, order = sort_by_id(targets, lax.iota(np.int32, targets.shape[0]), num_segments)
    return Entries(None if sources is None else take(sources, order), targets, weights, order)


def in_sorted_order(entries: Entries, num_rows: int, num_segments: int) -> Entries:
    """Returns the entries, and their weights, sorted by target.

    The weights themselves are permuted, so the result's `order` (each entry's index before the
    sort) is None. A source id out of range becomes -1, and a target id out of range becomes
    `num_segments`.
    """
    sources, targets, weights = _by_position(_sort(entries, num_segments))
    if sources is not None and entries.sources is not None:
        sources = _replace_out_of_range(sources, num_rows, -1)
    return Entries(sources, targets, weights)


def sort_by_id(ids: jax.Array, values: jax.Array, largest: int) -> tuple[jax.Array, jax.Array]:
    """Returns `ids`, which lie in [0, largest], and `values`, both stably sorted by id."""
    # A GPU's radix sort makes one pass for each byte of the key, so the ids are cast to the
    # smallest dtype that holds `largest`.
    key_dtype = ids.dtype if is_symbolic_dim(largest) else np.min_scalar_type(largest)
    if np.dtype(key_dtype).itemsize > ids.dtype.itemsize:
        key_dtype = ids.dtype
    keys, values = lax.sort((ids.astype(key_dtype), values), num_keys=1, is_stable=True)
    return keys.astype(ids.dtype), values


def _replace_out_of_range(ids: jax.Array, size: int, other: int) -> jax.Array:
    return jnp.where(in_range(ids, size), ids, other)


def gather_dot(x: jax.Array, y: jax.Array, entries: Entries) -> jax.Array:
    """Returns the dot product of each entry's two rows, or 0 if an id is out of range.

    Args:
        x: `[rows, heads, width]`, which the sources point into.
        y: `[targets, heads, width]`, which the targets point into. `sum_dtype` must give the same
            dtype for `x` and `y`.
        entries: The pairs of rows. Any weights in them are ignored.

    Returns:
        `[count, heads]` in `sum_dtype(x.dtype)`. The dots are in the entries' original order, even
        if the entries were given sorted.
    """
    count, dtype = entries.length(x), sum_dtype(x.dtype)
    ids = explicit_ids(entries, count, y.shape[0])

    def dots(sources: jax.Array, targets: jax.Array) -> jax.Array:
        products = take(x, sources).astype(dtype) * take(y, targets).astype(dtype)
        kept = in_range(sources, x.shape[0]) & in_range(targets, y.shape[0])
        return jnp.where(kept[:, None], _sum_last_axis(products), 0)

    def in_batches(elements: int) -> jax.Array:
        batches = _cut_into_batches(ids, math.prod(x.shape[1:]), elements)
        if batches is None:
            return dots(*ids)
        result = lax.map(lambda batch: dots(*batch), batches).reshape(batches[0].size, x.shape[1])
        return lax.dynamic_slice_in_dim(result, 0, count)

    result = _with_platform_batch(in_batches)
    if entries.order is None:
        return result
    # The dots were computed in sorted order, and are scattered back to the original order.
    # `entries.order` is a permutation, so every row is written and the array can start
    # uninitialized.
    blank = lax.empty(result.shape, result.dtype)
    return xla_sorted_sum.set_where(blank, entries.order >= 0, entries.order, result)


def _sum_last_axis(x: jax.Array) -> jax.Array:
    """Sums `[count, heads, width]` over its width, as a tree of elementwise additions.

    `x.sum(-1)` is avoided because on a GPU, autotuning may choose a different order of additions in
    each process. A tree also keeps the rounding error small however wide the rows are.
    """
    width = x.shape[-1]
    if is_symbolic_dim(width):
        return x.sum(-1)
    step = -(-width // _DOT_FAN_IN)
    x = jnp.pad(x, ((0, 0), (0, 0), (0, -width % step)))
    total = functools.reduce(lax.add, (x[..., i : i + step] for i in range(0, width, step)))
    # Without `materialize`, XLA would fuse all levels of the tree of additions, and a single GPU
    # thread would have to read a whole row.
    return total[..., 0] if step == 1 else _sum_last_axis(compat.materialize(total))


def gather_extreme(
    x: jax.Array, entries: Entries, num_segments: int, largest: bool, poison: bool
) -> jax.Array:
    """Finds the maximum or the minimum of the rows that the entries link to each segment.

    Args:
        x: `[outer, rows, heads, width]`, of any dtype that has an order.
        entries: The entries, which must have no `weights`.
        num_segments: The number of targets.
        largest: Whether to find the maximum.
        poison: Whether a source out of range reads `jnp.take`'s fill, which is NaN for floats.
            Otherwise its entry is dropped.

    Returns:
        `[outer, num_segments, heads, width]` in the dtype of `x`. An empty segment gets the dtype's
        lowest value for a maximum, and its highest for a minimum.
    """
    count, nothing = entries.length(x), identity(x.dtype, largest)
    # Entries that are grouped by target (sorted, or bags) are reduced in the same way as a sum, and
    # not by a scatter. In a scatter, neighbouring GPU threads would all wait to update the same
    # element atomically.
    is_grouped = entries.order is not None or entries.targets is None
    fits = is_symbolic_dim(count) or count <= _MOST_ENTRIES
    if is_grouped and fits and jnp.issubdtype(x.dtype, jnp.floating):
        monoid = xla_sorted_sum.Monoid(lax.max if largest else lax.min, nothing.item())
        return _reduce(x, entries, num_segments, poison, None, monoid).astype(x.dtype)
    ids, shape = (
        explicit_ids(entries, count, num_segments),
        (x.shape[0], num_segments, *x.shape[2:]),
    )

    def update(extremes: jax.Array, rows: jax.Array, targets: jax.Array) -> jax.Array:
        slots = extremes.at[:, targets]
        return (slots.max if largest else slots.min)(rows, mode="drop", wrap_negative_indices=False)

    def add_batch(extremes: jax.Array, batch: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        sources, targets = batch
        fill = None if poison else nothing.item()
        rows = x.at[:, sources].get(mode="fill", fill_value=fill, wrap_negative_indices=False)
        return update(extremes, rows, targets), None

    empty = jnp.full_like(x, nothing, shape=shape)
    if entries.sources is None and entries.order is None:
        return update(empty, x, ids[1])

    def in_batches(elements: int) -> jax.Array:
        batches = _cut_into_batches(ids, x.shape[0] * math.prod(x.shape[2:]), elements)
        return (add_batch(empty, ids) if batches is None else lax.scan(add_batch, empty, batches))[
            0
        ]

    return _with_platform_batch(in_batches)


def explicit_ids(entries: Entries, count: int, num_targets: int) -> tuple[jax.Array, ...]:
    """Returns an array of source ids and one of target ids, each with an id for every entry.

    `entries` has None for ids that follow from an entry's position: the sources if entry e reads
    row e, and the targets of bags. Those ids are computed here.
    """
    sources, targets, _ = _by_position(entries._replace(weights=None))
    if sources is None:
        sources = lax.iota(np.int32 if targets is None else targets.dtype, count)
    if targets is None:
        targets = xla_sorted_sum.bag_ids(num_targets, count // num_targets)
    return sources, targets


def _cut_into_batches(
    ids: tuple[jax.Array, ...], row_size: int, elements: int
) -> tuple[jax.Array, ...] | None:
    """Reshapes each vector of ids to `[batches, size]`, for a loop over batches.

    Each id gathers a row of `row_size` elements, and `size` is chosen so that a batch gathers at
    most `elements` elements, or else one row. The last batch is padded with -1. Returns None if all
    ids fit into one batch.
    """
    count = ids[0].shape[0]
    if is_symbolic_dim(count) or is_symbolic_dim(row_size):
        size = jax.core.max_dim(jax.core.min_dim(count, elements // row_size), 1)
    elif count * row_size <= elements:
        return None
    else:
        # This finds the fewest batches that respect the limit, and then spreads the ids evenly over
        # them, so that the last batch needs little padding.
        size = -(-count // -(-count // max(elements // row_size, 1)))
    batches = (count - 1) // size + 1
    padded = (jnp.pad(each, (0, batches * size - count), constant_values=-1) for each in ids)
    return tuple(each.reshape(batches, size) for each in padded)


def _with_platform_batch(compute: Callable[[int], jax.Array]) -> jax.Array:
    """Calls `compute` with the number of elements to gather in one batch on this platform."""
    return lax.platform_dependent(
        cpu=functools.partial(compute, _ELEMENTS_ON_A_CPU),
        cuda=functools.partial(compute, _ELEMENTS_WITH_CUDA),
        default=functools.partial(compute, _ELEMENTS_ELSEWHERE),
    )
