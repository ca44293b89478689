"""Reads a batch of rows from a table, and adds a batch of rows into a table of totals.

The loop of `message_sum` calls these functions in each step, so none of them may pass over the
whole of a long table. The backend "cpu" has kernels for reading and adding in `csrc/batch_rows.cc`.
The other backends use XLA's gather and scatter, together with their own segment sums.

For example, to add the rows a, b and c at the ids [7, 3, 7] of a table of a million rows, the
backend "xla" first sums them by id, to b and a + c. It then scatter-adds those two sums at rows 3
and 7, and touches no other row.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.export import is_symbolic_dim

from jaxlayers.common import native
from jaxlayers.common.varying import vary, varying_axes
from jaxlayers.reindex.backends import BACKENDS
from jaxlayers.reindex.gather_sum import gather_sum
from jaxlayers.reindex.primitives import order_p
from jaxlayers.reindex.segments import segment_sum

_TAKE, _ADD = "jaxlayers_take_rows", "jaxlayers_add_rows"

# Rows are gathered by the C++ kernel, which prefetches them, only if the table has more bytes than
# this. A smaller table stays in the cache, and then XLA's gather is quicker, because it is fused
# into the operations that use the rows.
_CACHE_BYTES = 1 << 20
# If a table has at most this many rows for each edge of the batch, `add_rows` computes
# `table + segment_sum(...)`, which passes over the whole table. For a longer table, it costs less
# to sort the batch and scatter its sums.
_MOST_ROWS_PER_EDGE = 2

_DISTINCT: dict[str, Any] = {"mode": "drop", "unique_indices": True, "wrap_negative_indices": False}


def take(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns the rows of `table` at `ids`, each of which is clamped into range."""
    return table.at[ids].get(mode="clip", wrap_negative_indices=False)


def where_rows(condition: jax.Array, rows: jax.Array, other: jax.typing.ArrayLike) -> jax.Array:
    """Returns `rows`, with `other` in each row where `condition` is False."""
    return jnp.where(lax.expand_dims(condition, range(condition.ndim, rows.ndim)), rows, other)


def take_or_spare(table: jax.Array, spare: jax.Array, ids: jax.Array, backend: str) -> jax.Array:
    """Returns `table[id]` for each id that is 0 or more, and `spare[~id]` for a negative one.

    So -1 reads `spare[0]`, and -2 reads `spare[1]`. `message_sum` gives negative ids to edges that
    are padding or out of range, and fills `spare` with a valid edge's rows. The user's function
    then sees only real rows, since made-up ones could put NaN into a gradient.
    """
    is_large = not is_symbolic_dim(table.size) and table.size * table.dtype.itemsize > _CACHE_BYTES
    # One-byte dtypes are left to XLA's gather. The C++ kernel copies whole bytes, but XLA packs
    # some dtypes that report one byte, such as int4, into fewer bits.
    if backend == "cpu" and is_large and table.dtype.itemsize > 1:
        return _call(_TAKE, (*ids.shape, *table.shape[1:]), table, spare, ids)
    return where_rows(ids >= 0, take(table, ids), take(spare, ~ids))


def set_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Writes each row to `table[id]`, unless its id is -1. No other id may repeat."""
    return _at_distinct(table, ids).set(rows, **_DISTINCT)


def add_rows(table: jax.Array, ids: jax.Array, rows: jax.Array, backend: str) -> jax.Array:
    """Adds each row to `table[id]`, and drops those whose id is -1."""
    if jnp.issubdtype(table.dtype, jnp.integer) or not BACKENDS[backend].deterministic:
        # XLA's scatter-add, which may add in any order, is enough in these two cases: a sum of
        # integers is the same in any order, and a backend that is not deterministic promises no
        # order.
        return table.at[ids].add(rows.astype(table.dtype), mode="drop", wrap_negative_indices=False)
    is_real = jnp.issubdtype(table.dtype, jnp.floating)
    size, count = table.shape[0], ids.shape[0]
    is_symbolic = is_symbolic_dim(size) or is_symbolic_dim(count)
    # The C++ kernel visits the rows of one id at a time, which is slow if most ids occur many
    # times. So it is used only if the batch has fewer than two rows for each row of the table, or
    # if the sizes are symbolic.
    if backend == "cpu" and is_real and table.size != 0 and (is_symbolic or 2 * size > count):
        operands = table, rows.astype(table.dtype), ids
        return _call(_ADD, table.shape, *operands, input_output_aliases={0: 0})
    dtype = table.dtype if is_real else None
    options: dict[str, Any] = {"mode": "fill", "implementation": backend, "dtype": dtype}
    if is_symbolic or size <= _MOST_ROWS_PER_EDGE * count:
        return table + segment_sum(rows, ids, size, **options)
    # The table is much longer than the batch, so a scatter is cheaper. The batch is first summed by
    # id, so that the scatter meets each id once and its order of additions cannot matter. Each sum
    # goes where its id first occurs after sorting: the rows a, b and c with the sorted ids
    # [3, 7, 7] have the `slots` [0, 1, 1], and give the `sums` [a, b + c, 0].
    order = order_p.bind(jnp.where(ids >= 0, ids, size), size=size)
    ids = ids[order]
    is_first = ids != jnp.pad(ids[:-1], (1, 0), constant_values=-2)
    slots = lax.cummax(jnp.where(is_first, lax.iota(ids.dtype, count), 0))
    sums = gather_sum(rows, order, slots, count, **options)
    return _at_distinct(table, jnp.where(is_first, ids, -1)).add(sums, **_DISTINCT)


def _at_distinct(table: jax.Array, ids: jax.Array) -> Any:
    """Returns `table.at[ids]`, in which each -1 becomes a negative id that no other shares.

    An id of -1 marks a row to drop, and may repeat. Making those ids distinct lets the caller
    promise `unique_indices=True` to the scatter, which still drops them.
    """
    return table.at[jnp.where(ids >= 0, ids, ~lax.iota(ids.dtype, ids.shape[0]))]


def _call(name: str, shape: tuple[int, ...], *operands: jax.Array, **options: Any) -> jax.Array:
    """Calls a native kernel whose result has the dtype of its first operand."""
    native.register(name)
    call = jax.ffi.ffi_call(name, jax.ShapeDtypeStruct(shape, operands[0].dtype), **options)
    axes = varying_axes(operands)
    return vary(call(*vary(operands, axes)), axes)
