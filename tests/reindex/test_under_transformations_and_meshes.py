"""Every function, crossed with transformations, meshes, modes and dtypes, against matrices."""

import contextlib
import functools
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxlayers as jl
from tests.reference import normal, uniform_ids, widen

pytestmark = [
    pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices"),
    pytest.mark.usefixtures("unoptimized"),
]

ROWS, COUNT, EXAMPLES = 8, 16, 4


def softmax(x, w, i, s):
    terms = jnp.exp(w)
    return s.sum(1)[:, None] * terms / (s @ (s.T @ terms) + 1 - s.sum(1)[:, None])


def mean(x, w, i, s):
    counts = (s.T @ i).sum(1)[:, None, None]
    return jnp.einsum("es,er,rhd->shd", s, i, x) / jnp.maximum(counts, 1)


def maximum(x, w, i, s):
    return jnp.maximum(jnp.where(s[:, :, None] > 0, w[:, None], -jnp.inf).max(0), -9)


def logsumexp(x, w, i, s):
    return jnp.log(jnp.maximum(s.T @ jnp.exp(w), np.exp(-9)))


def maximum_of_rows(x, i, s):
    """An empty segment gives -9."""
    rows = jnp.einsum("er,rhd->ehd", i, x)
    links = (s * i.sum(1)[:, None] > 0)[:, :, None, None]
    return jnp.where(links, rows[:, None], -9).max(0)


def edges(i, s):
    return jl.Edges(i, s, ROWS, ROWS)


def at_argmax(x, w, i, s, **options):
    """Reads the weights at each segment's argmax, so that there is something to differentiate."""
    first = jl.segment_argmax(w, s, ROWS, **options)
    pick = functools.partial(jl.batch_reindex, mode="fill", forward_mode=True)
    return jax.vmap(pick, 1, 1)(w, first)


def dense_argmax(x, w, i, s):
    first = jnp.where(s[:, :, None] > 0, w[:, None], -jnp.inf).argmax(0)
    return jnp.take_along_axis(w, first, 0) * (s.sum(0) > 0)[:, None]


# Each is a function of a table, weights and two arrays of ids. Its reference has one-hot matrices
# in place of the ids.
FUNCTIONS = {
    "batch_reindex": (
        lambda x, w, i, s, **o: jl.batch_reindex(x, i, forward_mode=True, **o),
        lambda x, w, i, s: jnp.einsum("er,rhd->ehd", i, x),
    ),
    "segment_sum": (
        lambda x, w, i, s, **o: jl.segment_sum(w, s, ROWS, **o),
        lambda x, w, i, s: s.T @ w,
    ),
    "segment_mean": (
        lambda x, w, i, s, **o: jl.segment_mean(w, s, ROWS, **o),
        lambda x, w, i, s: s.T @ w / jnp.maximum(s.sum(0), 1)[:, None],
    ),
    "segment_max": (
        lambda x, w, i, s, **o: jnp.maximum(jl.segment_max(w, s, ROWS, **o), -9),
        maximum,
    ),
    "segment_softmax": (lambda x, w, i, s, **o: jl.segment_softmax(w, s, ROWS, **o), softmax),
    "gather_sum": (
        lambda x, w, i, s, **o: jl.gather_sum(x, i, s, ROWS, weights=w, **o),
        lambda x, w, i, s: jnp.einsum("es,eh,er,rhd->shd", s, w, i, x),
    ),
    "mean over Edges": (
        lambda x, w, i, s, **o: jl.gather_sum(x, edges(i, s), mean=True, **o),
        mean,
    ),
    "bags": (
        lambda x, w, i, s, **o: jl.gather_sum(x, i.reshape(4, 4), weights=w.reshape(4, 4, 2), **o),
        lambda x, w, i, s: jnp.einsum("eh,er,rhd->ehd", w, i, x).reshape(4, 4, 2, 4).sum(1),
    ),
    "gather_max": (
        lambda x, w, i, s, **o: jl.gather_max(x, i, s, ROWS, empty=-9, **o),
        lambda x, w, i, s: maximum_of_rows(x, i, s),
    ),
    "maximum over Edges": (
        lambda x, w, i, s, **o: jl.gather_max(x, edges(s, i).T, empty=-9, **o),
        lambda x, w, i, s: maximum_of_rows(x, i, s),
    ),
    "maximum bags": (
        lambda x, w, i, s, **o: jl.gather_max(x, i.reshape(4, 4), empty=-9, **o),
        lambda x, w, i, s: maximum_of_rows(x, i, np.repeat(np.eye(4, dtype="f4"), 4, 0)),
    ),
    "segment_argmax": (at_argmax, dense_argmax),
    "segment_logsumexp": (
        lambda x, w, i, s, **o: jnp.maximum(jl.segment_logsumexp(w, edges(i, s), **o), -9),
        logsumexp,
    ),
    "batch_reindex over Edges": (
        lambda x, w, i, s, **o: jl.batch_reindex(x, edges(i, s), forward_mode=True, **o),
        lambda x, w, i, s: jnp.einsum("er,rhd->ehd", i, x),
    ),
    "a false hint": (
        lambda x, w, i, s, **o: jl.segment_sum(w, s, ROWS, indices_are_sorted=True, **o),
        lambda x, w, i, s: s.T @ w,
    ),
    "gather_dot": (
        lambda x, w, i, s, **o: jl.gather_dot(x, edges(i, s), x[:, :, ::-1], **o),
        lambda x, w, i, s: jnp.einsum("er,rhd,es,shd->eh", i, x, s, x[:, :, ::-1]),
    ),
}


