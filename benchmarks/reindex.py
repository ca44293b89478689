"""The gradient of `batch_reindex` on a CPU, beside XLA and PyTorch.

| workload | table, with its first width | other width | indices |
| --- | --- | --- | --- |
| mining | 512 x 128 | 96 | 1,536 uniform |
| tokens | 32,000 x 256 | 200 | 32,768 Zipf(1.2) |
| experts | 8,192 x 512 | 384 | each row twice, shuffled |
| graph | 50,000 x 64 | 48 | 500,000 uniform |
| hot | 8 x 128 | 96 | 131,072 uniform |
| narrow | 100,000 x 4 | 3 | 1,000,000 uniform |

The backward pass is `jax.vjp` of the public function under `jit`, with traced indices, and every
contender allocates its result. Peers are the gradient of `jnp.take`, the same on a float32 copy
(the float32 accumulator), and PyTorch's `index_add_` and embedding backward. Except in `mining`,
each call follows a pause of 20 ms, in which PyTorch's threads stop spinning.

The second table reads a float32 table of 1,000,000 rows several times, and times the gradient alone
and a whole SGD step. Below 1, `jnp.take` is faster.

Further details:

The floor is native code that reads the cotangent once and writes the result once, on all cores. An
error is the norm of the difference from a float64 sum, over the norm of that sum. The training step
is a lookup in an NNX `Embed`, a squared error and an SGD update. "Ten times" multiplies both the
rows and the indices, and gives the growth of the time per byte, which is greatest for `narrow`,
whose partial tables outgrow the last-level cache. Extra memory is the rise in peak resident memory
during one call, less the result. An eager call reads 256 rows of a table of 1,000 x 64, or 5 rows
of one of 10 x 4. The graph of width 48 is also run at 40,000 rows.
"""

import ctypes
import functools
import itertools
import statistics
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx

import jaxlayers as jl
from benchmarks import harness
from benchmarks.workloads import WORKLOADS, backward, draw_indices
from jaxlayers.nnx import Embed

HERE = Path(__file__).parent
CELLS = list(itertools.product(WORKLOADS, ("float32", "bfloat16")))
OTHER_WIDTHS = {"mining": 96, "tokens": 200, "experts": 384, "graph": 48, "hot": 96, "narrow": 3}
# How many lookups, the ids in each, and the table's width.
LOOKUPS = [
    (1, 512, 32),
    (8, 512, 32),
    (32, 512, 32),
    (1, 100_000, 32),
    (8, 100_000, 32),
    (4, 600_000, 32),
    (8, 512, 1),
    (1, 100_000, 1),
    (8, 200_000, 1),
]
PEERS = ("take", "take, float32 sums", "index_add_", "embedding")
SPEED_UP, OVER_TAKE = "over the fastest peer, times", "over take with float32 sums, times"
take = functools.partial(jnp.take, axis=0)


@functools.cache
def register_floor():
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/floor.so"
        flags = ["-std=c++17", "-O3", "-march=native", "-shared", "-fPIC", "-w", "-o", library]
        includes = [
            "-I",
            jax.ffi.include_dir(),
            "-iquote",
            HERE.parent / "jaxlayers/reindex/backends/csrc",
        ]
        subprocess.run(["c++", *flags, *includes, HERE / "floor.cc"], check=True)
        jax.ffi.register_ffi_target("floor", jax.ffi.pycapsule(ctypes.CDLL(library).Floor))


