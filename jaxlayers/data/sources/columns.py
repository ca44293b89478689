"""Leaves of a source that can be read by row, but are not NumPy arrays in memory."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxlayers.data.core import host_arrays
from jaxlayers.data.core.trees import is_instance, row_bytes, to_numpy

PAGE_BYTES = 4096


class Stored:
    """Wraps an array that reads each slice from storage, such as an h5py or Zarr dataset."""

    def __init__(self, dataset: Any, name: str) -> None:
        self.dataset = self._reader = dataset
        self._name = name
        self.shape: tuple[int, ...] = tuple(dataset.shape)
        chunks = getattr(dataset, "chunks", None)
        self.chunk_rows = chunks[0] if chunks and isinstance(chunks[0], int) else 1
        if is_instance(dataset, "h5py", "Dataset") and dataset.dtype.hasobject:
            import h5py

            if h5py.check_string_dtype(dataset.dtype):
                # Many files declare ASCII but hold UTF-8. Invalid bytes are kept, as surrogates.
                self._reader = dataset.asstr("utf-8", "surrogateescape")
        # In HDF5, each element of a dataset can itself be an array (an "array type"), whose axes
        # `dataset.shape` leaves out. Reading zero rows shows the full shape of a row.
        nothing = self[:0]
        self.shape = (self.shape[0], *nothing.shape[1:])
        self._row_shape = nothing.shape[1:]
        self.dtype: np.dtype = nothing.dtype

    def earlier(self) -> "Stored":
        """Returns a copy whose `shape` is the dataset's own, as `OrderVersion.FIRST` needs.

        If each element of an HDF5 dataset is an array, `dataset.shape` leaves out the element's
        axes. `OrderVersion.FIRST` sized its blocks from that shorter shape, and a state that was
        saved in that version needs the same blocks to resume.
        """
        earlier = Stored(self.dataset, self._name)
        earlier.shape = tuple(self.dataset.shape)
        return earlier

    def __reduce__(self) -> tuple[Callable[..., "Stored"], tuple]:
        if is_instance(self.dataset, "h5py", "Dataset"):
            return _open_hdf5, (self.dataset.file.filename, self.dataset.name, self._name)
        return Stored, (self.dataset, self._name)

    def __getitem__(self, rows: slice) -> np.ndarray:
        array = to_numpy(self._reader[rows], self._name)
        count = len(range(*rows.indices(self.shape[0])))
        if array.shape[:1] != (count,):
            raise TypeError(
                f"{self._name} is a {type(self.dataset).__name__} that cannot be read by row: a "
                f"slice of {count:,} rows made an array of shape {array.shape}. Convert it to "
                "a NumPy array."
            )
        if count and not np.can_cast(array.dtype, self.dtype):
            raise TypeError(
                f"{self._name} is a {type(self.dataset).__name__} whose slices differ in dtype: "
                f"one gave {array.dtype} and an empty one {self.dtype}. Pass a NumPy array."
            )
        return array

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Returns these rows, with one read for each storage chunk that holds any of them."""
        result = host_arrays.empty((len(rows), *self._row_shape), self.dtype)
        order = np.argsort(rows)
        # One read covers the wanted rows within a storage chunk, or within a disk page's worth of
        # rows if that is more.
        together = max(self.chunk_rows, PAGE_BYTES // row_bytes([self]))
        for group in np.split(order, np.flatnonzero(np.diff(rows[order] // together)) + 1):
            if group.size:
                first, last = int(rows[group[0]]), int(rows[group[-1]])
                result[group] = self[first : last + 1][rows[group] - first]
        return result


def _open_hdf5(path: str, dataset: str, name: str) -> Stored:
    import h5py

    return Stored(h5py.File(path)[dataset], name)


class Sparse:
    """A SciPy sparse matrix, whose rows come out dense."""

    def __init__(self, matrix: Any) -> None:
        self._matrix = matrix.tocsr()
        self.shape: tuple[int, ...] = matrix.shape
        self.dtype: np.dtype = matrix.dtype

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self._matrix[rows].toarray()

    take = __getitem__
