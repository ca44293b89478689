"""The route to the host that a GPU or a TPU takes. tests/test_lowering.py lowers all its uses."""

from unittest import mock

import jax
import numpy as np
import pytest
from jax import P
from jax.interpreters import mlir

from jaxlayers.host.runtime.transport import portable
from tests.host.callbacks import loss_of, make_mesh, normal, square

X = normal(8, 4)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_each_platform_reaches_the_host_in_its_own_way(platform, monkeypatch):
    # JAX lowers a callback only for a platform that is present, though the text needs none.
    monkeypatch.setattr(mlir.ModuleContext, "get_backend", lambda *_, **__: mock.Mock())
    traced = jax.jit(jax.grad(loss_of(square))).trace(X)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("xla_ffi_python_gpu_callback" in text) == (platform == "cuda")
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
