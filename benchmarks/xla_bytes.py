"""Counts the bytes that compiled sums move through a GPU's memory, and times their compilation.

Nothing is run. The counts come from the optimised program, in bfloat16: for `segment_sum` on the
reindexing workloads at 16 times the indices, and for the fused functions on the graph among them,
with four heads of weights. "Written" adds up the results of all kernels, and counts a table that is
updated in place in full. "Scratch" is the compiler's peak of temporary memory. The unit is one
array with a row for each index, which is the cotangent of a lookup, or what a fused function never
holds.

Compilation is timed on one program that holds the gradients of 16 lookups, each of another shape:
from 1,000 to 181,000 indices, into 500 to 8,000 rows of 16 to 256 columns. Its time is the
processor time of tracing, lowering and compiling, summed over threads.

With `--h100`, XLA compiles for that GPU without one being present; JAX's CUDA plugin must be
installed.
"""

import functools
import math
import re
import time

import jax
import jax.numpy as jnp
from jax.experimental import topologies

import jaxlayers as jl
from benchmarks import harness
from benchmarks.gpu_reindex import SCALE, declined, workload
from benchmarks.workloads import WORKLOADS, backward
from jaxlayers.reindex.backends import gpu

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 }
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"  cub_version: "3.1.2"
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 85000000000  memory_bandwidth: 3350000000000
}
"""

# The result's type, for the instructions that launch a kernel.
KERNEL = re.compile(r" = (.*?) (?:fusion|custom-call|sort|copy)\(")


def kernel_results(program, computation="ENTRY"):
    """Yields the bytes that each kernel launch writes, through loops and calls."""
    body = re.search(rf"^{re.escape(computation)} .*?^}}", program, re.MULTILINE | re.DOTALL)[0]
    for line in body.splitlines():
        if inner := re.search(r" (?:while|call)\(.*(?:body|to_apply)=(%[\w.-]+)", line):
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            yield from list(kernel_results(program, inner[1])) * (int(trips[1]) if trips else 1)
        elif kernel := KERNEL.search(line):
            arrays = re.findall(r"[a-z](\d*)\[([\d,]*)\]", kernel[1])
            yield sum(
                int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
                for bits, shape in arrays
            )


def spec_on(device):
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())
    return functools.partial(jax.ShapeDtypeStruct, sharding=sharding)


def programs(spec, implementation, small):
    """Yields a name, a function, its operands and the bytes of a row for each index."""
    for name in WORKLOADS:
        size, width, ids = workload(name, small)
        if implementation == "gpu" and declined(name, "bfloat16", small):
            continue
        ids, rows = spec(ids.shape, ids.dtype), spec((len(ids), width), jnp.bfloat16)
        unit = 2 * rows.size
        yield name, functools.partial(jl.segment_sum, num_segments=size), (rows, ids), unit
        if name == "graph":
            table = spec((size, 4, width // 4), jnp.bfloat16)
            operands = table, ids, ids, spec((ids.size, 4), jnp.bfloat16)
            yield "gather_sum", weighted_sum, operands, unit
            if implementation == "xla":
                yield "gather_dot", jl.gather_dot, (table, ids, table, ids), unit


def weighted_sum(x, senders, receivers, weights, implementation):
    return jl.gather_sum(
        x, senders, receivers, len(x), weights=weights, implementation=implementation
    )


def count_bytes(device, small):
    rows = []
    for which in ["xla", "gpu"] if gpu.CAN_BE_LOWERED and device.platform == "gpu" else ["xla"]:
        for name, function, operands, unit in programs(spec_on(device), which, small):
            lowered = jax.jit(functools.partial(function, implementation=which)).lower(*operands)
            compiled = lowered.compile()
            written, memory = list(kernel_results(compiled.as_text())), compiled.memory_analysis()
            rows.append(
                {
                    "workload": name,
                    "implementation": which,
                    "kernel launches": len(written),
                    "written, arrays": sum(written) / unit,
                    "of which the result, arrays": 2 * lowered.out_info.size / unit,
                    "scratch, arrays": memory.temp_size_in_bytes / unit,
                }
            )
    return rows


def time_compilation(device, lookups):
    spec = spec_on(device)
    sizes = [500 * (i + 1) for i in range(lookups)]
    counts = [int(1000 * 2 ** (i / 2)) for i in range(lookups)]
    operands = [(spec((n, 16 << i % 5), "f4"), spec((n,), "i4")) for i, n in enumerate(counts)]

    def seconds(gather, sizes):
        def gradients(operands):
            return [backward(gather, n)(*pair) for n, pair in zip(sizes, operands, strict=False)]

        start = time.process_time()
        jax.jit(gradients).lower(operands).compile()
        return time.process_time() - start

    ours = functools.partial(jl.batch_reindex, implementation="xla")
    seconds(ours, [7])  # Warms the compiler up.
    theirs, total = seconds(functools.partial(jnp.take, axis=0), sizes), seconds(ours, sizes)
    return {
        "compiled for": device.device_kind,
        "jnp.take, s": theirs,
        '"xla", s': total,
        "added for each shape, s": (total - theirs) / lookups,
    }


def main():
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--h100", action="store_true", help="compile for an H100, without one")
    args = parser.parse_args()
    if args.h100:
        # Otherwise the plugin looks for a GPU, and gives up if there is none.
        jax.config.update("jax_platforms", "cpu")
    devices = jax.devices()[:1]
    if args.h100:
        h100 = topologies.get_topology_desc("", "cuda", target_config=H100, topology="1x1x1")
        devices = [*devices, h100.devices[0]]
    sizes = "small sizes" if args.small else f"{SCALE} times the indices"
    lookups = 2 if args.small else 16
    tables = {
        f"Bytes ({sizes}), compiled for {devices[-1].device_kind}": count_bytes(
            devices[-1], args.small
        ),
        f"Compiling {lookups} lookups": [time_compilation(device, lookups) for device in devices],
    }
    harness.report(tables, args.json)


if __name__ == "__main__":
    main()
