"""One training step of the recommender of the manual's recipe, at the sizes of Criteo's data.

The model has 26 float32 tables of 16 columns and 3 to 1,000,000 rows, and a network of 429, 256, 64
and 1 units over the 26 rows and 13 numbers of an example. A step takes four micro-batches of 1,024
examples with Zipf(1.1) ids. It computes the norm of the gradient, clips it, guards against NaN,
runs row-wise Adagrad on the tables and AdamW on the network, and bounds the norms of the new rows.

| Contender | How it trains the tables |
| --- | --- |
| jaxlayers | Lookups in a checkpointed `scan`, `sparse_value_and_grad` and `lazy` |
| jaxlayers, one pass | `sparse_value_and_grad` inside the `scan`, with no checkpoint, and `lazy` |
| plain JAX | One lookup for all micro-batches, a dense gradient and the same optimizer |
| PyTorch | `embedding(sparse=True)`, and row-wise Adagrad on the coalesced gradients |
| FBGEMM | One `SplitTableBatchedEmbeddingBagsCodegen` for all tables and all micro-batches |

The network takes most of the time. A checkpoint runs its forward pass twice, whereas "one pass"
and the two PyTorch steps run it once, and go backward after each micro-batch. FBGEMM updates the
tables in its backward pass, so it does less: its norm is that of the rows before repeated ids are
summed, and it does not bound the rows.
"""

import functools
import importlib.util
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import jaxlayers as jl
from benchmarks import harness

# The numbers of distinct values in Criteo's 26 columns, up to a million.
SIZES = (
    *(1460, 583, 10**6, 10**6, 305, 24, 12_517, 633, 3, 93_145, 5683, 10**6, 3194),
    *(27, 14_992, 10**6, 10, 5652, 2173, 4, 10**6, 18, 15, 286_181, 105, 142_572),
)
WIDTH, NUMBERS, MICRO_BATCHES = 16, 13, 4
TABLE_RATE, NETWORK_RATE, DECAY, MAX_NORM, MAX_ROW_NORM = 0.01, 1e-3, 1e-4, 0.25, 0.25
IS_TABLE = {"tables": True, "layers": False}
F = torch.nn.functional


class Problem:
    """The first weights and eight batches, as NumPy arrays."""

    def __init__(self, scale):
        rng = np.random.default_rng(0)
        sizes = [max(3, int(size * scale)) for size in SIZES]
        self.tables = [(rng.random((size, WIDTH), np.float32) - 0.5) / 10 for size in sizes]
        units = (len(sizes) * WIDTH + NUMBERS, 256, 64, 1)
        self.layers = [
            (rng.standard_normal((m, n), np.float32) / m**0.5, np.zeros(n, np.float32))
            for m, n in itertools.pairwise(units)
        ]
        shape = (8, MICRO_BATCHES, max(16, int(1024 * scale)))
        columns = [rng.permutation(size)[(rng.zipf(1.1, shape) - 1) % size] for size in sizes]
        ids = np.stack(columns, axis=2).astype(np.int32)
        numbers = rng.standard_normal((*shape, NUMBERS), np.float32)
        labels = (numbers[..., 0] + ids[:, :, 0] % 2 > 1).astype(np.float32)
        self.batches = list(zip(ids, numbers, labels, strict=True))

    def stream(self, convert):
        """Yields the batches in turn. The first comes twice, to show what one update does."""
        batches = jax.tree.map(convert, self.batches)
        return itertools.chain(batches[:1], itertools.cycle(batches))


def jax_loss(layers, rows, numbers, labels):
    x = jnp.concatenate([*rows, numbers], axis=1)
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    logits = x @ layers[-1][0] + layers[-1][1]
    return optax.sigmoid_binary_cross_entropy(logits[:, 0], labels).mean()


def micro_loss(params, micro_batch):
    ids, numbers, labels = micro_batch
    rows = map(jl.batch_reindex, params["tables"], ids)
    return jax_loss(params["layers"], rows, numbers, labels)


def checkpointed(params, batch):
    def loss(params):
        return jax.lax.map(jax.checkpoint(functools.partial(micro_loss, params)), batch).mean()

    return jl.sparse_value_and_grad(loss, IS_TABLE)(params)


