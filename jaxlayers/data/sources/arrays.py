"""Pytrees of arrays as sources, whether in memory, memory-mapped or in HDF5 files.

Arrays in memory are read by row. For arrays on disk, `Arrays` decides from their sizes whether to
read single rows, to load everything into memory, or to read blocks of consecutive rows.

For example, take an HDF5 dataset with rows of 1 KiB, stored in chunks of 1,000 rows. With 100,000
rows (98 MiB), it is loaded into memory at the first read. With 1,000,000 rows, it is above the
limit of 256 MiB, and is read in blocks of 5,000 rows: the fewest whole chunks that reach 4 MiB.
"""

import math
from collections.abc import Iterator
from functools import cached_property

import jax
import numpy as np

from jaxlayers.data.core import host_arrays
from jaxlayers.data.core.host_arrays import MIB
from jaxlayers.data.core.memmaps import Mapped
from jaxlayers.data.core.trees import Batch, Leaf, common_length, flatten, row_bytes
from jaxlayers.data.order.versions import OrderVersion
from jaxlayers.data.sources.columns import PAGE_BYTES, Stored
from jaxlayers.data.sources.loadable import IN_MEMORY_BYTES, Block, Loadable, check_same_length

# A memmap above this size may not fit the operating system's page cache, in which case each random
# row costs a disk read.
_CACHED_BYTES = 4096 * MIB
# Rows of at least this size may be read or copied one at a time, because the overhead of an h5py or
# NumPy call for each row is negligible.
_LARGE_ROW_BYTES = 16384
_STORED_BLOCK_BYTES = 4 * MIB


