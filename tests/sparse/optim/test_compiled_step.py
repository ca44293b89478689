"""What a step compiles to: in place, with little scratch, and natively as in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlayers as jl
from tests.sparse.helpers import assert_close, integers, normal, slow, sparse_step
from tests.subprocesses import run_python

CLIPPED_ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
HALF_ADAM = optax.adam(0.1, mu_dtype=jnp.bfloat16)
# Its norm reads the old state, and nothing that is written depends on that norm.
MONITORED_ADAM = optax.chain(optax.adam(0.1), optax.monitor({"norm": optax.tree.norm}))
LOSSES = {
    # No cotangent depends on this lookup, so the data flow does not order it before the update.
    "ids": lambda t, ids: jl.batch_reindex(t[0], ids[:, :2], dtype=np.float32).sum(),
    "bags": lambda t, ids: jnp.sin(jl.gather_sum(t[0], ids)).sum(),
    "dots": lambda t, ids: jnp.sin(jl.gather_dot(t[0], ids[:, 0], t[1], ids[:, 1])).sum(),
}


@pytest.mark.parametrize(
    ("loss", "optimizer", "dtype"),
    [
        ("ids", optax.sgd(0.1), np.float32),
        pytest.param("ids", CLIPPED_ADAM, jnp.bfloat16, marks=pytest.mark.slow),
        ("bags", optax.apply_if_finite(CLIPPED_ADAM, 3), np.float32),
        pytest.param("bags", HALF_ADAM, np.float32, marks=pytest.mark.slow),
        pytest.param("bags", MONITORED_ADAM, np.float32, marks=pytest.mark.slow),
        pytest.param("dots", jl.rowwise_adagrad(0.1), np.float32, marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("unoptimized")
def test_a_step_is_in_place_and_needs_little_scratch(loss, optimizer, dtype):
    table, optimizer = jax.ShapeDtypeStruct((10**6, 64), dtype), jl.lazy(optimizer)
    step = jax.jit(sparse_step(LOSSES[loss], True, optimizer), donate_argnums=(0, 1))
    state, ids = jax.eval_shape(optimizer.init, [table] * 2), np.zeros((4096, 50), np.int32)
    program = step.lower([table] * 2, state, ids, rounding_key=jax.random.key(0)).compile()
    memory, size = program.memory_analysis(), table.size * table.dtype.itemsize
    assert memory.temp_size_in_bytes < 0.05 * size
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 1000


def odd_arithmetic(g, p):
    chosen = jnp.where((g >= p) != (g <= 0.5), -jnp.abs(g), jnp.minimum(g, 0.1) * (g < 0))
    return chosen + jnp.zeros_like(g).sum(-1, keepdims=True)


OPTIMIZERS = {
    "adamw": (CLIPPED_ADAM, 43),
    "rowwise": (jl.rowwise_adagrad(0.1), 85),
    "one column": (optax.chain(optax.clip(0.5), optax.adagrad(0.1), jl.rowwise_adagrad(0.1)), 1),
    "yogi and lion": (optax.chain(optax.yogi(0.1), optax.lion(0.1)), 16),
    "guarded": (optax.apply_if_finite(optax.adam(0.1), 3), 5),
    "comparisons": (optax.stateless(odd_arithmetic), 3),
}


@pytest.mark.usefixtures("unoptimized")
@pytest.mark.parametrize("name", ["rowwise", *slow(*(n for n in OPTIMIZERS if n != "rowwise"))])
def test_the_fused_kernel_equals_plain_jax(name):
    optimizer, width = jl.lazy(OPTIMIZERS[name][0]), OPTIMIZERS[name][1]

    def loss(table):
        ids, weights = integers(1, -1, 400, 50, 9), normal(2, 50, 9)
        return jnp.sin(jl.gather_sum(table, ids, weights=weights, mode="fill")).sum()

    @jax.jit
    def step(table):
        grad = jl.sparse_value_and_grad(loss, True)(table)[1]
        state = optimizer.update(grad, optimizer.init(table), table)[1]
        updates, state = optimizer.update(grad * 3, state, table)
        return jl.apply_updates(table, updates), updates.rows, jax.tree.leaves(state)

    table = normal(0, 400, width)
    native, plain = step.lower(table), jax.export.export(step)(table)
    assert "jaxlayers_sparse_update" in native.as_text()
    assert "jaxlayers_sparse" not in plain.mlir_module()
    assert_close(native.compile()(table), plain.call(table))


@pytest.mark.slow
def test_the_number_of_cores_changes_no_bit():
    code = """
        import hashlib, os, sys
        if sys.argv[1] == "one" and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import jax, numpy as np, optax, jaxlayers as jl

        rng, optimizer = np.random.default_rng(0), jl.lazy(optax.adam(0.1))
        table, rows = rng.normal(size=(2, 20_000, 64)).astype("f4")

        @jax.jit
        def step(table, ids, rows):
            grad = jl.RowGrad(ids, rows, len(table))
            updates, state = optimizer.update(grad, optimizer.init(table), table)
            return grad.rows, state[0].nu, jl.apply_updates(table, updates)

        results = step(table, rng.zipf(1.1, 20_000) % 20_000, rows)
        print(hashlib.sha256(np.stack(results).tobytes()).hexdigest())
    """
    one, every = (run_python(code, cores).stdout for cores in ("one", "all"))
    assert len(one) > 64
    assert one == every
