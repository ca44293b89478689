"""Callbacks and meshes that several test files share."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

import jaxlayers as jl


def square(x):
    return x**2, 2 * x


class Counted:
    """Wraps a callback and keeps the inputs of each call."""

    def __init__(self, callback):
        self.callback = callback
        self.calls = []

    def __call__(self, *inputs, **state):
        self.calls.append(inputs)
        return self.callback(*inputs, **state)


def loss_of(callback, **options):
    return lambda *inputs: jl.memory_loss(callback, *inputs, **options)


def make_mesh(kind, shape=(8,), names=("data",)):
    return jax.make_mesh(shape, names, axis_types=(getattr(AxisType, kind),) * len(shape))


def shard(tree, mesh, *spec):
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P(*spec)))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    jax.tree.map(lambda a, e: np.testing.assert_allclose(a, e, rtol, atol), actual, expected)


def reference(x, w):
    """A layer in JAX, with a `w` that is shared along the leading axes of `x`."""
    return jnp.sin(x * jnp.broadcast_to(w, x.shape))


def on_host(source, **options):
    """Returns `reference` as a `host_call`, whose derivative is a "vjp" or "differences"."""

    def vjp(cotangent, x, w):
        inner = cotangent * np.cos(x * w)
        return inner * w, (inner * x).reshape(-1 if w.size else 0, *w.shape).sum(0)

    options |= {"vjp": vjp} if source == "vjp" else {"gradient": jl.FiniteDifference()}
    return lambda x, w: jl.host_call(lambda x, w: np.sin(x * w), x, w, out_like=x, **options)
