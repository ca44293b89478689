"""Loads the C++ kernels, which are installed beside the package as one shared library."""

import ctypes
import functools
import importlib.util

import jax


@functools.cache
def register(target: str) -> bool:
    """Registers the C++ handler named `target` with XLA for the CPU.

    Returns:
        False if jaxlayers was installed without a compiler, and so has no native library.
    """
    spec = importlib.util.find_spec("_jaxlayers_cpu")
    if spec is None:
        return False
    handler = ctypes.CDLL(spec.origin)[target]
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform="cpu")
    return True
