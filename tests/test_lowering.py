"""Lowers every public function for CUDA and TPU, which takes neither, and checks its custom calls.

Programs are lowered as `jit` lowers them, not exported: an export takes other paths.
"""

import contextlib
import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.interpreters import mlir
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxlayers as jl
from jaxlayers.reindex.backends import gpu

# Every compiler consumes these: the result of `lax.empty`, and notes for the partitioner.
ANNOTATIONS = {"AllocateBuffer", "Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape"}
CUSTOM_CALLS = {
    "cuda": {
        *ANNOTATIONS,
        "CustomSPMDPartitioning",
        "xla_ffi_python_gpu_callback",
        "xla_ffi_partitioned_python_gpu_callback",
    },
    # A TPU reaches the host by sending and receiving, which are no custom calls.
    "tpu": ANNOTATIONS,
}
MESHES = ["no mesh", "Auto", "Explicit", "Auto and Explicit", "shard_map"]
MODES = [None, "raise", "fill", "clip", "wrap", "promise_in_bounds"]

ROWS, COUNT = 12, 8
# The tables are replicated, and the rest is split over the mesh's first axis.
OPERANDS = {
    "table": ((ROWS, 2, 4), np.float32, P()),
    "data": ((COUNT, 2), np.float32, P("a")),
    "ids": ((COUNT,), np.int32, P("a")),
    "bags": ((COUNT, 3), np.int32, P("a")),
}

platforms = pytest.mark.parametrize("platform", CUSTOM_CALLS)
meshes = pytest.mark.parametrize(
    "kind", [MESHES[0], *(pytest.param(kind, marks=pytest.mark.slow) for kind in MESHES[1:])]
)


@pytest.fixture(autouse=True)
def absent_client(monkeypatch):
    """JAX registers a callback with the platform's client, which this host does not have."""

    def get_backend(self, optional=False):
        return None if optional else mock.Mock(platform=self.platforms[0])

    monkeypatch.setattr(mlir.ModuleContext, "get_backend", get_backend)


def total(tree):
    leaves = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
    return sum((x.astype(np.float32) ** 2).sum() for x in leaves)


def with_gradients(function):
    def run(table, data, ids, bags):
        def loss(table, data):
            return total(function(table, data, ids, bags))

        return jax.value_and_grad(loss, (0, 1))(table, data)

    return run


def custom_calls(function, kind, platform):
    """Returns the names of those in `function(table, data, ids, bags)`."""
    mesh = None
    if kind != "no mesh":
        if jax.device_count() < 4:
            pytest.skip("needs four devices")
        types = kind.replace("shard_map", "Auto").split(" and ")
        mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType[types[-1]], AxisType[types[0]]))
    if kind == "shard_map":
        specs, inner = tuple(spec for *_, spec in OPERANDS.values()), function
        function = jax.shard_map(
            lambda *x: total(inner(*x))[None], in_specs=specs, out_specs=P("a")
        )
    operands = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=mesh and jax.NamedSharding(mesh, spec))
        for shape, dtype, spec in OPERANDS.values()
    ]
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        program = jax.jit(function).trace(*operands).lower(lowering_platforms=(platform,))
    return set(re.findall(r'(?:custom_call @|call_target_name = )"?([\w.$]+)', program.as_text()))


def assert_lowers(function, kind, platform):
    assert custom_calls(function, kind, platform) <= CUSTOM_CALLS[platform]


def reindexing(name, **options):
    """Returns a function of the operands that calls `name` in each of its forms."""
    function = functools.partial(getattr(jl, name), **options)

    def run(table, data, ids, bags):
        if name == "batch_reindex":
            return function(table, bags), jax.vmap(function, (None, 0))(table, bags)
        if name.startswith("segment_"):
            return function(data, ids, ROWS).astype(np.float32)
        edges = jl.Edges(ids, bags[:, 0], ROWS, ROWS)
        if name == "gather_max":
            return (
                function(table, ids, bags[:, 0], ROWS),
                function(table, edges, empty=0),
                function(table, bags),
            )
        if name == "message_sum":
            return function(
                lambda x, y, w: jnp.sin(x * y) * w[..., None], edges, table, table, data
            )
        if name == "gather_dot":
            return function(table, ids, table, bags[:, 0]), function(table, edges, table)
        return (
            function(table, ids, bags[:, 0], ROWS, weights=data),
            function(table, edges, weights=data),
            function(table, bags, mean=True),
        )

    return run


REINDEXING = ["batch_reindex", "gather_dot", "gather_max", "gather_sum", "message_sum"] + [
    f"segment_{name}" for name in ("argmax", "logsumexp", "max", "mean", "min", "softmax", "sum")
]


@platforms
@meshes
@pytest.mark.parametrize("name", REINDEXING)
def test_reindexing_in_every_mode(name, kind, platform):
    # One program for all modes, whose primitives are then lowered only once.
    def every_mode(*operands):
        return [reindexing(name, mode=mode)(*operands) for mode in MODES]

    assert_lowers(with_gradients(every_mode), kind, platform)


