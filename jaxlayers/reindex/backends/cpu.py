"""The backend for CPUs: the C++ kernels in `csrc/`, called through `jax.ffi`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlayers.common import native
from jaxlayers.reindex.backends.entries import Entries, Keys, identity, sum_dtype

_SUM, _DOT, _ORDER = "jaxlayers_segment_sum", "jaxlayers_gather_dot", "jaxlayers_sort_order"
_EXTREME, _TIES = "jaxlayers_gather_extreme", "jaxlayers_sum_ties"
_REPEATS, _SOFTMAX = "jaxlayers_merge_repeats", "jaxlayers_softmax"

# The most columns that `softmax` takes.
WIDEST_SOFTMAX = 64

# Several rows of up to this size share a cache line.
_NARROW_BYTES = 32
# Random writes into a table of up to this size mostly hit the cache.
_CACHED_BYTES = 4 << 20


@functools.cache
def unavailable() -> str | None:
    """Registers the kernels with XLA, or returns why they cannot run."""
    if not all(map(native.register, (_SUM, _DOT, _ORDER, _EXTREME, _TIES, _REPEATS, _SOFTMAX))):
        return (
            "jaxlayers was installed without its native CPU kernel. Install GCC or Clang, then "
            "repeat the `pip install` with `--force-reinstall --no-deps --no-cache-dir`"
        )
    return None


def wants_order(row_bytes: int, count: int, num_targets: int) -> bool:
    """Returns False for narrow rows, which are quicker to process in their original order.

    In sorted order, each weight or row of data would be a cache miss of its own. In the original
    order those are read as a stream, and only the small table of sums is accessed at random.
    """
    if any(map(jax.export.is_symbolic_dim, (row_bytes, count, num_targets))):
        return True
    narrow = row_bytes <= _NARROW_BYTES and num_targets * row_bytes <= _CACHED_BYTES
    return not (narrow and count >= 2 * num_targets)


def gather_sum(
    x: jax.Array, entries: Entries, num_segments: int, out_dtype: DTypeLike, poison: bool
) -> jax.Array:
    """Does what `xla.gather_sum` does."""
    summed = sum_dtype(x.dtype)
    rounds = summed == np.float32 and out_dtype in (jnp.bfloat16, jnp.float16)
    shape = (x.shape[0], num_segments, *x.shape[2:])
    result = jax.ShapeDtypeStruct(shape, out_dtype if rounds else summed)
    operands = (entries.weights, entries.sources, entries.targets, entries.order)
    sums = _call(_SUM, result, _readable(x), *operands, outer=np.int64(x.shape[0]), poison=poison)
    return sums.astype(out_dtype)


def gather_dot(x: jax.Array, y: jax.Array, entries: Entries) -> jax.Array:
    """Does what `xla.gather_dot` does."""
    result = jax.ShapeDtypeStruct((entries.length(x), x.shape[1]), sum_dtype(x.dtype))
    operands = (entries.sources, entries.targets, entries.order)
    return _call(_DOT, result, _readable(x), _readable(y), *operands)


def gather_extreme(
    x: jax.Array, entries: Entries, num_segments: int, largest: bool, poison: bool
) -> jax.Array:
    """Does what `xla.gather_extreme` does."""
    table = _readable(x)
    result = jax.ShapeDtypeStruct((x.shape[0], num_segments, *x.shape[2:]), table.dtype)
    operands = (table, entries.sources, entries.targets, entries.order)
    outer = np.int64(x.shape[0])
    extremes = _call(_EXTREME, result, *operands, outer=outer, poison=poison, largest=largest)
    if table.dtype != x.dtype:
        # The kernel gives an empty segment an infinity, which some 8-bit floats lack.
        empty = identity(x.dtype, largest).astype(table.dtype)
        extremes = (jnp.maximum if largest else jnp.minimum)(extremes, empty)
    return extremes.astype(x.dtype)


def sum_ties(x: jax.Array | None, keys: Keys, entries: Entries) -> jax.Array:
    """Does what `xla.sum_ties` does."""
    result = jax.ShapeDtypeStruct(keys.target.shape, sum_dtype(keys.source.dtype))
    terms = None if x is None else x.astype(result.dtype)
    source, target = map(_readable, keys)
    operands = (source, target, terms, entries.sources, entries.targets, entries.order)
    return _call(_TIES, result, *operands, outer=np.int64(result.shape[0]))


def merge_repeats(rows: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns `rows`, changed so that adding them to their ids one by one stays accurate.

    The first row of each id is replaced by the float64 sum of all its rows, and the others by
    zeros. A long lookup of narrow rows is left as it is if its ids rarely repeat.

    Args:
        rows: `[count, ...]`, float32 or float64.
        ids: `[count]`.
    """
    result = jax.ShapeDtypeStruct(rows.shape, rows.dtype)
    return jax.ffi.ffi_call(_REPEATS, result, input_output_aliases={0: 0})(rows, ids)


def softmax(
    values: jax.Array, ids: jax.Array, num_segments: int, shares: jax.Array | None = None
) -> jax.Array:
    """Returns the segment softmax of float32 logits, whose shape starts with that of the ids.

    With `shares`, it computes the derivative: `shares` is the softmax, `values` is a tangent of the
    logits, and the result is the tangent of the softmax.
    """
    call = jax.ffi.ffi_call(_SOFTMAX, jax.ShapeDtypeStruct(values.shape, values.dtype))
    absent = jax.lax.iota(np.int32, 0)
    return call(values, absent if shares is None else shares, ids, segments=np.int64(num_segments))


def sort_order(keys: jax.Array, size: int) -> jax.Array:
    """Returns the stable order of keys in `[0, size]`, from a radix sort."""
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
    # Axes of size 1 are removed, because XLA may copy a whole table only to move such an axis. The
    # arrays are not flattened further: the loop that computes a flat array would need a division
    # for every element. An operand that is absent is passed as an empty array.
    operands = (jax.lax.iota(np.int32, 0) if x is None else x.squeeze() for x in (table, *others))
    call = jax.ffi.ffi_call(name, result.update(shape=[n for n in result.shape if n != 1]))
    heads, width = np.uint32(table.shape[-2]), np.int64(table.shape[-1])
    return call(*operands, heads=heads, width=width, **attributes).reshape(result.shape)
