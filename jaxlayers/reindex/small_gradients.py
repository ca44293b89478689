"""Gives the gradient of a small lookup a form in which XLA adds it to others in one buffer.

A kernel's result is a whole table, and XLA keeps one for each lookup until it adds them. So a
lookup that leaves most rows untouched is summed into a short table, which XLA itself spreads out.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxlayers import compat
from jaxlayers.reindex.backends.entries import Entries, in_range, sum_dtype
from jaxlayers.reindex.backends.xla_sorted_sum import take

# Sums the entries into the given number of rows: `[outer, rows, heads, width]`.
Add = Callable[[Entries, int], jax.Array]


def choose(
    x: jax.Array, entries: Entries, size: int, dtype: DTypeLike, platform: str | None
) -> Literal["scatter", "gather"] | None:
    """Returns how to spread a gradient of `size` rows of `dtype`, or None to write it whole."""
    count = entries.length(x)
    if entries.targets is None or any(map(jax.export.is_symbolic_dim, (*x.shape, count, size))):
        return None
    # XLA's scatter on a CPU widens a whole table of half precision, once for each lookup.
    may_scatter = platform != "cpu" or sum_dtype(dtype) == dtype
    row_bytes = x.size // x.shape[1] * jnp.dtype(dtype).itemsize
    # A gather's slots and short table must take at most half of the memory of the whole one. A slot
    # counts twice, for the time that it takes to write and to look up.
    if 2 * (count * row_bytes + size * 8) > size * row_bytes:
        # Beyond this, sorting the entries takes longer than a kernel's pass over the table.
        return "scatter" if may_scatter and 8 * count < size else None
    # A gather passes over the whole table for each lookup, in each turn of a loop too.
    return "scatter" if may_scatter and 32 * count < size else "gather"


def sum_then_gather(add: Add, entries: Entries, size: int) -> jax.Array:
    """Returns the sums as a gather from a short table.

    XLA fuses the gather into whatever reads the gradient, so an optimizer needs no buffer for it.
    """
    assert entries.targets is not None
    count = len(entries.targets)
    position = lax.iota(entries.targets.dtype, count)
    # A row's slot is the position of its first entry. All rows with none share a last, empty slot.
    empty = jnp.full_like(position, count, shape=size)
    slots = empty.at[entries.targets].min(position, mode="drop", wrap_negative_indices=False)
    own = slots.at[entries.targets].get(
        mode="fill", fill_value=count + 1, wrap_negative_indices=False
    )
    sums = add(entries._replace(targets=own), count + 1)
    return sums.at[:, slots].get(mode="promise_in_bounds", wrap_negative_indices=False)


def sum_distinct(
    add: Add, sort_order: Callable[[jax.Array, int], jax.Array], entries: Entries, size: int
) -> tuple[jax.Array, jax.Array]:
    """Returns as many distinct rows as there are entries, and the sum for each.

    In sorted order, the first entry of a row stands for all of that row's. The others each get
    a negative row of their own, which a scatter drops.
    """
    sources, targets, weights, order = entries
    assert targets is not None
    if order is None:
        targets = jnp.where(in_range(targets, size), targets, size)
        order = sort_order(targets, size)
        sources, targets = order if sources is None else take(sources, order), take(targets, order)
    position = lax.iota(targets.dtype, len(targets))
    first = targets != jnp.pad(targets[:-1], (1, 0), constant_values=-1)
    slots = lax.cummax(jnp.where(first, position, 0))
    slots = jnp.where(targets < size, slots, len(targets))
    sums = add(Entries(sources, slots, weights, order), len(targets))
    return jnp.where(first, targets, ~position), sums


def scatter(
    rows: jax.Array, sums: jax.Array, shape: Sequence[int], axes: tuple[int, ...]
) -> jax.Array:
    """Returns zeros of `shape`, plus each of `sums` at its row, which is counted over `axes`."""
    index: list[jax.Array] = []
    for axis in reversed(axes[1:]):
        rows, within = jnp.divmod(rows, shape[axis])
        index.insert(0, within)
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, sums.ndim)), tuple(sorted(axes)), axes)
    indices = jnp.stack([rows, *index], axis=1)
    return compat.scatter_into_zeros(shape, indices, sums, numbers)
