"""What is lowered for a GPU or a TPU, checked without one."""

import contextlib
import re
from unittest import mock

import jax
import numpy as np
import pytest
from jax import P
from jax.interpreters import mlir

import jaxlayers as jl
from jaxlayers.host.runtime.transport import portable
from tests.host.callbacks import loss_of, make_mesh, normal, on_host, shard, square

X = normal(8, 4)
# Marks for the partitioner, which every platform's compiler removes.
SHARDING = {"Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape"}
# A TPU reaches the host with send and recv. A buffer callback would give device memory on a GPU.
CUSTOM_CALLS = {"cuda": {"xla_ffi_python_gpu_callback"}, "tpu": set()}


@pytest.mark.parametrize("platform", CUSTOM_CALLS)
@pytest.mark.parametrize("kind", ["one device", "Auto", "Explicit", "shard_map"])
def test_only_the_platforms_own_custom_calls(platform, kind, monkeypatch):
    # JAX lowers a callback only for a platform that is present, though the text needs none.
    monkeypatch.setattr(mlir.ModuleContext, "get_backend", lambda *_, **__: mock.Mock())
    axis = {"axis_name": "data"} if kind == "shard_map" else {}

    def loss(x):
        x = on_host("vjp", **axis)(x, X[0]) + jax.vmap(on_host("differences", **axis))(x, x)
        stateful = loss_of(lambda x, user_state: square(x), user_state=[], **axis)
        evolved = loss_of(np.sum, gradient=jl.EvolutionStrategy(), key=jax.random.key(0), **axis)
        return stateful(x) + evolved(x)

    mesh = make_mesh("Explicit" if kind == "Explicit" else "Auto")
    x = X if kind == "one device" else shard(X, mesh, "data")
    step = jax.shard_map(loss, in_specs=P("data"), out_specs=P()) if axis else loss
    with contextlib.nullcontext() if kind == "one device" else jax.set_mesh(mesh):
        traced = jax.jit(jax.value_and_grad(step)).trace(x)
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert set(re.findall(r"custom_call @([\w.]+)", text)) - SHARDING == CUSTOM_CALLS[platform]
    assert ("stablehlo.send" in text) == (platform == "tpu")


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("effectful", [False, True])
def test_the_transport_for_accelerators(effectful):
    def function(inputs, outputs):
        for x, out in zip(inputs, outputs, strict=True):
            out[...] = x * 3

    inputs = [np.array(1 + 2.0**-40), np.full((2, 3), 2**40), X, np.array([1j / 3]), X[:0]]
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)
    # On a device of a mesh, XLA calls back from a thread that has not enabled x64.
    send = jax.shard_map(
        lambda *xs: portable(function, types, xs, effectful),
        mesh=make_mesh("Auto", (2,)),
        in_specs=(P(),) * len(inputs),
        out_specs=P(),
        check_vma=False,
    )
    for actual, x in zip(jax.jit(send)(*inputs), inputs, strict=True):
        np.testing.assert_array_equal(actual, x * 3, strict=True)
