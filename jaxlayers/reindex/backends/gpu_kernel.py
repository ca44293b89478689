"""The Mosaic GPU kernel, which sums fixed chunks of a list of entries.

An entry is a row to scale and add, or -1, a marker that ends a segment: the running sum is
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

from jaxlayers.reindex.backends.entries import sum_dtype
from jaxlayers.reindex.backends.gpu import MOST_HEADS_IN_A_TILE

# Type checkers may see JAX 0.10's older API, with which this module is never used.
plgpu: Any = mosaic_gpu

_WARPS, _LANES = 4, 32
_THREADS = _WARPS * _LANES
_LOAD_BYTES = 16

# How many markers a block has passed, and its sum since the last. Neither starts as a loaded value:
# inside `shard_map`, JAX 0.11 types those as varying and what is computed from them as not.
_State = tuple[jax.Array, jax.Array]


def column_tile(heads: int, head_width: int, dtype: DTypeLike) -> int:
    """Returns the columns that one block sums: a power of two, and one load for each thread."""
    width = heads * head_width
    # A load must be aligned in every row, so its length has to divide the width.
    vector = math.gcd(width, _LOAD_BYTES // jnp.dtype(dtype).itemsize)
    threads = _THREADS if width >= _THREADS else _LANES
    most = min(min(heads, MOST_HEADS_IN_A_TILE) * head_width, threads * vector)
    tile = 1 << (most.bit_length() - 1)
    return math.gcd(width, tile) if width % _THREADS == 0 else tile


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
    weights: jax.Array | None = None,
    *,
    num_segments: int,
    out_dtype: DTypeLike,
    missing: float | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Sums the weighted rows of `data` between the markers of each chunk.

    Args:
        data: `[rows, heads * width]`, padded as `gpu.gather_sum` pads it.
        entries: `[chunks, length]`, where the length is a multiple of 16.
        first_ids: The segment of each chunk's first entry. Chunks behind the last segment, for
            which it is `num_segments`, are skipped.
        weights: `[chunks, length, heads]` in the dtype of the sums, or None for ones.
        num_segments: The number of markers that count.
        out_dtype: The dtype of the complete sums.
        missing: What an entry adds if it equals `rows`, or None if no entry does.

    Returns:
        `(sums, heads, tails)`. A chunk's head is its sum up to its first marker, and its tail is
        its sum after the last one; both are float32 or wider. `sums` has a row for each other
        marker. Whatever no chunk has a value for is left uninitialised.
    """
    chunks, length = entries.shape
    rows, width = data.shape
    num_heads = 1 if weights is None else weights.shape[2]
    head_width = width // num_heads
    tile = column_tile(num_heads, head_width, data.dtype)
    tiles = pl.cdiv(width, tile)
    layout = _layout(tile)
    wide = sum_dtype(data.dtype)
    starts = [min(column, width - tile) for column in range(0, width, tile)]
    span = max((start + tile - 1) // head_width - start // head_width + 1 for start in starts)
    # Loads that start before the first is awaited. To hide the latency of its memory, each of an
    # H100's multiprocessors needs about 20 KB on the way, and about eight blocks fit on one.
    # The weights of several heads need the registers of half those loads.
    in_flight = 16 if tile * data.itemsize <= 512 and span == 1 else 8

    def gather_sum_kernel(*refs: Any) -> None:
        data, entries, first_ids, *scaling, sums, heads, tails = refs
        block = lax.axis_index("block")
        chunk = lax.div(block, jnp.int32(tiles))
        first_column = (block - chunk * tiles) * tile
        columns = pl.ds(first_column, tile)
        # Loads cannot be masked, so the last tile moves left until it ends with the row.
        first_loaded = jnp.minimum(first_column, width - tile)
        first_id = first_ids[chunk]

        def full(value: float) -> jax.Array:
            return plgpu.layout_cast(jnp.full(tile, value, wide), layout)

        def load(ref: Any, *row: jax.Array) -> jax.Array:
            part = ref.at[*row, pl.ds(first_loaded, tile)]
            return plgpu.load(part, layout=layout, optimized=False)

        first_head = lax.div(first_loaded, jnp.int32(head_width))
        head_of_column = load(scaling[1]) if span > 1 else None

        def weight_of_each_column(position: jax.Array) -> jax.Array:
            weight = jnp.broadcast_to(scaling[0][chunk, position, first_head], tile)
            for offset in range(1, span):
                head = jnp.minimum(first_head + offset, num_heads - 1)
                own = jnp.broadcast_to(scaling[0][chunk, position, head], tile)
                weight = lax.select(head_of_column == head, own, weight)
            return weight

        def term(position: jax.Array, entry: jax.Array) -> jax.Array:
            # A marker or a missing row loads row 0 in vain, which keeps the loads free of branches.
            row = load(data, jnp.where((entry < 0) | (entry == rows), 0, entry))
            return row.astype(wide) * weight_of_each_column(position) if scaling else row

        def add(state: _State, entry: jax.Array, row: jax.Array) -> _State:
            markers, total = state

            @pl.when(entry < 0)
            def _() -> None:
                segment = first_id + markers

                @pl.when(markers == 0)
                def _() -> None:
                    heads[chunk, columns] = total

                @pl.when((markers != 0) & (segment < num_segments))
                def _() -> None:
                    sums[segment, columns] = total.astype(out_dtype)

            row = row.astype(wide)
            if missing is not None:
                row = lax.select(jnp.broadcast_to(entry == rows, tile), full(missing), row)
            total = lax.select(jnp.broadcast_to(entry < 0, tile), full(0), total + row)
            return markers + (entry < 0).astype(jnp.int32), total

        def add_batch(batch: jax.Array, state: _State) -> _State:
            positions = [batch * in_flight + i for i in range(in_flight)]
            batch_entries = [entries[chunk, position] for position in positions]
            terms = list(map(term, positions, batch_entries))
            for entry, row in zip(batch_entries, terms, strict=True):
                state = add(state, entry, row)
            return state

        @pl.when(first_id < num_segments)
        def _() -> None:
            zero, batches = jnp.int32(0), jnp.int32(length // in_flight)
            _, tail = lax.fori_loop(zero, batches, add_batch, (zero, full(0)))
            tails[chunk, columns] = tail

    scaling = [] if weights is None else [weights]
    if span > 1:
        scaling.append(lax.iota(jnp.int32, width) // head_width)
    edges = jax.ShapeDtypeStruct((chunks, tiles * tile), wide)
    results = plgpu.kernel(
        gather_sum_kernel,
        out_type=(jax.ShapeDtypeStruct((num_segments, tiles * tile), out_dtype), edges, edges),
        # One dimension, because CUDA limits the others to 65,535.
        grid=(chunks * tiles,),
        grid_names=("block",),
        # Safe, because the kernel never reads memory that it writes.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
    )(data, entries, first_ids, *scaling)
    if width % tile == 0:
        return results
    whole, rest = width - width % tile, width % tile
    return jax.tree.map(lambda x: jnp.concatenate([x[:, :whole], x[:, -rest:]], axis=1), results)
