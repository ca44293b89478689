"""NumPy arrays that nobody else holds, laid out so that JAX can take them as they are."""

import math
import weakref
from collections import deque

import numpy as np

MIB = 1 << 20

# On a CPU, JAX uses an array at such an address in place, and copies any other.
_ALIGNMENT = 64
# Below this, finding the address costs more than the copy that it would save.
_ALIGNED_FROM_BYTES = 1 << 17
# The allocator keeps handing middling blocks back to the system when one thread takes them and
# another frees them, and the page faults then cost more than filling them. So some are kept, by the
# logarithm of their size: 16 MiB of each, but at least the eight that a default pipeline holds.
_spare: dict[int, deque[memoryview]] = {
    bits: deque(maxlen=max((1 << 24) >> bits, 8)) for bits in range(18, 26)
}


def _aligned(nbytes: int) -> np.ndarray:
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + nbytes]


def _recycled(nbytes: int) -> np.ndarray:
    bits = (nbytes - 1).bit_length()
    if bits not in _spare:
        return _aligned(nbytes)
    try:
        memory = _spare[bits].pop()
    except IndexError:
        memory = _aligned(1 << bits).data
    # Every view refers to this array, JAX's too, so the memory comes back only when all are gone.
    array = np.frombuffer(memory, np.uint8, nbytes)
    weakref.finalize(array, _spare[bits].append, memory)
    return array


def native(dtype: np.dtype) -> np.dtype:
    """Returns `dtype` in the machine's byte order, since JAX refuses any other."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns a new array in the machine's byte order."""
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
    result[...] = array[rows]  # `take` would first copy the whole array.
    return result


def put(result: np.ndarray, places: np.ndarray, rows: np.ndarray) -> None:
    """Does `result[places] = rows` for a contiguous result."""
    if result.ndim > 1 and rows.size and not result.dtype.hasobject:
        # As one value, a row moves in one copy with no inner loop.
        record = np.dtype((np.void, result.nbytes // len(result)))
        rows = np.ascontiguousarray(rows, result.dtype)
        result, rows = (x.reshape(len(x), -1).view(record)[:, 0] for x in (result, rows))
    result[places] = rows
