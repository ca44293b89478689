"""The job that an iterator sends to the worker processes, and how it is pickled.

A job holds the user's dataset and functions. A copy that behaved differently from the original
would silently give wrong rows, so each kind of object that pickle mishandles is dealt with here:

    an open file                           is refused, with an error that names the object
    a memmap, or a view of one             is opened again from its file
    an array or tensor in shared memory    is shared with the worker, or refused if it cannot be
    overlapping views of one array         are sent as that array, once
    a random generator                     is listed, for the worker to reseed
    a function under `functools.cache`     gets a new, empty cache

For example, a dataset might hold 1,000 overlapping slices of 1 MB, all of one array of 2 MB. Pickle
would write 1 GB. Here the first slice is copied, the array is sent once, and each of the other 999
slices is sent as an offset, a shape and strides.
"""

import dataclasses
import functools
import io
import mmap
import os
import pickle
import sys
import types
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np

from jaxlayers.data.core import memmaps
from jaxlayers.data.core.settings import Settings
from jaxlayers.data.core.trees import is_instance
from jaxlayers.data.loader.batches import BatchMaker
from jaxlayers.data.loader.ordered_source import OrderedSource
from jaxlayers.data.loader.processes import object_paths, seeding, shared_memory

_CachedFunction = type(functools.cache(len))
_WOULD_GO_STALE = (
    "it lies in shared memory that no worker can open, and a copy would miss later changes (an "
    "np.memmap of a file does show them)"
)


@dataclasses.dataclass(frozen=True)
class Job:
    """What a worker process needs in order to make one iterator's batches.

    Attributes:
        ordered: The source and its order, or None if the training process reads the rows.
        maker: Turns rows into batches.
        worker_init: The loader's option of that name.
    """

    ordered: OrderedSource | None
    maker: BatchMaker
    worker_init: Callable[[], object] | None


class Environment(NamedTuple):
    """What a worker process takes over from the training process before it unpickles a job.

    Attributes:
        path: `sys.path`.
        argv: `sys.argv`.
        folder: The working directory.
        modules: The modules that the job refers to.
        settings: JAX's settings.
        errors: How NumPy treats floating-point errors.
    """

    path: list[str]
    argv: list[str]
    folder: str
    modules: list[str]
    settings: Settings
    errors: Any


def write(file: IO[bytes], job: Job) -> list[type]:
    """Pickles the job into `file`, with lists of the random generators and closures that it holds.

    Returns the classes that were pickled by value, because a worker could not import them.
    """
    pickler = _JobPickler()
    try:
        # `pickler.generators` and `pickler.closures` are still empty here. The pickler fills them
        # while it pickles `job`, which comes first in the tuple, so they are complete in time.
        packed = pickler.pack((job, pickler.generators, pickler.closures))
    except Exception as error:
        kind = f"a {type(pickler.latest).__name__}"
        name = object_paths.name_of(pickler.latest, job)
        raise (OSError if isinstance(error, OSError) else TypeError)(
            "processes=True sends a copy of the dataset and the loader's functions to each worker, "
            f"but {f'{name}, {kind},' if name else kind} cannot be copied: "
            f"{str(error).rstrip('.')}. Create it in the workers instead, in a function that you "
            "pass as worker_init."
        ) from error
    # The worker gets JAX's settings without the default device and the mesh, since the training
    # process's devices do not exist in a worker.
    settings = Settings(Settings.current().options | {"default_device": None}, None)
    modules = sorted(pickler.modules & sys.modules.keys() - {"__main__"})
    environment = Environment(sys.path, sys.argv, os.getcwd(), modules, settings, np.geterr())
    shared_memory.write(file, environment, packed)
    return pickler.classes


@dataclasses.dataclass
class _Memory:
    """One allocation of memory, of which the job's arrays may be views.

    Attributes:
        data: The bytes, as a flat array.
        file: If the bytes are memory-mapped or shared, an object that unpickles as a mapping of the
            same file. Otherwise None.
        viewed: The summed sizes of the views that the pickler has met.
    """

    data: np.ndarray
    file: object | None
    viewed: int = 0


