"""Whole layers through the fused functions on a CPU, beside plain JAX and PyTorch.

| layer | table | entries |
| --- | --- | --- |
| graph | 50,000 nodes | 500,000 weighted edges, uniform |
| power law | 50,000 nodes | the same, with both ends drawn in proportion to rank^-0.8 |
| bag | 100,000 rows | 4,096 bags of 50 Zipf(1.1) ids |
| attention | 50,000 nodes, 4 heads | 500,000 uniform edges: dots, a softmax and a weighted sum |
| scalars | 50,000 nodes of one number each | the graph's edges; also forward alone, with SciPy |
| maximum | 50,000 nodes | 500,000 uniform edges, through `gather_max` |
| softmax | 50,000 segments | 500,000 rows of logits, through `segment_softmax` |
| experts | 16,384 rows | 8,192 tokens, each with two weighted rows |

A time is that of one jitted call that gives the layer's result and, from a given cotangent, the
gradient of each table; for attention and experts, of the weights too. Every contender allocates
its results. `Edges` and PyTorch's CSR matrices are built beforehand. With raw ids nothing is kept
between calls, so they may change at every step. PyTorch has two forms of the graph layer, of which
the faster counts: autograd through `torch.sparse.mm`, and two products by hand with the transpose
built beforehand too. Its maximum is `torch.sparse.mm` with `amax`. Where it has no bfloat16
product, it converts to float32 and back. Plain JAX sums bfloat16 in bfloat16. Scratch is XLA's
temporary memory or, if larger, the rise in peak resident memory that the results do not explain.
Each call follows a pause of 20 ms, in which the threads of the last contender stop spinning.
"""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import torch

import jaxlayers as jl
from benchmarks import harness

DTYPES = ("float32", "bfloat16")


def normal(shape, dtype, seed):
    return jax.random.normal(jax.random.key(seed), shape).astype(dtype)


def tensor(x):
    return torch.from_dlpack(x).clone()


def both_ways(layer, inputs, cotangent, *fixed):
    """Returns a call that gives `layer(*inputs, *fixed)` and the gradients of the inputs."""

    @jax.jit
    def run(inputs, cotangent, fixed):
        out, pull_back = jax.vjp(lambda *inputs: layer(*inputs, *fixed), *inputs)
        return out, pull_back(cotangent)

    return functools.partial(run, inputs, cotangent, fixed)


def with_autograd(layer, x, cotangent):
    x, cotangent = tensor(x).requires_grad_(), tensor(cotangent)

    def run():
        out = layer(x)
        return out.detach(), torch.autograd.grad(out, x, cotangent)

    return run


def draw_edges(nodes, count, exponent=0.0):
    rng = np.random.default_rng(0)
    shares = np.arange(1, nodes + 1) ** -exponent
    ends = (rng.choice(rng.permutation(nodes), count, p=shares / shares.sum()) for _ in range(2))
    return [jnp.asarray(end, jnp.int32) for end in ends]


def csr(rows, columns, values, nodes):
    ends = torch.stack([tensor(rows), tensor(columns)]).long()
    with warnings.catch_warnings(action="ignore"):
        return torch.sparse_coo_tensor(ends, values, (nodes, nodes)).coalesce().to_sparse_csr()


def graph(width, dtype, scale, exponent=0.0, more_edges=1, peers=True):
    nodes, count = int(50_000 * scale), int(500_000 * scale * more_edges)
    senders, receivers = draw_edges(nodes, count, exponent)
    x, cotangent = normal((nodes, width), dtype, 0), normal((nodes, width), dtype, 1)
    w, edges = normal((count,), dtype, 2), jl.Edges(senders, receivers, nodes, nodes)

    def plain(x, senders, receivers, w):
        return jax.ops.segment_sum(x[senders] * w[:, None], receivers, nodes)

    def raw(x, senders, receivers, w):
        return jl.gather_sum(x, senders, receivers, nodes, weights=w)

    ours = {
        "Edges": both_ways(
            lambda x, e, w: jl.gather_sum(x, e, weights=w), [x], cotangent, edges, w
        ),
        "raw ids": both_ways(raw, [x], cotangent, senders, receivers, w),
    }
    if not peers:
        return ours
    values = tensor(w).float()
    matrix, transpose = (
        csr(receivers, senders, values, nodes),
        csr(senders, receivers, values, nodes),
    )
    features, upstream = tensor(x), tensor(cotangent)

    def product(matrix, x):
        return torch.sparse.mm(matrix, x.float()).to(x.dtype)

    return ours | {
        "plain JAX": both_ways(plain, [x], cotangent, senders, receivers, w),
        "PyTorch": with_autograd(functools.partial(product, matrix), x, cotangent),
        "PyTorch by hand": lambda: (product(matrix, features), product(transpose, upstream)),
    }


