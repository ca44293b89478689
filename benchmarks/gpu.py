"""Runs the GPU tests and the GPU benchmarks, within eight minutes and with no network.

The backward pass is timed on the reindexing workloads at 16 times the indices, in bursts of ten
calls, beside `jnp.take`'s gradient (an atomic scatter), the same under XLA's determinism flag, and
PyTorch's embedding backward. The error is the relative L2 distance from a float64 sum. The share of
bandwidth counts one read of the cotangent and one write of the result, against an elementwise pass
over 1 GiB. Prefetching is timed as a loop of matrix products on 16 MiB batches.

With `--small` it also runs on a CPU, with the kernel in Pallas's interpreter. That shows that the
command works; its timings mean nothing.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np

import jaxlayers as jl
from benchmarks import gpu_reindex, harness
from benchmarks.workloads import WORKLOADS
from tests.reindex import interpreter

ROOT = Path(__file__).parent.parent
# The tests are stopped after the first, and no workload starts after the second.
TEST_SECONDS, LAST_START_SECONDS = 260, 440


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


def time_prefetch(small):
    """Returns how long a step takes for each way to feed it."""
    rows, width, steps = (8, 16, 4) if small else (4096, 1024, 60)
    rng = np.random.default_rng(0)
    on_host = [rng.standard_normal((rows, width), np.float32) for _ in range(4)]
    on_device = jax.device_put(on_host)
    weights = jnp.eye(width)

    @jax.jit
    def step(total, weights, x):
        x = jax.lax.fori_loop(0, 2 if small else 256, lambda _, x: jnp.tanh(x @ weights), x)
        return total + x.sum()

    def train(batches):
        total = jnp.float32(0)
        for batch in itertools.islice(batches, steps):
            total = step(total, weights, batch)
        return total

    def prefetched():
        with jl.prefetch_to_device(itertools.cycle(on_host)) as batches:
            return train(batches)

    feeds = {
        "from the device": lambda: train(itertools.cycle(on_device)),
        "prefetch_to_device": prefetched,
        "device_put in the loop": lambda: train(map(jax.device_put, itertools.cycle(on_host))),
    }
    seconds = harness.interleave(feeds, 3)
    return [
        {"feed": name, "ms a step": 1e3 * s / steps, "ratio": s / seconds["from the device"]}
        for name, s in seconds.items()
    ]


def time_reindex(small, absent, deadline, tables):
    """Fills `tables` as it goes, so that an error loses none of the figures before it."""
    bandwidth = gpu_reindex.copy_bandwidth(small)
    tables["Copy bandwidth"] = [{"GB a second, read plus written": bandwidth / 1e9}]
    rows = tables["Backward pass"] = []
    skipped = tables["Not timed"] = [
        {"what": what, "why": why} for what, why in absent.items() if why
    ]
    present = [c for c in (*gpu_reindex.OURS, *gpu_reindex.PEERS) if not absent.get(c)]
    for dtype, name in itertools.product(["bfloat16", "float32"], WORKLOADS):
        if time.monotonic() > deadline:
            skipped.append({"what": f"{name}, {dtype}", "why": "out of time"})
            continue
        print(f"timing {name}, {dtype}", flush=True)
        contenders = list(present)
        if "gpu" in contenders and (why := gpu_reindex.declined(name, dtype, small)):
            skipped.append({"what": f"gpu on {name}, {dtype}", "why": why})
            contenders.remove("gpu")
        rows += gpu_reindex.measure(name, dtype, contenders, bandwidth, small)
    tables["Backward pass against its targets"] = gpu_reindex.against_targets(rows)


def main():
    parser = harness.argument_parser(__doc__)
    args = parser.parse_args()
    deadline = time.monotonic() + LAST_START_SECONDS
    # The tests' process and PyTorch need memory on the same GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    on_gpu = jax.default_backend() == "gpu"
    if not (on_gpu or args.small):
        parser.error(f"JAX sees no GPU, only {jax.devices()[0]}; --small runs without one")

    tests = run_tests(args.small)
    kernel_outcomes = {row["outcome"] for row in tests if "[gpu" in row["test"]} - {"skipped"}
    tables = {"Tests": tests}
    try:
        tables["Prefetching (target: a ratio of 1.05 at most)"] = time_prefetch(args.small)
        with interpreter.running("gpu") as why_not:
            unproven = None if kernel_outcomes == {"passed"} else "it did not pass its tests"
            absent = {"gpu": why_not or unproven, "torch": gpu_reindex.why_no_torch()}
            time_reindex(args.small, absent, deadline, tables)
    finally:
        harness.report({name: rows for name, rows in tables.items() if rows}, args.json)
    if failed := [row["test"] for row in tests if row["outcome"] not in ("passed", "skipped")]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
