"""Times the backward pass of a lookup on a GPU. `benchmarks.gpu` describes the method."""

import functools
import math
import statistics
import time

import jax
import jax.numpy as jnp

import jaxlayers as jl
from benchmarks import harness
from benchmarks.workloads import WORKLOADS, backward, draw_indices
from jaxlayers.reindex.backends import gpu

SCALE = 16
OURS = ("xla", "atomic", "gpu")
PEERS = ("scatter", "deterministic scatter", "torch")
# `--fit-15gb` divides the large sizes by this.
DIVISOR_FOR_15_GB = 4

ROUNDS, MOST_CALLS_IN_A_BURST = 7, 10
BURST_SECONDS = 0.05
# A call that takes longer is timed only once. An atomic scatter of bfloat16 may be that slow where
# many ids collide, because GPUs before Hopper run it as a compare-and-swap loop.
SLOW_CALL_SECONDS = 0.5


def workload(name, small=False, divisor=1):
    """Returns the table's rows and columns, and the indices."""
    size, width, count = WORKLOADS[name]
    size, count = (8, 40) if small else (size, SCALE * count // divisor)
    if name == "experts":  # Its table grows too, so that each row is still taken twice.
        size = count // 2
    return size, width, draw_indices(name, size, count)


def copy_bandwidth(small):
    """Returns the bytes a second that the device reads plus writes in an elementwise pass."""
    x, copy = jnp.zeros(2**10 if small else 2**28), jax.jit(jnp.negative)
    return 2 * x.nbytes / seconds_a_call({"copy": lambda: copy(x)}, small)["copy"]


def why_no_torch():
    """Returns why PyTorch cannot be a peer on the default device, or None."""
    try:
        import torch
    except (ImportError, OSError) as error:  # An upgrade of JAX can replace its CUDA libraries.
        return f"PyTorch cannot be imported: {error}"
    if jax.default_backend() == "gpu" and not torch.cuda.is_available():
        return "this PyTorch has no CUDA"
    return None


def _torch_backward(cotangent, ids, size):
    import torch

    operands = torch.from_dlpack(cotangent), torch.from_dlpack(ids).long(), size, -1, False
    return functools.partial(torch.ops.aten.embedding_dense_backward, *operands)


def as_jax(result):
    """Returns a result as a JAX array. DLPack makes JAX wait for PyTorch's work on a tensor."""
    return result if isinstance(result, jax.Array) else jnp.from_dlpack(result.contiguous())


def _run(call, times=1):
    """Makes `times` calls and then waits for the device."""
    for _ in range(times):
        result = call()
    if getattr(result, "is_cuda", False):
        import torch

        torch.cuda.synchronize()
    jax.block_until_ready(result)


def seconds_a_call(contenders, small):
    """Returns each contender's time for one call.

    Calls are timed in bursts, because one wait for the device takes longer than a quick call.
    """
    seconds = {}
    for name, call in contenders.items():
        _run(call)  # This call may compile.
        start = time.perf_counter()
        _run(call)
        seconds[name] = time.perf_counter() - start
    if small:
        return seconds
    calls = {
        name: min(math.ceil(BURST_SECONDS / s), MOST_CALLS_IN_A_BURST)
        for name, s in seconds.items()
        if s < SLOW_CALL_SECONDS
    }
    bursts = {name: functools.partial(_run, contenders[name], n) for name, n in calls.items()}
    return seconds | {
        name: s / calls[name] for name, s in harness.interleave(bursts, ROUNDS).items()
    }


@jax.jit
def _relative_errors(results, cotangent, ids):
    """Returns each result's L2 distance from a float64 sum, over that sum's norm. It needs x64."""
    exact = jax.ops.segment_sum(cotangent.astype(jnp.float64), ids, len(results["scatter"]))
    return {
        name: jnp.linalg.norm(x.astype(exact.dtype) - exact) / jnp.linalg.norm(exact)
        for name, x in results.items()
    }


def measure(name, dtype, contenders, bandwidth, small, divisor):
    """Returns a row for each of the `contenders` on one workload."""
    size, width, ids = workload(name, small, divisor)
    ids = jnp.asarray(ids)
    cotangent = jax.random.normal(jax.random.key(0), (len(ids), width), dtype)
    take = functools.partial(jnp.take, axis=0)
    functions = {
        "scatter": backward(take, size),
        "deterministic scatter": backward(take, size, xla_gpu_deterministic_ops=True),
        **{
            ours: backward(functools.partial(jl.batch_reindex, implementation=ours), size)
            for ours in OURS
        },
    }
    calls = {
        contender: _torch_backward(cotangent, ids, size)
        if contender == "torch"
        else functools.partial(functions[contender], cotangent, ids)
        for contender in contenders
    }
    seconds = seconds_a_call(calls, small)

    results = {contender: as_jax(call()) for contender, call in calls.items()}
    with jax.enable_x64():
        errors = jax.device_get(_relative_errors(results, cotangent, ids))
    least_bytes = (len(ids) + size) * width * cotangent.itemsize
    return [
        {
            "workload": name,
            "dtype": cotangent.dtype.name,
            "row bytes": width * cotangent.itemsize,
            "contender": contender,
            "ms": 1e3 * seconds[contender],
            "times as fast as scatter": seconds["scatter"] / seconds[contender],
            "share of copy bandwidth": least_bytes / seconds[contender] / bandwidth,
            "relative error": float(errors[contender]),
        }
        for contender in contenders
    ]


def declined(name, dtype, small, divisor=1):
    """Returns why the kernel does not take a workload, or None."""
    size, width, ids = workload(name, small, divisor)
    return gpu.why_declined((1, len(ids), 1, width), dtype, len(ids), size)


def against_goals(rows):
    """Compares `measure`'s rows with the goals. "xla" counts for workloads that "gpu" declines."""
    cells = {}
    for row in rows:
        cells.setdefault((row["workload"], row["dtype"]), {})[row["contender"]] = row
    summary = []
    # The goals are for deterministic sums. "atomic" is XLA's scatter, which they are measured by.
    for ours in [name for name in ("xla", "gpu") if any(name in cell for cell in cells.values())]:
        mine = {key: cell.get(ours, cell["xla"]) for key, cell in cells.items()}
        speedups = {key: row["times as fast as scatter"] for key, row in mine.items()}
        figures = [
            ("against scatter, geometric mean", statistics.geometric_mean(speedups.values()), 1.0)
        ]
        for name in ("tokens", "hot"):
            if (name, "bfloat16") in speedups:
                figures.append(
                    (f"against scatter, {name}, bfloat16", speedups[name, "bfloat16"], 3.0)
                )
        for peer in PEERS[1:]:
            if ratios := [c[peer]["ms"] / mine[key]["ms"] for key, c in cells.items() if peer in c]:
                figures.append((f"against {peer}, worst cell", min(ratios), 1.0))
        if wide := [r["share of copy bandwidth"] for r in mine.values() if r["row bytes"] >= 256]:
            figures.append(("share of copy bandwidth, worst cell of 256-byte rows", min(wide), 0.7))
        summary += [
            {
                "implementation": ours,
                "figure": figure,
                "measured": x,
                "goal": least,
                "met": x >= least,
            }
            for figure, x, least in figures
        ]
    return summary
