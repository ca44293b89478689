"""RowGrad against NumPy, natively and in plain JAX."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlayers as jl
from tests.sparse.helpers import assert_close, integers, normal, slow

INT32 = np.iinfo(np.int32)


def summed(ids, rows, length):
    grad = jl.RowGrad(ids, rows, length)
    return grad.ids, grad.rows


def exported(function, *args):
    """An exported program holds no native kernel, and so is what other platforms run."""
    program = jax.export.export(jax.jit(function))(*args)
    assert "jaxlayers_sparse" not in program.mlir_module()
    return jax.jit(program.call)


def expected_sums(ids, rows, length):
    distinct = np.unique(ids[(ids >= 0) & (ids < length)])
    size, sums = min(length, len(ids)), [rows[ids == i].sum(0, np.float64) for i in distinct]
    padding = size - len(distinct)
    return (
        np.array([*distinct, *[length] * padding], np.int32),
        np.array([*sums, *[rows[0] * 0] * padding], np.float32),
    )


# One, two and three passes of the native sort.
@pytest.mark.usefixtures("unoptimized")
@pytest.mark.parametrize("length", [5, *slow(1, 70_000, 2**31 - 2**20)])
@pytest.mark.parametrize("native", [True, False])
def test_distinct_ids_and_their_sums(length, native):
    rows = np.asarray(normal(0, 12, 43))
    function = lambda ids: summed(ids, rows, length)  # noqa: E731
    function = jax.jit(function) if native else exported(function, np.zeros(12, np.int32))
    edges = st.sampled_from([-1, 0, length - 1, length, INT32.min, INT32.max])

    @given(st.lists(edges | st.integers(0, length - 1), min_size=12, max_size=12))
    def check(ids):
        ids = np.array(ids, np.int32)
        assert_close(function(ids), expected_sums(ids, rows, length))

    check()


@pytest.mark.parametrize("native", [True, *slow(False)])
def test_a_hot_row_stays_accurate_and_a_nan_in_its_own(native):
    ids = np.where(np.arange(200_000) % 1000, 3, np.arange(200_000) // 1000).astype(np.int32)
    rows = np.full((200_000, 2), 0.1, np.float32)
    rows[5000] = np.nan
    function = lambda ids, rows: summed(ids, rows, 150)  # noqa: E731
    function = jax.jit(function) if native else exported(function, ids, rows)
    assert_close(function(ids, rows), expected_sums(ids, rows, 150))


@pytest.mark.usefixtures("unoptimized")
def test_arithmetic():
    @jax.jit
    def both():
        a, b = (jl.RowGrad(integers(n, -1, 9, n, 2), normal(n, n, 2, 3), 8) for n in (2, 5))
        update, _ = jl.lazy(optax.identity()).update(b, optax.EmptyState())
        actual = np.float32(2) * a - b / 4 + update * 3
        return actual.to_dense(), 2 * a.to_dense() + 2.75 * b.to_dense()

    assert_close(*both())


def bag_gradient():
    """Returns the RowGrad of a weighted bag, and the dense gradient that it stands for."""

    def loss(table):
        weights = jnp.array([[2.0, 3.0, -1.0], [0.5, 1.0, 1.0]])
        return jnp.sin(
            jl.gather_sum(table, jnp.array([[3, 1, 3], [1, 5, 1]]), weights=weights)
        ).sum()

    return jl.sparse_value_and_grad(loss, True)(normal(0, 8, 2))[1], jax.grad(loss)(normal(0, 8, 2))


def on_floats(function):
    return lambda x: function(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


@pytest.mark.usefixtures("unoptimized")
def test_a_map_over_its_leaves_acts_on_the_true_rows():
    maps = [
        on_floats(lambda x: x / 8),
        on_floats(lambda x: jnp.clip(x, -0.5, 0.5)),
        on_floats(lambda x: x.astype(jnp.bfloat16)),
        lambda x: jnp.where(True, x, jnp.zeros_like(x)),
        jnp.zeros_like,
    ]

    @jax.jit
    def both():
        grad, dense = bag_gradient()
        twice = jax.tree.map(lambda x: jnp.concatenate([x, x]), grad)
        floats = [x for x in jax.tree.leaves(grad) if jnp.issubdtype(x.dtype, jnp.floating)]
        mapped = [jax.tree.map(f, grad).to_dense() for f in maps]
        return (
            [*mapped, twice.to_dense(), optax.tree.norm(floats)],
            [*(f(dense).astype(np.float32) for f in maps), 2 * dense, jnp.linalg.norm(dense)],
        )

    assert_close(*both())


@pytest.mark.usefixtures("unoptimized")
def test_a_zeroed_gradient_touches_no_row():
    optimizer, table = jl.lazy(optax.adamw(0.1, weight_decay=0.1)), jnp.ones((8, 2))

    @jax.jit
    def changed(ok):
        grad = jl.RowGrad([3, 1, 3], jnp.ones((3, 2)), 8)
        grad = jax.tree.map(lambda g: jnp.where(ok, g, jnp.zeros_like(g)), grad)
        updates, _ = optimizer.update(grad, optimizer.init(table), table)
        return (jl.apply_updates(table, updates) != table).any(1)

    assert np.flatnonzero(changed(True)).tolist() == [1, 3]
    assert not changed(False).any()


@pytest.mark.parametrize("kept", [0, 1])
def test_the_rows_of_two_gradients_are_not_added_by_position(kept):
    def add(*leaves):
        return sum(leaves) if jnp.issubdtype(leaves[0].dtype, jnp.floating) else leaves[kept]

    def accumulate(*grads):
        return jax.tree.map(add, *grads)

    a, same_ids, b = (jl.RowGrad(ids, jnp.ones(2), 4) for ids in ([0, 1], [1, 0], [2, 3]))
    assert accumulate(a, same_ids).to_dense().tolist() == [2, 2, 0, 0]
    for run in (accumulate, jax.jit(accumulate)):
        with pytest.raises(ValueError, match="two RowGrads combined their rows by position"):
            run(a, b)


@pytest.mark.usefixtures("unoptimized")
def test_it_passes_through_control_flow_and_pickle():
    halve = on_floats(lambda x: x / 2)

    @jax.jit
    def chosen(a, b):
        a = jax.lax.scan(lambda a, _: (jax.tree.map(halve, a), None), a, length=2)[0]
        a = jax.lax.cond(True, lambda: jax.tree.map(halve, a), lambda: a)
        a = jax.tree.map(lambda x, y: jnp.where(True, x, y), a, b)
        return jax.lax.cond(True, lambda: a, lambda: b)

    a, b = (jl.RowGrad(ids, jnp.full(2, 8.0), 4) for ids in ([0, 1], [2, 3]))
    assert pickle.loads(pickle.dumps(chosen(a, b))).to_dense().tolist() == [1, 1, 0, 0]
    assert jax.device_get(chosen(b, a)).to_dense().tolist() == [0, 0, 1, 1]


MISUSES = {
    "scale": lambda g: 2 * g,
    "add": lambda g: g + g,
    "square": lambda g: g**2,
    "abs": jnp.abs,
    "clip": lambda g: jnp.clip(g, -1, 1),
    "where": lambda g: jnp.where(True, g, 0),
    "astype": lambda g: g.astype(np.float32),
    "sum": lambda g: g.sum(0),
    "jnp.sum": jnp.sum,
    "mean": lambda g: g.mean(),
    "max": lambda g: g.max(),
    "vdot": lambda g: jnp.vdot(g, g),
    "norm": jnp.linalg.norm,
    "optax's norm": optax.tree.norm,
    "optax": lambda g: optax.sgd(0.1).update(g, optax.sgd(0.1).init(None)),
}


@pytest.mark.parametrize("name", MISUSES)
def test_its_ids_are_never_taken_for_numbers(name):
    def misuse(grad):
        return jax.tree.map(MISUSES[name], grad)

    for run in (misuse, jax.jit(misuse)):
        with pytest.raises(Exception, match=r"(?s)RowGrad.*jl\.global_norm"):
            run(jl.RowGrad([0, 1], jnp.ones(2), 5))


@pytest.mark.parametrize("value", [1.0, np.inf])
def test_its_leaves_may_be_tested_for_finiteness(value):
    leaves = jax.tree.leaves(jl.RowGrad([0, 1], jnp.array([1.0, value]), 5))
    assert all(jnp.isfinite(leaf).all() for leaf in leaves) == np.isfinite(value)


def test_other_keys_keep_their_errors():
    jax.tree.leaves(jl.RowGrad([0, 1], jnp.ones(2), 5))
    with pytest.raises(NotImplementedError, match="abstract method sum"):
        jax.random.key(0).sum()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (on_floats(jnp.sum), "a map over its leaves left"),
        (on_floats(jnp.isfinite), "a map over its leaves left"),
        (lambda x: x if x.dtype == np.float32 else None, "a map over its leaves left None"),
        (lambda x: jnp.stack([x, x]), "got a stack"),
    ],
)
def test_leaves_that_are_no_gradient_are_refused(function, message):
    grad = jax.tree.map(function, jl.RowGrad([0, 1], jnp.ones(2), 5))
    assert repr(grad).startswith("RowGrad(float32[5], ")
    with pytest.raises((TypeError, ValueError), match=message):
        grad.to_dense()


@pytest.mark.usefixtures("unoptimized")
def test_global_norm_and_sum():
    @jax.jit
    def both():
        grad, dense = bag_gradient()
        others = [jnp.full(3, 300, jnp.float16), jnp.array([3j]), None]
        expected = jnp.sqrt(jnp.square(2 * dense).sum() + 3 * 300**2 + 9)
        actual = jl.global_norm([sum([grad, grad]), others]), jl.global_norm(grad)
        return actual, (expected, jnp.linalg.norm(dense))

    assert_close(*both(), 1e-6)


@pytest.mark.usefixtures("unoptimized")
def test_its_rows_can_be_differentiated():
    def loss(table, weights):
        ids = jnp.array([[3, 1, 3], [1, -1, 1]])
        return jnp.sin(jl.gather_sum(table, ids, weights=weights, mode="fill")).sum()

    def sparse(*operands):
        return jnp.square(jl.sparse_value_and_grad(loss, True)(*operands)[1].rows).sum()

    def dense(*operands):
        return jnp.square(jax.grad(loss)(*operands)).sum()

    both = jax.jit(lambda *xs: [jax.grad(f, 1)(*xs) for f in (sparse, dense)])
    assert_close(*both(normal(0, 5, 2), normal(1, 2, 3)))


def test_a_stack_of_gradients_shows_its_ids():
    stack = jax.jit(jax.vmap(lambda ids: jl.RowGrad(ids, jnp.ones(2), 5)))(
        np.array([[1, 1], [3, 2]])
    )
    assert stack.ids.tolist() == [[1, 5], [2, 3]]


def test_repr():
    assert repr(jl.RowGrad([1, 1], jnp.ones(2), 5)) == "RowGrad(float32[5], 1 row touched: [1])"
    traced = []
    jax.eval_shape(
        lambda ids: traced.append(repr(jl.RowGrad(ids, jnp.ones(2), 5))), np.ones(2, int)
    )
    assert traced == ["RowGrad(float32[5], at most 2 rows touched)"]


def test_a_traced_gradient_is_not_kept_alive():
    with jax.checking_leaks():
        identity = jax.jit(lambda grad: grad)
        jax.eval_shape(lambda rows: identity(jl.RowGrad([0, 1], rows, 5)), jnp.ones(2))
    first, second = (jl.RowGrad(ids, jnp.ones(2), 5) for ids in ([0, 1], [2, 3]))
    assert jax.tree.structure(first) == jax.tree.structure(second)


@pytest.mark.parametrize("apply", [optax.apply_updates, jax.jit(optax.apply_updates)])
def test_optaxs_apply_updates_names_ours(apply):
    with pytest.raises(TypeError, match=r"use jl\.apply_updates"):
        apply(jnp.ones(5), jl.RowGrad([0, 1], jnp.ones(2), 5))


def test_bad_arguments():
    grad = jl.RowGrad([0], jnp.ones(1), 3)
    with pytest.raises(ValueError, match="one row for each id"):
        jl.RowGrad([0, 1], jnp.ones(3), 3)
    with pytest.raises(TypeError, match="ids must be integers"):
        jl.RowGrad([0.5], jnp.ones(1), 3)
    with pytest.raises(ValueError, match="2,147,483,648 rows"):
        jl.RowGrad([0], jnp.ones(1), 2**31)
    with pytest.raises(ValueError, match=r"shapes \(3,\) and \(4,\)"):
        grad + jl.RowGrad([0], jnp.ones(1), 4)
    with pytest.raises(TypeError, match="to_dense"):
        grad + jnp.ones(3)
    with pytest.raises(TypeError, match="only by a scalar"):
        grad * jnp.ones(3)
