import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlayers as jl
from tests.host.callbacks import normal

X = normal(4, 3)


@pytest.mark.parametrize(
    "callback",
    [
        lambda x: (np.sin(x), np.cos(x)),
        lambda x: (float(np.sin(x.astype(np.float32)).sum()), np.cos(x)),
        lambda x: (1e6 + np.abs(x).sum(), np.sign(x)),
        lambda x: (1.0, np.zeros_like(x)),
        jax.value_and_grad(lambda x: jnp.tanh(x).mean()),
    ],
    ids=["numpy", "float32 inside", "large offset", "constant", "jax"],
)
@pytest.mark.parametrize("scale", [1, 1.01])
def test_tells_a_true_gradient_from_one_that_is_a_hundredth_off(callback, scale):
    def scaled(x):
        loss, grad = callback(x)
        return loss, scale * grad + (scale - 1) * (not np.any(grad))

    if scale == 1:
        assert jl.check_gradient(scaled, X) is None
    else:
        with pytest.raises(AssertionError, match="The gradient is wrong"):
            jl.check_gradient(scaled, X)


@pytest.mark.parametrize("wrong", [5.0, np.nan])
def test_names_the_worst_element(wrong):
    def callback(labels, params, user_state):
        grad = np.full(X.shape, user_state)
        grad[0, 0], grad[2, 1] = 3.1, wrong
        loss = params["w"] * user_state + params["b"]
        return loss, (None, {"b": 12.0, "w": grad})

    message = rf"2 of 13 .* inputs\[1\]\['w'\]\[2, 1\]: the callback gives {wrong:g}, .* give 3\."
    with pytest.raises(AssertionError, match=message):
        jl.check_gradient(callback, np.arange(4), {"b": 1.0, "w": X}, user_state=3.0)


def test_tiny_gradients_are_checked_too():
    with pytest.raises(AssertionError, match="12 of 12"):
        jl.check_gradient(lambda x: (1e-9 * x, np.zeros_like(x)), X)


def test_nothing_to_check_is_no_pass():
    with pytest.raises(AssertionError, match="nothing to check"):
        jl.check_gradient(lambda x, y: (0.0, (None, None)), X, X)


@pytest.mark.parametrize("fault", [None, "transposed", "ignores the cotangent", "one output"])
def test_a_vjp(fault):
    matrix = normal(3, 3)

    def fn(x, labels):
        return {"y": x @ matrix, "top": x.argmax(), "z": np.sin(x)}

    def vjp(cotangent, x, labels):
        assert cotangent["top"] is None
        dy = np.ones_like(x) if fault == "ignores the cotangent" else cotangent["y"]
        dz = 0 if fault == "one output" else cotangent["z"]
        return dy @ (matrix if fault == "transposed" else matrix.T) + dz * np.cos(x), None

    if fault is None:
        assert jl.check_gradient(fn, X, np.arange(4), vjp=vjp) is None
    else:
        with pytest.raises(AssertionError, match=r"worst is inputs\[0\].*the vjp gives"):
            jl.check_gradient(fn, X, np.arange(4), vjp=vjp)


def test_tiny_inputs_stay_in_their_domain():
    x = np.array([1e-10, 1e-7, 1.0])
    jl.check_gradient(lambda x: (sum(map(math.log, x)), 1 / x), x, atol=0)
    with pytest.raises(AssertionError, match="3 of 3"):
        jl.check_gradient(lambda x: (sum(map(math.log, x)), 1.01 / x), x, atol=0)


def test_probe_state_leaves_the_state_alone():
    def callback(x, user_state):
        user_state.append(None)
        return len(user_state) * x, np.full(x.shape, 1.0 * len(user_state))

    state = [None]
    jl.check_gradient(callback, X, user_state=state, probe_state=list)
    assert state == [None]
