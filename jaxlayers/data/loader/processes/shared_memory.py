"""Hands Python objects from one process to another, through files in memory that have no name.

The sender pickles an object with its large arrays left out, and writes the pickle and then the
arrays' bytes to a file. It passes the file's descriptor over a socket. The system frees a nameless
file when its last descriptor is closed, so no crash or signal can leave one behind.

    with new_file() as file:                      # in the sender
        write(file, "a header", Pickler().pack({"x": np.zeros(10**6)}))
    header, packed = read_copy(file)              # in the receiver
    value, classes = unpack(packed)

A class that a script or notebook defines cannot be imported, so cloudpickle sends its definition.
Loading that definition in a process that has the class already would overwrite the class's methods
with copies, which see copies of the script's globals. So `pack` and `unpack` both list the classes
that were sent by value, and later messages refer to those by their place in the list.
"""

import dataclasses
import io
import marshal
import mmap
import os
import pickle
import sys
import tempfile
import threading
import types
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import cloudpickle
import jax
import numpy as np

from jaxlayers.data.core import host_arrays
from jaxlayers.data.core.trees import is_instance, to_numpy

# An array of at least this many bytes is written to the file separately, after the pickle. A
# smaller array is cheaper to copy into the pickle itself.
LARGE_BYTES = 1 << 14
_ALIGNMENT = 64

_registering = threading.Lock()


class Packed(NamedTuple):
    """A pickle, and the bytes of the large arrays that were left out of it."""

    pickled: bytes
    buffers: list[memoryview]


def new_file() -> IO[bytes]:
    """Returns an empty file with no name: in memory on Linux, and else in the temporary folder."""
    if hasattr(os, "memfd_create"):
        # A file from `memfd_create` does not count against /dev/shm, which Docker limits to 64 MiB.
        return open(os.memfd_create("jaxlayers"), "r+b")
    return tempfile.TemporaryFile()


def write(file: IO[bytes], header: object, packed: Packed) -> None:
    """Overwrites `file` with `header` and `packed`. Reading the header needs no `unpack`."""
    file.seek(0)
    pickle.dump((header, packed.pickled, list(map(len, packed.buffers))), file)
    for buffer in packed.buffers:
        file.writelines([bytes(-file.tell() % _ALIGNMENT), buffer])
    file.truncate()
    file.flush()


def read_copy(file: IO[bytes]) -> tuple[Any, Packed]:
    """Returns the header and the `Packed` object that `write` stored, copying its arrays.

    Batches are read this way and not memory-mapped, since a mapping would keep a file descriptor
    open for every batch in use.
    """
    with open(file.fileno(), "rb", closefd=False) as reader:
        reader.seek(0)
        header, pickled, sizes = pickle.load(reader)
        buffers = [host_arrays.empty((size,), np.dtype(np.uint8)).data for size in sizes]
        for buffer in buffers:
            reader.seek(-reader.tell() % _ALIGNMENT, os.SEEK_CUR)
            reader.readinto(buffer)
    return header, Packed(pickled, buffers)


def read_shared(file: IO[bytes]) -> tuple[Any, Packed]:
    """Returns the header and the `Packed` object that `write` stored, memory-mapping its arrays.

    All processes that map the file share one copy of the arrays. The mapping is copy-on-write, so a
    process that writes to an array changes only its own copy.
    """
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    header, pickled, sizes = pickle.load(memory)
    buffers, end = [], memory.tell()
    for size in sizes:
        start = end + -end % _ALIGNMENT
        buffers.append(memoryview(memory)[start : (end := start + size)])
    return header, Packed(pickled, buffers)


