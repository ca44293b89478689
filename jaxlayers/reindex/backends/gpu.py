"""The segment sum for NVIDIA GPUs from Hopper on, around the kernel in `gpu_kernel`.

The row numbers are sorted by id together with one marker for each segment, which follows its rows.
That list is cut into chunks of one length, so all blocks have equal work, however hot one segment
is and however many are empty, and the result needs no zeroing. The kernel writes the segments that
lie inside a chunk. Those that cross an edge are finished here, from the chunks' partial sums.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxlayers.reindex.backends import runs, xla
from jaxlayers.reindex.backends.gpu_interpreter import interpret, interpreted, is_interpreted

__all__ = ["declines", "interpreted", "is_interpreted", "segment_sum", "unavailable"]

_DTYPES = ("float16", "bfloat16", "float32", "float64")

# Long chunks have few edges, but a small input needs short ones to occupy the chip. The shape alone
# decides, so the model of GPU cannot change the order of a sum.
_SHORTEST_CHUNK, _LONGEST_CHUNK = 32, 256
_BLOCKS_TO_FILL_A_GPU = 4096

# Narrow rows are padded in a copy, which only pays while it is small.
_LARGEST_PADDED_COPY = 256 << 20


def unavailable() -> str | None:
    """Returns why the kernel cannot run on the default device, or None if it can."""
    if jax.__version_info__ < (0, 11, 2):
        return f"it needs JAX 0.11.2 or later, and this is {jax.__version__}"
    if is_interpreted():
        return None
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


def declines(count: int, width: int, num_segments: int, dtype: DTypeLike) -> str | None:
    """Returns why the kernel does not take this input, or None if it does."""
    if jnp.dtype(dtype).name not in _DTYPES:
        return f"it sums {', '.join(_DTYPES)}, not {jnp.dtype(dtype).name}"
    if any(map(jax.export.is_symbolic_dim, (count, width, num_segments))):
        return "it needs sizes that are known when it is compiled, not symbolic ones"
    if count + num_segments > (limit := 2**31 - 2 * _LONGEST_CHUNK):
        return f"it numbers rows and segments in 32 bits, so it takes {limit:,} of them in all"
    padded, itemsize = padded_width(width, dtype), jnp.dtype(dtype).itemsize
    if padded > width + 1 and max(count, num_segments) * padded * itemsize > _LARGEST_PADDED_COPY:
        return (
            f"it pads narrow rows to {padded} columns, "
            f"which here would take over {_LARGEST_PADDED_COPY >> 20} MiB"
        )
    return None


def padded_width(width: int, dtype: DTypeLike) -> int:
    """Returns the least width, from `width` on, that the kernel takes."""
    if width >= 128:
        return width
    # A row has to give each of a warp's 32 threads a whole 4-byte word.
    word = max(4 // jnp.dtype(dtype).itemsize, 1)
    return max(32 * word, width + -width % word)


def segment_sum(
    data: jax.Array, ids: jax.Array, num_segments: int, out_dtype: DTypeLike
) -> jax.Array:
    """Sums the rows of `data` by `ids`, dropping those whose id is `num_segments`."""
    from jaxlayers.reindex.backends import gpu_kernel  # Pallas is slow to import.

    count, width = data.shape
    padded = padded_width(width, data.dtype)
    data = jnp.pad(data, ((0, 0), (0, padded - width)))
    tiles = -(-padded // gpu_kernel.column_tile(padded, data.dtype))
    length = _chunk_length((count + num_segments) * tiles)
    entries, first_ids = _cut_into_chunks(ids, num_segments, length)

    kernel = functools.partial(
        gpu_kernel.sum_chunks, num_segments=num_segments, out_dtype=out_dtype
    )
    if is_interpreted():
        sums, heads, tails = interpret(kernel, data, entries, first_ids)
    else:
        sums, heads, tails = kernel(data, entries, first_ids)
    return _finish_edges(sums, heads, tails, first_ids)[:, :width]


def _chunk_length(work: int) -> int:
    length = _SHORTEST_CHUNK
    while length < _LONGEST_CHUNK and work >= 2 * length * _BLOCKS_TO_FILL_A_GPU:
        length *= 2
    return length


def _cut_into_chunks(ids: jax.Array, num_segments: int, length: int) -> tuple[jax.Array, jax.Array]:
    """Returns the sorted entries, `[chunks, length]`, and the segment that each chunk starts in."""
    segments = lax.iota(jnp.int32, num_segments)
    # The padding is row 0, dropped: like all dropped rows, it sorts behind the last marker.
    padding = jnp.zeros(-(len(ids) + num_segments) % length, jnp.int32)
    ids, entries = xla.sort_by_id(
        jnp.concatenate([ids, segments, padding + num_segments]),
        jnp.concatenate([lax.iota(jnp.int32, len(ids)), ~segments, padding]),
        num_segments,
    )
    return entries.reshape(-1, length), ids[::length]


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
    edges = runs.sum_sorted(runs.load_from(tails[None, :, None]), owners, chunks)[0, :, 0] + heads
    return runs.set_where(sums, has_marker, first_ids, edges.astype(sums.dtype))
