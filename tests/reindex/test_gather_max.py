"""gather_max on every backend, against NumPy, the unfused functions and PyTorch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jaxlayers as jl
from tests import reference
from tests.reference import assert_close, normal, uniform_ids

pytestmark = pytest.mark.usefixtures("unoptimized")

# Few distinct values, so that many entries tie. Some ids of each kind are out of range.
X, COTANGENT = uniform_ids((7, 2, 19), -3, 1).astype(np.float32), normal((5, 2, 19))
IDS, SEGMENTS = uniform_ids(20, -1, 8), uniform_ids(20, -1, 6, seed=2)
BAGS = np.repeat(np.arange(5), 4)


def with_gradient(function, x, cotangent):
    out, pull_back = jax.vjp(function, x)
    return out, pull_back(cotangent)[0]


@functools.partial(jax.jit, static_argnums=4)
def each_form(x, ids, segments, cotangent, implementation):
    largest = functools.partial(jl.gather_max, mode="fill", implementation=implementation)
    forms = [(ids, segments, 5), (jl.Edges(ids, segments, 7, 5),), (ids.reshape(5, 4),)]
    return [with_gradient(lambda x, e=entries: largest(x, *e), x, cotangent) for entries in forms]


def check_each_form(x, ids, segments, implementation):
    cotangent = COTANGENT.astype(x.dtype)
    results = each_form(x, ids, segments, cotangent, implementation)
    for result, targets in zip(results, (segments, segments, BAGS), strict=True):
        maxima, gradient = reference.gather_max(x, ids, targets, 5, cotangent)
        np.testing.assert_array_equal(result[0], maxima.astype(x.dtype), strict=True)
        assert_close(result[1], gradient, x.dtype)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(jnp.bfloat16, marks=pytest.mark.slow)])
def test_segments_edges_and_bags(implementation, dtype):
    check_each_form(X.astype(dtype), IDS, SEGMENTS, implementation)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", [None, "xla"])
@given(st.lists(st.tuples(st.integers(-1, 7), st.integers(-1, 5)), min_size=20, max_size=20))
def test_any_entries(implementation, entries):
    check_each_form(X, *np.int32(entries).T, implementation)


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.float16, jnp.float8_e4m3fn])
def test_other_dtypes(dtype):
    x, ids = np.abs(X).astype(dtype), IDS % 7
    expected = jl.segment_max(x[ids], SEGMENTS, 9, mode="fill", implementation="xla")
    maxima = jl.gather_max(x, ids, SEGMENTS, 9, mode="fill")
    np.testing.assert_array_equal(maxima, expected, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("mode", [None, "clip", "wrap"])
def test_bad_indices_behave_as_in_the_unfused_functions(implementation, mode):
    options = {"mode": mode, "implementation": implementation, "empty": 5}

    @jax.jit
    def both(ids, segments):
        def unfused(x):
            return jl.segment_max(jl.batch_reindex(x, ids, mode=mode), segments, 5, **options)

        def fused(x):
            return jl.gather_max(x, jl.Edges(ids, segments, 7, 5), **options)

        return [with_gradient(f, X, COTANGENT) for f in (fused, unfused)]

    fused, unfused = both(IDS, SEGMENTS)
    assert np.isnan(fused[0]).any() == (mode is None)
    jax.tree.map(assert_close, fused, unfused)


def test_nans_infinities_and_empty_segments(implementation):
    x, options = np.float32([np.nan, -np.inf, 2]), {"empty": 7, "implementation": implementation}
    ids, segments = [2, 0, 2, 1, 0, -1, 2], [0, 0, 0, 1, -1, 2, 3]
    maxima = jl.gather_max(x, ids, segments, 5, mode="fill", **options)
    np.testing.assert_array_equal(maxima, [np.nan, -np.inf, 7, 2, 7])
    # With no mode, the segment whose only index is out of range is marked, and is not empty.
    marked = jax.jit(lambda ids: jl.gather_max(x, ids, **options))(np.int32([[2], [3]]))
    np.testing.assert_array_equal(marked, [2, np.nan])


@pytest.mark.slow
def test_against_finite_differences(x64):
    layer = jax.jit(lambda x: jl.gather_max(x, IDS, SEGMENTS, 5, empty=0, mode="fill") ** 2)
    check_grads(layer, (jnp.asarray(normal((7, 3), np.float64)),), order=2)


def test_jacobians_in_both_modes():
    x, ids = X[:, 0, :2], IDS.reshape(5, 4) % 7
    expected = jax.jacrev(lambda x: x[ids].max(1))(jnp.asarray(x))
    for jacobian in (jax.jacfwd, jax.jacrev):
        assert_close(jax.jit(jacobian(lambda x: jl.gather_max(x, ids)))(x), expected)


@pytest.mark.parametrize(
    ("rows", "width", "shape"), [(0, 2, (3, 2)), (4, 0, (3, 2)), (4, 2, (0, 2)), (4, 2, (3, 0))]
)
def test_empty_sizes(rows, width, shape):
    def bags(x):
        return jl.gather_max(x, np.zeros(shape, int), empty=7, mode="fill")

    x, cotangent = jnp.ones((rows, width)), jnp.ones((shape[0], width))
    maxima, gradient = jax.jit(functools.partial(with_gradient, bags))(x, cotangent)
    np.testing.assert_array_equal(maxima, 7 * cotangent, strict=True)
    np.testing.assert_array_equal(gradient, 0 * x, strict=True)


@pytest.mark.parametrize("implementation", [None, pytest.param("xla", marks=pytest.mark.slow)])
def test_nothing_holds_the_gathered_rows(implementation):
    def loss(x, ids):
        return (jl.gather_max(x, ids, ids[::-1], 100, implementation=implementation) ** 2).sum()

    shapes = jax.ShapeDtypeStruct((100, 512), "f4"), jax.ShapeDtypeStruct((2**16,), "i4")
    memory = jax.jit(jax.grad(loss)).lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**16 * 512 * 4 / 3


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize("ids_spec", [P(), P("a")])
def test_a_table_split_by_row_gets_its_gradient_where_it_lies(ids_spec):
    x, ids = np.concatenate([X, X[:1]]), IDS[:16]

    def gradient(x, ids, segments):
        return jax.grad(lambda x: jl.gather_max(x, ids, segments, 5, empty=0, mode="fill").sum())(x)

    with jax.set_mesh(jax.make_mesh((4, 2), ("a", "b"), (AxisType.Explicit,) * 2)):
        arrays = jax.device_put((x, ids, SEGMENTS[:16]), (P("b"), ids_spec, ids_spec))
        actual = jax.jit(gradient)(*arrays)
    assert actual.sharding.spec[0] == "b"
    assert_close(actual, reference.gather_max(x, ids, SEGMENTS[:16], 5, np.ones(5))[1])


@pytest.mark.slow
def test_export_with_symbolic_sizes():
    def step(x, ids):
        return jax.value_and_grad(lambda x: jl.gather_max(x, ids, empty=0, mode="fill").sum())(x)

    rows, bags = jax.export.symbolic_shape("rows, bags")
    shapes = jax.ShapeDtypeStruct((rows, 2, 19), "f4"), jax.ShapeDtypeStruct((bags, 4), "i4")
    exported, ids = jax.export.export(jax.jit(step))(*shapes), IDS.reshape(5, 4)
    jax.tree.map(assert_close, exported.call(X, ids), step(X, ids))


def test_against_the_embedding_bag_of_pytorch():
    torch = pytest.importorskip("torch")
    x, ids = normal((40, 9)), uniform_ids((6, 11), 0, 40)
    ids[2] = 0
    table = torch.tensor(x, requires_grad=True)
    theirs = torch.nn.functional.embedding_bag(torch.tensor(ids), table, mode="max", padding_idx=0)
    theirs.backward(theirs.detach())
    padded = np.where(ids == 0, -1, ids)
    ours, pull_back = jax.vjp(lambda x: jl.gather_max(x, padded, empty=0, mode="fill"), x)
    np.testing.assert_array_equal(ours, theirs.detach())
    np.testing.assert_allclose(pull_back(ours)[0], table.grad, 1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jl.gather_max(X * 1j, [0]), TypeError, "x must be real"),
        (lambda: jl.gather_max(X, [7]), IndexError, r"indices\[0\] is 7"),
        (lambda: jl.gather_max(X, [0], empty=X[0]), TypeError, "empty must be a constant scalar"),
        (lambda: jl.gather_max(IDS, [0], empty=-np.inf), ValueError, "empty -inf does not fit x"),
        (lambda: jl.gather_max(X, jl.Edges([0], [0], 7, 5).T), ValueError, "7 rows .* num_rows=5"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
