"""Lets tests run the GPU kernel on a CPU, through the public API.

Pallas's own `force_gpu_interpret_mode` cannot be wrapped around a whole test. Its callbacks are
ordered effects, which a lowering rule cannot add to a program, and which JAX allows on one device
only. So the interpreted kernel runs as a program of its own, inside one pure callback. This does
not work on an Auto mesh, where a callback inside `custom_partitioning` crashes the process.
"""

import contextlib
import functools
import threading
from unittest import mock

import jax
import numpy as np

from jaxlayers.reindex.backends import BACKENDS, gpu
from tests.reindex.backends import simulator

# A user context is part of the key of JAX's caches, so a program that was traced with the real
# kernel is never reused with the interpreted one.
_interpreting = jax.make_user_context(default_value=None)
# Pallas's interpreter and the simulator both keep global state, so one thread runs them at a time.
_lock = threading.Lock()


@contextlib.contextmanager
def interpreted(by="pallas"):
    """Makes `"gpu"` run in Pallas's interpreter or in `"numpy"`, if this JAX has the kernel."""
    if not gpu.CAN_BE_LOWERED or is_interpreted():
        yield
        return
    from jaxlayers.reindex.backends import gpu_kernel

    kernel = _jitted(gpu_kernel.sum_chunks)
    run = {"pallas": functools.partial(_interpret, kernel), "numpy": simulator.sum_chunks}[by]

    def sum_chunks(*operands, **options):
        # Pallas traces the kernel even for the simulator, to check it against this program's types.
        results = kernel.eval_shape(*operands, **options)
        return _call_back(functools.partial(run, **options), results, operands)

    anywhere = BACKENDS["gpu"]._replace(platform=None, unavailable=lambda: None)
    with (
        _interpreting(by),
        mock.patch.dict(BACKENDS, gpu=anywhere),
        mock.patch.object(gpu_kernel, "sum_chunks", sum_chunks),
    ):
        yield


def is_interpreted():
    return _interpreting.value is not None


@contextlib.contextmanager
def running(implementation, by="pallas"):
    """Interprets `"gpu"` on a CPU. Yields why the implementation still cannot run, or None."""
    needed = implementation == "gpu" and jax.default_backend() == "cpu"
    with interpreted(by) if needed else contextlib.nullcontext():
        yield BACKENDS[implementation].unavailable()


@functools.cache
def _jitted(kernel):
    return jax.jit(kernel, static_argnames=("num_segments", "out_dtype", "missing"))


def in_pallas():
    """Makes a direct call of the kernel run in Pallas's interpreter, which looks for races."""
    from jaxlayers.reindex.backends.gpu_kernel import plgpu

    return plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))


def _interpret(kernel, *arrays, **options):
    # Callbacks run on XLA's threads, which do not see `with jax.enable_x64()`.
    x64 = jax.enable_x64.get_global()
    jax.config.update("jax_enable_x64", x64 or arrays[0].dtype == np.float64)
    try:
        with in_pallas():
            return jax.device_get(kernel(*arrays, **options))
    finally:
        jax.config.update("jax_enable_x64", x64)


def _call_back(function, results, operands):
    dtypes = [x.dtype for x in operands]

    # Arrays are passed as bytes, because on XLA's threads JAX would turn float64 into float32.
    def run(*buffers):
        arrays = [np.asarray(x).view(dtype) for x, dtype in zip(buffers, dtypes, strict=True)]
        with _lock:
            return as_bytes(map(np.ascontiguousarray, function(*arrays)))

    def as_bytes(arrays):
        return [x.view(np.uint8) for x in arrays]

    buffers = jax.pure_callback(run, jax.eval_shape(as_bytes, results), *as_bytes(operands))
    return [x.view(like.dtype) for x, like in zip(buffers, results, strict=True)]
