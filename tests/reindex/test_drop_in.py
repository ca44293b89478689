"""Calls that are written for jnp.take and jax.ops.segment_sum."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxlayers as jl
from tests import reference
from tests.reference import assert_close, normal, uniform_ids

X, IDS = normal((5, 3)), np.int32([4, 0, 4, 2, 0])


@pytest.mark.parametrize(
    "arguments",
    [
        (1, None, "clip"),
        (None, None, "wrap"),
        (0, None, "wrap", True, True),
        (-1, None, "fill", False, False, 7),
    ],
)
def test_the_arguments_of_take(arguments):
    ids = np.int32([[0, 17], [2, 2]])
    for take in (jl.batch_reindex, jax.jit(jl.batch_reindex, static_argnums=range(2, 8))):
        np.testing.assert_array_equal(take(X, ids, *arguments), jnp.take(X, ids, *arguments))


@pytest.mark.parametrize(
    "ids", [np.int8([-128, 127]), np.uint32([2**32 - 1]), np.int64([-(2**40), 2**40])]
)
def test_wrapping_loses_no_bits(ids):
    wrapped = jl.batch_reindex(jnp.arange(300), ids, mode="wrap")
    assert wrapped.tolist() == [i % 300 for i in ids.tolist()]


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        (None, True, True),
        (jnp.int32(7),),
        (3, True, False, 2, "drop"),
        (3, False, True, None, "clip"),
        (5, False, False, None, jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS),
    ],
)
def test_the_arguments_of_segment_sum_and_false_hints(arguments):
    truthful = [False if a is True else a for a in arguments]
    assert_close(jl.segment_sum(X, IDS, *arguments), jax.ops.segment_sum(X, IDS, *truthful))


def test_a_broken_promise_reads_and_writes_nothing():
    ids, options = [2**31 - 1, -(2**31), 1], {"mode": "promise_in_bounds"}
    np.testing.assert_array_equal(
        jl.batch_reindex(X[:, 0], ids, **options), [np.nan, np.nan, X[1, 0]]
    )
    assert jl.segment_sum(jnp.ones(3), ids, 2, **options).tolist() == [0, 1]


def test_the_number_of_segments_needs_known_ids():
    assert jl.segment_sum(jnp.ones((0, 2)), []).shape == (0, 2)
    with pytest.raises(TypeError, match="pass num_segments as a Python int"):
        jax.jit(jl.segment_sum)(X, IDS)


def test_a_list_of_rows_is_one_array_and_any_other_a_pytree():
    expected = reference.segment_sum(X, IDS, 5)
    for rows in (X.tolist(), tuple(X)):
        assert_close(jl.segment_sum(rows, IDS), expected)
    first, second = jl.segment_sum((X, X), IDS)
    assert_close(first + second, 2 * expected)
    assert_close(jl.segment_sum([X, X[:, 0]], IDS)[1], expected[:, 0])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_the_error_of_forward_mode_names_the_remedy(wrap):
    take = functools.partial(jl.batch_reindex, indices=IDS)
    for derivative in (jax.jacfwd(wrap(take)), wrap(lambda x: jax.jvp(take, (x,), (x,)))):
        with pytest.raises(TypeError, match="forward_mode=True"):
            derivative(X)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize(("segments", "width"), [(1, 1), (100_000, 1), (2_000_000, 1), (9000, 17)])
def test_a_hot_index_does_not_drift(implementation, segments, width):
    count = 3_000_000 // width
    data, ids = jnp.full((count, width), 0.1), jnp.arange(count) % 2 * (segments - 1)
    sums = jl.segment_sum(data, ids, segments, implementation=implementation)
    np.testing.assert_allclose(sums[-1], 0.1 * count / min(segments, 2), 2e-5)


def test_a_hot_index_does_not_drift_in_fused_sums():
    x, ids = jnp.full((1, 1), 0.1), jnp.zeros(2_000_000, int)
    for entries in [(ids[None],), (ids, ids, 300_000), (jl.Edges(ids, ids, 1, 300_000),)]:
        np.testing.assert_allclose(jl.gather_sum(x, *entries)[0], 200_000, 2e-5)


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize("mode", [None, "raise"])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_vmap_over_sharded_indices(mode, wrap):
    ids = uniform_ids((8, 3), 0, 5)
    with jax.set_mesh(jax.make_mesh((8,), ("data",))):
        take = jax.vmap(functools.partial(jl.batch_reindex, jnp.asarray(X), mode=mode))
        rows = wrap(take)(jax.device_put(ids, P("data")))
    assert rows.sharding.spec[0] == "data"
    np.testing.assert_array_equal(rows, X[ids])


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize("kinds", [("Auto", "Auto"), ("Explicit", "Auto")])
def test_out_sharding_on_auto_axes(kinds):
    x, ids, spec = normal((8, 2)), uniform_ids(8, 0, 8), P("a", "b")
    with jax.set_mesh(jax.make_mesh((4, 2), ("a", "b"), tuple(AxisType[k] for k in kinds))):
        for function, expected in [
            (functools.partial(jl.batch_reindex, x, ids), x[ids]),
            (functools.partial(jl.segment_sum, x, ids, 8), reference.segment_sum(x, ids, 8)),
            (functools.partial(jl.gather_sum, x, ids[:, None]), x[ids]),
        ]:
            result = jax.jit(functools.partial(function, out_sharding=spec))()
            assert result.sharding.spec == spec
            assert_close(result, expected)


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize("spec", [P("a", "b"), P("a")], ids=str)
def test_an_eager_gradient_passes_through_out_sharding_on_a_mixed_mesh(spec):
    x, ids, cotangent = normal((8, 2)), uniform_ids(8, 0, 8), normal((8, 2))[::-1]
    sums = reference.segment_sum(cotangent, ids, 8)
    with jax.set_mesh(jax.make_mesh((4, 2), ("a", "b"), (AxisType.Explicit, AxisType.Auto))):
        for function, arguments, expected in [
            (jl.batch_reindex, (ids,), sums),
            (jl.segment_sum, (ids, 8), cotangent[ids]),
            (jl.gather_sum, (ids[:, None],), sums),
        ]:

            def loss(x, function=function, arguments=arguments):
                return (function(x, *arguments, out_sharding=spec) * cotangent).sum()

            assert_close(jax.grad(loss)(jnp.asarray(x)), expected)


def test_raise_leaks_no_tracer():
    gradient = jax.grad(lambda x, ids: jl.batch_reindex(x, ids, mode="raise").sum())
    with jax.checking_leaks():
        assert jax.jit(gradient)(X, IDS)[:, 0].tolist() == [2, 0, 1, 0, 2]


@pytest.mark.parametrize("mode", [None, "raise"])
def test_an_eager_vmap_compiles_once(mode, caplog):
    take = jax.vmap(lambda ids: jl.batch_reindex(X, ids, mode=mode))
    counts = []
    with jax.log_compiles():
        for _ in range(2):
            take(np.zeros((7, 13), np.int32))
            counts.append(caplog.text.count("Compiling"))
    assert counts[0] == counts[1] > 0


def test_raise_under_vmap_calls_the_host_only_for_a_fault():
    take = jax.vmap(lambda ids: jl.batch_reindex(X, ids, mode="raise"))
    assert "conditional(" in jax.jit(take).lower(IDS).compile().as_text()
