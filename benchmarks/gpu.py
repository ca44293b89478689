"""Runs the GPU tests and the GPU benchmarks. It needs no network and no C++ build.

Quick calls are timed in bursts of up to ten, and a call of over half a second is timed once. The
backward pass is timed on the reindexing workloads at 16 times the indices, beside `jnp.take`'s
gradient (an atomic scatter), the same under XLA's determinism flag, and PyTorch's embedding
backward. The error is the relative L2 distance from a float64 sum. The share of bandwidth counts
one read of the cotangent and one write of the result, against an elementwise pass over 1 GiB.

A step is a layer's forward and backward pass, beside plain JAX and eager PyTorch:

| step | size | PyTorch |
| --- | --- | --- |
| graph | 400,000 x 64, 4 million weighted edges | float32 CSR products, built beforehand |
| bag | 1 million x 64, 32,768 bags of 50 Zipf(1.1) ids | `embedding_bag` |
| attention | the same graph, 4 heads of 16 | `index_select` and `index_add` |
| message_sum | the same graph, an elementwise function of both ends | the same |
| gather_max | the same graph | `index_select` and `scatter_reduce` |
| sparse Adam, with the update | 2 million x 64, 65,536 Zipf(1.1) ids | `SparseAdam` |
| checked lookup, under `vmap` | 32,000 x 256, 64 x 512 ids | `embedding` |
| host layer | a sine of 256 x 256 in NumPy | an `autograd.Function` |

Prefetching is timed as a loop of matrix products, on batches of 256 KiB and of 16 MiB. PyTorch runs
that loop too, and copies from memory that was pinned beforehand.

These sizes are meant for 40 GB or more. `--fit-15gb` divides by four the indices of the backward
pass, the sizes of the first six steps, and the products in the prefetching loop.

With `--small` it also runs on a CPU, where the kernel is interpreted. That shows that the command
works; its timings mean nothing.
"""

import argparse
import contextlib
import functools
import importlib.util
import io
import itertools
import os
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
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
# As shares of `--minutes`: when the tests are stopped, and when the last measurement may start.
TESTS_END, LAST_START = 0.45, 0.9
# pytest starts no test this close to the end, so that it can still write its results.
SECONDS_FOR_A_TEST = 30

# Each group runs in a process of its own, so that a crash in the kernel loses no other result.
# The values are pytest's `-k` expressions. A test's first parameter is its implementation.
TEST_GROUPS = {"xla": "[xla", "gpu": "[gpu", "other": "not [xla and not [gpu"}


