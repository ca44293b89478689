"""Pickles a memory-mapped array as a reference to its file, where NumPy would copy its values.

The pickle holds the file's path and the array's shape, dtype, byte offset and strides, and
unpickling maps the file again. For example, `Mapped(x[10:20])`, where `x` maps a raw file of
float32 values, is pickled as the path, the shape (10,), float32, the offset 40 and the strides
(4,).
"""

import contextlib
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np


def bases(array: Any) -> Iterator[Any]:
    """Yields an array, the object that it is a view of, and so on to the owner of the memory."""
    while array is not None:
        yield array
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)


def opened_memmap(array: np.ndarray) -> np.memmap | None:
    """Returns the memmap that `array` is a view of, if a named file holds the array's values."""
    for base in bases(array):
        if isinstance(base, np.memmap) and isinstance(base.base, mmap.mmap):
            # Mode "c" is copy-on-write: the changes to such a memmap never reach the file.
            return base if base.filename is not None and base.mode != "c" else None
    return None


class Mapped:
    """Wraps a memmap, and unpickles as a memmap of the same part of the same file.

    Args:
        array: The memmap, or any view of it.
        same_machine: Whether the pickle is loaded on this machine. The copy is then writable if
            `array` is, and loading fails if the file has been replaced since pickling.
    """

    def __init__(self, array: np.ndarray, same_machine: bool = False) -> None:
        self._array = array
        self._same_machine = same_machine

    def __reduce__(self) -> str | tuple:
        array, whole = self._array, opened_memmap(self._array)
        if whole is None or not array.size:
            return array.__reduce__()
        path = str(whole.filename)
        if not _still_maps(whole, path):
            raise _replaced(path)
        offset = whole.offset + array.ctypes.data - whole.ctypes.data
        layout = (path, array.shape, array.dtype, offset, array.strides)
        if self._same_machine:
            return _map, (*layout, array.flags.writeable, os.stat(path).st_ino)
        return _map, layout


class SharedMappings:
    """Finds the files behind shared memory, such as that of `Tensor.share_memory_()`.

    The file behind shared memory often has no name. But Linux lists the file that each address maps
    in `/proc/self/maps`, and lets another process open the file as `/proc/<pid>/fd/<descriptor>`.
    On other systems, `find` always returns None.
    """

    def __init__(self) -> None:
        # For each mapping: its addresses, its offset in the file, a path, and the file's inode.
        self._mappings: list[tuple[range, int, str, int]] = []
        descriptors = {}
        for link in Path(f"/proc/{os.getpid()}/fd").glob("*"):
            # A descriptor is skipped if another thread has closed it since the folder was listed.
            with contextlib.suppress(OSError):
                descriptors[link.stat().st_ino, os.readlink(link)] = str(link)
        for line in Path("/proc/self/maps").read_text().splitlines() if descriptors else ():
            span, permissions, offset, _, inode, *name = line.split(maxsplit=5)
            if permissions.endswith("s") and (path := descriptors.get((int(inode), "".join(name)))):
                addresses = range(*(int(address, 16) for address in span.split("-")))
                self._mappings.append((addresses, int(offset, 16), path, int(inode)))

    def find(self, data: np.ndarray) -> object | None:
        """Returns an object that unpickles, in another process, as the same memory as `data`."""
        for addresses, start, path, inode in self._mappings:
            if data.ctypes.data in addresses:
                offset = start + data.ctypes.data - addresses.start
                layout = (path, data.shape, data.dtype, offset, data.strides)
                return _Reopened((*layout, data.flags.writeable, inode))
        return None


class _Reopened:
    def __init__(self, arguments: tuple) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple:
        return _map, self._arguments


def _still_maps(whole: np.memmap, path: str) -> bool:
    """Whether `path` still names the file that was mapped, and not one that took its place."""
    mapping: Any = whole.base
    if not os.path.exists(path) or mapping.size() != os.path.getsize(path):
        return False
    start = np.frombuffer(mapping, np.uint8).ctypes.data
    end = start + len(mapping) + -len(mapping) % mmap.PAGESIZE
    try:
        mapped = os.readlink(f"/proc/self/map_files/{start:x}-{end:x}")
    except OSError:
        # Only Linux says which file a mapping belongs to. On other systems, the file counts as the
        # same one because its size matched in the test above.
        return True
    if os.path.exists(mapped):
        return os.path.samefile(mapped, path)
    return not mapped.endswith(" (deleted)")


def _replaced(path: str) -> OSError:
    return OSError(
        f"{path} was replaced or deleted after it was memory-mapped, so another process would not "
        "find the same values in it. Open the memmap again, or copy it with np.array."
    )


def _map(
    path: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    offset: int,
    strides: tuple[int, ...],
    writable: bool = False,
    inode: int | None = None,
) -> np.memmap:
    memory = np.memmap(path, mode="r+" if writable else "r")
    if inode is not None and inode != os.stat(path).st_ino:
        raise _replaced(path)
    return np.ndarray(shape, dtype, memory, offset, strides).view(np.memmap)
