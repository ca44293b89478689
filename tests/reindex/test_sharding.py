"""Eight devices: Auto and Explicit meshes, and shard_map."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayers as jl
from tests import reference
from tests.reference import assert_is_sum, normal, uniform_ids
from tests.reindex.backends import interpreter

pytestmark = [
    pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices"),
    pytest.mark.usefixtures("unoptimized"),
]

TABLE = normal((16, 8), jnp.bfloat16)
IDS = uniform_ids((32, 30), -1, 17)
COTANGENT = normal((32, 30, 8), jnp.bfloat16, seed=2)

# The specs of the table, the indices and the rows.
LAYOUTS = {
    "replicated": (P(), P(("a", "b")), P(("a", "b"))),
    "two index axes": (P(), P("a", "b"), P("a", "b")),
    "by column": (P(None, "b"), P("a"), P("a", None, "b")),
    "by row": (P("b"), P("a"), P("a")),
    "by row, as the indices": (P("a"), P("a"), P("a")),
    "by row, on both axes": (P(("b", "a")), P("a"), P("a")),
    "by column, as the indices": (P(None, "a"), P("a"), P("a")),
    "indices replicated": (P("a", "b"), P(), P(None, None, "b")),
}


def skip_if_interpreted():
    if interpreter.is_interpreted():
        pytest.skip("the interpreter is a callback, which custom_partitioning cannot hold")


def make_mesh(a="Explicit", b=None):
    if "Auto" in (a, b):
        skip_if_interpreted()
    return jax.make_mesh((4, 2), ("a", "b"), (AxisType[a], AxisType[b or a]))


def put(mesh, specs, arrays=(TABLE, IDS, COTANGENT)):
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)]


def pull_back(table, ids, cotangent, **options):
    gather = functools.partial(jl.batch_reindex, mode="fill", **options)
    return jax.vjp(lambda table: gather(table, ids), table)[1](cotangent)[0]


def assert_only_sums_move(compiled):
    """Devices exchange nothing larger than the table, which no share of the cotangent fits."""
    for result in re.findall(
        r"= (.*?) (?:all-|collective-|reduce-scatter)\S*\(", compiled.as_text()
    ):
        for shape in re.findall(r"\[([\d,]+)\]", result):
            assert math.prod(map(int, shape.split(","))) <= TABLE.size, result


@pytest.mark.parametrize("kinds", [["Auto"], ["Explicit"], ["Explicit", "Auto"]], ids="-".join)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_mesh(implementation, kinds, layout):
    mesh = make_mesh(*kinds)
    table, ids, cotangent = put(mesh, LAYOUTS[layout])
    backward = functools.partial(pull_back, implementation=implementation)
    with jax.set_mesh(mesh):
        rows = jl.batch_reindex(table, ids, mode="fill")
        compiled = jax.jit(backward, out_shardings=table.sharding).lower(table, ids, cotangent)
        compiled = compiled.compile()
    np.testing.assert_array_equal(rows, reference.take(TABLE, IDS))
    assert_is_sum(compiled(table, ids, cotangent), COTANGENT, IDS, 16)
    assert_only_sums_move(compiled)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_eagerly_and_with_no_mesh_set(implementation, kind):
    args = put(make_mesh(kind), LAYOUTS["by column"])
    assert_is_sum(pull_back(*args, implementation=implementation), COTANGENT, IDS, 16)


@pytest.mark.slow
def test_arrays_on_and_off_a_mesh_that_is_not_set():
    mesh, x, ids = make_mesh(), normal((16, 8)), uniform_ids(16, 0, 4)
    split = NamedSharding(mesh, P("a", "b"))
    calls = [
        lambda x, ids: jl.gather_sum(x, ids.reshape(4, 4), mean=True),
        lambda x, ids: jl.gather_dot(x, ids, x, np.arange(16)),
        lambda x, ids: jl.segment_mean(x, ids, 4),
        lambda x, ids: jl.segment_softmax(x, ids, 4),
    ]
    for call in calls:
        expected = call(x, ids)
        np.testing.assert_allclose(call(jax.device_put(x, split), ids), expected, 1e-5, 1e-6)
        placed = jax.device_put(ids, NamedSharding(mesh, P("a")))
        np.testing.assert_allclose(call(x, placed), expected, 1e-5, 1e-6)
    sums = jl.segment_sum(x, ids, 4, out_sharding=split)
    assert sums.sharding == split
    assert_is_sum(sums, x, ids, 4)


@pytest.mark.slow
def test_shardings_that_only_jit_knows(implementation):
    shardings = [NamedSharding(make_mesh("Auto"), spec) for spec in LAYOUTS["replicated"]]
    backward = functools.partial(pull_back, implementation=implementation)
    compiled = jax.jit(backward, in_shardings=shardings).lower(TABLE, IDS, COTANGENT).compile()
    assert_is_sum(compiled(TABLE, IDS, COTANGENT), COTANGENT, IDS, 16)
    assert_only_sums_move(compiled)


@pytest.mark.slow
def test_reshape_that_splits_a_mesh_axis(implementation):
    def by_halves(data, ids):
        add = functools.partial(jl.segment_sum, mode="fill", implementation=implementation)
        return add(data.reshape(2, 16, 30, 8), ids[:16], 16, axis=1)

    mesh = make_mesh("Auto")
    sums = jax.jit(by_halves)(*put(mesh, (P("a"), P()), (COTANGENT, IDS)))
    assert_is_sum(sums, COTANGENT.reshape(2, 16, 30, 8), IDS[:16], 16, axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("placed", [False, True])
def test_six_devices_in_an_unusual_order(implementation, placed):
    skip_if_interpreted()
    mesh = jax.sharding.Mesh(np.array(jax.devices())[[4, 1, 7, 0, 2, 5]].reshape(3, 2), ("a", "b"))
    specs = (P("b"), P(None, "a"), P(None, "a", "b"))
    args = put(mesh, specs) if placed else (TABLE, IDS, COTANGENT)
    backward = functools.partial(pull_back, implementation=implementation)
    backward = jax.jit(backward, in_shardings=[NamedSharding(mesh, spec) for spec in specs])
    assert_is_sum(backward(*args), COTANGENT, IDS, 16)


def test_uneven_split_sums_no_padding(implementation):
    def uneven(data, ids):
        data, ids = jax.lax.with_sharding_constraint((data + 1, ids // 2), P("a"))
        sums = jl.segment_sum(data, ids, 3, implementation=implementation)
        return jax.lax.with_sharding_constraint(sums, P("b")) * 1

    with jax.set_mesh(make_mesh("Auto")):
        sums = jax.jit(uneven)(jnp.zeros(5), jnp.arange(5))
    np.testing.assert_array_equal(sums, [2, 2, 1])


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["replicated", "by column"])
@pytest.mark.parametrize("inside", [False, True], ids=["grad outside", "grad inside"])
def test_shard_map(implementation, layout, inside):
    mesh, specs = make_mesh(), LAYOUTS[layout]
    args = put(mesh, specs)
    options = {"implementation": implementation}

    def outside(table, ids, cotangent):
        take = functools.partial(jl.batch_reindex, mode="fill", **options)
        gather = jax.shard_map(take, out_specs=specs[2])
        return jax.vjp(lambda table: gather(table, ids), table)[1](cotangent)[0]

    local = jax.shard_map(functools.partial(pull_back, **options), out_specs=specs[0])
    with jax.set_mesh(mesh):
        compiled = jax.jit(local if inside else outside).lower(*args).compile()
    assert_is_sum(compiled(*args), COTANGENT, IDS, 16)
    assert_only_sums_move(compiled)


def test_segment_sum_of_shared_data_in_shard_map(implementation):
    @jax.shard_map(in_specs=(P(), P("a")), out_specs=P())
    def first_sum(data, ids):
        return jax.lax.psum(jl.segment_sum(data, ids, 2, implementation=implementation)[0], "a")

    with jax.set_mesh(make_mesh("Auto")):
        gradient = jax.jit(jax.grad(first_sum))(jnp.ones(2), jnp.array([0, 0, 0, 1, 0, 1, 1, 1]))
    np.testing.assert_array_equal(gradient, [3, 1])


def test_shard_map_over_some_axes(implementation):
    mesh = make_mesh()
    table, ids, cotangent = put(mesh, LAYOUTS["by column"])
    backward = functools.partial(pull_back, implementation=implementation)
    with jax.set_mesh(mesh):
        local = jax.shard_map(backward, out_specs=P(), axis_names={"a"})
        assert_is_sum(jax.jit(local)(table, ids, cotangent), COTANGENT, IDS, 16)


def test_explicit_types_and_out_sharding(implementation):
    mesh = make_mesh()
    table, ids, data = put(mesh, LAYOUTS["by column"])
    options = {"mode": "fill", "implementation": implementation}
    with jax.set_mesh(mesh):
        assert jl.batch_reindex(table, ids, **options).sharding.spec == P("a", None, "b")
        rows = jl.batch_reindex(table, ids, out_sharding=P(None, "b", None), **options)
        assert jl.segment_sum(data, ids, 16, **options).sharding.spec == P(None, "b")
        sums = jl.segment_sum(data, ids, 16, out_sharding=P("a", "b"), **options)
    assert (rows.sharding.spec, sums.sharding.spec) == (P(None, "b", None), P("a", "b"))
    np.testing.assert_array_equal(rows, reference.take(TABLE, IDS))
    assert_is_sum(sums, COTANGENT, IDS, 16)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_vmap_over_a_sharded_axis(implementation, kind):
    mesh = make_mesh(kind)
    args = put(mesh, (P(), P("a"), P("a")))
    backward = functools.partial(pull_back, implementation=implementation)
    with jax.set_mesh(mesh):
        gradients = jax.jit(jax.vmap(backward, (None, 0, 0)))(*args)
    for gradient, data, ids in zip(np.asarray(gradients), COTANGENT, IDS, strict=True):
        assert_is_sum(gradient, data, ids, 16)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("mode", [None, "clip"])
def test_second_derivative_and_scalar_index(implementation, kind, mode):
    mesh, x = make_mesh(kind), normal((16, 8))
    table, ids = put(mesh, (P("b"), P("a")), (x, IDS % 16))
    take = functools.partial(jl.batch_reindex, mode=mode, implementation=implementation)

    def loss(table, ids):
        return (take(table, ids) ** 3).sum() + (take(table, 3) ** 3).sum()

    with jax.set_mesh(mesh):
        second = jax.jit(jax.grad(lambda *args: jax.grad(loss)(*args).sum()))(table, ids)
    counts = np.bincount(np.append(IDS % 16, [3]))
    np.testing.assert_allclose(second, 6 * counts[:, None] * x, 1e-5)


def test_table_marked_reduced_gets_an_unreduced_gradient(implementation):
    mesh = make_mesh()
    table, ids, cotangent = put(mesh, (P(reduced={"a"}), P("a"), P("a")))
    with jax.set_mesh(mesh):
        backward = jax.jit(functools.partial(pull_back, implementation=implementation))
        gradient = backward(table, ids, cotangent)
        assert gradient.sharding.spec.unreduced == {"a"}
        assert_is_sum(jax.reshard(gradient, P()), COTANGENT, IDS, 16)
