"""One whole training step of a large embedding table: lookup, loss, gradient and update.

The table has 64 float32 columns. "ids" looks up 8,192 ids, and "bags" sums 4,096 bags of 50. Ids
are Zipf(1.1), spread over the table by a fixed permutation, and each call takes the next of 16
batches. The loss is the squared distance of the rows to fixed values. JAX's steps are jitted, with
table and state donated. PyTorch has `Embedding` or `EmbeddingBag` with `sparse=True`, and
`SparseAdam`. FBGEMM has `SplitTableBatchedEmbeddingBagsCodegen` on the CPU, whose backward pass
includes exact row-wise Adagrad. Before the timing, each peer must give the same table as jaxlayers
after two steps. A timing is a run of 32 steps (4 of bags), each waited for. The guards against NaN
are Optax's `apply_if_finite`, and a `where` mapped over the gradient.

Further details:

Beside a dense step, a timing is a run of 2 steps. To install FBGEMM, run
`pip install --no-deps fbgemm-gpu-cpu==1.8.0`.

Scratch is the compiler's peak of temporary memory. With `--h100`, XLA also compiles for that GPU
without one being present, and nothing is timed; JAX's CUDA plugin must be installed.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlayers as jl
from benchmarks import compiled
from benchmarks.harness import argument_parser, interleave, report

WIDTH, RATE, EPS = 64, 0.01, 1e-8
WORKLOADS = {"ids": (8192,), "bags": (4096, 50)}
OPTIMIZERS = {
    "Adam": optax.adam(RATE, eps=EPS),
    "row-wise Adagrad": jl.rowwise_adagrad(RATE, eps=EPS),
}


class Problem:
    def __init__(self, rows, shape):
        rng = np.random.default_rng(0)
        ranks = (rng.zipf(1.1, (16, *shape)) - 1) % rows
        self.batches = rng.permutation(rows).astype(np.int32)[ranks]
        self.wanted = rng.normal(size=(shape[0], WIDTH)).astype(np.float32)
        self.rows, self.bags = rows, len(shape) == 2
        self.steps = 4 if self.bags else 32

    def distinct(self):
        return round(np.mean([len(np.unique(ids)) for ids in self.batches]))


def sparse_step(optimizer, guard=lambda grad, value: grad):
    optimizer = jl.lazy(optimizer)

    def loss(table, ids, wanted):
        look_up = jl.gather_sum if ids.ndim == 2 else jl.batch_reindex
        return jnp.square(look_up(table, ids) - wanted).sum()

    def step(table, state, ids, wanted):
        value, grad = jl.sparse_value_and_grad(loss, True)(table, ids, wanted)
        updates, state = optimizer.update(guard(grad, value), state, table)
        return jl.apply_updates(table, updates), state, value

    return jax.jit(step, donate_argnums=(0, 1))


def dense_step(optimizer):
    def loss(table, ids, wanted):
        return jnp.square(table[ids.reshape(len(ids), -1)].sum(1) - wanted).sum()

    def step(table, state, ids, wanted):
        value, grad = jax.value_and_grad(loss)(table, ids, wanted)
        updates, state = optimizer.update(grad, state, table)
        return optax.apply_updates(table, updates), state, value

    return jax.jit(step, donate_argnums=(0, 1))


class Jax:
    def __init__(self, problem, optimizer, make_step=sparse_step):
        self.table = jnp.full((problem.rows, WIDTH), 0.01, jnp.float32)
        self.state, self.compiled = optimizer.init(self.table), make_step(optimizer)
        self.batches = itertools.cycle(list(map(jnp.asarray, problem.batches)))
        self.wanted = jnp.asarray(problem.wanted)

    def step(self):
        results = self.compiled(self.table, self.state, next(self.batches), self.wanted)
        self.table, self.state, _ = jax.block_until_ready(results)


class Torch:
    def __init__(self, problem):
        import torch

        self.table = torch.full((problem.rows, WIDTH), 0.01)
        options = {"freeze": False, "sparse": True} | ({"mode": "sum"} if problem.bags else {})
        kind = torch.nn.EmbeddingBag if problem.bags else torch.nn.Embedding
        self.layer = kind.from_pretrained(self.table, **options)
        self.optimizer = torch.optim.SparseAdam(self.layer.parameters(), RATE, eps=EPS)
        self.batches = itertools.cycle(torch.tensor(problem.batches, dtype=torch.int64))
        self.wanted = torch.tensor(problem.wanted)

    def step(self):
        self.optimizer.zero_grad()
        (self.layer(next(self.batches)) - self.wanted).square().sum().backward()
        self.optimizer.step()


class Fbgemm:
    def __init__(self, problem):
        import torch
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        self.layer = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(problem.rows, WIDTH, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
            optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=RATE,
            eps=EPS,
            bounds_check_mode=ops.BoundsCheckMode.NONE,
        )
        self.table = self.layer.split_embedding_weights()[0].fill_(0.01)
        self.batches = itertools.cycle(torch.tensor(problem.batches, dtype=torch.int64).flatten(1))
        count = problem.batches[0].size
        self.offsets = torch.arange(0, count + 1, count // len(problem.wanted))
        self.wanted = torch.tensor(problem.wanted)

    def step(self):
        (self.layer(next(self.batches), self.offsets) - self.wanted).square().sum().backward()


def milliseconds(contenders, rounds, steps):
    runs = {name: lambda c=c: [c.step() for _ in range(steps)] for name, c in contenders.items()}
    return {name: 1e3 * time / steps for name, time in interleave(runs, rounds).items()}


def against_peer(workload, problem, optimizer, rounds):
    name, kind = ("SparseAdam", Torch) if optimizer == "Adam" else ("FBGEMM", Fbgemm)
    ours, peer = Jax(problem, OPTIMIZERS[optimizer]), kind(problem)
    for contender in (ours, peer) * 2:
        contender.step()
    # Adam's first steps are the gradient's sign, which rounding can flip where it is nearly 0.
    assert np.mean(np.abs(np.array(ours.table) - peer.table.numpy()) > RATE / 100) < 1e-4
    times = milliseconds({"ours": ours, "peer": peer}, rounds, problem.steps)
    return {
        "workload": workload,
        "optimizer": optimizer,
        "peer": name,
        "peer, ms": times["peer"],
        "jaxlayers, ms": times["ours"],
        "times faster": times["peer"] / times["ours"],
    }


def against_dense(workload, problem, rounds):
    steps = {"dense": dense_step, "sparse": sparse_step}
    times = milliseconds(
        {n: Jax(problem, OPTIMIZERS["Adam"], s) for n, s in steps.items()}, rounds, 2
    )
    return {
        "workload": workload,
        "plain JAX, ms": times["dense"],
        "jaxlayers, ms": times["sparse"],
        "times faster": times["dense"] / times["sparse"],
    }


def with_more_rows(workload, problems, optimizer, rounds):
    small, large = problems
    times = milliseconds({p: Jax(p, OPTIMIZERS[optimizer]) for p in problems}, rounds, small.steps)
    return {
        "workload": workload,
        "optimizer": optimizer,
        "distinct ids": f"{small.distinct():,} and {large.distinct():,}",
        f"{small.rows:,} rows, ms": times[small],
        f"{large.rows:,} rows, ms": times[large],
        "ratio of times": times[large] / times[small],
    }


def zero_unless_finite(grad, value):
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(value), x, jnp.zeros_like(x)), grad)


def with_guards(workload, problem, rounds):
    optimizer = OPTIMIZERS["row-wise Adagrad"]
    mapped = functools.partial(sparse_step, guard=zero_unless_finite)
    contenders = {
        "no guard, ms": Jax(problem, optimizer),
        "apply_if_finite, ms": Jax(problem, optax.apply_if_finite(optimizer, 5)),
        "jax.tree.map, ms": Jax(problem, optimizer, mapped),
    }
    return {"workload": workload} | milliseconds(contenders, rounds, problem.steps)


def scratch(device, rows, shapes):
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())
    clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE))
    for workload, shape in shapes.items():
        for name, optimizer in (OPTIMIZERS | {"clipped AdamW": clipped}).items():
            row = {"workload": workload, "optimizer": name}
            for dtype in map(jnp.dtype, (jnp.float32, jnp.bfloat16)):
                table = jax.ShapeDtypeStruct((rows, WIDTH), dtype)
                batch = np.zeros(shape, np.int32), np.zeros((shape[0], WIDTH), dtype)
                operands = jax.tree.map(
                    lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
                    (table, jax.eval_shape(optimizer.init, table), *batch),
                )
                memory = sparse_step(optimizer).lower(*operands).compile().memory_analysis()
                share = memory.temp_size_in_bytes / (table.size * dtype.itemsize)
                row[f"{dtype}, % of the table"] = 100 * share
            yield row


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--h100", action="store_true", help="compile for an H100, without one")
    args = parser.parse_args()
    rows, rounds = (1000, 1) if args.small else (1_000_000, 5)
    shapes = {"ids": (64,), "bags": (16, 5)} if args.small else WORKLOADS
    if args.h100:
        jax.config.update("jax_platforms", "cpu")  # Or the plugin gives up for want of a GPU.
    device, tables = jax.devices()[0], {}
    if args.h100:
        device = compiled.device("H100")
    else:
        problems = {w: (Problem(rows, s), Problem(10 * rows, s)) for w, s in shapes.items()}
        cases = list(itertools.product(problems, OPTIMIZERS))
        tables = {
            f"A step on {rows:,} rows, against PyTorch": [
                against_peer(w, problems[w][0], optimizer, rounds) for w, optimizer in cases
            ],
            "A step of Adam, against a dense gradient and optimizer": [
                against_dense(w, problems[w][0], min(rounds, 3)) for w in problems
            ],
            "A step of row-wise Adagrad, with a guard against NaN": [
                with_guards(w, problems[w][0], min(rounds, 3)) for w in problems
            ],
            "Ten times the rows": [
                with_more_rows(w, problems[w], optimizer, rounds) for w, optimizer in cases
            ],
        }
    tables[f"Scratch, compiled for {device.device_kind}"] = list(scratch(device, rows, shapes))
    report(tables, args.json)


if __name__ == "__main__":
    main()