def one_pass(params, batch):
    differentiate = jl.sparse_value_and_grad(lambda *xs: micro_loss(*xs) / MICRO_BATCHES, IS_TABLE)

    def micro_step(total, micro_batch):
        value, grads = differentiate(params, micro_batch)
        rows = [(grad.ids, grad.rows) for grad in grads["tables"]]
        return jax.tree.map(jnp.add, total, grads["layers"]), (value, rows)

    zeros = jax.tree.map(jnp.zeros_like, params["layers"])
    layers, (values, rows) = jax.lax.scan(micro_step, zeros, batch)
    tables = [jl.RowGrad(*xs, len(table)) for xs, table in zip(rows, params["tables"], strict=True)]
    return values.sum(), {"tables": tables, "layers": layers}


def dense_loss(params, batch):
    ids, numbers, labels = batch
    rows = [table[ids[:, column]] for column, table in enumerate(params["tables"])]
    micro_loss = jax.checkpoint(lambda micro_batch: jax_loss(params["layers"], *micro_batch))
    return jax.lax.map(micro_loss, (rows, numbers, labels)).mean()


def bound_rows(update, table):
    norms = jnp.sqrt(jnp.square(table + update).sum(1, keepdims=True))
    return (table + update) * (MAX_ROW_NORM / jnp.maximum(norms, MAX_ROW_NORM)) - table


def clip_and_guard(grads, state, params=None, *, norm):
    scale = MAX_NORM / jnp.maximum(norm, MAX_NORM)
    return jax.tree.map(lambda g: jnp.where(jnp.isfinite(norm), g * scale, 0), grads), state


class Jax:
    def __init__(self, problem, sparse_gradient=None):
        for_tables = jl.rowwise_adagrad(TABLE_RATE), optax.stateless_with_tree_map(bound_rows)
        optimizer = optax.partition(
            {
                "tables": optax.chain(*for_tables),
                "layers": optax.adamw(NETWORK_RATE, weight_decay=DECAY),
            },
            {"tables": "tables", "layers": "layers"},
        )
        clipping = optax.GradientTransformationExtraArgs(optax.init_empty_state, clip_and_guard)
        optimizer = optax.chain(clipping, optimizer)
        optimizer = jl.lazy(optimizer) if sparse_gradient else optimizer
        differentiate = sparse_gradient or jax.value_and_grad(dense_loss)

        def step(params, state, batch):
            value, grads = differentiate(params, batch)
            norm = jl.global_norm(grads)
            updates, state = optimizer.update(grads, state, params, norm=norm)
            return jl.apply_updates(params, updates), state, value, norm

        self.params = jax.tree.map(jnp.array, {"tables": problem.tables, "layers": problem.layers})
        self.state, self.batches = jax.jit(optimizer.init)(self.params), problem.stream(jnp.array)
        start = time.perf_counter()
        arguments = self.params, self.state, problem.batches[0]
        self.step = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
        self.compile_seconds = time.perf_counter() - start
        self.scratch = harness.scratch_megabytes(self.step)

    def __call__(self):
        results = jax.block_until_ready(self.step(self.params, self.state, next(self.batches)))
        self.params, self.state, value, _ = results
        return value


class TorchNetwork:
    """The part of a step that the two PyTorch contenders share."""

    def __init__(self, problem):
        self.layers = [[torch.tensor(x, requires_grad=True) for x in xs] for xs in problem.layers]
        self.weights = list(itertools.chain(*self.layers))
        self.optimizer = torch.optim.AdamW(
            self.weights, NETWORK_RATE, weight_decay=DECAY, fused=True
        )

    def accumulate(self, rows, numbers, labels):
        """Adds the gradient of one micro-batch, and returns its share of the loss."""
        x = torch.cat([*rows, numbers], 1)
        for weights, bias in self.layers[:-1]:
            x = torch.addmm(bias, x, weights).relu_()
        logits = torch.addmm(self.layers[-1][1], x, self.layers[-1][0])
        value = F.binary_cross_entropy_with_logits(logits[:, 0], labels) / MICRO_BATCHES
        value.backward()
        return value.item()

    def update(self, row_grads):
        """Clips all gradients in place and updates the network, unless a gradient is not finite."""
        grads = [*row_grads, *(x.grad for x in self.weights)]
        norm = torch.nn.utils.get_total_norm(grads, foreach=True)
        if finite := bool(norm.isfinite()):
            torch._foreach_mul_(grads, MAX_NORM / max(norm.item(), MAX_NORM))
            self.optimizer.step()
        self.optimizer.zero_grad()
        return finite


