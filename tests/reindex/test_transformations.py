"""Derivatives of every order, vmap, scan and remat."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxlayers as jl
from tests import reference
from tests.reference import assert_is_sum, normal, uniform_ids

pytestmark = pytest.mark.usefixtures("unoptimized")

X, IDS = normal((5, 3)), np.array([4, 0, 4, 2, 4, 0], np.int32)
COUNTS = np.bincount(IDS)[:, None]


@pytest.fixture
def take(implementation):
    return functools.partial(jl.batch_reindex, implementation=implementation)


@pytest.fixture
def add(implementation):
    return functools.partial(jl.segment_sum, implementation=implementation)


def cubes(take, **options):
    return lambda x, ids=IDS: (take(x, ids, **options) ** 3).sum()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_against_finite_differences(take, add, dtype, x64):
    x, data = jnp.asarray(normal((5, 3), dtype)), jnp.asarray(normal((6, 3), dtype))
    check_grads(lambda x: take(x, IDS) ** 2, (x,), order=2, modes=["rev"])
    check_grads(lambda x: take(x, IDS, forward_mode=True) ** 2, (x,), order=2)
    check_grads(lambda data: add(data, IDS, 5) ** 2, (data,), order=2)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.remat])
def test_hessian(take, wrap):
    hessian = jax.hessian(wrap(cubes(take)))(X)
    np.testing.assert_allclose(hessian.reshape(15, 15), np.diag((6 * COUNTS * X).ravel()), 1e-5)


def test_gradient_of_gradient_has_no_racing_scatter(take, implementation):
    second = jax.jit(jax.grad(lambda x: jax.grad(cubes(take))(x).sum()))
    np.testing.assert_allclose(second(X), 6 * COUNTS * X, 1e-5)
    racing = "unique_indices = false"
    assert (racing in second.lower(X).as_text()) == (implementation == "atomic")
    assert racing in jax.jit(jax.grad(lambda x: x[IDS].sum())).lower(X).as_text()


def test_jvp_needs_forward_mode(take):
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jvp(lambda x: take(x, IDS), (X,), (X,))
    padded = lambda x: take(x, [1, -1], mode="fill", fill_value=7, forward_mode=True)  # noqa: E731
    rows, tangent = jax.jvp(padded, (X,), (2 * X,))
    np.testing.assert_array_equal(rows, [X[1], [7, 7, 7]])
    np.testing.assert_array_equal(tangent, [2 * X[1], [0, 0, 0]])


def test_linear_transpose(take):
    data = normal((6, 3))
    (sums,) = jax.linear_transpose(lambda x: take(x, IDS), X)(data)
    assert_is_sum(sums, data, IDS, 5)


def example(x, dim, i):
    return x if dim is None else np.take(x, i, dim)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dims", [(0, None), (2, None), (None, 0), (None, 2), (0, 0), (1, 2)])
def test_vmap(take, add, dims, axis):
    def mapped(shape, dim):
        return shape if dim is None else (*shape[:dim], 4, *shape[dim:])

    x, ids = normal(mapped((5, 6), dims[0])), uniform_ids(mapped((2, 3), dims[1]), -1, 7)
    rows = jax.vmap(lambda x, ids: take(x, ids, axis=axis, mode="fill"), dims)(x, ids)
    size = (5, 6)[axis]
    data = normal(mapped(rows.shape[1:], dims[0]))
    sums = jax.vmap(lambda x, ids: add(x, ids, size, axis=axis, mode="fill"), dims)(data, ids)
    for i in range(4):
        own = example(ids, dims[1], i)
        np.testing.assert_array_equal(rows[i], reference.take(example(x, dims[0], i), own, axis))
        assert_is_sum(sums[i], example(data, dims[0], i), own, size, axis)


@pytest.mark.slow
def test_nested_vmap_and_per_example_gradients(take):
    x, ids = normal((2, 5, 3)), uniform_ids((4, 2, 6), 0, 5)
    gradients = jax.vmap(jax.vmap(jax.grad(cubes(take))), (None, 0))(x, ids)
    counts = (ids[..., None] == np.arange(5)).sum(2)
    np.testing.assert_allclose(gradients, 3 * counts[..., None] * x**2, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_table_shared_under_vmap_gets_one_sum(take, wrap):
    # Each example's 257 would round to 256 by itself, and the total to 768.
    ids = np.zeros((3, 257), np.int32)

    def loss(x):
        return jax.vmap(wrap(take), (None, 0))(x, ids).astype(jnp.float32).sum()

    x = jnp.zeros((11, 2), jnp.bfloat16)
    assert float(jax.grad(loss)(x)[0, 0]) == 772
    assert "[3,11,2]" not in str(jax.make_jaxpr(jax.grad(loss))(x))


@pytest.mark.parametrize("dims", [(0, None), (None, 0), (0, 0)])
def test_vmap_is_one_kernel_call(dims):
    loss = cubes(functools.partial(jl.batch_reindex, implementation="cpu"))
    args = [x if dim is None else np.stack([x] * 7) for x, dim in zip((X, IDS), dims, strict=True)]
    traced = jax.jit(jax.vmap(jax.grad(loss), dims)).trace(*args)
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    assert text.count("@jaxlayers_segment_sum") == 1
    assert "while" not in text


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.remat])
def test_scan(take, wrap):
    def loss(x):
        step = wrap(lambda total, ids: (total + cubes(take)(x, ids), None))
        return jax.lax.scan(step, 0.0, IDS.reshape(3, 2))[0]

    np.testing.assert_allclose(jax.jit(jax.grad(loss))(X), 3 * COUNTS * X**2, 1e-5)


def test_with_jit_disabled(take):
    with jax.disable_jit():
        np.testing.assert_allclose(jax.grad(cubes(take))(X), 3 * COUNTS * X**2, 1e-5)


def test_forward_fuses_with_what_follows():
    def activated(x, ids):
        return jnp.tanh(jl.batch_reindex(x, ids)) * 2

    x, ids = normal((100, 64)), uniform_ids(1000, 0, 100)
    memory = jax.jit(activated).lower(x, ids).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes / 8
