"""FiniteDifference(step=None) gives a derivative to 1%, or says that it cannot."""

import math
import re
import warnings

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxlayers as jl
from tests.host.callbacks import Counted, assert_close, loss_of, normal

WIDE = 10.0 ** np.arange(-10, 11)
SIGNED = np.concatenate([-WIDE, [0], WIDE])


def gradient(callback, x, **options):
    estimator = jl.FiniteDifference(**options)
    return jax.grad(loss_of(callback, gradient=estimator, normalization="none"))(x)


def line(x):
    return np.exp(-(((x - 5e-7) / 1e-9) ** 2))


CASES = {
    "log": (lambda x: np.log(x).sum(), lambda x: 1 / x, [*WIDE, 6e-3]),
    "log that raises": (lambda x: sum(map(math.log, x)), lambda x: 1 / x, WIDE),
    "power": (lambda x: x**-1.5, lambda x: -1.5 * x**-2.5, WIDE),
    "squared error": (lambda x: (x - 3) ** 2, lambda x: 2 * (x - 3), SIGNED),
    "asinh": (lambda x: np.arcsinh(x).sum(), lambda x: (1 + x * x) ** -0.5, SIGNED),
    "cancellation": (lambda x: (1 + x) - 1, np.ones_like, [1e-10, 2.4e-5, 1e-3]),
    "float32 inside": (
        lambda x: np.exp(np.float32(x)).astype(float) / 3,
        lambda x: np.exp(x) / 3,
        [1e-10, 1.2e-3, 5.4e-3, 1.2e-2, 1],
    ),
    "small residual": (lambda x: (1 + x - 1.01) ** 2, lambda x: 2 * (x - 0.01), WIDE[:8]),
    "terms of two sizes": (lambda x: [x * x, (x - 1) ** 2], lambda x: 4 * x - 2, WIDE[:8]),
    "sharp at zero": (lambda x: np.exp(1e10 * x), lambda x: 1e10 + x, [0]),
    "domain ends at zero": (lambda x: x + np.sqrt(x) ** 4, np.ones_like, [0]),
    "domain ends at one": (lambda x: math.log(1 - x[0]), lambda x: 1 / (x - 1), [0.999]),
    "fast wave": (np.sin, np.cos, [100, 1000, 12345]),
    "narrow line": (line, lambda x: -2e18 * (x - 5e-7) * line(x), [5.005e-7]),
    "minimum": (lambda x: 1 + (x - 1) ** 2 * x**2, np.zeros_like, [0, 1]),
    "plateau": (np.max, lambda x: 1.0 * (x == 2), [0, 2, 1, 1.9, 1e-3]),
    "middle of a wave": (lambda x: np.sin(50 * x), lambda x: 50 * np.cos(50 * x), [1.003, -2.39]),
    "middle of a step": (lambda x: np.tanh(1e3 * (x - 1)), lambda x: 1e3 * x, [1]),
    "on an upper edge": (lambda x: np.where(x <= 1, x * x, np.nan), lambda x: 2 * x, [1, 0.5]),
    "on a wall": (lambda x: np.where(x <= 1, x * x, np.inf), lambda x: 2 * x, [1]),
    "on a lower edge": (lambda x: x * x + 0 * math.sqrt(x[0] - 2), lambda x: 2 * x, [2]),
    "no terms": (lambda x: x[x > 9], np.zeros_like, [0, 1]),
    "kink at zero": (np.abs, np.sign, [0, -1e-10]),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CASES)
def test_right_to_a_hundredth_with_no_warning(name, dtype):
    callback, derivative, x = CASES[name]
    x = np.array(x, dtype)
    expected = derivative(x.astype(float))
    with jax.enable_x64(dtype == "float64"):
        assert_close(gradient(callback, x), expected, 1e-2, 0 if expected.any() else 1e-4)


@pytest.mark.parametrize("options", [{"independent": True}, {"vectorized": True}], ids=str)
def test_rows_and_batches_of_probes_find_the_same_steps(options):
    def callback(x):
        return np.log(x[..., 0]) + np.arcsinh(x[..., 1])

    x = np.float32([WIDE, WIDE[::-1]]).T
    expected = np.stack([1 / WIDE, (1 + WIDE[::-1] ** 2) ** -0.5], 1)
    assert_close(gradient(callback, x, **options), expected, 1e-2, 0)


@settings(max_examples=40)
@given(
    st.lists(st.floats(-10, 3), min_size=3, max_size=3),
    st.floats(0, 8),
    st.sampled_from([0.5, 1, 2]),
)
def test_never_wrong_in_silence(exponents, offset, power):
    x = np.float32(10) ** np.float32(exponents)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        grad = gradient(lambda x: 10**offset + x**power, x)
    named = {int(re.search(r"resolve .* inputs\[0\]\[(\d)\]", str(w.message))[1]) for w in caught}
    for index, value in enumerate(x.astype(float)):
        slope = power * value ** (power - 1)
        if index not in named:
            assert_close(grad[index], slope, 1e-2, 1e-3 if value >= 1e-4 else 0)
        # Nor may a warning be the way out where the change is 100,000 times the rounding.
        if slope * value > 1e5 * np.spacing(np.float32(10**offset + value**power)):
            assert index not in named


MODELS = {
    "least squares": lambda z, y: ((z - y) ** 2).mean(),
    "tanh": lambda z, y: ((np.tanh(z) - y) ** 2).mean(),
    "logistic": lambda z, y: np.log(1 + np.exp(-np.sign(y) * z)).mean(),
}


