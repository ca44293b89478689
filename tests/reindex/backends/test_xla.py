"""What is particular to the sums and dots in plain JAX; the shared suite covers the rest."""

import contextlib
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import jaxlayers as jl
from jaxlayers.reindex.backends import xla, xla_sorted_sum
from jaxlayers.reindex.backends.entries import Entries
from tests import reference
from tests.reindex.backends import cases as cases
from tests.reindex.backends.cases import FORMS, case, with_lengths

pytestmark = pytest.mark.usefixtures("unoptimized")

Spec = jax.ShapeDtypeStruct
SOME_FORMS = ["unsorted-indexed-weighted", "sorted-weighted", "bags-indexed"]

compiled_sum = jax.jit(xla.gather_sum, static_argnums=(2, 3, 4))


def summing(num_segments, out_dtype=np.float32, poison=False):
    """A new function each time, which is traced with what a test has patched."""
    return jax.jit(lambda x, entries: xla.gather_sum(x, entries, num_segments, out_dtype, poison))


def dotting():
    return jax.jit(lambda *operands: xla.gather_dot(*operands))


@pytest.fixture(params=["one level", "two levels"])
def gather_sum(request, monkeypatch):
    """Tables as small as a test's are otherwise folded straight after the first level."""
    if request.param == "one level":
        return compiled_sum
    monkeypatch.setattr(xla_sorted_sum, "_MOST_ELEMENTS_TO_FOLD", 0)
    return jax.jit(lambda *arguments: xla.gather_sum(*arguments), static_argnums=(2, 3, 4))


def assert_exact(ids, num_segments, gather_sum=compiled_sum, width=9):
    data = reference.uniform_ids((len(ids), width), 1, 99).astype(np.float32)
    data[ids == num_segments] = np.nan
    sums = gather_sum(data[None, :, None], Entries(None, ids), num_segments, np.float32, False)
    expected = reference.segment_sum(data, ids, num_segments)
    np.testing.assert_array_equal(np.asarray(sums)[0, :, 0], expected)


def specs(count, rows, width, dtype=jnp.bfloat16):
    ids = Spec((count,), np.int32)
    return Spec((1, rows, 2, width), dtype), Entries(ids, ids, Spec((count, 2), np.float32))


def mostly_slow(forms):
    """Marks all forms but `SOME_FORMS` slow."""
    return [pytest.param(f, marks=[] if f in SOME_FORMS else pytest.mark.slow) for f in forms]


@pytest.mark.parametrize("form", mostly_slow(FORMS))
def test_sums_every_form_of_entries_with_any_indices(form):
    x, entries, plain = case(form, 180, 9, dtype=jnp.bfloat16)
    for poison in {False, "indexed" in form}:
        expected = cases.gather_sum(x, plain, 9, poison)
        assert np.isnan(expected).any() == poison
        assert not np.isnan(expected).all()
        np.testing.assert_array_equal(compiled_sum(x, entries, 9, np.float32, poison), expected)


@pytest.mark.slow
@pytest.mark.parametrize("products", [10**6, 50])
@pytest.mark.parametrize("form", [form for form in FORMS if "weighted" not in form])
def test_dots_every_form_of_entries_with_any_indices(form, products, monkeypatch):
    monkeypatch.setattr(xla, "_ELEMENTS_ON_A_CPU", products)
    x, entries, plain = case(form, 45, 9, dtype=jnp.bfloat16)
    y = cases.whole_numbers((9, 3, 2), seed=5)
    dots = dotting()(x[0], y, entries)
    assert dots.dtype == np.float32
    np.testing.assert_array_equal(dots, cases.gather_dot(x[0], y, plain))


@pytest.mark.parametrize("width", [1, 16, 17, 47, 257])
def test_dots_of_any_width(width):
    x, entries, plain = case("unsorted-indexed", 9, 4, shape=(1, 7, 2, width))
    y = cases.whole_numbers((4, 2, width), seed=5)
    np.testing.assert_array_equal(dotting()(x[0], y, entries), cases.gather_dot(x[0], y, plain))


@pytest.mark.parametrize("form", ["unsorted-indexed", "sorted", "sorted-indexed", "bags-indexed"])
def test_extremes_in_batches_or_in_pieces(form, monkeypatch):
    monkeypatch.setattr(xla, "_ELEMENTS_ON_A_CPU", 50)
    x, entries, plain = case(form, 45, 9)
    maxima = jax.jit(lambda *a: xla.gather_extreme(*a, 9, True, False))(x, entries)
    expected, _ = reference.gather_max(x.swapaxes(0, 1), *plain[:2], 9, np.zeros(9))
    np.testing.assert_array_equal(maxima, expected.swapaxes(0, 1))


