"""Keeps a small selection from a large source in memory, so that its blocks are decoded once.

For example, reading a subset of forty rows that are spread over a large Parquet file takes a pass
over the whole file. Without this cache, a mix that oversamples the subset would repeat that pass
after every forty rows that it draws from the subset.
"""

import dataclasses
import threading
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

from jaxlayers.data.core import host_arrays
from jaxlayers.data.core.trees import Batch, Structure
from jaxlayers.data.sources import loadable
from jaxlayers.data.sources.loadable import Block, Loadable


def fits_in_memory(blocks: list[Block], partitions: int) -> bool:
    """Whether the rows of these blocks are small enough to keep in memory.

    A loader with `partitions` divides its source into that many ranges of rows, and each range gets
    an equal share of the limit `IN_MEMORY_BYTES`.
    """
    return sum(block.nbytes for block in blocks) * partitions <= loadable.IN_MEMORY_BYTES


class Cached(Loadable):
    """A source that decodes each of `blocks` when it is first needed, and keeps it in memory.

    A split or a subset uses only some rows of each block of its underlying source. `Block.pick`
    gives the indices of those rows, and only they are kept.
    """

    def __init__(self, like: Batch, blocks: list[Block]) -> None:
        self.like = like
        self._structure: Structure = jax.tree.structure(like)
        self._blocks = blocks
        self._length = sum(block.rows for block in blocks)
        self._kept: dict[int, list[np.ndarray]] = {}
        self._columns: list[np.ndarray] = []
        self._joining = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Batch, list[Block]]]:
        return Cached, (self.like, self._blocks)

    def __len__(self) -> int:
        return self._length

    def blocks(self) -> list[Block]:
        """Returns the blocks, each with a `read` that decodes its rows once and caches them."""
        return [
            dataclasses.replace(block, read=partial(self._read_block, index), pick=None)
            for index, block in enumerate(self._blocks)
        ]

    def _read_block(self, index: int, streams: dict) -> Iterator[np.ndarray]:
        if index not in self._kept:
            block = self._blocks[index]
            rows = np.arange(block.rows) if block.pick is None else block.pick()
            leaves = (leaf[rows] for leaf in block.read(streams))
            # The cast looks redundant, but it drops the dtype's metadata, which may mark the column
            # as ragged (its rows differ in shape). `row_lists.unstack` hands a ragged column's
            # objects to the user's transform without copying them, so the transform could otherwise
            # change the cache.
            self._kept[index] = [x.astype(object) if x.dtype == object else x for x in leaves]
        return iter(self._kept[index])

    def read(self, rows: np.ndarray) -> Batch:
        """Returns these rows. The first call decodes all blocks."""
        with self._joining:
            if not self._columns:
                streams: dict = {}
                blocks = [self._read_block(index, streams) for index in range(len(self._blocks))]
                self._columns = [np.concatenate(pieces) for pieces in zip(*blocks, strict=True)]
                self._kept.clear()
        return self._structure.unflatten(host_arrays.take(leaf, rows) for leaf in self._columns)
