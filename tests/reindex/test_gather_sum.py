"""gather_sum, gather_dot and Edges on every backend, against float64 NumPy and PyTorch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxlayers as jl
from tests import reference
from tests.reference import assert_close, normal, uniform_ids

X, Y, W = normal((7, 2, 3)), normal((5, 2, 3), seed=3), normal((12, 2), seed=4)
# Some of each are out of range.
IDS, SEGMENTS = uniform_ids(12, -1, 8), uniform_ids(12, -1, 6, seed=2)
BAGS = np.repeat(np.arange(4), 3)


@pytest.fixture
def add(implementation):
    return functools.partial(jl.gather_sum, mode="fill", implementation=implementation)


@pytest.fixture
def dot(implementation):
    return functools.partial(jl.gather_dot, mode="fill", implementation=implementation)


@pytest.mark.parametrize(
    ("dtype", "weights", "mean"),
    [
        (np.float32, None, True),
        (np.float32, W, False),
        (jnp.bfloat16, np.abs(W[:, 0]), True),
        (np.float16, normal((12, 2, 3)), False),
        (np.complex64, W[:, 0] * (1 + 2j), False),
        (np.int32, 3 * W, False),
    ],
)
def test_segments_edges_and_bags(add, dtype, weights, mean):
    x = (X * (1 - 1j) if dtype == np.complex64 else 4 * X).astype(dtype)
    w = None if weights is None else weights.astype(dtype)
    in_bags = None if w is None else w.reshape(4, 3, *w.shape[1:])

    @jax.jit
    def each_form(x, ids, segments):
        return (
            add(x, ids, segments, 5, weights=w, mean=mean),
            add(x, jl.Edges(ids, segments, 7, 5), weights=w, mean=mean),
            add(x, ids.reshape(4, 3), weights=in_bags, mean=mean),
        )

    raw, presorted, bags = each_form(x, IDS, SEGMENTS)
    assert_close(raw, reference.gather_sum(x, IDS, SEGMENTS, 5, w, mean), dtype)
    assert_close(presorted, reference.gather_sum(x, IDS, SEGMENTS, 5, w, mean), dtype)
    assert_close(bags, reference.gather_sum(x, IDS, BAGS, 4, w, mean), dtype)


@pytest.mark.parametrize(
    "dtypes", [("float32",) * 2, ("bfloat16", "float32"), ("float16",) * 2, ("complex64",) * 2]
)
def test_dots(dot, dtypes):
    x, y = normal((7, 2, 19), jnp.dtype(dtypes[0])), normal((5, 2, 19), jnp.dtype(dtypes[1]), 1)
    expected = reference.gather_dot(x, IDS, y, SEGMENTS)
    assert_close(dot(x, IDS, y, SEGMENTS), expected, dtypes[1])
    assert_close(dot(x, jl.Edges(IDS, SEGMENTS, 7, 5), y), expected, dtypes[1])


@pytest.mark.usefixtures("unoptimized")
@pytest.mark.parametrize("mean", [False, True])
def test_weights_broadcast(mean):
    shapes = [(4, 3, 1, 1), (4, 3, 2, 1), (4, 3, 1, 3), (1, 3, 2), (4, 1), (1, 1, 1, 3), ()]
    weights, ids = [1 + np.abs(normal(shape)) for shape in shapes], IDS.reshape(4, 3) % 7

    def plain(x, ids, weights, mean):
        weights = jnp.broadcast_to(weights[(..., *[None] * (4 - weights.ndim))], (4, 3, 2, 3))
        return (x[ids] * weights).sum(1) / (weights.sum(1) if mean else 1)

    def results(bag):
        def layers(x, weights):
            return [bag(x, ids, weights=w, mean=mean) for w in weights]

        out, pull_back = jax.vjp(layers, X, weights)
        return out, pull_back(out)

    actual, expected = jax.jit(lambda: (results(jl.gather_sum), results(plain)))()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), actual, expected)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_wide_dot_does_not_drift(implementation):
    x = jnp.full((1, 4_000_003), 0.1)
    dots = jl.gather_dot(x, [0], jnp.ones_like(x), [0], implementation=implementation)
    np.testing.assert_allclose(dots, [400_000.3], 1e-5)


def test_integers_are_not_rounded_to_half_precision_first():
    counts, ones = np.array([257, -256], np.int32), jnp.ones(2, jnp.bfloat16)
    assert jl.gather_sum(ones, [0, 1], weights=counts) == 1
    assert jl.gather_sum(counts, [0, 1], weights=ones) == 1
    assert jl.gather_dot(counts[None], 0, ones[None], 0) == 1
    mean = jl.gather_sum(ones.astype(np.float16), [0, 1], weights=[70_000, 70_000], mean=True)
    assert (mean, mean.dtype) == (1, np.float16)


def test_an_8_bit_table_takes_wider_weights():
    x = X.astype(jnp.float8_e4m3fn)
    sums = jl.gather_sum(x, IDS, SEGMENTS, 5, weights=W, mode="fill")
    assert_close(sums, reference.gather_sum(x.astype(np.float32), IDS, SEGMENTS, 5, W))
    assert_close(jl.gather_dot(x, 1, Y, 2), (x[1].astype(np.float64) * Y[2]).sum(-1))


def test_dots_of_integers_and_of_indices_that_broadcast():
    x = uniform_ids((7, 3), -9, 9)
    expected = np.einsum("id,jd->ij", x[[1, 4]], x[[0, 6, 6]])
    np.testing.assert_array_equal(jl.gather_dot(x, [[1], [4]], x, [0, 6, 6]), expected)


@pytest.mark.parametrize("presorted", [False, True])
def test_gradients_are_the_family_itself(add, dot, presorted, implementation):
    entries = (jl.Edges(IDS, SEGMENTS, 7, 5),) if presorted else (IDS, SEGMENTS, 5)
    others = () if presorted else (SEGMENTS,)
    of_sum = jax.jit(jax.grad(lambda x, w: (add(x, *entries, weights=w) * Y).sum(), (0, 1)))
    of_dot = jax.jit(jax.grad(lambda x, y: (dot(x, entries[0], y, *others) * W).sum(), (0, 1)))
    for_x = reference.gather_sum(Y, SEGMENTS, IDS, 7, W)
    for_w, for_y = (
        reference.gather_dot(X, IDS, Y, SEGMENTS),
        reference.gather_sum(X, IDS, SEGMENTS, 5, W),
    )
    jax.tree.map(assert_close, (of_sum(X, W), of_dot(X, Y)), ((for_x, for_w), (for_x, for_y)))
    races = "unique_indices = false" in of_sum.lower(X, W).as_text()
    assert races == (implementation == "atomic")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_against_finite_differences(dtype, x64):
    x, y, w = (jnp.asarray(normal(a.shape, dtype, seed)) for seed, a in enumerate((X, Y, W)))

    @jax.jit
    def layers(x, y, w):
        bags = jl.gather_sum(
            x, IDS.reshape(4, 3), weights=w.reshape(4, 3, 2) + 5, mean=True, mode="fill"
        )
        scores = jl.gather_dot(x, IDS, y, SEGMENTS, mode="fill")
        return bags, jl.gather_sum(x, IDS, SEGMENTS, 5, weights=scores, mode="fill")

    check_grads(layers, (x, y, w), order=2 if dtype == np.float64 else 1)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, "fill", "clip", "wrap", "promise_in_bounds"])
def test_bad_indices_behave_as_in_the_unfused_functions(implementation, mode):
    options = {"mode": mode, "implementation": implementation}

    @jax.jit
    def both(x, ids, segments):
        rows, edges = jl.batch_reindex(x, ids, mode=mode), jl.Edges(ids, segments, 7, 5)
        sums = jl.segment_sum(rows, segments, 5, mode=mode)
        dots = (rows * jl.batch_reindex(Y, segments, mode=mode)).sum(-1)
        return (
            (jl.gather_sum(x, ids, segments, 5, **options), sums),
            (jl.gather_sum(x, edges, **options), sums),
            (jl.gather_sum(x, ids.reshape(4, 3), **options), rows.reshape(4, 3, 2, 3).sum(1)),
            (jl.gather_dot(x, edges, Y, **options), dots),
        )

    for fused, unfused in both(X, IDS, SEGMENTS):
        assert np.isnan(fused).any() == (mode in (None, "promise_in_bounds"))
        np.testing.assert_allclose(fused, unfused, 1e-5, 1e-6)


def test_a_bad_index_passes_on_no_gradient():
    gradient = jax.grad(lambda x, w, ids: jl.gather_sum(x, ids, weights=w).sum(), (0, 1))
    x, w = jax.jit(gradient)(jnp.array([2.0, 3.0]), jnp.array([5.0, 7.0]), jnp.array([1, 2]))
    assert (x.tolist(), w.tolist()) == ([0, 5], [3, 0])


@pytest.mark.parametrize("presorted", [False, True])
def test_bad_indices_raise(presorted):
    def layer(ids, segments, mode):
        entries = (jl.Edges(ids, segments, 7, 5),) if presorted else (ids, segments, 5)
        return jl.gather_sum(X, *entries, mode=mode)

    with pytest.raises(IndexError, match=r"segment_ids\[1\] is 5, outside \[0, 5\)"):
        layer([0, 6], [0, 5], None)
    with pytest.raises(Exception, match=r"indices\[1\] is 7, outside \[0, 7\)"):
        jax.jit(layer, static_argnums=2)(np.array([0, 7]), np.array([0, 1]), "raise").tolist()


def test_a_nan_stays_in_its_segment_and_a_dropped_one_nowhere(add):
    x, weights = np.float32([np.nan, 1, 2]), np.float32([1, np.nan, np.inf, 3, 1])
    sums = add(x, [0, -1, 1, 2, 0], [0, 1, 3, 1, -1], 3, weights=weights)
    np.testing.assert_array_equal(sums, [np.nan, 6, 0])


@pytest.mark.slow
def test_half_precision_is_rounded_once(add):
    x, ids = jnp.ones((2, 4), jnp.bfloat16), np.zeros((1, 771), np.int32)
    assert float(add(x, ids)[0, 0]) == 772
    assert float(add(x, ids, dtype=jnp.float32)[0, 0]) == 771
    assert add(x, ids, weights=np.ones((1, 771), np.float32)).dtype == np.float32
    gradient = jax.grad(lambda x: add(x, ids, dtype=jnp.bfloat16).sum())(jnp.ones((2, 4)))
    assert (gradient.dtype, float(gradient[0, 0])) == (np.float32, 771)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "width", "shape"), [(0, 2, (3, 2)), (4, 0, (3, 2)), (4, 2, (0, 2)), (4, 2, (3, 0))]
)
def test_empty_sizes(rows, width, shape):
    x, ids = jnp.ones((rows, width)), jnp.zeros(shape, int) - int(rows > 0)

    def layers(x, w):
        edges = jl.Edges(ids, ids * 0, rows, 3)
        bags = jl.gather_sum(x, ids, weights=w, mean=True, mode="fill")
        return (
            bags,
            jl.gather_sum(x, edges, mode="fill"),
            jl.gather_dot(x, ids, x, ids, mode="fill"),
        )

    results, pull_back = jax.vjp(jax.jit(layers), x, jnp.ones(shape))
    shapes = [(shape[0], width), (3, width), shape, x.shape, shape]
    for result, expected in zip((*results, *pull_back(results)), shapes, strict=True):
        np.testing.assert_array_equal(result, np.zeros(expected, np.float32), strict=True)


def test_edges_as_a_pytree():
    edges = jl.Edges(IDS, SEGMENTS, 7, 5)
    layer = jax.jit(functools.partial(jl.gather_sum, X, mode="fill"))
    assert "sort" not in layer.lower(edges).as_text().replace("sorted", "")
    assert (edges.num_rows, edges.num_segments, edges.indices.tolist()) == (7, 5, IDS.tolist())
    # Cut, they are other edges, for which the order is wrong.
    first = layer(jax.tree.map(lambda leaf: leaf[:6], edges))
    assert_close(first, reference.gather_sum(X, IDS[:6], SEGMENTS[:6], 5))
    order = np.random.default_rng(0).permutation(12)
    shuffled = layer(jax.tree.map(lambda leaf: leaf[order], edges), weights=W[order])
    assert_close(shuffled, reference.gather_sum(X, IDS, SEGMENTS, 5, W))
    with pytest.raises(ValueError, match="Incompatible shapes"):
        jax.tree.map(lambda leaf: jnp.where(order < 6, leaf, jnp.zeros((), leaf.dtype)), edges)
    exported = jax.export.deserialize(jax.export.export(layer)(edges).serialize())
    assert_close(exported.call(edges), reference.gather_sum(X, IDS, SEGMENTS, 5))
    stacked = jax.vmap(lambda *ids: jl.Edges(*ids, 7, 5))(IDS.reshape(2, 6), SEGMENTS.reshape(2, 6))
    for sums in (jax.lax.map(layer, stacked), jax.vmap(layer)(stacked)):
        assert_close(sums[1], reference.gather_sum(X, IDS[6:], SEGMENTS[6:], 5))


@pytest.mark.slow
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_nothing_holds_the_gathered_rows(implementation):
    def loss(x, w, ids):
        sums = jl.gather_sum(x, ids, ids, 100, weights=w, implementation=implementation)
        return jl.gather_dot(sums, ids, x, ids, implementation=implementation).sum()

    shapes = [((100, 512), "f4"), ((2**16,), "f4"), ((2**16,), "i4")]
    step = jax.jit(jax.grad(loss, (0, 1))).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes))
    assert step.compile().memory_analysis().temp_size_in_bytes < 2**16 * 512 * 4 / 2


@pytest.mark.slow
def test_export_with_symbolic_sizes():
    def layer(x, ids):
        return jl.gather_sum(x, ids, weights=jl.gather_dot(x, ids, x, ids), mean=True)

    rows, bags = jax.export.symbolic_shape("rows, bags")
    shapes = jax.ShapeDtypeStruct((rows, 2, 3), "f4"), jax.ShapeDtypeStruct((bags, 3), "i4")
    exported, ids = jax.export.export(jax.jit(layer))(*shapes), IDS.reshape(4, 3) % 7
    np.testing.assert_allclose(exported.call(X, ids), layer(X, ids), 1e-5, 1e-6)


@pytest.mark.parametrize("mean", [False, True])
def test_against_the_embedding_bag_of_pytorch(mean):
    torch = pytest.importorskip("torch")
    x, ids, w = normal((40, 9)), uniform_ids((6, 11), 0, 40), None if mean else normal((6, 11))
    inputs = [None if a is None else torch.tensor(a, requires_grad=True) for a in (x, w)]
    theirs = torch.nn.functional.embedding_bag(
        torch.tensor(ids),
        inputs[0],
        mode="mean" if mean else "sum",
        per_sample_weights=inputs[1],
        padding_idx=ids[0, 0],
    )
    theirs.backward(theirs.detach())
    padded = np.where(ids == ids[0, 0], -1, ids)
    ours, pull_back = jax.vjp(
        lambda x, w: jl.gather_sum(x, padded, weights=w, mean=mean, mode="fill"), x, w
    )
    np.testing.assert_allclose(ours, theirs.detach(), 1e-5, 1e-5)
    for gradient, tensor in zip(jax.tree.leaves(pull_back(ours)), inputs, strict=False):
        np.testing.assert_allclose(gradient, tensor.grad, 1e-5, 1e-4)


@pytest.mark.filterwarnings("ignore:Sparse:UserWarning")
def test_against_the_sparse_products_of_pytorch():
    torch = pytest.importorskip("torch")
    x, y, (rows, columns) = normal((7, 9)), normal((5, 9), seed=1), np.nonzero(normal((5, 7)) > 0)
    w, edges = normal(len(rows), seed=2), jl.Edges(columns, rows, 7, 5)
    matrix = torch.sparse_coo_tensor(np.stack([rows, columns]), w, (5, 7)).to_sparse_csr()
    sampled = torch.sparse.sampled_addmm(matrix, torch.tensor(y), torch.tensor(x.T), beta=0)
    np.testing.assert_allclose(
        jl.gather_sum(x, edges, weights=w), matrix @ torch.tensor(x), 1e-5, 1e-6
    )
    np.testing.assert_allclose(jl.gather_dot(x, edges, y), sampled.values(), 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: jl.gather_sum(X, [0, 1], [0], 2),
            ValueError,
            r"\(2,\) but segment_ids has \(1,\)",
        ),
        (lambda: jl.gather_sum(X, [0], num_segments=2), ValueError, "With no segment_ids"),
        (lambda: jl.gather_sum(X, 0), ValueError, r"got shape \(\)"),
        (
            lambda: jl.gather_sum(X, [0, 1], weights=W[:2, [0, 1, 0]]),
            ValueError,
            r"weights has shape \(2, 3\)",
        ),
        (
            lambda: jl.gather_sum(X, [[0, 1]], weights=[2.0]),
            ValueError,
            r"weights has shape \(1,\)",
        ),
        (lambda: jl.gather_sum(X, [0], mean="sum"), TypeError, "mean must be True or False"),
        (lambda: jl.gather_sum({"x": X}, [0]), TypeError, "x must be one array, got a dict"),
        (lambda: jl.gather_sum([np.int64([2**40])], [0]), OverflowError, "do not fit"),
        (lambda: jl.gather_sum(X, [0], jl.Edges([0], [0], 7, 5)), TypeError, r"\.segment_ids"),
        (lambda: jl.gather_sum(X > 0, [0]), TypeError, "x must be numbers"),
        (lambda: jl.gather_sum(X, [0], dtype=int), TypeError, "dtype must be floating"),
        (lambda: jl.gather_sum(X, np.ma.masked_equal([0, 1], 1)), TypeError, "masked values"),
        (
            lambda: jl.gather_sum(Y, jl.Edges([0], [0], 7, 5)),
            ValueError,
            "x has 5 rows .* num_rows=7",
        ),
        (lambda: jl.gather_sum(X, jl.Edges([0], [0], 7, 5), [0]), TypeError, "pass no others"),
        (lambda: jl.gather_dot(X, jl.Edges([0], [0], 7, 5), X), ValueError, "y has 7 rows"),
        (lambda: jl.gather_dot(X, [0], Y), TypeError, "needs other_indices"),
        (lambda: jl.gather_dot(X, [0], W, [0]), ValueError, r"\(2, 3\) but y has \(2,\)"),
        (lambda: jl.gather_dot(W[0], [0], W[0], [0]), ValueError, "needs 2 or more axes"),
        (lambda: jl.gather_dot(X, [0, 1], Y, [0, 1, 2]), ValueError, "shapes that broadcast"),
        (lambda: jl.Edges([0], [0], 7, -1), ValueError, "num_segments must be 0 or more"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
