import functools

import jax
import numpy as np
import optax
import pytest

import jaxlayers as jl


def normal(seed, *shape, dtype=np.float32):
    return jax.numpy.asarray(np.random.default_rng(seed).normal(size=shape), dtype)


def integers(seed, low, high, *shape):
    return jax.numpy.asarray(np.random.default_rng(seed).integers(low, high, shape), np.int32)


def slow(*values):
    """Returns parameters that are tested only with `--all`."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def is_row_grad(x):
    return isinstance(x, jl.RowGrad)


def densified(tree):
    return jax.tree.map(lambda x: x.to_dense() if is_row_grad(x) else x, tree, is_leaf=is_row_grad)


def assert_close(actual, expected, tolerance=1e-5):
    check = functools.partial(
        np.testing.assert_allclose, rtol=tolerance, atol=tolerance, strict=True
    )
    jax.tree.map(lambda a, b: check(np.asarray(a), np.asarray(b)), actual, expected)


def assert_same_bits(actual, expected):
    def check(a, b):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())

    jax.tree.map(check, actual, expected)


def assert_as_dense(loss, params, *args, tables=True):
    """Checks the value and the gradient against JAX's own, in one compiled program."""

    @jax.jit
    def both(params, *args):
        value, grads = jl.sparse_value_and_grad(loss, tables)(params, *args)
        assert any(map(is_row_grad, jax.tree.leaves(grads, is_leaf=is_row_grad)))
        return (value, densified(grads)), jax.value_and_grad(loss)(params, *args)

    actual, expected = jax.device_get(both(params, *args))
    assert any(np.any(x) for x in jax.tree.leaves(expected[1]))
    assert_close(actual, expected)


def sparse_step(loss, tables, optimizer):
    def step(params, state, *batch, **extra):
        value, grads = jl.sparse_value_and_grad(loss, tables)(params, *batch)
        updates, state = optimizer.update(grads, state, params, **extra)
        return jl.apply_updates(params, updates), state, value

    return step


def dense_step(loss, optimizer):
    def step(params, state, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def train(step, params, state, batches):
    step = jax.jit(step)
    for batch in batches:
        params, state, _ = step(params, state, batch)
    return params, state
