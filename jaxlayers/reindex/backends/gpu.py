"""The sums for NVIDIA GPUs from Hopper on, around the kernel in `gpu_kernel`.

The entries are sorted by segment, and a marker is put behind each segment's. That list is cut into
chunks of one length, so all blocks have equal work, however hot one segment is and however many are
empty, and the result needs no zeroing. The kernel writes the segments that lie inside a chunk.
Those that cross an edge are finished here, from the chunks' partial sums.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxlayers.reindex.backends import xla, xla_sorted_sum
from jaxlayers.reindex.backends.entries import Entries, sum_dtype

CAN_BE_LOWERED = jax.__version_info__ >= (0, 11, 2)

_DTYPES = ("float16", "bfloat16", "float32", "float64")

# Long chunks have few edges, but a small input needs short ones to occupy the chip. The shape alone
# decides, so the model of GPU cannot change the order of a sum.
_SHORTEST_CHUNK, _LONGEST_CHUNK = 32, 256
_BLOCKS_TO_FILL_A_GPU = 4096

# A block reads a weight for each head among its columns, so it takes only so many heads.
MOST_HEADS_IN_A_TILE = 8

# Narrow rows are padded in a copy, which only pays while it is small.
_LARGEST_PADDED_COPY = 256 << 20


def unavailable() -> str | None:
    """Returns why the kernel cannot run on the default device, or None if it can."""
    if not CAN_BE_LOWERED:
        return f"it needs JAX 0.11.2 or later, and this is {jax.__version__}"
    device = jax.default_device.value
    if not isinstance(device, jax.Device):
        device = jax.local_devices(backend=device)[0]
    # AMD's GPUs give a name here, such as "gfx942".
    major = getattr(device, "compute_capability", "").partition(".")[0]
    if not major.isdigit() or int(major) < 9:
        return (
            "it needs an NVIDIA GPU of compute capability 9.0 (Hopper) or later, "
            f"and the default device is {device.device_kind!r}"
        )
    return None


def why_declined(
    shape: Sequence[int], dtype: DTypeLike, count: int, num_segments: int, weighted: bool = False
) -> str | None:
    """Returns why the kernel does not take `count` entries into such a table, or None."""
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
    padded = _padded_width(heads, width, dtype)
    copy = max(rows, num_segments) * heads * padded * jnp.dtype(dtype).itemsize
    if padded > width + 1 and copy > _LARGEST_PADDED_COPY:
        return (
            f"it pads narrow rows to {heads * padded} columns, "
            f"which here would take over {_LARGEST_PADDED_COPY >> 20} MiB"
        )
    return None


def _by_head(shape: Sequence[int], weighted: bool) -> tuple[int, int, int]:
    """Returns the table's shape with all columns that share a weight side by side."""
    outer, rows, heads, width = shape
    return (rows, heads, outer * width) if weighted else (rows, 1, heads * outer * width)


def _padded_width(heads: int, width: int, dtype: DTypeLike) -> int:
    """Returns the least width of a head, from `width` on, that the kernel takes."""
    if heads > MOST_HEADS_IN_A_TILE:
        return max(width, 128 // MOST_HEADS_IN_A_TILE)
    if heads * width >= 128:
        return width
    # A row has to give each of a warp's 32 threads a whole 4-byte word.
    word = max(4 // jnp.dtype(dtype).itemsize, 1)
    width = max(width, -(-32 * word // heads))
    return width + heads * width % word


def gather_sum(
    x: jax.Array, entries: Entries, num_segments: int, out_dtype: DTypeLike, poison: bool
) -> jax.Array:
    """Does what `xla.gather_sum` does.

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
    padded = _padded_width(heads, width, x.dtype)
    table = x.transpose(1, 2, 0, 3).reshape(rows, heads, width)
    table = jnp.pad(table, ((0, 0), (0, 0), (0, padded - width))).reshape(rows, heads * padded)

    tiles = -(-heads * padded // gpu_kernel.column_tile(heads, padded, x.dtype))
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
    sums = _finish_edges(*partial_sums, first_ids).astype(out_dtype)
    sums = sums.reshape(num_segments, heads, padded)[..., :width]
    return sums.reshape(num_segments, x.shape[2], x.shape[0], x.shape[3]).transpose(2, 0, 1, 3)


def _chunk_length(work: int) -> int:
    length = _SHORTEST_CHUNK
    while length < _LONGEST_CHUNK and work >= 2 * length * _BLOCKS_TO_FILL_A_GPU:
        length *= 2
    return length


def _cut_into_chunks(
    entries: Entries, count: int, rows: int, num_segments: int, length: int
) -> tuple[jax.Array, ...]:
    """Returns what the kernel takes after the table, given the entries in sorted order."""
    sources, targets, weights, _ = entries
    position = lax.iota(jnp.int32, count)
    sources = position if sources is None else jnp.where(sources < 0, rows, sources)
    targets = (
        xla_sorted_sum.bag_ids(num_segments, count // num_segments) if targets is None else targets
    )
    # An entry moves back by one place for each segment before its own. The gaps are the markers.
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


def _finish_edges(
    sums: jax.Array, heads: jax.Array, tails: jax.Array, first_ids: jax.Array
) -> jax.Array:
    """Writes the segment of each chunk's first marker: the earlier chunks' tails plus the head."""
    chunks, num_segments = len(first_ids), len(sums)
    # A marker ends its segment, so a chunk has one if the next starts in another segment.
    has_marker = first_ids != jnp.pad(first_ids[1:], (0, 1), constant_values=num_segments)
    # A tail belongs to the next chunk that has a marker. Behind the last, it is dropped.
    chunk = lax.iota(jnp.int32, chunks)
    marked = jnp.where(has_marker, chunk, chunks)
    owners = lax.cummin(jnp.pad(marked[1:], (0, 1), constant_values=chunks), reverse=True)
    edges = xla_sorted_sum.sum_sorted(xla_sorted_sum.load_from(tails), owners, chunks) + heads
    return xla_sorted_sum.set_where(sums, has_marker, first_ids, edges.astype(sums.dtype))
