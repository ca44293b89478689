"""The gradients of lookups that touch a small part of their table."""

import functools
import operator
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxlayers as jl
from tests import reference
from tests.reference import assert_close, assert_is_sum, normal, uniform_ids

both = pytest.mark.parametrize("implementation", [None, "xla"])
LOOKUPS = {
    "batch_reindex": jl.batch_reindex,
    "gather_sum": lambda x, ids, **options: jl.gather_sum(x, ids.reshape(-1, 4), **options),
    "gather_dot": lambda x, ids, **options: jl.gather_dot(x, ids, jnp.ones((1, 32)), 0, **options),
}


def gradient_of_all(look_up):
    return jax.jit(jax.grad(lambda x, lookups: sum(look_up(x, ids).sum() for ids in lookups)))


@both
@pytest.mark.parametrize(
    ("name", "row", "count", "dtype"),
    [
        *((name, (32,), 64, np.float32) for name in LOOKUPS),
        ("batch_reindex", (32,), 700, np.float32),
        ("batch_reindex", (32,), 64, jnp.bfloat16),
        ("batch_reindex", (), 64, np.float32),
        ("batch_reindex", (2, 2), 64, np.float32),
    ],
)
def test_lookups_share_one_gradient(name, row, count, dtype, implementation):
    look_up = jax.jit(functools.partial(LOOKUPS[name], mode="fill", implementation=implementation))
    x, lookups = jnp.zeros((20_000, *row), dtype), uniform_ids((3, count), -1, 90) * 200
    compiled = gradient_of_all(look_up).lower(x, list(lookups)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 2
    assert_is_sum(compiled(x, list(lookups)), np.ones((3, count, *row), dtype), lookups, len(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "width", "count", "rows_dtype"),
    [(np.complex64, 16, 64, None), (np.complex64, 16, 700, None), (np.float32, 8, 3000, "float16")],
)
def test_complex_and_cast_rows_share_too(dtype, width, count, rows_dtype):
    def gradient(x, lookups, cotangents):
        take = functools.partial(jl.batch_reindex, mode="fill", dtype=rows_dtype)
        return jax.vjp(lambda x: [take(x, ids) for ids in lookups], x)[1](cotangents)[0]

    x, lookups = jnp.zeros((20_000, width), dtype), uniform_ids((3, count), -1, 90) * 200
    real = normal((3, count, width))
    cotangents = real.astype(rows_dtype) if rows_dtype else real + 1j * real[::-1]
    operands = x, list(lookups), list(cotangents)
    compiled = jax.jit(gradient).lower(*operands).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5 * x.nbytes
    actual = np.asarray(compiled(*operands))
    for part in (np.real, np.imag):
        assert_is_sum(part(actual), part(cotangents).astype(np.float32), lookups, len(x))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [100, 2000])
def test_beside_jax_s_own_lookups_and_to_second_order(rows):
    def curvature(take, x, ids):
        def loss(x):
            return jnp.sin(take(x, ids)).sum() + (x[ids[::-1]] ** 3).sum() + jnp.tanh(x).sum()

        return jax.grad(lambda x: (jax.grad(loss)(x) ** 2).sum())(x)

    x, ids = normal((rows, 16)), uniform_ids(12, 0, 4) * (rows - 1) // 3
    run = jax.jit(curvature, static_argnums=0)
    np.testing.assert_allclose(run(jl.batch_reindex, x, ids), run(operator.getitem, x, ids), 1e-4)


@pytest.mark.slow
def test_many_lookups_take_no_more_room():
    x, lookups = jnp.zeros((20_000, 8)), list(uniform_ids((24, 8), 0, 20_000))
    for implementation in (None, "xla"):
        take = functools.partial(jl.batch_reindex, implementation=implementation)
        compiled = gradient_of_all(take).lower(x, lookups).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 10
    # If XLA joined the scatters of "xla", they would hold repeated rows, which a GPU adds in any
    # order. XLA's older emitters turn each into a loop.
    updates = re.findall(r"= .*f32\[20000,8\].* (scatter|while)\(", compiled.as_text())
    assert len(updates) == len(lookups)


@pytest.mark.parametrize("row", [(), (3,)])
def test_a_hot_row_of_a_small_lookup_does_not_drift(row):
    # Two ids take most of the lookup, and one of them is padding.
    ids = np.where(np.arange(300_000) % 3, np.arange(300_000) % 3 * 8 - 9, np.arange(300_000) + 9)
    cotangent, x = np.full((len(ids), *row), 0.1, np.float32), jnp.zeros((1_000_000, *row))
    take = functools.partial(jl.batch_reindex, indices=ids, mode="fill")
    (gradient,) = jax.jit(lambda x, g: jax.vjp(take, x)[1](g))(x, cotangent)
    assert_is_sum(gradient, cotangent, ids, len(x))


