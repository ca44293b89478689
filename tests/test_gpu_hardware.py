"""Tests that need a real GPU. `python -m benchmarks.gpu` runs them.

JAXLAYERS_GPU_TEST_SIZES is "full" (the default), "15gb" or "small". With "small" there are few
cases and they also run on a CPU, with the kernel in Pallas's interpreter. That checks the tests
themselves.
"""

import functools
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlayers as jl
from benchmarks import workloads
from benchmarks.gpu_reindex import DIVISOR_FOR_15_GB, workload
from jaxlayers.reindex.backends import BACKENDS, gpu
from tests import gpu_digests, reference
from tests.reindex.backends import interpreter
from tests.subprocesses import run_python

SIZES = os.environ.get("JAXLAYERS_GPU_TEST_SIZES", "full")
SMALL, DIVISOR = SIZES == "small", DIVISOR_FOR_15_GB if SIZES == "15gb" else 1
ON_GPU = jax.default_backend() == "gpu"

pytestmark = [
    pytest.mark.skipif(not (ON_GPU or SMALL), reason="needs a GPU"),
    # These tests must also run from a checkout whose C++ has not been built.
    pytest.mark.filterwarnings("ignore:Running the slower:RuntimeWarning"),
]


def cases(*values):
    return values[:1] if SMALL else values


# The prefetcher sends batches of up to 2 MiB in groups, and larger ones singly. These cover both.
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
        # The batch is read last, so that a later transfer has had time to overwrite it.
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


# The kernel comes last, because a bad memory access in it would fail every later test too.
@pytest.fixture(scope="module", params=["xla", "atomic", "gpu"])
def implementation(request):
    with interpreter.running(request.param) as why_not:
        if why_not:
            pytest.skip(f"no GPU kernel: {why_not}")
        yield request.param


def skip_if_small(implementation):
    if SMALL and implementation != "xla":
        pytest.skip("at small sizes, one implementation is enough to check this test")


def skip_unless_deterministic(implementation):
    if not BACKENDS[implementation].deterministic:
        pytest.skip(f"{implementation!r} does not promise the same bits")


def backward(implementation, size):
    gather = functools.partial(jl.batch_reindex, mode="fill", implementation=implementation)
    return workloads.backward(gather, size)


def assert_exact(implementation, size, width, ids, dtype):
    """Sums small whole numbers, which is exact in any order, and compares with an integer sum."""
    why = gpu.why_declined((1, len(ids), 1, width), dtype, len(ids), size)
    if implementation == "gpu" and why:
        pytest.skip(f"the kernel declines: {why}")

    @jax.jit
    def problem(ids):
        values = jax.random.randint(jax.random.key(0), (len(ids), width), -7, 9, jnp.int8)
        expected = jax.ops.segment_sum(values.astype(jnp.int32), ids, size).astype(dtype)
        return jnp.where((ids >= 0)[:, None], values.astype(dtype), jnp.nan), expected

    cotangent, expected = problem(ids)
    sums = backward(implementation, size)(cotangent, ids)
    assert jnp.array_equal(sums, expected)


@pytest.mark.parametrize("name", cases(*workloads.WORKLOADS))
def test_every_row_is_summed_once(implementation, name):
    assert_exact(implementation, *workload(name, SMALL, DIVISOR), jnp.bfloat16)


@pytest.mark.parametrize(
    ("width", "dtype"),
    cases((3, "float32"), (67, "float16"), (1000, "bfloat16"), (512, "float32"), (40, "float64")),
)
def test_other_widths_and_dtypes_with_padding_and_empty_segments(implementation, width, dtype):
    skip_if_small(implementation)
    count, size = (40, 9) if SMALL else (30_001, 9_000)
    ids = np.random.default_rng(0).zipf(1.2, count) % size - 2
    with jax.enable_x64(dtype == "float64"):
        assert_exact(implementation, size, width, ids.astype(np.int32), dtype)


@pytest.mark.skipif(SIZES != "full", reason="needs more memory than these sizes allow")
def test_more_than_2_to_the_31_elements(implementation):
    count, width = 2**21 + 8, 1024
    # Only the rows beyond 2**31 elements are not zero.
    cotangent = jnp.pad(jnp.ones((8, width), jnp.bfloat16), ((count - 8, 0), (0, 0)))
    sums = backward(implementation, 4)(cotangent, np.arange(count, dtype=np.int32) % 4)
    np.testing.assert_array_equal(reference.widen(sums), 2)


