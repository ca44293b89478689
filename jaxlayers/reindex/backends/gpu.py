"""The backend for NVIDIA GPUs: the plain JAX that runs before and after `gpu_kernel`.

The entries are sorted by segment, and a *marker* is put after the last entry of each segment. This
list is cut into chunks of equal length, one for each thread block. All blocks then have the same
work, however long one segment is and however many are empty. An empty segment has a marker too, so
every row of the result is written and the result needs no zeroing.

For example, take the segments `[a b]`, `[c]`, `[]` and `[d e f]`, with `|` for a marker, in chunks
of four:

    chunk           a b | c      | | d e      f | | |
    leading sum     a + b        0            f
    trailing sum    c            d + e        0

A chunk's first marker ends a segment that may have begun in an earlier chunk. So the kernel returns
the sum before that marker (leading) and the sum after the chunk's last marker (trailing), and this
module adds them up: `a + b`, then `c + 0`, then `d + e + f`. The kernel itself writes the sum of
each segment whose marker is not the first in its chunk, here the empty segment. The last two
markers only pad the list.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxlayers.reindex.backends import gpu_tiles, xla, xla_sorted_sum
from jaxlayers.reindex.backends.entries import Entries, sum_dtype

CAN_BE_LOWERED = jax.__version_info__ >= (0, 11, 2)

# The oldest supported GPU is a T4, of compute capability 7.5. The kernel runs on it because it uses
# only plain loads, stores and arithmetic. A T4 has no bfloat16 instructions, but LLVM converts that
# dtype with integer instructions.
_OLDEST_COMPUTE_CAPABILITY = (7, 5)

_DTYPES = ("float16", "bfloat16", "float32", "float64")

# The bounds on the length of a chunk, the part of the sorted entries that one thread block sums.
# Long chunks leave few partial sums to add afterwards, but a small input needs short chunks to keep
# the whole GPU busy. The length depends on the shapes alone, so that every model of GPU adds in the
# same order.
_SHORTEST_CHUNK, _LONGEST_CHUNK = 32, 256
_BLOCKS_TO_FILL_A_GPU = 4096

# Rows that are too narrow for the kernel are padded, which copies the table. `why_declined` refuses
# an input whose padded table or result would take more bytes than this.
_LARGEST_PADDED_COPY = 256 << 20


def unavailable() -> str | None:
    """Returns why the kernel cannot run on the default device, or None if it can."""
    if not CAN_BE_LOWERED:
        return f"it needs JAX 0.11.2 or later, and this is {jax.__version__}"
    device = jax.default_device.value
    if not isinstance(device, jax.Device):
        device = jax.local_devices(backend=device)[0]
    # An NVIDIA GPU reports a version such as "8.9", and an AMD GPU a name such as "gfx942".
    version = getattr(device, "compute_capability", "").split(".")
    if not all(map(str.isdigit, version)) or tuple(map(int, version)) < _OLDEST_COMPUTE_CAPABILITY:
        return (
            "it needs an NVIDIA GPU of compute capability 7.5 (a T4) or later, "
            f"and the default device is {device.device_kind!r}"
        )
    return None


def why_declined(
    shape: Sequence[int], dtype: DTypeLike, count: int, num_segments: int, weighted: bool = False
) -> str | None:
    """Returns why the kernel cannot sum `count` entries from a table of `shape`, or None."""
    if jnp.dtype(dtype).name not in _DTYPES:
        return f"it sums {', '.join(_DTYPES)}, not {jnp.dtype(dtype).name}"
    if any(map(jax.export.is_symbolic_dim, (*shape, count, num_segments))):
        return "it needs sizes that are known when it is compiled, not symbolic ones"
    rows, heads, width = _by_head(shape, weighted)
    if max(count + num_segments, rows) > (limit := 2**31 - 2 * _LONGEST_CHUNK):
        return (
            f"it counts in 32 bits, so it takes {limit:,} rows, "
            "and as many entries and segments in all"
        )
    padded = gpu_tiles.padded_width(heads, width, dtype)
    copy = max(rows, num_segments) * heads * padded * jnp.dtype(dtype).itemsize
    if padded > width + 1 and copy > _LARGEST_PADDED_COPY:
        return (
            f"it pads narrow rows to {heads * padded} columns, "
            f"which here would take over {_LARGEST_PADDED_COPY >> 20} MiB"
        )
    return None


def _by_head(shape: Sequence[int], weighted: bool) -> tuple[int, int, int]:
    """Returns the shape `(rows, heads, width)` in which the GPU kernel sees a table.

    A head is a group of columns that an entry multiplies by one weight, so without weights a row is
    one head. The table's leading axis, `outer`, is folded into the width.
    """
    outer, rows, heads, width = shape
    return (rows, heads, outer * width) if weighted else (rows, 1, heads * outer * width)


def gather_sum(
    x: jax.Array, entries: Entries, num_segments: int, out_dtype: DTypeLike, poison: bool
) -> jax.Array:
    """Sums each segment's weighted rows on a GPU. `xla.gather_sum` documents the arguments.

    Raises:
        ValueError: If the kernel does not take this input.
    """
    count, weighted = entries.length(x), entries.weights is not None
    if why := why_declined(x.shape, x.dtype, count, num_segments, weighted):
        raise ValueError(
            f"implementation='gpu' cannot sum {x.dtype}[{x.shape[1]}, {x.size // x.shape[1]}], "
            f"by {count} entries, into {num_segments} segments: {why}. "
            "implementation=None takes any shape."
        )
    from jaxlayers.reindex.backends import gpu_kernel  # Pallas is slow to import.

    rows, heads, width = _by_head(x.shape, weighted)
    padded = gpu_tiles.padded_width(heads, width, x.dtype)
    table = x.transpose(1, 2, 0, 3).reshape(rows, heads, width)
    table = jnp.pad(table, ((0, 0), (0, 0), (0, padded - width))).reshape(rows, heads * padded)

    tiles = -(-heads * padded // gpu_tiles.column_tile(heads, padded, x.dtype))
    length = _chunk_length((count + num_segments) * tiles)
    in_order = xla.in_sorted_order(entries, rows, num_segments)
    chunked, first_ids, *weights = _cut_into_chunks(in_order, count, rows, num_segments, length)
    partial_sums = gpu_kernel.sum_chunks(
        table,
        chunked,
        first_ids,
        *weights,
        num_segments=num_segments,
        out_dtype=x.dtype if out_dtype == x.dtype else sum_dtype(x.dtype),
        missing=None if entries.sources is None else jnp.nan if poison else 0.0,
    )
    sums = _add_partial_sums(*partial_sums, first_ids).astype(out_dtype)
    sums = sums.reshape(num_segments, heads, padded)[..., :width]
    return sums.reshape(num_segments, x.shape[2], x.shape[0], x.shape[3]).transpose(2, 0, 1, 3)


def _chunk_length(work: int) -> int:
    """Returns how many entries a thread block sums: as many as still keeps the whole GPU busy.

    `work` is the number of entries plus the number of segments (each has an end marker), times the
    number of column ranges (tiles) that a row is split into. The kernel runs about `work / length`
    thread blocks.
    """
    length = _SHORTEST_CHUNK
    while length < _LONGEST_CHUNK and work >= 2 * length * _BLOCKS_TO_FILL_A_GPU:
        length *= 2
    return length


def _cut_into_chunks(
    entries: Entries, count: int, rows: int, num_segments: int, length: int
) -> tuple[jax.Array, ...]:
    """Builds the inputs of `gpu_kernel.sum_chunks` from entries that are sorted by target.

    The first result is the source ids, with the marker -1 after each segment, reshaped to
    `[chunks, length]`. One GPU thread block sums each chunk. The second result is the segment that
    each chunk starts in. If there are weights, the third is the weights, arranged like the ids.
    """
    sources, targets, weights = entries.sources, entries.targets, entries.weights
    position = lax.iota(jnp.int32, count)
    sources = position if sources is None else jnp.where(sources < 0, rows, sources)
    targets = (
        xla_sorted_sum.bag_ids(num_segments, count // num_segments) if targets is None else targets
    )
    # The kernel's list has an end marker (-1) after each segment. An entry of segment s comes after
    # s markers, so its place in that list is its sorted position plus s. The list starts out as all
    # markers, and the entries are written over it.
    places = position + targets.astype(jnp.int32)
    chunks = -(-(count + num_segments) // length)

    def spread(values: jax.Array, gap: int) -> jax.Array:
        gaps = jnp.full_like(values, gap, shape=(chunks * length, *values.shape[1:]))
        spaced = xla_sorted_sum.set_where(gaps, targets < num_segments, places, values)
        return spaced.reshape(chunks, length, *values.shape[1:])

    chunked = spread(sources.astype(jnp.int32), -1)
    markers = (chunked < 0).sum(1, dtype=jnp.int32)
    first_ids = jnp.minimum(lax.cumsum(markers) - markers, num_segments)
    return (chunked, first_ids) if weights is None else (chunked, first_ids, spread(weights, 0))


def _add_partial_sums(
    sums: jax.Array, leading: jax.Array, trailing: jax.Array, first_ids: jax.Array
) -> jax.Array:
    """Completes the sum of the first segment that ends in each chunk, and writes it to `sums`.

    The kernel's input lists the sorted entries, with a marker after each segment, and a chunk is
    the part of that list that one GPU thread block sums. The kernel leaves out the first segment
    that ends in a chunk, because it may have begun in an earlier chunk.

    `leading` is each chunk's sum before its first marker, and `trailing` its sum after its last
    marker. The segment's sum is the chunk's leading sum plus the trailing sums of the chunks before
    it, back to and including the previous chunk that has a marker.
    """
    chunks, num_segments = len(first_ids), len(sums)
    # The sorted entries have a marker after each segment, and are cut into a chunk for each thread
    # block. `first_ids` is the segment that each chunk starts in. So a chunk holds a marker exactly
    # if the next chunk starts in another segment.
    has_marker = first_ids != jnp.pad(first_ids[1:], (0, 1), constant_values=num_segments)
    # `trailing` is the sum of each chunk's entries after its last end-of-segment marker. That sum
    # belongs to a segment that ends in the next chunk with a marker. `owners` holds that chunk's
    # number. If there is no such chunk, the number is out of range and the sum is dropped.
    marked = jnp.where(has_marker, lax.iota(jnp.int32, chunks), chunks)
    owners = lax.cummin(jnp.pad(marked[1:], (0, 1), constant_values=chunks), reverse=True)
    carried = xla_sorted_sum.sum_sorted(xla_sorted_sum.load_from(trailing), owners, chunks)
    totals = (carried + leading).astype(sums.dtype)
    return xla_sorted_sum.set_where(sums, has_marker, first_ids, totals)
