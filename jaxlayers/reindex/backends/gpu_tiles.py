"""How the GPU kernel divides the columns of a table among its thread blocks and threads.

One block sums one *tile*, a range of columns, and each of its threads reads its share of a row's
tile with a single load. For example, a row of 768 bfloat16 columns is cut into three tiles of 256,
and each of a block's 128 threads loads two columns. A row that is too narrow to share out is padded
first. This arithmetic has a module of its own because it is needed before Pallas is imported.
"""

import math

import jax.numpy as jnp
from jax.typing import DTypeLike

# Mosaic GPU, JAX's kernel compiler, always runs a thread block as four warps of 32 threads.
WARPS, WARP_SIZE = 4, 32
THREADS = WARPS * WARP_SIZE

# A head is a group of columns that share a weight, and a tile is the range of columns that one
# thread block sums. The block keeps the weight of each head of its tile in a register, which limits
# the number of heads in a tile.
MOST_HEADS_IN_A_TILE = 8

_WIDEST_LOAD_BYTES = 16


def padded_width(heads: int, head_width: int, dtype: DTypeLike) -> int:
    """Returns the width, `head_width` or more, that each head must be padded to for the kernel.

    A head is a group of a row's columns that share a weight. Without weights, a row is one head.
    """
    if heads > MOST_HEADS_IN_A_TILE:
        return max(head_width, THREADS // MOST_HEADS_IN_A_TILE)
    if heads * head_width >= THREADS:
        return head_width
    # A row with fewer columns than a thread block has threads is summed by a single warp of 32
    # threads. The row is padded so that each of those can load whole 4-byte words.
    columns_in_a_word = max(4 // jnp.dtype(dtype).itemsize, 1)
    width = max(head_width, -(-WARP_SIZE * columns_in_a_word // heads))
    return width + heads * width % columns_in_a_word


def column_tile(heads: int, head_width: int, dtype: DTypeLike) -> int:
    """Returns the number of columns that one thread block sums (a tile), a power of two.

    `head_width` must already be padded as `padded_width` says.
    """
    width = heads * head_width
    # A thread reads several columns in one vector load. That load must be aligned in every row, so
    # its number of columns has to divide the row's width.
    columns_in_a_load = math.gcd(width, _WIDEST_LOAD_BYTES // jnp.dtype(dtype).itemsize)
    threads = THREADS if width >= THREADS else WARP_SIZE
    most = min(min(heads, MOST_HEADS_IN_A_TILE) * head_width, threads * columns_in_a_load)
    tile = 1 << (most.bit_length() - 1)
    # Each thread block sums `tile` columns. If `tile` does not divide the row's width, the last two
    # tiles overlap, and `gpu_kernel.sum_chunks` needs an extra pass to drop the repeated columns.
    # So `tile` is shrunk to a divisor of the width, if that leaves a column for each thread.
    return math.gcd(width, tile) if width % THREADS == 0 else tile