def gradient(f):
    def loss(x, w, *ids):
        return jnp.sin(f(x, w, *ids).astype(jnp.float32) / 4).sum()

    return jax.grad(loss, (0, 1))


def in_a_scan(f):
    return lambda *args: jax.lax.map(lambda _: jax.remat(f)(*args), jnp.arange(2))


TRANSFORMATIONS = {
    "grad": gradient,
    "jvp": lambda f: lambda x, w, *ids: jax.jvp(lambda *a: f(*a, *ids), (x, w), (x * x, w + 1)),
    "grad of scan": lambda f: gradient(in_a_scan(f)),
    "second derivative": lambda f: gradient(lambda *a: sum(g.sum() for g in gradient(f)(*a))),
}
# The mesh axes of the table's dimensions, of the entries and of the examples.
LAYOUTS = [
    ((None, None, None), "a", "b"),
    ((None, None, None), None, "a"),
    (("a", None, None), "a", None),
    (("b", None, None), "a", None),
    ((None, None, "a"), "a", None),
    ((None, "b", None), None, None),
]


def one_hot(ids, mode):
    ids = {"clip": ids.clip(0, ROWS - 1), "wrap": ids % ROWS}.get(mode, ids)
    return (ids[..., None] == np.arange(ROWS)).astype(np.float32)


def check(name, transformation, mapped, outside, mesh, layout, mode, dtype, implementation, seed):
    shapes = [(ROWS, 2, 4), (COUNT, 2), (COUNT,), (COUNT,)]
    shapes = [(EXAMPLES,) * m + shape for m, shape in zip(mapped, shapes, strict=True)]
    margin = 2 * (mode in ("fill", "clip", "wrap"))
    floats = [normal(shape, dtype, seed + i) for i, shape in enumerate(shapes[:2])]
    ids = [
        uniform_ids(shape, -margin, ROWS + margin, seed + i) for i, shape in enumerate(shapes[2:])
    ]

    def transformed(f):
        transform, axes = TRANSFORMATIONS[transformation], [0 if m else None for m in mapped]
        if not any(mapped):
            return jax.jit(transform(f))
        return jax.jit(jax.vmap(transform(f), axes) if outside else transform(jax.vmap(f, axes)))

    ours, dense = FUNCTIONS[name]
    matrices = [one_hot(each, mode) for each in ids]
    expected = transformed(dense)(*(x.astype(np.float32) for x in floats), *matrices)

    arguments, (table, entries, examples) = [*floats, *ids], layout
    with contextlib.ExitStack() as stack:
        if mesh:
            types = tuple(AxisType[kind] for kind in mesh)
            stack.enter_context(jax.set_mesh(jax.make_mesh((4, 2), ("a", "b"), types)))
            specs = [table, *[(entries,)] * 3]
            specs = [P(*[examples] * m, *spec) for m, spec in zip(mapped, specs, strict=True)]
            arguments = jax.device_put(arguments, specs)
        options = {"mode": mode, "implementation": implementation}
        actual = transformed(lambda *args: ours(*args, **options))(*arguments)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.dtype == dtype
        tolerance = (1e-4 if dtype == np.float32 else 0.04) * max(
            np.abs(np.asarray(want)).max(), 0.1
        )
        np.testing.assert_allclose(widen(got), want, atol=tolerance)


