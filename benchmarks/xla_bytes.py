"""Counts the launches, waits and memory of steps as compiled for a GPU, and times compilation.

Nothing is run, so these are counts and no timings. A launch is one GPU kernel, and those in a loop
count once for each trip. "Written" is the size of all their results. Our implementations, of which
"xla" is the default, stand beside plain JAX with and without `xla_gpu_deterministic_ops`.
The lookup is of 32,768 ids into 32,000 x 768, the graph has 4 million edges and 400,000 x 64 nodes,
and sparse Adam updates 2 million x 64, beside dense Adam. `compiled_steps.py` has the details.

Compilation is timed on one program that holds the gradients of 16 lookups, each of another
shape: from 1,000 to 181,000 indices, into 500 to 8,000 rows of 16 to 256 columns. Its time is the
processor time of tracing, lowering and compiling, summed over threads, without that of `ptxas`.

Further details:

With `--h100`, XLA compiles for that GPU without one being present, which needs JAX's CUDA plugin
and `nvidia-cuda-nvcc`. Otherwise it compiles for the CPU. `--small` keeps the first step and two
lookups.
"""

import functools
import time

import jax
import jax.numpy as jnp

import jaxlayers as jl
from benchmarks import compiled, harness
from benchmarks.compiled_steps import PLAIN, STEPS, floats, ids
from benchmarks.workloads import backward
from jaxlayers.reindex.backends import gpu

DETERMINISTIC = "plain JAX, deterministic"
KERNEL_STEPS = ("lookup", "lookup, bfloat16", "graph layer")


def contenders(step, target):
    """Returns the names of the ways in which a step is compiled."""
    on_a_gpu = target != "cpu"
    names = [PLAIN, *[DETERMINISTIC] * on_a_gpu]
    if step.startswith("sparse"):
        return [*names, "xla"]  # A sparse gradient is summed by the optimizer, in one way only.
    has_kernel = on_a_gpu and gpu.CAN_BE_LOWERED and step in KERNEL_STEPS
    return [*names, "atomic", "xla", *["gpu"] * has_kernel]


def count_step(step, contender, target):
    options = {"xla_gpu_deterministic_ops": True} if contender == DETERMINISTIC else {}
    jitted, arguments = STEPS[step](PLAIN if options else contender)
    counts = compiled.count(compiled.compile_for(target, jitted, *arguments, **options))
    per_trip = f" + {counts.launches_per_trip:,} a trip" if counts.unknown_loops else ""
    return {
        "step": step,
        "implementation": contender,
        "launches": f"{counts.launches:,}{per_trip}",
        "loops of unknown length": counts.unknown_loops,
        "conditionals": counts.conditionals,
        "written, MB": counts.written / 1e6,
        "scratch, MB": counts.scratch / 1e6,
    }


def time_compilation(target, lookups):
    sizes = [500 * (i + 1) for i in range(lookups)]
    counts = [int(1000 * 2 ** (i / 2)) for i in range(lookups)]
    operands = [(floats(n, 16 << i % 5), ids(n)) for i, n in enumerate(counts)]

    def seconds(gather, sizes):
        def gradients(operands):
            return [backward(gather, n)(*pair) for n, pair in zip(sizes, operands, strict=False)]

        start = time.process_time()
        compiled.compile_for(target, jax.jit(gradients), operands)
        return time.process_time() - start

    ours = functools.partial(jl.batch_reindex, implementation="xla")
    seconds(ours, [7])  # Warms the compiler up.
    theirs, total = seconds(functools.partial(jnp.take, axis=0), sizes), seconds(ours, sizes)
    return {
        "compiled for": target,
        "jnp.take, s": theirs,
        '"xla", s': total,
        "added for each shape, s": (total - theirs) / lookups,
    }


def main():
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--h100", action="store_true", help="compile for an H100, without one")
    args = parser.parse_args()
    compiled.use_no_gpu()
    targets = ["cpu", "H100"] if args.h100 else ["cpu"]
    steps, lookups = (list(STEPS)[:1], 2) if args.small else (list(STEPS), 16)
    tables = {
        f"Steps, compiled for {targets[-1]}": [
            count_step(step, contender, targets[-1])
            for step in steps
            for contender in contenders(step, targets[-1])
        ],
        f"Compiling {lookups} lookups": [time_compilation(target, lookups) for target in targets],
    }
    harness.report(tables, args.json)


if __name__ == "__main__":
    main()
