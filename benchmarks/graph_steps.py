"""Training steps on a graph, for `benchmarks.steps`, beside plain JAX and PyTorch Geometric.

| step | model, on 50,000 x 64 nodes and 500,000 edges |
| --- | --- |
| graph attention | dot-product attention with 4 heads, ReLU, linear |
| maximum | linear, maximum over neighbours, ReLU, linear |

Each function takes the scale of the graph, and returns a `Step`. The graph is fixed, so `Edges` and
PyTorch's CSR matrix are built beforehand. PyTorch Geometric computes attention with a
`MessagePassing` layer and its `softmax`, as its `TransformerConv` does. For the maximum it has its
`spmm` of a CSR matrix, which is PyTorch's fused product and faster than its scatter.
"""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import torch

import jaxlayers as jl
from benchmarks.fused import csr, draw_edges, normal, plain_softmax, tensor

with warnings.catch_warnings(action="ignore"):
    from torch_geometric.nn import MessagePassing
    from torch_geometric.utils import softmax, spmm

WIDTH, HEADS, CLASSES = 64, 4, 8


class Step(NamedTuple):
    """One model, written three times.

    Attributes:
        params: The initial parameters, which all three share.
        target: What the output of the model is compared with.
        ours: A function of the parameters and a batch, and that batch.
        plain: The same in plain JAX.
        theirs: A function of the parameters as tensors.
    """

    params: list[jax.Array]
    target: jax.Array
    ours: tuple[Callable, tuple]
    plain: tuple[Callable, tuple]
    theirs: Callable


def draw_graph(scale, matrices):
    """Returns features, edges and targets, and as parameters square matrices and a read-out."""
    nodes = int(50_000 * scale)
    senders, receivers = draw_edges(nodes, 10 * nodes)
    shapes = [(WIDTH, WIDTH)] * matrices + [(WIDTH, CLASSES)]
    params = [normal(shape, "f4", 2 + i) / 8 for i, shape in enumerate(shapes)]
    x, target = normal((nodes, WIDTH), "f4", 0), normal((nodes, CLASSES), "f4", 1)
    return x, jl.Edges(senders, receivers, nodes, nodes), params, target


class Attention(MessagePassing):
    def __init__(self):
        super().__init__(aggr="add", node_dim=0)

    def forward(self, queries, keys, values, edge_index):
        return self.propagate(edge_index, query=queries, key=keys, value=values)

    def message(self, query_i, key_j, value_j, index, size_i):
        return value_j * softmax((query_i * key_j).sum(-1) / 4, index, num_nodes=size_i)[..., None]


def attention(scale):
    x, edges, params, target = draw_graph(scale, matrices=3)
    nodes, ends = len(x), (edges.indices, edges.segment_ids)

    def model(attend, relu, p, x, *graph):
        queries, keys, values = ((x @ w).reshape(nodes, HEADS, -1) for w in p[:3])
        return relu(attend(queries, keys, values, *graph).reshape(nodes, WIDTH)) @ p[3]

    def ours(queries, keys, values, edges):
        shares = jl.segment_softmax(jl.gather_dot(keys, edges, queries) / 4, edges)
        return jl.gather_sum(values, edges, weights=shares)

    def plain(queries, keys, values, senders, receivers):
        shares = plain_softmax((keys[senders] * queries[receivers]).sum(-1) / 4, receivers, nodes)
        return jax.ops.segment_sum(values[senders] * shares[..., None], receivers, nodes)

    layer, features, edge_index = Attention(), tensor(x), tensor(jnp.stack(ends)).long()
    return Step(
        params,
        target,
        (functools.partial(model, ours, jax.nn.relu), (x, edges)),
        (functools.partial(model, plain, jax.nn.relu), (x, *ends)),
        lambda p: model(layer, torch.relu, p, features, edge_index),
    )


def maximum(scale):
    x, edges, params, target = draw_graph(scale, matrices=1)
    nodes, senders, receivers = len(x), edges.indices, edges.segment_ids

    def ours(p, x, edges):
        return jax.nn.relu(jl.gather_max(x @ p[0], edges)) @ p[1]

    def plain(p, x, senders, receivers):
        return jax.nn.relu(jax.ops.segment_max((x @ p[0])[senders], receivers, nodes)) @ p[1]

    matrix, features = csr(receivers, senders, torch.ones(len(senders)), nodes), tensor(x)
    matrix.values().fill_(1)  # An edge that was drawn twice has been summed to 2.
    return Step(
        params,
        target,
        (ours, (x, edges)),
        (plain, (x, senders, receivers)),
        lambda p: spmm(matrix, features @ p[0], reduce="max").relu() @ p[1],
    )


STEPS = {"graph attention": attention, "maximum": maximum}