def bag(width, dtype, scale):
    rows, bags = int(100_000 * scale), int(4096 * scale)
    ids = jnp.asarray((np.random.default_rng(0).zipf(1.1, (bags, 50)) - 1) % rows, jnp.int32)
    x, cotangent = normal((rows, width), dtype, 0), normal((bags, width), dtype, 1)
    torch_bag = functools.partial(torch.nn.functional.embedding_bag, tensor(ids).long(), mode="sum")
    return {
        "raw ids": both_ways(jl.gather_sum, [x], cotangent, ids),
        "plain JAX": both_ways(lambda x, ids: x[ids].sum(1), [x], cotangent, ids),
        "PyTorch": with_autograd(torch_bag, x, cotangent),
    }


def scalars(width, dtype, scale, backward=True):
    nodes = int(50_000 * scale)
    ends, w = draw_edges(nodes, 10 * nodes), normal((10 * nodes,), dtype, 2)
    x, cotangent = normal((nodes,), dtype, 0), normal((nodes,), dtype, 1)
    layers = {
        "Edges": (lambda x, w, e: jl.gather_sum(x, e, weights=w), jl.Edges(*ends, nodes, nodes)),
        "raw ids": (lambda x, w, ends: jl.gather_sum(x, *ends, nodes, weights=w), ends),
        "plain JAX": (lambda x, w, e: jax.ops.segment_sum(x[e[0]] * w, e[1], nodes), ends),
    }
    contenders = {
        who: both_ways(layer, [x], cotangent, w, graph)
        if backward
        else functools.partial(jax.jit(layer), x, w, graph)
        for who, (layer, graph) in layers.items()
    }
    if not backward and dtype == "float32":
        matrix = scipy.sparse.csr_array((np.array(w), np.array(ends[::-1])), (nodes, nodes))
        contenders["SciPy"] = functools.partial(matrix.dot, np.asarray(x))
    return contenders


def maximum(width, dtype, scale):
    nodes = int(50_000 * scale)
    # Libraries differ on ties and on empty segments, so these edges are distinct and reach all
    # nodes.
    senders, receivers = (np.array(end) for end in draw_edges(nodes, 10 * nodes))
    receivers[:nodes] = np.random.default_rng(1).permutation(nodes)
    first = np.sort(np.unique(senders.astype(np.int64) * nodes + receivers, return_index=True)[1])
    ends = senders, receivers = jnp.asarray(senders[first]), jnp.asarray(receivers[first])
    inputs = [normal((nodes, width), dtype, 0)], normal((nodes, width), dtype, 1)
    matrix = csr(receivers, senders, tensor(jnp.ones(len(first), dtype)), nodes)

    def plain(x, senders, receivers):
        return jax.ops.segment_max(x[senders], receivers, nodes)

    return {
        "Edges": both_ways(jl.gather_max, *inputs, jl.Edges(*ends, nodes, nodes)),
        "raw ids": both_ways(lambda x, *ends: jl.gather_max(x, *ends, nodes), *inputs, *ends),
        "plain JAX": both_ways(plain, *inputs, *ends),
        "PyTorch": with_autograd(
            lambda x: torch.sparse.mm(matrix, x, "amax"), *inputs[0], inputs[1]
        ),
    }


def plain_softmax(logits, receivers, nodes):
    largest = jax.ops.segment_max(jax.lax.stop_gradient(logits), receivers, nodes)
    terms = jnp.exp(logits - largest[receivers])
    return terms / jax.ops.segment_sum(terms, receivers, nodes)[receivers]


def softmax(width, dtype, scale):
    nodes = int(50_000 * scale)
    ends = draw_edges(nodes, 10 * nodes)
    inputs = [normal((10 * nodes, width), dtype, 0)], normal((10 * nodes, width), dtype, 1)
    return {
        "Edges": both_ways(jl.segment_softmax, *inputs, jl.Edges(*ends, nodes, nodes)),
        "raw ids": both_ways(lambda x, ids: jl.segment_softmax(x, ids, nodes), *inputs, ends[1]),
        "plain JAX": both_ways(lambda x, ids: plain_softmax(x, ids, nodes), *inputs, ends[1]),
    }


