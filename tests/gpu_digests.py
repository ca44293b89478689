"""Digests of results that should have the same bits in every process.

On a GPU, XLA times several ways to compile an operation and keeps the fastest, so two processes may
compile the same program differently. test_gpu_hardware.py calls `digests` in its own process and in
a new one, and compares.
"""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlayers as jl


def digests(implementation, small):
    """Returns a hash of the bits of each result, by name."""
    nodes, count, width = (5, 12, 2) if small else (20_000, 400_000, 32)
    rng = np.random.default_rng(0)
    senders, receivers = (rng.zipf(1.2, (2, count)) % nodes).astype(np.int32)
    x = rng.standard_normal((nodes, 4, width), np.float32)
    weights = rng.standard_normal((count, 4), np.float32)
    options = {"implementation": implementation}

    def with_gradient(layer, x):
        out, pull_back = jax.vjp(layer, x)
        return [out] if small else [out, *pull_back(out)]

    def message(sender, receiver, weight):
        return jnp.tanh(sender - receiver) * weight[..., None]

    def clipped_step(x, ids):
        def loss(x):
            return (jl.batch_reindex(x, ids, **options) ** 2).sum()

        _, gradient = jl.sparse_value_and_grad(loss, tables=True)(x)
        optimizer = jl.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0)))
        updates, _ = optimizer.update(gradient, optimizer.init(x), x)
        return [jl.global_norm(gradient), jl.apply_updates(x, updates)]

    @jax.jit
    def results(x, weights, senders, receivers):
        edges = jl.Edges(senders, receivers, nodes, nodes)
        layers = {
            "gather_sum": lambda x: jl.gather_sum(x, edges, weights=weights, **options),
            "gather_dot": lambda x: jl.gather_dot(x, edges, x, **options),
            "message_sum": lambda x: jl.message_sum(message, edges, x, x, weights, **options),
        }
        return {
            **{name: with_gradient(layer, x) for name, layer in layers.items()},
            "segment_sum": [jl.segment_sum(weights, receivers, nodes, **options)],
            "norms": clipped_step(x, senders),
        }

    def digest(arrays):
        bits = np.concatenate([np.ravel(array) for array in arrays])
        assert np.isfinite(bits).all()
        assert bits.any()
        return hashlib.sha256(bits).hexdigest()

    return {name: digest(y) for name, y in results(x, weights, senders, receivers).items()}
