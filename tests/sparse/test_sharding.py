"""Tables on eight devices and in two processes."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jaxlayers as jl
from tests.sparse import meshes
from tests.sparse.helpers import assert_as_dense, assert_close, integers, normal, slow
from tests.subprocesses import run_python

pytestmark = pytest.mark.usefixtures("unoptimized")

LAYOUTS = {
    "replicated": (P(), P(("x", "y"))),
    "by row": (P(("x", "y")), P(("x", "y"))),
    "by column": (P(None, ("x", "y")), P(("x", "y"))),
    "by both": (P("x", "y"), P("x")),
}


def make_mesh(kind):
    return jax.make_mesh((4, 2), ("x", "y"), (kind, kind))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("layout", [*slow("replicated", "by row", "by column"), "by both"])
def test_only_the_batch_crosses_between_devices(layout, kind):
    meshes.check(make_mesh(kind), *LAYOUTS[layout])


@pytest.mark.slow
def test_a_dense_gradient_would_fail_that_check():
    def step(params, state, ids):
        return jax.grad(meshes.loss)(params, ids), state, 0.0

    with pytest.raises(AssertionError, match="larger than the batch"):
        meshes.check(make_mesh(AxisType.Auto), *LAYOUTS["replicated"], step)


@pytest.mark.slow
def test_two_processes():
    code = """
        import sys, jax
        from tests.host_worker import join
        join(int(sys.argv[1]), 2, int(sys.argv[2]))
        from tests.sparse import meshes

        kinds = jax.sharding.AxisType
        for spec, kind in [((), kinds.Auto), (("x",), kinds.Auto), ((None, "x"), kinds.Explicit)]:
            meshes.check(jax.make_mesh((4,), ("x",), (kind,)), jax.P(*spec), jax.P("x"))
        print("checked on", jax.local_device_count(), "of", jax.device_count())
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # gRPC would send even loopback traffic to a proxy.
    env = {name: "" for name in os.environ if "_proxy" in name.lower()}
    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(lambda i: run_python(code, port, i, env=env, timeout=240), range(2)):
            assert "checked on 2 of 4" in done.stdout


@pytest.mark.slow
def test_the_whole_step_inside_shard_map():
    def loss(params, ids):
        return lax.pmean(meshes.loss(params, ids), ("x", "y"))

    mesh, (table, batch) = make_mesh(AxisType.Auto), LAYOUTS["replicated"]
    step = meshes.sparse_step(loss, {"table": True, "w": False}, meshes.OPTIMIZER)
    step = jax.shard_map(step, mesh=mesh, in_specs=(P(), P(), batch), out_specs=P())
    meshes.check(mesh, table, batch, step)


@pytest.mark.parametrize(
    ("spec", "kind", "check_vma"),
    [
        pytest.param(P(), AxisType.Auto, True, marks=pytest.mark.slow),
        pytest.param(P(), AxisType.Auto, False, marks=pytest.mark.slow),
        pytest.param(P("y"), AxisType.Explicit, True, marks=pytest.mark.slow),
        (P("x", "y"), AxisType.Auto, True),
    ],
    ids=str,
)
def test_shard_map_inside_the_loss(spec, kind, check_vma):
    def local(table, ids):
        def step(number, ids):
            def look_up():
                return jnp.sin(jl.batch_reindex(table, ids, mode="fill")).sum()

            return number + 1, lax.cond(number > 0, look_up, lambda: look_up() ** 2)

        return lax.scan(step, 0, ids)[1]

    def loss(table, ids):
        out = P(("x", "y"))
        mapped = jax.shard_map(local, in_specs=(spec, P("x")), out_specs=out, check_vma=check_vma)
        return mapped(table, ids).sum()

    with jax.set_mesh(make_mesh(kind)):
        operands = jax.device_put((normal(0, 16, 4), integers(1, -1, 10, 8, 3)), (spec, P("x")))
        assert_as_dense(loss, *operands)


@pytest.mark.slow
@pytest.mark.parametrize("manual", [False, True])
def test_guards_and_norms_on_a_mesh(manual):
    clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))
    optimizer, axes = jl.lazy(optax.apply_if_finite(clipped, 3)), ("x", "y")

    def step(table, ids, average=lambda x: x):
        def loss(table):
            return average(jnp.sin(jl.gather_sum(table, ids, mode="fill")).mean())

        value, grad = jl.sparse_value_and_grad(loss, True)(table)
        grad = jax.tree.map(lambda g: jnp.where(jnp.isfinite(value), g, jnp.zeros_like(g)), grad)
        updates, _ = optimizer.update(grad, optimizer.init(table), table)
        return jl.apply_updates(table, updates), jl.global_norm([grad, table])

    def on_each_device(table, ids):
        return step(table, ids, lambda x: lax.pmean(x, axes))

    operands = normal(0, 16, 4), integers(1, -1, 10, 8, 3)
    expected = jax.jit(step)(*operands)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        operands = jax.device_put(operands, (P() if manual else P("x"), P(axes)))
        program = jax.jit(jax.shard_map(on_each_device, out_specs=P()) if manual else step)
        assert_close(program(*operands), expected)
        for_gpus = program.trace(*operands).lower(lowering_platforms=("cuda",))
        assert "jaxlayers_sparse" not in for_gpus.as_text()