@pytest.mark.parametrize("mean", [0, 0.02])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_with_small_weights_takes_at_most_four_calls_an_element(name, mean):
    features, labels = normal(64, 100), normal(64, seed=1)
    weights = mean + (0.002 if mean else 0.02) * normal(100, seed=2)
    callback = Counted(lambda w: MODELS[name](features @ w, labels))
    grad = gradient(callback, weights)
    assert len(callback.calls) <= 1 + 4 * len(weights)
    # The complex-step derivative has no cancellation, and is exact to float64's precision.
    exact = np.array([callback(weights + 1e-30j * e).imag * 1e30 for e in np.eye(100)])
    assert np.linalg.norm(grad - exact) < 3e-4 * np.linalg.norm(exact)


# Of weights drawn around 0, a few are so near it that float32 leaves their derivatives in doubt.
MAY_WARN = pytest.mark.filterwarnings("ignore:FiniteDifference cannot resolve")


@pytest.mark.parametrize("mean", [pytest.param(0, marks=MAY_WARN), 0.02])
@pytest.mark.parametrize("seed", range(3))
def test_a_network_with_small_weights_takes_at_most_four_calls_an_element(seed, mean):
    features, labels = normal(64, 9, seed=seed), normal(64, seed=seed + 10)
    weights = mean + (0.002 if mean else 0.02) * normal(100, seed=seed + 20)
    callback = Counted(
        lambda w: ((np.tanh(features @ w[:90].reshape(9, 10)) @ w[90:] - labels) ** 2).mean()
    )
    grad = gradient(callback, weights)
    assert len(callback.calls) <= 1 + 4 * len(weights)
    exact = np.array([callback(weights + 1e-30j * e).imag * 1e30 for e in np.eye(100)])
    assert np.linalg.norm(grad - exact) < 2e-3 * np.linalg.norm(exact)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounding_inside_the_callback_is_not_taken_for_a_plateau(dtype):
    x = np.array([2.1e-9, 4.9e-6, 1e-3, 0.035], dtype)
    with jax.enable_x64(dtype == "float64"):
        assert_close(
            gradient(lambda x: (np.float32(360 + x) - 360).astype(float) / 3, x), 1 / 3, 1e-2
        )


def test_a_step_across_an_inflection_is_not_trusted():
    x = np.float32(np.linspace(0.005, 0.07, 200))
    grad = gradient(lambda x: np.sin(46 * x), x, independent=True)
    assert_close(grad, 46 * np.cos(46 * x), 1e-2, 1e-3)


def test_what_float32_hides_is_named_and_float64_resolves():
    x = np.float32([1e4, 1e-3])
    with pytest.warns(RuntimeWarning, match=r"cannot resolve .* inputs\[0\]\[1\] \(float32\)"):
        gradient(lambda x: (x**2).sum(), x)
    assert_close(gradient(lambda x: (x.astype(float) ** 2).sum(), x), 2 * x, 1e-2)
    assert_close(gradient(np.square, x), 2 * x, 1e-2)


def test_an_ordinary_element_takes_three_calls():
    callback = Counted(lambda x: (x**2).sum())
    gradient(callback, np.float32([0.5, -1, 3]))
    assert len(callback.calls) == 10


@MAY_WARN
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("scale", [1e-10, 1e-7, 1e-5, 1e-3])
def test_a_slope_beyond_a_kink_is_not_taken_for_the_elements(scale, dtype):
    x = np.array([2, 1, 2.98, 3], dtype) * scale
    with jax.enable_x64(dtype == "float64"):
        assert_close(gradient(np.max, x), [0, 0, 0, 1], 1e-2)
        assert_close(gradient(lambda x: np.maximum(x[1:] - x[0], 0), x), [-2, 0, 1, 1], 1e-2)
        assert_close(gradient(lambda x: np.append(np.sort(x), np.ones(1)), x), 1, 1e-2)
        estimator = jl.FiniteDifference()
        layer = jax.jacfwd(lambda x: jl.host_call(np.sort, x, out_like=x, gradient=estimator))
        assert_close(layer(x), np.eye(4)[[1, 0, 2, 3]], 1e-2)


def test_a_longer_step_does_not_overrule_the_slope_between_near_ties():
    x = np.float32([9.3719e-5, 8.4989e-5, 5.8446e-5, 9.3584e-5, 9.3223e-5])
    weights = np.float32([1, 2, 3, 4, 5])
    assert_close(gradient(lambda x: np.sort(x) @ weights, x), [5, 2, 1, 4, 3], 1e-2)


def test_a_small_result_that_curves_sharply_gets_a_step_of_its_own():
    def layer(x):
        fn, like = lambda x: [1e6 * x, np.sin(2000 * x)], np.zeros(2, np.float32)
        return jl.host_call(fn, x, out_like=like, gradient=jl.FiniteDifference())

    assert_close(jax.jacfwd(layer)(0.5), [1e6, 2000 * np.cos(1000)], 1e-2)


def test_a_point_with_no_finite_neighbour_is_named():
    with pytest.warns(RuntimeWarning, match="cannot resolve"):
        assert np.isnan(gradient(lambda x: np.where(x == 1, x, np.nan), 1.0))


def test_no_probe_changes_a_sign():
    callback = Counted(lambda x: 1 + x.sum())
    x = np.float32([1e-10, -1e-4, 0.01, -0.02, 0.1])
    assert_close(gradient(callback, x), 1, 1e-2)
    assert all(np.array_equal(np.sign(seen), np.sign(x)) for (seen,) in callback.calls)


def test_an_exception_that_no_step_avoids_is_raised():
    with pytest.raises(KeyError):
        gradient(lambda x: {1.0: 2.0}[float(x)], 1.0)


def test_a_loss_that_is_nan_has_no_finite_gradient():
    assert np.isnan(gradient(lambda x: x * np.nan, np.float32([1, 0]))).all()