class Cell:
    """One workload in one dtype."""

    def __init__(self, name, dtype, scale, width=None):
        rows, usual_width, count = WORKLOADS[name]
        self.width, small = width or usual_width, scale < 0.5
        self.rows, count = max(int(rows * scale), 8), int(count * scale)
        self.label = {"workload": name, "rows": self.rows, "width": self.width, "dtype": dtype}
        self.ids = jnp.asarray(draw_indices(name, self.rows, count))
        values = np.random.default_rng(1).standard_normal((min(count, 50_021), self.width))
        self.cotangent = jnp.array(np.resize(values.astype(jnp.dtype(dtype)), (count, self.width)))
        self.result = jax.ShapeDtypeStruct((self.rows, self.width), dtype)
        is_quick = self.cotangent.nbytes < 2**20
        self.rounds = 3 if small else 301 if is_quick else 21
        self.pause = 0 if is_quick else harness.PAUSE

    def backward(self, gather):
        return functools.partial(backward(gather, self.rows), self.cotangent, self.ids)

    def floor(self):
        register_floor()
        return functools.partial(jax.jit(jax.ffi.ffi_call("floor", self.result)), self.cotangent)

    def peers(self):
        cotangent, ids = torch.from_dlpack(self.cotangent), torch.from_dlpack(self.ids).long()
        calls = (
            self.backward(take),
            self.backward(lambda x, ids: take(x.astype(jnp.float32), ids).astype(x.dtype)),
            lambda: cotangent.new_zeros(self.result.shape).index_add_(0, ids, cotangent),
            lambda: torch.ops.aten.embedding_dense_backward(cotangent, ids, self.rows, -1, False),
        )
        return dict(zip(PEERS, calls, strict=True))

    def errors(self, contenders):
        ids, exact = np.asarray(self.ids), np.zeros(self.result.shape)
        np.add.at(exact, ids, np.asarray(self.cotangent).astype(np.float64))
        results = {name: jnp.from_dlpack(call()) for name, call in contenders.items()}
        return {
            name: np.linalg.norm(np.asarray(x).astype(np.float64) - exact) / np.linalg.norm(exact)
            for name, x in results.items()
        }


def time_backward(cell):
    contenders = {"jaxlayers": cell.backward(jl.batch_reindex), **cell.peers()}
    seconds = harness.interleave(contenders | {"floor": cell.floor()}, cell.rounds, cell.pause)
    errors = cell.errors(contenders)
    ours = seconds["jaxlayers"]
    return {
        **cell.label,
        **{
            f"{name}, ms (error)": f"{seconds[name] * 1e3:.3g} ({errors[name]:.0e})"
            for name in contenders
        },
        "floor, ms": seconds["floor"] * 1e3,
        SPEED_UP: min(seconds[name] for name in PEERS) / ours,
        OVER_TAKE: seconds["take, float32 sums"] / ours,
    }


def training_step(layer, cell):
    dtype = cell.result.dtype
    model = layer(cell.rows, cell.width, param_dtype=dtype, rngs=nnx.Rngs(0))
    graph, state = nnx.split((model, nnx.Optimizer(model, optax.sgd(1e-3), wrt=nnx.Param)))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, ids, targets):
        model, optimizer = nnx.merge(graph, state)
        optimizer.update(model, nnx.grad(lambda m: ((m(ids) - targets) ** 2).mean())(model))
        return nnx.state((model, optimizer))

    def call():
        nonlocal state
        state = step(state, cell.ids, cell.cotangent)
        return state

    return call


def time_forward(cell):
    table = jnp.ones(cell.result.shape, cell.result.dtype)

    def ratio(ours, theirs):
        seconds = harness.interleave({"ours": ours, "theirs": theirs}, cell.rounds)
        return seconds["theirs"] / seconds["ours"]

    def forward(gather, then):
        return functools.partial(jax.jit(lambda *args: then(gather(*args))), table, cell.ids)

    gathers = (jl.batch_reindex, take)
    return {
        **cell.label,
        "forward, times": ratio(*(forward(gather, lambda rows: rows) for gather in gathers)),
        "forward, then tanh, times": ratio(*(forward(gather, jnp.tanh) for gather in gathers)),
        "Embed training step, times": ratio(
            training_step(Embed, cell), training_step(nnx.Embed, cell)
        ),
    }


