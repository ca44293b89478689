"""What only a real GPU can show. `python -m benchmarks.gpu` runs these tests.

With JAXLAYERS_SMALL_GPU_TESTS=1 they use small sizes and also run on a CPU, with the kernel in
Pallas's interpreter, so that the tests themselves are known to work.
"""

import functools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlayers as jl
from benchmarks import workloads
from benchmarks.gpu_reindex import workload
from jaxlayers.reindex.backends import gpu
from tests import reference
from tests.reindex import interpreter

SMALL = bool(os.environ.get("JAXLAYERS_SMALL_GPU_TESTS"))
ON_GPU = jax.default_backend() == "gpu"

pytestmark = pytest.mark.skipif(not (ON_GPU or SMALL), reason="needs a GPU")


def test_prefetched_batches_arrive_intact_behind_a_slow_step():
    count, size, delay = (6, 64, 2) if SMALL else (60, 2**22, 200)
    checksums = []

    def refill_one_buffer():
        rng, buffer = np.random.default_rng(0), np.empty(size, np.uint32)
        for _ in range(count):
            buffer[:] = rng.integers(0, 2**32, size, np.uint32)
            checksums.append(buffer.sum(dtype=np.uint32))
            yield buffer

    @jax.jit
    def step(x, batch):
        x = jax.lax.fori_loop(0, delay, lambda _, x: jnp.tanh(x @ x), x)
        # The batch is read last, when the transfers behind it have had time to do harm.
        x, batch = jax.lax.optimization_barrier((x, batch))
        return x, batch.sum()

    x, seen = jnp.eye(8 if SMALL else 2048), []
    with jl.prefetch_to_device(refill_one_buffer()) as batches:
        for batch in batches:
            assert batch.devices() == {jax.devices()[0]}
            x, checksum = step(x, batch)
            seen.append(checksum)
    assert len(seen) == count
    np.testing.assert_array_equal(seen, checksums)


def test_memory_loss_calls_back_once_a_step_with_that_steps_values():
    calls = []

    def squared_error(x, target):
        calls.append(None)
        return ((x - target) ** 2).sum(), (2 * (x - target), None)

    @jax.jit
    def step(x, target):
        loss, gradient = jax.value_and_grad(functools.partial(jl.memory_loss, squared_error))(
            x, target
        )
        return x - gradient / 4, loss

    target = reference.normal((8, 4) if SMALL else (1024, 1024))
    x, losses = jnp.zeros_like(target), []
    for _ in range(8):
        x, loss = step(x, target)
        losses.append(loss)
    # Each step halves the distance.
    np.testing.assert_allclose(x, target * (1 - 2.0**-8), rtol=1e-5)
    np.testing.assert_allclose(losses, (target**2).sum() / 4.0 ** np.arange(8), rtol=1e-3)
    assert len(calls) == 8


def test_an_error_in_memory_loss_reaches_the_caller_and_the_next_step_works():
    def only_positive(x):
        if x.min() <= 0:
            raise ValueError("not positive")
        return x.sum(), np.ones_like(x)

    step = jax.jit(functools.partial(jl.memory_loss, only_positive))
    with pytest.raises(Exception, match="not positive"):
        step(jnp.zeros(3)).block_until_ready()
    assert step(jnp.ones(3)) == 3


@pytest.mark.usefixtures("default_promotion")
@pytest.mark.filterwarnings("ignore:Running the slower")  # On a CPU with no C++ build.
def test_the_demo_learns_the_digits(capsys):
    for module in ("matplotlib", "scipy", "sklearn", "tqdm"):
        pytest.importorskip(module)
    from jaxlayers import demo

    demo.main(["--steps", "200"] if SMALL else [])
    assert float(re.search(r"([\d.]+)% after", capsys.readouterr().out)[1]) >= (90 if SMALL else 96)


# The kernel comes last: a fault in it would fail every later test of this process.
@pytest.fixture(scope="module", params=["xla", "gpu"])
def implementation(request):
    with interpreter.running(request.param) as why_not:
        if why_not:
            pytest.skip(f"no GPU kernel: {why_not}")
        yield request.param


def backward(implementation, size):
    gather = functools.partial(jl.batch_reindex, mode="fill", implementation=implementation)
    return workloads.backward(gather, size)


def assert_exact(implementation, size, width, ids, dtype):
    """Small whole numbers sum exactly, and XLA's integer scatter gives the answer in any order."""
    why = gpu.why_declined((1, len(ids), 1, width), dtype, len(ids), size)
    if implementation == "gpu" and why:
        pytest.skip(f"the kernel declines: {why}")
    values = jax.random.randint(jax.random.key(0), (len(ids), width), -7, 9, jnp.int8)
    kept = (ids >= 0)[:, None]
    expected = jax.ops.segment_sum(values.astype(jnp.int32), ids, size).astype(dtype)
    cotangent = jnp.where(kept, values.astype(dtype), jnp.nan)
    assert jnp.array_equal(backward(implementation, size)(cotangent, ids), expected)


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_every_row_is_summed_once(implementation, name):
    assert_exact(implementation, *workload(name, SMALL), jnp.bfloat16)


@pytest.mark.parametrize(
    ("width", "dtype"),
    [(3, "float32"), (67, "float16"), (1000, "bfloat16"), (512, "float32"), (40, "float64")],
)
def test_other_widths_and_dtypes_with_padding_and_empty_segments(implementation, width, dtype):
    count, size = (40, 9) if SMALL else (30_001, 9_000)
    ids = np.random.default_rng(0).zipf(1.2, count) % size - 2
    with jax.enable_x64(dtype == "float64"):
        assert_exact(implementation, size, width, ids.astype(np.int32), dtype)


@pytest.mark.skipif(SMALL, reason="takes several GB")
def test_more_than_2_to_the_31_elements(implementation):
    count, width = 2**21 + 8, 1024
    # Only the rows beyond 2**31 elements are not zero.
    cotangent = jnp.pad(jnp.ones((8, width), jnp.bfloat16), ((count - 8, 0), (0, 0)))
    sums = backward(implementation, 4)(cotangent, np.arange(count, dtype=np.int32) % 4)
    np.testing.assert_array_equal(reference.widen(sums), 2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_100_runs_give_the_same_accurate_bits(implementation, dtype):
    size, width, ids = workload("tokens", SMALL)
    ids = jnp.asarray(ids)
    cotangent = jax.random.normal(jax.random.key(0), (len(ids), width), dtype)
    function = backward(implementation, size)
    first = function(cotangent, ids)
    for _ in range(2 if SMALL else 99):
        assert jnp.array_equal(function(cotangent, ids).view(jnp.uint16), first.view(jnp.uint16))
    # A few columns are enough for NumPy, which is slow at this.
    exact = reference.segment_sum(cotangent[:, ::32], ids, size)
    error = np.linalg.norm(reference.widen(first[:, ::32]) - exact) / np.linalg.norm(exact)
    assert error < (4e-3 if dtype == "bfloat16" else 1e-6)
