"""How an estimator makes its probes: their state, their speed and their failures."""

import copy
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlayers as jl
from tests.host.callbacks import Counted, assert_close, loss_of, normal

KEY = jax.random.key(0)
X = normal(4, 3)
ESTIMATORS = pytest.mark.parametrize("kind", [jl.FiniteDifference, jl.EvolutionStrategy])


def gradient(callback, estimator, *inputs, **options):
    loss = loss_of(callback, gradient=estimator, key=KEY, normalization="none", **options)
    return jax.grad(loss)(*inputs)


def layer_gradient(fn, estimator, x, *inputs):
    def loss(x):
        return jl.host_call(fn, x, *inputs, out_like=x[:, 0], gradient=estimator, key=KEY).sum()

    return jax.grad(loss)(x)


def misfit(x, targets):
    return ((x - targets) ** 2).sum(-1)


@pytest.fixture(scope="module")
def threads():
    with ThreadPoolExecutor(4) as executor:
        yield executor


@ESTIMATORS
@pytest.mark.parametrize("independent", [False, True])
@pytest.mark.parametrize("differentiate", [gradient, layer_gradient])
def test_the_result_does_not_depend_on_how_probes_run(kind, independent, differentiate, threads):
    ways = [{}, {"vectorized": True}, {"executor": threads}]
    first, *others = (
        differentiate(misfit, kind(independent=independent, **way), X, X + 1) for way in ways
    )
    np.testing.assert_array_equal(others, [first, first])


@pytest.mark.slow
def test_processes():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        for differentiate, fn in [(gradient, np.subtract), (layer_gradient, np.vecdot)]:
            expected = differentiate(fn, jl.EvolutionStrategy(4), X, X)
            actual = differentiate(fn, jl.EvolutionStrategy(4, executor=executor), X, X)
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.usefixtures("x64")
def test_threads_run_side_by_side_in_the_callers_precision(threads):
    together = threading.Barrier(4, timeout=60)

    def callback(x, user_state):
        if user_state is None:
            together.wait()
        assert jnp.asarray(x).dtype == np.float64
        return x

    estimator = jl.EvolutionStrategy(2, executor=threads, probe_state=lambda _: None)
    grad = jax.jit(lambda x: gradient(callback, estimator, x, user_state=[]))(np.ones(3))
    assert_close(grad, gradient(lambda x: x, jl.EvolutionStrategy(2), np.ones(3)))


def test_threads_keep_the_cpu_as_default_device_in_a_callback_from_an_accelerator(
    threads, monkeypatch
):
    # Lowering for any other platform takes the route on which JAX sets the default device.
    monkeypatch.setattr("jaxlayers.compat.platforms", lambda _: ("cuda",))
    seen = []

    def callback(x):
        device = jax.default_device.value
        seen.append((threading.current_thread(), getattr(device, "platform", device)))
        return np.square(x)

    estimator = jl.FiniteDifference(executor=threads)
    assert_close(jax.jit(lambda x: gradient(callback, estimator, x))(X), 2 * X, 1e-3)
    assert len({thread for thread, _ in seen}) > 1
    assert {platform for _, platform in seen} == {"cpu"}


def test_a_vectorized_callback_gets_a_leading_axis_in_every_call(run):
    callback = Counted(
        lambda x, n: jl.LossResult(x**2, aux={"top": x.max((1, 2))}, count=n.sum(axis=1))
    )
    estimator = jl.EvolutionStrategy(5, vectorized=True)
    loss = loss_of(callback, gradient=estimator, key=KEY, aux_like={"top": 0.0})
    (value, aux), _ = run(jax.value_and_grad(loss, has_aux=True))(X, np.ones(2, int))
    assert_close((value, aux), ((X**2).sum() / 2, {"top": X.max()}))
    shapes = [(x.shape, n.shape) for x, n in callback.calls]
    assert shapes == [((10, 4, 3), (10, 2)), ((1, 4, 3), (1, 2))]


