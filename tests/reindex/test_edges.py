"""`Edges` in place of ids, and `indices_are_sorted`: the same results, with no sort."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlayers as jl
from tests import reference
from tests.reference import assert_close, assert_is_sum, normal, uniform_ids

pytestmark = pytest.mark.usefixtures("unoptimized")

# The rows are wide enough for the native kernel to use the order. Some ids are out of range.
X, DATA = normal((7, 9)), normal((12, 9), seed=3)
IDS, SEGMENTS = uniform_ids(12, -1, 8), uniform_ids(12, -1, 6, seed=2)
REDUCTIONS = ["sum", "mean", "max", "min", "softmax", "logsumexp"]


def with_gradient(function, x):
    out, pull_back = jax.vjp(function, x)
    return out, pull_back(jnp.asarray(normal(out.shape, seed=5)))[0]


def sorts_on_a_gpu(function, *arguments):
    program = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    return program.as_text().count("stablehlo.sort")


def test_edges_stand_in_for_ids(implementation):
    options = {"mode": "fill", "implementation": implementation}

    @jax.jit
    def results(edges):
        return [
            with_gradient(lambda x: jl.batch_reindex(x, edges, **options), X),
            with_gradient(lambda data: jl.segment_sum(data, edges.T, **options), DATA),
            jl.segment_sum(DATA.T, edges, 5, axis=1, **options).T,
        ]

    (rows, for_x), (sums, for_data), by_segment = results(jl.Edges(IDS, SEGMENTS, 7, 5))
    np.testing.assert_array_equal(rows, reference.take(X, IDS))
    assert_is_sum(for_x, normal((12, 9), seed=5), IDS, 7)
    assert_is_sum(sums, DATA, IDS, 7)
    np.testing.assert_array_equal(for_data, reference.take(normal((7, 9), seed=5), IDS))
    assert_is_sum(by_segment, DATA, SEGMENTS, 5)


@pytest.mark.parametrize("name", [*REDUCTIONS[1:], "argmax"])
@pytest.mark.parametrize("implementation", [None, pytest.param("xla", marks=pytest.mark.slow)])
def test_every_reduction_takes_edges(name, implementation):
    reduce = getattr(jl, f"segment_{name}")
    run = (lambda f, x: f(x)) if name == "argmax" else with_gradient

    @jax.jit
    def both(edges, ids):
        options = {"mode": "fill", "implementation": implementation}
        return (
            run(lambda data: reduce(data, edges, **options), DATA.reshape(4, 3, 9)),
            run(lambda data: reduce(data, ids, 5, mode="fill"), DATA.reshape(4, 3, 9)),
        )

    ids = SEGMENTS.reshape(4, 3)
    jax.tree.map(assert_close, *both(jl.Edges(IDS.reshape(4, 3), ids, 7, 5), ids))


def test_nothing_is_sorted_with_edges_to_second_order():
    def loss(x, edges):
        rows = jl.batch_reindex(x, edges) * jl.batch_reindex(x[:5], edges.T)
        results = [getattr(jl, f"segment_{name}")(rows, edges) for name in REDUCTIONS]
        results += [jl.gather_sum(x, edges, mean=True), jl.gather_max(x, edges, empty=0)]
        return sum((result**2).sum() for result in results)

    curvature = jax.grad(lambda x, edges: jax.grad(loss)(x, edges).sum())
    assert sorts_on_a_gpu(curvature, X, jl.Edges(IDS, SEGMENTS, 7, 5)) == 0
    assert sorts_on_a_gpu(lambda ids: jl.segment_sum(DATA, ids, 5), IDS) == 1


def test_the_transpose_is_the_edges_made_the_other_way():
    edges, other_way = jl.Edges(IDS, SEGMENTS, 7, 5), jl.Edges(SEGMENTS, IDS, 5, 7)
    jax.tree.map(np.testing.assert_array_equal, edges.T, other_way)
    jax.tree.map(np.testing.assert_array_equal, edges.T.T, edges)
    assert not jax.make_jaxpr(lambda edges: edges.T)(edges).eqns
    assert jl.Edges([], [], 3, 2).T.num_rows == 2


@pytest.mark.parametrize("mode", ["clip", "wrap"])
def test_a_mode_that_changes_the_ids_does_not_use_their_order(mode):
    edges = jl.Edges(IDS, SEGMENTS, 7, 5)
    ids = IDS.clip(0, 6) if mode == "clip" else IDS % 7
    assert_is_sum(jl.segment_sum(DATA, edges.T, mode=mode), DATA, ids, 7)
    _, gradient = with_gradient(lambda x: jl.batch_reindex(x, edges, mode=mode), X)
    assert_is_sum(gradient, normal((12, 9), seed=5), ids, 7)


def test_the_repr_shows_sizes_and_degrees():
    edges = jl.Edges([0, 0, 2, 9], [1, 1, 1, 0], 3, 2)
    assert repr(edges) == (
        "Edges(4 edges, num_rows=3 of degree 0 to 2 (1 out of range), "
        "num_segments=2 of degree 1 to 3)"
    )
    seen = [repr(jax.tree.map(lambda _: "leaf", edges))]
    jax.eval_shape(lambda edges: seen.append(repr(edges)), edges)
    assert seen == ["Edges(4 edges, num_rows=3, num_segments=2)"] * 2


def test_sizes_that_contradict_the_edges():
    edges = jl.Edges(IDS % 7, SEGMENTS % 5, 7, 5)
    with pytest.raises(ValueError, match="num_segments is 7 but the Edges have num_segments=5"):
        jl.segment_sum(DATA, edges, 7)
    with pytest.raises(ValueError, match=r"x has 5 rows .* num_rows=7; .* edges\.T"):
        jl.batch_reindex(X[:5], edges)


def test_the_hint_skips_the_sort():
    def loss(x, ids):
        rows = jl.batch_reindex(x, ids, indices_are_sorted=True)
        reductions = (getattr(jl, f"segment_{name}") for name in REDUCTIONS)
        return sum((reduce(rows, ids, 7, True) ** 2).sum() for reduce in reductions)

    assert sorts_on_a_gpu(jax.value_and_grad(loss), X, IDS) == 0


@functools.partial(jax.jit, static_argnums=2)
def hinted_sum(data, ids, implementation):
    return jl.segment_sum(data, ids, 7, True, mode="fill", implementation=implementation)


def test_the_hint_true_or_false_gives_the_right_sums(implementation):
    @given(st.lists(st.integers(-1, 7), min_size=12, max_size=12), st.booleans())
    def check(ids, is_true):
        ids, data = np.int32(sorted(ids) if is_true else ids), DATA.astype(jnp.bfloat16)
        data[(ids < 0) | (ids >= 7)] = np.nan
        assert_is_sum(hinted_sum(data, ids, implementation), data, ids, 7)

    check()


def test_a_true_hint_with_padding_at_both_ends_does_not_drift():
    ids = np.repeat(np.int32([-1, 3, -1]), [5, 2**18, 5])
    sums = hinted_sum(np.full(len(ids), 0.1, np.float32), ids, "xla")
    np.testing.assert_allclose(sums[3], 0.1 * 2**18, 1e-6)


def test_a_hint_that_is_true_of_each_example_does_not_drift_in_a_shared_table():
    take = functools.partial(jl.batch_reindex, indices_are_sorted=True, implementation="xla")
    ids = np.tile(np.repeat(np.int32([0, 1]), [255, 1]), (1024, 1))
    gradient = jax.grad(lambda x: (0.1 * jax.vmap(take, (None, 0))(x, ids)).sum())
    np.testing.assert_allclose(jax.jit(gradient)(jnp.zeros(2)), [102.4 * 255, 102.4], 1e-5)


@pytest.mark.parametrize(("rows", "segments"), [(5000, 5), (7, 5000)])
def test_an_end_with_far_more_ids_than_edges(unoptimized, implementation, rows, segments):
    ends, options = (IDS % 7, SEGMENTS % 5), {"implementation": implementation}

    def results(x, y, weights, *entries):
        def layers(x, y, weights):
            return (
                jl.gather_sum(x, *entries, weights=weights, **options),
                jl.gather_max(x, *entries, empty=0, **options),
                jl.gather_dot(x, entries[0], y, *entries[1:2], **options),
            )

        out, pull_back = jax.vjp(layers, x, y, weights)
        return out, pull_back(out)

    def both_ways(*floats):
        return results(*floats, jl.Edges(*ends, rows, segments)), results(*floats, *ends, segments)

    prepared, raw = jax.jit(both_ways)(normal((rows, 3)), normal((segments, 3)), normal(len(IDS)))
    assert all(leaf.any() for leaf in jax.tree.leaves(raw))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5), prepared, raw)