@pytest.mark.parametrize("dtype", cases("bfloat16", "float32"))
def test_100_runs_give_the_same_accurate_bits(implementation, dtype):
    skip_unless_deterministic(implementation)
    skip_if_small(implementation)
    size, width, ids = workload("tokens", SMALL, DIVISOR)
    ids = jnp.asarray(ids)
    cotangent = jax.random.normal(jax.random.key(0), (len(ids), width), dtype)
    function = backward(implementation, size)
    first = function(cotangent, ids)
    for _ in range(2 if SMALL else 99):
        assert jnp.array_equal(function(cotangent, ids).view(jnp.uint16), first.view(jnp.uint16))
    # NumPy's sum is slow, so it checks only every 32nd column.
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
    # Sources and targets are both skewed, and -1 marks padding.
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
    skip_unless_deterministic(implementation)
    skip_if_small(implementation)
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


def test_messages_and_maxima_and_their_gradients_are_exact(implementation):
    skip_if_small(implementation)
    # At full size, message_sum needs many batches, of which the last is padded.
    nodes, count, width = (5, 12, 2) if SMALL else (5_000, 200_001, 32)
    rng = np.random.default_rng(0)
    senders, receivers = (rng.zipf(1.2, (2, count)) % nodes).astype(np.int32)
    x, cotangent = rng.integers(-3, 4, (2, nodes, width)).astype(np.float32)

    @jax.jit
    def ours(x, cotangent, senders, receivers):
        edges, options = (
            jl.Edges(senders, receivers, nodes, nodes),
            {"implementation": implementation},
        )
        layers = (
            lambda x: jl.message_sum(lambda a, b, _: a * b, edges, x, x, **options),
            lambda x: jl.gather_max(x, edges, **options),
        )
        return [(out, *pull(cotangent)) for out, pull in (jax.vjp(f, x) for f in layers)]

    (sums, sum_gradient), (maxima, max_gradient) = ours(x, cotangent, senders, receivers)
    add = functools.partial(reference.segment_sum, num_segments=nodes)
    sent, received, returned = x[senders], x[receivers], cotangent[receivers]
    np.testing.assert_array_equal(sums, add(sent * received, receivers))
    exact = add(returned * received, senders) + add(returned * sent, receivers)
    np.testing.assert_array_equal(sum_gradient, exact)

    exact = np.full_like(x, -np.inf)
    np.maximum.at(exact, receivers, sent)
    np.testing.assert_array_equal(maxima, exact)
    # Ties share the gradient. The shares are fractions, so their sum is rounded.
    ties = sent == exact[receivers]
    shares = ties * returned / add(1.0 * ties, receivers)[receivers]
    assert (
        abs(np.asarray(max_gradient) - add(shares, senders)) <= 1e-3 * add(abs(shares), senders)
    ).all()


@pytest.fixture(scope="module")
def digests_of_two_processes(implementation):
    skip_unless_deterministic(implementation)
    skip_if_small(implementation)
    code = f"""
        import json
        from tests.gpu_digests import digests
        print(json.dumps(digests({implementation!r}, {SMALL})))
    """
    # With a persistent cache, one process would reuse the choices of the other's autotuning.
    env = {"JAX_ENABLE_COMPILATION_CACHE": "false", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    # Optax relies on implicit promotion.
    promotion = jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow")
    with ThreadPoolExecutor(1) as pool, promotion[0], promotion[1]:
        other = pool.submit(run_python, code, env=env, timeout=280)
        own = gpu_digests.digests(implementation, SMALL)
        return own, json.loads(other.result().stdout.splitlines()[-1])


@pytest.mark.parametrize(
    "name", ["segment_sum", "gather_sum", "gather_dot", "message_sum", "norms"]
)
def test_two_processes_give_the_same_bits(digests_of_two_processes, name):
    own, other = digests_of_two_processes
    if ON_GPU and name == "norms" and own[name] != other[name]:
        pytest.xfail("the norms differ between two processes, which docs/sparse.md allows on a GPU")
    assert own[name] == other[name]


@pytest.mark.usefixtures("default_promotion")
def test_sparse_steps_equal_dense_ones_and_leave_other_rows_alone(implementation):
    skip_if_small(implementation)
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
