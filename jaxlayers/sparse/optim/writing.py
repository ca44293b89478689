"""Writes a table's new rows and those of its state, in place.

The one pass that overwrites the state gives both the update and the updated table. A step uses one
of the two, and the other is dropped before it runs.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.interpreters import mlir

from jaxlayers import compat
from jaxlayers.common.varying import varying_axes
from jaxlayers.reindex.backends.entries import sum_dtype
from jaxlayers.sparse import kernels, sharding
from jaxlayers.sparse.optim import bytecode
from jaxlayers.sparse.optim.rounding import round_rows
from jaxlayers.sparse.optim.split_jaxpr import Arrays, Finish, RowFunction, Table
from jaxlayers.sparse.row_grad import Chunk, RowGrad, for_chunks, run_operands, with_rows

_TARGET = "jaxlayers_sparse_update"


def write(
    table: Table, finish: Finish, has_param: bool, seeds: jax.Array | None
) -> list[RowGrad | jax.Array]:
    """Returns the update, and the new arrays: those of the state, and then any parameter."""
    grad, fused = table.grad, None
    if isinstance(finish, RowFunction) and _can_fuse(table):
        fused = bytecode.fuse(finish.eqns, finish.inputs, finish.outputs, has_param)
    if fused is None:
        stored, *arrays = _write_chunks(table, finish, has_param, seeds)
    else:
        operands, tree = jax.tree.flatten((table, finish))
        stored, *arrays = _write_p.bind(
            *operands, call=_Call(tree, fused, has_param), kept=(True,) * (1 + len(table.arrays))
        )
    return [with_rows(grad, stored), *arrays]


def _can_fuse(table: Table) -> bool:
    grad = table.grad
    return (
        grad._runs is not None
        and 0 not in grad.shape
        and all(x.dtype == np.float32 for x in (grad._values, *table.arrays))
        and all(varying_axes(x) == varying_axes(grad) for x in table.arrays)
        and not jax.sharding.get_abstract_mesh().explicit_axes
    )


def _write_chunks(table: Table, finish: Finish, has_param: bool, seeds: jax.Array | None) -> Arrays:
    grad = table.grad

    def write_chunk(chunk: Chunk, carry: Arrays) -> Arrays:
        stored, *arrays = carry
        change, *rows = finish(chunk, arrays)
        change = change.astype(stored.dtype)
        if has_param:
            param = arrays[-1]
            old = sharding.take(param, chunk.ids).astype(stored.dtype)
            new = old + change
            if seeds is not None and sum_dtype(param.dtype) != param.dtype:
                new = round_rows(new.astype(np.float32), chunk.ids, seeds, param.dtype)
                change = new.astype(stored.dtype) - old
            rows.append(new)
        positions = chunk.first + lax.iota(np.int32, chunk.ids.size)
        positions = jnp.where(chunk.ids < grad.shape[0], positions, -1)
        arrays = [sharding.put(x, chunk.ids, new) for x, new in zip(arrays, rows, strict=True)]
        return [kernels.put(stored, positions, change), *arrays]

    zeros = sharding.full(table.types(grad.ids.size)[0], 0)
    return for_chunks(grad, write_chunk, [zeros, *table.arrays])


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    """What the primitive knows beside its operands, the leaves of a Table and a RowFunction."""

    tree: Any
    fused: bytecode.Fused
    has_param: bool


def _plain(*operands: jax.Array, call: _Call, kept: Sequence[bool]) -> Arrays:
    table, finish = jax.tree.unflatten(call.tree, operands)
    return list(itertools.compress(_write_chunks(table, finish, call.has_param, None), kept))


def _native(*operands: jax.Array, call: _Call, kept: Sequence[bool]) -> Arrays:
    table, finish = jax.tree.unflatten(call.tree, operands)
    grad, arrays = table
    scalars = [x if isinstance(x, float) else finish.value(x, {}) for x in call.fused.scalars]
    given = [
        grad.ids,
        *run_operands(grad),
        jnp.stack([jnp.asarray(x, np.float32).reshape(()) for x in scalars]),
    ]
    written = [number for number, keep in enumerate(kept[1:]) if keep]
    updates = jax.ShapeDtypeStruct((grad.ids.size * kept[0], *grad.shape[1:]), np.float32)
    update = jax.ffi.ffi_call(
        _TARGET,
        [updates, *(jax.ShapeDtypeStruct(arrays[i].shape, np.float32) for i in written)],
        input_output_aliases={len(given) + i: 1 + place for place, i in enumerate(written)},
    )
    code = np.array(bytecode.storing_only(call.fused.code, written), np.int32)
    stored, *arrays = update(*given, *arrays, code=code, rows=np.int64(grad.shape[0]))
    return [stored] * kept[0] + arrays


def _types(*operands: ShapedArray, call: _Call, kept: Sequence[bool]) -> list[ShapedArray]:
    (grad, arrays), _ = jax.tree.unflatten(call.tree, operands)
    stored = grad._values.update(shape=(grad._sealed.size, *grad.shape[1:]), weak_type=False)
    return list(itertools.compress([stored, *arrays], kept))


def _lower_for_cpu(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    function = _native if kernels.is_native(ctx, _TARGET, reads_table=True) else _plain
    return mlir.lower_fun(function)(ctx, *operands, **params)


def _drop_unused(used: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """XLA drops what a loop computes in vain, but cannot see into a native kernel."""
    if not any(used):
        return [False] * len(eqn.invars), None
    still = iter(used)
    kept = tuple(keep and next(still) for keep in eqn.params["kept"])
    outvars = list(itertools.compress(eqn.outvars, used))
    return [True] * len(eqn.invars), eqn.replace(
        outvars=outvars, params=eqn.params | {"kept": kept}
    )


_write_p = kernels.primitive("write", _plain)
_write_p.def_abstract_eval(_types)
mlir.register_lowering(_write_p, _lower_for_cpu, "cpu")
compat.register_dce_rule(_write_p, _drop_unused)
