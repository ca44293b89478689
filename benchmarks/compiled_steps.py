"""The training steps whose compiled programs are counted, at sizes that fill a GPU.

| step | forward and backward pass, in float32 |
| --- | --- |
| lookup | 32,768 ids into 32,000 x 768, in bfloat16 too |
| graph layer | a weighted `gather_sum` over `Edges`: 4 million edges, 400,000 x 64 nodes |
| graph attention | `gather_dot`, `segment_softmax` and `gather_sum` on that graph, with 4 heads |
| graph maximum | `gather_max` on that graph |
| messages | `message_sum` of `tanh(x + y)` on that graph |
| sparse Adam, ids | a step of `lazy(adam)` on 2 million x 64, with 65,536 ids |
| sparse Adam, bags | the same with 32,768 bags of 50 |

Each function takes an implementation, or `PLAIN` for the same step in plain JAX, where Adam is
dense. It returns a jitted function and the types of its arguments, so no array is ever made.
"""

import functools

import jax
import jax.numpy as jnp
import optax

import jaxlayers as jl

PLAIN = "plain JAX"
NODES, EDGES, WIDTH, HEADS = 400_000, 4_000_000, 64, 4


def floats(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def ids(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def graph():
    return jax.eval_shape(lambda *ends: jl.Edges(*ends, NODES, NODES), ids(EDGES), ids(EDGES))


def gradient_step(implementation, plain, ours, *arguments):
    """Differentiates half the sum of the squares of a layer's result, for its first argument."""
    layer = functools.partial(ours, implementation=implementation)

    def step(x, *fixed):
        out, pull_back = jax.vjp(
            lambda x: (plain if implementation == PLAIN else layer)(x, *fixed), x
        )
        return pull_back(out)[0]

    return jax.jit(step), arguments


def lookup(implementation, dtype=jnp.float32):
    arguments = floats(32_000, 768, dtype=dtype), ids(32_768)
    return gradient_step(implementation, lambda x, ids: x[ids], jl.batch_reindex, *arguments)


def graph_layer(implementation):
    def plain(x, weights, edges):
        return jax.ops.segment_sum(weights[:, None] * x[edges.indices], edges.segment_ids, NODES)

    def ours(x, weights, edges, **options):
        return jl.gather_sum(x, edges, weights=weights, **options)

    return gradient_step(implementation, plain, ours, floats(NODES, WIDTH), floats(EDGES), graph())


def graph_attention(implementation):
    def plain(x, edges):
        senders, receivers = edges.indices, edges.segment_ids
        logits = (x[senders] * x[receivers]).sum(-1)
        maxima = jax.ops.segment_max(jax.lax.stop_gradient(logits), receivers, NODES)
        terms = jnp.exp(logits - maxima[receivers])
        shares = terms / jax.ops.segment_sum(terms, receivers, NODES)[receivers]
        return jax.ops.segment_sum(shares[..., None] * x[senders], receivers, NODES)

    def ours(x, edges, **options):
        shares = jl.segment_softmax(jl.gather_dot(x, edges, x, **options), edges, **options)
        return jl.gather_sum(x, edges, weights=shares, **options)

    return gradient_step(implementation, plain, ours, floats(NODES, HEADS, WIDTH // HEADS), graph())


def graph_maximum(implementation):
    def plain(x, edges):
        return jax.ops.segment_max(x[edges.indices], edges.segment_ids, NODES)

    return gradient_step(implementation, plain, jl.gather_max, floats(NODES, WIDTH), graph())


def messages(implementation):
    def plain(x, edges):
        rows = jnp.tanh(x[edges.indices] + x[edges.segment_ids])
        return jax.ops.segment_sum(rows, edges.segment_ids, NODES)

    def ours(x, edges, **options):
        return jl.message_sum(lambda x, y, _: jnp.tanh(x + y), edges, x, x, **options)

    return gradient_step(implementation, plain, ours, floats(NODES, WIDTH), graph())


def sparse_adam(implementation, shape):
    if implementation == PLAIN:
        optimizer, apply = optax.adam(0.1), optax.apply_updates
        differentiate = jax.value_and_grad

        def look_up(table, ids):
            return table[ids.reshape(len(ids), -1)].sum(1)
    else:
        optimizer, apply = jl.lazy(optax.adam(0.1)), jl.apply_updates
        differentiate = functools.partial(jl.sparse_value_and_grad, tables=True)
        function = jl.gather_sum if len(shape) == 2 else jl.batch_reindex
        look_up = functools.partial(function, implementation=implementation)

    def step(table, state, ids):
        loss, gradient = differentiate(lambda table: (look_up(table, ids) ** 2).sum())(table)
        updates, state = optimizer.update(gradient, state, table)
        return apply(table, updates), state, loss

    table = floats(2_000_000, WIDTH)
    arguments = table, jax.eval_shape(optimizer.init, table), ids(*shape)
    return jax.jit(step, donate_argnums=(0, 1)), arguments


STEPS = {
    "lookup": lookup,
    "lookup, bfloat16": functools.partial(lookup, dtype=jnp.bfloat16),
    "graph layer": graph_layer,
    "graph attention": graph_attention,
    "graph maximum": graph_maximum,
    "messages": messages,
    "sparse Adam, ids": functools.partial(sparse_adam, shape=(65_536,)),
    "sparse Adam, bags": functools.partial(sparse_adam, shape=(32_768, 50)),
}
