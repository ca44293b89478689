"""memory_loss and host_call on eight devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxlayers as jl
from tests.host.callbacks import (
    Counted,
    assert_close,
    loss_of,
    make_mesh,
    normal,
    on_host,
    reference,
    shard,
    square,
)

X = normal(16, 4)
KINDS = pytest.mark.parametrize("kind", ["Auto", "Explicit"])


def on_each_device(function, mesh, in_specs=None, out_specs=None, **options):
    in_specs, out_specs = in_specs or P("data"), out_specs or P()
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)


@KINDS
@pytest.mark.parametrize("stateful", [False, True])
def test_the_callback_sees_the_whole_batch_once(run, kind, stateful):
    callback = Counted(lambda x, **_: square(x))
    mesh = make_mesh(kind, (4, 2), ("data", "model"))
    x = shard(X, mesh, "data", "model")
    with jax.set_mesh(mesh):
        loss = loss_of(callback, user_state=[] if stateful else None)
        value, grad = run(jax.value_and_grad(loss))(x)
    assert_close((value, grad), ((X**2).mean(), X / 32))
    assert_close(callback.calls, [(X,)])
    assert jax.typeof(grad) == jax.typeof(x)
    assert grad.sharding.is_equivalent_to(x.sharding, 2)


@KINDS
@pytest.mark.parametrize("in_context", [True, False])
@pytest.mark.slow
def test_vmap_over_a_sharded_axis_stays_sharded(kind, in_context):
    mesh = make_mesh(kind)
    x = shard(X, mesh, "data")
    with jax.set_mesh(mesh if in_context else None):
        actual = jax.jit(jax.vmap(jax.value_and_grad(loss_of(square))))(x)
    assert_close(actual, ((X**2).mean(1), X / 2))
    assert all(leaf.sharding.is_equivalent_to(x.sharding, leaf.ndim) for leaf in actual)


@pytest.mark.usefixtures("x64")
def test_64_bit_values_cross_whole():
    def callback(x, n):
        return jl.LossResult(jnp.asarray(x)[0], (x, None), aux=n + 1)

    x, n = shard((np.full(8, 1 + 2.0**-40), np.full(8, 2**40)), make_mesh("Auto"), "data")
    (value, aux), grad = jax.jit(jax.value_and_grad(loss_of(callback, aux_like=n), has_aux=True))(
        x, n
    )
    assert {value.item(), *grad.tolist()} == {1 + 2.0**-40}
    assert set(aux.tolist()) == {2**40 + 1}


@pytest.mark.parametrize("check_vma", [True, False])
def test_axis_name_sums_loss_and_count_but_not_aux(check_vma):
    def callback(x, shared, user_state):
        user_state.append(x)
        return jl.LossResult(x * shared, (shared + 0 * x, x.sum(0)), aux=x[:, 0])

    seen = []
    mesh = make_mesh("Explicit")
    loss = loss_of(callback, axis_name="data", aux_like=X[:2, 0], user_state=seen)
    loss = on_each_device(loss, mesh, (P("data"), P()), (P(), P("data")), check_vma=check_vma)
    step = jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))
    with jax.set_mesh(mesh):
        (value, aux), grads = step(shard(X, mesh, "data"), X[0])
    assert_close((value, aux), ((X * X[0]).mean(), X[:, 0]))
    assert_close(grads, (np.tile(X[0], (16, 1)) / 64, X.sum(0) / 64))
    assert sorted(x.tolist() for x in seen) == sorted(x.tolist() for x in np.split(X, 8))


@pytest.mark.parametrize(
    "gradient", ["scaled_input", "autodiff", jl.FiniteDifference(0.1)], ids=str
)
@pytest.mark.slow
def test_gradient_inside_shard_map_over_two_axes_matches_one_device(gradient):
    def gradients(x, shared, **options):
        loss = loss_of(lambda x, w: (x @ w) ** 2, gradient=gradient, **options)
        return jax.grad(loss, (0, 1))(x, shared)

    axes = ("a", "b")
    mesh = make_mesh("Auto", (4, 2), axes)
    specs = (P(axes), P())
    step = on_each_device(lambda *xs: gradients(*xs, axis_name=axes), mesh, specs, specs)
    assert_close(jax.jit(step)(X, X[0]), jax.jit(gradients)(X, X[0]), atol=1e-4)


def test_scaled_input_counts_an_input_that_is_split_over_one_of_two_axes_once():
    axes = ("a", "b")
    loss = loss_of(lambda x, y: 2.0, gradient="scaled_input", axis_name=axes)
    loss = on_each_device(loss, make_mesh("Auto", (4, 2), axes), (P(axes), P("a")))
    assert_close(jax.jit(jax.grad(loss, (0, 1)))(X, X), (2 * X, 2 * X))


def test_without_axis_name_each_device_has_its_own_loss(run):
    mesh = make_mesh("Auto")
    each = on_each_device(lambda x: jl.memory_loss(square, x)[None], mesh, out_specs=P("data"))
    assert_close(run(each)(X), (X**2).reshape(8, -1).mean(1))


def test_devices_draw_their_own_noise():
    loss = loss_of(
        np.sum, gradient=jl.EvolutionStrategy(1), key=jax.random.key(0), axis_name="data"
    )
    grad = jax.jit(jax.grad(on_each_device(loss, make_mesh("Auto"))))(np.zeros(8, np.float32))
    assert len(np.unique(grad)) == 8


@pytest.mark.parametrize("placed", ["by the arguments", "by jit"])
def test_a_sharded_step_with_no_mesh_in_context(placed):
    callback = Counted(lambda x: jl.LossResult(x**2, 2 * x, aux=x > 0))
    step = jax.value_and_grad(loss_of(callback, aux_like=X > 0), has_aux=True)
    # The devices are out of order, which a mesh made up for the call must not mind.
    mesh = jax.sharding.Mesh(np.roll(jax.devices(), 3).reshape(2, 4), ("data", "model"))
    if placed == "by jit":
        actual = jax.jit(step, in_shardings=jax.NamedSharding(mesh, P("data", "model")))(X)
    else:
        actual = jax.jit(step)(shard(X, mesh, "data", "model"))
    assert_close(actual, (((X**2).mean(), X > 0), X / 32))
    assert_close(callback.calls, [(X,)])


@KINDS
@pytest.mark.parametrize("source", ["vjp", "differences"])
@pytest.mark.parametrize("mapped", [False, True])
def test_host_call_and_its_gradient_are_sharded_like_the_batch(kind, source, mapped):
    def step(layer, x):
        def loss(x):
            y = layer(x, X[0])
            return (y**2).sum(), y

        grad = jax.grad(loss, has_aux=True)
        return jax.jit(jax.vmap(grad) if mapped else grad)(x)

    mesh = make_mesh(kind, (4, 2), ("data", "model"))
    x = shard(X, mesh, "data")
    with jax.set_mesh(mesh):
        grad, y = step(on_host(source), x)
    assert_close((grad, y), step(reference, X), atol=1e-3)
    assert grad.sharding.is_equivalent_to(x.sharding, 2)
    assert y.sharding.is_equivalent_to(x.sharding, 2)


@pytest.mark.parametrize("source", ["vjp", "differences"])
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.slow
def test_host_call_in_shard_map_sums_the_gradient_of_a_shared_input(source, check_vma):
    def gradients(layer):
        return jax.jit(jax.grad(lambda *xs: (layer(*xs) ** 2).sum(), (0, 1)))(X, X[0])

    layer, mesh = on_host(source, axis_name="data"), make_mesh("Auto")
    layer = on_each_device(layer, mesh, (P("data"), P()), P("data"), check_vma=check_vma)
    assert_close(gradients(layer), gradients(reference), atol=2e-3)
