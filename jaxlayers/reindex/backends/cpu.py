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

# The C++ softmax kernel takes logits with at most this many columns for each id.
WIDEST_SOFTMAX = 64

# A row of at most this many bytes is narrow: several share a cache line. `wants_order` may leave
# their entries unsorted, since sorted entries jump between rows and use little of each line read.
_NARROW_BYTES = 32
# `wants_order` assumes that a table of sums of up to this many bytes stays in the CPU's cache, so
# that random writes into it are cheap.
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
    """Returns whether the kernels should get the entries of `Edges` sorted by target.

    The answer is False if the rows are narrow, the table of sums fits the cache, and targets have
    two or more entries on average. In sorted order, each weight or row of data would then be a
    cache miss of its own. In the original order they are read sequentially, and only the small
    table of sums is accessed at random.
    """
    if any(map(jax.export.is_symbolic_dim, (row_bytes, count, num_targets))):
        return True
    narrow = row_bytes <= _NARROW_BYTES and num_targets * row_bytes <= _CACHED_BYTES
    return not (narrow and count >= 2 * num_targets)


def gather_sum(
    x: jax.Array, entries: Entries, num_segments: int, out_dtype: DTypeLike, poison: bool
) -> jax.Array:
    """Sums each segment's weighted rows in C++. `xla.gather_sum` documents the arguments."""
    summed = sum_dtype(x.dtype)
    rounds = summed == np.float32 and out_dtype in (jnp.bfloat16, jnp.float16)
    shape = (x.shape[0], num_segments, *x.shape[2:])
    result = jax.ShapeDtypeStruct(shape, out_dtype if rounds else summed)
    operands = (entries.weights, entries.sources, entries.targets, entries.order)
    sums = _call(_SUM, result, _readable(x), *operands, outer=np.int64(x.shape[0]), poison=poison)
    return sums.astype(out_dtype)


def gather_dot(x: jax.Array, y: jax.Array, entries: Entries) -> jax.Array:
    """Takes the dot of each entry's two rows in C++. `xla.gather_dot` documents the arguments."""
    result = jax.ShapeDtypeStruct((entries.length(x), x.shape[1]), sum_dtype(x.dtype))
    operands = (entries.sources, entries.targets, entries.order)
    return _call(_DOT, result, _readable(x), _readable(y), *operands)


def gather_extreme(
    x: jax.Array, entries: Entries, num_segments: int, largest: bool, poison: bool
) -> jax.Array:
    """Finds each segment's maximum or minimum in C++. See `xla.gather_extreme` for arguments."""
    table = _readable(x)
    result = jax.ShapeDtypeStruct((x.shape[0], num_segments, *x.shape[2:]), table.dtype)
    operands = (table, entries.sources, entries.targets, entries.order)
    outer = np.int64(x.shape[0])
    extremes = _call(_EXTREME, result, *operands, outer=outer, poison=poison, largest=largest)
    if table.dtype != x.dtype:
        # The table is an 8-bit float that was widened for the kernel, which gives an empty segment
        # an infinity. Some 8-bit floats have no infinity, so the result is clamped to the range of
        # `x.dtype` before it is cast back.
        empty = identity(x.dtype, largest).astype(table.dtype)
        extremes = (jnp.maximum if largest else jnp.minimum)(extremes, empty)
    return extremes.astype(x.dtype)


def sum_ties(x: jax.Array | None, keys: Keys, entries: Entries) -> jax.Array:
    """Sums or counts each segment's ties in C++. `xla.sum_ties` documents the arguments."""
    result = jax.ShapeDtypeStruct(keys.target.shape, sum_dtype(keys.source.dtype))
    terms = None if x is None else x.astype(result.dtype)
    source, target = map(_readable, keys)
    operands = (source, target, terms, entries.sources, entries.targets, entries.order)
    return _call(_TIES, result, *operands, outer=np.int64(result.shape[0]))


def merge_repeats(rows: jax.Array, ids: jax.Array) -> jax.Array:
    """Sums the rows that share an id, so that XLA's scatter-add of the result stays accurate.

    The first row of each id is replaced by the sum of all that id's rows, computed in float64, and
    the id's other rows by zeros. If there are thousands of narrow rows and their ids rarely repeat,
    `rows` is returned unchanged: finding the few repeats would take as long as the scatter itself.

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
    """Returns a stable argsort of integer keys in `[0, size]`, from a radix sort in C++."""
    result = jax.ShapeDtypeStruct(keys.shape, keys.dtype)
    return jax.ffi.ffi_call(_ORDER, result)(keys, size=np.int64(size))


def _readable(x: jax.Array) -> jax.Array:
    # The C++ kernels cannot read 8-bit floats, so those are converted to bfloat16, which holds
    # every one of their values exactly.
    return x.astype(jnp.bfloat16) if x.dtype.itemsize < 2 else x


def _call(
    name: str,
    result: jax.ShapeDtypeStruct,
    table: jax.Array,
    *others: jax.Array | None,
    **attributes: np.int64 | bool,
) -> jax.Array:
    # Axes of size 1 are removed from the operands and the result, because XLA may copy a whole
    # table only to change where such an axis comes in its memory layout. The operands are not
    # flattened to vectors, because the XLA loop that produces a flattened operand would need a
    # division for every element. An operand that is None is passed as an empty array.
    operands = (jax.lax.iota(np.int32, 0) if x is None else x.squeeze() for x in (table, *others))
    call = jax.ffi.ffi_call(name, result.update(shape=[n for n in result.shape if n != 1]))
    heads, width = np.uint32(table.shape[-2]), np.int64(table.shape[-1])
    return call(*operands, heads=heads, width=width, **attributes).reshape(result.shape)