@pytest.mark.parametrize("size", [1, 2, 13, 24, 25, 577])
def test_bags_of_any_size(size):
    x, entries, plain = case("bags-indexed-weighted", 3 * size, 3)
    np.testing.assert_array_equal(summing(3)(x, entries), cases.gather_sum(x, plain, 3))


@pytest.mark.parametrize("form", ["sorted-indexed-weighted", "bags-indexed-weighted"])
def test_sorts_only_what_is_unsorted(form):
    x, entries, _ = case(form, 180, 9)
    assert "stablehlo.sort" not in summing(9).lower(x, entries).as_text()


@pytest.mark.parametrize("count", [1, 8, 9, 24, 25, 600, 601])
def test_one_segment_that_takes_every_row(count):
    assert_exact(np.zeros(count, np.int32), 1)


@pytest.mark.parametrize("num_segments", [30, 700, 9000])
def test_lengths_around_every_piece_length(num_segments, gather_sum):
    # These numbers of segments give pieces of 24, 16 and 8 rows.
    lengths = [edge + i for edge in (1, 8, 16, 24, 136, 272, 408, 792) for i in (-1, 0, 1)]
    ids = with_lengths(lengths + [0] * (num_segments - len(lengths)) + [70])
    assert_exact(ids, num_segments, gather_sum)


@pytest.mark.slow
@pytest.mark.parametrize("num_segments", [4, 500])
def test_any_runs(num_segments, gather_sum):
    @given(cuts=st.lists(st.integers(0, 600), max_size=30), seed=st.integers(0, 99))
    def check(cuts, seed):
        lengths = np.diff([0, *sorted(cuts), 600])
        ids = reference.uniform_ids(len(lengths), 0, num_segments + 1, seed)
        assert_exact(ids[with_lengths(lengths)], num_segments, gather_sum)

    check()


@pytest.mark.slow
@pytest.mark.parametrize("num_segments", [255, 256, 65_535, 65_536])
def test_the_sort_key_holds_the_id_of_dropped_rows(num_segments):
    assert_exact(np.int32([num_segments, 0, num_segments - 1, num_segments]), num_segments)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("form", SOME_FORMS)
def test_64_bits(form):
    x, entries, plain = case(form, 45, 9, dtype=np.float64, index=np.int64)
    x += 2.0**-30
    sums = summing(9, np.float64)(x, entries)
    np.testing.assert_array_equal(sums, cases.gather_sum(x, plain, 9))
    y = cases.whole_numbers((9, 3, 2), np.float64)
    np.testing.assert_array_equal(dotting()(x[0], y, entries), cases.gather_dot(x[0], y, plain))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["unsorted", *SOME_FORMS])
def test_more_entries_than_positions_are_summed_in_parts(form, monkeypatch):
    monkeypatch.setattr(xla, "_MOST_ENTRIES", 8)
    x, entries, plain = case(form, 15, 3, dtype=jnp.bfloat16)
    expected = cases.gather_sum(x, plain, 3).astype(jnp.bfloat16)
    np.testing.assert_array_equal(summing(3, jnp.bfloat16)(x, entries), expected)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float16, jnp.bfloat16])
def test_partial_sums_stay_in_float32(dtype):
    sums = summing(1)(np.ones((1, 2049, 1, 1), dtype), Entries(None, None))
    assert (sums.dtype, sums.item()) == (np.float32, 2049)


def test_skewed_degrees_give_the_same_bits_with_and_without_edges():
    ids, segments = np.random.default_rng(0).zipf(1.3, (2, 3000)).astype(np.int32) % 50
    x, weights = reference.normal((50, 9)), reference.normal((3000,), seed=1)

    @jax.jit
    def both(edges):
        options = {"weights": weights, "implementation": "xla"}
        return jl.gather_sum(x, edges, **options), jl.gather_sum(x, ids, segments, 50, **options)

    with_edges, without = both(jl.Edges(ids, segments, 50, 50))
    np.testing.assert_array_equal(with_edges, without)
    expected = reference.gather_sum(x, ids, segments, 50, weights)
    np.testing.assert_allclose(with_edges, expected, atol=1e-4)