@ESTIMATORS
def test_large_inputs_go_in_several_batches(kind, monkeypatch):
    expected = gradient(np.sin, kind(), X)
    monkeypatch.setattr("jaxlayers.host.estimators.probes._BATCH_SIZE", 5 * 2 * X.size)
    callback = Counted(np.sin)
    assert_close(gradient(callback, kind(vectorized=True), X), expected)
    assert 2 < max(len(x) for (x,) in callback.calls) <= 10


@ESTIMATORS
@pytest.mark.slow
def test_inputs_that_stay_still_count_toward_a_vectorized_batch(kind):
    data = np.ones(2**21, np.float32)
    callback = Counted(lambda x, data: x * data[..., :3])
    grad = gradient(callback, kind(vectorized=True), X[0], data)
    assert_close(grad, gradient(lambda x: x, kind(), X[0]))
    assert max(len(x) for x, _ in callback.calls) == 3


@pytest.mark.parametrize("step", [None, 1e-2])
def test_the_leaves_of_a_pytree_are_probed_together(step):
    def fn(p):
        assert all(leaf.flags.c_contiguous for leaf in p.values())
        return p["a"] + 2 * p["b"] + p["c"] @ np.float32([3, 4])

    callback = Counted(fn)
    params = {"a": 1.0, "b": 0.5, "c": np.float32([-1, 0.25])}
    grad = gradient(callback, jl.FiniteDifference(step, vectorized=True), params)
    assert_close(grad, {"a": 1, "b": 2, "c": np.array([3, 4])}, 1e-3)
    assert len(callback.calls) == 2


def test_a_vectorized_callback_may_return_lists():
    def callback(x):
        return jl.LossResult(list(x), aux=[row.max() for row in x], count=[2] * len(x))

    estimator = jl.FiniteDifference(vectorized=True)
    loss, aux = jl.memory_loss(callback, X, gradient=estimator, aux_like=0.0)
    assert_close((loss, aux), (X.sum() / 2, X.max()))


@pytest.mark.parametrize(
    "estimator", [jl.FiniteDifference(1e-2), jl.EvolutionStrategy(skip_failed=True)], ids=repr
)
def test_a_result_that_stays_infinite_spoils_no_other(estimator):
    def first(x, other):
        fn, like = lambda x: [3 * x, other], np.zeros(2, np.float32)
        return jl.host_call(fn, x, out_like=like, gradient=estimator, key=KEY)[0]

    assert jax.grad(first)(1.0, -np.inf) == jax.grad(first)(1.0, 0.0) != 0


def test_an_element_that_sigma_cannot_move_is_named():
    with pytest.warns(RuntimeWarning, match=r"sigma is too small to change inputs\[0\]\[2\]"):
        gradient(np.exp2, jl.EvolutionStrategy(2), np.float32([1, -np.inf, -1e8]))


def test_an_executor_is_an_instance_and_survives_a_copy(threads):
    assert copy.deepcopy(jl.FiniteDifference(executor=threads)).executor is threads
    with pytest.raises(TypeError, match=r"Pass ThreadPoolExecutor\(16\)"):
        jl.FiniteDifference(executor=ThreadPoolExecutor)


def test_probe_state_keeps_probes_off_a_history(run):
    def callback(x, user_state):
        user_state.append(np.array(x))
        return (np.mean(user_state, axis=0) ** 2).sum()

    history, x = [np.zeros(3)], np.float32([1, 2, 3])
    estimator = jl.FiniteDifference(probe_state=copy.deepcopy)
    grad = run(lambda x: gradient(callback, estimator, x, user_state=history))(x)
    assert_close(grad, x / 2, 1e-3)
    assert_close(history, [0 * x, x])