@pytest.mark.usefixtures("default_promotion")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_combination(name):
    check_a_random_combination(name, Random(name))


@pytest.mark.slow
@pytest.mark.usefixtures("default_promotion")
@pytest.mark.parametrize("name", FUNCTIONS)
@settings(max_examples=7)
@given(seed=st.integers(0, 2**32))
def test_any_combination(name, seed):
    check_a_random_combination(name, Random(f"{name} {seed}"))


def check_a_random_combination(name, random):
    meshes = [None, ("Explicit",) * 2, ("Explicit",) * 2, ("Auto",) * 2, ("Explicit", "Auto")]
    check(
        name,
        transformation=random.choice(list(TRANSFORMATIONS)),
        mapped=[random.random() < 0.3 for _ in range(4)],
        outside=random.random() < 0.5,
        mesh=random.choice(meshes),
        layout=random.choice(LAYOUTS),
        mode=random.choice([None, "raise", "fill", "clip", "wrap"]),
        dtype=random.choice([np.float32, np.float32, jnp.bfloat16]),
        implementation=random.choice(["cpu", "cpu", "xla", "atomic"]),
        seed=random.randrange(100),
    )


@pytest.mark.usefixtures("default_promotion")
@pytest.mark.parametrize(
    "name",
    [
        "gather_sum",
        "maximum over Edges",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                "mean over Edges",
                "bags",
                "gather_dot",
                "segment_softmax",
                "segment_max",
                "maximum bags",
                "segment_argmax",
                "segment_logsumexp",
            )
        ),
    ],
)
def test_in_shard_map_with_a_shared_table(name):
    ours, dense = FUNCTIONS[name]
    x, w = normal((ROWS, 2, 4)), normal((8 * COUNT, 2))
    ids = [uniform_ids(8 * COUNT, -1, ROWS, seed) for seed in (1, 2)]

    def each(x, *rest):
        by_device = (a.reshape(8, COUNT, *a.shape[1:]) for a in rest)
        return jax.vmap(dense, (None, 0, 0, 0))(x, *by_device)

    expected = jax.jit(gradient(each))(x, w, *(one_hot(i, "fill") for i in ids))
    with jax.set_mesh(jax.make_mesh((8,), ("a",), (AxisType.Auto,))):
        specs = {"in_specs": (P(), P("a"), P("a"), P("a")), "out_specs": P("a")}
        local = jax.shard_map(lambda *args: ours(*args, mode="fill"), **specs)
        actual = jax.jit(gradient(local))(x, w, *ids)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), actual, expected)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_nan_crosses_devices_and_a_row_on_another_device_is_no_bad_index(kind):
    ids, data = np.arange(8, dtype=np.int32) + 1, np.float32([1, 2, 3, np.nan, 5, 6, 7, 8])
    with jax.set_mesh(jax.make_mesh((8,), ("a",), (AxisType[kind],))):
        ids, data = jax.device_put((ids, data), P("a"))
        sums = jax.jit(lambda x, ids: jl.gather_sum(x, ids[:, None]))(data, ids)
        largest = jl.segment_max(data, np.arange(8) // 3, 3)
        maxima = jax.jit(lambda x, ids: jl.gather_max(x, ids[:, None]))(data, ids)
    np.testing.assert_array_equal(maxima, sums)
    np.testing.assert_array_equal(sums, [2, 3, np.nan, 5, 6, 7, 8, np.nan])
    np.testing.assert_array_equal(largest, [3, np.nan, 8])
