"""host_call against the same function written in JAX."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import jaxlayers as jl
from tests.host.callbacks import Counted, assert_close, normal, on_host, reference

X, W = normal(4, 3), normal(3, seed=1)
KEY = jax.random.key(0)
SOURCES = pytest.mark.parametrize("source", ["vjp", "differences"])


def score(layer):
    return lambda x, w: (layer(jnp.tanh(x), w) ** 2).sum()


def scanned(layer):
    return lambda x, w: jax.lax.scan(lambda h, _: (layer(h, w), None), x, length=3)[0].sum()


TRANSFORMS = {
    "grad": lambda f: jax.value_and_grad(score(f), (0, 1)),
    "grad of jit": lambda f: jax.grad(score(jax.jit(f)), 1),
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1)),
    "jacrev": lambda f: jax.jacrev(f, (0, 1)),
    "vmap of grad": lambda f: jax.vmap(jax.grad(score(f), (0, 1)), (0, None)),
    "grad of vmap": lambda f: jax.grad(score(jax.vmap(f, (0, None))), (0, 1)),
    "vmap over columns": lambda f: jax.grad(score(jax.vmap(lambda x, w: f(x, w[None]), (1, 0)))),
    "scan": lambda f: jax.grad(scanned(f), (0, 1)),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(score(f)), (0, 1)),
    "cond": lambda f: jax.grad(lambda x, w: jax.lax.cond(w[0] > 0, f, lambda x, _: x, x, w).sum()),
}


@SOURCES
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(source, name):
    actual, expected = (jax.jit(TRANSFORMS[name](f))(X, W) for f in (on_host(source), reference))
    assert_close(actual, expected, *((1e-4, 1e-5) if source == "vjp" else (5e-3, 1e-3)))


@settings(max_examples=8)
@given(array_shapes(min_dims=0, min_side=0, max_side=3), st.sampled_from(["vjp", "differences"]))
@pytest.mark.slow
def test_any_shape_outside_jit(shape, source):
    x, w = np.asarray(normal(*shape)), np.float32(0.7)
    actual, expected = (TRANSFORMS["grad"](f)(x, w) for f in (on_host(source), reference))
    assert_close(actual, expected, 5e-3, 1e-3)


def test_pytrees_with_integers_narrow_floats_and_unused_outputs(run):
    def fn(params, order):
        return {"y": params["x"][order], "top": params["x"].argmax(), "unused": params["x"]}

    def vjp(cotangent, params, order):
        assert cotangent["top"] is None
        assert not cotangent["unused"].any()
        assert cotangent["y"].dtype == params["x"].dtype == np.float32
        return {"x": np.bincount(order, cotangent["y"], 3), "frozen": None}, None

    def loss(params):
        like = {"y": jax.ShapeDtypeStruct((4,), jnp.bfloat16), "top": 0, "unused": W}
        out = jl.host_call(fn, params, np.array([0, 2, 2, 2]), out_like=like, vjp=vjp)
        return out["y"].sum(), out

    grads, out = run(jax.grad(loss, has_aux=True))({"x": jnp.bfloat16([1, 5, 2]), "frozen": W})
    assert (out["y"].dtype, out["top"].dtype, out["top"]) == (jnp.bfloat16, jnp.int32, 1)
    assert (out["y"].tolist(), grads["x"].tolist()) == ([1, 2, 2, 2], [1, 0, 3])
    assert not grads["frozen"].any()


@pytest.mark.usefixtures("x64")
@SOURCES
def test_x64(source):
    x, w = X.astype(float), W.astype(float)
    actual, expected = (jax.jit(TRANSFORMS["grad"](f))(x, w) for f in (on_host(source), reference))
    assert_close(actual, expected, 1e-13 if source == "vjp" else 1e-7, 0)


@pytest.fixture(params=[False, True], ids=["remat2", "remat3"])
def either_remat(request):
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", request.param)
    yield
    jax.config.update("jax_remat3", before)


@pytest.mark.usefixtures("either_remat")
@pytest.mark.parametrize(("saved", "calls"), [("host_call", 1), ("other", 2)])
def test_a_step_calls_each_function_once_unless_checkpoint_repeats_it(saved, calls):
    fn, vjp = Counted(np.sin), Counted(lambda dy, x: dy * np.cos(x))
    policy = jax.checkpoint_policies.save_only_these_names(saved)
    loss = jax.checkpoint(lambda x: jl.host_call(fn, x, out_like=x, vjp=vjp) ** 2, policy=policy)
    assert_close(jax.grad(loss)(1.0), np.sin(2))
    assert (len(fn.calls), len(vjp.calls)) == (calls, 1)
    assert not any(x.flags.writeable for x in (*fn.calls[0], *vjp.calls[0]))


@pytest.mark.parametrize(
    ("estimator", "atol"),
    [
        (jl.FiniteDifference(independent=True), 1e-3),
        (jl.FiniteDifference(0.01, vectorized=True), 1e-3),
        (jl.EvolutionStrategy(4000, 0.01, independent=True, vectorized=True), 0.3),
        (jl.EvolutionStrategy(20_000, (0.01, 0.02), vectorized=True), 0.3),
    ],
    ids=["independent", "fixed step", "independent evolution", "evolution"],
)
@pytest.mark.slow
def test_estimators_over_several_inputs_and_outputs(estimator, atol):
    def fn(x, y, xp=np):
        return xp.sin(x) * y[..., None], x.argmax(-1), x.sum(-1) + y

    def grads(layer):
        def loss(x, y):
            first, _, second = layer(x, y)
            return (first * X).sum() + second @ X[:, 0]

        return jax.jit(jax.grad(loss, (0, 1)))(X, X[:, 1])

    like = X, np.arange(4), X[:, 0]
    actual = grads(lambda *xs: jl.host_call(fn, *xs, out_like=like, gradient=estimator, key=KEY))
    assert_close(actual, grads(lambda *xs: fn(*xs, jnp)), atol=atol)


@pytest.mark.parametrize("x", [1e-10, 1e-5])
def test_a_tiny_input_reaches_outputs_of_any_size(x):
    def fn(x):
        return 1e10 * x, np.array([1 + 3 * x, -np.inf])

    def layer(x):
        return jl.host_call(fn, x, out_like=(x, np.zeros(2)), gradient=jl.FiniteDifference())

    assert_close(jax.jacrev(layer)(x), (1e10, np.array([3, 0])), 1e-2)


def test_an_estimate_that_rounding_hides_is_reported():
    def layer(x):
        return jl.host_call(lambda x: 1e8 + x, x, out_like=x, gradient=jl.FiniteDifference())

    with pytest.warns(RuntimeWarning, match=r"cannot resolve the derivative for inputs\[0\] "):
        jax.grad(layer)(1.0)


def test_user_state_reaches_both_functions_even_when_unused(run):
    def fn(x, user_state):
        user_state.append("fn")
        return x

    def vjp(cotangent, x, user_state):
        user_state.append("vjp")
        return cotangent

    def step(x):
        jax.grad(lambda x: jl.host_call(fn, x, out_like=x, vjp=vjp, user_state=seen) ** 2)(x)
        jl.host_call(lambda x, user_state: user_state.append(x), x, out_like=None, user_state=alone)

    seen, alone = [], []
    run(step)(1.0)
    jax.effects_barrier()
    assert (seen, alone) == (["fn", "vjp"], [1])


def test_user_state_in_a_differentiated_scan():
    def fn(x, user_state):
        user_state.append(float(x))
        return 2 * x

    def vjp(cotangent, x, user_state):
        user_state.append(-float(x))
        return 2 * cotangent

    def body(x, _):
        return jl.host_call(fn, x, out_like=x, vjp=vjp, user_state=seen), None

    seen = []
    assert jax.jit(jax.grad(lambda x: jax.lax.scan(body, x, length=3)[0]))(1.0) == 8
    jax.effects_barrier()
    assert seen == [1, 2, 4, -4, -2, -1]


def test_probes_see_the_state_that_the_real_call_does(run):
    def fn(x, user_state):
        user_state["gain"] += 1
        return user_state["gain"] * x

    state, estimator = {"gain": 1}, jl.FiniteDifference(probe_state=copy.deepcopy)
    step = run(jax.grad(lambda x: jl.host_call(fn, x, out_like=x, **options)))
    options = {"gradient": estimator, "user_state": state}
    assert_close([float(step(1.0)) for _ in range(2)], [2, 3], 1e-3)


def test_no_derivative_is_needed_for_constants_and_integers(run):
    def loss(x):
        order = jl.host_call(np.argsort, x, out_like=np.arange(3))
        return x[order[0]] * jl.host_call(np.max, jax.lax.stop_gradient(x), out_like=0.0)

    assert run(jax.grad(loss))(jnp.array([3.0, 1.0, 2.0])).tolist() == [0, 3, 0]


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (None, {}, "needs a function as its first argument"),
        (np.sin, {}, r"no derivative for inputs\[0\]. Pass vjp="),
        (np.sin, {"vjp": 1}, "vjp must be a function"),
        (np.sin, {"gradient": "autodiff"}, "gradient must be FiniteDifference"),
        (np.sin, {"vjp": np.add, "gradient": jl.FiniteDifference()}, "both vjp and gradient"),
        (np.sin, {"gradient": jl.EvolutionStrategy()}, "pass key="),
        (np.sin, {"vjp": lambda dy, x: None}, "vjp returned None"),
        (np.sin, {"vjp": lambda dy, x: dy.T}, r"vjp's gradient for inputs\[0\] has shape \(3, 4\)"),
        (print, {"vjp": np.add}, "returned None; is a return statement missing"),
        (np.sum, {"vjp": np.add}, r"out is float32\[\], but out_like declares float32\[4, 3\]"),
        (np.sin, {"vjp": np.add, "out_like": (X, X)}, "out has the structure"),
        (np.sin, {"out_like": X.astype(int)}, "out_like declares int32"),
        (np.sin, {"vjp": np.add, "out_like": X * 1j}, "cannot differentiate out, of dtype complex"),
        (np.sum, {"gradient": jl.FiniteDifference(independent=True), "out_like": 0.0}, "4 rows"),
        (np.sin, {"gradient": jl.EvolutionStrategy(2**24), "key": KEY}, "Jacobian.*268,435,456"),
        (lambda x: x[0], {"gradient": jl.FiniteDifference(vectorized=True)}, "an axis of 1 in"),
    ],
)
def test_mistakes(fn, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.grad(lambda x: jl.host_call(fn, x, **{"out_like": X, **options}).sum())(X)


def test_forward_mode_through_a_vjp_has_a_limit():
    x = np.ones(10_001, np.float32)
    with pytest.raises(ValueError, match="10,001 output elements"):
        jax.jvp(lambda x: jl.host_call(np.sin, x, out_like=x, vjp=np.add), (x,), (x,))


@SOURCES
def test_second_derivatives_are_refused(source):
    first = jax.grad(lambda x: on_host(source)(x, x))
    for second in (jax.grad(first), jax.jacfwd(first)):
        with pytest.raises(TypeError, match="second derivative"):
            second(1.0)


def test_an_exception_in_the_vjp_reaches_the_caller_and_the_next_step_works():
    def vjp(cotangent, x):
        return float(cotangent) / float(x)

    step = jax.jit(jax.grad(lambda x: jl.host_call(np.abs, x, out_like=x, vjp=vjp)))
    with pytest.raises(Exception, match="ZeroDivisionError"):
        step(0.0).block_until_ready()
    assert step(2.0) == 0.5
