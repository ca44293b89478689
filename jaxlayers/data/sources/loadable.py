"""`Loadable`: what the loader needs from a source, beyond the public interface of `Source`.

A source is read in one of two ways. If any row is as cheap as any other, the loader shuffles row
numbers and calls `read`. If the source is large and rows are only cheap together, as in the row
groups of a Parquet file, the loader asks for its `blocks` and shuffles those.

A subclass must define `__len__` and `read`. To be read in blocks, it also sets `block_bytes` and
overrides `blocks`. Everything else has a default.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import jax
import numpy as np

from jaxlayers.data.core.host_arrays import MIB, put
from jaxlayers.data.core.row_lists import unstack
from jaxlayers.data.core.trees import Batch, Row, describe, row_bytes
from jaxlayers.data.order.blocks import BlockInfo
from jaxlayers.data.order.versions import OrderVersion
from jaxlayers.data.sources.source import Source

# A source that takes no more than this once decoded is kept in memory, and shuffled like an array.
IN_MEMORY_BYTES = 256 * MIB

# The least and the greatest value of some columns, by name.
Ranges = dict[str, tuple[float | str | bytes, float | str | bytes]]


@dataclasses.dataclass(frozen=True)
class Block(BlockInfo):
    """Rows that are cheap to read together. Its functions must pickle, so none is a closure.

    Attributes:
        read: Yields the block's leaves one by one, so that the caller can free each before the next
            is decoded. Its argument is a dict that lasts as long as the iterator, in which it may
            leave an open stream for the next block of the same file.
        pick: Returns the indices of the block's rows among those that `read` yields. None means
            all of them. A split or a subset uses this to share the blocks of the whole source.
        ranges: Returns the least and greatest value of each column that may be a class label, as
            far as the file's metadata tells. The warning about sorted files uses them.
    """

    read: Callable[[dict], Iterator[np.ndarray]]
    pick: Callable[[], np.ndarray] | None = None
    ranges: Callable[[], Ranges] = dict

    def select(self, rows: int, pick: Callable[[], np.ndarray]) -> "Block":
        """Returns a block of the `rows` rows that `pick` chooses from this one."""
        return dataclasses.replace(
            self,
            rows=rows,
            nbytes=self.nbytes * rows // self.rows,
            pick=pick if self.pick is None else partial(_pick_within, self.pick, pick),
        )


def _pick_within(outer: Callable[[], np.ndarray], inner: Callable[[], np.ndarray]) -> np.ndarray:
    return outer()[inner()]


class Loadable(Source):
    """The internal base class of every source in this package.

    Attributes:
        opaque: Whether rows come one at a time from a dataset or a list. Such rows may differ in
            shape, take any time to read, and be unsafe to read from two threads at once.
        block_bytes: The decoded size of the part of the source that is only cheap in blocks.
        changes_by_epoch: Whether each epoch holds other rows, as in a mix. Such a source cannot be
            split or concatenated.
    """

    opaque = False
    block_bytes = 0
    changes_by_epoch = False

    def read_rows(self, rows: np.ndarray) -> list[Row]:
        """Returns these rows as a list, for `row_transform` and `collate`. They may be ragged."""
        return unstack(self.read(rows))

    def read_into(
        self, results: list[np.ndarray], places: np.ndarray, rows: np.ndarray, is_first: bool
    ) -> None:
        """Writes these rows into `results[leaf][places]`, as one source of a mix's batch.

        If `is_first`, no other source has written yet, so it may overwrite the other places too.
        """
        for result, leaf in zip(results, jax.tree.leaves(self.read(rows)), strict=True):
            put(result, places, leaf)

    @property
    def runs_user_code(self) -> bool:
        """Whether reading calls the user's code. If so, worker processes get a copy and read it."""
        return self.opaque

    @cached_property
    def like(self) -> Batch:
        """A batch of no rows, which shows the structure, shapes and dtypes."""
        # One row is read, because a user's `read` may not get the dtypes right for no rows.
        return jax.tree.map(lambda leaf: leaf[:0], self.read(np.arange(min(len(self), 1))))

    @cached_property
    def row_bytes(self) -> int:
        """About how much memory a row takes."""
        return row_bytes(jax.tree.leaves(self.like))

    @property
    def in_blocks(self) -> bool:
        """Whether the source is too large to keep in memory, and too slow to read by row."""
        return self.block_bytes > IN_MEMORY_BYTES

    @property
    def selection(self) -> str:
        """Names the splits and subsets that chose these rows, or is empty if there were none.

        A state stores it, so that a run cannot resume on other rows of the same number.
        """
        return ""

    @property
    def categories(self) -> dict[str, list]:
        """For each column that holds the codes of categories, the value of each code."""
        return {}

    def check_length(self) -> None:
        """Raises if the user's dataset has grown or shrunk since the source was made."""

    def earlier(self, version: OrderVersion) -> "Loadable":
        """Returns the same rows, with the blocks and sizes that an older `OrderVersion` assumes.

        The shuffled order depends on the blocks, so a state of that version needs them to resume.
        """
        return self

    def blocks(self) -> list[Block]:
        """Returns all rows in their stored order, as blocks of which none is empty."""
        return self.even_blocks(max(MIB // self.row_bytes, len(self) >> 14, 1))

    def even_blocks(self, rows: int) -> list[Block]:
        """Cuts the source into blocks of `rows` rows, which `read_range` reads."""
        spans = [(start, min(start + rows, len(self))) for start in range(0, len(self), rows)]
        read = self.read_range
        return [
            Block(stop - start, (stop - start) * self.row_bytes, partial(read, start, stop))
            for start, stop in spans
        ]

    def read_range(self, start: int, stop: int, streams: dict) -> Iterator[np.ndarray]:
        """Yields the leaves of consecutive rows."""
        yield from jax.tree.leaves(self.read(np.arange(start, stop)))

    def __repr__(self) -> str:
        rows = f"{len(self):,} rows"
        return (
            f"<{rows}>"
            if self.opaque or self.runs_user_code
            else f"<{rows} of {describe(self.like)}>"
        )


def name_of_rows(rows: np.ndarray) -> str:
    """Returns the `selection` of a subset: a digest of its row numbers."""
    rows = np.ascontiguousarray(rows, rows.dtype.newbyteorder("<"))
    return f"subset {hashlib.blake2b(rows.data, digest_size=8).hexdigest()}"


def check_same_length(dataset: object, before: int, now: int) -> None:
    """Raises if a user's dataset no longer has the length that it had."""
    if now != before:
        raise ValueError(
            f"The {type(dataset).__name__} had {before:,} rows when it was given, but has {now:,} "
            "now. The order of an epoch depends on the number of rows, so make a new loader, and "
            "call set_epoch on it to go on."
        )


class Custom(Loadable):
    """Wraps a user's subclass of `Source`, so that no attribute name clashes with `Loadable`."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._length = len(source)

    def __len__(self) -> int:
        return self._length

    @property
    def runs_user_code(self) -> bool:
        """Always true, since the user wrote `read`."""
        return True

    def check_length(self) -> None:
        """Raises if the user's source has grown or shrunk."""
        check_same_length(self._source, self._length, len(self._source))

    def read(self, rows: np.ndarray) -> Batch:
        """Calls the user's `read`."""
        return self._source.read(rows)


class View(Loadable):
    """Some rows of another source. It is read as that source is: in blocks or by row.

    Args:
        whole: The other source.
        length: The number of rows in the view.
        at: Maps row numbers in the view to row numbers in `whole`.
    """

    def __init__(
        self, whole: Loadable, length: int, at: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self._whole, self._length, self._at = whole, length, at
        self.opaque, self.block_bytes = whole.opaque, whole.block_bytes

    def __len__(self) -> int:
        return self._length

    @property
    def runs_user_code(self) -> bool:
        """Whether reading the whole source calls the user's code."""
        return self._whole.runs_user_code

    @cached_property
    def like(self) -> Batch:
        """The whole source's batch of no rows."""
        return self._whole.like

    @property
    def categories(self) -> dict[str, list]:
        """The whole source's categories."""
        return self._whole.categories

    def _selection_within_whole(self, name: str) -> str:
        """Returns `name`, followed by the splits and subsets that the whole source comes from."""
        return f"{name} of {self._whole.selection}" if self._whole.selection else name

    def read(self, rows: np.ndarray) -> Batch:
        """Reads these rows from the whole source."""
        return self._whole.read(self._at(rows))

    def read_rows(self, rows: np.ndarray) -> list[Row]:
        """Reads these rows from the whole source, as a list."""
        return self._whole.read_rows(self._at(rows))

    def read_into(
        self, results: list[np.ndarray], places: np.ndarray, rows: np.ndarray, is_first: bool
    ) -> None:
        """Reads these rows from the whole source into `results`."""
        self._whole.read_into(results, places, self._at(rows), is_first)
