"""Allocates the arrays of batches, aligned so that JAX need not copy them, and reuses their memory.

When one thread allocates a block of a few MiB and another thread frees it, the C allocator tends to
return the block to the system. The next batch then pays a page fault for every page, which costs
more than filling it. So the memory of a batch that has been dropped is kept for the next one, for
as long as any loader or stream holds `spare_memory()`.

For example, an array of 300 KiB takes a block of 512 KiB, the next power of two. When the last view
of the array is dropped, the block goes into a free list, and the next array of more than 256 and up
to 512 KiB reuses the block.
"""

import math
import weakref
from collections import deque

import numpy as np

MIB = 1 << 20

# On a CPU, JAX uses an array in place if its address is a multiple of this, and else copies it.
_ALIGNMENT = 64
# Only arrays of at least this size are aligned. Aligning a smaller array takes longer than the copy
# that JAX makes of an unaligned one.
_ALIGNED_FROM_BYTES = 1 << 17


class SpareMemory:
    """Unused buffers of 256 KiB to 32 MiB. `blocks[bits]` holds those of `2**bits` bytes."""

    def __init__(self) -> None:
        # Each queue keeps up to 16 MiB of buffers, or eight buffers if that is more. Eight is how
        # many batches a loader with default options makes ahead.
        self.blocks: dict[int, deque[memoryview]] = {
            bits: deque(maxlen=max((1 << 24) >> bits, 8)) for bits in range(18, 26)
        }


# The memory of dropped batches, kept for reuse. Loaders and streams hold strong references to it.
# This reference is weak, so the memory is freed when the last loader or stream is gone.
_spare = weakref.ref(SpareMemory())


def spare_memory() -> SpareMemory:
    """Returns the process's one pool of memory from dropped batches, which new batches reuse.

    The pool exists only while somebody holds it, so the caller must keep the result.
    """
    global _spare
    if (spare := _spare()) is None:
        _spare = weakref.ref(spare := SpareMemory())
    return spare


def _aligned(nbytes: int) -> np.ndarray:
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + nbytes]


def _recycled(nbytes: int) -> np.ndarray:
    bits, spare = (nbytes - 1).bit_length(), _spare()
    if spare is None or bits not in spare.blocks:
        return _aligned(nbytes)
    try:
        block = spare.blocks[bits].pop()
    except IndexError:
        block = _aligned(1 << bits).data
    # Every view of `array`, including a JAX array that shares its memory, keeps `array` alive. So
    # the finalizer puts the block back into the free list only when the last view is gone.
    array = np.frombuffer(block, np.uint8, nbytes)
    weakref.finalize(array, _give_back, bits, block)
    return array


def _give_back(bits: int, block: memoryview) -> None:
    if (spare := _spare()) is not None:
        spare.blocks[bits].append(block)


def native(dtype: np.dtype) -> np.dtype:
    """Returns `dtype` in the machine's byte order, since JAX refuses any other."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns an uninitialised array in the machine's byte order."""
    dtype = native(dtype)
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _ALIGNED_FROM_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    return _recycled(nbytes).view(dtype).reshape(shape)


def copy(array: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    """Returns a contiguous copy in the machine's byte order."""
    result = empty(array.shape, array.dtype if dtype is None else dtype)
    result[...] = array
    return result


def take(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns `array[rows]` as a new array. The caller must ensure that `rows` are in range."""
    result = empty((len(rows), *array.shape[1:]), array.dtype)
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        # `mode="wrap"` is chosen for speed: in its default mode, NumPy's `take` writes to a
        # temporary buffer and then copies the buffer to `out`.
        return array.take(rows, axis=0, out=result, mode="wrap")
    # Plain indexing is faster here, since NumPy's `take` would first copy all of a strided array.
    result[...] = array[rows]
    return result


def put(result: np.ndarray, places: np.ndarray, rows: np.ndarray) -> None:
    """Does `result[places] = rows` for a contiguous result."""
    if result.ndim > 1 and rows.size and not result.dtype.hasobject:
        # Each row is viewed as one element of raw bytes, so that NumPy moves the row with one
        # `memcpy` instead of looping over its values.
        record = np.dtype((np.void, result.nbytes // len(result)))
        rows = np.ascontiguousarray(rows, result.dtype)
        result, rows = (x.reshape(len(x), -1).view(record)[:, 0] for x in (result, rows))
    result[places] = rows
