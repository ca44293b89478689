"""The native kernel at sizes that reach each of its strategies. `stress.cc` tests it from C++."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlayers as jl
from jaxlayers.reindex.backends import cpu
from tests.reference import assert_is_sum, normal, uniform_ids
from tests.subprocesses import run_python

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU as the default")

# Segments, width and count.
SHAPES = {
    "streamed": (50, 40, 500),
    "streamed in pieces": (8, 128, 20_000),
    "narrow": (40_000, 4, 400_000),
    "sorted": (5000, 70, 30_000),
    "wide": (70, 2500, 1200),
}


def skewed(name, dtype):
    segments, width, count = SHAPES[name]
    ids = np.random.default_rng(0).zipf(1.2, count) % (segments + 2) - 1
    return normal((count, width), dtype), ids, segments


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", SHAPES)
def test_each_strategy(name, dtype):
    args = skewed(name, dtype)
    assert_is_sum(jl.segment_sum(*args, mode="fill", implementation="cpu"), *args)


def test_a_long_sum_does_not_stall():
    # Added one by one in float32, ones stop at 2**24.
    count = 2**24 + 2**22
    ones, ids = jnp.ones(count, jnp.bfloat16), jnp.zeros(count, jnp.int32)
    assert float(jl.segment_sum(ones, ids, 1, implementation="cpu")[0]) == count


def test_subnormals_survive_on_every_thread():
    data, ids = np.full((2**15, 64), 2.0**-149, np.float32), np.arange(2**15) % 2
    sums = jl.segment_sum(data, ids, 2, implementation="cpu")
    np.testing.assert_array_equal(np.asarray(sums).view(np.int32), 2**14)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
def test_one_core_and_two_give_the_same_bits():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    code = """
        import hashlib, os, sys
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
        import jax, jaxlayers as jl
        from tests.reindex.backends.test_cpu import SHAPES, skewed
        for name in SHAPES:
            args = skewed(name, "float32")
            for implementation in ("cpu", "xla"):
                sums = jl.segment_sum(*args, mode="fill", implementation=implementation)
                print(hashlib.sha256(sums.tobytes()).hexdigest())
        data, ids, segments = skewed("narrow", "float32")
        shares = jl.segment_softmax(data, ids, segments, mode="fill")
        # A small lookup's gradient is left to XLA's scatter, which must add in a fixed order.
        table = jax.numpy.zeros((3 * len(ids), 4))
        _, pull_back = jax.vjp(lambda x: jl.batch_reindex(x, ids, mode="fill"), table)
        for result in (shares, *pull_back(data)):
            print(hashlib.sha256(result.tobytes()).hexdigest())
    """
    one, two = (run_python(code, cores).stdout.split() for cores in (1, 2))
    assert len(one) == 2 * len(SHAPES) + 2
    assert one == two


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_table_reaches_the_kernel_with_no_copy(dtype):
    x, ids = jax.ShapeDtypeStruct((100_000, 64), dtype), np.zeros((8, 5), np.int32)
    for function in (jl.gather_sum, lambda x, ids: jl.gather_dot(x, ids, x, ids)):
        memory = jax.jit(function).lower(x, ids).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 100_000


@pytest.mark.parametrize("size", [1, 2047, 2048, 2**22, 2**31 - 2])
def test_the_order_of_few_keys_among_many_rows(size):
    assert cpu.unavailable() is None
    keys = np.resize(np.int32([size, *uniform_ids(99, 0, size)]), 300)
    np.testing.assert_array_equal(cpu.sort_order(keys, size), np.argsort(keys, kind="stable"))
