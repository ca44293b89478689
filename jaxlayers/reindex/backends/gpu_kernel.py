"""The Mosaic GPU kernel, which sums the chunks of a list of entries.

An entry is either the index of a row to scale and add, or -1, a *marker* that ends a segment. At a
marker, the running sum is written out and starts again from zero. For example, the chunk
`[4, -1, 0, 2, -1, 7]` gives `data[4]` as its *leading* sum (before the first marker),
`data[0] + data[2]` as a complete segment, and `data[7]` as its *trailing* sum (after the last
marker). `gpu.py` builds the list and joins the partial sums.

One thread block takes one chunk and one tile of columns (see `gpu_tiles.py`). Each thread keeps the
sums of its own columns in registers, so the kernel needs no shared memory and no atomics.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu
from jax.typing import DTypeLike

from jaxlayers.reindex.backends.entries import sum_dtype
from jaxlayers.reindex.backends.gpu_tiles import THREADS, WARP_SIZE, WARPS, column_tile

# Mosaic GPU is typed as `Any`, because a type checker may see the older API of JAX 0.10. This
# module runs only with JAX 0.11.2 or later.
plgpu: Any = mosaic_gpu

# The carry of a thread block's loop over a list of row indices, in which -1 ends each segment. It
# holds the number of -1s seen so far, and the sum of the rows since the last one.
# Both must start as constants, because a loop's carry must keep its type. Inside `shard_map`, JAX
# 0.11 types a value loaded from memory as varying over devices, but not a sum computed from it.
_State = tuple[jax.Array, jax.Array]


def _layout(tile: int) -> Any:
    """Tells the Mosaic GPU compiler how to share `tile` columns among a thread block's threads."""
    if tile >= THREADS:
        return plgpu.Layout.WG_STRIDED((tile,), vec_size=tile // THREADS)
    # With fewer columns than the thread block's 128 threads, one warp (32 threads) holds them all.
    # Mosaic always runs four warps, so each gets a copy of the columns and does the same work.
    return plgpu.Layout.TILED(
        plgpu.Tiling(((tile,), (tile // WARP_SIZE,))),
        warp_dims=(plgpu.Replicated(WARPS),),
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
    """Sums the weighted rows of `data` that each chunk of `entries` lists, segment by segment.

    Args:
        data: `[rows, heads * width]`, where a head is a group of columns that share a weight. Each
            head is padded to `gpu_tiles.padded_width`.
        entries: `[chunks, length]`, one list of entries, sorted by segment and cut into chunks
            whose length is a multiple of 16. Each element is a row number of `data`, or the marker
            -1, which ends a segment.
        first_ids: The segment of each chunk's first entry. It is `num_segments` for a chunk that
            comes after the last segment, and such a chunk is skipped.
        weights: `[chunks, length, heads]` in the dtype of the sums, or None for ones.
        num_segments: The number of segments. Any further markers are padding.
        out_dtype: The dtype of the complete sums.
        missing: The value to add for an element of `entries` that equals `rows`, which is how an
            index out of range is encoded. None promises that there is no such element.

    Returns:
        `(sums, leading, trailing)`. `leading` has each chunk's sum up to its first marker, and
        `trailing` its sum after its last marker, or its whole sum if it has no marker. Both are
        float32 or wider. `sums` has a row for each segment, which is written unless the segment's
        marker is the first of a chunk. Rows that are not written hold arbitrary values.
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
    # `span` is the largest number of heads (groups of columns that share a weight) that the columns
    # of any one thread block overlap.
    span = max((start + tile - 1) // head_width - start // head_width + 1 for start in starts)
    # A thread block starts `in_flight` row loads before it waits for the first. To hide the latency
    # of memory, each multiprocessor of an H100 needs about 20 KB of loads in flight, and it runs
    # about eight blocks. A block with many columns, or with the weights of several heads, has
    # registers for only half as many loads.
    in_flight = 16 if tile * data.itemsize <= 512 and span == 1 else 8

    def gather_sum_kernel(*refs: Any) -> None:
        data, entries, first_ids, *scaling, sums, leading, trailing = refs
        block = lax.axis_index("block")
        chunk = lax.div(block, jnp.int32(tiles))
        first_column = (block - chunk * tiles) * tile
        columns = pl.ds(first_column, tile)
        # A load always takes `tile` columns, and must not pass the end of the row. So the last load
        # may start early: with `width=80` and `tile=64`, two thread blocks start at columns 0 and
        # 16. The end of `sum_chunks` cuts the repeated columns from the results.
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
            # `entry` is a row of `data`, or -1 at the end of a segment, or `rows` for an index out
            # of range. In the last two cases row 0 is loaded, and `add` ignores it. A branch that
            # skipped the load would keep the GPU from running several loads at the same time.
            row = load(data, jnp.where((entry < 0) | (entry == rows), 0, entry))
            return row.astype(wide) * weight_of_each_column(position) if scaling else row

        def add(state: _State, entry: jax.Array, row: jax.Array) -> _State:
            markers, total = state

            @pl.when(entry < 0)
            def _() -> None:
                segment = first_id + markers

                @pl.when(markers == 0)
                def _() -> None:
                    leading[chunk, columns] = total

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
            _, total = lax.fori_loop(zero, batches, add_batch, (zero, full(0)))
            trailing[chunk, columns] = total

    scaling = [] if weights is None else [weights]
    if span > 1:
        scaling.append(lax.iota(jnp.int32, width) // head_width)
    sums = jax.ShapeDtypeStruct((num_segments, tiles * tile), out_dtype)
    partial_sums = jax.ShapeDtypeStruct((chunks, tiles * tile), wide)
    results = plgpu.kernel(
        gather_sum_kernel,
        out_type=(sums, partial_sums, partial_sums),
        # The grid of thread blocks is flat, because CUDA limits its other dimensions to 65,535.
        grid=(chunks * tiles,),
        grid_names=("block",),
        # The kernel never reads memory that it writes, so it needs no barriers around its stores.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
    )(data, entries, first_ids, *scaling)
    if width % tile == 0:
        return results
    whole, rest = width - width % tile, width % tile
    return jax.tree.map(lambda x: jnp.concatenate([x[:, :whole], x[:, -rest:]], axis=1), results)