def run_test_group(name, selection, sizes, deadline):
    """Returns a row for each selected test, and a last row for the process that ran them."""
    print(f"testing: {name}", flush=True)
    seconds = max(deadline - time.monotonic(), SECONDS_FOR_A_TEST + 1)
    with tempfile.TemporaryDirectory() as folder:
        results, log = Path(folder, "results.xml"), Path(folder, "log")
        command = [sys.executable, "-m", "pytest", "tests/test_gpu_hardware.py", "-k", selection]
        command += ["-v", "-p", "pytest_timeout", "-p", "no:cacheprovider", f"--junitxml={results}"]
        command += [f"--session-timeout={seconds - SECONDS_FOR_A_TEST}"]
        # A warning from any other plugin that happens to be installed would fail the tests.
        settings = {"JAXLAYERS_GPU_TEST_SIZES": sizes, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        with log.open("w") as output:
            try:
                code = subprocess.run(
                    command,
                    cwd=ROOT,
                    env=os.environ | settings,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    timeout=seconds,
                ).returncode
            except subprocess.TimeoutExpired:
                code = None
        print(log.read_text(errors="replace"), flush=True)
        cases = ElementTree.parse(results).iter("testcase") if results.exists() else []
    rows = []
    for case in cases:
        event = next(iter(case), ElementTree.Element("passed"))
        why = event.get("message", "").strip().partition("\n")[0]
        rows.append({"test": case.get("name"), "outcome": event.tag, "why": why})
    why = f"exit status {code}"
    if code != 0 and time.monotonic() > deadline - SECONDS_FOR_A_TEST:
        why += "; out of time, so raise --minutes"
    outcome = "passed" if code == 0 else "failure"
    return [*rows, {"test": f"the process for {name}", "outcome": outcome, "why": why}]


def run_tests(args, deadline):
    """Returns the rows of all tests, and whether the kernel ran and passed."""
    sizes = "small" if args.small else "15gb" if args.fit_15gb else "full"
    groups = {"all": ""} if args.small else TEST_GROUPS
    # Most of the time goes into compiling, so the groups run at once where memory allows it.
    with ThreadPoolExecutor(len(groups) if sizes == "full" else 1) as pool:
        run = functools.partial(run_test_group, sizes=sizes, deadline=deadline)
        results = list(pool.map(run, groups, groups.values()))
    kernel_passed = any(
        process["outcome"] == row["outcome"] == "passed" and "[gpu" in row["test"]
        for *tests, process in results
        for row in tests
    )
    return list(itertools.chain(*results)), kernel_passed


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
        torch.set_float32_matmul_precision("high")  # This is JAX's default on a GPU.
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


def plan(small, divisor, absent, skipped):
    """Yields each measurement's table, name and call.

    Measurements in a second dtype come last, so they are the first to be lost if time runs out.
    """
    torch = None if absent["torch"] else importlib.import_module("torch")
    ours = tuple(name for name in gpu_reindex.OURS if not absent.get(name))
    peers = [name for name in gpu_reindex.PEERS if not absent.get(name)]
    bandwidth = gpu_reindex.copy_bandwidth(small)
    yield "Copy bandwidth", "copy", lambda: [{"GB a second, read plus written": bandwidth / 1e9}]
    for rows, depth in [(4, 1)] if small else [(64, 32), (4096, 128 // divisor)]:
        feeds = functools.partial(time_prefetch, rows, depth, torch, small)
        yield "Prefetching (goal: 1.05 times as long at most)", f"batches of {rows} rows", feeds

    for turn, dtype in enumerate(["bfloat16"] if small else ["bfloat16", "float32"]):
        for name in ["tokens"] if small else WORKLOADS:
            contenders = [*ours, *peers]
            if why := "gpu" in ours and gpu_reindex.declined(name, dtype, small, divisor):
                skipped.append({"what": f"gpu on {name}, {dtype}", "why": why})
                contenders.remove("gpu")
            options = contenders, bandwidth, small, divisor
            call = functools.partial(gpu_reindex.measure, name, dtype, *options)
            yield "Backward pass", f"{name}, {dtype}", call
        for name, (_, dtypes) in gpu_steps.STEPS.items():
            # `--small` runs every implementation on one step, and the one that compiles fastest on
            # the other steps.
            implementations = ("atomic",) if small and name != "bag" else ours
            for step_dtype in dtypes[turn : turn + 1]:
                setting = gpu_steps.Setting(step_dtype, implementations, torch, small, divisor)
                call = functools.partial(gpu_steps.measure, name, setting)
                yield "Steps", f"{name} step, {step_dtype}", call


def run_benchmarks(args, absent, deadline, tables):
    """Fills `tables` as it goes, and returns the names of the measurements that failed."""
    skipped, failed = [{"what": what, "why": why} for what, why in absent.items() if why], []
    tables["Not timed"] = skipped
    divisor = gpu_reindex.DIVISOR_FOR_15_GB if args.fit_15gb else 1
    tables["Sizes"] = [{"small": args.small, "large sizes divided by": divisor}]
    for table, name, measure in plan(args.small, divisor, absent, skipped):
        if time.monotonic() > deadline:
            skipped.append({"what": name, "why": "out of time, so raise --minutes"})
            continue
        if args.json:  # A crash or a kill during this measurement then loses no earlier one.
            with contextlib.redirect_stdout(io.StringIO()):
                report(tables, args.json)
        print(f"timing {name}", flush=True)
        try:
            tables.setdefault(table, []).extend(measure())
        except Exception as error:  # Time on a GPU is scarce, so the other measurements still run.
            traceback.print_exc()
            skipped.append({"what": name, "why": repr(error)[:200]})
            failed.append(name)
    tables["Backward pass against its goals"] = gpu_reindex.against_goals(
        tables.get("Backward pass", [])
    )
    return failed


def report(tables, path):
    harness.report({name: rows for name, rows in tables.items() if rows}, path)


def parse_arguments():
    """Returns the options. It exits with the reason if the tests or the benchmarks cannot run."""
    parser = harness.argument_parser(__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--fit-15gb", action="store_true", help="sizes for a T4 or an L4")
    parser.add_argument("--minutes", type=float, default=8, help="the time limit (default: 8)")
    args = parser.parse_args()
    if not args.minutes >= 2:
        parser.error(f"--minutes must be 2 or more, got {args.minutes}")
    if not all(map(importlib.util.find_spec, ["pytest", "pytest_timeout", "hypothesis"])):
        parser.error("the tests need `pip install pytest pytest-timeout hypothesis`")

    # JAX reads these variables when it first uses a device. The tests' processes and PyTorch need
    # memory on the same GPU, and with `--small` nearly all the time would go into LLVM's passes.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if args.small:
        quick = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
        os.environ.setdefault("XLA_FLAGS", f"{quick} --xla_cpu_parallel_codegen_split_count=1")
    if not (jax.default_backend() == "gpu" or args.small):
        parser.error(f"JAX sees no GPU, only {jax.devices()[0]}; --small runs without one")
    return args


def main():
    start, args = time.monotonic(), parse_arguments()
    tests, kernel_passed = run_tests(args, start + 60 * args.minutes * TESTS_END)
    failed = [row["test"] for row in tests if row["outcome"] not in ("passed", "skipped")]
    tables = {"Tests": tests}
    try:
        with interpreter.running("gpu", by="numpy") as why_not:
            unproven = None if kernel_passed else "it did not pass its tests"
            absent = {"gpu": why_not or unproven, "torch": gpu_reindex.why_no_torch()}
            failed += run_benchmarks(args, absent, start + 60 * args.minutes * LAST_START, tables)
    finally:
        report(tables, args.json)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