class _JobPickler(shared_memory.Pickler):
    def __init__(self) -> None:
        super().__init__()
        self.generators: list[object] = []
        # Each closure that is pickled by value, with the `id()` of each cell that holds one of its
        # captured variables. Equal ids tell `object_paths.cells_joined`, in the worker, which
        # closures shared a variable.
        self.closures: list[tuple[types.FunctionType, list[int]]] = []
        self.modules: set[str] = set()
        # The last object that the pickler looked at, which is the one to name if pickling fails.
        self.latest: object = None
        self._memories: dict[tuple[int, int], _Memory] = {}

    def reducer_override(self, value: Any) -> Any:
        self.latest = value
        if type(value) in (np.ndarray, np.memmap):
            if view := self._reduce_view(value):
                return view
        elif isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
            # Open files are refused. Cloudpickle would silently turn a text file into a StringIO,
            # in which seeking to a byte offset would land in the wrong place.
            if value not in (sys.stdout, sys.stderr):
                raise pickle.PicklingError("an open file belongs to the process that opened it")
        elif is_instance(value, "torch", "Tensor"):
            if _is_shared(value) and not shared_memory.travels_as_array(value):
                raise pickle.PicklingError(_WOULD_GO_STALE)
        elif seeding.is_generator(value):
            for index, generator in enumerate(seeding.global_generators()):
                # A library's global random generator is pickled as a reference to the worker's own.
                # A job can hold one unawares: the function `random.random`, for example, is a bound
                # method of Python's global generator.
                if value is generator:
                    return seeding.global_generator, (index,)
            self.generators.append(value)
        elif isinstance(value, _CachedFunction) and not object_paths.can_import(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        elif type(value) is functools.cached_property:
            # A `cached_property` is rebuilt from its function, because before Python 3.12 it holds
            # a lock, which cannot be pickled.
            return type(value), (value.func,), {"attrname": value.attrname}
        reduced = super().reducer_override(value)
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
        elif reduced is NotImplemented and isinstance(value, type | types.FunctionType):
            self.modules.add(value.__module__)
        elif isinstance(value, types.FunctionType) and value.__closure__:
            self.closures.append((value, list(map(id, value.__closure__))))
        return reduced

    def _reduce_view(self, array: np.ndarray) -> tuple | None:
        """Returns a `__reduce__` tuple that rebuilds `array` as a view of its whole allocation.

        That allocation is then sent only once, however many arrays view it. Returns None if `array`
        is to be pickled as a plain copy.
        """
        if array.base is None and array.nbytes < shared_memory.LARGE_BYTES:
            return None
        if array.dtype.hasobject or not array.size or (data := _bytes_under(array)) is None:
            return None
        key = (data.ctypes.data, data.nbytes)
        if key not in self._memories:
            self._memories[key] = _Memory(data, self._file_under(array, data))
        memory = self._memories[key]
        memory.viewed += array.nbytes
        # Returning None pickles the array as a plain copy. Views are copied until their sizes add
        # up to the size of the allocation under them, after which sending the allocation once is
        # cheaper. Memory that a file backs is always sent as a reference to the file.
        if array is memory.data or (memory.file is None and memory.viewed < data.nbytes):
            return None
        offset = array.ctypes.data - data.ctypes.data
        layout = (array.shape, array.dtype, offset, array.strides)
        return _view, (type(array), memory.file or memory.data, *layout)

    def _file_under(self, array: np.ndarray, data: np.ndarray) -> object | None:
        """Returns an object that unpickles as a memory map of the file behind `array`.

        `data` is the whole allocation that `array` lies in. Returns None if the bytes must be
        copied instead, because they are in ordinary memory or in a copy-on-write memmap.
        """
        if memmaps.opened_memmap(array) is not None:
            return memmaps.Mapped(data, same_machine=True)
        *views, owner = memmaps.bases(array)
        if any(isinstance(view, np.memmap) and view.mode == "c" for view in views):
            return None
        if not _is_shared(owner):
            return None
        if (file := self._shared_mappings.find(data)) is None:
            raise pickle.PicklingError(_WOULD_GO_STALE)
        return file

    @functools.cached_property
    def _shared_mappings(self) -> memmaps.SharedMappings:
        return memmaps.SharedMappings()


def _bytes_under(array: np.ndarray) -> np.ndarray | None:
    """Returns, as a flat array, the whole allocation that `array` lies in, if that can be found."""
    chain = list(memmaps.bases(array))
    whole = [base for base in chain if isinstance(base, np.ndarray)][-1]
    if is_instance(chain[-1], "torch", "Tensor"):
        torch = sys.modules["torch"]
        return torch.empty(0, dtype=torch.uint8).set_(chain[-1].untyped_storage()).numpy()
    if whole.flags.forc and not whole.dtype.hasobject:
        return np.asarray(whole).ravel("K").view(np.uint8)
    return None


def _is_shared(owner: Any) -> bool:
    """Whether `owner` holds shared memory, whose later changes the workers are meant to see."""
    if is_instance(owner, "torch", "Tensor"):
        return owner.is_cpu and owner.layout == sys.modules["torch"].strided and owner.is_shared()
    if isinstance(owner, mmap.mmap):
        return not memoryview(owner).readonly
    # A `multiprocessing.RawArray` is recognised by an attribute from `multiprocessing.heap`.
    attributes = getattr(owner, "__dict__", {}).values()
    return any(type(value).__module__ == "multiprocessing.heap" for value in attributes)


def _cached(function: Callable, parameters: dict[str, Any]) -> Callable:
    return functools.lru_cache(**parameters)(function)


def _view(
    kind: type[np.ndarray],
    memory: np.ndarray,
    shape: tuple[int, ...],
    dtype: np.dtype,
    offset: int,
    strides: tuple[int, ...],
) -> np.ndarray:
    return np.ndarray(shape, dtype, memory, offset, strides).view(kind)
