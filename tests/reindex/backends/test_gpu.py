"""Tests the GPU kernel without a GPU: simulated in NumPy, interpreted, and lowered for CUDA.

tests/test_lowering.py lowers it through the public functions and on meshes, and
tests/test_compiled_for_gpus.py compiles it to machine code.
"""

import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.gpu_reindex import workload
from benchmarks.workloads import WORKLOADS
from jaxlayers.reindex.backends import gpu, gpu_tiles
from jaxlayers.reindex.backends.entries import Entries, sum_dtype
from tests import reference
from tests.reindex.backends import cases, simulator
from tests.reindex.backends.interpreter import interpreted
from tests.subprocesses import run_python

DTYPES = [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64]

WHY_NOT = None if gpu.CAN_BE_LOWERED else gpu.unavailable()
needs_pallas = pytest.mark.skipif(WHY_NOT is not None, reason=f"no GPU kernel: {WHY_NOT}")

gather_sum = jax.jit(gpu.gather_sum, static_argnums=(2, 3, 4))


def segment_sum(data, ids, num_segments, out_dtype):
    sums = gather_sum(data[None, :, None], Entries(None, ids), num_segments, out_dtype, False)
    return np.asarray(sums)[0, :, 0]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def simulated(unoptimized):
    """Runs the kernel in NumPy, which is quick and fails on a bad or repeated write."""
    if WHY_NOT:
        pytest.skip(f"no GPU kernel: {WHY_NOT}")
    with interpreted("numpy"):
        yield


def assert_exact(lengths, width=512, dtype=np.float32):
    """Sums segments of these `lengths`, of which the last has an id out of range and is dropped.

    The rows are small whole numbers, whose sums are exact in any order.
    """
    num_segments = len(lengths) - 1
    ids = cases.with_lengths(lengths)
    data = reference.uniform_ids((len(ids), width), 1, 99).astype(dtype)
    data[ids == num_segments] = np.nan
    expected = reference.segment_sum(data, ids, num_segments).astype(dtype)
    actual = segment_sum(data, ids, num_segments, dtype)
    assert actual.dtype == dtype
    np.testing.assert_array_equal(reference.widen(actual), reference.widen(expected))


def lower(count, width, num_segments, dtype, out_dtype, heads=None):
    """Lowers a sum for CUDA. With `heads`, the entries have indices and weights."""
    with jax.enable_x64(dtype == jnp.float64):
        x = jax.ShapeDtypeStruct((1, count, heads or 1, width), dtype)
        ids = jax.ShapeDtypeStruct((count,), np.int32)
        weights = jax.ShapeDtypeStruct((count, heads or 1), sum_dtype(dtype))
        entries = Entries(ids, ids, weights) if heads else Entries(None, ids)
        export = jax.export.export(gather_sum, platforms=["cuda"])
        exported = export(x, entries, num_segments, out_dtype, True)
    assert exported.out_avals[0].shape == (1, num_segments, heads or 1, width)
    assert exported.out_avals[0].dtype == out_dtype
    assert exported.mlir_module().count("custom_call @mosaic_gpu") == 1


# At these sizes a chunk has 32 places. Each row takes one, and so does each segment's marker.
@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize(
    "lengths",
    [
        pytest.param([31, 31, 62, 0, 0], id="markers end chunks"),
        pytest.param([32, 31, 31, 30, 0], id="markers start chunks"),
        pytest.param([1, 122, 0, 1, 0], id="chunks without a marker"),
        pytest.param([0, 3, 0, 1, 120], id="chunks of dropped rows"),
        pytest.param([0, 0, 0, 0, 124], id="every row dropped"),
        pytest.param([1] + [0] * 70 + [2, 0], id="chunks without a row", marks=pytest.mark.slow),
        pytest.param([1, 0], id="one row"),
    ],
)
def test_chunk_boundaries(lengths):
    assert_exact(lengths)


@pytest.mark.usefixtures("simulated")
@settings(max_examples=15)
@given(cuts=st.lists(st.integers(0, 124), min_size=4, max_size=4))
def test_any_segment_lengths(cuts):
    assert_exact(np.diff([0, *sorted(cuts), 124]))


def assert_sums(form, shape, dtype, count=24, poison=False):
    with jax.enable_x64(dtype == jnp.float64):
        index = np.int64 if dtype == jnp.float64 else np.int32
        x, entries, plain = cases.case(form, count, 6, shape, dtype, index=index)
        sums = gather_sum(x, entries, 6, sum_dtype(dtype), poison)
    np.testing.assert_array_equal(sums, cases.gather_sum(x, plain, 6, poison))


