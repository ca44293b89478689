"""The segment reductions other than the sum, against JAX, jraph, NumPy and SciPy."""

import collections
import functools

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest
import scipy.special
from jax.experimental import checkify
from jax.test_util import check_grads

import jaxlayers as jl
from tests.reference import assert_close, normal, uniform_ids, widen

# Segment 4 is empty, and two rows are dropped.
DATA, IDS = normal((12, 3)), np.int32([3, 0, 3, -1, 2, 0, 3, 1, 5, 0, 3, 2])
NAMES = [
    "segment_sum",
    "segment_mean",
    "segment_max",
    "segment_min",
    "segment_softmax",
    "segment_logsumexp",
]


def with_gradient(function, data):
    out, pull_back = jax.vjp(function, data)
    return out, pull_back(jnp.asarray(normal(out.shape, out.dtype, 5)))[0]


@pytest.mark.slow
@pytest.mark.usefixtures("default_promotion", "unoptimized")
@pytest.mark.parametrize("name", NAMES[:-1])
def test_against_jraph(implementation, name):
    ids = IDS % 4
    ours = functools.partial(getattr(jl, name), implementation=implementation)
    actual, expected = (
        jax.jit(lambda data, f=f: with_gradient(lambda x: f(x, ids, 5), data))(DATA)
        for f in (ours, getattr(jraph, name))
    )
    jax.tree.map(assert_close, actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["segment_max", "segment_min"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, np.uint32, np.bool_])
def test_extremes_agree_with_jax_on_ties_and_empty_segments(name, dtype):
    data = uniform_ids((12, 3), 0, 2).astype(dtype)
    floating = jnp.issubdtype(dtype, jnp.floating)
    if floating:
        data[IDS == 2] = [-np.inf, np.inf, 0]
    results = []
    for module in (jl, jax.ops):
        f = functools.partial(getattr(module, name), segment_ids=IDS, num_segments=5, mode="drop")
        results.append(jax.jit(functools.partial(with_gradient, f) if floating else f)(data))
    for ours, theirs in zip(*map(jax.tree.leaves, results), strict=True):
        assert ours.dtype == dtype
        np.testing.assert_allclose(
            widen(ours) * 1, widen(theirs) * 1, 2**-7 * (dtype == jnp.bfloat16) + 1e-6
        )


@pytest.mark.parametrize("name", NAMES)
def test_a_nan_reaches_only_its_segment(name):
    data = np.where(np.isin(np.arange(12), [1, 3])[:, None], np.nan, DATA)
    result = getattr(jl, name)(data, IDS, 5, mode="fill")
    segments = IDS if name == "segment_softmax" else np.arange(5)
    np.testing.assert_array_equal(np.isnan(result).all(1), segments == 0)
    assert not np.isnan(result[segments != 0]).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES[1:])
def test_against_finite_differences(name, x64):
    function = jax.jit(lambda x: getattr(jl, name)(x, IDS, 4, mode="fill") ** 2)
    check_grads(function, (jnp.asarray(DATA, np.float64),), order=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_axes_pytrees_and_dtype(name):
    function = functools.partial(getattr(jl, name), mode="fill")
    half = DATA.astype(jnp.bfloat16)
    tree = {"half": half.T.reshape(3, 4, 3), "pair": (DATA.T.reshape(3, 4, 3), None)}
    results = function(tree, IDS.reshape(4, 3), 5, axis=1, dtype=jnp.float32)
    for result, data in zip(jax.tree.leaves(results), (half.astype(np.float32), DATA), strict=True):
        assert_close(result.reshape(3, -1).T, function(data, IDS, 5), np.float32)


@pytest.mark.parametrize("kind", [list, tuple, collections.namedtuple("Pair", "a b")._make])
def test_a_sequence_is_rows_if_it_can_be_and_warns_if_it_could_be_a_pytree(kind):
    arrays = kind(np.arange(6).reshape(2, 3))
    assert jl.segment_sum(kind([1, 2]), [0, 0], 1).tolist() == [3]
    assert jl.segment_sum(arrays, [0, 0], 1).tolist() == [[3, 5, 7]]
    assert [x.tolist() for x in jl.segment_sum(arrays, [0, 0, 0], 1)] == [[3], [12]]
    with pytest.warns(UserWarning, match="It is read as rows") as caught:
        assert jl.segment_sum(kind(np.arange(4).reshape(2, 2)), [0, 0], 1).tolist() == [[2, 4]]
    assert caught[0].filename == __file__


def test_means_are_rounded_once_and_integers_give_floats():
    data = jnp.full(100_000, 3, jnp.float16)  # Their sum is above float16's largest.
    assert jl.segment_mean(data, jnp.zeros(100_000, int), 2).tolist() == [3, 0]
    assert jl.segment_mean(jnp.array([1, 2]), [0, 0]).tolist() == [1.5]


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_softmax_is_stable(dtype):
    logits = (1000 + 8 * DATA).astype(dtype)
    expected = np.zeros(logits.shape)
    for segment in range(4):
        expected[segment == IDS] = scipy.special.softmax(widen(logits)[segment == IDS], axis=0)
    assert_close(jl.segment_softmax(logits, IDS, 5, mode="fill"), expected, dtype)


@pytest.mark.parametrize("offset", [45, -45, 200, -200, -1e4, np.nan])
def test_extreme_logits_change_no_bit_of_another_segment(offset):
    softmax = functools.partial(jl.segment_softmax, segment_ids=IDS, num_segments=5, mode="fill")
    moved = np.where((IDS == 3)[:, None], DATA + np.float32(offset), DATA)
    before, after = np.asarray(softmax(DATA)), np.asarray(softmax(moved))
    np.testing.assert_array_equal(after[IDS != 3], before[IDS != 3])
    expected = scipy.special.softmax(widen(moved[IDS == 3]), axis=0)
    np.testing.assert_allclose(after[IDS == 3], expected, 1e-6)


def test_the_softmax_kernel_under_further_transformations(unoptimized):
    softmax = functools.partial(jl.segment_softmax, segment_ids=IDS, num_segments=5, mode="fill")
    hessian = jax.jit(jax.hessian(lambda x: (softmax(x) ** 3).sum()))(DATA[:, 0])
    columns = jax.jit(jax.vmap(softmax, 1, 1))(DATA)
    same = (IDS[:, None] == IDS[None]) & np.isin(IDS, range(5))[None]

    def dense(x):
        return jnp.where(
            same.any(0), jnp.exp(x) / jnp.maximum(same.astype("f4") @ jnp.exp(x), 1e-9), 0
        )

    assert_close(hessian, jax.jit(jax.hessian(lambda x: (dense(x) ** 3).sum()))(DATA[:, 0]))
    assert_close(columns, jax.jit(jax.vmap(dense, 1, 1))(DATA))


def test_softmax_passes_float_checks():
    def softmax(logits):
        return jl.segment_softmax(logits, [0, 1, 1, -1], 2, mode="fill")

    logits = jnp.array([-np.inf, np.inf, 0, 500])
    error, shares = checkify.checkify(softmax, checkify.float_checks)(logits)
    assert (error.get(), shares.tolist()) == (None, [0, 1, 0, 0])


def test_softmax_of_masked_and_dropped_rows():
    logits = jnp.array([-np.inf, -np.inf, 0, -np.inf, 0, np.nan, np.inf, 3, np.inf])
    ids = [0, 0, 1, 1, 1, -1, 2, 2, 2]
    shares, pull_back = jax.vjp(lambda x: jl.segment_softmax(x, ids, 3, mode="fill"), logits)
    assert shares.tolist() == [0, 0, 0.5, 0, 0.5, 0, 0.5, 0, 0.5]
    # The gradient of an entropy is infinite at a share of 0.
    (gradient,) = pull_back(jnp.where(shares == 0, np.inf, jnp.arange(9.0)))
    assert gradient.tolist() == [0, 0, -0.5, 0, 0.5, 0, -0.5, 0, 0.5]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("count", "segments"), [(0, 2), (2, 0)])