@pytest.mark.skipif(not gpu.CAN_BE_LOWERED, reason="the kernel needs JAX 0.11.2")
@pytest.mark.parametrize("kind", ["no mesh", "Explicit", "shard_map"])
def test_the_gpu_kernel_lowers_on_a_host_without_a_gpu(kind):
    def layers(table, data, ids, bags):
        return (
            jl.gather_sum(table, ids, ids, ROWS, weights=data, implementation="gpu"),
            jl.segment_sum(data, ids, ROWS, implementation="gpu"),
        )

    assert custom_calls(layers, kind, "cuda") - CUSTOM_CALLS["cuda"] == {"mosaic_gpu_v2"}


def test_the_gpu_kernel_is_refused_for_a_tpu():
    with pytest.raises(RuntimeError, match="'gpu' cannot run"):
        custom_calls(reindexing("segment_sum", implementation="gpu"), "no mesh", "tpu")


def never_called(*inputs, user_state=None):
    raise AssertionError("Nothing is run.")


GRADIENTS = {
    "callback": lambda: {},
    "with state": lambda: {"user_state": []},
    "scaled input": lambda: {"gradient": "scaled_input"},
    "differences": lambda: {"gradient": jl.FiniteDifference()},
    "evolution": lambda: {"gradient": jl.EvolutionStrategy(), "key": jax.random.key(0)},
}


def axis_options(kind):
    return [{}, {"axis_name": "a"}] if kind == "shard_map" else [{}]


@platforms
@meshes
@pytest.mark.parametrize("gradient", GRADIENTS)
def test_memory_loss(gradient, kind, platform):
    def losses(table, data, ids, bags):
        loss = functools.partial(jl.memory_loss, never_called, **GRADIENTS[gradient]())
        plain = [loss(data, ids, **options) for options in axis_options(kind)]
        return plain, jax.vmap(lambda x: loss(x, ids))(data[None])

    assert_lowers(with_gradients(losses), kind, platform)


@platforms
@meshes
@pytest.mark.parametrize("gradient", ["vjp", "with state", "differences", "evolution"])
def test_host_call(gradient, kind, platform):
    def layers(table, data, ids, bags):
        options = GRADIENTS.get(gradient, dict)()
        options |= {} if "gradient" in options else {"vjp": never_called}

        def layer(x, **axis):
            return jl.host_call(never_called, x, ids, out_like=(x, ids), **options, **axis)

        return [layer(data, **axis) for axis in axis_options(kind)], jax.vmap(layer)(data[None])

    assert_lowers(with_gradients(layers), kind, platform)


@platforms
@meshes
@pytest.mark.usefixtures("default_promotion")
@pytest.mark.parametrize("name", ["Adam", "Adagrad in bfloat16"])
def test_a_sparse_step(name, kind, platform):
    def step(table, data, ids, bags):
        def loss(table):
            lookups = [jl.batch_reindex(table, ids, mode=mode) for mode in (None, "raise")]
            return total(
                [lookups, jl.gather_sum(table, bags), jl.gather_dot(table, ids, table, ids)]
            )

        optimizer, options = jl.lazy(optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1))), {}
        if name != "Adam":
            table, optimizer = table.astype(jnp.bfloat16), jl.rowwise_adagrad(0.1)
            options = {"rounding_key": jax.random.key(0)}
        _, gradient = jl.sparse_value_and_grad(loss, True)(table)
        updates, state = optimizer.update(gradient, optimizer.init(table), table, **options)
        return (
            jl.apply_updates(table, updates),
            state,
            gradient.to_dense(),
            jl.global_norm(gradient),
        )

    assert_lowers(step, kind, platform)


@platforms
@meshes
def test_transform_images(kind, platform):
    def augment(table, data, ids, bags):
        images = jnp.broadcast_to(data[:, :1, None, None], (len(data), 5, 5, 3))
        options = {"crop": 4, "mirror": True, "brightness": 0.1, "value_range": (0, 1)}
        options |= dict.fromkeys(["contrast", "saturation", "gamma"], (0.5, 1.5))
        return [jl.transform_images(images, key, **options) for key in (jax.random.key(0), None)]

    assert_lowers(with_gradients(augment), kind, platform)


def test_a_call_that_only_a_cpu_has_would_be_seen():
    calls = custom_calls(reindexing("segment_sum", implementation="cpu"), "no mesh", "cpu")
    assert any("jaxlayers" in name for name in calls)


def test_every_public_name_is_lowered_here_or_stays_on_the_host():
    lowered = {*REINDEXING, "Edges", "transform_images"}
    lowered |= {"memory_loss", "host_call", "EvolutionStrategy", "FiniteDifference"}
    lowered |= {"sparse_value_and_grad", "RowGrad", "lazy", "rowwise_adagrad", "apply_updates"}
    lowered |= {"global_norm"}
    on_the_host = {"LossResult", "available_implementations", "check_gradient", "torch_callback"}
    on_the_host |= {"torch_call"}  # All that it lowers is a host_call.
    rest = set(jl.__all__) - lowered - on_the_host
    assert {name for name in rest if "jaxlayers.data" not in getattr(jl, name).__module__} == set()
