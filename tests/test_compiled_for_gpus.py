"""Holds the counts of the programs that XLA compiles for a GPU, which need not be present.

The tests of GPUs need JAX's CUDA plugin and `nvidia-cuda-nvcc`. They skip without the plugin,
unless `JAXLAYERS_REQUIRE_CUDA_PLUGIN` is set, as it is in `.ci/run`. To see all the counts, run
`python -m benchmarks.xla_bytes --h100`.
"""

import json
import os
import re

import jax
import pytest
from jax import lax

from benchmarks import compiled
from benchmarks.compiled_steps import PLAIN, floats, ids
from jaxlayers.reindex.backends import gpu
from tests.subprocesses import run_python

# The most launches and megabytes of scratch for each step on an H100, as of JAX 0.12.1.
RECORDED = {
    "graph layer": (22, 155),
    "graph attention": (70, 514),
    "graph maximum": (31, 258),
    "messages": (486, 338),
    "sparse Adam, ids": (27, 88),
    "sparse Adam, bags": (62, 848),
}


@pytest.fixture
def plugin():
    if not compiled.has_plugin():
        assert "JAXLAYERS_REQUIRE_CUDA_PLUGIN" not in os.environ, "JAX's CUDA plugin is missing."
        pytest.skip("needs JAX's CUDA plugin")


@pytest.fixture
def count_on(plugin):
    """Gives a function that compiles a step for a GPU, once for each of some implementations."""
    # Each call has a process of its own, because Mosaic GPU keeps the first GPU it compiles for.
    code = """
        import json, sys
        from benchmarks import compiled, compiled_steps
        compiled.use_no_gpu()
        target, name, *implementations = sys.argv[1:]
        for implementation in implementations:
            step, arguments = compiled_steps.STEPS[name](implementation)
            print(json.dumps(compiled.count(compiled.compile_for(target, step, *arguments))))
    """

    def count(target, step, *implementations, **env):
        lines = run_python(code, target, step, *implementations, env=env, timeout=280).stdout
        results = [compiled.Counts(*json.loads(line)) for line in lines.splitlines()]
        for counts in results:
            assert counts.launches > 0
            assert counts.unknown_loops == counts.conditionals == 0, "The host would have to wait."
        return results

    return count


@pytest.mark.slow
@pytest.mark.parametrize("step", RECORDED)
def test_a_step_for_an_h100_never_waits_and_keeps_to_its_counts(step, count_on):
    peers = [PLAIN, "atomic"] if step.startswith("graph") else []
    ours, *others = count_on("H100", step, "xla", *peers)
    launches, megabytes = RECORDED[step]
    assert ours.launches <= launches
    assert ours.scratch <= megabytes * 1e6
    if others:
        plain, atomic = others
        assert atomic.launches <= plain.launches + 2
        assert atomic.scratch <= plain.scratch * 1.1


@pytest.mark.slow
@pytest.mark.parametrize("step", ["lookup", "lookup, bfloat16"])
def test_an_atomic_lookup_is_within_two_launches_of_plain_jax(step, count_on):
    plain, atomic = count_on("H100", step, PLAIN, "atomic")
    assert atomic.launches <= plain.launches + 2


@pytest.mark.slow
@pytest.mark.skipif(not gpu.CAN_BE_LOWERED, reason="needs a JAX that has the kernel")
@pytest.mark.parametrize(
    ("target", "architecture", "launches"), [("T4", "sm_75", 24), ("A100", "sm_80", 21)]
)
def test_the_kernel_compiles_with_no_spills(target, architecture, launches, count_on, tmp_path):
    [counts] = count_on(target, "lookup, bfloat16", "gpu", MOSAIC_GPU_DUMP_TO=str(tmp_path))
    [report] = (path.read_text() for path in tmp_path.glob("*.ptxas"))
    assert f"for '{architecture}'" in report
    assert " 0 bytes spill stores" in report
    assert counts.launches <= launches


@pytest.mark.slow
def test_one_thread_adds_a_window_from_first_to_last(plugin, tmp_path):
    code = """
        import jax
        from benchmarks import compiled, compiled_steps
        from jaxlayers import compat
        compiled.use_no_gpu()
        add = jax.jit(lambda x: compat.reduce_groups_in_order(x, 8, jax.lax.add, 0))
        compiled.compile_for("H100", add, compiled_steps.floats(2**16, 64))
    """
    flags = f"--xla_dump_to={tmp_path} --xla_dump_emitter_re=.*"
    run_python(code, env={"XLA_FLAGS": flags}, timeout=280)
    [ptx] = (path.read_text() for path in tmp_path.glob("*.ptx"))
    assert not re.search(r"\b(shfl|atom|red|bar)\.", ptx), "Threads share a window."
    # A sum in order is a chain, in which no addition reads two results of earlier additions.
    additions = re.findall(r"add\.rn\.f32\s+(%\w+), (\S+), (\S+);", ptx)
    results = {result for result, _, _ in additions}
    assert len(additions) >= 7
    assert not any(set(operands) <= results for _, *operands in additions)


def test_loops_count_by_their_trips_and_those_of_unknown_length_apart():
    def count(function):
        return compiled.count(compiled.compile_for("cpu", jax.jit(function), floats(9999), ids()))

    def repeat(trips, x):
        return lax.fori_loop(0, trips, lambda _, x: lax.sort(lax.sin(x)), x)

    ten, twenty = count(lambda x, _: repeat(10, x)), count(lambda x, _: repeat(20, x))
    per_trip = (twenty.launches - ten.launches) // 10
    assert per_trip >= 2
    assert twenty.written - ten.written >= 10 * 2 * 9999 * 4
    assert ten.unknown_loops == ten.launches_per_trip == ten.conditionals == 0

    unknown = count(lambda x, n: repeat(n, x))
    assert unknown.unknown_loops == 1
    assert unknown.launches_per_trip >= per_trip
    assert unknown.written < 2 * 9999 * 4

    branching = count(lambda x, n: lax.cond(n > 0, lambda: repeat(20, x), lambda: repeat(10, x)))
    assert branching.conditionals == 1
    assert twenty.launches - per_trip < branching.launches < twenty.launches + ten.launches