def test_empty_sizes(name, count, segments):
    result = getattr(jl, name)(jnp.ones((count, 3)), [0] * count, segments, mode="fill")
    value = {"segment_max": -np.inf, "segment_min": np.inf, "segment_logsumexp": -np.inf}.get(
        name, 0
    )
    rows = count if name == "segment_softmax" else segments
    np.testing.assert_array_equal(result, np.full((rows, 3), value, np.float32), strict=True)


@pytest.mark.parametrize("name", ["segment_max", "segment_min"])
def test_only_a_segment_with_no_row_is_empty(name):
    data = {"floats": jnp.array([-np.inf, np.inf, 3, 9]), "integers": jnp.int8([-128, 127, 3, 9])}
    reduce = functools.partial(getattr(jl, name), segment_ids=[0, 1, 3, -1], mode="fill", empty=7)
    results = reduce(data, num_segments=4)
    assert results["floats"].tolist() == [-np.inf, np.inf, 7, 3]
    assert results["integers"].tolist() == [-128, 127, 7, 3]
    with pytest.raises(ValueError, match=r"empty 0.5 does not fit data\['integers'\]"):
        reduce(data, empty=0.5)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, np.bool_])
def test_argmax_finds_the_first_maximum(dtype):
    data = uniform_ids((12, 3), 0, 3).astype(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        data[IDS == 2, 0], data[[6, 10], 1] = -np.inf, np.nan
    expected = np.full((5, 3), -1, np.int32)
    for segment in range(4):
        (rows,) = np.nonzero(segment == IDS)
        expected[segment] = rows[widen(data)[rows].argmax(0)]
    argmax = functools.partial(jl.segment_argmax, num_segments=5, mode="fill")
    np.testing.assert_array_equal(argmax(data, IDS), expected, strict=True)
    folded = argmax(data.T.reshape(3, 4, 3), IDS.reshape(4, 3), axis=1)
    np.testing.assert_array_equal(folded, expected.T)
    assert argmax(data[:0], IDS[:0]).tolist() == [[-1] * 3] * 5


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_logsumexp_is_stable(implementation, dtype):
    logits = (1000 + 8 * DATA).astype(dtype)
    expected = [scipy.special.logsumexp(widen(logits)[segment == IDS], 0) for segment in range(4)]
    totals = jl.segment_logsumexp(logits, IDS, 4, mode="fill", implementation=implementation)
    assert_close(totals, expected, dtype)


def test_logsumexp_of_masked_and_dropped_rows():
    logits, ids = jnp.array([-np.inf, -np.inf, 5, np.nan, np.inf, 3]), [0, 1, 1, -1, 2, 2]
    totals, pull_back = jax.vjp(lambda x: jl.segment_logsumexp(x, ids, 4, mode="fill"), logits)
    assert totals.tolist() == [-np.inf, 5, np.inf, -np.inf]
    assert pull_back(jnp.array([np.nan, 2, 3, np.nan]))[0].tolist() == [0, 0, 2, 0, 3, 0]


def test_complex_numbers_have_no_order():
    with pytest.raises(TypeError, match=r"data\['z'\] must be real"):
        jl.segment_max({"z": jnp.ones(2, complex)}, [0, 0])
