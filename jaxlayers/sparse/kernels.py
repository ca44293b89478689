"""The four steps of a sparse update, each in plain JAX and, for a CPU, in `csrc/`.

Each is a primitive, because only the lowering knows the platform and the number of devices.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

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
from jaxlayers.reindex import segment_sum

_Arrays = Sequence[jax.Array]
_Types = Sequence[tuple[tuple[int, ...], np.dtype]]
_INT = np.dtype(np.int32)


def group(ids: jax.Array, rows: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Sorts int32 `ids` stably, and finds the run of each that lies in `[0, rows)`.

    Returns:
        The distinct ids, ascending and padded with `rows`; where each one's run starts, and where
        the last ends; and the position in `ids` of each entry of those runs.
    """
    distinct, starts, order, _ = _group_p.bind(ids, rows=rows)
    return distinct, starts, order


def sum_runs(
    starts: jax.Array, sources: jax.Array, weights: jax.Array, values: jax.Array
) -> jax.Array:
    """Sums `weights[e, :, None] * values[sources[e]]` over the e between each two `starts`.

    Weights with no rows stand for ones.
    """
    return _sum_runs_p.bind(starts, sources, weights, values)[0]


def take(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns `table[ids]`, with zeros for an id out of range."""
    return _take_p.bind(table, ids)[0]


def put(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Sets `table[ids] = rows` in place, for ids that are distinct or out of range."""
    return _put_p.bind(table, ids, rows)[0]


def _group_types(ids: ShapedArray, *, rows: int) -> _Types:
    capacity = min(ids.size, max(rows, 1))
    # The last is the native sort's scratch, which XLA thereby plans and counts.
    return [((size,), _INT) for size in (capacity, capacity + 1, ids.size, 4 * ids.size)]


def _group(ids: jax.Array, *, rows: int) -> _Arrays:
    count, capacity = ids.size, min(ids.size, max(rows, 1))
    positions = lax.iota(_INT, count)
    keys = jnp.where((ids >= 0) & (ids < rows), ids, rows)
    keys, order = lax.sort((keys, positions), num_keys=1, is_stable=True)
    first = (keys < rows) & (keys != jnp.pad(keys[:-1], (1, 0), constant_values=-1))
    slots = jnp.where(first, jnp.cumsum(first, dtype=_INT) - 1, -1)
    starts = _put(jnp.full(capacity + 1, jnp.sum(keys < rows, dtype=_INT)), slots, positions)[0]
    distinct = keys.at[starts[:-1]].get(mode="fill", fill_value=rows)
    return distinct, starts, order, jnp.zeros(4 * count, _INT)


def _sum_runs(
    starts: jax.Array, sources: jax.Array, weights: jax.Array, values: jax.Array
) -> _Arrays:
    # A run may be as long as the batch, so its entries are read a window at a time.
    runs = starts.size - 1
    window = min(sources.size, max(runs, 1024))

    def add_window(number: jax.Array, sums: jax.Array) -> jax.Array:
        entries = starts[0] + number * window + lax.iota(_INT, window)
        rows = _take(values, *_take(sources, entries))[0]
        if weights.size:
            rows *= _take(weights, entries)[0][..., None]
        owners = jnp.searchsorted(starts, entries, side="right", method="scan_unrolled") - 1
        return sums + segment_sum(rows, owners, runs, mode="fill")

    zeros = jnp.zeros_like(values, shape=(runs, *values.shape[1:]))
    windows = (starts[-1] - starts[0] + window - 1) // window
    return [lax.fori_loop(np.int32(0), windows, add_window, zeros)]


def _take(table: jax.Array, ids: jax.Array) -> _Arrays:
    zero = np.zeros((), table.dtype).item()
    return [table.at[ids].get(mode="fill", fill_value=zero, wrap_negative_indices=False)]


def _put(table: jax.Array, ids: jax.Array, rows: jax.Array) -> _Arrays:
    # Each dropped row aims at an index of its own, so that none repeats.
    ids = jnp.where((ids >= 0) & (ids < table.shape[0]), ids, ~lax.iota(_INT, ids.size))
    return [table.at[ids].set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)]


def is_native(ctx: mlir.LoweringRuleContext, target: str, reads_table: bool) -> bool:
    """Whether a program for a CPU should call the native kernel `target`."""
    # XLA gives a native call its operands whole, which a sharded table cannot afford. An exported
    # program must run where jaxlayers is not installed.
    return (
        (not reads_table or compat.sees_whole_arrays(ctx))
        and not compat.is_for_export(ctx)
        and native.register(target)
    )


def primitive(name: str, plain: Callable[..., _Arrays]) -> Primitive:
    """Returns a primitive that is `plain` in every respect, but still needs its types."""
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
    *,
    reads_table: bool = False,
    aliases: dict[int, int] | None = None,
) -> Primitive:
    kernel, target = primitive(name, plain), f"jaxlayers_sparse_{name}"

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
        if not is_native(ctx, target, reads_table):
            return mlir.lower_fun(plain)(ctx, *operands, **params)
        attributes = {name: np.int64(value) for name, value in params.items()}
        lower = jax.ffi.ffi_lowering(target, operand_output_aliases=aliases)
        return lower(ctx, *operands, **attributes)

    kernel.def_abstract_eval(abstract)
    mlir.register_lowering(kernel, lower_for_cpu, "cpu")
    return kernel


_group_p = _kernel("group", _group_types, _group)
_sum_runs_p = _kernel(
    "sum_runs",
    lambda starts, _, __, values: [((starts.size - 1, *values.shape[1:]), values.dtype)],
    _sum_runs,
)
_take_p = _kernel(
    "take",
    lambda table, ids: [((ids.size, *table.shape[1:]), table.dtype)],
    _take,
    reads_table=True,
)
_put_p = _kernel(
    "put", lambda table, *_: [(table.shape, table.dtype)], _put, reads_table=True, aliases={0: 0}
)
