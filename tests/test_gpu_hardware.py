"""What only a real GPU can show. `python -m benchmarks.gpu` runs these tests.

With JAXLAYERS_SMALL_GPU_TESTS=1 they use small sizes and few cases, and also run on a CPU, with the
kernel in Pallas's interpreter, so that the tests themselves are known to work.
"""

import functools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlayers as jl
from benchmarks import workloads
from benchmarks.gpu_reindex import workload
from jaxlayers.reindex.backends import gpu
from tests import reference
from tests.reindex.backends import interpreter

SMALL = bool(os.environ.get("JAXLAYERS_SMALL_GPU_TESTS"))
ON_GPU = jax.default_backend() == "gpu"

pytestmark = pytest.mark.skipif(not (ON_GPU or SMALL), reason="needs a GPU")


def cases(*values):
    return values[:1] if SMALL else values


# Batches of up to 2 MiB are sent in groups, once their shape has proved regular.
@pytest.mark.parametrize("size", cases(64, 2**16, 2**22))
def test_prefetched_batches_arrive_intact_behind_a_slow_step(size):
    count, delay = (40, 2) if SMALL else (60, 50)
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


def test_host_call_runs_both_ways_between_layers_and_survives_an_error():
    def logarithm(x):
        if x.min() <= 0:
            raise ValueError("not positive")
        return np.log(x)

    @jax.jit
    @jax.value_and_grad
    def step(x):
        return jl.host_call(logarithm, x * x - 1, out_like=x, vjp=np.divide).mean()

    with pytest.raises(Exception, match="not positive"):
        jax.block_until_ready(step(jnp.zeros(3)))
    x = 2 + np.abs(reference.normal((4, 4) if SMALL else (1024, 1024)))
    loss, gradient = step(x)
    np.testing.assert_allclose(loss, np.log(x * x - 1).mean(dtype=float), rtol=1e-4)
    np.testing.assert_allclose(gradient, 2 * x / (x * x - 1) / x.size, rtol=1e-4)


@pytest.mark.parametrize("mapped", cases(True, False))
def test_raise_names_the_bad_index_and_the_next_step_works(mapped):
    table, ids = jnp.arange(5.0), np.int32([[0, 4], [3, 3]])
    lookup = functools.partial(jl.batch_reindex, mode="raise")
    step = jax.jit(jax.vmap(lookup, (None, 0)) if mapped else lookup)
    np.testing.assert_array_equal(step(table, ids), ids)
    with pytest.raises(Exception, match=r"is 5, outside \[0, 5\)"):
        step(table, ids + 1).block_until_ready()
    np.testing.assert_array_equal(step(table, ids), ids)


@pytest.mark.usefixtures("default_promotion")
@pytest.mark.skipif(SMALL, reason="on a CPU, test_demo.py does this")
def test_the_demo_learns_the_digits(capsys):
    for module in ("matplotlib", "scipy", "sklearn", "tqdm"):
        pytest.importorskip(module)
    from jaxlayers import demo

    demo.main([])
    assert float(re.search(r"([\d.]+)% after", capsys.readouterr().out)[1]) >= 96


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


@pytest.mark.parametrize("name", cases(*workloads.WORKLOADS))
def test_every_row_is_summed_once(implementation, name):
    assert_exact(implementation, *workload(name, SMALL), jnp.bfloat16)


