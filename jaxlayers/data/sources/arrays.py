"""Pytrees of arrays as sources, whether in memory, memory-mapped or in HDF5 files."""

import math
from collections.abc import Iterator
from functools import cached_property

import jax
import numpy as np

from jaxlayers.data.core import host_arrays
from jaxlayers.data.core.host_arrays import MIB
from jaxlayers.data.core.trees import Batch, Leaf, common_length, flatten, row_bytes
from jaxlayers.data.sources.columns import PAGE_BYTES, Mapped, Stored
from jaxlayers.data.sources.loadable import IN_MEMORY_BYTES, Block, Loadable

# A memmap above this size may not fit the page cache, and then each row costs a page from disk.
_CACHED_BYTES = 4096 * MIB
# From this size on, a call into h5py or NumPy for each row costs little beside the row's bytes.
_LARGE_ROW_BYTES = 16384
_STORED_BLOCK_BYTES = 4 * MIB


class Arrays(Loadable):
    """A pytree of NumPy arrays and other columns, all of one length."""

    def __init__(self, tree: Batch) -> None:
        self._leaves, self._structure = flatten(tree)
        if not self._leaves:
            raise ValueError(f"The source is empty: {tree!r} holds no array.")
        common_length(self._leaves, self._structure, "source")
        self._largest = max(self._leaves, key=lambda leaf: row_bytes([leaf]))
        self._stored = [leaf for leaf in self._leaves if isinstance(leaf, Stored)]
        self._stored_bytes = len(self) * row_bytes(self._stored) if self._stored else 0
        self.block_bytes = self._size_in_blocks()

    def __reduce__(self) -> tuple[type, tuple[Batch]]:
        leaves = (Mapped(x) if isinstance(x, np.memmap) else x for x in self._leaves)
        return Arrays, (jax.tree.unflatten(self._structure, leaves),)

    def earlier(self) -> Loadable:
        """Returns the same rows, sized as if HDF5's array types held one value."""
        if not self._stored:
            return self
        leaves = (x.earlier() if isinstance(x, Stored) else x for x in self._leaves)
        earlier = Arrays(self._structure.unflatten(leaves))
        earlier.row_bytes, earlier.like = row_bytes(earlier._leaves), self.like
        return earlier

    def _size_in_blocks(self) -> int:
        size = row_bytes([self._largest])
        by_row = isinstance(self._largest, Stored) and self._largest.chunk_rows == 1
        if by_row and size >= _LARGE_ROW_BYTES and self._stored_bytes > IN_MEMORY_BYTES:
            return 0
        mapped = isinstance(self._largest, np.memmap)
        if mapped and size < PAGE_BYTES and size * len(self) > _CACHED_BYTES:
            return size * len(self)
        return self._stored_bytes

    def __len__(self) -> int:
        return self._leaves[0].shape[0]

    @cached_property
    def like(self) -> Batch:
        """A batch of no rows."""
        return self._structure.unflatten(
            host_arrays.empty((0, *leaf.shape[1:]), leaf.dtype) for leaf in self._leaves
        )

    @cached_property
    def _in_memory(self) -> list[Leaf]:
        if self._stored_bytes > IN_MEMORY_BYTES:
            return self._leaves
        return [leaf[:] if isinstance(leaf, Stored) else leaf for leaf in self._leaves]

    def read(self, rows: np.ndarray) -> Batch:
        """Returns these rows of every leaf."""
        return self._structure.unflatten(
            host_arrays.take(leaf, rows) if isinstance(leaf, np.ndarray) else leaf.take(rows)
            for leaf in self._in_memory
        )

    def read_into(
        self, results: list[np.ndarray], places: np.ndarray, rows: np.ndarray, blank: bool
    ) -> None:
        """Writes these rows to `places`, if it can without gathering them elsewhere first."""
        for result, leaf in zip(results, self._in_memory, strict=True):
            if not isinstance(leaf, np.ndarray):
                host_arrays.put(result, places, leaf.take(rows))
            elif result.nbytes // len(result) >= _LARGE_ROW_BYTES:
                for place, row in zip(places.tolist(), rows.tolist(), strict=True):
                    result[place] = leaf[row]
            elif (
                blank
                and leaf.dtype == result.dtype
                and leaf.flags.c_contiguous
                and leaf.flags.aligned
            ):
                # The other places get row 0, which costs little since it stays in the cache.
                spread = np.zeros(len(result), np.int64)
                spread[places] = rows
                leaf.take(spread, axis=0, out=result, mode="wrap")
            else:
                host_arrays.put(result, places, host_arrays.take(leaf, rows))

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
