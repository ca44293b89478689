"""A loss behaves as it does under jax.grad, with today's JAX and with its upgrade flags."""

import contextlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import set_current_trace, take_current_trace

import jaxlayers as jl
from tests.sparse.grad.helpers import slow_except
from tests.sparse.grad.test_value_and_grad import IDS, PLACES, TABLE, look_up, scanned
from tests.sparse.helpers import assert_as_dense, assert_close

pytestmark = pytest.mark.usefixtures("unoptimized")


def reversal(table, ids):
    strength = jnp.tanh(ids.mean(dtype=np.float32) / 20)
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, cotangent: (-strength * cotangent,))
    return jnp.sin(reverse(jl.batch_reindex(table, ids, mode="fill"))).sum()


def straight_through(table, ids):
    rows = jl.batch_reindex(table, ids, mode="fill")
    small = jnp.abs(rows) < 1
    quantize = jax.custom_jvp(lambda x: jnp.round(x))
    quantize.defjvp(lambda x, dx: (jnp.round(x[0]), jnp.where(small, dx[0], 0)))
    return jnp.sin(quantize(rows)).sum()


@pytest.mark.parametrize("loss", [reversal, straight_through])
def test_a_custom_derivative_may_close_over_an_array_of_the_loss(loss):
    assert_as_dense(loss, TABLE, IDS)


def test_the_loss_runs_once_and_sees_values_outside_jit():
    signs = []

    def loss(table):
        total = jl.batch_reindex(table, [1]).sum()
        signs.append(1.0 if total > 0 else -1.0)
        return signs[-1] * total

    value, grad = jl.sparse_value_and_grad(loss, True)(-jnp.ones((3, 2)))
    assert (signs, value, grad.to_dense().tolist()) == ([-1], 2, [[0, 0], [-1, -1], [0, 0]])


def test_no_tracer_leaks():
    with jax.checking_leaks():
        value, _ = jax.eval_shape(jl.sparse_value_and_grad(scanned, True), TABLE, IDS)
    assert value.shape == ()


@pytest.mark.slow
def test_the_gradient_can_be_differentiated_again():
    def loss(params):
        return jnp.sin(params[1] * jl.gather_sum(params[0], IDS, mode="fill")).sum()

    def through(differentiate):
        return jax.jit(jax.grad(lambda params: differentiate(params)[1][1] ** 2))((TABLE, 0.1))

    actual = through(jl.sparse_value_and_grad(loss, (True, False)))
    assert_close(actual, through(jax.value_and_grad(loss)), 1e-4)


def test_one_array_may_be_two_tables():
    def loss(params):
        return look_up(params[0], IDS[0]) * look_up(params[1], IDS[1])

    assert_as_dense(loss, (TABLE, TABLE))


def test_a_lookup_that_the_loss_ignores_has_zero_rows():
    def loss(table):
        return look_up(table, [2]), look_up(table, [5])

    _, grad = jax.jit(jl.sparse_value_and_grad(loss, True, has_aux=True))(TABLE)
    assert grad.ids.tolist() == [2, 5]
    assert_close(grad.rows, jnp.stack([jnp.cos(TABLE[2]), jnp.zeros(6)]))


@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
def test_a_custom_derivative_may_not_close_over_a_table(kind):
    def loss(params):
        scale = kind(lambda x: x * look_up(params[0], IDS))
        if kind is jax.custom_jvp:
            scale.defjvp(lambda x, dx: (scale(*x), dx[0]))
        else:
            scale.defvjp(lambda x: (scale(x), None), lambda _, cotangent: (cotangent,))
        return scale(params[1])

    for differentiated in (jax.grad(loss), jl.sparse_value_and_grad(loss, (True, False))):
        with pytest.raises((jax.errors.UnexpectedTracerError, TypeError)):
            jax.jit(differentiated)((TABLE, 2.0))


def test_a_use_that_is_not_intercepted_is_an_error():
    def loss(table):
        with take_current_trace() as trace, set_current_trace(trace.parent_trace):
            return table.sum()

    with pytest.raises(ValueError, match="table params is used by a transformation"):
        jax.eval_shape(jl.sparse_value_and_grad(loss, True), TABLE)


class Model(eqx.Module):
    table: jax.Array
    scale: jax.Array

    def __call__(self, ids, *, key):
        return self.scale * look_up(self.table, ids) + jax.random.normal(key)


@pytest.mark.parametrize(
    "tables",
    [
        Model(True, False),
        lambda model: jax.tree.map(lambda x: x.ndim == 2, model),
        jax.tree_util.Partial(jax.tree.map, lambda x: x.ndim == 2),
    ],
)
def test_a_mask_that_is_an_equinox_model_is_not_called(tables):
    def loss(model):
        return model(IDS, key=jax.random.key(0))

    assert_as_dense(loss, Model(TABLE, jnp.array(2.0)), tables=tables)


@contextlib.contextmanager
def upgraded_jax():
    """Sets every flag whose help says that a later JAX will enable it by default."""
    if jax.__version_info__ < (0, 11):
        pytest.skip("In JAX 0.10, jax_remat3 differentiates even the constants of a checkpoint.")
    flags = [
        name
        for name, (_, _, details) in jax.config.meta.items()
        if "enabled by default in future" in details.get("help", "") and not jax.config.values[name]
    ]
    assert "jax_scan3" in flags
    for flag in flags:
        jax.config.update(flag, True)
    try:
        yield
    finally:
        for flag in flags:
            jax.config.update(flag, False)


def named(table, ids):
    policy = jax.checkpoint_policies.save_only_these_names("table")
    loss = jax.checkpoint(
        lambda table: look_up(checkpoint_name(table, "table"), ids), policy=policy
    )
    return loss(table)


UPGRADED = PLACES | {
    "named": named,
    "maximum": lambda table, ids: jnp.sin(jl.gather_max(table, ids, mode="fill")).sum(),
    "custom_vjp": reversal,
    "custom_jvp": straight_through,
    "scan in remat": jax.checkpoint(scanned),
}


@pytest.mark.parametrize("place", slow_except(UPGRADED, "named", "custom_vjp", "scan in remat"))
def test_under_the_upgrade_flags_of_jax(place):
    def sparse(table, ids):
        value, grad = jl.sparse_value_and_grad(UPGRADED[place], True)(table, ids)
        return value, grad.to_dense()

    with upgraded_jax():
        actual = jax.jit(sparse)(TABLE, IDS)
    assert_close(actual, jax.jit(jax.value_and_grad(UPGRADED[place]))(TABLE, IDS))


def test_a_refusal_under_the_upgrade_flags_names_the_table_and_the_line():
    loss = jax.checkpoint(lambda table: lax.map(lambda x: (x * table).sum(), jnp.ones(2)).sum())
    with upgraded_jax(), pytest.raises(ValueError, match=r"params is used by `mul` at .*intercept"):
        jl.sparse_value_and_grad(loss, True)(TABLE)
