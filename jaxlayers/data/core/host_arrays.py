"""Allocates the arrays of batches: aligned so that JAX need not copy them, and from spare memory.

When one thread allocates a block of a few MiB and another thread frees it, the C allocator tends to
return the block to the system. The next batch then pays a page fault for every page, which costs
more than filling it. So the memory of a batch that has been dropped is kept for the next one, for
as long as any loader or stream holds `spare_memory()`.
"""

import math
import weakref
from collections import deque

import numpy as np

MIB = 1 << 20

# On a CPU, JAX uses an array in place if its address is a multiple of this, and else copies it.
_ALIGNMENT = 64
# For a smaller array, aligning it costs more than the copy that this would save.
_ALIGNED_FROM_BYTES = 1 << 17


class SpareMemory:
    """Unused blocks of 256 KiB to 32 MiB, by the base-2 logarithm of their size."""

    def __init__(self) -> None:
        # Each queue keeps up to 16 MiB of blocks, but has room for at least eight, which is how
        # many batches a loader with default options has in flight.
        self.blocks: dict[int, deque[memoryview]] = {
            bits: deque(maxlen=max((1 << 24) >> bits, 8)) for bits in range(18, 26)
        }


# A weak reference, so that the spare blocks are freed when the last loader or stream is gone.
_spare = weakref.ref(SpareMemory())


def spare_memory() -> SpareMemory:
    """Returns the process's spare memory. Memory is reused only while somebody holds the result."""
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
    # Every view, including JAX's, keeps this array alive. So the finalizer returns the block to the
    # spare memory only when the last view is gone.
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
    """Returns a new array of these rows, which must be in range."""
    result = empty((len(rows), *array.shape[1:]), array.dtype)
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        # In its default mode, `take` writes to a buffer and then copies that to `out`.
        return array.take(rows, axis=0, out=result, mode="wrap")
    result[...] = array[rows]  # `take` would first copy all of a strided array.
    return result


def put(result: np.ndarray, places: np.ndarray, rows: np.ndarray) -> None:
    """Does `result[places] = rows` for a contiguous result."""
    if result.ndim > 1 and rows.size and not result.dtype.hasobject:
        # Viewed as a single opaque value, a row is moved by one `memcpy` and not a loop.
        record = np.dtype((np.void, result.nbytes // len(result)))
        rows = np.ascontiguousarray(rows, result.dtype)
        result, rows = (x.reshape(len(x), -1).view(record)[:, 0] for x in (result, rows))
    result[places] = rows
