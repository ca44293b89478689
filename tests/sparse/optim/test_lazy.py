"""Lazy optimizers against dense ones, PyTorch and NumPy."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlayers as jl
from jaxlayers.sparse.row_grad import sorted_form
from jaxlayers.sparse.sorted_grad import chunk_size
from tests.sparse.helpers import (
    assert_close,
    assert_same_bits,
    dense_step,
    integers,
    normal,
    slow,
    sparse_step,
    train,
)

pytestmark = pytest.mark.usefixtures("unoptimized")

# The wide table's rows take several chunks, and the dense leaf is as long as it.
PARAMS = {"wide": normal(0, 100, 4096), "thin": normal(1, 7), "dense": normal(2, 100)}
TABLES = {"wide": True, "thin": True, "dense": False}
BATCHES = integers(3, -3, 100, 4, 90)
EVERY_ROW = jnp.stack([jnp.arange(-10, 110)] * 3)


def loss(params, ids):
    rows = jl.batch_reindex(params["wide"], ids, mode="fill")
    bias = jl.batch_reindex(params["thin"], ids % 9, mode="fill")
    return sum(jnp.square(x).sum() for x in (rows, bias, params["dense"])) / 100


def assert_follows_dense(optimizer, batches):
    lazy = jl.lazy(optimizer)
    actual = train(sparse_step(loss, TABLES, lazy), PARAMS, lazy.init(PARAMS), batches)
    assert_close(
        actual, train(dense_step(loss, optimizer), PARAMS, optimizer.init(PARAMS), batches)
    )
    assert np.abs(actual[0]["wide"] - PARAMS["wide"]).max() > 1e-3


def test_the_wide_table_takes_several_chunks():
    grad = jax.eval_shape(lambda: sorted_form(jl.RowGrad(BATCHES[0], PARAMS["wide"][:90], 100)))
    assert chunk_size(grad) < len(np.unique(BATCHES[0])) / 1.5


SAME_AS_DENSE = {
    "sgd": optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(1.0, 0.1, 4)),
    "adagrad": optax.adagrad(0.1),
    "rowwise": jl.rowwise_adagrad(0.1, 1e-4),
    "clipped": optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0)),
    "two reductions": optax.chain(
        optax.clip_by_block_rms(0.01), optax.clip_by_global_norm(1.0), optax.sgd(1.0)
    ),
    "partition": optax.partition(
        {"a": jl.rowwise_adagrad(0.1, 1e-4), "b": optax.adafactor(0.1), "c": optax.set_to_zero()},
        {"wide": "a", "dense": "b", "thin": "c"},
    ),
    "guarded": optax.apply_if_finite(
        optax.chain(optax.clip_by_global_norm(1), optax.adagrad(1.0)), 1
    ),
}


@pytest.mark.parametrize("name", ["guarded", *slow(*(n for n in SAME_AS_DENSE if n != "guarded"))])
def test_optimizers_that_ignore_zeros_equal_the_dense_ones(name):
    assert_follows_dense(SAME_AS_DENSE[name], BATCHES)


@pytest.mark.slow
@pytest.mark.parametrize("make", [optax.adamw, optax.lamb, optax.novograd])
def test_any_optimizer_equals_the_dense_one_when_every_row_is_touched(make):
    assert_follows_dense(make(0.1, eps=1e-3, weight_decay=0.1), EVERY_ROW)


def test_untouched_rows_keep_their_bits():
    special = np.array([np.nan, -0.0, np.inf, 1e-42], np.float32)
    table = jnp.asarray(np.tile(special, (6, 1))).at[2].set(1.0)
    optimizer = jl.lazy(optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1)))
    state = jax.tree.map(lambda x: table if x.ndim else x, optimizer.init(table))
    updates, new_state = optimizer.update(jl.RowGrad([2, -1, 6], jnp.ones((3, 4)), 6), state, table)
    for new in (jl.apply_updates(table, updates), new_state[1][0].mu, new_state[1][0].nu):
        assert_same_bits(np.delete(np.asarray(new), 2, 0), np.tile(special, (5, 1)))
        assert np.all(new[2] < 1)


def steps_with(optimizer, table, ids, rows, keys=None):
    def step(carry, x):
        (table, state), (ids, rows, key) = carry, x
        grad = jl.RowGrad(ids, rows, len(table))
        updates, state = optimizer.update(grad, state, table, rounding_key=key)
        return (jl.apply_updates(table, updates), state), None

    return jax.lax.scan(step, (table, optimizer.init(table)), (ids, rows, keys))[0]


@pytest.mark.slow
def test_adam_follows_sparse_adam():
    torch = pytest.importorskip("torch")
    table, ids, rows = normal(0, 50, 8), integers(1, 0, 50, 300, 12), normal(2, 300, 12, 8)
    weight = torch.tensor(np.array(table), requires_grad=True)
    # The two add eps on different sides of the bias correction.
    peer = torch.optim.SparseAdam([weight], lr=0.01, eps=1e-12)
    for step_ids, step_rows in zip(np.array(ids), np.array(rows), strict=True):
        peer.zero_grad()
        found = torch.nn.functional.embedding(torch.tensor(step_ids), weight, sparse=True)
        found.backward(torch.tensor(step_rows))
        peer.step()
    actual, _ = steps_with(jl.lazy(optax.adam(0.01, eps=1e-12)), table, ids, rows)
    assert_close(actual, weight.detach().numpy(), 2e-5)


def test_rowwise_adagrad_is_its_formula():
    table, ids, rows = normal(0, 9, 2, 3), integers(1, 0, 9, 20, 5), normal(2, 20, 5, 2, 3)
    expected, total = np.array(table, np.float64), np.full(9, 0.5)
    for step_ids, step_rows in zip(ids, rows, strict=True):
        grad = np.zeros_like(expected)
        np.add.at(grad, step_ids, step_rows)
        total += np.square(grad).mean((1, 2))
        expected -= 0.1 * grad / (np.sqrt(total) + 0.01)[:, None, None]
    actual, state = steps_with(jl.rowwise_adagrad(0.1, 0.5, 0.01), table, ids, rows)
    assert_close((actual, state[0].sum_of_squares), (expected.astype("f4"), total.astype("f4")))


@pytest.mark.parametrize("rounded", [False, *slow(True)])
def test_updates_are_ordinary_values(rounded):
    optimizer, table = (
        jl.lazy(optax.adamw(0.1)),
        PARAMS["wide"].astype("bfloat16" if rounded else "f4"),
    )
    grad = jl.RowGrad(BATCHES[0], normal(0, 90, 4096, dtype=table.dtype), 100)
    state = optimizer.init(table)
    updates, _ = optimizer.update(grad, state, table, rounding_key=jax.random.key(0))
    assert_same_bits(updates.ids, grad.ids)
    assert not updates.rows[updates.ids == 100].any()
    expected = jl.apply_updates(table, updates)
    assert_close(
        jax.jit(jl.apply_updates)(table, updates).astype("f4"), expected.astype("f4"), 1e-6
    )
    assert_close(
        jl.apply_updates(jnp.zeros_like(table), updates).astype("f4"),
        updates.to_dense().astype("f4"),
    )


def test_a_pickled_state_may_name_its_class_in_the_sparse_package():
    state = jl.rowwise_adagrad(0.1).init(jnp.ones(2))
    assert pickle.loads(b"cjaxlayers.sparse.adagrad\nRowwiseAdagradState\n.") is type(state[0])


def test_update_without_params():
    optimizer, grad = jl.lazy(optax.sgd(2.0)), jl.RowGrad([1], jnp.ones((1, 2)), 3)
    updates, _ = optimizer.update(grad, optimizer.init(jnp.zeros((3, 2))))
    assert jl.apply_updates(jnp.ones((3, 2)), updates).tolist() == [[1, 1], [-1, -1], [1, 1]]
    with pytest.raises(ValueError, match="rounding_key needs the parameters"):
        optimizer.update(grad, (), rounding_key=jax.random.key(0))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, *slow(jnp.float16)])
def test_stochastic_rounding_keeps_small_updates(dtype):
    table = jnp.array([[1.0], [-1.0], [1.0], [np.inf]], dtype).repeat(2048, 1)
    ids, rows = jnp.tile(jnp.array([0, 1, 3]), (500, 1)), jnp.ones((500, 3, 2048))
    optimizer, keys = jl.lazy(optax.sgd(1e-4)), jax.random.split(jax.random.key(0), 500)
    assert_same_bits(steps_with(optimizer, table, ids, rows)[0], table)
    rounded = np.asarray(steps_with(optimizer, table, ids, rows, keys)[0], np.float64)
    np.testing.assert_allclose(rounded.mean(1), [0.95, -1.05, 1, np.inf], atol=1.5e-3)
    # The choices are independent between columns, and between rows.
    assert rounded[0].std() > 0.004
    assert abs(np.corrcoef(rounded[:2])[0, 1]) < 0.1


def test_float32_state_for_a_bfloat16_table():
    ids, rows = jnp.zeros((600, 1), int), jnp.ones((600, 1, 2))
    optimizer = jl.lazy(optax.adagrad(0.1, 0.0), state_dtype=jnp.float32)
    table, state = steps_with(optimizer, jnp.zeros((2, 2), jnp.bfloat16), ids, rows)
    assert table.dtype == jnp.bfloat16
    assert_same_bits(state[0].sum_of_squares, np.array([[600, 600], [0, 0]], "f4"))


@pytest.mark.parametrize(
    ("optimizer", "shape", "message"),
    [
        (optax.adafactor(0.1), (300, 200), r"state\[0\]\.v_row has shape \(200,\).* not mirror"),
        (optax.adafactor(0.1), (5, 3), "does not mirror"),
        (optax.sm3(0.1), (5, 5), "does not mirror"),
        (optax.flatten(optax.adam(0.1)), (5, 3), "does not mirror"),
        (optax.MultiSteps(optax.sgd(0.1), 2), (5, 3), "MultiStepsState.* lose the others"),
        (optax.stateless(lambda g, _: g * np.ones((5, 1))), (5, 3), "must be part of its state"),
    ],
)
def test_optimizers_that_cannot_work_by_the_row(optimizer, shape, message):
    table, lazy = jnp.ones(shape), jl.lazy(optimizer)
    with pytest.raises(ValueError, match=message):
        lazy.update(jl.RowGrad([0, 1], table[:2], len(table)), lazy.init(table), table)


def one_row(value=1.0, dtype=np.float32):
    return jl.RowGrad([1], jnp.full((1, 2), value, dtype), 3)


def test_float16_state_warns_and_float32_state_cures_it():
    table = jnp.ones((3, 2), jnp.float16)
    ids, rows = jnp.ones((2, 1), int), jnp.array([[[2e-3] * 2], [[0.0] * 2]], jnp.float16)
    with pytest.warns(UserWarning, match=r"\.(mu|nu) is float16.*state_dtype"):
        jax.eval_shape(lambda: steps_with(jl.lazy(optax.adam(1e-2)), table, ids, rows))
    new, _ = steps_with(jl.lazy(optax.adam(1e-2), state_dtype=jnp.float32), table, ids, rows)
    np.testing.assert_allclose(new[1], 1 - 0.01 - 0.0067, atol=1e-3)


def test_a_state_may_gain_leaves_and_change_dtype():
    def count(grad, total, params=None):
        return grad, total + optax.tree.norm(grad) / 100

    optimizer = optax.chain(
        optax.monitor({"norm": optax.tree.norm}),
        optax.GradientTransformation(lambda params: 0, count),
        optax.adagrad(optax.linear_schedule(1.0, 0.1, 4)),
    )

    def two_steps(optimizer, grad):
        state = optimizer.init(jnp.zeros((3, 2)))
        return optimizer.update(grad, optimizer.update(grad, state)[1])[1]

    grad = one_row()
    assert_close(
        *jax.jit(
            lambda: (two_steps(jl.lazy(optimizer), grad), two_steps(optimizer, grad.to_dense()))
        )()
    )


def test_a_state_may_not_gain_a_leaf_with_rows():
    optimizer = jl.lazy(optax.monitor({"squares": jnp.square}))
    with pytest.raises(ValueError, match=r"state.measurements\['squares'\], where init made no"):
        optimizer.update(one_row(), optimizer.init(jnp.zeros((3, 2))))


def test_every_call_sees_the_current_python_values_and_equal_calls_compile_once(caplog):
    def update(grad, state, params=None, *, sign):
        return {"minus": -1, "plus": 1}[sign] * rate * grad, state

    optimizer, grad = (
        jl.lazy(optax.GradientTransformationExtraArgs(lambda _: (), update)),
        one_row(),
    )
    for rate, sign, expected in [(1.0, "minus", -1), (0.125, "plus", 0.125)]:  # noqa: B007
        assert np.asarray(optimizer.update(grad, (), sign=sign)[0].rows)[0, 0] == expected
    with jax.log_compiles():
        optimizer.update(grad, (), sign="plus")
    assert "Compiling" not in caplog.text


@pytest.mark.slow
def test_lbfgs_may_train_the_dense_leaves():
    optimizer = jl.lazy(optax.partition({0: optax.sgd(0.5), 1: optax.lbfgs()}, [0, 1]))

    @jax.jit
    def step(params):
        extra = {"value": 3.0, "value_fn": lambda p: jnp.square(p[1]).sum()}
        grads, dense = [one_row(), 2 * params[1]], [optax.MaskedNode(), 2 * params[1]]
        updates, _ = optimizer.update(grads, optimizer.init(params), params, grad=dense, **extra)
        return jl.apply_updates(params, updates)

    table, weights = step([jnp.zeros((3, 2)), jnp.ones(3)])
    assert table[:, 0].tolist() == [0, -0.5, 0]
    assert np.square(weights).sum() < 1


@pytest.mark.slow
def test_runs_without_jit():
    optimizer = jl.lazy(optax.chain(optax.clip_by_global_norm(2**0.5), optax.sgd(1.0)))
    with jax.disable_jit():
        updates, _ = optimizer.update(one_row(3.0), optimizer.init(None))
    np.testing.assert_allclose(updates.rows, [[-1, -1]], rtol=1e-6)


def test_an_update_of_none_leaves_its_parameter():
    params = {"table": jnp.ones((3, 2)), "activation": jnp.tanh, "frozen": [1.0], "bias": None}
    updates = {"table": one_row(), "activation": None, "frozen": None, "bias": None}
    new = jl.apply_updates(params, updates)
    assert new.pop("table")[:, 0].tolist() == [1, 2, 1]
    assert new == {"activation": jnp.tanh, "frozen": [1.0], "bias": None}


def test_a_gradient_of_another_table_is_refused():
    with pytest.raises(ValueError, match=r"params\['t'\] has shape \(4,\).* shape \(3,\)"):
        jl.apply_updates({"t": jnp.ones(4)}, {"t": jl.RowGrad([0], jnp.ones(1), 3)})
