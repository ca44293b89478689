"""`message_sum`, crossed with transformations, meshes, modes and dtypes, against dense matrices."""

import contextlib
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxlayers as jl
from tests.reference import normal, uniform_ids, widen

pytestmark = [
    pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices"),
    pytest.mark.usefixtures("unoptimized", "default_promotion"),
]

ROWS, SEGMENTS, COUNT, WIDTH, EXAMPLES = 16, 8, 24, 4, 4


def message(w, sender, receiver, data):
    # A dropped edge has data of -1, for which the message and all its derivatives are NaN.
    return jnp.sin(sender * w + receiver) * jnp.sqrt(data)


def ours(x, y, data, w, sources, targets, **options):
    edges = jl.Edges(sources, targets, ROWS, SEGMENTS)
    return jl.message_sum(lambda *rows: message(w, *rows), edges, x, y, data, **options)


def dense(x, y, data, w, sources, targets):
    """The reference has one-hot matrices in place of the ids, with zeros for an id out of range."""
    kept = sources.sum(1, keepdims=True) * targets.sum(1, keepdims=True)
    return targets.T @ (kept * message(w, sources @ x, targets @ y, jnp.where(kept, data, 1)))


def one_hot(ids, size, mode):
    ids = {"clip": ids.clip(0, size - 1), "wrap": ids % size}.get(mode, ids)
    return (ids[..., None] == np.arange(size)).astype(np.float32)


def gradient(f):
    return jax.grad(lambda *args: jnp.sin(f(*args).astype(jnp.float32) / 4).sum(), (0, 1, 2, 3))


def tangent(f):
    def differentiated(*args):
        return jax.jvp(lambda *a: f(*a, *args[4:]), args[:4], tuple(map(jnp.cos, args[:4])))[1]

    return differentiated


def total(f):
    return lambda *args: sum(x.astype(jnp.float32).sum() for x in f(*args)) / 8


def in_a_scan(f):
    return lambda *args: jax.lax.map(lambda _: jax.remat(f)(*args), jnp.arange(2))


TRANSFORMATIONS = {
    "none": lambda f: f,
    "grad": gradient,
    "jvp": tangent,
    "grad of scan": lambda f: gradient(in_a_scan(f)),
    "grad of grad": lambda f: gradient(total(gradient(f))),
    "grad of jvp": lambda f: gradient(tangent(f)),
    "jvp of grad": lambda f: tangent(gradient(f)),
}
# The mesh axes of the nodes, of their columns, of the edges and of the examples.
LAYOUTS = [
    (None, None, "a", "b"),
    (None, None, None, "a"),
    ("a", None, "a", None),
    ("b", None, "a", None),
    (None, "b", "a", None),
    (None, "a", None, "b"),
    (None, None, ("a", "b"), None),
]
MESHES = [None, ("Explicit",) * 2, ("Explicit",) * 2, ("Auto",) * 2, ("Explicit", "Auto")]


def draw(mapped, mode, dtype, seed):
    shapes = [(ROWS, WIDTH), (SEGMENTS, WIDTH), (COUNT, 1), (WIDTH,), (COUNT,), (COUNT,)]
    shapes = [(EXAMPLES,) * m + shape for m, shape in zip(mapped, shapes, strict=True)]
    x, y, data, w = (normal(shape, seed=seed + i) for i, shape in enumerate(shapes[:4]))
    margin, data = 2 * (mode in ("fill", "clip", "wrap")), np.abs(data) + 1
    sources = uniform_ids(shapes[4], -margin, ROWS + margin, seed)
    targets = uniform_ids(shapes[5], -margin, SEGMENTS + margin, seed + 1)
    if mode == "fill":
        # The last device of the mesh gets nothing but padding, and so does the first example.
        targets[..., -6:], data[..., -6:, :] = -1, -1
        if mapped[5]:
            targets[0] = -1
        if mapped[5] and mapped[2]:
            data[0] = -1
    return [a.astype(dtype) for a in (x, y, data, w)], [sources, targets]


