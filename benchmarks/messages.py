"""`message_sum` on a CPU, beside plain JAX, in float32.

| layer | message |
| --- | --- |
| additive | `relu(x[s] + f @ w)` |
| filter | `x[s] * mlp(f)`, where the network has one hidden layer as wide as `x` |
| both ends | `silu(x[s] + x[r] + f @ w) @ v` |

The edges are uniform and in no order, and `f` holds 16 features for each. A layer's time is that of
one jitted call that gives its result and, from a given cotangent, the gradients of `x` and of the
weights. `Edges` are built beforehand. Scratch is XLA's temporary memory.

On a graph that fits one batch, `message_sum` saves no memory, and its checks of the ids cost time.

Further details:

The force step trains a potential of two filter layers with Adam on the squared error of its forces,
which takes a second derivative. It has 20,000 atoms with 64 features, and 400,000 edges whose
lengths are expanded in 16 Gaussians. The last table multiplies the edges on the same nodes by ten,
and only compiles.
"""

import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlayers as jl
from benchmarks import harness

FEATURES, RATE = 16, 1e-3
CENTRES = np.linspace(0, 4, FEATURES, dtype=np.float32)[None]
# The nodes, their width and the edges. The first size is the main one.
SIZES = [(50_000, 64, 500_000), (2_000, 128, 100_000), (200_000, 16, 600_000), (500, 32, 8_000)]
ATOMS = 20_000, 64, 400_000

LAYERS = {
    "additive": lambda p, xs, xr, f: jax.nn.relu(xs + f @ p["w"]),
    "filter": lambda p, xs, xr, f: xs * (jax.nn.silu(f @ p["w"]) @ p["v"]),
    "both ends": lambda p, xs, xr, f: jax.nn.silu(xs + xr + f @ p["w"]) @ p["v"],
}


def plain_sum(fn, edges, x, y=None, edge_data=None):
    """What `message_sum` computes, as it is written in plain JAX."""
    senders = jax.tree.map(lambda x: x[edges.indices], x)
    receivers = jax.tree.map(lambda y: y[edges.segment_ids], y)
    messages = fn(senders, receivers, edge_data)
    return jax.ops.segment_sum(messages, edges.segment_ids, edges.num_segments)


SUMS = {"jaxlayers": jl.message_sum, "plain JAX": plain_sum}