class Arrays(Loadable):
    """A source over a pytree whose leaves all have the same number of rows.

    A leaf is a NumPy array, an array on disk such as an h5py dataset (`Stored`), a SciPy sparse
    matrix (`Sparse`), or a column whose rows differ in shape (`Ragged`).
    """

    def __init__(self, tree: Batch, version: OrderVersion = OrderVersion.CURRENT) -> None:
        self._version = version
        self._leaves, self._structure = flatten(tree)
        if not self._leaves:
            raise ValueError(f"The source is empty: {tree!r} holds no array.")
        common_length(self._leaves, self._structure, "source")
        self._largest = max(self._leaves, key=lambda leaf: row_bytes([leaf]))
        self._stored = [leaf for leaf in self._leaves if isinstance(leaf, Stored)]
        self._stored_bytes = len(self) * row_bytes(self._stored) if self._stored else 0
        self.block_bytes = self._size_in_blocks()

    def __reduce__(self) -> tuple[type, tuple[Batch, OrderVersion]]:
        leaves = (Mapped(x) if isinstance(x, np.memmap) else x for x in self._leaves)
        return Arrays, (jax.tree.unflatten(self._structure, leaves), self._version)

    def earlier(self, version: OrderVersion) -> Loadable:
        """Returns the same source, cut into the blocks that an older `OrderVersion` used.

        The blocks depend on the bytes in a row. `OrderVersion.FIRST` undercounts those for an HDF5
        dataset whose dtype is an array, such as `(float32, (3,))`: it counts one number, not three.
        """
        if version > OrderVersion.FIRST or not self._stored:
            return Arrays(self._structure.unflatten(self._leaves), version)
        leaves = (x.earlier() if isinstance(x, Stored) else x for x in self._leaves)
        earlier = Arrays(self._structure.unflatten(leaves), version)
        earlier.row_bytes, earlier.like = row_bytes(earlier._leaves), self.like
        return earlier

    def check_length(self) -> None:
        """Raises if a resizable leaf, such as an h5py dataset, has grown or shrunk."""
        for leaf in self._stored:
            check_same_length(leaf.dataset, len(self), leaf.dataset.shape[0])

    def _size_in_blocks(self) -> int:
        """Returns how many bytes of the source are cheap to read only in blocks, and not by row.

        The loader reads the source in blocks if the result exceeds `IN_MEMORY_BYTES`, so 0 means
        reading by row. The leaf with the largest rows decides for all leaves.
        """
        largest, size = self._largest, row_bytes([self._largest])
        has_single_rows = isinstance(largest, Stored) and largest.chunk_rows == 1
        if has_single_rows and size >= _LARGE_ROW_BYTES and self._stored_bytes > IN_MEMORY_BYTES:
            return 0
        is_large_memmap = isinstance(largest, np.memmap) and size * len(self) > _CACHED_BYTES
        if not is_large_memmap or size >= PAGE_BYTES:
            return self._stored_bytes
        if self._version == OrderVersion.CURRENT:
            # A memmap's rows may overlap, as those from `sliding_window_view` do. The memmap then
            # spans fewer bytes of the file than its rows add up to. There is no reason to read it
            # in blocks if that span fits the page cache, or if the rows mostly overlap, since a
            # block of near copies would shuffle poorly.
            low, high = np.lib.array_utils.byte_bounds(largest)
            if high - low <= max(_CACHED_BYTES, size * len(self) // 2):
                return self._stored_bytes
        return size * len(self)

    def __len__(self) -> int:
        return self._leaves[0].shape[0]

    @cached_property
    def like(self) -> Batch:
        """A batch of zero rows, which shows the structure, shapes and dtypes."""
        return self._structure.unflatten(
            host_arrays.empty((0, *leaf.shape[1:]), leaf.dtype) for leaf in self._leaves
        )

    @cached_property
    def _in_memory(self) -> list[Leaf]:
        """The leaves. Those on disk (`Stored`) are read into memory if together they are small."""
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
        self, results: list[np.ndarray], places: np.ndarray, rows: np.ndarray, is_first: bool
    ) -> None:
        """Writes these rows into a batch of a mix: leaf `i` goes to `results[i][places]`.

        No temporary array is made where that can be avoided. `is_first` means that no other source
        of the mix has written to `results` yet, so the rows outside `places` may be overwritten.
        """
        for result, leaf in zip(results, self._in_memory, strict=True):
            if not isinstance(leaf, np.ndarray):
                host_arrays.put(result, places, leaf.take(rows))
            elif result.nbytes // len(result) >= _LARGE_ROW_BYTES:
                for place, row in zip(places.tolist(), rows.tolist(), strict=True):
                    result[place] = leaf[row]
            elif (
                is_first
                and leaf.dtype == result.dtype
                and leaf.flags.c_contiguous
                and leaf.flags.aligned
            ):
                # A single `take` fills the whole result with no temporary array. The rows outside
                # `places` get this leaf's row 0, and the mix's other sources overwrite them later.
                # Those extra copies are cheap, because row 0 stays in the CPU's cache.
                spread = np.zeros(len(result), np.int64)
                spread[places] = rows
                leaf.take(spread, axis=0, out=result, mode="wrap")
            else:
                host_arrays.put(result, places, host_arrays.take(leaf, rows))

    def blocks(self) -> list[Block]:
        """Cuts the rows into blocks that line up with the chunks in which HDF5 or Zarr stores them.

        If several leaves are on disk, the chunks are those of the leaf with the largest rows.
        """
        if not self._stored:
            return super().blocks()
        chunk = max(self._stored, key=lambda leaf: row_bytes([leaf])).chunk_rows
        return self.even_blocks(math.ceil(_STORED_BLOCK_BYTES / self.row_bytes / chunk) * chunk)

    def read_range(self, start: int, stop: int, streams: dict) -> Iterator[np.ndarray]:
        """Yields the rows from `start` to `stop` of each leaf.

        A slice of a memmap is copied into memory. That reads the disk sequentially, whereas
        shuffling the rows of the memmap itself would read it at random.
        """
        slices = (leaf[start:stop] for leaf in self._leaves)
        return (np.array(x) if isinstance(x, np.memmap) else x for x in slices)
