"""Each mistake gets a message that names its cause, and breaks nothing."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlayers as jl
from tests.host.callbacks import loss_of, normal, square
from tests.subprocesses import run_python

X = normal(4, 3)
LABELS = np.arange(4)
LARGE = np.ones(2**20, np.float32)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((None, X), {}, TypeError, "needs a callback as its first argument, got NoneType"),
        ((X,), {}, TypeError, "needs a callback"),
        ((square, {"name": "a"}), {}, TypeError, r"inputs\[0\]\['name'\] is a str"),
        ((square, X, jax.random.key(0)), {}, TypeError, r"inputs\[1\] is a random key"),
        ((square, X), {"gradient": jl.FiniteDifference}, ValueError, "gradient must be one of"),
        ((square, X), {"gradient": jl.EvolutionStrategy()}, ValueError, "pass key="),
        ((square, X), {"gradient": "autodiff"}, TypeError, "only gradient='callback' uses"),
        ((square, X), {"gradient": jl.FiniteDifference()}, TypeError, "only gradient='callback'"),
        ((square, X), {"gradient": "autodiff", "user_state": {}}, ValueError, "user_state once"),
        ((square, X), {"normalization": "mean"}, ValueError, "normalization must be one of"),
        ((square, LABELS), {"normalization": "full"}, ValueError, "there is none"),
        ((square, 1.0), {"normalization": "batch_size"}, ValueError, "that is a scalar"),
        ((square, X), {"normalization": "full", "class_axis": 2}, ValueError, "class_axis=2"),
        ((square, X), {"weight": X[0]}, ValueError, r"weight must be a scalar.*\(3,\)"),
        ((square, X), {"aux_like": 0.0}, TypeError, "returned no aux"),
        ((lambda: (0, None, [1]),), {"aux_like": {"a": 0}}, ValueError, "aux has the structure"),
        ((lambda: (0, None, [X]),), {"aux_like": [0.0]}, ValueError, r"aux\[0\] is float32\[4, 3"),
        ((lambda: (0, None, 0.5),), {"aux_like": 0}, ValueError, "aux_like declares int32"),
        ((lambda: (0, None, 2**40),), {"aux_like": 0}, OverflowError, "do not fit the int32"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        jl.memory_loss(*arguments, **options)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "returned None as its loss"),
        (1.0, "returned no gradient.*FiniteDifference"),
        ((1.0, None), "returned no gradient"),
        ((1, 2, 3, 4, 5), "a tuple of 5"),
        ([1.0, X], "loss must be a number or one array"),
        (("1", None), "loss must be real numbers"),
        ((1.0, X), "gradient has the structure.*an entry for each of the 2 inputs"),
        ((1.0, ({"y": X}, None)), "gradient has the structure"),
        ((1.0, (X, None)), "gradient has the structure"),
        ((1.0, ({"x": X.T}, None)), r"inputs\[0\]\['x'\] has shape \(3, 4\), but .* \(4, 3\)"),
        ((1.0, ({"x": X[0]}, None)), r"has shape \(3,\)"),
        ((1.0, ({"x": X.astype(int)}, None)), "has dtype int64; it must be floating"),
        ((1.0, ({"x": X * 1j}, None)), "gradient must be real numbers.*complex64"),
        ((1.0, ({"x": X}, X[:, 0])), r"gradient for inputs\[1\], whose dtype int32 can take none"),
        ((1.0, ({"x": X}, None), None, X > 0), r"count must be a scalar, but has shape \(4, 3\)"),
        ((1.0, ({"x": X}, None), None, -1), r"not negative.*signed weights.*abs\(weights\)"),
    ],
)
def test_bad_results(returned, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.grad(loss_of(lambda x, labels: returned))({"x": X}, LABELS)


def test_a_write_to_an_input_changes_nothing(run):
    def callback(x):
        x -= 1

    x = jnp.asarray(X)
    with pytest.raises(Exception, match=r"inputs are read-only; change a copy"):
        run(loss_of(callback))(x).block_until_ready()
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize("gradient", ["callback", "scaled_input", jl.FiniteDifference()], ids=str)
def test_second_derivatives_are_refused(run, gradient):
    loss = run(loss_of(square if gradient == "callback" else np.square, gradient=gradient))

    def in_a_loop(x):
        return jax.lax.scan(lambda total, _: (total + loss(x), None), 0.0, length=2)[0]

    for second in (jax.hessian(loss), jax.grad(jax.grad(loss)), jax.grad(jax.grad(in_a_loop))):
        with pytest.raises(TypeError, match=r"second derivative.*gradient='autodiff'"):
            second(1.0)


def test_complex_inputs_are_not_differentiated():
    with pytest.raises(TypeError, match=r"inputs\[0\], of dtype complex64"):
        jax.grad(loss_of(square))(1j)


def test_an_eager_exception_is_the_callbacks_own():
    with pytest.raises(KeyError, match="mass"):
        jax.grad(loss_of(lambda x: {}["mass"]))(X)


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.slow
def test_an_exception_reaches_the_caller_once_and_the_next_step_works(stateful):
    # In a process of its own: a device left waiting for a failed one would abort it.
    done = run_python(
        """
        import sys, jax, jax.numpy as jnp, numpy as np, jaxlayers as jl

        jax.config.update("jax_num_cpu_devices", 8)
        mesh = jax.make_mesh((8,), ("data",))
        state = [] if sys.argv[1] == "True" else None

        def simulate(x, **_):
            if x.min() < 0:
                raise FloatingPointError("the solver diverged")
            # JAX code, on a large and unaligned array, while the devices fill XLA's thread pool.
            return jnp.sin(np.ones(2**18, np.float32)[1:]).sum(), 2 * jnp.asarray(x)

        def loss(x, **options):
            return jl.memory_loss(simulate, x, user_state=state, normalization="none", **options)

        def check(loss, place):
            step = jax.jit(lambda x: jax.grad(loss)(x).sum())
            good = np.ones((256, 256), np.float32)
            bad = good.copy()
            bad[-1] = -1
            for x in (bad, good, bad):
                try:
                    assert step(place(x)) == 2 * good.size and x is good
                except Exception as error:
                    assert "FloatingPointError: the solver diverged" in str(error), error
                    assert "in simulate" in str(error) and x is bad

        check(loss, jnp.asarray)
        with jax.set_mesh(mesh):
            rows = lambda x: jax.device_put(x, jax.P("data"))
            check(loss, rows)
            check(jax.shard_map(lambda x: loss(x, axis_name="data"), out_specs=jax.P()), rows)

            def layer(x, **options):
                fn, vjp = lambda x, **_: x, lambda dy, x, **_: dy * simulate(x)[1]
                y = jl.host_call(fn, x, out_like=x, vjp=vjp, user_state=state, **options).sum()
                return jax.lax.psum(y, "data") if options else y

            check(layer, rows)
            check(jax.shard_map(lambda x: layer(x, axis_name="data"), out_specs=jax.P()), rows)
            if state is not None:
                try:
                    jax.jit(lambda x: (loss(x), None)[1])(rows(-np.ones((8, 8))))
                    jax.effects_barrier()
                except Exception as error:
                    assert "the solver diverged" in str(error)
                else:
                    sys.exit("The exception of an unused call was lost.")
        print("checked")
        """,
        stateful,
        timeout=60,
    )
    assert (done.stdout, done.stderr) == ("checked\n", "")


def test_a_callback_may_begin_to_keep_large_inputs_at_any_step():
    kept = []

    def callback(x):
        if x[0] >= 3:
            kept.append(x)
        return 0.0

    step = jax.jit(lambda x: jl.memory_loss(callback, x + 1))
    for i in range(5):
        step(LARGE * i).block_until_ready()
    assert [np.unique(x).item() for x in kept] == [3, 4, 5]


def test_native_code_cannot_change_the_callers_array(run):
    def clip_in_place(x):
        first = x.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        first[0] = min(first[0], 1)
        return 0.0

    step, x = run(loss_of(clip_in_place)), jnp.array(5 * LARGE)
    jax.block_until_ready([step(LARGE), step(x)])
    np.testing.assert_array_equal(x, 5)


@pytest.mark.parametrize(
    "leaf",
    [np.array([1, 2**32 + 7]), np.uint64(2**32), -(2**31) - 1, np.array([1e300]), 1e300],
    ids=str,
)
def test_values_that_do_not_survive_narrowing_are_refused(leaf):
    message = r"inputs\[0\]\['ids'\] holds .* does not fit the .*32.*Enable x64"
    with pytest.raises(OverflowError, match=message):
        jl.memory_loss(lambda _: 0.0, {"ids": leaf})
    with pytest.raises(OverflowError, match=message):
        jl.host_call(lambda _: 0.0, {"ids": leaf}, out_like=0.0)
    with jax.enable_x64():
        assert jl.memory_loss(lambda x: np.all(x == leaf), leaf) == 1


def test_a_mask_that_jax_would_lose_is_refused():
    hidden = np.ma.masked_greater(X, 0)
    for call in (jl.memory_loss, jl.check_gradient):
        with pytest.raises(TypeError, match=r"inputs\[0\] is a masked array.*filled"):
            call(square, hidden)
    with pytest.raises(ValueError, match=r"aux\['a'\] has masked values"):
        jl.memory_loss(lambda: (0, None, {"a": hidden}), aux_like={"a": X})
    with pytest.raises(ValueError, match="out has masked values"):
        jl.host_call(lambda: list(hidden), out_like=X)
