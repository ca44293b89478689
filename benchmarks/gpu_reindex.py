"""Times the backward pass on an accelerator, for `benchmarks.gpu`, which gives the method."""

import functools
import statistics

import jax
import jax.numpy as jnp

import jaxlayers as jl
from benchmarks import harness
from benchmarks.workloads import WORKLOADS, backward, draw_indices
from jaxlayers.reindex.backends import gpu

SCALE = 16
ROUNDS, CALLS = 7, 10
OURS = ("xla", "gpu")
PEERS = ("scatter", "deterministic scatter", "torch")


def workload(name, small=False):
    """Returns the table's rows and columns, and the indices."""
    size, width, count = WORKLOADS[name]
    size, count = (8, 40) if small else (size, SCALE * count)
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
    except ImportError:
        return "PyTorch is not installed"
    if jax.default_backend() == "gpu" and not torch.cuda.is_available():
        return "this PyTorch has no CUDA"
    return None


def _torch_backward(cotangent, ids, size):
    import torch

    operands = torch.from_dlpack(cotangent), torch.from_dlpack(ids).long(), size, -1, False
    return functools.partial(torch.ops.aten.embedding_dense_backward, *operands)


def as_jax(result):
    """Takes a tensor over, on a stream that waits for PyTorch's."""
    return result if isinstance(result, jax.Array) else jnp.from_dlpack(result.contiguous())


def seconds_a_call(contenders, small):
    """Times calls in bursts, because waiting for the device takes longer than the quickest."""
    rounds, calls = (1, 1) if small else (ROUNDS, CALLS)

    def burst(call):
        for _ in range(calls):
            result = call()
        if getattr(result, "is_cuda", False):
            import torch

            torch.cuda.synchronize()
        return result

    bursts = {name: functools.partial(burst, call) for name, call in contenders.items()}
    return {name: s / calls for name, s in harness.interleave(bursts, rounds).items()}


def measure(name, dtype, contenders, bandwidth, small):
    """Returns a row for each of the `contenders` on one workload."""
    size, width, ids = workload(name, small)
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
        exact = jax.ops.segment_sum(cotangent.astype(jnp.float64), ids, size)
        errors = {
            contender: float(
                jnp.linalg.norm(x.astype(exact.dtype) - exact) / jnp.linalg.norm(exact)
            )
            for contender, x in results.items()
        }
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
            "relative error": errors[contender],
        }
        for contender in contenders
    ]


def declined(name, dtype, small):
    """Returns why the kernel does not take a workload, or None."""
    size, width, ids = workload(name, small)
    return gpu.why_declined((1, len(ids), 1, width), dtype, len(ids), size)


def against_goals(rows):
    """Sums up `measure`'s rows. Where the kernel did not run, "xla" stands in, as it would."""
    cells = {}
    for row in rows:
        cells.setdefault((row["workload"], row["dtype"]), {})[row["contender"]] = row
    summary = []
    for ours in [name for name in OURS if any(name in cell for cell in cells.values())]:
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