class Pickler(cloudpickle.Pickler):
    """Pickles one object for another process, and keeps its large arrays out of the pickle.

    Args:
        known: Classes that the receiver has, and will pass to `unpack` in the same order.

    Attributes:
        classes: The classes, apart from those in `known`, whose definitions `pack` put into the
            pickle because the receiver cannot import them.
    """

    def __init__(self, known: Sequence[type] = ()) -> None:
        self._stream = io.BytesIO()
        self._buffers: list[memoryview] = []
        self._known = {id(kind): index for index, kind in enumerate(known)}
        self._pytree_nodes: dict[type, list[str] | None] = {}
        self.classes: list[type] = []
        buffers = self._buffers

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if large := buffer.raw().nbytes >= LARGE_BYTES:
                buffers.append(buffer.raw())
            return not large

        super().__init__(self._stream, 5, stays_in_pickle)

    def pack(self, value: object) -> Packed:
        """Pickles `value`, and then two notes on its classes, which `unpack` reads.

        The first lists the classes whose definitions were pickled because the receiver cannot
        import them. The second lists those that the receiver must register as pytree nodes.
        """
        self.dump(value)
        self.dump((self.classes.copy(), self._pytree_nodes.copy()))
        return Packed(self._stream.getvalue(), self._buffers)

    def reducer_override(self, value: Any) -> Any:
        """Says how to rebuild `value`, or returns `NotImplemented` for pickle's own way."""
        if issubclass(type(value), type):
            return self._reduce_class(value)
        if type(value) is types.CodeType:
            # Code objects go through `marshal`, because cloudpickle would drop the name of their
            # source file, and a traceback would then show no source lines.
            return marshal.loads, (marshal.dumps(value),)
        is_array = type(value) in (np.ndarray, np.memmap)
        if is_array and value.nbytes >= LARGE_BYTES and not value.dtype.hasobject:
            # A large array is passed as raw bytes, which stay out of the pickle. NumPy's own
            # pickling would copy arrays of times or bfloat16, and strided arrays, into the pickle.
            raw = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return _array, (pickle.PickleBuffer(raw), value.dtype, value.shape)
        if is_instance(value, "torch", "Tensor") and travels_as_array(value):
            return sys.modules["torch"].from_numpy, (to_numpy(value),)
        return super().reducer_override(value)

    def _reduce_class(self, kind: type) -> Any:
        if jax.tree_util.is_tree_node(kind):
            self._pytree_nodes[kind] = _data_fields(kind)
        if id(kind) in self._known:
            return _known_class, (self._known[id(kind)],)
        by_value = super().reducer_override(kind)
        if by_value is not NotImplemented:
            self.classes.append(kind)
        return by_value


def travels_as_array(tensor: Any) -> bool:
    """Whether `torch.from_numpy` can rebuild this tensor, which saves a copy into the pickle."""
    torch = sys.modules["torch"]
    is_plain = tensor.is_cpu and not tensor.requires_grad and tensor.layout == torch.strided
    return is_plain and tensor.dtype != torch.bfloat16


def _array(buffer: memoryview, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(buffer).view(dtype).reshape(shape)


def _known_class(index: int) -> type:
    """A placeholder in a pickle for class number `index` of those that the receiver already has.

    It is never called by `_Unpickler`, which looks the class up in its list `known` instead.
    """
    raise pickle.UnpicklingError("This pickle can only be loaded by shared_memory.unpack.")


class _Unpickler(pickle.Unpickler):
    known: Sequence[type]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.known.__getitem__ if found is _known_class else found


def unpack(packed: Packed, known: Sequence[type] = ()) -> tuple[Any, list[type]]:
    """Unpickles an object, and returns it with the classes whose definitions came in the pickle.

    Those are the classes that this process cannot import, in the order of the sender's
    `Pickler.classes`. `known` lists the classes that both sides have from earlier messages, and
    must match the list that the sender gave its `Pickler`.

    A class that is a pytree node in the sender becomes one in this process too.
    """
    unpickler = _Unpickler(io.BytesIO(packed.pickled), buffers=packed.buffers)
    unpickler.known = known
    value = unpickler.load()
    classes, pytree_nodes = unpickler.load()
    with _registering:
        for kind, data_fields in pytree_nodes.items():
            if not jax.tree_util.is_tree_node(kind):
                _register(kind, data_fields)
    return value, classes


def _data_fields(kind: type) -> list[str] | None:
    """Returns the fields that JAX treats as a dataclass's children, or None for any other class.

    JAX has no function that lists those fields, so this flattens an instance in which each field
    holds its own name.
    """
    try:
        names = [field.name for field in dataclasses.fields(kind)]
        probe: object = object.__new__(kind)
        for name in names:
            object.__setattr__(probe, name, name)
        children = jax.tree.leaves(probe)
        return children if set(children) <= set(names) else None
    except Exception:
        return None


def _register(kind: type, data_fields: list[str] | None) -> None:
    if hasattr(kind, "tree_flatten") and hasattr(kind, "tree_unflatten"):
        jax.tree_util.register_pytree_node_class(kind)
    elif data_fields is not None:
        static = [x.name for x in dataclasses.fields(kind) if x.init and x.name not in data_fields]
        jax.tree_util.register_dataclass(kind, data_fields, static)
    else:
        raise TypeError(
            f"{kind.__qualname__} is a pytree node, but processes=True cannot register it in "
            "another process. Make it a dataclass, use register_pytree_node_class, or define and "
            "register it in a module that can be imported."
        )
