"""However a loss reads a table, XLA updates a donated table in place and keeps no copy of it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxlayers as jl
from tests.sparse.grad.helpers import slow_except

pytestmark = pytest.mark.usefixtures("unoptimized")


def look_up(table, w, ids):
    # The table's gradient does not depend on the rows, so it is known before they are read.
    return (jl.batch_reindex(table, ids) @ w).sum()


def carried(table, w, ids):
    step = jax.checkpoint(lambda table, ids: (table, jnp.sin(look_up(table, w, ids))))
    return lax.scan(step, table, ids)[1].sum(), None


def handed_on(table, w, ids):
    layer = jax.checkpoint(lambda table, ids: (table, jnp.sin(look_up(table, w, ids))))

    def two_layers(ids):
        same, first = layer(table, ids)
        return first * layer(same, ids + 1)[1]

    return lax.map(two_layers, ids).sum(), None


def logged(statistic):
    return lambda table, w, ids: (look_up(table, w, ids), statistic(lax.stop_gradient(table)))


LOSSES = {
    "carried by a checkpointed scan": carried,
    "handed on by checkpoints in a scan": handed_on,
    "in a checkpoint": lambda *args: (jax.checkpoint(look_up)(*args), None),
    "read again for another lookup's gradient": lambda table, w, ids: (
        jax.checkpoint(lambda: look_up(table, jl.batch_reindex(table, ids[0, 0]), ids))(),
        None,
    ),
    "its maximum logged": logged(jnp.max),
    "its row norms logged": logged(lambda table: jnp.linalg.norm(table, axis=1)),
    "some rows logged": logged(lambda table: {"rows": 2 * table[:10], "label": None}),
    "logged inside jit": jax.jit(logged(jnp.mean)),
    "a frozen lookup": lambda table, w, ids: (
        look_up(table, w, ids) + look_up(lax.stop_gradient(table), w, ids + 1),
        None,
    ),
}


@pytest.mark.parametrize(
    "name", slow_except(LOSSES, "carried by a checkpointed scan", "its maximum logged")
)
def test_scratch_is_under_a_tenth_of_the_table(name):
    if name == "some rows logged" and jax.__version_info__ < (0, 11):
        pytest.skip("JAX 0.10 fuses through an optimization_barrier, and reads the rows twice.")
    optimizer = jl.lazy(optax.sgd(0.1))

    def step(params, ids):
        differentiate = jl.sparse_value_and_grad(
            lambda params: LOSSES[name](*params, ids), (True, False), has_aux=True
        )
        results, grads = differentiate(params)
        updates, _ = optimizer.update(grads, optimizer.init(params), params)
        return jl.apply_updates(params, updates), results

    table, w = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(10**6, 64), (64,)])
    compiled = jax.jit(step, donate_argnums=0).lower((table, w), np.zeros((16, 8), np.int32))
    assert compiled.compile().memory_analysis().temp_size_in_bytes < table.size * 4 / 10
