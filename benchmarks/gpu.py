"""Runs the GPU tests and the GPU benchmarks, within eight minutes and with no network.

Calls are timed in bursts of ten. The backward pass is timed on the reindexing workloads at 16 times
the indices, beside `jnp.take`'s gradient (an atomic scatter), the same under XLA's determinism
flag, and PyTorch's embedding backward. The error is the relative L2 distance from a float64 sum.
The share of bandwidth counts one read of the cotangent and one write of the result, against an
elementwise pass over 1 GiB.

A step is a layer's forward and backward pass, beside plain JAX and eager PyTorch:

| step | size | PyTorch |
| --- | --- | --- |
| graph | 400,000 x 64, 4 million weighted edges | float32 CSR products, built beforehand |
| bag | 1 million x 64, 32,768 bags of 50 Zipf(1.1) ids | `embedding_bag` |
| attention | the same graph, 4 heads of 16 | `index_select` and `index_add` |
| sparse Adam, with the update | 2 million x 64, 65,536 Zipf(1.1) ids | `SparseAdam` |
| checked lookup, under `vmap` | 32,000 x 256, 64 x 512 ids | `embedding` |
| host layer | a sine of 256 x 256 in NumPy | an `autograd.Function` |

Prefetching is timed as a loop of matrix products, on batches of 256 KiB and of 16 MiB. PyTorch runs
that loop too, and copies from memory that was pinned beforehand.

With `--small` it also runs on a CPU, with the kernel in Pallas's interpreter. That shows that the
command works; its timings mean nothing.
"""

import functools
import importlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np

import jaxlayers as jl
from benchmarks import gpu_reindex, gpu_steps, harness
from benchmarks.workloads import WORKLOADS
from tests.reindex.backends import interpreter

ROOT = Path(__file__).parent.parent
# The tests are stopped after the first, and no workload starts after the second.
TEST_SECONDS, LAST_START_SECONDS = 230, 440


def run_tests(small):
    """Returns a row for each test. They get a process of their own, which a kernel may crash."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        command = [sys.executable, "-m", "pytest", "tests/test_gpu_hardware.py", "-v"]
        command += [f"--junitxml={results}", f"--session-timeout={TEST_SECONDS - 30}"]
        environment = {**os.environ, "JAXLAYERS_SMALL_GPU_TESTS": "1" if small else ""}
        try:
            code = subprocess.run(
                command, cwd=ROOT, env=environment, timeout=TEST_SECONDS
            ).returncode
        except subprocess.TimeoutExpired:
            code = f"none after {TEST_SECONDS} s"
        cases = ElementTree.parse(results).iter("testcase") if results.exists() else []
    rows = []
    for case in cases:
        event = next(iter(case), ElementTree.Element("passed"))
        why = event.get("message", "").strip().partition("\n")[0]
        rows.append({"test": case.get("name"), "outcome": event.tag, "why": why})
    outcome = "passed" if code == 0 else "failure"
    return [*rows, {"test": "the whole run", "outcome": outcome, "why": f"exit status {code}"}]


def time_prefetch(rows, depth, torch, small):
    """Returns how long a step of `depth` products takes, for each way to feed it `rows` rows."""
    width, depth, steps = (16, 2, 4) if small else (1024, depth, 40)
    rng = np.random.default_rng(0)
    on_host = [rng.standard_normal((rows, width), np.float32) for _ in range(4)]
    on_device = jax.device_put(on_host)
    weights = jnp.eye(width)

    @jax.jit
    def step(total, weights, x):
        return total + jax.lax.fori_loop(0, depth, lambda _, x: jnp.tanh(x @ weights), x).sum()

    def train(batches):
        total = jnp.float32(0)
        for batch in itertools.islice(batches, steps):
            total = step(total, weights, batch)
        return total

    def prefetched():
        with jl.prefetch_to_device(itertools.cycle(on_host)) as batches:
            return train(batches)

    def train_torch(batches):
        total = 0
        for batch in itertools.islice(itertools.cycle(batches), steps):
            x = batch.to(matrix.device, non_blocking=True)
            for _ in range(depth):
                x = (x @ matrix).tanh()
            total += x.sum()
        return total.item()

    feeds = {
        ("JAX", "from the device"): lambda: train(itertools.cycle(on_device)),
        ("JAX", "prefetch_to_device"): prefetched,
        ("JAX", "device_put"): lambda: train(map(jax.device_put, itertools.cycle(on_host))),
    }
    if torch:
        torch.set_float32_matmul_precision("high")  # As JAX's default on a GPU.
        matrix, *resident = map(torch.from_dlpack, [weights, *on_device])
        pinned = [x.cpu().pin_memory() if x.is_cuda else x for x in resident]
        feeds["PyTorch", "from the device"] = lambda: train_torch(resident)
        feeds["PyTorch", "pinned memory"] = lambda: train_torch(pinned)
    seconds = harness.interleave(feeds, 3)
    return [
        {
            "batch, KiB": on_host[0].nbytes / 1024,
            "feed": f"{library}, {feed}",
            "ms a step": 1e3 * s / steps,
            "times as long as from the device": s / seconds[library, "from the device"],
        }
        for (library, feed), s in seconds.items()
    ]


def plan(small, absent, skipped):
    """Yields each measurement's table, name and call. Those in a second dtype come last."""
    torch = None if absent["torch"] else importlib.import_module("torch")
    ours = tuple(name for name in gpu_reindex.OURS if not absent.get(name))
    peers = [name for name in gpu_reindex.PEERS if not absent.get(name)]
    bandwidth = gpu_reindex.copy_bandwidth(small)
    yield "Copy bandwidth", "copy", lambda: [{"GB a second, read plus written": bandwidth / 1e9}]
    for rows, depth in [(4, 1)] if small else [(64, 32), (4096, 128)]:
        feeds = functools.partial(time_prefetch, rows, depth, torch, small)
        yield "Prefetching (goal: 1.05 times as long at most)", f"batches of {rows} rows", feeds

    for turn, dtype in enumerate(["bfloat16"] if small else ["bfloat16", "float32"]):
        for name in ["tokens"] if small else WORKLOADS:
            why = "gpu" in ours and gpu_reindex.declined(name, dtype, small)
            if why:
                skipped.append({"what": f"gpu on {name}, {dtype}", "why": why})
            contenders = [*(["xla"] if why else ours), *peers]
            call = functools.partial(gpu_reindex.measure, name, dtype, contenders, bandwidth, small)
            yield "Backward pass", f"{name}, {dtype}", call
        for name, (_, dtypes) in gpu_steps.STEPS.items():
            # The interpreter takes seconds for each kernel, so one step has to stand for all.
            implementations = ("xla",) if small and name != "bag" else ours
            for step_dtype in dtypes[turn : turn + 1]:
                setting = gpu_steps.Setting(step_dtype, implementations, torch, small)
                call = functools.partial(gpu_steps.measure, name, setting)
                yield "Steps", f"{name} step, {step_dtype}", call


