"""Hands objects between processes through files in shared memory, with no array in the pickle."""

import errno
import io
import marshal
import mmap
import os
import pickle
import struct
import sys
import types
from typing import Any

import cloudpickle
import numpy as np

from jaxlayers.data.core import host_arrays
from jaxlayers.data.core.trees import is_instance, to_numpy
from jaxlayers.data.sources.columns import Mapped

# A smaller array costs less in the pickle than in a write of its own.
_LARGE_BYTES = 1 << 14
_ALIGNMENT = 64
_TRAILER = struct.Struct("<Q")


def _array(buffer: np.ndarray, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(buffer).view(dtype).reshape(shape)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:
            # Cloudpickle would drop its file's name, and a traceback would show no source.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is np.memmap:
            return Mapped(value).__reduce__()
        if type(value) is np.ndarray and value.nbytes >= _LARGE_BYTES and not value.dtype.hasobject:
            # NumPy itself would put times, bfloat16 and strided arrays into the pickle.
            raw = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return _array, (pickle.PickleBuffer(raw), value.dtype, value.shape)
        if is_instance(value, "torch", "Tensor") and value.is_cpu and not value.requires_grad:
            torch = sys.modules["torch"]
            if value.layout == torch.strided and value.dtype != torch.bfloat16:
                return torch.from_numpy, (to_numpy(value),)
        return super().reducer_override(value)


def write(path: str, value: object) -> None:
    """Writes the large arrays in `value` as they are, and then a pickle of the rest."""
    spans, pickled = [], io.BytesIO()
    try:
        with open(path, "wb") as file:

            def write_buffer(buffer: pickle.PickleBuffer) -> bool:
                raw = buffer.raw()
                if raw.nbytes < _LARGE_BYTES:
                    return True
                file.write(bytes(-file.tell() % _ALIGNMENT))
                spans.append((file.tell(), file.write(raw)))
                return False

            _Pickler(pickled, 5, write_buffer).dump(value)
            start = file.tell()
            pickle.dump((spans, pickled.getvalue()), file)
            file.write(_TRAILER.pack(start))
    except OSError as error:
        if error.errno == errno.ENOSPC:
            error.add_note(
                f"The loader's processes share their data through {os.path.dirname(path)}. Give it "
                "more room (Docker: --shm-size), or lower read_ahead."
            )
        raise


def _contents(file: io.BufferedReader) -> tuple[list[tuple[int, int]], bytes]:
    file.seek(-_TRAILER.size, os.SEEK_END)
    file.seek(*_TRAILER.unpack(file.read()))
    return pickle.load(file)


def view(path: str) -> Any:
    """Returns what was written. All processes share its arrays, until one changes a page."""
    with open(path, "rb") as file:
        spans, pickled = _contents(file)
        memory = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
    return pickle.loads(pickled, buffers=[memory[start:][:size].data for start, size in spans])


def take(path: str) -> Any:
    """Returns what was written, and removes the file.

    Its arrays are copies, since a mapping would hold a file descriptor for every batch in use.
    """
    with open(path, "rb") as file:
        os.unlink(path)
        spans, pickled = _contents(file)
        buffers = [host_arrays.empty((size,), np.dtype(np.uint8)).data for _, size in spans]
        for (start, _), buffer in zip(spans, buffers, strict=True):
            file.seek(start)
            file.readinto(buffer)
    return pickle.loads(pickled, buffers=buffers)
