"""Hands objects between processes through files in shared memory, with no array in the pickle."""

import dataclasses
import errno
import functools
import io
import marshal
import mmap
import os
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
import jax
import numpy as np

from jaxlayers.data.core import host_arrays
from jaxlayers.data.core.trees import is_instance, to_numpy
from jaxlayers.data.sources.columns import Mapped

# A smaller array costs less in the pickle than in a write of its own.
_LARGE_BYTES = 1 << 14
_ALIGNMENT = 64

# The classes that travel by value, as those of a script do, and that this process has already.
_defined: "weakref.WeakSet[type]" = weakref.WeakSet()
_registering = threading.Lock()


def _array(buffer: np.ndarray, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(buffer).view(dtype).reshape(shape)


def _define_once(define: Callable[[type, object], None], kind: type, body: object) -> None:
    # A class that comes back would get copies of its methods, which see copies of their globals.
    if kind not in _defined:
        define(kind, body)
        _defined.add(kind)


def _data_fields(kind: type) -> list[str] | None:
    """Returns which fields JAX takes for the children of a dataclass, if one instance shows it."""
    try:
        names = [field.name for field in dataclasses.fields(kind)]
        probe: object = object.__new__(kind)
        for name in names:
            object.__setattr__(probe, name, name)
        children = jax.tree.leaves(probe)
        return children if set(children) <= set(names) else None
    except Exception:
        return None


def _register(kind: type, data: list[str] | None) -> None:
    if hasattr(kind, "tree_flatten") and hasattr(kind, "tree_unflatten"):
        jax.tree_util.register_pytree_node_class(kind)
    elif data is not None:
        rest = [x.name for x in dataclasses.fields(kind) if x.init and x.name not in data]
        jax.tree_util.register_dataclass(kind, data, rest)
    else:
        raise TypeError(
            f"{kind.__qualname__} is a pytree node, but processes=True cannot register it in "
            "another process. Make it a dataclass, use register_pytree_node_class, or define and "
            "register it in a module that can be imported."
        )


class _Pickler(cloudpickle.Pickler):
    """Writes a value, and then how to register the pytree nodes among its classes."""

    def dump(self, value: object) -> None:
        self._nodes: dict[type, list[str] | None] = {}
        super().dump(value)
        super().dump(self._nodes.copy())

    def _reduce_class(self, kind: type) -> Any:
        if jax.tree_util.is_tree_node(kind):
            self._nodes[kind] = _data_fields(kind)
        match super().reducer_override(kind):
            case (*parts, define) if len(parts) == 5:  # Pickle's sixth item sets the state.
                _defined.add(kind)
                return (*parts, functools.partial(_define_once, define))
            case by_name:
                return by_name

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), type):
            return self._reduce_class(value)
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
    """Writes a pickle of `value`, and after it the large arrays as they are."""
    pickled, buffers = io.BytesIO(), []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if large := buffer.raw().nbytes >= _LARGE_BYTES:
            buffers.append(buffer.raw())
        return not large

    _Pickler(pickled, 5, stays_in_pickle).dump(value)
    try:
        with open(path, "wb") as file:
            pickle.dump((list(map(len, buffers)), pickled.getvalue()), file)
            for buffer in buffers:
                file.writelines([bytes(-file.tell() % _ALIGNMENT), buffer])
    except OSError as error:
        if error.errno == errno.ENOSPC:
            error.add_note(
                f"The loader's processes share their data through {os.path.dirname(path)}. Give it "
                "more room (Docker: --shm-size), or lower read_ahead."
            )
        raise


def _load(file: io.BufferedReader, next_bytes: Callable[[int], np.ndarray]) -> Any:
    sizes, pickled = pickle.load(file)
    buffers = []
    for size in sizes:
        file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
        buffers.append(next_bytes(size).data)
    unpickler = pickle.Unpickler(io.BytesIO(pickled), buffers=buffers)
    value, nodes = unpickler.load(), unpickler.load()
    with _registering:
        for kind, data in nodes.items():
            if not jax.tree_util.is_tree_node(kind):
                _register(kind, data)
    return value


def view(path: str) -> Any:
    """Returns what was written. All processes share its arrays, until one changes a page."""
    with open(path, "rb") as file:
        memory = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
        return _load(file, lambda size: memory[file.tell() : file.seek(size, os.SEEK_CUR)])


def take(path: str) -> Any:
    """Returns what was written, and removes the file.

    Its arrays are copies, since a mapping would hold a file descriptor for every batch in use.
    """

    def copy(size: int) -> np.ndarray:
        file.readinto((buffer := host_arrays.empty((size,), np.dtype(np.uint8))).data)
        return buffer

    with open(path, "rb") as file:
        os.unlink(path)
        return _load(file, copy)
