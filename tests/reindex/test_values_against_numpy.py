"""Values and first gradients of every implementation, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import jaxlayers as jl
from tests import reference
from tests.reference import assert_is_sum, normal, uniform_ids

FLOATS = [jnp.float32, jnp.bfloat16, jnp.float16]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
with_fixtures = settings(suppress_health_check=list(HealthCheck), max_examples=15)


def gradient(x, ids, cotangent, **options):
    def pull_back(x, ids, cotangent):
        return jax.vjp(lambda x: jl.batch_reindex(x, ids, **options), x)[1](cotangent)[0]

    return jax.jit(pull_back)(x, ids, cotangent)


@pytest.mark.slow
@with_fixtures
@given(
    shape=array_shapes(min_dims=1, max_dims=3, min_side=0, max_side=19),
    index_shape=array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=6),
    axis=st.integers(-3, 2),
    dtype=st.sampled_from(FLOATS),
)
def test_any_shape(implementation, shape, index_shape, axis, dtype):
    axis = axis % len(shape) - (len(shape) if axis < 0 else 0)
    x, ids = normal(shape, dtype), uniform_ids(index_shape, -2, shape[axis] + 2)
    options = {"axis": axis, "mode": "fill", "implementation": implementation}
    rows = jl.batch_reindex(x, ids, **options)
    np.testing.assert_array_equal(rows, reference.take(x, ids, axis), strict=True)

    cotangent = normal(rows.shape, dtype, seed=2)
    sums = jl.segment_sum(cotangent, ids, shape[axis], **options)
    assert_is_sum(sums, cotangent, ids, shape[axis], axis % len(shape))
    np.testing.assert_array_equal(gradient(x, ids, cotangent, **options), sums)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*FLOATS, jnp.float64, jnp.complex64, jnp.complex128])
def test_inexact_dtypes(implementation, dtype, x64):
    data, ids = normal((300, 37), dtype), uniform_ids(300, 0, 11)
    assert_is_sum(jl.segment_sum(data, ids, 11, implementation=implementation), data, ids, 11)


@pytest.mark.slow
def test_float8_is_rounded_once(implementation):
    data = np.ones((96, 2), jnp.float8_e4m3fn)
    if implementation == "gpu":
        with pytest.raises(ValueError, match=r"cannot sum float8_e4m3fn\[96, 2\]"):
            jl.segment_sum(data, np.zeros(96, int), 1, implementation=implementation)
        implementation = None
    sums = jl.segment_sum(data, np.zeros(96, int), 1, implementation=implementation)
    np.testing.assert_array_equal(sums, np.full((1, 2), 96, data.dtype), strict=True)


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64])
def test_integer_sums_are_exact_and_wrap_as_numpy_does(implementation, dtype, x64):
    info = np.iinfo(dtype)
    data = np.random.default_rng(0).integers(info.min, info.max, (50, 3), dtype)
    ids = uniform_ids(50, -1, 5)
    sums = jl.segment_sum(data, ids, 4, mode="fill", implementation=implementation)
    np.testing.assert_array_equal(sums, reference.segment_sum(data, ids, 4), strict=True)


def test_a_thousand_bfloat16_ones(implementation):
    ids = np.ones(1000, np.int32)
    x, ones = jnp.zeros((3, 4), jnp.bfloat16), jnp.ones((1000, 4), jnp.bfloat16)
    result = gradient(x, ids, ones, implementation=implementation)
    np.testing.assert_array_equal(reference.widen(result), [[0] * 4, [1000] * 4, [0] * 4])


@pytest.mark.slow
def test_skewed_bfloat16_gradient(implementation):
    ids = (np.random.default_rng(0).zipf(1.2, 8192) % 500).astype(np.int32)
    cotangent = normal((8192, 16), jnp.bfloat16)
    x = jnp.zeros((500, 16), jnp.bfloat16)
    result = gradient(x, ids, cotangent, implementation=implementation)
    expected = reference.segment_sum(cotangent, ids, 500)
    np.testing.assert_allclose(reference.widen(result), expected, rtol=4e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_inf_stay_in_their_segments(implementation, dtype):
    data, ids = np.ones((90, 20), dtype), np.arange(90) % 6 - 1
    data[0], data[1, 3], data[2, 19], data[3, 0], data[9, 0] = (
        np.nan,
        np.nan,
        np.inf,
        np.inf,
        -np.inf,
    )
    expected = np.full((5, 20), 15.0)
    expected[0, 3], expected[1, 19], expected[2, 0] = np.nan, np.inf, np.nan
    sums = jl.segment_sum(data, ids, 5, mode="fill", implementation=implementation)
    np.testing.assert_array_equal(reference.widen(sums), expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtypes", [(jnp.float32, jnp.bfloat16), (jnp.bfloat16, jnp.float32)])
def test_rows_in_another_dtype(implementation, dtypes):
    stored, computed = dtypes
    x, ids, cotangent = normal((4, 3), stored), uniform_ids(900, 0, 4), normal((900, 3), computed)
    rows, labels = jl.batch_reindex((x, np.arange(4)), ids, dtype=computed)
    np.testing.assert_array_equal(rows, x[ids].astype(computed), strict=True)
    np.testing.assert_array_equal(labels, ids, strict=True)
    result = gradient(x, ids, cotangent, dtype=computed, implementation=implementation)
    expected = reference.segment_sum(cotangent, ids, 4).astype(stored)
    assert result.dtype == stored
    np.testing.assert_allclose(reference.widen(result), reference.widen(expected), 1e-5)


def test_pytree_of_any_dtypes():
    keys = jax.random.split(jax.random.key(0), 4)
    x = {"a": normal((4, 2)), "b": (np.arange(4), np.arange(4) > 1), "keys": keys, "none": None}
    ids = np.array([[3, 0], [0, 2]])
    rows = jl.batch_reindex(x, ids)
    assert (rows.pop("keys") == x.pop("keys")[ids]).all()
    jax.tree.map(lambda got, leaf: np.testing.assert_array_equal(got, leaf[ids]), rows, x)


def test_pytree_gradient_passes_integer_leaves_by():
    def loss(x):
        values, counts = jl.batch_reindex((x, jnp.array([2, 3])), [1, 1, 0])
        return (values * counts.astype(values.dtype)).sum()

    np.testing.assert_array_equal(jax.grad(loss)(jnp.zeros(2)), [2, 6])


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_index_dtypes_at_their_extremes(dtype, traced):
    info = np.iinfo(dtype)
    # Cut to 32 bits, the last would be 5.
    ids = np.array([100, info.min, info.max, min(info.max, 2**32 + 5)], dtype)
    x = np.arange(1, 301, dtype=np.float32)
    for mode, low, high in [("fill", 0, 0), ("clip", 1, 300)]:
        take = lambda ids, mode=mode: jl.batch_reindex(x, ids, mode=mode)  # noqa: E731
        with jax.enable_x64(traced):
            rows = jax.jit(take)(ids) if traced else take(ids)
        expected = [low if i < 0 else high if i >= 300 else i + 1 for i in ids.tolist()]
        np.testing.assert_array_equal(rows, expected)


@pytest.mark.parametrize(
    "ids", [1, [], [[1], [0]], (1, 0), range(2), np.int8(1), np.ones(2, ">i4")]
)
def test_indices_from_python(ids):
    x = normal((2, 3))
    np.testing.assert_array_equal(jl.batch_reindex(x, ids), x[np.asarray(ids, int)])


def test_list_of_traced_indices():
    rows = jax.jit(lambda i: jl.batch_reindex(jnp.arange(4), [i, i + 1]))(2)
    np.testing.assert_array_equal(rows, [2, 3])


@pytest.mark.slow
@pytest.mark.one_stack
@pytest.mark.skipif(psutil.virtual_memory().total < 20e9, reason="needs 20 GB of memory")
@pytest.mark.parametrize("implementation", ["cpu", "xla"])
def test_more_than_2_to_the_31_elements(implementation):
    if implementation not in jl.available_implementations():
        pytest.skip(f"{implementation} does not run on this device")
    rows, width = 2**16 + 8, 2**15
    marks = (jnp.arange(rows) % 251).astype(jnp.bfloat16)
    big = jnp.broadcast_to(marks[:, None], (rows, width))
    last = np.arange(rows - 4, rows)
    np.testing.assert_array_equal(jl.batch_reindex(big, last)[:, -1], marks[last])

    ids = np.full(rows, -1)
    ids[last] = [3, 2, 1, 0]
    small = jl.segment_sum(big, ids, 4, mode="fill", implementation=implementation)
    np.testing.assert_array_equal(small[::-1, -1], marks[last])
    del big
    big = jl.segment_sum(small, last, rows, implementation=implementation)
    np.testing.assert_array_equal(big[rows - 5 :, -1], [0, *small[:, -1].tolist()])
