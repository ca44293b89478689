"""The backend for CPUs: the C++ kernels in `csrc/`, called through `jax.ffi`."""

import ctypes
import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlayers.reindex.backends.entries import Entries, sum_dtype

_SUM, _DOT, _ORDER = "jaxlayers_segment_sum", "jaxlayers_gather_dot", "jaxlayers_sort_order"


@functools.cache
def unavailable() -> str | None:
    """Registers the kernels with XLA, or returns why they cannot run."""
    spec = importlib.util.find_spec("_jaxlayers_cpu")
    if spec is None:
        return (
            "jaxlayers was installed without its native CPU kernel. Install GCC or Clang, then "
            "repeat the `pip install` with `--force-reinstall --no-deps --no-cache-dir`"
        )
    library = ctypes.CDLL(spec.origin)
    for name in (_SUM, _DOT, _ORDER):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    return None


def gather_sum(
    x: jax.Array, entries: Entries, num_segments: int, out_dtype: DTypeLike, poison: bool
) -> jax.Array:
    """See `Backend`."""
    outer, _, heads, width = x.shape
    summed = sum_dtype(x.dtype)
    rounds = summed == np.float32 and out_dtype in (jnp.bfloat16, jnp.float16)
    result = jax.ShapeDtypeStruct(
        (outer, num_segments, heads, width), out_dtype if rounds else summed
    )
    operands = _present(entries.weights, entries.sources, entries.targets, entries.order)
    return jax.ffi.ffi_call(_SUM, result)(_readable(x), *operands, poison=poison).astype(out_dtype)


def gather_dot(x: jax.Array, y: jax.Array, entries: Entries) -> jax.Array:
    """See `Backend`."""
    result = jax.ShapeDtypeStruct((entries.length(x), x.shape[1]), sum_dtype(x.dtype))
    operands = _present(entries.sources, entries.targets, entries.order)
    return jax.ffi.ffi_call(_DOT, result)(_readable(x), _readable(y), *operands)


def sort_order(keys: jax.Array, size: int) -> jax.Array:
    """See `Backend`."""
    result = jax.ShapeDtypeStruct(keys.shape, keys.dtype)
    return jax.ffi.ffi_call(_ORDER, result)(keys, size=np.int64(size))


def _readable(x: jax.Array) -> jax.Array:
    # bfloat16 holds every 8-bit float exactly.
    return x.astype(jnp.bfloat16) if x.dtype.itemsize < 2 else x


def _present(*operands: jax.Array | None) -> list[jax.Array]:
    return [jax.lax.iota(np.int32, 0) if x is None else x for x in operands]