@pytest.mark.parametrize(
    ("width", "dtype"),
    cases((3, "float32"), (67, "float16"), (1000, "bfloat16"), (512, "float32"), (40, "float64")),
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


@pytest.mark.parametrize("dtype", cases("bfloat16", "float32"))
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


@pytest.mark.parametrize(
    ("form", "heads", "width", "dtype"),
    cases(
        ("Edges", 4, 16, "bfloat16"),
        ("raw ids", 3, 50, "float32"),
        ("raw ids", 16, 64, "float16"),
        ("bags", 1, 128, "bfloat16"),
    ),
)
def test_fused_sums_and_their_gradients_are_exact(implementation, form, heads, width, dtype):
    rows, segments, each = (5, 4, 3) if SMALL else (3_000, 2_000, 50)
    rng = np.random.default_rng(0)
    # Both ends are skewed, and -1 pads.
    sources, targets = (rng.zipf(1.2, (segments, each)) % n - 1 for n in (rows, segments))
    if form == "bags":
        targets = np.indices(targets.shape)[0]
    shapes = (rows, heads, width), (segments, each, heads), (segments, heads, width)
    x, weights, cotangent = (rng.integers(-3, 4, shape, np.int32) for shape in shapes)

    @jax.jit
    def ours(sources, targets, x, weights, cotangent):
        entries = [sources] if form == "bags" else [sources, targets, segments]
        if form == "Edges":
            entries = [jl.Edges(sources, targets, rows, segments)]
        layer = functools.partial(jl.gather_sum, mode="fill", implementation=implementation)
        out, pull_back = jax.vjp(lambda x, w: layer(x, *entries, weights=w), x, weights)
        return out, *pull_back(cotangent)

    @jax.jit
    def in_integers(sources, targets, x, weights, cotangent):
        kept = ((sources >= 0) & (targets >= 0))[..., None, None]
        sent, returned = jnp.where(kept, x[sources], 0), jnp.where(kept, cotangent[targets], 0)
        return (
            jnp.zeros_like(cotangent).at[targets].add(weights[..., None] * sent),
            jnp.zeros_like(x).at[sources].add(weights[..., None] * returned),
            (sent * returned).sum(-1),
        )

    results = ours(sources, targets, *(a.astype(dtype) for a in (x, weights, cotangent)))
    expected = in_integers(sources, targets, x, weights, cotangent)
    for actual, exact in zip(results, expected, strict=True):
        np.testing.assert_array_equal(reference.widen(actual), reference.widen(exact.astype(dtype)))


def test_attention_gives_the_same_accurate_bits_in_every_run(implementation):
    if SMALL and implementation == "gpu":
        pytest.skip("its many kernels are slow to interpret")
    nodes, count = (5, 12) if SMALL else (5_000, 200_000)
    senders, receivers = np.random.default_rng(0).zipf(1.2, (2, count)) % nodes
    x = reference.normal((nodes, 4, 16)) / 2

    @jax.jit
    def layer(x, senders, receivers):
        options = {"implementation": implementation}
        logits = jl.gather_dot(x, senders, x, receivers, **options)
        shares = jl.segment_softmax(logits, receivers, nodes, **options)
        return jl.gather_sum(x, senders, receivers, nodes, weights=shares, **options)

    first = layer(x, senders, receivers)
    for _ in range(20):
        assert jnp.array_equal(layer(x, senders, receivers), first)
    powers = np.exp((reference.widen(x[senders]) * x[receivers]).sum(-1))
    shares = powers / reference.segment_sum(powers, receivers, nodes)[receivers]
    exact = reference.segment_sum(shares[..., None] * x[senders], receivers, nodes)
    np.testing.assert_allclose(first, exact, atol=1e-4)


@pytest.mark.usefixtures("default_promotion")
def test_sparse_steps_equal_dense_ones_and_leave_other_rows_alone(implementation):
    if SMALL and implementation == "gpu":
        pytest.skip("the interpreter has run the same sums above")
    rows, shape = (20, (3, 2)) if SMALL else (100_000, (512, 20))
    ids = np.random.default_rng(0).zipf(1.1, shape) % rows
    start = reference.normal((rows, 64))

    def train(bags, differentiate, optimizer, apply):
        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(table, state, ids):
            _, gradient = differentiate(lambda table: (bags(table, ids) ** 2).mean())(table)
            updates, state = optimizer.update(gradient, state, table)
            return apply(table, updates), state

        table = jnp.array(start)
        state = optimizer.init(table)
        for _ in range(3):
            table, state = step(table, state, ids)
        return np.asarray(table)

    sgd = optax.sgd(1.0, momentum=0.9)
    dense = train(lambda x, ids: x[ids].sum(1), jax.value_and_grad, sgd, optax.apply_updates)
    sparse = train(
        functools.partial(jl.gather_sum, implementation=implementation),
        functools.partial(jl.sparse_value_and_grad, tables=True),
        jl.lazy(sgd),
        jl.apply_updates,
    )
    np.testing.assert_array_equal((sparse != start).any(1), np.isin(np.arange(rows), ids))
    np.testing.assert_allclose(sparse, dense, atol=1e-4)