def to_tensor(x):
    return torch.tensor(x, dtype=torch.int64 if x.dtype == np.int32 else None)


class Torch:
    def __init__(self, problem):
        self.network, self.batches = TorchNetwork(problem), problem.stream(to_tensor)
        self.tables = [torch.tensor(table, requires_grad=True) for table in problem.tables]
        self.sums = [torch.zeros(len(table)) for table in self.tables]

    def __call__(self):
        look_up = functools.partial(F.embedding, sparse=True)
        value = sum(
            self.network.accumulate(map(look_up, ids, self.tables), numbers, labels)
            for ids, numbers, labels in zip(*next(self.batches), strict=True)
        )
        grads = [table.grad.coalesce() for table in self.tables]
        finite = self.network.update([grad.values() for grad in grads])
        for table, sums, grad in zip(self.tables, self.sums, grads, strict=True):
            table.grad = None
            if finite:
                self.update_rows(table.detach(), sums, grad.indices()[0], grad.values())
        return value

    @staticmethod
    def update_rows(table, sums, ids, grad):
        total = sums.index_select(0, ids).add_(grad.square().mean(1))
        sums.index_copy_(0, ids, total)
        rows = table.index_select(0, ids)
        rows.addcdiv_(grad, total.sqrt_().add_(1e-8)[:, None], value=-TABLE_RATE)
        table.index_copy_(0, ids, rows.renorm_(2, 0, MAX_ROW_NORM))


class Fbgemm:
    def __init__(self, problem):
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        place = ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
        self.layer = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(*table.shape, *place) for table in problem.tables],
            optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=TABLE_RATE,
            bounds_check_mode=ops.BoundsCheckMode.NONE,
        )
        for table, first in zip(self.layer.split_embedding_weights(), problem.tables, strict=True):
            table.copy_(torch.from_numpy(first))
        self.network, self.batches = TorchNetwork(problem), problem.stream(self.by_table)
        self.offsets = torch.arange(problem.batches[0][0].size + 1)

    @staticmethod
    def by_table(x):
        """FBGEMM takes all the ids of the first table, then those of the second, and so on."""
        return to_tensor(x.swapaxes(0, 1).ravel() if x.dtype == np.int32 else x)

    def __call__(self):
        ids, numbers, labels = next(self.batches)
        rows = self.layer(ids, self.offsets)
        parts = [part.requires_grad_() for part in rows.detach().chunk(MICRO_BATCHES)]
        value = sum(map(self.network.accumulate, ([part] for part in parts), numbers, labels))
        cotangent = torch.cat([part.grad for part in parts])
        if self.network.update([cotangent]):
            rows.backward(cotangent)
        return value


def recommender(scale):
    """Returns, by contender, a call that makes one step and returns the loss before that step."""
    problem = Problem(scale)
    steps = {"jaxlayers": Jax(problem, checkpointed), "plain JAX": Jax(problem)}
    steps["PyTorch"] = Torch(problem)
    if importlib.util.find_spec("fbgemm_gpu"):
        steps["FBGEMM"] = Fbgemm(problem)
    return steps


def main():
    args = harness.argument_parser(__doc__).parse_args()
    scale = 0.001 if args.small else 1
    steps = recommender(scale) | {"jaxlayers, one pass": Jax(Problem(scale), one_pass)}
    losses = np.array([[float(step()) for step in steps.values()] for _ in range(2)])
    np.testing.assert_allclose(losses[0] - losses[1], losses[0, 0] - losses[1, 0], rtol=0.1)
    tables = zip(steps["jaxlayers"].params["tables"], steps["PyTorch"].tables, strict=True)
    for ours, theirs in tables:
        assert np.mean(np.abs(ours - theirs.detach().numpy()) > TABLE_RATE / 10) < 1e-4
    seconds = harness.interleave(steps, 2 if args.small else 15, harness.PAUSE)
    rows = [
        {
            "contender": name,
            "step, ms": seconds[name] * 1e3,
            "jaxlayers is faster, times": seconds[name] / seconds["jaxlayers"],
            "compiling, s": getattr(step, "compile_seconds", 0.0),
        }
        for name, step in steps.items()
    ]
    harness.report({"One step of a recommender": rows}, args.json)


if __name__ == "__main__":
    main()