def check(
    transformation,
    mapped=(False,) * 6,
    outside=False,
    mesh=None,
    layout=LAYOUTS[0],
    dtype=np.float32,
    seed=0,
    **options,
):
    def transformed(f):
        transform, axes = TRANSFORMATIONS[transformation], [0 if m else None for m in mapped]
        if not any(mapped):
            return jax.jit(transform(f))
        return jax.jit(jax.vmap(transform(f), axes) if outside else transform(jax.vmap(f, axes)))

    floats, ids = draw(mapped, options["mode"], dtype, seed)
    matrices = map(one_hot, ids, (ROWS, SEGMENTS), [options["mode"]] * 2)
    expected = transformed(dense)(*(x.astype(np.float32) for x in floats), *matrices)

    arguments, (nodes, columns, edges, examples) = [*floats, *ids], layout
    with contextlib.ExitStack() as stack:
        if mesh:
            types = tuple(AxisType[kind] for kind in mesh)
            stack.enter_context(jax.set_mesh(jax.make_mesh((4, 2), ("a", "b"), types)))
            specs = [*[(nodes, columns)] * 2, (edges,), (columns,), (edges,), (edges,)]
            specs = [P(*[examples] * m, *spec) for m, spec in zip(mapped, specs, strict=True)]
            arguments = jax.device_put(arguments, specs)
        actual = transformed(lambda *args: ours(*args, **options))(*arguments)
    assert_close(actual, expected, dtype)


def assert_close(actual, expected, dtype):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.dtype == dtype
        scale = max(np.abs(np.asarray(want)).max(), 0.1)
        tolerance = (1e-4 if dtype == np.float32 else 0.08) * scale
        np.testing.assert_allclose(widen(got), want, atol=tolerance, equal_nan=False)


def random_case(random, meshes=MESHES):
    return {
        "transformation": random.choice(list(TRANSFORMATIONS)),
        "mapped": [random.random() < 0.25 for _ in range(6)],
        "outside": random.random() < 0.5,
        "mesh": random.choice(meshes),
        "layout": random.choice(LAYOUTS),
        "dtype": random.choice([np.float32, np.float32, jnp.bfloat16]),
        "seed": random.randrange(100),
        "mode": random.choice([None, "raise", "fill", "fill", "fill", "clip", "wrap"]),
        "batch_size": random.choice([None, 1, 5, 16]),
    }


@pytest.mark.slow
@settings(max_examples=2, suppress_health_check=list(HealthCheck))
@given(seed=st.integers(0, 1000))
def test_any_combination(implementation, seed):
    # The NumPy stand-in for the GPU kernel runs on one device.
    meshes = [None] if implementation == "gpu" else MESHES
    case = random_case(Random(f"{implementation} {seed}"), meshes)
    check(**case, implementation=implementation)


def test_every_backend_gives_the_sum_of_the_kept_edges(implementation):
    check("none", mode="fill", batch_size=3, implementation=implementation)


def test_dropped_edges_add_nothing_to_a_second_derivative():
    check("grad of grad", mode="fill", batch_size=5)


@pytest.mark.slow
def test_graphs_and_their_edges_may_both_be_split_over_devices():
    mapped = [True, False, True, False, True, True]
    check("grad", mapped, mesh=("Explicit",) * 2, mode="fill", batch_size=16)


@pytest.mark.parametrize(
    ("transformation", "dtype"),
    [("grad", jnp.bfloat16), pytest.param("grad of grad", np.float32, marks=pytest.mark.slow)],
)
def test_in_shard_map_with_shared_nodes_and_parameters(transformation, dtype):
    floats, ids = draw([False] * 6, "fill", dtype, seed=0)
    transform = TRANSFORMATIONS[transformation]
    matrices = map(one_hot, ids, (ROWS, SEGMENTS), ["fill"] * 2)
    expected = jax.jit(transform(dense))(*(x.astype(np.float32) for x in floats), *matrices)

    @jax.shard_map(in_specs=(P(), P(), P("a"), P(), P("a"), P("a")), out_specs=P())
    def summed(*args):
        return jax.lax.psum(ours(*args, mode="fill", batch_size=2), "a")

    with jax.set_mesh(jax.make_mesh((8,), ("a",), (AxisType.Auto,))):
        assert_close(jax.jit(transform(summed))(*floats, *ids), expected, dtype)
