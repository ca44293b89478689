"""Gives the gradient of a small lookup a form that XLA can add to other gradients in one buffer.

A kernel's result is a whole table, and XLA keeps one for each lookup until it adds them up. With 32
lookups of 512 ids into a table of a million rows, that would be 32 tables of almost nothing but
zeros. XLA avoids this for its own scatter and gather, so a small gradient ends in one of those.

`choose` picks one of four forms. For the ids [7, 2, 7] and the rows a, b and c, they are:

| Form | What XLA is given |
| --- | --- |
| "scatter rows" | a + c, b and 0, to add at [7, 2, 7]. Only a CPU does that in a fixed order. |
| "scatter sums" | b and a + c, to add at the distinct rows [2, 7] |
| "gather" | the short table [a + c, b, 0, 0], and the slot in it of every row of the whole table |
| "whole" | the whole table, from the kernel |
"""

from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxlayers import compat
from jaxlayers.reindex.backends import Backend
from jaxlayers.reindex.backends.entries import Entries, in_range, sum_dtype
from jaxlayers.reindex.backends.xla_sorted_sum import take

# Sums the entries into the given number of rows: `[outer, rows, heads, width]`.
Add = Callable[[Entries, int], jax.Array]
# A backend's `merge_repeats`.
MergeRepeats = Callable[[jax.Array, jax.Array], jax.Array]

# The cost of a sort, as the number of bytes of a table that could be written in the same time: a
# fixed part, and a part for each entry.
_SORT_BYTES, _SORT_BYTES_PER_ENTRY = 32 << 10, 256


def choose(
    x: jax.Array,
    entries: Entries,
    size: int,
    dtype: DTypeLike,
    platform: str | None,
    backend: Backend,
) -> Literal["scatter rows", "scatter sums", "gather", "whole"]:
    """Returns the form for a gradient of `size` rows of `dtype`, which sums the rows of `x`."""
    count = entries.length(x)
    if entries.targets is None or any(map(jax.export.is_symbolic_dim, (*x.shape, count, size))):
        return "whole"
    row_bytes = x.size // x.shape[1] * jnp.dtype(dtype).itemsize
    # The form "gather" stores a short table of sums, and a 4-byte index into it for each row of the
    # whole table. Together they must take at most half the memory of the whole table. An index
    # counts as 8 bytes, for the time that it takes to write and to look up.
    may_gather = 2 * (count * row_bytes + size * 8) <= size * row_bytes
    is_plain = entries.sources is None and entries.weights is None
    if not backend.deterministic:
        # The sum of such a backend is already XLA's scatter. In half precision, however, it
        # scatters into a whole float32 table, which the form "gather" avoids.
        if sum_dtype(dtype) != dtype:
            return "gather" if may_gather else "whole"
        return "scatter rows" if is_plain and x.dtype == dtype else "whole"
    # The form "gather" costs a pass over the whole table, so it is preferred only if the lookup has
    # at least one entry for every 32 rows.
    if may_gather and 32 * count >= size:
        return "gather"

    in_order = platform == "cpu" and backend.merge_repeats is not None
    if in_order and is_plain and x.dtype == dtype and dtype in ("float32", "float64"):
        return "scatter rows" if 2 * count < size else "whole"
    # XLA's scatter on a CPU widens a whole table of half precision, once for each lookup.
    may_scatter = platform != "cpu" or sum_dtype(dtype) == dtype
    if may_scatter and _SORT_BYTES + count * _SORT_BYTES_PER_ENTRY < size * row_bytes:
        return "scatter sums"
    return "gather" if may_gather else "whole"


def sum_then_gather(add: Add, entries: Entries, size: int) -> jax.Array:
    """Returns the sums as a gather from a short table.

    XLA fuses the gather into whatever reads the gradient, so an optimizer needs no buffer for it.
    """
    assert entries.targets is not None
    count = len(entries.targets)
    position = lax.iota(entries.targets.dtype, count)
    # A row's slot is the position of its first entry.
    # Rows with no entry share a last slot of zeros.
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
    """Returns one distinct row number for each entry, and the sum to add there.

    In sorted order, the first entry of each row gets the sum of all that row's entries. Each other
    entry gets a negative row number of its own, which a scatter drops.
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
    rows: jax.Array,
    sums: jax.Array,
    shape: Sequence[int],
    axes: tuple[int, ...],
    merge_repeats: MergeRepeats | None,
) -> jax.Array:
    """Returns zeros of `shape`, plus each of `sums` at its row number.

    The row numbers count through `axes` in row-major order. They must be distinct, unless
    `merge_repeats` is given.
    """
    if merge_repeats:
        sums = merge_repeats(sums, rows)
    index: list[jax.Array] = []
    for axis in reversed(axes[1:]):
        rows, within = jnp.divmod(rows, shape[axis])
        index.insert(0, within)
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, sums.ndim)), tuple(sorted(axes)), axes)
    indices = jnp.stack([rows, *index], axis=1)
    if merge_repeats:
        return compat.scatter_repeats_into_zeros(shape, indices, sums, numbers)
    return compat.scatter_into_zeros(shape, indices, sums, numbers)