@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize(
    ("form", "poison"),
    [
        ("unsorted-indexed", True),
        slow("unsorted-weighted", False),
        slow("sorted", False),
        slow("sorted-indexed-weighted", True),
        slow("bags", False),
        slow("bags-indexed-weighted", False),
    ],
)
def test_each_form_of_entries_with_any_indices(form, poison):
    assert_sums(form, (2, 7, 2, 8), jnp.float32, 48, poison)


# Heads that share a tile, that straddle tiles, that are padded, and that fill a tile each.
HEADS = [
    (4, 16, jnp.bfloat16),
    (3, 50, jnp.float32),
    (3, 7, jnp.float16),
    (9, 1, jnp.float32),
    (2, 256, jnp.float64),
]


@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize(("heads", "width", "dtype"), [HEADS[0], *(slow(*x) for x in HEADS[1:])])
def test_each_head_has_its_own_weights(heads, width, dtype):
    assert_sums("unsorted-indexed-weighted", (1, 7, heads, width), dtype)


@pytest.mark.usefixtures("simulated")
@pytest.mark.slow
def test_entries_that_are_not_sorted_as_promised_write_nothing_out_of_bounds():
    ids = np.arange(24, dtype=np.int32)
    entries = Entries(ids % 7, 5 - ids % 6, order=ids)
    # The simulator raises at an access out of bounds.
    assert gather_sum(np.ones((1, 7, 1, 32), np.float32), entries, 6, np.float32, False).max() <= 24


@pytest.mark.usefixtures("simulated")
@pytest.mark.slow
def test_the_longest_chunks(monkeypatch):
    monkeypatch.setattr(gpu, "_BLOCKS_TO_FILL_A_GPU", 1)
    assert_exact([3, 600, 2, 5])


@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        (1, jnp.float32),
        (33, jnp.float32),
        (67, jnp.bfloat16),
        (200, jnp.float16),
        (768, jnp.bfloat16),
        (256, jnp.float64),
    ],
)
@pytest.mark.slow
def test_widths_and_dtypes(width, dtype):
    with jax.enable_x64(dtype == jnp.float64):
        assert_exact([2, 0, 35, 3], width, dtype)


@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize(("out_dtype", "expected"), [(jnp.bfloat16, 1120), slow(jnp.float32, 1123)])
def test_rounds_once_across_chunks(out_dtype, expected):
    data = np.ones((100, 512), jnp.bfloat16)
    data[0] = 1024
    sums = segment_sum(data, np.zeros(100, np.int32), 1, out_dtype)
    assert sums.dtype == out_dtype
    np.testing.assert_array_equal(reference.widen(sums), expected)


@pytest.mark.usefixtures("simulated")
def test_row_0_which_markers_and_padding_load_reaches_only_its_segment():
    data, ids = reference.normal((124, 512)), reference.uniform_ids(124, 0, 4)
    data[0] = np.inf
    sums = np.asarray(segment_sum(data, ids, 4, np.float32))
    np.testing.assert_array_equal(np.isfinite(sums).all(1), np.arange(4) != ids[0])


@needs_pallas
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="sees no races between blocks")
@pytest.mark.slow
def test_the_interpreter_sees_a_race_in_this_kernel():
    # This runs in a process of its own, because an error leaves the interpreter unusable.
    done = run_python(
        """
        import numpy as np
        from jaxlayers.reindex.backends import gpu_kernel
        from tests.reindex.backends.interpreter import in_pallas
        entries = np.zeros((2, 16), np.int32)
        entries[:, :2] = -1
        with in_pallas():
            gpu_kernel.sum_chunks(
                np.ones((1, 512), np.float32), entries, np.zeros(2, np.int32),
                num_segments=2, out_dtype=np.float32,
            )[0].block_until_ready()
        """,
        check=False,
    )
    assert "RACE DETECTED" in done.stderr


@needs_pallas
@pytest.mark.usefixtures("unoptimized")
@pytest.mark.parametrize(
    ("form", "shape", "dtype"),
    [
        ("unsorted", (1, 7, 1, 512), jnp.float32),
        slow("unsorted-indexed-weighted", (1, 7, 3, 50), jnp.float32),
        slow("bags-indexed-weighted", (1, 7, 4, 16), jnp.bfloat16),
        slow("sorted-indexed", (1, 7, 1, 256), jnp.float64),
    ],
)
def test_pallas_sees_no_race_and_gives_the_bits_of_the_simulator(form, shape, dtype, capsys):
    with jax.enable_x64(dtype == jnp.float64):
        x, entries, _ = cases.case(form, 48, 6, shape, dtype)
        x = (x * reference.normal(x.shape)).astype(dtype)
        if entries.weights is not None:
            # Products with these are exact, so it does not matter whether XLA fuses them into sums.
            entries = entries._replace(weights=2**entries.weights)
        with interpreted():
            expected = reference.widen(gather_sum(x, entries, 6, dtype, False))
        with interpreted("numpy"):
            actual = reference.widen(gather_sum(x, entries, 6, dtype, False))
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(actual, expected)
    # JAX 0.12 raises on a race, but 0.11 only prints it.
    assert "RACE DETECTED" not in capsys.readouterr().out