@pytest.mark.slow
def test_edges_with_far_more_rows_than_edges():
    ids, segments = np.int32([900, 7, 900]), np.int32([1, 1, 640])
    x, weights = reference.normal((1000, 2)), reference.normal((3,), seed=1)

    def plain(x, weights):
        sums = jax.ops.segment_sum(weights[:, None] * x[ids], segments, 1000)
        return sums, jax.ops.segment_max(x[ids], segments, 1000), (x[ids] * x[segments]).sum(1)

    def ours(x, weights):
        edges, options = jl.Edges(ids, segments, 1000, 1000), {"implementation": "xla"}
        sums = jl.gather_sum(x, edges, weights=weights, **options)
        return sums, jl.gather_max(x, edges, **options), jl.gather_dot(x, edges, x, **options)

    def with_gradients(layer):
        results, pull_back = jax.vjp(layer, x, weights)
        return results, pull_back(jax.tree.map(jnp.ones_like, results))

    actual, expected = jax.jit(lambda: (with_gradients(ours), with_gradients(plain)))()
    jax.tree.map(reference.assert_close, actual, expected)


def test_a_hot_segment_does_not_drift():
    ids = np.zeros(2**22, np.int32)
    sums = summing(5)(np.full((1, 1, 1, 1), 0.1, np.float32), Entries(ids, ids, order=ids))
    np.testing.assert_allclose(sums[0, 0], 0.1 * 2**22, rtol=1e-6)


@pytest.mark.parametrize(("pieces", "is_divided"), [(2**28 - 1, True), (2**28, False)])
def test_slots_are_never_counted_past_int32(pieces, is_divided):
    program = jax.make_jaxpr(lambda: xla_sorted_sum._number_slots(pieces, 8))()
    assert any(eqn.primitive is lax.div_p for eqn in program.eqns) == is_divided


@contextlib.contextmanager
def as_for_cuda():
    """Makes a CPU run the branches that are meant for an NVIDIA GPU."""
    with mock.patch.object(lax, "platform_dependent", lambda cuda, **_: cuda()):
        xla_sorted_sum.take_and_broadcast.clear_cache()
        try:
            yield
        finally:
            xla_sorted_sum.take_and_broadcast.clear_cache()