def run_benchmarks(small, absent, deadline, tables):
    """Fills `tables` as it goes, and returns the names of the measurements that failed."""
    skipped, failed = [{"what": what, "why": why} for what, why in absent.items() if why], []
    tables["Not timed"] = skipped
    for table, name, measure in plan(small, absent, skipped):
        if time.monotonic() > deadline:
            skipped.append({"what": name, "why": "out of time"})
            continue
        print(f"timing {name}", flush=True)
        try:
            tables.setdefault(table, []).extend(measure())
        except Exception as error:  # Time on a GPU is scarce, so the rest still gets its turn.
            traceback.print_exc()
            skipped.append({"what": name, "why": repr(error)[:200]})
            failed.append(name)
    tables["Backward pass against its goals"] = gpu_reindex.against_goals(
        tables.get("Backward pass", [])
    )
    return failed


def main():
    parser = harness.argument_parser(__doc__)
    args = parser.parse_args()
    deadline = time.monotonic() + LAST_START_SECONDS
    # The tests' process and PyTorch need memory on the same GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if args.small:  # Compiling would take most of the time.
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    if not (jax.default_backend() == "gpu" or args.small):
        parser.error(f"JAX sees no GPU, only {jax.devices()[0]}; --small runs without one")

    tests = run_tests(args.small)
    failed = [row["test"] for row in tests if row["outcome"] not in ("passed", "skipped")]
    kernel_outcomes = {row["outcome"] for row in tests if "[gpu" in row["test"]} - {"skipped"}
    tables = {"Tests": tests}
    try:
        with interpreter.running("gpu") as why_not:
            unproven = None if kernel_outcomes == {"passed"} else "it did not pass its tests"
            absent = {"gpu": why_not or unproven, "torch": gpu_reindex.why_no_torch()}
            failed += run_benchmarks(args.small, absent, deadline, tables)
    finally:
        harness.report({name: rows for name, rows in tables.items() if rows}, args.json)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
