"""Lets tests run the GPU kernel on a CPU, in Pallas's interpreter, through the public API.

Pallas's own `force_gpu_interpret_mode` does not serve. The interpreter's callbacks are ordered
effects, which a lowering rule cannot add to a program, and which rule out several devices. So the
interpreted kernel runs as a program of its own, inside one pure callback. That leaves out Auto
meshes, because a callback inside `custom_partitioning` crashes the process.
"""

import contextlib
import functools
import threading
from unittest import mock

import jax
import numpy as np

from jaxlayers.reindex.backends import BACKENDS, gpu

# Unlike a plain flag, this is part of the key of JAX's caches.
_interpreting = jax.make_user_context(default_value=False)
# The interpreter keeps its simulated memory in a global.
_lock = threading.Lock()


@contextlib.contextmanager
def interpreted():
    """Makes `"gpu"` run in the interpreter, with race detection, if this JAX has the kernel."""
    if not gpu.CAN_BE_LOWERED or is_interpreted():
        yield
        return
    from jaxlayers.reindex.backends import gpu_kernel

    kernel = gpu_kernel.sum_chunks

    def sum_chunks(*operands, **options):
        return _interpret(functools.partial(kernel, **options), *operands)

    anywhere = BACKENDS["gpu"]._replace(platform=None, unavailable=lambda: None)
    with (
        _interpreting(True),
        mock.patch.dict(BACKENDS, gpu=anywhere),
        mock.patch.object(gpu_kernel, "sum_chunks", sum_chunks),
    ):
        yield


def is_interpreted():
    return _interpreting.value


@contextlib.contextmanager
def running(implementation):
    """Interprets `"gpu"` on a CPU. Gives why the implementation still cannot run, or None."""
    needed = implementation == "gpu" and jax.default_backend() == "cpu"
    with interpreted() if needed else contextlib.nullcontext():
        yield BACKENDS[implementation].unavailable()


def _interpret(kernel, *operands):
    program = jax.jit(functools.partial(kernel, interpret=True))
    dtypes = [x.dtype for x in operands]
    results = jax.eval_shape(kernel, *operands)

    # Callbacks run on XLA's threads, which do not see `with jax.enable_x64()` and would narrow
    # float64. So arrays cross as bytes, and the interpreter gets the process-wide setting.
    def run(*buffers):
        arrays = [np.asarray(x).view(dtype) for x, dtype in zip(buffers, dtypes, strict=True)]
        with _lock:
            x64 = jax.enable_x64.get_global()
            jax.config.update("jax_enable_x64", x64 or np.float64 in dtypes)
            try:
                return [np.asarray(x).view(np.uint8) for x in program(*arrays)]
            finally:
                jax.config.update("jax_enable_x64", x64)

    def as_bytes(arrays):
        return [x.view(np.uint8) for x in arrays]

    buffers = jax.pure_callback(run, jax.eval_shape(as_bytes, results), *as_bytes(operands))
    return [x.view(like.dtype) for x, like in zip(buffers, results, strict=True)]
