"""The backend for CPUs: the C++ kernels in `csrc/`, called through `jax.ffi`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlayers.common import native
from jaxlayers.reindex.backends.entries import Entries, sum_dtype

_SUM, _DOT, _ORDER = "jaxlayers_segment_sum", "jaxlayers_gather_dot", "jaxlayers_sort_order"


@functools.cache
def unavailable() -> str | None:
    """Registers the kernels with XLA, or returns why they cannot run."""
    if not all(map(native.register, (_SUM, _DOT, _ORDER))):
        return (
            "jaxlayers was installed without its native CPU kernel. Install GCC or Clang, then "
            "repeat the `pip install` with `--force-reinstall --no-deps --no-cache-dir`"
        )
    return None


def gather_sum(
    x: jax.Array, entries: Entries, num_segments: int, out_dtype: DTypeLike, poison: bool
) -> jax.Array:
    """See `Backend`."""
    summed = sum_dtype(x.dtype)
    rounds = summed == np.float32 and out_dtype in (jnp.bfloat16, jnp.float16)
    shape = (x.shape[0], num_segments, *x.shape[2:])
    result = jax.ShapeDtypeStruct(shape, out_dtype if rounds else summed)
    operands = (entries.weights, entries.sources, entries.targets, entries.order)
    sums = _call(_SUM, result, _readable(x), *operands, outer=np.int64(x.shape[0]), poison=poison)
    return sums.astype(out_dtype)


def gather_dot(x: jax.Array, y: jax.Array, entries: Entries) -> jax.Array:
    """See `Backend`."""
    result = jax.ShapeDtypeStruct((entries.length(x), x.shape[1]), sum_dtype(x.dtype))
    operands = (entries.sources, entries.targets, entries.order)
    return _call(_DOT, result, _readable(x), _readable(y), *operands)


def sort_order(keys: jax.Array, size: int) -> jax.Array:
    """See `Backend`."""
    result = jax.ShapeDtypeStruct(keys.shape, keys.dtype)
    return jax.ffi.ffi_call(_ORDER, result)(keys, size=np.int64(size))


def _readable(x: jax.Array) -> jax.Array:
    # bfloat16 holds every 8-bit float exactly.
    return x.astype(jnp.bfloat16) if x.dtype.itemsize < 2 else x


def _call(
    name: str,
    result: jax.ShapeDtypeStruct,
    table: jax.Array,
    *others: jax.Array | None,
    **attributes: np.int64 | bool,
) -> jax.Array:
    # XLA may copy a whole table only to give an axis of size 1 another place, so those go. The
    # others stay: a flat array would make the loop that computes it divide for every element.
    operands = (jax.lax.iota(np.int32, 0) if x is None else x.squeeze() for x in (table, *others))
    call = jax.ffi.ffi_call(name, result.update(shape=[n for n in result.shape if n != 1]))
    heads, width = np.uint32(table.shape[-2]), np.int64(table.shape[-1])
    return call(*operands, heads=heads, width=width, **attributes).reshape(result.shape)