def draw(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def draw_weights(seed, width):
    return {"w": draw(seed, FEATURES, width) / 4, "v": draw(seed + 1, width, width) / width**0.5}


def draw_graph(nodes, count):
    rng = np.random.default_rng(0)
    senders = rng.integers(0, nodes, count, np.int32)
    receivers = (senders + rng.integers(1, nodes, count, np.int32)) % nodes
    return jl.Edges(senders, receivers, nodes, nodes)


def layer_inputs(nodes, width, count):
    arrays = draw(2, nodes, width), draw(3, count, FEATURES), draw(4, nodes, width)
    return jax.device_put((draw_weights(0, width), *arrays, draw_graph(nodes, count)))


def layer_program(name, summed):
    @jax.jit
    def run(params, x, features, cotangent, edges):
        def layer(params, x):
            return summed(functools.partial(LAYERS[name], params), edges, x, x, features)

        out, pull_back = jax.vjp(layer, params, x)
        return out, pull_back(cotangent)

    return run


def force_inputs(atoms, width, count):
    """Returns the potential's parameters, its batch and the target forces."""
    params = [draw_weights(0, width), draw_weights(2, width), draw(4, width) / width]
    batch = draw(5, atoms, 3), draw(6, atoms, width), draw_graph(atoms, count)
    return jax.device_put((params, batch, draw(7, atoms, 3)))


def forces(summed, params, positions, features, edges):
    """Returns minus the gradient of the potential's energy with respect to the positions."""

    def message(weights, sender, receiver_position, _):
        position, h = sender
        length = jnp.linalg.norm(position - receiver_position, axis=1, keepdims=True)
        return LAYERS["filter"](weights, h, None, jnp.exp(-4 * (length - CENTRES) ** 2))

    def energy(positions):
        h = features
        for weights in params[:-1]:
            h += jnp.tanh(
                summed(functools.partial(message, weights), edges, (positions, h), positions)
            )
        return (h @ params[-1]).sum()

    return -jax.grad(energy)(positions)


def force_program(summed):
    @jax.jit
    def step(params, state, batch, target):
        def loss(params):
            return ((forces(summed, params, *batch) - target) ** 2).mean()

        value, gradient = jax.value_and_grad(loss)(params)
        updates, state = optax.adam(RATE).update(gradient, state)
        return optax.apply_updates(params, updates), state, value

    return step


def force_step_inputs(*size):
    params, batch, target = force_inputs(*size)
    return params, optax.adam(RATE).init(params), batch, target


def forces_in_pytorch(params, positions, features, senders, receivers):
    """The same potential in PyTorch, with the leaves of the parameters in a flat list."""
    import torch

    positions, h = positions.detach().requires_grad_(), features
    vectors = positions.index_select(0, senders) - positions.index_select(0, receivers)
    basis = torch.exp(-4 * (vectors.norm(dim=1, keepdim=True) - torch.from_numpy(CENTRES)) ** 2)
    for v, w in zip(params[:-1:2], params[1::2], strict=True):
        messages = h.index_select(0, senders) * (torch.nn.functional.silu(basis @ w) @ v)
        h = h + torch.zeros_like(h).index_add(0, receivers, messages).tanh()
    return -torch.autograd.grad((h @ params[-1]).sum(), positions, create_graph=True)[0]


def force_steps(jax_step, torch_step, scale):
    """Returns the force step of jaxlayers, plain JAX and PyTorch, built as in `steps.py`."""
    import torch

    params, batch, target = force_inputs(*scaled(ATOMS, scale))
    positions, features, edges = batch
    floats = (torch.tensor(np.asarray(x)) for x in (positions, features))
    ends = (torch.tensor(np.asarray(x)).long() for x in (edges.indices, edges.segment_ids))
    tensors = *floats, *ends
    return (
        *(jax_step(functools.partial(forces, f), params, batch, target) for f in SUMS.values()),
        torch_step(lambda p: forces_in_pytorch(p, *tensors), jax.tree.leaves(params), target),
    )


def scaled(size, scale):
    nodes, width, count = size
    return max(int(nodes * scale), 2), width, int(count * scale)


def compare(make_program, inputs, rounds):
    programs = {who: make_program(f).lower(*inputs).compile() for who, f in SUMS.items()}
    calls = {who: functools.partial(program, *inputs) for who, program in programs.items()}
    # The last leaf is a layer's gradient of x, or the force step's loss.
    ours, theirs = (np.asarray(jax.tree.leaves(call())[-1]) for call in calls.values())
    assert np.linalg.norm(ours - theirs) < 1e-2 * np.linalg.norm(theirs)
    seconds = harness.interleave(calls, rounds)
    return {
        **{f"{who}, ms": value * 1e3 for who, value in seconds.items()},
        "over plain JAX, times": seconds["plain JAX"] / seconds["jaxlayers"],
        **{
            f"{who} scratch, MB": harness.scratch_megabytes(program)
            for who, program in programs.items()
        },
    }


def time_layers(size, small):
    rounds = 1 if small else 9 if size[-1] >= 100_000 else 101
    inputs, label = layer_inputs(*size), "{:,} x {}, {:,} edges".format(*size)
    return [
        {"size": label, "layer": name}
        | compare(functools.partial(layer_program, name), inputs, rounds)
        for name in LAYERS
    ]


def growth(name, make_program, make_inputs, size):
    nodes, width, count = size
    row = {"program": name}
    for who, summed in SUMS.items():
        for edges in (count, 10 * count):
            inputs = jax.eval_shape(functools.partial(make_inputs, nodes, width, edges))
            compiled = make_program(summed).lower(*inputs).compile()
            row[f"{who} scratch at {edges // count}x, MB"] = harness.scratch_megabytes(compiled)
    return row


def main():
    args = harness.argument_parser(__doc__).parse_args()
    scale = 0.01 if args.small else 1
    first, *others = (scaled(size, scale) for size in SIZES[: 1 if args.small else None])
    atoms, layers = scaled(ATOMS, scale), time_layers(first, args.small)
    mean = statistics.geometric_mean(row["over plain JAX, times"] for row in layers)
    layers += [row for size in others for row in time_layers(size, args.small)]
    tables = {
        "Forward plus backward": layers,
        "The three layers at the main size": [{"over plain JAX, geometric mean": mean}],
        "A step that trains on forces": [
            compare(force_program, force_step_inputs(*atoms), rounds=1 if args.small else 5)
        ],
        "Ten times the edges": [
            growth("filter", functools.partial(layer_program, "filter"), layer_inputs, first),
            growth("force step", force_program, force_step_inputs, atoms),
        ],
    }
    harness.report(tables, args.json)


if __name__ == "__main__":
    main()
