"""How the GPU kernel divides the columns of a table among its thread blocks and threads.

One block sums one *tile*, a range of columns, and each of its threads reads its share of a row's
tile with a single load. For example, a row of 768 bfloat16 columns is cut into three tiles of 256,
and each of a block's 128 threads loads two columns. A row that is too narrow to share out is padded
first. This arithmetic has a module of its own because it is needed before Pallas is imported.
"""

import math

import jax.numpy as jnp
from jax.typing import DTypeLike

# Mosaic GPU always runs a block as four warps of 32 threads.
WARPS, WARP_SIZE = 4, 32
THREADS = WARPS * WARP_SIZE

# A block keeps the weight of each head of its tile in a register, which limits the number of heads.
MOST_HEADS_IN_A_TILE = 8

_WIDEST_LOAD_BYTES = 16


def padded_width(heads: int, head_width: int, dtype: DTypeLike) -> int:
    """Returns the smallest width of a head that the kernel takes, `head_width` or more."""
    if heads > MOST_HEADS_IN_A_TILE:
        return max(head_width, THREADS // MOST_HEADS_IN_A_TILE)
    if heads * head_width >= THREADS:
        return head_width
    # A single warp sums so narrow a row, and each of its threads must load whole 4-byte words.
    columns_in_a_word = max(4 // jnp.dtype(dtype).itemsize, 1)
    width = max(head_width, -(-WARP_SIZE * columns_in_a_word // heads))
    return width + heads * width % columns_in_a_word


def column_tile(heads: int, head_width: int, dtype: DTypeLike) -> int:
    """Returns the number of columns in a tile, a power of two, for heads that are padded."""
    width = heads * head_width
    # A load must be aligned in every row, so the number of columns in it has to divide the width.
    columns_in_a_load = math.gcd(width, _WIDEST_LOAD_BYTES // jnp.dtype(dtype).itemsize)
    threads = THREADS if width >= THREADS else WARP_SIZE
    most = min(min(heads, MOST_HEADS_IN_A_TILE) * head_width, threads * columns_in_a_load)
    tile = 1 << (most.bit_length() - 1)
    # A tile that divides the width saves a pass over the result, and is used if it fills a block.
    return math.gcd(width, tile) if width % THREADS == 0 else tile
