"""Writes a table's new rows and those of its state, in place.

One pass over the touched rows overwrites the optimizer's state. That pass returns both the update
and the updated table, because neither could be computed later, once the old state is gone. A
training step usually uses only one of the two, and the unused result is dropped at compile time. On
a CPU the pass is one C++ kernel if `bytecode.py` can express the optimizer. Otherwise it is an XLA
loop over chunks of rows.

For example, take SGD with momentum 0.5 and a learning rate of 1, and a gradient of 2 in row 1:

    momentum    [2, 2, 2] becomes [2, 3, 2], since 0.5 * 2 + 2 = 3
    update      one row, -3, for the id 1
    table       [9, 9, 9] becomes [9, 6, 9]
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
from jaxlayers.sparse.optim.split_jaxpr import Arrays, RowFunction, Table, read
from jaxlayers.sparse.sorted_grad import Chunk, for_chunks

_TARGET = "jaxlayers_sparse_update"


def write(table: Table, function: RowFunction, has_param: bool, seeds: jax.Array | None) -> Arrays:
    """Runs an optimizer on the touched rows of one table, and overwrites those rows in place.

    Args:
        table: The gradient, and the arrays to overwrite.
        function: Computes rows of the update and of the new state, from the old rows.
        has_param: Whether the last of `table.arrays` is the parameter. The rest are state.
        seeds: Two uint32 for stochastic rounding, or None to round to the nearest value.

    Returns:
        The rows of the update, followed by the new value of each of `table.arrays`.
    """
    fused = bytecode.fuse(function, has_param) if _can_fuse(table) else None
    if fused is None:
        return _write_chunks(table, function, has_param, seeds)
    operands, tree = jax.tree.flatten((table, function))
    kept = (True,) * (1 + len(table.arrays))
    return _write_p.bind(*operands, call=_Call(tree, fused, has_param), kept=kept)


def _can_fuse(table: Table) -> bool:
    grad = table.grad
    return (
        0 not in grad.shape
        and all(x.dtype == np.float32 for x in (grad.rows, *table.arrays))
        and all(varying_axes(x) == varying_axes(grad) for x in table.arrays)
        and not jax.sharding.get_abstract_mesh().explicit_axes
    )


def _write_chunks(
    table: Table, function: RowFunction, has_param: bool, seeds: jax.Array | None
) -> Arrays:
    grad = table.grad

    def write_chunk(chunk: Chunk, carry: Arrays) -> Arrays:
        stored, *arrays = carry
        # `materialize` makes XLA finish reading this chunk's rows of the state and the table before
        # it overwrites any. Otherwise XLA could fuse the read of the state into the write of the
        # table, say, and might then copy the whole state to keep its old values.
        inputs = compat.materialize(read(chunk, arrays))
        change, *rows = function(chunk.ids, inputs)
        change = change.astype(stored.dtype)
        if has_param:
            param, old = arrays[-1], inputs[-1].astype(stored.dtype)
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
    """The static parameter of `_write_p`, the primitive that updates a table and its state.

    Attributes:
        tree: The pytree structure that turns the operands back into a pair: a `Table` (a gradient
            and the arrays to overwrite) and a `RowFunction` (the optimizer's work on each row).
        fused: The optimizer's arithmetic, as instructions for the C++ kernel.
        has_param: Whether the last of the `Table`'s arrays is the parameter.
    """

    tree: Any
    fused: bytecode.Fused
    has_param: bool


def _plain(*operands: jax.Array, call: _Call, kept: Sequence[bool]) -> Arrays:
    table, function = jax.tree.unflatten(call.tree, operands)
    return list(itertools.compress(_write_chunks(table, function, call.has_param, None), kept))


def _native(*operands: jax.Array, call: _Call, kept: Sequence[bool]) -> Arrays:
    table, function = jax.tree.unflatten(call.tree, operands)
    grad, arrays = table
    scalars = [x if isinstance(x, float) else function.value(x) for x in call.fused.scalars]
    runs = grad.as_runs()
    given = [
        grad.ids,
        runs.starts,
        *runs.operands(),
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
    stored = grad.rows.update(weak_type=False)
    return list(itertools.compress([stored, *arrays], kept))


def _lower_for_cpu(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    lowered = _native if kernels.is_native(ctx, _TARGET, reads_table=True) else _plain
    return mlir.lower_fun(lowered)(ctx, *operands, **params)


def _drop_unused(used: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """Removes the unused results of a `_write_p` equation, during JAX's dead-code elimination.

    XLA cannot remove work from inside a C++ kernel. So the equation's parameter `kept` has a flag
    for each possible result, and the kernel writes only the results whose flag is true.
    """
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
