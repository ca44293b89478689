"""The sparse programs that accelerators get: their loops, and their results when run on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

import jaxlayers as jl
from jaxlayers.sparse import sorted_grad
from tests.sparse.helpers import assert_close, integers, normal

OPTIMIZER = jl.lazy(
    optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)), 3)
)


def step(table, ids):
    def loss(table):
        return jnp.sin(jl.gather_sum(table, ids, weights=jnp.cos(1.0 * ids), mode="fill")).sum()

    grad = jl.sparse_value_and_grad(loss, True)(table)[1]
    updates, state = OPTIMIZER.update(grad, OPTIMIZER.init(table), table)
    added = jl.apply_updates(table, grad + grad)
    return jl.apply_updates(table, updates), state, jl.global_norm(grad), added


def loops_of_unknown_length(lowered):
    """Counts the loops whose counter is not compared with a constant."""
    limits = []

    def visit(operation):
        if operation.name == "stablehlo.while":
            *_, compare, _ = operation.regions[0].blocks[0].operations
            limit = compare.operands[1]
            if isinstance(limit.owner, ir.Block):
                limit = operation.operands[ir.BlockArgument(limit).arg_number]
            limits.append(isinstance(limit.owner, stablehlo.ConstantOp))
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(visit)
    return limits.count(False)


@pytest.mark.parametrize("bags", [64, pytest.param(32_768, marks=pytest.mark.slow)])
def test_only_a_cpu_gets_loops_of_unknown_length(bags):
    table = jax.ShapeDtypeStruct((2 * 10**6, 64), np.float32)
    traced = jax.jit(step).trace(table, jax.ShapeDtypeStruct((bags, 50), np.int32))
    assert loops_of_unknown_length(traced.lower(lowering_platforms=("cpu",))) > 0
    for platform in ("cuda", "tpu"):
        lowered = traced.lower(lowering_platforms=(platform,))
        assert loops_of_unknown_length(lowered) == 0
        assert "jaxlayers_sparse" not in lowered.as_text()
        assert "stablehlo.scatter" in lowered.as_text()


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimized")
@pytest.mark.parametrize(("rows", "values_in_a_chunk"), [(13, 2**24), (11, 12)])
def test_an_accelerators_program_gives_the_same_result(rows, values_in_a_chunk, monkeypatch):
    monkeypatch.setattr(sorted_grad, "_ACCELERATOR_CHUNK_VALUES", values_in_a_chunk)
    operands = normal(0, rows, 3), integers(1, -1, rows, 8, 2)
    anywhere = [jax.export.DisabledSafetyCheck.platform()]

    def leaves(*operands):
        return jax.tree.leaves(step(*operands))

    # A TPU gets the same steps as a GPU, whose `cumsum` the compiler for CPUs cannot take.
    program = jax.export.export(jax.jit(leaves), platforms=["tpu"], disabled_checks=anywhere)
    assert_close(program(*operands).call(*operands), jax.jit(leaves)(*operands))