@needs_pallas
@pytest.mark.parametrize(("row", "fault"), [(0, "written twice"), (2, "out of bounds")])
def test_the_simulator_sees_faults(row, fault):
    entries = np.full((2, 16), row, np.int32)
    entries[:, :2] = -1
    arrays = np.ones((1, 512), np.float32), entries, np.zeros(2, np.int32)
    with pytest.raises(AssertionError, match=fault):
        simulator.sum_chunks(*arrays, num_segments=2, out_dtype=np.float32)


@needs_pallas
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in WORKLOADS if name != "narrow"])
def test_lowers_each_benchmark_in_each_dtype(name):
    size, width, ids = workload(name)
    for dtype in DTYPES:
        lower(len(ids), width, size, dtype, dtype)


@needs_pallas
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32, jnp.float64])
@pytest.mark.parametrize("width", [1, 33, 65, 129, 1000, 4096])
def test_lowers_any_width(width, dtype):
    lower(100, width, 7, dtype, dtype)


@needs_pallas
@pytest.mark.parametrize(
    ("heads", "width", "dtype"), [*HEADS, (1, 64, jnp.bfloat16), (64, 16, jnp.bfloat16)]
)
@pytest.mark.slow
def test_lowers_with_indices_and_weights(heads, width, dtype):
    lower(100, width, 7, dtype, dtype, heads)


def test_every_width_has_a_tile_that_the_kernel_can_load():
    for heads, width, dtype in itertools.product(range(1, 20), range(1, 300), DTYPES[1:]):
        padded = gpu_tiles.padded_width(heads, width, dtype)
        tile, itemsize = gpu_tiles.column_tile(heads, padded, dtype), jnp.dtype(dtype).itemsize
        vector = tile // (128 if tile >= 128 else 32)
        assert width <= padded
        assert tile <= min(heads, gpu_tiles.MOST_HEADS_IN_A_TILE) * padded
        assert heads * padded % vector == 0
        assert (2 if tile >= 128 else 4) <= vector * itemsize <= 16


@needs_pallas
@pytest.mark.parametrize("width", [64, 1024])
@pytest.mark.slow
def test_lowers_partial_sums_of_more_than_2_to_the_31_elements(width):
    lower(2**26, width, 2**26, jnp.bfloat16, jnp.float32)


@pytest.mark.parametrize(
    ("count", "heads", "width", "num_segments", "dtype", "reason"),
    [
        (8, 1, 128, 8, jnp.float8_e4m3fn, "not float8_e4m3fn"),
        (2**30, 1, 128, 2**30, jnp.float32, "32 bits"),
        (16_000_000, 1, 4, 8, jnp.float32, "pads narrow rows to 32 columns"),
        (8, 1, 4, 16_000_000, jnp.bfloat16, "pads narrow rows to 64 columns"),
        (1_000_000, 128, 1, 8, jnp.float32, "pads narrow rows to 2048 columns"),
        (*jax.export.symbolic_shape("count"), 1, 128, 8, jnp.float32, "symbolic"),
    ],
)
def test_declines_with_a_reason(count, heads, width, num_segments, dtype, reason):
    with pytest.raises(ValueError, match=f"{reason}.*implementation=None takes any shape"):
        lower(count, width, num_segments, dtype, dtype, heads)


@pytest.mark.parametrize(("count", "width"), [(1, 1), (10**6, 4), (10**9, 65), (10**9, 128)])
def test_takes_other_shapes(count, width):
    assert gpu.why_declined((1, count, 1, width), jnp.bfloat16, count, 1000) is None


@needs_pallas
@pytest.mark.parametrize("capability", ["6.0", "7.0", "gfx942", "7.5", "8.0", "8.9", "9.0", "10.0"])
def test_needs_a_t4_or_later(monkeypatch, capability):
    runs = capability not in ("6.0", "7.0", "gfx942")
    device = mock.Mock(compute_capability=capability, device_kind="A GPU")
    monkeypatch.setattr(jax, "local_devices", lambda backend: [device])
    assert (gpu.unavailable() is None) == runs


def test_says_why_it_cannot_run_on_a_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        why = gpu.unavailable()
    assert ("JAX 0.11.2" if jax.__version_info__ < (0, 11, 2) else "device is 'cpu'") in why


@pytest.mark.slow
def test_pallas_is_imported_only_for_the_kernel():
    code = "import sys, jaxlayers; print('jax.experimental.pallas' in sys.modules)"
    assert run_python(code).stdout.strip() == "False"
