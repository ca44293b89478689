"""Compiles for an NVIDIA GPU that need not be present, and counts what the program would do.

XLA needs only a description of the GPU, JAX's CUDA plugin and `nvidia-cuda-nvcc`. Nothing is run,
so the results are counts and no timings. Call `use_no_gpu` before anything else in JAX:

    compiled.use_no_gpu()
    program = compiled.compile_for("H100", jax.jit(step), *arguments)
    compiled.count(program).launches
"""

import collections
import importlib.util
import math
import re
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies


class Gpu(NamedTuple):
    """What XLA must know of a GPU. Memory is in bytes, and the clock rate in GHz.

    XLA looks up the scratch of its radix sort by `name`, and uses a slower sort if it finds none.
    """

    name: str
    capability: tuple[int, int]
    cores: int
    fpus_per_core: int
    threads_per_core: int
    clock_rate: float
    shared_memory_per_core: int
    l2_cache: int
    memory: int
    bandwidth: int


GPUS = {
    "H100": Gpu(
        "NVIDIA H100 80GB HBM3",
        (9, 0),
        132,
        128,
        2048,
        1.98,
        228 << 10,
        50 << 20,
        80 << 30,
        3350 * 10**9,
    ),
    "A100": Gpu(
        "NVIDIA A100-SXM4-40GB",
        (8, 0),
        108,
        64,
        2048,
        1.41,
        164 << 10,
        40 << 20,
        40 << 30,
        1555 * 10**9,
    ),
    "L4": Gpu("NVIDIA L4", (8, 9), 58, 128, 1536, 2.04, 100 << 10, 48 << 20, 22 << 30, 300 * 10**9),
    "T4": Gpu("Tesla T4", (7, 5), 40, 64, 1024, 1.59, 64 << 10, 4 << 20, 15 << 30, 320 * 10**9),
}


def has_plugin():
    """Whether JAX's CUDA plugin is installed."""
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def use_no_gpu():
    """Stops the CUDA plugin from looking for a GPU, which makes it give up if there is none."""
    jax.config.update("jax_platforms", "cpu")


def device(name):
    """Returns a device of one of `GPUS`, which can be compiled for but cannot run anything."""
    gpu = GPUS[name]
    major, minor = gpu.capability
    reserved = 1024 if major >= 8 else 0
    description = f"""
        platform_name: "CUDA"  device_description_str: "{gpu.name}"
        runtime_version {{ major: 13 }}  dnn_version_info {{ major: 9 }}
        gpu_device_info {{
          name: "{gpu.name}"  cub_version: "3.1.2"
          cuda_compute_capability {{ major: {major} minor: {minor} }}
          core_count: {gpu.cores}  fpus_per_core: {gpu.fpus_per_core}
          clock_rate_ghz: {gpu.clock_rate}  threads_per_core_limit: {gpu.threads_per_core}
          threads_per_warp: 32  threads_per_block_limit: 1024
          block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
          registers_per_block_limit: 65536  registers_per_core_limit: 65536
          shared_memory_per_block: 49152  shared_memory_per_core: {gpu.shared_memory_per_core}
          shared_memory_per_block_optin: {gpu.shared_memory_per_core - reserved}
          l2_cache_size: {gpu.l2_cache}  device_memory_size: {gpu.memory}
          memory_bandwidth: {gpu.bandwidth}
        }}"""
    topology = topologies.get_topology_desc("", "cuda", target_config=description, topology="1x1x1")
    return topology.devices[0]


def compile_for(name, jitted, *arguments, **compiler_options):
    """Compiles a jitted function for one of `GPUS` or for "cpu", given arrays or their types."""
    target = jax.devices("cpu")[0] if name == "cpu" else device(name)
    sharding = jax.NamedSharding(jax.sharding.Mesh([target], "device"), jax.P())
    types = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    if name == "cpu":
        return jitted.lower(*types).compile()
    # With no real device, Mosaic GPU would compile every kernel for compute capability 9.0.
    infer_capability = "jax.experimental.mosaic.gpu.utils._infer_arch"
    with mock.patch(infer_capability, return_value=GPUS[name].capability):
        return jitted.lower(*types).compile(compiler_options or None)


class Counts(NamedTuple):
    """What one run of a compiled program does.

    Attributes:
        launches: Kernels, copies and library calls. A radix sort is one library call. A loop of
            known length counts in full, a conditional as its longest branch, and a loop of unknown
            length not at all.
        unknown_loops: Loops whose length the compiler does not know. The host waits for the GPU
            on every trip of such a loop, to learn whether there is another.
        launches_per_trip: What one more trip of each of those loops adds to `launches`.
        conditionals: For each, the host waits once to learn which branch to launch.
        written: The bytes of the results of `launches`. An array updated in place counts in full.
        scratch: The peak of temporary memory, in bytes.
    """

    launches: int = 0
    unknown_loops: int = 0
    launches_per_trip: int = 0
    conditionals: int = 0
    written: int = 0
    scratch: int = 0


_COMPUTATION = re.compile(r"^(ENTRY )?(%[\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r" = (.*?) ([a-z][a-z-]*)\((.*)")
# The instructions that give the device no work. Every other one counts as a launch.
_FREE = re.compile(
    "parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|after-all|add-dependency"
    "|.*-done|.*-update"
)


def count(program):
    """Returns the `Counts` of a compiled program."""
    computations = _COMPUTATION.findall(program.as_text())
    bodies = {name: body for _, name, body in computations}
    [entry] = (name for is_entry, name, _ in computations if is_entry)
    return Counts(**_count(bodies, entry), scratch=program.memory_analysis().temp_size_in_bytes)


def _count(bodies, name):
    """Counts one computation of a program's text, with all that it calls."""
    total = collections.Counter()
    for result, operation, rest in _INSTRUCTION.findall(bodies[name]):
        if operation == "while":
            body = _count(bodies, re.search(r"body=(%[\w.-]+)", rest)[1])
            if trips := re.search(r'"known_trip_count":\{"n":"(\d+)"', rest):
                total.update({key: value * int(trips[1]) for key, value in body.items()})
            else:
                trip = body + _count(bodies, re.search(r"condition=(%[\w.-]+)", rest)[1])
                total["unknown_loops"] += 1 + trip["unknown_loops"]
                total["launches_per_trip"] += trip["launches"] + trip["launches_per_trip"]
                total["conditionals"] += trip["conditionals"]
        elif operation == "conditional":
            names = re.findall(r"%[\w.-]+", rest.partition("_computation")[2])
            longest = collections.Counter()
            for branch in names:
                longest |= _count(bodies, branch)
            total += longest + collections.Counter(conditionals=1)
        elif operation == "call":
            total += _count(bodies, re.search(r"to_apply=(%[\w.-]+)", rest)[1])
        elif not _FREE.fullmatch(operation) and '"AllocateBuffer"' not in rest:
            total.update(launches=1, written=_bytes(result))
    return total


def _bytes(result):
    """Returns the size of an array or a tuple, given as text such as `(f32[8,2], pred[8])`."""
    return sum(
        int(bits or 8) * math.prod(map(int, re.findall(r"\d+", shape))) // 8
        for bits, shape in re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]", result)
    )
