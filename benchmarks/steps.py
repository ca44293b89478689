"""Whole training steps on a CPU, in float32: forward pass, squared error, backward pass and Adam.

| step | model | batch |
| --- | --- | --- |
| graph layer | 50,000 x 64 nodes: linear, weighted sum, ReLU, linear | 500,000 fixed edges |
| bag | a table of 100,000 x 64: sum, linear | 4,096 bags of 50 Zipf(1.1) ids |
| sparse Adam | a table of 1,000,000 x 64 | 8,192 Zipf(1.1) ids |
| Embed | a table of 32,000 x 256 | 32,768 Zipf(1.2) ids |
| graph attention | 50,000 x 64 nodes: dot-product attention with 4 heads | 500,000 fixed edges |
| maximum | the same nodes: linear, maximum over neighbours, ReLU, linear | 500,000 fixed edges |
| forces | 20,000 x 64 atoms: two message layers, trained on forces | 400,000 fixed edges |
| recommender | 26 tables of 3 to 1,000,000 x 16, and a network | 4 x 1,024 rows of Zipf(1.1) ids |

The JAX steps are jitted, with parameters and state donated. PyTorch runs eagerly, with its fused
Adam; it has a CSR matrix and its transpose, built beforehand as `Edges` are, and `EmbeddingBag`. In
the sparse step, jaxlayers and PyTorch's `SparseAdam` update only the rows touched, and plain JAX
the whole table. All start from the same parameters, and their first update must lower the loss
equally. Each step follows a pause of 20 ms, in which the last contender's threads stop spinning.

Attention and the maximum run in PyTorch Geometric. The recommender is the manual's, with clipping,
row-wise Adagrad and AdamW, and has FBGEMM as a third peer; `benchmarks/recommender.py` says how
each trains it. Scratch is the compiler's peak of temporary memory. PyTorch's time for Embed differs
twofold between runs, and in some it is the fastest.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import jaxlayers as jl
from benchmarks import graph_steps, harness
from benchmarks.fused import csr, draw_edges, normal, tensor
from benchmarks.messages import force_steps
from benchmarks.recommender import recommender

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
    compiled = step.lower(params, state, batch, target).compile()

    def call():
        nonlocal params, state
        params, state, value = jax.block_until_ready(compiled(params, state, batch, target))
        return value

    call.scratch = harness.scratch_megabytes(compiled)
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


def in_pytorch_geometric(name, scale):
    step = graph_steps.STEPS[name](scale)
    (ours, our_batch), (plain, plain_batch) = step.ours, step.plain
    return {
        "jaxlayers": jax_step(ours, step.params, our_batch, step.target),
        "plain JAX": jax_step(plain, step.params, plain_batch, step.target),
        "PyTorch Geometric": torch_step(step.theirs, step.params, step.target),
    }


def named(make_steps, *arguments):
    names = "jaxlayers", "plain JAX", "PyTorch"
    return lambda scale: dict(zip(names, make_steps(*arguments, scale), strict=True))


# Each takes the scale, and returns for each contender a call that steps and returns the loss.
STEPS = {
    "graph layer": named(graph_layer),
    "graph attention": functools.partial(in_pytorch_geometric, "graph attention"),
    "maximum": functools.partial(in_pytorch_geometric, "maximum"),
    "forces": named(force_steps, jax_step, torch_step),
    "Embed": named(lookup, 32_000, 256, 32_768, 1.2, False),
    "bag": named(bag),
    "sparse Adam": named(lookup, 1_000_000, 64, 8192, 1.1, True),
    "recommender": recommender,
}
# A round of these takes seconds, so they get a third as many rounds.
LONG_STEPS = {"forces", "graph attention"}


def time_step(name, scale, rounds):
    steps = STEPS[name](scale)
    first, second = (np.array([float(step()) for step in steps.values()]) for _ in range(2))
    np.testing.assert_allclose(first - second, first[0] - second[0], rtol=0.1)
    rounds = rounds // 3 if name in LONG_STEPS else rounds
    seconds = harness.interleave(steps, rounds, harness.PAUSE)
    ours = seconds.pop("jaxlayers")
    strongest = min(seconds, key=seconds.get)
    return {
        "step": name,
        "jaxlayers, ms": ours * 1e3,
        "plain JAX, ms": seconds["plain JAX"] * 1e3,
        "PyTorch, ms": seconds.get("PyTorch", seconds.get("PyTorch Geometric")) * 1e3,
        "strongest peer": strongest,
        "over that peer, times": seconds[strongest] / ours,
        **{f"{who} scratch, MB": getattr(steps[who], "scratch", "") for who in list(steps)[:2]},
    }


def main():
    args = harness.argument_parser(__doc__).parse_args()
    scale, rounds = (0.01, 3) if args.small else (1, 21)
    harness.report({"One step": [time_step(name, scale, rounds) for name in STEPS]}, args.json)


if __name__ == "__main__":
    main()
