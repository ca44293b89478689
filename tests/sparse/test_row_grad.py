"""RowGrad against NumPy, natively and in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlayers as jl
from tests.sparse.helpers import assert_close, integers, normal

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
@pytest.mark.parametrize("length", [1, 5, 70_000, 2**31 - 2**20])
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


@pytest.mark.parametrize("native", [True, False])
def test_a_hot_row_stays_accurate_and_a_nan_in_its_own(native):
    ids = np.where(np.arange(200_000) % 1000, 3, np.arange(200_000) // 1000).astype(np.int32)
    rows = np.full((200_000, 2), 0.1, np.float32)
    rows[5000] = np.nan
    function = lambda ids, rows: summed(ids, rows, 150)  # noqa: E731
    function = jax.jit(function) if native else exported(function, ids, rows)
    assert_close(function(ids, rows), expected_sums(ids, rows, 150))


def test_arithmetic():
    a, b = (jl.RowGrad(integers(n, -1, 9, n, 2), normal(n, n, 2, 3), 8) for n in (2, 5))
    update, _ = jl.lazy(optax.identity()).update(b, optax.EmptyState())
    actual = jax.jit(lambda a, b, c: (np.float32(2) * a + b / 4 + c * 3).to_dense())(a, b, update)
    assert_close(actual, 2 * a.to_dense() + 3.25 * b.to_dense())


@pytest.mark.parametrize(
    "misuse",
    [
        lambda grad: jax.tree.map(lambda x: 2 * x, grad),
        lambda grad: jax.tree.map(jnp.add, grad, grad),
        lambda grad: optax.sgd(0.1).update(grad, optax.sgd(0.1).init(None)),
    ],
)
def test_its_ids_are_never_taken_for_numbers(misuse):
    with pytest.raises((TypeError, ValueError), match="ids of a RowGrad"):
        misuse(jl.RowGrad([0, 1], jnp.ones(2), 5))


@pytest.mark.parametrize("apply", [optax.apply_updates, jax.jit(optax.apply_updates)])
def test_optaxs_apply_updates_names_ours(apply):
    with pytest.raises(TypeError, match=r"use jl\.apply_updates"):
        apply(jnp.ones(5), jl.RowGrad([0, 1], jnp.ones(2), 5))


def test_a_norm_of_its_leaves_is_refused():
    with pytest.raises((TypeError, NotImplementedError)):
        optax.tree.norm(jl.RowGrad([0, 1], jnp.ones(2), 5))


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
