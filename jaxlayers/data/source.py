"""What the loader asks of every source."""

import abc
import dataclasses
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

MIB = 1 << 20
# A source that takes no more than this once decoded is kept in memory, and shuffled like an array.
IN_MEMORY_BYTES = 256 * MIB
# Stands in for the size of a string or another object, which is unknown until it is read.
_OBJECT_BYTES = 64


@dataclasses.dataclass(frozen=True)
class Block:
    """Rows that are cheap to read together.

    Attributes:
        rows: How many rows it gives.
        nbytes: About how much memory they take.
        read: Yields the leaves one by one, so that each can be dropped once it is rearranged. It
            gets a dict that lasts as long as the run, in which to leave streams for later blocks.
        pick: Returns which of the rows that `read` yields are meant, if not all.
        part: The same for the blocks of one argument of `concatenate`.
        file: The same for the blocks of one file in a part.
        continues: Whether it is only cheap to read right after the block before it.
    """

    rows: int
    nbytes: int
    read: Callable[[dict], Iterator[np.ndarray]]
    pick: Callable[[], np.ndarray] | None = None
    part: tuple[int, ...] = ()
    file: Hashable = None
    continues: bool = False

    def select(self, rows: int, pick: Callable[[], np.ndarray]) -> "Block":
        """Returns a block of the `rows` rows that `pick` chooses from this one."""
        outer = self.pick
        return dataclasses.replace(
            self,
            rows=rows,
            nbytes=self.nbytes * rows // self.rows,
            pick=pick if outer is None else lambda: outer()[pick()],
        )


class Source(abc.ABC):
    """Rows that a `DataLoader` can read. Indexing gives a row, or a batch for a slice or array."""

    # Whether its rows come from code of the user's, of unknown cost and thread safety.
    opaque = False
    # The decoded size of whatever in it is only cheap to read in blocks.
    block_bytes = 0

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, rows: np.ndarray) -> Any:
        """Returns a pytree of new arrays that hold these rows, which must be in range."""

    @cached_property
    def like(self) -> Any:
        """A batch of no rows, which shows the structure, shapes and dtypes."""
        return self.read(np.zeros(0, np.int64))

    @cached_property
    def row_bytes(self) -> int:
        """About how much memory a row takes."""
        return row_bytes(jax.tree.leaves(self.like))

    def blocks(self) -> list[Block]:
        """Returns all rows in order, as blocks of which none is empty."""
        return self.even_blocks(max(MIB // self.row_bytes, len(self) >> 14, 1))

    def even_blocks(self, rows: int) -> list[Block]:
        """Cuts the source into blocks of so many rows."""
        spans = [(start, min(start + rows, len(self))) for start in range(0, len(self), rows)]
        return [
            Block(stop - start, (stop - start) * self.row_bytes, partial(self.span, start, stop))
            for start, stop in spans
        ]

    def span(self, start: int, stop: int, streams: dict) -> Iterator[np.ndarray]:
        """Yields the leaves of consecutive rows."""
        yield from jax.tree.leaves(self.read(np.arange(start, stop)))

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> Any:
        if isinstance(index, slice):
            return self.read(np.arange(*index.indices(len(self))))
        rows = np.asarray(index)
        if rows.ndim > 1 or (rows.size and rows.dtype.kind not in "iu"):
            raise TypeError(f"Expected an integer, a slice or a list of integers, got {index!r}.")
        outside = rows[(rows < -len(self)) | (rows >= len(self))]
        if outside.size:
            raise IndexError(f"Row {outside[0]} is out of range for {len(self):,} rows.")
        batch = self.read(rows.astype(np.int64).reshape(-1) % max(len(self), 1))
        return batch if rows.ndim else jax.tree.map(operator.itemgetter(0), batch)

    def __repr__(self) -> str:
        rows = f"{len(self):,} rows"
        return f"<{rows}>" if self.opaque else f"<{rows} of {describe(self.like)}>"


def row_bytes(leaves: Sequence[Any]) -> int:
    """Returns about how much memory one row of these arrays takes."""
    sizes = (
        math.prod(x.shape[1:]) * (_OBJECT_BYTES if x.dtype.hasobject else x.dtype.itemsize)
        for x in leaves
    )
    return max(sum(sizes), 1)


class _Unquoted(str):
    __repr__ = str.__str__


def describe(batch: Any) -> str:
    """Writes one row of a batch as in `{'x': float32[28, 28], 'y': int64}`."""
    return repr(jax.tree.map(lambda x: _Unquoted(f"{x.dtype.name}{[*x.shape[1:]] or ''}"), batch))


def leaf_name(root: str, tree: Any, index: int) -> str:
    """Names a leaf as in `source['label']`."""
    return root + jax.tree_util.keystr(jax.tree.leaves_with_path(tree)[index][0])