@pytest.mark.parametrize(
    ("dtype", "num_segments", "most_to_fold"),
    [
        (jnp.bfloat16, 30, 0),
        pytest.param(np.float16, 700, 0, marks=pytest.mark.slow),
        pytest.param(np.float32, 9000, 0, marks=pytest.mark.slow),
        pytest.param(np.float16, 30, 10**6, marks=pytest.mark.slow),
    ],
)
def test_the_form_for_gpus_with_skew_empty_segments_dropped_ids_and_nan(
    dtype, num_segments, most_to_fold, monkeypatch
):
    monkeypatch.setattr(xla_sorted_sum, "_MOST_ELEMENTS_TO_FOLD", most_to_fold)
    lengths = [edge + i for edge in (1, 8, 16, 24, 136, 272, 408, 792) for i in (-1, 0, 1)]
    ids = with_lengths(lengths + [0] * (num_segments - len(lengths)) + [70])
    data = cases.whole_numbers((len(ids), 9), dtype)
    data[ids == num_segments] = np.nan
    ids[np.flatnonzero(ids == num_segments)[::2]] = -1
    # These must reach one element of their own segment's sum, and nothing else.
    for column, (segment, value) in enumerate([(1, np.nan), (23, np.nan), (13, np.inf)]):
        data[np.flatnonzero(ids == segment)[-1], column] = value

    with as_for_cuda():
        lowered = summing(num_segments, dtype).lower(data[None, :, None], Entries(None, ids))
    assert "reduce_window" in lowered.as_text()
    assert "while" not in lowered.as_text()
    sums = np.asarray(lowered.compile()(data[None, :, None], Entries(None, ids)))[0, :, 0]
    expected = reference.segment_sum(data, ids, num_segments).astype(dtype)
    assert np.isnan(expected.astype(np.float32)).sum() == 2
    np.testing.assert_array_equal(sums.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("form", ["unsorted-indexed", "sorted-indexed-weighted", "bags-weighted"])
def test_the_form_for_gpus_gives_the_right_sums_and_maxima(form, monkeypatch):
    monkeypatch.setattr(xla_sorted_sum, "_MOST_ELEMENTS_TO_FOLD", 0)
    x, entries, plain = case(form, 6 * 1297, 6)

    def both(x, entries):
        maxima = xla.gather_extreme(x, entries._replace(weights=None), 6, True, False)
        return xla.gather_sum(x, entries, 6, np.float32, False), maxima

    with as_for_cuda():
        sums, maxima = jax.jit(both)(x, entries)
    np.testing.assert_array_equal(sums, cases.gather_sum(x, plain, 6))
    expected, _ = reference.gather_max(x.swapaxes(0, 1), *plain[:2], 6, np.zeros(6))
    np.testing.assert_array_equal(maxima, expected.swapaxes(0, 1))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_no_order_is_left_to_the_compiler(platform):
    export = jax.export.export(summing(1000, jnp.bfloat16), platforms=[platform])
    program = export(*specs(2**24, 1000, 256)).mlir_module()
    scatters = re.findall(r'"stablehlo.scatter".*', program)
    assert scatters
    assert all("unique_indices = true" in scatter for scatter in scatters)
    assert not re.search(r"stablehlo.reduce\b.*f32", program)
    x, entries = specs(2**24, 1000, 300)
    table = Spec(x.shape[1:], x.dtype)
    dots = jax.export.export(dotting(), platforms=[platform])(table, table, entries).mlir_module()
    assert not re.search(r"stablehlo.(reduce|dot).*f32", dots)


@pytest.mark.parametrize("num_segments", [8, 4000])
def test_the_gathered_rows_are_never_held(num_segments):
    # In float32, because JAX 0.10 on a CPU widens a bfloat16 array before any loop that reads it.
    x, entries = specs(2**16, 100, 128, np.float32)
    y, gathered = Spec(x.shape[1:], x.dtype), 2**16 * 256 * 4
    for lowered in (summing(num_segments).lower(x, entries), dotting().lower(y, y, entries)):
        assert lowered.compile().memory_analysis().temp_size_in_bytes < gathered / 3


@pytest.mark.parametrize("form", SOME_FORMS)
def test_captures_no_array_which_custom_partitioning_would_refuse(form):
    x, entries, _ = case(form, 999, 9)
    assert not jax.make_jaxpr(lambda *a: xla.gather_sum(*a, 9, np.float32, True))(x, entries).consts
    assert not jax.make_jaxpr(xla.gather_dot)(x[0], x[0, :3], entries).consts


@pytest.mark.parametrize("split", ["table", "weights", "indices"])
def test_inside_shard_map_where_only_some_operands_vary(split):
    x, entries, plain = case("unsorted-indexed-weighted", 90, 9)
    y = cases.whole_numbers((9, 3, 2))

    def local(x, y, entries):
        def vary(a, name):
            return lax.pcast(a, "d", to="varying") if name == split else a

        x, weights = vary(x, "table"), vary(entries.weights, "weights")
        entries = Entries(entries.sources, vary(entries.targets, "indices"), weights)
        return xla.gather_sum(x, entries, 9, np.float32, False), xla.gather_dot(x[0], y, entries)

    mesh = jax.sharding.Mesh(jax.devices()[:1], "d")
    mapped = jax.shard_map(local, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("d"))
    sums, dots = jax.jit(mapped)(x, y, entries)
    np.testing.assert_array_equal(sums, cases.gather_sum(x, plain, 9))
    np.testing.assert_array_equal(dots, cases.gather_dot(x[0], y, plain))


@pytest.mark.slow
@pytest.mark.parametrize("form", SOME_FORMS)
def test_exports_with_symbolic_shapes(form):
    def both(x, y, entries):
        entries = jax.tree.map(jnp.ravel, entries) if "bags" in form else entries
        sums = xla.gather_sum(x, entries, y.shape[0], x.dtype, False)
        return sums, xla.gather_dot(x[0], y, entries)

    size, each, rows, width, count = jax.export.symbolic_shape("size, each, rows, width, count")
    lead = (size, each) if "bags" in form else (count,)
    x = Spec((2, rows if "indexed" in form else count, 3, width), np.float32)
    entries = jax.tree.map(lambda a: Spec((*lead, *a.shape[1:]), a.dtype), case(form, 6, 2)[1])
    exported = jax.export.export(jax.jit(both))(x, Spec((size, 3, width), np.float32), entries)
    x, entries, plain = case(form, 700, 4)
    y = cases.whole_numbers((4, 3, 2))
    entries = jax.tree.map(lambda a: a.reshape(4, -1), entries) if "bags" in form else entries
    sums, dots = exported.call(x, y, entries)
    np.testing.assert_array_equal(sums, cases.gather_sum(x, plain, 4))
    np.testing.assert_array_equal(dots, cases.gather_dot(x[0], y, plain))
