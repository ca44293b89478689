"""Whole training steps on a CPU, in float32: forward pass, squared error, backward pass and Adam.

| step | model | batch |
| --- | --- | --- |
| graph layer | 50,000 x 64 nodes: linear, weighted sum, ReLU, linear | 500,000 fixed edges |
| bag | a table of 100,000 x 64: sum, linear | 4,096 bags of 50 Zipf(1.1) ids |
| sparse Adam | a table of 1,000,000 x 64 | 8,192 Zipf(1.1) ids |
| Embed | a table of 32,000 x 256 | 32,768 Zipf(1.2) ids |

The JAX steps are jitted, with parameters and state donated. PyTorch runs eagerly, with its fused
Adam; it has a CSR matrix and its transpose, built beforehand as `Edges` are, and `EmbeddingBag`. In
the sparse step, jaxlayers and PyTorch's `SparseAdam` update only the rows touched, and plain JAX
the whole table. All start from the same parameters, and their first updates must lower the loss
alike. Each step follows a pause of 20 ms, in which the threads of the last contender stop spinning.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import jaxlayers as jl
from benchmarks import harness
from benchmarks.fused import PAUSE, csr, draw_edges, normal, tensor

RATE = 1e-3
F = torch.nn.functional


def jax_step(model, params, batch, target, sparse=False):
    def loss(params, batch, target):
        return ((model(params, *batch) - target) ** 2).mean()

    optimizer = jl.lazy(optax.adam(RATE)) if sparse else optax.adam(RATE)
    differentiate = jl.sparse_value_and_grad(loss, True) if sparse else jax.value_and_grad(loss)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, batch, target):
        value, gradient = differentiate(params, batch, target)
        updates, state = optimizer.update(gradient, state, params)
        return (jl if sparse else optax).apply_updates(params, updates), state, value

    params = jax.tree.map(jnp.copy, params)
    state = optimizer.init(params)

    def call():
        nonlocal params, state
        params, state, value = jax.block_until_ready(step(params, state, batch, target))
        return value

    return call


def torch_step(model, params, target, sparse=False):
    params, target = [tensor(x).requires_grad_() for x in params], tensor(target)
    adam = torch.optim.SparseAdam if sparse else functools.partial(torch.optim.Adam, fused=True)
    optimizer = adam(params, lr=RATE)

    def call():
        optimizer.zero_grad()
        value = F.mse_loss(model(params), target)
        value.backward()
        optimizer.step()
        return value.item()

    return call


class Product(torch.autograd.Function):
    """Quicker than autograd through torch.sparse.mm, which transposes at every step."""

    @staticmethod
    def forward(context, x, matrix, transpose):
        context.transpose = transpose
        return matrix @ x

    @staticmethod
    def backward(context, cotangent):
        return context.transpose @ cotangent, None, None


def zipf(exponent, shape, rows):
    return jnp.asarray((np.random.default_rng(0).zipf(exponent, shape) - 1) % rows, jnp.int32)


def graph_layer(scale):
    nodes = int(50_000 * scale)
    senders, receivers = draw_edges(nodes, 10 * nodes)
    x, w, target = (
        normal((nodes, 64), "f4", 0),
        normal((10 * nodes,), "f4", 1),
        normal((nodes, 8), "f4", 2),
    )
    params = [normal((64, 64), "f4", 3) / 8, normal((64, 8), "f4", 4) / 8]
    matrices = csr(receivers, senders, tensor(w), nodes), csr(senders, receivers, tensor(w), nodes)
    features = tensor(x)

    def ours(p, x, edges, w):
        return jax.nn.relu(jl.gather_sum(x @ p[0], edges, weights=w)) @ p[1]

    def plain(p, x, senders, receivers, w):
        messages = (x @ p[0])[senders] * w[:, None]
        return jax.nn.relu(jax.ops.segment_sum(messages, receivers, nodes)) @ p[1]

    return (
        jax_step(ours, params, (x, jl.Edges(senders, receivers, nodes, nodes), w), target),
        jax_step(plain, params, (x, senders, receivers, w), target),
        torch_step(
            lambda p: Product.apply(features @ p[0], *matrices).relu() @ p[1], params, target
        ),
    )


def bag(scale):
    rows, bags = int(100_000 * scale), int(4096 * scale)
    ids, target = zipf(1.1, (bags, 50), rows), normal((bags, 8), "f4", 0)
    params, long = [normal((rows, 64), "f4", 1), normal((64, 8), "f4", 2) / 8], tensor(ids).long()
    return (
        jax_step(lambda p, ids: jl.gather_sum(p[0], ids) @ p[1], params, (ids,), target),
        jax_step(lambda p, ids: p[0][ids].sum(1) @ p[1], params, (ids,), target),
        torch_step(lambda p: F.embedding_bag(long, p[0], mode="sum") @ p[1], params, target),
    )


def lookup(rows, width, count, exponent, sparse, scale):
    rows, count = int(rows * scale), int(count * scale)
    ids, target = zipf(exponent, count, rows), normal((count, width), "f4", 0)
    params, long = [normal((rows, width), "f4", 1)], tensor(ids).long()
    return (
        jax_step(lambda p, ids: jl.batch_reindex(p[0], ids), params, (ids,), target, sparse),
        jax_step(lambda p, ids: jnp.take(p[0], ids, axis=0), params, (ids,), target),
        torch_step(lambda p: F.embedding(long, p[0], sparse=sparse), params, target, sparse),
    )


STEPS = {
    "graph layer": graph_layer,
    "bag": bag,
    "sparse Adam": functools.partial(lookup, 1_000_000, 64, 8192, 1.1, True),
    "Embed": functools.partial(lookup, 32_000, 256, 32_768, 1.2, False),
}


def time_step(name, scale, rounds):
    steps = dict(zip(("jaxlayers", "plain JAX", "PyTorch"), STEPS[name](scale), strict=True))
    first, second = (np.array([float(step()) for step in steps.values()]) for _ in range(2))
    np.testing.assert_allclose(first - second, first[0] - second[0], rtol=0.1)
    seconds = harness.interleave(steps, rounds, PAUSE)
    peers = seconds["plain JAX"], seconds["PyTorch"]
    return {
        "step": name,
        **{f"{who}, ms": value * 1e3 for who, value in seconds.items()},
        "over the best peer, times": min(peers) / seconds["jaxlayers"],
    }


def main():
    args = harness.argument_parser(__doc__).parse_args()
    scale, rounds = (0.01, 2) if args.small else (1, 21)
    harness.report({"One step": [time_step(name, scale, rounds) for name in STEPS]}, args.json)


if __name__ == "__main__":
    main()
