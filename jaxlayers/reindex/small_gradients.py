"""Gives the gradient of a small lookup a form that XLA can add to other gradients in one buffer.

A backend's kernel returns a gradient as large as the whole table, and XLA keeps one such gradient
for each lookup until it adds them up. With 32 lookups of 512 ids into a table of a million rows,
that would be 32 tables of almost nothing but zeros. XLA needs no separate table for a gradient that
comes from its own scatter or gather, so this module makes one of those two operations the last step
of a small lookup's gradient.

`choose` picks one of four forms. For the ids [7, 2, 7] and the rows a, b and c, they are:

| Form | What XLA is given |
| --- | --- |
| "scatter rows" | a + c, b and 0, to add at [7, 2, 7]. Only a CPU does that in a fixed order. |
| "scatter sums" | b and a + c, to add at the distinct rows [2, 7] |
| "gather" | the short table [a + c, b, 0, 0], where row 7 reads a + c, row 2 b, and the rest 0 |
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

# A function that takes entries and a number of target rows, and sums the entries' source rows into
# a table. The table has the backends' flat shape `[outer, rows, heads, width]`, in which the
# targets point into `rows` (see `local._Flat`).
Add = Callable[[Entries, int], jax.Array]
# A function that takes rows and their ids, and prepares the rows for a scatter-add in which ids
# repeat. `cpu.merge_repeats`, for example, moves the sum of each id's rows into the first of them.
MergeRepeats = Callable[[jax.Array, jax.Array], jax.Array]

# To scatter a gradient's rows without repeats, the ids must be sorted. `choose` weighs that sort
# against writing a gradient as large as the whole table. These constants give the sort's cost as
# the number of bytes that could be written in the same time: a fixed part, and a part for each
# entry.
_SORT_BYTES, _SORT_BYTES_PER_ENTRY = 32 << 10, 256


def choose(
    x: jax.Array,
    entries: Entries,
    size: int,
    dtype: DTypeLike,
    platform: str | None,
    backend: Backend,
) -> Literal["scatter rows", "scatter sums", "gather", "whole"]:
    """Chooses how to compute a table's gradient, which sums the cotangent rows `x` by id.

    The gradient has `size` rows of `dtype`. With "scatter rows", XLA scatter-adds a row for each
    entry, and with "scatter sums" one sum for each distinct id. With "gather", each row of the
    gradient is read from a short table of those sums. With "whole", the backend's kernel writes the
    whole gradient. The module's docstring has an example of each.
    """
    count = entries.length(x)
    if entries.targets is None or any(map(jax.export.is_symbolic_dim, (*x.shape, count, size))):
        return "whole"
    row_bytes = x.size // x.shape[1] * jnp.dtype(dtype).itemsize
    # The form "gather" (see `sum_then_gather`) stores a short table with a sum for each entry, and
    # a 4-byte index into that table for each row of the whole gradient. The form is allowed only if
    # the two together take at most half the memory of the whole gradient. An index counts as 8
    # bytes, to allow for the time that it takes to write and to look up.
    may_gather = 2 * (count * row_bytes + size * 8) <= size * row_bytes
    is_plain = entries.sources is None and entries.weights is None
    if not backend.deterministic:
        # A backend that is not deterministic ("atomic") already sums with XLA's scatter, which XLA
        # can merge with other gradients. In half precision, however, it scatters into a float32
        # table of the full size. The form "gather" (see `sum_then_gather`) avoids that table, since
        # it sums into one with only a row for each entry.
        if sum_dtype(dtype) != dtype:
            return "gather" if may_gather else "whole"
        return "scatter rows" if is_plain and x.dtype == dtype else "whole"
    # The form "gather" sums the entries by id into a short table, and then looks up every row of
    # the gradient there (see `sum_then_gather`). That is a pass over all `size` rows, so it is
    # preferred to a scatter only if the lookup has at least one entry for every 32 rows.
    if may_gather and 32 * count >= size:
        return "gather"

    in_order = platform == "cpu" and backend.merge_repeats is not None
    if in_order and is_plain and x.dtype == dtype and dtype in ("float32", "float64"):
        return "scatter rows" if 2 * count < size else "whole"
    # A scatter is avoided for half precision on a CPU, where XLA would convert the whole table to
    # float32 once for each lookup.
    may_scatter = platform != "cpu" or sum_dtype(dtype) == dtype
    if may_scatter and _SORT_BYTES + count * _SORT_BYTES_PER_ENTRY < size * row_bytes:
        return "scatter sums"
    return "gather" if may_gather else "whole"


def sum_then_gather(add: Add, entries: Entries, size: int) -> jax.Array:
    """Computes a gradient of `size` rows by gathering from a short table of sums.

    The short table has one row for each entry, and a last row of zeros. XLA fuses the gather into
    whatever reads the gradient, so an optimizer needs no buffer for the whole gradient.
    """
    assert entries.targets is not None
    count = len(entries.targets)
    position = lax.iota(entries.targets.dtype, count)
    # `slots[r]` is the row of the short table that holds the sum for row r of the gradient: the
    # position of the first entry whose target is r. Rows with no entry all point to the short
    # table's last row, which stays zero.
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
    """Sums the entries by target row, for a scatter-add whose indices must be unique.

    Returns a row number and a sum for each entry, with the entries sorted by target. The first
    entry of each target gets that target's row number and its whole sum. Every other entry gets a
    distinct negative row number, which the scatter drops. For example, the targets [7, 2, 7] are
    sorted to [2, 7, 7], and give the row numbers [2, 7, -3].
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

    Each number in `rows` is a flat, row-major index into the axes `axes` of the result. The numbers
    must be distinct, unless the backend's `merge_repeats` is given to handle repeats.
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
