import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import jaxlayers as jl
from tests.host.callbacks import Counted, assert_close, loss_of, normal

KEY = jax.random.key(0)
X = normal(4, 3)


def estimated(callback, estimator, key=KEY, argnums=0, **options):
    loss = loss_of(callback, gradient=estimator, key=key, normalization="none", **options)
    return jax.grad(loss, argnums)


@settings(max_examples=10)
@given(array_shapes(min_dims=0, min_side=0, max_side=3), st.booleans(), st.integers(0, 99))
def test_finite_differences_match_the_derivative(shape, independent, seed):
    x = np.asarray(normal(*shape, seed=seed))
    estimator = jl.FiniteDifference(independent=independent and x.ndim > 0)
    assert_close(estimated(np.sin, estimator)(x), np.cos(x), atol=1e-4)


def test_the_step_is_relative_to_each_element(run):
    x = np.float32([0, 1e-9, -3, 1e7])
    grad = run(estimated(lambda x: x**2 + x, jl.FiniteDifference()))(x)
    assert_close(grad, 2 * x + 1, rtol=1e-4)


@pytest.mark.usefixtures("x64")
def test_float64_gets_a_finer_step():
    x = X.astype(np.float64)
    assert_close(estimated(np.exp, jl.FiniteDifference())(x), np.exp(x), rtol=1e-9, atol=0)


def test_bfloat16_is_probed_in_float32():
    x = jnp.array([1.0, -2.5], jnp.bfloat16)
    np.testing.assert_array_equal(estimated(np.square, jl.FiniteDifference(1e-3))(x), 2 * x)


def test_masked_logits_get_no_gradient():
    grad = estimated(np.logaddexp.reduce, jl.FiniteDifference())(np.float32([0, -np.inf, 0]))
    assert_close(grad, np.array([0.5, 0, 0.5]), atol=1e-4)


def test_steps_as_a_pytree(run):
    # The central difference of x ** 3 at 0 is the square of the step.
    estimator = jl.FiniteDifference(({"a": 0.5, "b": 2.0}, None))
    loss = estimated(lambda p, n: p["a"] ** 3 + p["b"][0] ** 3, estimator)
    assert_close(run(loss)({"a": 0.0, "b": [0.0]}, 1), {"a": 0.25, "b": [4.0]})
    assert hash(estimator) == hash(jl.FiniteDifference(({"a": 0.5, "b": 2.0}, None)))


@pytest.mark.parametrize("independent", [False, True])
def test_evolution_estimates_the_smoothed_gradient(run, independent):
    # Under Gaussian noise, sin(x) averages to sin(x) * exp(-sigma ** 2 / 2).
    estimator = jl.EvolutionStrategy(2000, sigma=(1.0, 0.5), independent=independent)
    x = X[:2, :2]
    grads = run(estimated(lambda x, y: np.sin(x) + np.sin(y), estimator, argnums=(0, 1)))(x, x)
    assert_close(grads, (np.cos(x) * np.exp(-1 / 2), np.cos(x) * np.exp(-1 / 8)), atol=0.2)


def test_independent_rows_add_no_variance():
    x = np.zeros((400, 1), np.float32)
    errors = [
        np.std(estimated(lambda x: x, jl.EvolutionStrategy(32, independent=independent))(x))
        for independent in (True, False)
    ]
    assert_close(errors, [np.sqrt(2 / 32), np.sqrt(401 / 32)], rtol=0.3)


@pytest.mark.slow
def test_the_key_alone_decides_the_noise():
    def grad(key):
        return estimated(np.sin, jl.EvolutionStrategy(2), key)(X)

    np.testing.assert_array_equal(jax.jit(grad)(KEY), grad(jax.random.PRNGKey(0)))
    first, second = jax.vmap(grad)(jax.random.split(KEY))
    assert not np.allclose(first, second)


@pytest.mark.parametrize("rows", [8, 800])
@pytest.mark.parametrize(
    ("estimator", "calls"),
    [(jl.FiniteDifference(0.01, True), 7), (jl.EvolutionStrategy(5, independent=True), 11)],
)
def test_calls_do_not_grow_with_the_batch(rows, estimator, calls):
    callback = Counted(lambda x: (x**2).sum(1))
    jax.jit(estimated(callback, estimator))(normal(rows, 3)).block_until_ready()
    assert len(callback.calls) == calls


@pytest.mark.parametrize(
    "estimator", [jl.FiniteDifference(0.01, max_calls=25), jl.EvolutionStrategy(12)]
)
def test_only_differentiated_leaves_move_and_evaluation_moves_none(run, estimator):
    callback = Counted(lambda x, targets: ((x - targets[:4]) ** 2).sum())
    loss, targets = run(loss_of(callback, gradient=estimator, key=KEY)), normal(50, 3)
    loss(X, targets).block_until_ready()
    assert len(callback.calls) == 1
    jax.grad(loss)(X, targets).block_until_ready()
    assert len(callback.calls) == 1 + 25
    assert all(np.array_equal(seen, targets) for _, seen in callback.calls)


def test_user_state_is_left_describing_the_real_inputs():
    def callback(x, user_state):
        user_state["last"] = x
        return x

    state = {}
    estimated(callback, jl.FiniteDifference(), user_state=state)(X)
    np.testing.assert_array_equal(state["last"], X)


def test_too_many_calls_are_refused_at_trace_time():
    x = jax.ShapeDtypeStruct((100, 50), jnp.float32)
    message = r"10,001 calls.*max_calls=10,000.*independent=True.*max_calls=10001"
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(estimated(np.sum, jl.FiniteDifference()), x)
    assert jax.eval_shape(estimated(np.sum, jl.FiniteDifference(max_calls=10_001)), x) == x


@pytest.mark.parametrize(
    ("estimator", "inputs", "message"),
    [
        (jl.FiniteDifference(independent=True), (X, X), r"4 rows, but .* has shape \(\)"),
        (jl.FiniteDifference(independent=True), (X, X[0]), r"inputs\[1\]': \(3,\).*Broadcast"),
        (jl.EvolutionStrategy(independent=True), (1.0, 1.0), "one row an example"),
        (jl.FiniteDifference(1e-12), (X + 9, X), r"too small to change inputs\[0\] in float32"),
        (jl.FiniteDifference((0.1, 0.1, 0.1)), (X, X), "step has the structure"),
        (jl.FiniteDifference((0.1, [0.1, 0.1])), (X, X), r"one number for inputs\[1\]"),
        (jl.EvolutionStrategy(sigma=(0.1, None)), (X, X), r"sigma is None for inputs\[1\]"),
        (jl.EvolutionStrategy(sigma=1e-3), (X + 1e6, X), r"too small to change inputs\[0\]"),
    ],
)
def test_estimates_that_cannot_work(estimator, inputs, message):
    with pytest.raises(ValueError, match=message):
        estimated(lambda x, y: np.sum(x), estimator, argnums=(0, 1))(*inputs)


@pytest.mark.parametrize(
    "bad", [0, -1.0, np.nan, np.inf, "small", np.arange(2), {"a": 0.0}], ids=str
)
def test_bad_options(bad):
    with pytest.raises(ValueError, match="step must be a positive"):
        jl.FiniteDifference(bad)
    with pytest.raises(ValueError, match="sigma must be a positive"):
        jl.EvolutionStrategy(sigma=bad)
    with pytest.raises(ValueError, match="samples must be a positive integer"):
        jl.EvolutionStrategy(bad)
