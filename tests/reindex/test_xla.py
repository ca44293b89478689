"""What is particular to the plain JAX segment sum; the shared suite covers the rest."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from jaxlayers.reindex.backends import xla
from tests import reference

segment_sum = jax.jit(xla.segment_sum, static_argnums=(2, 3))


def with_lengths(lengths):
    """Shuffled ids, of which segment i has `lengths[i]`."""
    ids = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    return np.random.default_rng(0).permutation(ids)


def assert_exact(ids, num_segments):
    """Small whole numbers sum exactly, so a row that is lost or doubled always shows."""
    data = reference.uniform_ids((len(ids), 2), 1, 99).astype(np.float32)
    data[ids == num_segments] = np.nan
    actual = segment_sum(data, ids, num_segments, np.float32)
    np.testing.assert_array_equal(actual, reference.segment_sum(data, ids, num_segments))


def specs(count, width, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct((count, width), dtype), jax.ShapeDtypeStruct((count,), np.int32)


@pytest.mark.parametrize("count", [1, 7, 8, 9, 32, 33, 1024, 1056])
def test_one_segment_that_takes_every_row(count):
    assert_exact(np.zeros(count, np.int32), 1)


@pytest.mark.parametrize("num_segments", [30, 300, 700, 9000])
def test_lengths_around_every_block_size(num_segments):
    # The number of segments sets the block size, and whether there are fewer slots than runs.
    lengths = [
        edge + offset for edge in (1, 8, 16, 32, 64, 256, 512, 1024) for offset in (-1, 0, 1)
    ]
    assert_exact(with_lengths(lengths + [0] * (num_segments - len(lengths)) + [70]), num_segments)


@pytest.mark.parametrize("num_segments", [4, 30, 500])
@given(cuts=st.lists(st.integers(0, 600), max_size=30), seed=st.integers(0, 99))
def test_any_runs(num_segments, cuts, seed):
    lengths = np.diff([0, *sorted(cuts), 600])
    ids = reference.uniform_ids(len(lengths), 0, num_segments + 1, seed)
    assert_exact(ids[with_lengths(lengths)], num_segments)


@pytest.mark.parametrize("num_segments", [255, 256, 65_535, 65_536])
def test_the_sort_key_holds_the_id_of_dropped_rows(num_segments):
    assert_exact(np.int32([num_segments, 0, num_segments - 1, num_segments]), num_segments)


@pytest.mark.usefixtures("x64")
def test_64_bit_ids():
    assert_exact(with_lengths([3, 40, 0, 9]).astype(np.int64), 3)


def test_more_rows_than_positions_are_summed_in_parts(monkeypatch):
    monkeypatch.setattr(xla, "_MAX_ROWS", 20)
    data, ids = np.ones((45, 1), jnp.bfloat16), np.zeros(45, np.int32)
    data[0], data[-1] = 1024, -1024
    assert jax.jit(lambda *x: xla.segment_sum(*x, 1, jnp.bfloat16))(data, ids).item() == 43


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float16, jnp.bfloat16])
def test_partial_sums_stay_in_float32(dtype):
    sums = segment_sum(np.ones((2049, 1), dtype), np.zeros(2049, np.int32), 1, np.float32)
    assert (sums.dtype, sums.item()) == (np.float32, 2049)


def test_integers_wrap():
    assert segment_sum(np.ones((300, 1), np.uint8), np.zeros(300, np.int32), 1, np.uint8) == 44


def test_the_form_for_accelerators_gives_the_same_bits(monkeypatch):
    ids = with_lengths([0, 5, 150, 9, 1, 20])
    data = reference.normal((len(ids), 3))
    on_a_cpu = segment_sum(data, ids, 5, np.float32)
    monkeypatch.setattr(lax, "platform_dependent", lambda cpu, default: default())
    unrolled = jax.jit(lambda *x: xla.segment_sum(*x, 5, np.float32))(data, ids)
    np.testing.assert_array_equal(unrolled, on_a_cpu)
    reference.assert_is_sum(unrolled, data, ids, 5)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_no_order_is_left_to_the_compiler(platform):
    function = jax.jit(lambda *x: xla.segment_sum(*x, 1000, jnp.bfloat16))
    program = jax.export.export(function, platforms=[platform])(*specs(2**24, 256)).mlir_module()
    scatters = re.findall(r'"stablehlo.scatter".*', program)
    assert scatters
    assert all("unique_indices = true" in scatter for scatter in scatters)
    assert "stablehlo.while" not in program
    assert not re.search(r"stablehlo.reduce.*f32", program)


@pytest.mark.parametrize("num_segments", [8, 4000])
def test_there_is_no_second_copy_of_the_rows(num_segments):
    # In float32, because JAX 0.10 on a CPU widens a bfloat16 array before any loop that reads it.
    compiled = segment_sum.lower(*specs(2**16, 256, np.float32), num_segments, np.float32).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**16 * 256 * 4 / 2


def test_captures_no_array_which_custom_partitioning_would_refuse():
    assert not jax.make_jaxpr(lambda *x: xla.segment_sum(*x, 9, np.float32))(*specs(999, 2)).consts


def test_exports_with_symbolic_shapes():
    count, width, size = jax.export.symbolic_shape("count, width, size")
    function = jax.jit(lambda data, ids, x: xla.segment_sum(data, ids, x.shape[0], data.dtype))
    exported = jax.export.export(function)(
        *specs(count, width, np.float32), jax.ShapeDtypeStruct((size,), np.float32)
    )
    for lengths in ([1, 0], [700, 0, 9, 30]):
        ids, num_segments = with_lengths(lengths), len(lengths) - 1
        data = reference.normal((len(ids), 3))
        sums = exported.call(data, ids, np.zeros(num_segments, np.float32))
        reference.assert_is_sum(sums, data, ids, num_segments)
