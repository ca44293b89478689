"""memory_loss under jit, vmap, scan, remat and forward mode, and how often it calls back."""

import gc
import weakref

import jax
import jax.numpy as jnp
import pytest

import jaxlayers as jl
from tests.host.callbacks import Counted, assert_close, loss_of, normal, square

X = normal(4, 3)
SLOW_PLACES = [
    pytest.param(name, marks=pytest.mark.slow) for name in ("constant", "jit", "inner scan", "vmap")
]


def product(x, y):
    return x * y, (y, x)


def record(x, user_state):
    user_state.append(x)
    return square(x)


@pytest.mark.parametrize(
    "transform",
    [
        jax.value_and_grad,
        lambda f: jax.jit(jax.value_and_grad(f)),
        lambda f: jax.value_and_grad(jax.jit(f)),
        lambda f: lambda x: (f(x), X / 6),
    ],
    ids=["eager", "jit outside", "jit inside", "no gradient"],
)
def test_a_step_calls_back_once(transform):
    callback = Counted(square)
    assert_close(transform(loss_of(callback))(X), ((X**2).mean(), X / 6))
    assert len(callback.calls) == 1


def test_forward_mode(run):
    assert_close(run(jax.jacfwd(loss_of(square)))(X), X / 6)


@pytest.mark.parametrize("in_axes", [0, (1, 1), (0, None), (None, 0)], ids=str)
@pytest.mark.slow
def test_vmap_inside_and_outside_grad(run, in_axes):
    def results(loss):
        inner = jax.vmap(jax.value_and_grad(loss, (0, 1)), in_axes)
        outer = jax.grad(lambda *xs: (jax.vmap(loss, in_axes)(*xs) ** 2).sum(), (0, 1))
        return inner(x, y), outer(x, y)

    axes = in_axes if isinstance(in_axes, tuple) else (0, 0)
    x, y = (X[0] if axis is None else X + i for i, axis in enumerate(axes))
    actual = run(lambda: results(loss_of(product)))()
    assert_close(actual, jax.jit(lambda: results(lambda x, y: (x * y).mean()))())


def test_nested_vmap_over_scalars_and_over_nothing(run):
    mapped = run(jax.vmap(jax.vmap(jax.grad(loss_of(square)))))
    assert_close(mapped(X), 2 * X)
    assert mapped(X[:0]).shape == (0, 3)


def test_axis_name_of_vmap(run):
    def masked(x):
        return jl.LossResult(x * (x > 0), 1.0 * (x > 0), count=(x > 0).sum())

    mapped = jax.vmap(loss_of(masked, axis_name="i"), axis_name="i", out_axes=None)
    assert_close(run(jax.value_and_grad(mapped))(X), (X[X > 0].mean(), (X > 0) / (X > 0).sum()))


@pytest.mark.slow
def test_scan_calls_back_once_an_iteration():
    def unrolled(loss, x):
        return jax.lax.scan(lambda carry, row: (carry * loss(row * carry), None), 1.5, x)[0]

    callback = Counted(square)
    actual = jax.value_and_grad(lambda x: unrolled(loss_of(callback), x))(X)
    assert_close(actual, jax.value_and_grad(lambda x: unrolled(lambda r: (r**2).mean(), x))(X))
    assert len(callback.calls) == len(X)


@pytest.mark.parametrize(("saved", "calls"), [("memory_loss", 1), ("other", 2)])
def test_a_remat_policy_can_save_the_call(saved, calls):
    callback = Counted(square)
    policy = jax.checkpoint_policies.save_only_these_names(saved)
    loss = jax.checkpoint(lambda x: jl.memory_loss(callback, jnp.sin(x)) ** 2, policy=policy)
    # Not under jit, where XLA may merge the two calls.
    actual = jax.value_and_grad(loss)(X)
    assert_close(actual, jax.value_and_grad(lambda x: (jnp.sin(x) ** 2).mean() ** 2)(X))
    assert len(callback.calls) == calls


def test_user_state_sees_every_step_in_order_even_when_unused(run):
    seen = []

    @run
    def step(x):
        jax.grad(loss_of(record, user_state=seen))(x)

    for i in range(5):
        step(X + i)
    jax.effects_barrier()
    assert_close(seen, [X + i for i in range(5)])