@ESTIMATORS
def test_scales_may_be_arrays(kind, run):
    # The central difference of x ** 3 at 0 is the square of the step; the Gaussian's is 3 times it.
    scale = np.array([1e-3, 1.0, 30.0])
    options = {"independent": True, "vectorized": True}
    if kind is jl.EvolutionStrategy:
        estimator, factor = kind(20_000, scale[:, None], **options), 3
    else:
        estimator, factor = kind(jnp.asarray(scale)[:, None], **options), 1
    grad = run(lambda x: gradient(lambda x: x**3, estimator, x))(jnp.zeros((3, 2)))
    assert_close(grad, factor * np.tile(scale[:, None] ** 2, 2), 0.1, 0)


def test_estimators_are_compared_by_value():
    scale = np.ones(3)
    first, second = (jl.FiniteDifference({"a": scale}) for _ in range(2))
    scale[0] = 2
    assert (first, hash(first)) == (second, hash(second))
    assert first != jl.FiniteDifference({"a": scale})
    assert first != jl.FiniteDifference({"a": np.ones(3)}, vectorized=True)


@pytest.mark.parametrize("failure", ["nan", "exception"])
@pytest.mark.parametrize("way", ["in turn", "vectorized", "threads"])
def test_failed_samples_are_left_out_and_counted(failure, way, threads):
    def callback(x):
        if failure == "exception" and (x > 1).any():
            raise ArithmeticError
        return np.where(x > 1, np.nan, 3 * x)

    seen, counts = Counted(lambda x: x), []
    gradient(seen, jl.EvolutionStrategy(50, 1.0), 0.0)
    noise = np.array([x for (x,) in seen.calls if x > 0])
    options = {"vectorized": way == "vectorized", "executor": threads if way == "threads" else None}
    estimator = jl.EvolutionStrategy(50, 1.0, skip_failed=lambda *n: counts.append(n), **options)
    assert_close(gradient(callback, estimator, 0.0), 3 * np.mean(noise[noise <= 1] ** 2))
    assert counts == [((noise > 1).sum(), 50)]


@pytest.mark.parametrize("differentiate", [gradient, layer_gradient])
def test_independent_rows_fail_alone_and_never_in_silence(differentiate):
    def callback(x):
        return np.where(x[:, 0] < 0, np.nan, x[:, 0])

    x = np.float32([[0.1], [9]])
    plain = differentiate(callback, jl.EvolutionStrategy(independent=True), x)
    assert np.isnan(plain[0])
    with pytest.warns(RuntimeWarning, match=r"left out \d+ of 128 samples: no finite value"):
        grad = differentiate(callback, jl.EvolutionStrategy(64, 0.1, True, skip_failed=True), x)
    assert 0 < grad[0] < 1
    assert_close(grad[1], plain[1])


def test_no_sample_left_is_an_error_with_its_cause():
    with pytest.raises(FloatingPointError, match="All 64 samples failed") as raised:
        gradient(lambda x: {1.0: 0.0}[float(x)], jl.EvolutionStrategy(skip_failed=True), 1.0)
    assert isinstance(raised.value.__cause__, KeyError)


def test_mistakes(threads):
    for options, message in [
        ({"executor": 4}, "executor must be"),
        ({"executor": threads, "vectorized": True}, "Pass one of the two"),
        ({"probe_state": {}}, "probe_state must be a function"),
        ({"skip_failed": "yes"}, "skip_failed must be"),
        ({"sigma": np.ones(4)}, r"broadcasts to its shape \(4, 3\)"),
        ({"vectorized": True}, r"a loss for each of the 128 probes.*shape \(\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            gradient(np.sum, jl.EvolutionStrategy(**options), X)
    with pytest.raises(ValueError, match=r"probe_state=copy\.deepcopy"):
        gradient(np.sum, jl.EvolutionStrategy(executor=threads), X, user_state={})
    with pytest.raises(KeyError):
        gradient(lambda x: {}[0], jl.EvolutionStrategy(executor=threads), X)
    with pytest.raises(ValueError, match="sigma cannot be traced"):
        jax.jit(lambda sigma: jl.EvolutionStrategy(sigma=sigma))(0.1)
