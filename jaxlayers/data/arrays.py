"""Pytrees of arrays as sources, whether in memory, memory-mapped or in HDF5 files."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxlayers.data import host_arrays
from jaxlayers.data.source import IN_MEMORY_BYTES, MIB, Block, Source, leaf_name, row_bytes

# A memmap above this size may not fit the page cache, and then each row costs a page from disk.
_CACHED_BYTES = 4096 * MIB
_PAGE_BYTES = 4096
# From this size on, a call into h5py for each row costs little beside the row's bytes.
_LARGE_ROW_BYTES = 16384
_STORED_BLOCK_BYTES = 4 * MIB


class Stored:
    """An array such as an h5py dataset, which reads what a slice asks for from a file."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.shape: tuple[int, ...] = tuple(dataset.shape)
        chunks = getattr(dataset, "chunks", None)
        self.chunk_rows = chunks[0] if chunks and isinstance(chunks[0], int) else 1
        if host_arrays.is_instance(dataset, "h5py", "Dataset") and dataset.dtype.hasobject:
            import h5py

            if h5py.check_string_dtype(dataset.dtype):
                self._dataset = dataset.asstr()
        self.dtype: np.dtype = np.asarray(self._dataset[:0]).dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.asarray(self._dataset[rows])

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Reads these rows, and each chunk that they touch once."""
        result = host_arrays.empty((len(rows), *self.shape[1:]), self.dtype)
        order = np.argsort(rows)
        # Rows that share a page come in one read too.
        together = max(self.chunk_rows, _PAGE_BYTES // row_bytes([self]))
        for group in np.split(order, np.flatnonzero(np.diff(rows[order] // together)) + 1):
            if group.size:
                first, last = int(rows[group[0]]), int(rows[group[-1]])
                result[group] = self[first : last + 1][rows[group] - first]
        return result


class Arrays(Source):
    """A pytree of NumPy arrays and `Stored` ones, all of one length."""

    def __init__(self, tree: Any) -> None:
        self._structure: Any
        self._leaves, self._structure = jax.tree.flatten(tree)
        if not self._leaves:
            raise ValueError(f"The source is empty: {tree!r} holds no array.")
        for index, leaf in enumerate(self._leaves):
            if not leaf.shape:
                raise ValueError(
                    f"{leaf_name('source', tree, index)} is a scalar, but every leaf needs a "
                    "first axis of rows."
                )
            if leaf.shape[0] != len(self):
                raise ValueError(
                    f"{leaf_name('source', tree, index)} has {leaf.shape[0]:,} rows but "
                    f"{leaf_name('source', tree, 0)} has {len(self):,}; all leaves need one length."
                )
        self._largest = max(self._leaves, key=lambda leaf: row_bytes([leaf]))
        self._stored = [leaf for leaf in self._leaves if isinstance(leaf, Stored)]
        self._stored_bytes = len(self) * row_bytes(self._stored) if self._stored else 0
        self.block_bytes = self._size_in_blocks()

    def _size_in_blocks(self) -> int:
        size = row_bytes([self._largest])
        by_row = isinstance(self._largest, Stored) and self._largest.chunk_rows == 1
        if by_row and size >= _LARGE_ROW_BYTES and self._stored_bytes > IN_MEMORY_BYTES:
            return 0
        mapped = isinstance(self._largest, np.memmap)
        if mapped and size < _PAGE_BYTES and size * len(self) > _CACHED_BYTES:
            return size * len(self)
        return self._stored_bytes

    def __len__(self) -> int:
        return self._leaves[0].shape[0]

    @cached_property
    def like(self) -> Any:
        """A batch of no rows."""
        return self._structure.unflatten(
            host_arrays.empty((0, *leaf.shape[1:]), leaf.dtype) for leaf in self._leaves
        )

    @cached_property
    def _in_memory(self) -> list[Any]:
        if self._stored_bytes > IN_MEMORY_BYTES:
            return self._leaves
        return [leaf[:] if isinstance(leaf, Stored) else leaf for leaf in self._leaves]

    def read(self, rows: np.ndarray) -> Any:
        """Returns these rows of every leaf."""
        return self._structure.unflatten(
            leaf.take(rows) if isinstance(leaf, Stored) else host_arrays.take(leaf, rows)
            for leaf in self._in_memory
        )

    def blocks(self) -> list[Block]:
        """Returns blocks that hold whole chunks of the largest stored leaf."""
        if not self._stored:
            return super().blocks()
        chunk = max(self._stored, key=lambda leaf: row_bytes([leaf])).chunk_rows
        return self.even_blocks(math.ceil(_STORED_BLOCK_BYTES / self.row_bytes / chunk) * chunk)

    def span(self, start: int, stop: int, streams: dict) -> Iterator[np.ndarray]:
        """Yields a slice of each leaf. Copying that of a memmap reads it from front to back."""
        slices = (leaf[start:stop] for leaf in self._leaves)
        return (np.array(x) if isinstance(x, np.memmap) else x for x in slices)