@pytest.mark.parametrize(("count", "distinct", "row"), [(512, 1, ()), (8192, 32, (2,))])
def test_repeats_do_not_drift_over_the_steps_of_a_loop(count, distinct, row):
    def loss(x, steps):
        return jax.lax.map(lambda ids: (0.1 * jl.batch_reindex(x, ids)).sum(), steps).sum()

    steps = np.resize(np.arange(distinct, dtype=np.int32), (200, count))
    gradient = jax.jit(jax.grad(loss))(jnp.zeros((300_000, *row)), steps)
    np.testing.assert_allclose(gradient[:distinct], 0.1 * steps.size / distinct, 1e-5)


@pytest.mark.parametrize(("platform", "export"), [("cuda", False), ("tpu", False), ("cpu", True)])
def test_repeated_ids_are_scattered_only_in_a_program_for_this_cpu(platform, export):
    gradient, x, ids = gradient_of_all(jl.batch_reindex), jnp.zeros((20_000, 8)), jnp.ones(9, int)
    if export:
        program = jax.export.export(gradient, platforms=[platform])(x, [ids]).mlir_module()
    else:
        program = gradient.trace(x, [ids]).lower(lowering_platforms=(platform,)).as_text()
    assert set(re.findall(r"unique_indices = (\w+)", program)) == {"true"}


def test_a_loop_adds_to_the_gradient_in_place():
    def loss(x, steps):
        return jax.lax.map(lambda ids: (jl.batch_reindex(x, ids) ** 2).sum(), steps).sum()

    x, steps = normal((20_000, 8)), uniform_ids((5, 8), 0, 9)
    compiled = jax.jit(jax.grad(loss)).lower(x, steps).compile()
    assert not re.search(r"f32\[20000,8\]\S* add\(", compiled.as_text())
    assert_close(compiled(x, steps), reference.segment_sum(2 * x[steps], steps, len(x)))


@pytest.mark.slow
@both
@pytest.mark.parametrize("mapped", [None, 0, 1, 3])
def test_any_axis_and_tables_of_their_own(mapped, implementation):
    take = functools.partial(jl.batch_reindex, axis=1, mode="fill", implementation=implementation)
    shape, ids = [2, 5000, 3], np.int32([[4999, 7, -1, 7], [0, 5000, 7, 0], [1, 1, 1, 1]])
    cotangent = normal((3, 2, 4, 3))
    sums = np.stack([reference.segment_sum(cotangent[i], ids[i], 5000, 1) for i in range(3)])
    expected = sums.sum(0) if mapped is None else np.moveaxis(sums, 0, mapped)
    x = jnp.zeros(shape if mapped is None else expected.shape)
    gradient = jax.grad(lambda x: (jax.vmap(take, (mapped, 0))(x, ids) * cotangent).sum())
    assert_close(jax.jit(gradient)(x), expected)


@functools.cache
def weighted_gradient(rows, prepared, implementation):
    def loss(x, ids, segments, weights, cotangent):
        entries = (jl.Edges(ids, segments, rows, 4),) if prepared else (ids, segments, 4)
        options = {"weights": weights, "mode": "fill", "implementation": implementation}
        return (jl.gather_sum(x, *entries, **options) * cotangent).sum()

    return functools.partial(jax.jit(jax.grad(loss)), jnp.zeros((rows, 2, 8)))


@pytest.mark.slow
@both
@pytest.mark.parametrize(("rows", "prepared"), [(150, False), (5000, False), (5000, True)])
@settings(max_examples=20)
@given(
    st.lists(st.sampled_from([-7, -1, 0, 1, 149, 2047, 2048, 4999, 5000]), min_size=9, max_size=9)
)
def test_weights_heads_and_dropped_entries(rows, prepared, implementation, ids):
    ids, segments = np.int32(ids), uniform_ids(9, -1, 4)
    weights, cotangent = normal((9, 2)), normal((4, 2, 8))
    weights[(ids < 0) | (ids >= rows)] = np.nan
    actual = weighted_gradient(rows, prepared, implementation)(ids, segments, weights, cotangent)
    assert_close(actual, reference.gather_sum(cotangent, segments, ids, rows, weights))


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P(), P("b")])
def test_on_a_mesh(kind, spec):
    x, ids = normal((8000, 3)), uniform_ids(16, 0, 8) * 999
    with jax.set_mesh(jax.make_mesh((4, 2), ("a", "b"), (kind, kind))):
        gradient = jax.jit(jax.grad(lambda x, ids: (jl.batch_reindex(x, ids) ** 2).sum()))
        actual = gradient(jax.device_put(x, spec), jax.device_put(ids, P("a")))
    assert_close(actual, reference.segment_sum(2 * x[ids], ids, len(x)))


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@both
def test_inside_shard_map(implementation):
    def loss(x, ids):
        return jax.lax.psum(
            (jl.batch_reindex(x, ids, implementation=implementation) ** 2).sum(), "a"
        )

    x, ids = normal((8000, 3)), uniform_ids(16, 0, 8) * 999
    with jax.set_mesh(jax.make_mesh((8,), ("a",))):
        gradient = jax.jit(jax.shard_map(jax.grad(loss), in_specs=(P(), P("a")), out_specs=P()))
        actual = gradient(x, jax.device_put(ids, P("a")))
    assert_close(actual, reference.segment_sum(2 * x[ids], ids, len(x)))
