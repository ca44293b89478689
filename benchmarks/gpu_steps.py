"""Times whole steps on a GPU. `benchmarks.gpu` describes the method.

Each function in `STEPS` takes a `Setting` and returns its contenders by name, plain JAX first. A
contender is a call with no arguments, and all contenders of a step return the same array.
"""

import functools
import warnings
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlayers as jl
from benchmarks import gpu_reindex


class Setting(NamedTuple):
    dtype: str
    implementations: tuple[str, ...]
    torch: ModuleType | None
    small: bool
    divisor: int = 1

    def size(self, full, small=8):
        return small if self.small else full

    def large_size(self, full, small=8):
        """Returns a size that memory grows with, and that `--fit-15gb` therefore divides."""
        return self.size(full // self.divisor, small)

    def floats(self, *shape, seed=0):
        values = np.random.default_rng(seed).standard_normal(shape, np.float32)
        return jax.device_put(values.astype(jnp.dtype(self.dtype)))

    def tensors(self, *arrays):
        """Returns PyTorch copies on the same device, with ids as int64, which PyTorch prefers."""
        copies = (self.torch.from_dlpack(x).clone() for x in arrays)
        return [x if x.is_floating_point() else x.long() for x in copies]

    def contenders(self, plain, ours, theirs):
        """Returns all the calls of a step by name.

        Args:
            plain: Plain JAX's call.
            ours: Functions that make a call for an implementation. `{}` in a key is its name.
            theirs: A function that makes PyTorch's call.
        """
        calls = {"plain JAX": plain}
        for implementation in self.implementations:
            calls |= {name.format(implementation): f(implementation) for name, f in ours.items()}
        return calls | ({"PyTorch": theirs()} if self.torch else {})


def uniform_ids(high, *shape, seed=0):
    return jax.device_put(np.random.default_rng(seed).integers(0, high, shape, np.int32))


def zipf_ids(high, *shape):
    return jnp.asarray((np.random.default_rng(0).zipf(1.1, shape) - 1) % high, jnp.int32)


def gradient_step(layer, x, *fixed, **options):
    """Returns a call that gives the gradient of half the squares of `layer(x, *fixed)`."""

    @jax.jit
    def step(x, fixed):
        out, pull_back = jax.vjp(lambda x: layer(x, *fixed, **options), x)
        return pull_back(out)[0]

    return functools.partial(step, x, fixed)


def torch_gradient_step(setting, layer, *arrays):
    x, *fixed = setting.tensors(*arrays)
    x.requires_grad_()

    def step():
        out = layer(x, *fixed)
        return setting.torch.autograd.grad(out, x, out.detach())[0]

    return step


def random_graph(setting):
    nodes = setting.large_size(400_000)
    senders, receivers = (uniform_ids(nodes, setting.size(10 * nodes, 16), seed=i) for i in (1, 2))
    return nodes, senders, receivers, jl.Edges(senders, receivers, nodes, nodes)


def graph(setting):
    nodes, senders, receivers, edges = random_graph(setting)
    x, weights = setting.floats(nodes, 64), setting.floats(len(senders), seed=3)
    torch = setting.torch

    def plain(x, w, senders, receivers):
        return jax.ops.segment_sum(w[:, None] * x[senders], receivers, nodes)

    def fused(x, w, *entries, **options):
        return jl.gather_sum(x, *entries, weights=w, **options)

    def sparse_products():
        features, values, *ends = setting.tensors(x, weights, receivers, senders)
        with warnings.catch_warnings(action="ignore"):
            matrix = torch.sparse_coo_tensor(torch.stack(ends), values.float(), (nodes, nodes))
            forward, backward = (m.coalesce().to_sparse_csr() for m in (matrix, matrix.t()))
        return lambda: (backward @ (forward @ features.float())).to(features.dtype)

    raw = x, weights, senders, receivers
    ours = {
        "{}, Edges": lambda i: gradient_step(fused, x, weights, edges, implementation=i),
        "{}, raw ids": lambda i: gradient_step(fused, *raw, num_segments=nodes, implementation=i),
    }
    return setting.contenders(gradient_step(plain, *raw), ours, sparse_products)


def attention(setting):
    nodes, senders, receivers, edges = random_graph(setting)
    x = setting.floats(nodes, 4, 16) / 2

    def plain(x, senders, receivers):
        logits = (x[senders] * x[receivers]).sum(-1)
        tops = jax.lax.stop_gradient(jax.ops.segment_max(logits, receivers, nodes))
        powers = jnp.exp(logits - tops[receivers])
        powers /= jax.ops.segment_sum(powers, receivers, nodes)[receivers]
        return jax.ops.segment_sum(powers[..., None] * x[senders], receivers, nodes)

    def fused(x, edges, implementation):
        logits = jl.gather_dot(x, edges, x, implementation=implementation)
        # The kernel refuses to pad millions of rows of four columns.
        narrow = "xla" if implementation == "gpu" else implementation
        shares = jl.segment_softmax(logits, edges, implementation=narrow)
        return jl.gather_sum(x, edges, weights=shares, implementation=implementation)

    def eager(x, senders, receivers):
        sent, zeros = x.index_select(0, senders), x.new_zeros(nodes, 4)
        logits = (sent * x.index_select(0, receivers)).sum(-1)
        spread = receivers[:, None].expand_as(logits)
        tops = zeros.scatter_reduce(0, spread, logits.detach(), "amax", include_self=False)
        powers = (logits - tops[receivers]).exp()
        shares = powers / zeros.index_add(0, receivers, powers).index_select(0, receivers)
        return x.new_zeros(x.shape).index_add(0, receivers, shares[..., None] * sent)

    return setting.contenders(
        gradient_step(plain, x, senders, receivers),
        {"{}, Edges": lambda i: gradient_step(fused, x, edges, implementation=i)},
        lambda: torch_gradient_step(setting, eager, x, senders, receivers),
    )


def messages(setting):
    nodes, senders, receivers, edges = random_graph(setting)
    x, scale = setting.floats(nodes, 64), setting.floats(1, 64, seed=3)

    # It has no matrix product, whose precision on a GPU differs between JAX and PyTorch.
    def message(tanh, scale, sender, receiver, _=None):
        return tanh(scale * (sender - receiver)) * sender

    def plain(x, scale, senders, receivers):
        sent = message(jnp.tanh, scale, x[senders], x[receivers])
        return jax.ops.segment_sum(sent, receivers, nodes)

    def batched(x, scale, edges, **options):
        return jl.message_sum(functools.partial(message, jnp.tanh, scale), edges, x, x, **options)

    def eager(x, scale, senders, receivers):
        ends = x.index_select(0, senders), x.index_select(0, receivers)
        sent = message(setting.torch.tanh, scale, *ends)
        return x.new_zeros(x.shape).index_add(0, receivers, sent)

    return setting.contenders(
        gradient_step(plain, x, scale, senders, receivers),
        {"{}, Edges": lambda i: gradient_step(batched, x, scale, edges, implementation=i)},
        lambda: torch_gradient_step(setting, eager, x, scale, senders, receivers),
    )


def maximum(setting):
    nodes, senders, receivers, edges = random_graph(setting)
    x = setting.floats(nodes, 64)

    # In all three, a node that no edge leads to gets 0.
    def plain(x, senders, receivers):
        maxima = jax.ops.segment_max(x[senders], receivers, nodes)
        return jnp.where(maxima == -jnp.inf, 0, maxima)

    def eager(x, senders, receivers):
        sent = x.index_select(0, senders)
        spread = receivers[:, None].expand_as(sent)
        return x.new_zeros(x.shape).scatter_reduce(0, spread, sent, "amax", include_self=False)

    return setting.contenders(
        gradient_step(plain, x, senders, receivers),
        {"{}, Edges": lambda i: gradient_step(jl.gather_max, x, edges, empty=0, implementation=i)},
        lambda: torch_gradient_step(setting, eager, x, senders, receivers),
    )


def bag(setting):
    x = setting.floats(setting.large_size(1_000_000), 64)
    ids = zipf_ids(len(x), setting.large_size(32_768, 4), setting.size(50, 3))

    def embedding_bag(x, ids):
        return setting.torch.nn.functional.embedding_bag(ids, x, mode="sum")

    return setting.contenders(
        gradient_step(lambda x, ids: x[ids].sum(1), x, ids),
        {"{}": lambda i: gradient_step(jl.gather_sum, x, ids, implementation=i)},
        lambda: torch_gradient_step(setting, embedding_bag, x, ids),
    )


def checked_lookup(setting):
    x = setting.floats(setting.size(32_000), 256)
    ids = zipf_ids(len(x), setting.size(64, 2), setting.size(512))

    def lookup(x, ids, **options):
        return jax.vmap(lambda row: jl.batch_reindex(x, row, **options))(ids)

    def step(mode, implementation):
        return gradient_step(lookup, x, ids, mode=mode, implementation=implementation)

    def embedding(x, ids):
        return setting.torch.nn.functional.embedding(ids, x)

    # The bounds check is the same in every implementation, so one is enough.
    return setting._replace(implementations=("xla",)).contenders(
        gradient_step(lambda x, ids: x[ids], x, ids),
        {f"{{}}, mode={mode!r}": functools.partial(step, mode) for mode in (None, "raise")},
        lambda: torch_gradient_step(setting, embedding, x, ids),
    )


def host_layer(setting):
    x, torch = setting.floats(setting.size(256), 256), setting.torch

    def sine(x):
        return np.sin(np.asarray(x))

    def pull(cotangent, x):
        return np.asarray(cotangent) * np.cos(np.asarray(x))

    by_hand = jax.custom_vjp(lambda x: jax.pure_callback(sine, x, x))
    by_hand.defvjp(lambda x: (by_hand(x), x), lambda x, c: (jax.pure_callback(pull, x, c, x),))

    def eager():
        def on_host(function, *tensors):
            result = function(*(t.detach().cpu() for t in tensors))
            return torch.from_numpy(result).to(tensors[0].device)

        class Sine(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.save_for_backward(x)
                return on_host(sine, x)

            @staticmethod
            def backward(context, cotangent):
                return on_host(pull, cotangent, *context.saved_tensors)

        return torch_gradient_step(setting, Sine.apply, x)

    ours = gradient_step(lambda x: jl.host_call(sine, x, out_like=x, vjp=pull), x)
    return setting.contenders(gradient_step(by_hand, x), {}, eager) | {"host_call": ours}


def sparse_adam(setting):
    shape, torch = (setting.large_size(2_000_000), 64), setting.torch
    ids = zipf_ids(shape[0], setting.large_size(65_536))

    def training(lookup, differentiate, optimizer, apply):
        @functools.partial(jax.jit, donate_argnums=0)
        def step(carry, ids):
            table, state = carry
            _, gradient = differentiate(lambda table: (lookup(table, ids) ** 2).sum())(table)
            updates, state = optimizer.update(gradient, state, table)
            moved = apply(table, updates)
            return (moved, state), moved[:8]

        table = setting.floats(*shape)
        carry = [table, optimizer.init(table)]

        def call():
            carry[:], first_rows = step(tuple(carry), ids)
            return first_rows

        return call

    def ours(implementation):
        lookup = functools.partial(jl.batch_reindex, implementation=implementation)
        differentiate = functools.partial(jl.sparse_value_and_grad, tables=True)
        return training(lookup, differentiate, jl.lazy(optax.adam(0.1)), jl.apply_updates)

    def eager():
        table, rows = setting.tensors(setting.floats(*shape), ids)
        optimizer = torch.optim.SparseAdam([table.requires_grad_()], 0.1)

        def call():
            optimizer.zero_grad()
            torch.nn.functional.embedding(rows, table, sparse=True).square().sum().backward()
            optimizer.step()
            return table.detach()[:8].clone()

        return call

    dense = training(
        lambda x, ids: x[ids], jax.value_and_grad, optax.adam(0.1), optax.apply_updates
    )
    return setting.contenders(dense, {"{}": ours}, eager)


# Each step, and the dtypes that it is timed in.
STEPS = {
    "graph": (graph, ("float32", "bfloat16")),
    "bag": (bag, ("float32", "bfloat16")),
    "attention": (attention, ("float32",)),
    "message_sum": (messages, ("float32",)),
    "gather_max": (maximum, ("float32",)),
    "sparse Adam": (sparse_adam, ("float32",)),
    "checked lookup": (checked_lookup, ("float32",)),
    "host layer": (host_layer, ("float32",)),
}


def measure(name, setting):
    """Returns a row for each contender on one step."""
    calls = STEPS[name][0](setting)
    results = {who: np.float32(gpu_reindex.as_jax(call())) for who, call in calls.items()}
    seconds, plain = gpu_reindex.seconds_a_call(calls, setting.small), results["plain JAX"]
    rows = [
        {
            "step": name,
            "dtype": setting.dtype,
            "contender": who,
            "ms": 1e3 * seconds[who],
            "times as fast as plain JAX": seconds["plain JAX"] / seconds[who],
            "times as fast as PyTorch": seconds["PyTorch"] / seconds[who] if setting.torch else "",
            "relative distance from plain JAX": float(
                np.linalg.norm(results[who] - plain) / np.linalg.norm(plain)
            ),
        }
        for who in calls
    ]
    # Plain JAX sums bfloat16 in bfloat16, so it is a reference only in float32.
    wrong = [row for row in rows if not row["relative distance from plain JAX"] < 1e-2]
    if wrong and setting.dtype == "float32":
        raise AssertionError(f"The contenders compute different things: {wrong}")
    return rows
