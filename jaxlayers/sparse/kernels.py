"""The steps of a sparse update: sort ids, sum their rows, and read and write rows of a table.

Each step has two implementations: one in plain JAX, with no loop of unknown length, and a native
(C++) kernel for CPUs in `csrc/`. Each step is a JAX primitive, because the choice between the two
depends on the platform and the number of devices, which are known only when a program is lowered.

For example, four entries with the ids [4, 1, -1, 4] add the rows a, b, c and d to the gradient of a
table of 9 rows. The id -1 is out of range, so its entry is padding. `group(ids, 9)` returns:

    distinct   [1, 4, 9, 9]       each id once, padded with the table's length
    starts     [0, 1, 3, 3, 3]    sorted entry 0 has id 1, and sorted entries 1 and 2 have id 4
    owners     [0, 1, 1, 4]       each sorted entry's index in `distinct`, or 4 for padding
    order      [1, 0, 3, _]       each sorted entry's original position, arbitrary for padding

`sum_runs` then gives the rows [b, a + d, 0, 0]. `take(table, distinct)` reads rows 1 and 4 of the
table, with zeros for the padding, and `put(table, distinct, new_rows)` overwrites those two rows.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxlayers import compat
from jaxlayers.common import native
from jaxlayers.common.eager import run_compiled
from jaxlayers.reindex.backends import xla_sorted_sum
from jaxlayers.reindex.gather_sum import gather_sum

_Arrays = Sequence[jax.Array]
_Types = Sequence[tuple[tuple[int, ...], np.dtype]]
_INT = np.dtype(np.int32)


class Runs(NamedTuple):
    """Entries sorted by id, each of which adds `weights[e] * values[sources[e]]` to its id's row.

    The entries of one id are a run. Entries that are padding come after the last run.

    Attributes:
        starts: Where each run starts, and where the last ends.
        owners: The index of each entry's run. For padding it is `len(starts) - 1`, which is out of
            range.
        sources: The row of `values` that each entry reads.
        weights: One weight for each entry, or for each entry and each index along a row's leading
            axes, such as attention heads. None means that all weights are 1.
        values: The cotangents of the lookups.
    """

    starts: jax.Array
    owners: jax.Array
    sources: jax.Array
    weights: jax.Array | None
    values: jax.Array

    def operands(self) -> list[jax.Array]:
        """Returns the sources, weights and values in the shapes that the native kernels take.

        The values, which are the rows to sum, have the shape `[rows, heads, width]`. A head is a
        part of a row whose `width` elements share one weight. The sources say which row each entry
        reads. The weights have the shape `[entries, heads]`, or `[0, 1]` if there are none.
        """
        shape = self.values.shape
        weights = jnp.zeros_like(self.values, shape=0) if self.weights is None else self.weights
        heads, width = math.prod(shape[1 : weights.ndim]), math.prod(shape[weights.ndim :])
        values = self.values.reshape(shape[0], heads, width)
        return [self.sources, weights.reshape(len(weights), heads), values]


def group(ids: jax.Array, rows: int) -> _Arrays:
    """Sorts int32 `ids` stably into runs of equal ids. Ids outside `[0, rows)` are padding.

    Returns:
        Four arrays: the distinct ids, ascending and padded with `rows`; where each run starts
        among the sorted entries, and where the last run ends; the index of each sorted entry's
        run; and the position in `ids` of each sorted entry.
    """
    return _group_p.bind(ids, rows=rows)


@jax.custom_jvp
def sum_runs(runs: Runs) -> jax.Array:
    """Returns one row for each distinct id: the sum of that id's entries."""
    [sums] = _sum_runs_p.bind(runs.starts, runs.owners, *runs.operands())
    return sums.reshape(len(sums), *runs.values.shape[1:])


@sum_runs.defjvp
def _sum_runs_jvp(primals: tuple[Runs], tangents: tuple[Runs]) -> tuple[jax.Array, jax.Array]:
    """Lets an outer `jax.grad` pass through a sparse gradient, as in meta-learning."""
    [runs], [change] = primals, tangents

    def sums(values: jax.Array, weights: jax.Array | None) -> jax.Array:
        count = runs.starts.size - 1
        return gather_sum(values, runs.sources, runs.owners, count, weights=weights, mode="fill")

    _, tangent = jax.jvp(sums, (runs.values, runs.weights), (change.values, change.weights))
    return sum_runs(runs), tangent


