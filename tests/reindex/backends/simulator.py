"""Runs the GPU kernel's own source on NumPy arrays, one block after another.

Pallas's interpreter takes seconds to compile each shape, and calls back into Python for each load.
This simulator compiles nothing, and fails on the same faults: an access out of bounds, or an
element that is written twice, which would be a race between blocks. Unwritten elements are NaN.
"""

import functools
import importlib.util
from types import SimpleNamespace
from unittest import mock

import numpy as np


def _checked(index, shape):
    """Returns `index` if it is in bounds. NumPy alone would wrap it, or cut a slice short."""
    index = index if isinstance(index, tuple) else (index,)
    for i, size in zip(index, shape, strict=True):
        start, stop = (i.start, i.stop) if isinstance(i, slice) else (i, i + 1)
        assert 0 <= start < stop <= size, f"{index} is out of bounds of {shape}"
    return index


class Input:
    def __init__(self, array):
        self.array, self.at = array, self

    def __getitem__(self, index):
        return self.array[_checked(index, self.array.shape)]


class Output:
    def __init__(self, like):
        self.array = np.full(like.shape, np.nan, like.dtype)
        self.written = np.zeros(like.shape, bool)

    def __setitem__(self, index, value):
        index = _checked(index, self.array.shape)
        assert not self.written[index].any(), f"{index} is written twice"
        assert (value.shape, value.dtype) == (self.array[index].shape, self.array.dtype)
        self.array[index], self.written[index] = value, True


def _fori_loop(start, stop, body, state):
    for i in np.arange(start, stop):
        state = body(i, state)
    return state


@functools.cache
def _copy_of_the_module():
    """Returns a copy of `gpu_kernel` in which NumPy stands in for JAX and Pallas.

    The real module cannot be patched, because another thread may be tracing it.
    """
    spec = importlib.util.find_spec("jaxlayers.reindex.backends.gpu_kernel")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    place = {}

    def kernel(body, *, out_type, grid, grid_names, **_):
        def run(*arrays):
            outputs = [Output(like) for like in out_type]
            for block in np.ndindex(grid):
                place.update(zip(grid_names, np.int32(block), strict=True))
                body(*map(Input, arrays), *outputs)
            return [output.array for output in outputs]

        return run

    module.jnp = np
    module.lax = SimpleNamespace(
        axis_index=place.__getitem__,
        div=np.floor_divide,
        fori_loop=_fori_loop,
        iota=lambda dtype, size: np.arange(size, dtype=dtype),
        select=np.where,
    )
    module.pl = SimpleNamespace(
        cdiv=module.pl.cdiv,
        ds=lambda start, size: slice(start, start + size),
        when=lambda condition: lambda body: body() if condition else None,
    )
    module.plgpu = mock.Mock(kernel=kernel, layout_cast=lambda x, _: x, load=lambda x, **_: x)
    return module


def sum_chunks(*arrays, **options):
    """Does what `gpu_kernel.sum_chunks` does. Only one thread may call it at a time."""
    with np.errstate(all="ignore"):
        return _copy_of_the_module().sum_chunks(*arrays, **options)