def time_growth(name, dtype, scale):
    cells = {size: Cell(name, dtype, scale * size) for size in (1, 10)}
    contenders = {}
    for size, cell in cells.items():
        contenders |= {
            ("ours", size): cell.backward(jl.batch_reindex),
            ("floor", size): cell.floor(),
        }
    seconds = harness.interleave(contenders, cells[1].rounds // 2)
    ours, floor = (seconds[who, 10] / seconds[who, 1] / 10 for who in ("ours", "floor"))
    return {
        **cells[1].label,
        "jaxlayers, times": ours,
        "floor, times": floor,
        "ratio, times": ours / floor,
        "extra memory, MB": harness.extra_bytes(contenders["ours", 10]) / 1e6,
        "cotangent, MB": cells[10].cotangent.nbytes / 1e6,
    }


def time_lookups(count, length, width, scale):
    rows = int(1_000_000 * scale)
    ids = draw_indices("uniform", rows, count * int(length * scale))
    lookups = list(jnp.asarray(ids.reshape(count, -1)))

    def contenders(name, gather):
        gradient = jax.grad(lambda x, lookups: sum((gather(x, ids) ** 2).sum() for ids in lookups))
        update = jax.jit(lambda x, lookups: x - 1e-3 * gradient(x, lookups), donate_argnums=0)
        table, fixed = jnp.ones((rows, width)), jnp.ones((rows, width))
        scratch[name] = update.lower(table, lookups).compile().memory_analysis().temp_size_in_bytes

        def step():
            nonlocal table
            table = update(table, lookups)
            return table

        alone = functools.partial(jax.jit(gradient), fixed, lookups)
        return {(name, "gradient"): alone, (name, "step"): step}

    scratch = {}
    calls = contenders("ours", jl.batch_reindex) | contenders("take", take)
    seconds = harness.interleave(calls, 41 if width == 1 else 7)
    return {
        "lookups": count,
        "ids in each": len(lookups[0]),
        "width": width,
        **{
            f"{what} over take, times": seconds["take", what] / seconds["ours", what]
            for what in ("gradient", "step")
        },
        "the step's scratch, MB": scratch["ours"] / 1e6,
        "with take, MB": scratch["take"] / 1e6,
    }


def time_eager_call(kind, convert, shape, count):
    table, ids = jnp.ones(shape), convert(np.arange(count))
    calls = {f: functools.partial(f, table, ids) for f in (jl.batch_reindex, take)}
    ours, theirs = harness.interleave(calls, 2001).values()
    return {
        "indices": kind,
        "rows read": count,
        "jaxlayers, µs": ours * 1e6,
        "take, µs": theirs * 1e6,
        "as long, times": ours / theirs,
    }


def summarise(usual, other):
    def summary(cells, column, rows):
        ratios = [row[column] for row in rows]
        mean = statistics.geometric_mean(ratios)
        return {"cells": cells, "geometric mean, times": mean, "lowest, times": min(ratios)}

    halves = [row for row in usual + other if row["dtype"] == "bfloat16"]
    return [
        summary("the first widths, over the fastest peer", SPEED_UP, usual),
        summary("the other widths, over the fastest peer", SPEED_UP, other),
        summary("bfloat16, over take with float32 sums", OVER_TAKE, halves),
    ]


def main():
    args = harness.argument_parser(__doc__).parse_args()
    scale = 0.01 if args.small else 1
    cells = CELLS[:2] if args.small else CELLS
    lookups = LOOKUPS[:2] if args.small else LOOKUPS
    usual = [time_backward(Cell(*cell, scale)) for cell in cells]
    other = [time_backward(Cell(*cell, scale, OTHER_WIDTHS[cell[0]])) for cell in cells]
    other.append(time_backward(Cell("graph", "float32", 0.8 * scale, 48)))
    tables = {
        "Backward: speed-up": summarise(usual, other),
        "Backward": usual + other,
        "Speed-up over jnp.take and Flax's Embed": [time_forward(Cell(*c, scale)) for c in cells],
        "Backward at ten times the size": [time_growth(*cell, scale) for cell in cells],
        "Several lookups into a large table": [time_lookups(*case, scale) for case in lookups],
        "An eager call": [
            time_eager_call(kind, convert, *size)
            for size in (((1000, 64), 256), ((10, 4), 5))
            for kind, convert in (("JAX", jnp.asarray), ("NumPy", np.asarray))
        ],
    }
    harness.report(tables, args.json)


if __name__ == "__main__":
    main()
