"""The Mosaic GPU kernel, which sums fixed chunks of a list of entries.

An entry is a row to add, or `~segment`, a marker that ends that segment: the running sum is
written out and starts again at zero. One block takes one chunk and one tile of columns. Its threads
each keep a few columns in registers and never talk to one another, so the kernel has no shared
memory, barrier or atomic.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu
from jax.typing import DTypeLike

# Type checkers may see JAX 0.10's older API, with which this module is never used.
plgpu: Any = mosaic_gpu

_WARPS, _LANES = 4, 32
_THREADS = _WARPS * _LANES
_LOAD_BYTES = 16


def column_tile(width: int, dtype: DTypeLike) -> int:
    """Returns the columns that one block sums: a power of two, and one load for each thread."""
    # A load must be aligned in every row, so its length has to divide the width.
    vector = math.gcd(width, _LOAD_BYTES // jnp.dtype(dtype).itemsize)
    if width % _THREADS == 0:
        return math.gcd(width, _THREADS * vector)
    threads = _THREADS if width > _THREADS else _LANES
    return min(1 << (width.bit_length() - 1), threads * vector)


def _layout(tile: int) -> Any:
    """Returns which thread holds which columns."""
    if tile >= _THREADS:
        return plgpu.Layout.WG_STRIDED((tile,), vec_size=tile // _THREADS)
    # One warp covers the tile. Mosaic runs four, so the others repeat it.
    return plgpu.Layout.TILED(
        plgpu.Tiling(((tile,), (tile // _LANES,))),
        warp_dims=(plgpu.Replicated(_WARPS),),
        lane_dims=(-2,),
        vector_dim=-1,
    )


def sum_chunks(
    data: jax.Array,
    entries: jax.Array,
    first_ids: jax.Array,
    *,
    num_segments: int,
    out_dtype: DTypeLike,
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Sums the rows of `data` between the markers of each chunk.

    Args:
        data: The rows, `[count, width]`, where the width is one that `gpu.padded_width` gives.
        entries: `[chunks, length]`, where the length is a multiple of 16.
        first_ids: The segment of each chunk's first entry. Chunks of dropped rows, for which it is
            `num_segments`, are skipped.
        num_segments: The number of markers.
        out_dtype: The dtype of the complete sums.
        interpret: Whether to run in Pallas's interpreter.

    Returns:
        `(sums, heads, tails)`. A chunk's head is its sum up to its first marker, and its tail is
        its sum after the last one; both are float32 or wider. `sums` has a row for each other
        marker. Whatever no chunk has a value for is left uninitialised.
    """
    chunks, length = entries.shape
    width = data.shape[1]
    tile = column_tile(width, data.dtype)
    tiles = pl.cdiv(width, tile)
    layout = _layout(tile)
    # Loads that start before the first is awaited. To hide the latency of its memory, each of an
    # H100's multiprocessors needs about 20 KB on the way, and about eight blocks fit on one.
    in_flight = 16 if tile * data.itemsize <= 512 else 8
    sum_dtype = jnp.float64 if data.dtype == jnp.float64 else jnp.float32

    def segment_sum_kernel(*refs: Any) -> None:
        data, entries, first_ids, sums, heads, tails = refs
        block = lax.axis_index("block")
        chunk = lax.div(block, jnp.int32(tiles))
        first_column = (block - chunk * tiles) * tile
        columns = pl.ds(first_column, tile)
        # Loads cannot be masked, so the last tile moves left until it ends with the row.
        loaded_columns = pl.ds(jnp.minimum(first_column, width - tile), tile)
        first_id = first_ids[chunk]
        zeros = plgpu.layout_cast(jnp.zeros(tile, sum_dtype), layout)

        def load(entry: jax.Array) -> jax.Array:
            # A marker loads row 0 in vain, which keeps branches from between the loads.
            row = data.at[jnp.maximum(entry, 0), loaded_columns]
            return plgpu.load(row, layout=layout, optimized=False)

        def add(total: jax.Array, entry: jax.Array, row: jax.Array) -> jax.Array:
            @pl.when(entry < 0)
            def _() -> None:
                @pl.when(~entry == first_id)
                def _() -> None:
                    heads[chunk, columns] = total

                @pl.when(~entry != first_id)
                def _() -> None:
                    sums[~entry, columns] = total.astype(out_dtype)

            return lax.select(
                jnp.broadcast_to(entry < 0, tile), zeros, total + row.astype(sum_dtype)
            )

        def add_batch(batch: jax.Array, total: jax.Array) -> jax.Array:
            batch_entries = [entries[chunk, batch * in_flight + i] for i in range(in_flight)]
            rows = [load(entry) for entry in batch_entries]
            for entry, row in zip(batch_entries, rows, strict=True):
                total = add(total, entry, row)
            return total

        @pl.when(first_id < num_segments)
        def _() -> None:
            batches = jnp.int32(length // in_flight)
            tails[chunk, columns] = lax.fori_loop(jnp.int32(0), batches, add_batch, zeros)

    edges = jax.ShapeDtypeStruct((chunks, tiles * tile), sum_dtype)
    results = plgpu.kernel(
        segment_sum_kernel,
        out_type=(jax.ShapeDtypeStruct((num_segments, tiles * tile), out_dtype), edges, edges),
        # One dimension, because CUDA limits the others to 65,535.
        grid=(chunks * tiles,),
        grid_names=("block",),
        # Safe, because the kernel never reads memory that it writes.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )(data, entries, first_ids)
    if width % tile == 0:
        return results
    whole, rest = width - width % tile, width % tile
    return jax.tree.map(lambda x: jnp.concatenate([x[:, :whole], x[:, -rest:]], axis=1), results)
