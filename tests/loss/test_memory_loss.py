"""What memory_loss computes, for each kind of input, result and option."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import jaxlayers as jl
from tests.host.callbacks import Counted, assert_close, loss_of, normal, square

X = normal(4, 3)


@settings(max_examples=12)
@given(st.data(), array_shapes(max_side=3, min_side=0), st.floats(-4, 4, width=32))
def test_normalizations_match_their_definitions(data, shape, weight):
    x = normal(*shape)
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    divisors = {"valid": x.size, "full": x.sum(axis).size, "batch_size": len(x), "none": 1}
    for name, divisor in divisors.items():
        loss = loss_of(square, normalization=name, class_axis=axis, weight=weight)
        scale = weight / max(divisor, 1)
        assert_close(jax.value_and_grad(loss)(x), (scale * (x**2).sum(), scale * 2 * x))


def test_full_reads_the_first_floating_input(run):
    def callback(labels, x, other):
        return 24.0

    inputs = np.arange(7), X, np.ones(5, np.float32)
    assert run(loss_of(callback, normalization="full"))(*inputs) == 6
    assert run(loss_of(callback, normalization="full", class_axis=None))(*inputs) == 2


@pytest.mark.parametrize(("count", "divisor"), [(None, 1), (0, 1), (0.5, 0.5), (np.uint8(4), 4)])
def test_a_scalar_is_divided_by_its_count_alone(run, count, divisor):
    loss = loss_of(lambda x: (6.0, np.ones(x.shape), None, count))
    value, grad = run(jax.value_and_grad(loss))(X)
    assert value.dtype == grad.dtype == np.float32
    assert_close((value, grad), (6 / divisor, 1 / divisor))


def test_pytrees_with_none_for_leaves_and_subtrees(run):
    def callback(params, labels, frozen):
        assert labels.dtype == np.int32
        grads = {"a": params["b"][0], "b": (params["a"], None), "c": None, "unset": None}
        return (params["a"] * params["b"][0]).sum(), (grads, None, None)

    params = {"a": X, "b": (2 * X, 1.0), "c": {"d": X, "e": X}, "unset": None}
    grads = run(jax.grad(loss_of(callback), (0, 2)))(params, np.arange(4), [X, X])
    expected = {"a": 2 * X, "b": (X, 0), "c": {"d": 0, "e": 0}, "unset": None}
    assert_close(grads, (expected, [0, 0]))


@pytest.mark.parametrize("gradient", ["callback", jl.FiniteDifference()], ids=["own", "estimated"])
@pytest.mark.parametrize("limit", [0.0, -9.0], ids=["some masked", "all masked"])
def test_masked_values_count_for_nothing(run, gradient, limit):
    def callback(x):
        shown = np.ma.array(x, mask=limit < X)
        return jl.LossResult(3 * shown, 3 + 0 * shown if gradient == "callback" else None)

    kept = limit >= X
    expected = 3 * X[kept].sum() / max(kept.sum(), 1), 3 * kept / max(kept.sum(), 1)
    assert_close(run(jax.value_and_grad(loss_of(callback, gradient=gradient)))(X), expected, 1e-3)


def test_masks_in_a_list_and_the_masked_constant():
    rows = [np.ma.array([2.0, 99.0], mask=[0, 1]), np.ma.array([4.0, 6.0])]
    assert jl.memory_loss(lambda: rows) == 4
    assert jl.memory_loss(lambda: [[row] for row in rows]) == 4
    assert jl.memory_loss(lambda: jl.LossResult(np.ma.masked, count=np.ma.masked)) == 0


def test_no_inputs(run):
    assert run(loss_of(lambda: [1.0, 2.0], weight=2))() == 3


@pytest.mark.parametrize("gradient", ["callback", "autodiff"])
def test_a_traced_weight_has_a_gradient_too(run, gradient):
    def loss(x, weight):
        callback = square if gradient == "callback" else jnp.square
        return 3 * jl.memory_loss(callback, x, weight=weight, gradient=gradient)

    assert_close(run(jax.grad(loss, (0, 1)))(X, 0.5), (3 * X / X.size, 3 * (X**2).mean()))


@pytest.mark.parametrize("gradient", ["callback", "autodiff", jl.FiniteDifference()], ids=str)
def test_aux(run, gradient):
    def callback(x):
        grads = 2 * x if gradient == "callback" else None
        return jl.LossResult(x**2, grads, aux={"best": x.argmax(1), "mean": x.mean(), "ok": True})

    like = {"best": np.zeros(4, int), "mean": jax.ShapeDtypeStruct((), jnp.float32), "ok": False}
    loss = loss_of(callback, aux_like=like, gradient=gradient)
    (value, aux), grad = run(jax.value_and_grad(loss, has_aux=True))(X)
    assert_close(aux, {"best": X.argmax(1), "mean": X.mean(), "ok": True})
    assert [leaf.dtype for leaf in aux.values()] == [np.int32, np.float32, np.bool_]
    assert_close((value, grad), ((X**2).mean(), X / 6), atol=1e-4)


def test_scaled_input_is_mycaffes_rule(run):
    loss = loss_of(
        lambda x, n, y: 8.0, gradient="scaled_input", normalization="batch_size", weight=3
    )
    value, grads = run(jax.value_and_grad(loss, (0, 2)))(X, np.arange(4), X[0])
    assert_close((value, grads), (6, (6 * X, 6 * X[0])))


def test_autodiff_stays_on_the_device_and_holds_the_count_constant():
    loss = loss_of(lambda x: jl.LossResult(x**3, count=x.sum()), gradient="autodiff")
    x = jnp.array([1.0, 3.0])
    assert "callback" not in jax.jit(jax.grad(loss)).lower(x).as_text()
    assert_close(jax.hessian(loss)(x), np.diag([6 / 4, 18 / 4]))


@pytest.mark.parametrize("gradient", ["callback", "autodiff"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_floats_are_summed_in_float32(run, dtype, gradient):
    # The sum, and the gradient before it is normalized, are beyond both dtypes.
    def callback(x):
        return (x.sum() * 1e5, np.full(x.shape, 1e5), None, 3e8) if gradient == "callback" else x

    value, grad = run(jax.value_and_grad(loss_of(callback, gradient=gradient)))(
        jnp.ones(3000, dtype)
    )
    assert (value.dtype, value, grad.dtype) == (np.float32, 1, dtype)
    np.testing.assert_array_equal(grad, np.full(3000, 1 / 3000, dtype))


@pytest.mark.usefixtures("x64")
def test_x64_keeps_every_bit(run):
    x = np.array([1 + 2.0**-40])
    value, grad = run(jax.value_and_grad(loss_of(lambda x: (jnp.asarray(x), x))))(x)
    assert value.item() == grad.item() == x.item()
    assert run(loss_of(square))(X).dtype == np.float32


def test_complex_inputs_can_be_constants(run):
    loss = loss_of(lambda x, z: (x * abs(z), (abs(z), None)))
    assert run(jax.grad(loss))(2.0, 3 + 4j) == 5


def test_the_callback_may_keep_its_inputs_and_reuse_its_buffers(run):
    buffer = np.empty_like(X)
    callback = Counted(lambda x: (0.0, np.multiply(x, 2, out=buffer)))
    step = run(jax.grad(lambda x: jl.memory_loss(callback, x + 1)))
    grads = [jax.block_until_ready(step(X * i)) for i in range(4)]
    assert_close(grads, [2 * (X * i + 1) for i in range(4)])
    assert_close(callback.calls, [(X * i + 1,) for i in range(4)])
    assert all(type(x) is np.ndarray and not x.flags.writeable for (x,) in callback.calls)
