"""The segment-sum on a CPU: the C++ kernel in `csrc/`, called through `jax.ffi`."""

import ctypes
import functools
import importlib.util

import jax
from jax.typing import DTypeLike

_TARGET = "jaxlayers_segment_sum"


@functools.cache
def unavailable() -> str | None:
    """Registers the kernel with XLA, or returns why it cannot run."""
    library = importlib.util.find_spec("_jaxlayers_cpu")
    if library is None:
        return (
            "jaxlayers was installed without its native CPU kernel. Install GCC or Clang, then "
            "repeat the `pip install` with `--force-reinstall --no-deps --no-cache-dir`"
        )
    handler = ctypes.CDLL(library.origin).JaxlayersSegmentSum
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler), platform="cpu")
    return None


def segment_sum(
    data: jax.Array, ids: jax.Array, num_segments: int, out_dtype: DTypeLike
) -> jax.Array:
    """Sums `[batch, outer, count, width]` data by `[batch, count]` ids of any value."""
    batch, outer, _, width = data.shape
    result = jax.ShapeDtypeStruct((batch, outer, num_segments, width), out_dtype)
    return jax.ffi.ffi_call(_TARGET, result)(data, ids)