def some_sums(sums: jax.Array, runs: Runs, positions: jax.Array) -> jax.Array:
    """Returns `sums[positions]`, for a range of consecutive row numbers `positions`.

    `sums` must be `sum_runs(runs)`, which has the sum of each distinct id's entries. On a CPU, the
    C++ kernel ignores the values in `sums`, and computes the requested rows from the entries in
    `runs`. XLA therefore need not compute or store the whole of `sums`.
    """
    return _some_sums_p.bind(sums, positions, runs.starts, *runs.operands())[0]


def take(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns `table[ids]`, with zeros for an id out of range."""
    return _take_p.bind(table, ids)[0]


def put(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Sets `table[ids] = rows` in place, for ids that are distinct or out of range."""
    return _put_p.bind(table, ids, rows)[0]


def _group_types(ids: ShapedArray, *, rows: int) -> _Types:
    capacity = min(ids.size, rows)
    return [((size,), _INT) for size in (capacity, capacity + 1, ids.size, ids.size)]


def _group(ids: jax.Array, *, rows: int) -> _Arrays:
    capacity, positions = min(ids.size, rows), lax.iota(_INT, ids.size)
    keys = jnp.where((ids >= 0) & (ids < rows), ids, rows)
    keys, order = lax.sort((keys, positions), num_keys=1, is_stable=True)
    is_first = (keys < rows) & (keys != jnp.pad(keys[:-1], (1, 0), constant_values=-1))
    owners = jnp.where(keys < rows, jnp.cumsum(is_first, dtype=_INT) - 1, capacity)
    slots = jnp.where(is_first, owners, -1)
    [distinct] = _put(jnp.full(capacity, rows, _INT), slots, keys)
    [starts] = _put(jnp.full(capacity + 1, jnp.sum(keys < rows, dtype=_INT)), slots, positions)
    return distinct, starts, owners, order


def _native_group(target: str, ids: jax.Array, *, rows: int) -> _Arrays:
    capacity = min(ids.size, rows)
    # The last result, of `4 * ids.size` integers, is the sort's scratch space. Declaring it as a
    # result makes XLA allocate it and count it in the program's memory analysis.
    sizes = (capacity, capacity + 1, ids.size, 4 * ids.size)
    call = jax.ffi.ffi_call(target, [jax.ShapeDtypeStruct((size,), _INT) for size in sizes])
    distinct, starts, order, _ = call(ids, rows=np.int64(rows))
    ends = jnp.zeros_like(ids).at[starts[1:]].add(1, mode="drop")
    return distinct, starts, jnp.cumsum(ends, dtype=_INT), order


def _sum_runs(
    starts: jax.Array, owners: jax.Array, sources: jax.Array, weights: jax.Array, values: jax.Array
) -> _Arrays:
    def load(positions: jax.Array, used: jax.Array) -> jax.Array:
        positions = xla_sorted_sum.where_rows(used, positions)
        rows = xla_sorted_sum.take(values, xla_sorted_sum.take(sources, positions))
        if weights.size:
            rows *= xla_sorted_sum.take(weights, positions)[..., None]
        return xla_sorted_sum.where_rows(used, rows)

    return [xla_sorted_sum.sum_sorted(load, owners, starts.size - 1)]


def _native_sum_runs(target: str, starts: jax.Array, _: object, *entries: jax.Array) -> _Arrays:
    values = entries[-1]
    sums = jax.ShapeDtypeStruct((starts.size - 1, *values.shape[1:]), values.dtype)
    return [jax.ffi.ffi_call(target, sums)(starts, *entries)]


def _native_some_sums(
    target: str, sums: jax.Array, positions: jax.Array, starts: jax.Array, *entries: jax.Array
) -> _Arrays:
    starts = starts.at[positions[0] + lax.iota(_INT, positions.size + 1)].get(mode="clip")
    [rows] = _native_sum_runs(target, starts, None, *entries)
    return [rows.reshape(positions.size, *sums.shape[1:])]


def _take(table: jax.Array, ids: jax.Array) -> _Arrays:
    zero = np.zeros((), table.dtype).item()
    return [table.at[ids].get(mode="fill", fill_value=zero, wrap_negative_indices=False)]


def _native_take(target: str, table: jax.Array, ids: jax.Array) -> _Arrays:
    rows = jax.ShapeDtypeStruct((ids.size, *table.shape[1:]), table.dtype)
    return [jax.ffi.ffi_call(target, rows)(table, ids)]


def _put(table: jax.Array, ids: jax.Array, rows: jax.Array) -> _Arrays:
    # `unique_indices=True` promises that no index repeats, but out-of-range ids may repeat. Each is
    # therefore replaced by a different negative index, which `mode="drop"` still skips.
    ids = jnp.where((ids >= 0) & (ids < table.shape[0]), ids, ~lax.iota(_INT, ids.size))
    return [table.at[ids].set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)]


