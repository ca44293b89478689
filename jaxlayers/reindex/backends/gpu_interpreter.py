"""Lets tests run the GPU kernel on a CPU, in Pallas's interpreter, through the public API.

Pallas's own `force_gpu_interpret_mode` does not serve. The interpreter's callbacks are ordered
effects, which a lowering rule cannot add to a program, and which rule out several devices. So the
interpreted kernel runs as a program of its own, inside one pure callback. That leaves out Auto
meshes, because a callback inside `custom_partitioning` crashes the process.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

# Unlike a plain flag, this is part of the key of JAX's caches.
_interpreting = jax.make_user_context(default_value=False)
# The interpreter keeps its simulated memory in a global.
_lock = threading.Lock()


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Makes the `"gpu"` implementation run in the interpreter, with race detection."""
    with _interpreting(True):
        yield


def is_interpreted() -> bool:
    """Returns whether `interpreted` is in force."""
    return _interpreting.value


def interpret(kernel: Callable[..., Any], *operands: jax.Array) -> Any:
    """Returns `kernel(*operands, interpret=True)`, computed on the host."""
    program = jax.jit(functools.partial(kernel, interpret=True))
    dtypes = [x.dtype for x in operands]
    results = jax.eval_shape(kernel, *operands)

    # Callbacks run on XLA's threads, which do not see `with jax.enable_x64()` and would narrow
    # float64. So arrays cross as bytes, and the interpreter gets the process-wide setting.
    def run(*buffers: jax.Array) -> list[np.ndarray]:
        arrays = [np.asarray(x).view(dtype) for x, dtype in zip(buffers, dtypes, strict=True)]
        with _lock:
            x64 = jax.enable_x64.get_global()
            jax.config.update("jax_enable_x64", x64 or np.float64 in dtypes)
            try:
                return [np.asarray(x).view(np.uint8) for x in program(*arrays)]
            finally:
                jax.config.update("jax_enable_x64", x64)

    def as_bytes(arrays: Any) -> list[jax.Array]:
        return [x.view(np.uint8) for x in arrays]

    buffers = jax.pure_callback(run, jax.eval_shape(as_bytes, results), *as_bytes(operands))
    return [x.view(like.dtype) for x, like in zip(buffers, results, strict=True)]
