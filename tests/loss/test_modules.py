"""MemoryLoss draws the keys of an evolution strategy."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxlayers as jl
from jaxlayers import linen as jl_linen
from jaxlayers import nnx as jl_nnx
from tests.host.callbacks import loss_of, normal

X = normal(3)
KEY = jax.random.key(5)
STRATEGY = jl.EvolutionStrategy(2)


def expected(key):
    return jax.grad(loss_of(np.sin, gradient=STRATEGY, key=key))(X)


def test_nnx_draws_a_new_key_at_each_step():
    module = jl_nnx.MemoryLoss(np.sin, gradient=STRATEGY, rngs=nnx.Rngs(0))
    stream = nnx.clone(module.rngs)
    step = nnx.jit(nnx.grad(lambda x, module: module(x)))
    for _ in range(2):
        np.testing.assert_allclose(step(X, module), expected(stream()), 1e-6)
    np.testing.assert_array_equal(jax.grad(lambda x: module(x, key=KEY))(X), expected(KEY))
    with pytest.raises(ValueError, match="pass key="):
        jl_nnx.MemoryLoss(np.sin, gradient=STRATEGY)(X)


def test_linen_draws_from_its_collection():
    module = jl_linen.MemoryLoss(np.sin, gradient=STRATEGY, rng_collection="probes")
    rngs = {"probes": KEY}
    drawn = module.apply({}, rngs=rngs, method=lambda module: module.make_rng("probes"))
    actual = jax.grad(lambda x: module.apply({}, x, rngs=rngs))(X)
    np.testing.assert_array_equal(actual, expected(drawn))