def _native_put(target: str, table: jax.Array, ids: jax.Array, rows: jax.Array) -> _Arrays:
    result = jax.ShapeDtypeStruct(table.shape, table.dtype)
    return [jax.ffi.ffi_call(target, result, input_output_aliases={0: 0})(table, ids, rows)]


def is_native(ctx: mlir.LoweringRuleContext, target: str, reads_table: bool) -> bool:
    """Returns whether a program for a CPU should call the native kernel `target`."""
    # The C++ kernel is avoided in two cases. If it reads a table that may be sharded, XLA would
    # first gather the whole table onto every device. And a program from `jax.export` must also run
    # where jaxlayers, and so the kernel, is not installed.
    return (
        (not reads_table or compat.sees_whole_arrays(ctx))
        and not compat.is_for_export(ctx)
        and native.register(target)
    )


def primitive(name: str, plain: Callable[..., _Arrays]) -> Primitive:
    """Returns a new primitive that is lowered, and batched, through the JAX function `plain`.

    The caller must register the primitive's abstract evaluation rule.
    """
    new = Primitive(f"sparse_{name}")
    new.multiple_results = True

    def batch(
        _: object, operands: _Arrays, dims: Sequence[int | None], **params: object
    ) -> tuple[_Arrays, list[int | None]]:
        if all(dim is None for dim in dims):
            results = new.bind(*operands, **params)
            return results, [None] * len(results)
        results = jax.vmap(functools.partial(plain, **params), tuple(dims))(*operands)
        return results, [0] * len(results)

    new.def_impl(functools.partial(run_compiled, new))
    batching.fancy_primitive_batchers[new] = batch
    mlir.register_lowering(new, mlir.lower_fun(plain))
    return new


def _kernel(
    name: str,
    types: Callable[..., _Types],
    plain: Callable[..., _Arrays],
    call_native: Callable[..., _Arrays],
    *,
    handler: str | None = None,
    reads_table: bool = False,
) -> Primitive:
    """Returns a primitive that calls a C++ kernel on a CPU where it can, and otherwise plain JAX.

    Args:
        name: The primitive's name, without its prefix.
        types: Gives the shape and dtype of each result, from the types of the operands.
        plain: The implementation in plain JAX.
        call_native: Calls the C++ kernel, given the name of its FFI target and the operands.
        handler: The C++ kernel's name, if that differs from `name`.
        reads_table: Whether an operand is a table, which may be sharded.
    """
    kernel, target = primitive(name, plain), f"jaxlayers_sparse_{handler or name}"

    def abstract(*operands: ShapedArray, **params: int) -> list[ShapedArray]:
        varying = frozenset().union(*(x.manual_axis_type.varying for x in operands))
        mesh = next((x for x in operands if not x.sharding.mesh.empty), operands[0]).sharding.mesh
        return [
            ShapedArray(
                shape,
                dtype,
                sharding=jax.NamedSharding(mesh, jax.P()),
                manual_axis_type=jax.sharding.ManualAxisType(varying=varying),
            )
            for shape, dtype in types(*operands, **params)
        ]

    def lower_for_cpu(ctx: mlir.LoweringRuleContext, *operands: Any, **params: int) -> Any:
        natively = is_native(ctx, target, reads_table)
        function = functools.partial(call_native, target) if natively else plain
        return mlir.lower_fun(function)(ctx, *operands, **params)

    kernel.def_abstract_eval(abstract)
    mlir.register_lowering(kernel, lower_for_cpu, "cpu")
    return kernel


def _types_of_rows(table: ShapedArray, ids: ShapedArray, *_: ShapedArray) -> _Types:
    return [((ids.size, *table.shape[1:]), table.dtype)]


_group_p = _kernel("group", _group_types, _group, _native_group)
_sum_runs_p = _kernel(
    "sum_runs",
    lambda starts, *rest: [((starts.size - 1, *rest[-1].shape[1:]), rest[-1].dtype)],
    _sum_runs,
    _native_sum_runs,
)
_some_sums_p = _kernel(
    "some_sums",
    _types_of_rows,
    lambda sums, positions, *_: _take(sums, positions),
    _native_some_sums,
    handler="sum_runs",
)
_take_p = _kernel("take", _types_of_rows, _take, _native_take, reads_table=True)
_put_p = _kernel(
    "put", lambda table, *_: [(table.shape, table.dtype)], _put, _native_put, reads_table=True
)