def test_equal_calls_with_user_state_are_not_merged():
    seen = []
    loss = loss_of(record, user_state=seen)
    jax.jit(lambda x: loss(x) + loss(x))(X)
    jax.jit(jax.vmap(loss))(X)
    jax.effects_barrier()
    assert len(seen) == 2 + len(X)


@pytest.mark.parametrize("invariant", [False, True])
def test_user_state_in_a_differentiated_scan(invariant):
    if invariant and jax.__version_info__ < (0, 12, 2):
        pytest.skip("This JAX hoists any effect with loop-invariant inputs out of the scan.")
    seen = []

    def total(x):
        def body(carry, row):
            return carry + jl.memory_loss(record, x if invariant else row, user_state=seen), None

        return jax.lax.scan(body, 0.0, x)[0]

    jax.jit(jax.grad(total))(X)
    jax.effects_barrier()
    assert_close(seen, [X] * len(X) if invariant else list(X))


@pytest.mark.parametrize("call", ["memory_loss", "host_call"])
@pytest.mark.parametrize("place", ["plain", "cond", *SLOW_PLACES])
@pytest.mark.usefixtures("unoptimized")
def test_user_state_in_a_differentiated_scan_that_ignores_the_result(call, place):
    seen = []

    def note(x):
        if call == "memory_loss":
            return jl.memory_loss(record, x, user_state=seen)
        options = {"out_like": (x, x), "vjp": lambda *_, **__: 0.0, "user_state": seen}
        return jl.host_call(record, x, **options)[0]

    placed = {
        "plain": note,
        "constant": lambda x: note(jax.lax.stop_gradient(x)),
        "jit": jax.jit(note),
        "inner scan": lambda x: jax.lax.map(note, x[None]),
        "vmap": lambda x: jax.vmap(note)(x[None]),
        "cond": lambda x: jax.lax.cond(x > 0, note, jnp.sin, x),
    }[place]

    def body(carry, _):
        placed(carry)
        return 2 * carry, None

    assert jax.jit(jax.grad(lambda x: jax.lax.scan(body, x, length=4)[0]))(1.0) == 16
    jax.effects_barrier()
    assert seen == [1, 2, 4, 8]


def test_the_iteration_number_keeps_an_invariant_call_in_the_scan():
    seen = []

    def callback(x, number, user_state):
        user_state.append(int(number))
        return x, (1.0, None)

    def total(x):
        def body(number, carry):
            return carry + jl.memory_loss(callback, x, number, user_state=seen)

        return jax.lax.fori_loop(0, 3, body, 0.0)

    assert jax.jit(jax.grad(total))(1.0) == 3
    jax.effects_barrier()
    assert seen == [0, 1, 2]


def test_user_state_is_held_by_identity():
    first, second = [], []
    jax.jit(lambda x: [jl.memory_loss(record, x, user_state=s) for s in (first, second)])(X)
    jax.effects_barrier()
    assert len(first) == len(second) == 1


def test_user_state_is_an_error_under_remat():
    message = r"memory_loss or host_call with user_state.*Move the call out"
    with pytest.raises(NotImplementedError, match=message):
        jax.grad(jax.checkpoint(loss_of(record, user_state=[])))(X)


@pytest.fixture
def compilations():
    events = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.slow
def test_a_thousand_steps_compile_once_and_keep_nothing(run, compilations):
    held = weakref.WeakValueDictionary()

    def loss(x):
        # As in a notebook: a new function at each eager step.
        def callback(x):
            grad = 2 * x
            held[len(held), "input"], held[len(held), "grad"] = x, grad
            return x**2, grad

        held[len(held), "callback"] = callback
        return jl.memory_loss(callback, x)

    step = run(jax.value_and_grad(loss))
    x = jnp.asarray(normal(11, 13))
    jax.block_until_ready(step(x))
    assert compilations
    compilations.clear()
    gc.collect()
    arrays, objects = len(jax.live_arrays()), len(gc.get_objects())
    for _ in range(1000):
        jax.block_until_ready(step(x))
    gc.collect()
    assert not compilations
    assert len(held) <= 1
    assert len(jax.live_arrays()) <= arrays
    assert len(gc.get_objects()) < objects + 500