def attention(width, dtype, scale):
    nodes = int(50_000 * scale)
    senders, receivers = draw_edges(nodes, 10 * nodes)
    *inputs, cotangent = (normal((nodes, 4, width // 4), dtype, seed) for seed in range(4))

    def plain(queries, keys, values, senders, receivers):
        shares = plain_softmax((keys[senders] * queries[receivers]).sum(-1), receivers, nodes)
        return jax.ops.segment_sum(values[senders] * shares[..., None], receivers, nodes)

    def raw(queries, keys, values, senders, receivers):
        logits = jl.gather_dot(keys, senders, queries, receivers)
        shares = jl.segment_softmax(logits, receivers, nodes)
        return jl.gather_sum(values, senders, receivers, nodes, weights=shares)

    def presorted(queries, keys, values, edges):
        shares = jl.segment_softmax(jl.gather_dot(keys, edges, queries), edges)
        return jl.gather_sum(values, edges, weights=shares)

    return {
        "Edges": both_ways(
            presorted, inputs, cotangent, jl.Edges(senders, receivers, nodes, nodes)
        ),
        "raw ids": both_ways(raw, inputs, cotangent, senders, receivers),
        "plain JAX": both_ways(plain, inputs, cotangent, senders, receivers),
    }


def experts(width, dtype, scale):
    tokens = int(8192 * scale)
    ids = jnp.asarray(np.random.default_rng(0).permutation(2 * tokens).reshape(-1, 2), jnp.int32)
    inputs = [normal((2 * tokens, width), dtype, 0), normal((tokens, 2), dtype, 1)]
    arguments = inputs, normal((tokens, width), dtype, 2), ids
    return {
        "raw ids": both_ways(lambda x, w, ids: jl.gather_sum(x, ids, weights=w), *arguments),
        "plain JAX": both_ways(lambda x, w, ids: (x[ids] * w[..., None]).sum(1), *arguments),
    }


# Each layer, its widths, and its rounds, of which slow layers get fewer. Only the first width is
# also run in bfloat16.
LAYERS = {
    "graph": (graph, (64, 48, 100), 5),
    "power law": (functools.partial(graph, exponent=0.8), (64, 48), 5),
    "bag": (bag, (64, 48, 100), 7),
    "attention": (attention, (64, 48), 3),
    "scalars": (scalars, (1,), 15),
    "scalars, forward": (functools.partial(scalars, backward=False), (1,), 15),
    "maximum": (maximum, (64, 48), 5),
    "softmax": (softmax, (4, 1, 8), 9),
    "experts": (experts, (512, 384), 7),
}


def check_agreement(contenders, dtype):
    """A contender that computes something else must not be timed."""
    results = [jax.tree.leaves(call()) for call in contenders.values()]
    for leaves in results[1:] if dtype == "float32" else []:
        for ours, theirs in zip(results[0], leaves, strict=True):
            ours, theirs = np.asarray(ours), np.asarray(theirs)
            assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(ours)


def time_layer(name, width, dtype, scale, rounds):
    layer, _, usual_rounds = LAYERS[name]
    contenders = layer(width, dtype, scale)
    check_agreement(contenders, dtype)
    seconds = harness.interleave(contenders, rounds or usual_rounds, harness.PAUSE)
    if "PyTorch by hand" in seconds:
        seconds["PyTorch"] = min(seconds["PyTorch"], seconds.pop("PyTorch by hand"))
    best = seconds.get("Edges", seconds["raw ids"])
    return {
        "layer": name,
        "width": width,
        "dtype": dtype,
        **{
            f"{who}, ms": seconds[who] * 1e3 if who in seconds else ""
            for who in ("Edges", "raw ids", "plain JAX", "PyTorch", "SciPy")
        },
        "raw ids over plain JAX, times": seconds["plain JAX"] / seconds["raw ids"],
        "Edges over plain JAX, times": seconds["plain JAX"] / best if "Edges" in seconds else "",
        "Edges or bag over PyTorch, times": seconds["PyTorch"] / best
        if "PyTorch" in seconds
        else "",
    }


def scratch_bytes(call):
    planned = call.func.lower(*call.args).compile().memory_analysis().temp_size_in_bytes
    return max(planned, harness.extra_bytes(call))


def time_growth(width, scale, rounds):
    sizes = {n: graph(width, "float32", scale, more_edges=n, peers=False) for n in (1, 10)}
    calls = {(who, n): call for n, ours in sizes.items() for who, call in ours.items()}
    seconds = harness.interleave(calls, rounds or 3)
    return [
        {
            "graph with": who,
            "width": width,
            "time grows, times": seconds[who, 10] / seconds[who, 1],
            "scratch, MB": scratch_bytes(calls[who, 1]) / 1e6,
            "scratch at ten times, MB": scratch_bytes(calls[who, 10]) / 1e6,
            "gathered rows at ten times, MB": 5e6 * scale * width * 4 / 1e6,
        }
        for who in sizes[1]
    ]


def main():
    parser = harness.argument_parser(__doc__)
    parser.add_argument("layers", nargs="*", default=[*LAYERS, "growth"])
    parser.add_argument("--rounds", type=int, help="the same number for every layer")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    args = parser.parse_args()
    scale, rounds = (0.01, 2) if args.small else (1, args.rounds)
    tables = {
        "Forward plus backward": [
            time_layer(name, width, dtype, scale, rounds)
            for name in LAYERS
            if name in args.layers
            for width in LAYERS[name][1][: 1 if args.small else None]
            for dtype in args.dtypes[: None if width == LAYERS[name][1][0] else 1]
        ],
        "Ten times the edges": [
            row
            for width in ((64, 256) if "growth" in args.layers else ())
            for row in time_growth(width, scale, rounds)
        ],
    }
    harness.report({name: rows for name, rows in tables.items() if rows}, args.json)


if __name__ == "__main__":
    main()
