"""`Loadable`: what the loader needs from a source, beyond the public interface of `Source`.

A source is read in one of two ways. If any row is as cheap as any other, the loader shuffles row
numbers and calls `read`. If the source is large and rows are only cheap together, as in the row
groups of a Parquet file, the loader asks for its `blocks` and shuffles those.

For example, Parquet files that decode to 100 MiB have a `block_bytes` below `IN_MEMORY_BYTES` (256
MiB), so they are kept in memory and read by row. Files that decode to 1 GiB are read in blocks.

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

# A source whose decoded size is at most this many bytes is kept in memory, and shuffled row by row
# like an array.
IN_MEMORY_BYTES = 256 * MIB

# The least and the greatest value of some columns, by name.
Ranges = dict[str, tuple[float | str | bytes, float | str | bytes]]


@dataclasses.dataclass(frozen=True)
class Block(BlockInfo):
    """Rows that are cheap to read together. A block must pickle, so no field may be a closure.

    Attributes:
        read: Yields the block's leaves one by one, so that the caller can free each before the next
            is decoded. Its argument is a dict that lasts as long as the loader's iterator. `read`
            may leave an open file reader in that dict, for the next block of the same file.
        pick: Returns the indices of the block's rows among the rows that `read` yields. None means
            all rows. A split or a subset sets `pick` to reuse the blocks of its underlying source.
        ranges: Returns the least and greatest value of each column that may be a class label, as
            far as the file's metadata tells. `loader/shuffle_warning.py` uses these ranges to warn
            that a file sorted by label will be shuffled poorly.
    """

    read: Callable[[dict], Iterator[np.ndarray]]
    pick: Callable[[], np.ndarray] | None = None
    ranges: Callable[[], Ranges] = dict

    def select(self, rows: int, pick: Callable[[], np.ndarray]) -> "Block":
        """Returns a block with only some of this block's rows.

        `pick()` gives the indices of those rows within this block, and `rows` is their number.
        """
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
        block_bytes: The decoded size of the source's data that is slow to read by row and should be
            read in blocks, such as Parquet row groups. It is 0 for arrays in memory.
        changes_by_epoch: Whether the set of rows differs from epoch to epoch, as in a mix. Such a
            source cannot be split or concatenated.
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
        """Writes these rows into a batch of a mix: leaf `i` goes to `results[i][places]`.

        `is_first` means that no other source of the mix has written to `results` yet. This method
        may then also overwrite the rows of `results` outside `places`, if that is faster.
        """
        for result, leaf in zip(results, jax.tree.leaves(self.read(rows)), strict=True):
            put(result, places, leaf)

    @property
    def runs_user_code(self) -> bool:
        """Whether reading a row calls the user's code.

        If so, a loader with worker processes sends them a copy of the source and has them read its
        rows, unless the source is read in blocks.
        """
        return self.opaque

    @cached_property
    def like(self) -> Batch:
        """A batch of no rows, which shows the structure, shapes and dtypes."""
        # One row is read and then sliced away, because a user's `read` may give the wrong dtypes
        # when it is asked for zero rows.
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
        """A string that identifies the splits and subsets that chose these rows, or "" for none.

        A loader's saved state includes this string, so that it cannot be resumed on a different
        split or subset that happens to have the same length.
        """
        return ""

    @property
    def categories(self) -> dict[str, list]:
        """For each column that holds the codes of categories, the value of each code."""
        return {}

    def check_length(self) -> None:
        """Raises if the user's dataset has grown or shrunk since the source was made."""

    def earlier(self, version: OrderVersion) -> "Loadable":
        """Returns the same source, cut into the blocks that an older `OrderVersion` used.

        The shuffled order depends on the blocks and their sizes. So a state that was saved under an
        older version can only be resumed with that version's blocks.
        """
        return self

    def blocks(self) -> list[Block]:
        """Returns all rows in their stored order, as blocks of which none is empty.

        By default a block holds about 1 MiB, or more if that would make over about 2**14 blocks.
        """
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
        """Reads the rows `[start, stop)` as one batch, and yields that pytree's arrays one by one.

        `streams` is a dict in which a block may keep a file open for the next (see `Block.read`).
        """
        yield from jax.tree.leaves(self.read(np.arange(start, stop)))

    def __repr__(self) -> str:
        rows = f"{len(self):,} rows"
        return (
            f"<{rows}>"
            if self.opaque or self.runs_user_code
            else f"<{rows} of {describe(self.like)}>"
        )


def name_of_rows(rows: np.ndarray) -> str:
    """Returns a string that identifies a subset in saved states: a hash of its row numbers."""
    rows = np.ascontiguousarray(rows, rows.dtype.newbyteorder("<"))
    return f"subset {hashlib.blake2b(rows.data, digest_size=8).hexdigest()}"


def check_same_length(dataset: object, before: int, now: int) -> None:
    """Raises if the length of a user's dataset has changed since it was made a source."""
    if now != before:
        raise ValueError(
            f"The {type(dataset).__name__} had {before:,} rows when it was given, but has {now:,} "
            "now. The order of an epoch depends on the number of rows, so make a new loader, and "
            "call set_epoch on it to go on."
        )


class Custom(Loadable):
    """Makes a `Loadable` of a user's subclass of `Source`.

    The user's class does not inherit from `Loadable`, so its attributes cannot accidentally
    override those of `Loadable`, such as `blocks`.
    """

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
    """A selection of another source's rows. It is read in blocks if that source is.

    Args:
        whole: The underlying source, from which the rows are selected.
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
        """Whether reading the underlying source calls the user's code."""
        return self._whole.runs_user_code

    @cached_property
    def like(self) -> Batch:
        """The underlying source's batch of zero rows, which shows the shapes and dtypes."""
        return self._whole.like

    @property
    def categories(self) -> dict[str, list]:
        """For each column of category codes in the underlying source, the value of each code."""
        return self._whole.categories

    def _selection_within_whole(self, name: str) -> str:
        """Returns `name`, followed by the splits and subsets that made the underlying source.

        For example, a subset of a split gives "subset 3fa9... of part 0 of split(...)".
        """
        return f"{name} of {self._whole.selection}" if self._whole.selection else name

    def read(self, rows: np.ndarray) -> Batch:
        """Maps the view's row numbers to the underlying source's, and reads them as a batch."""
        return self._whole.read(self._at(rows))

    def read_rows(self, rows: np.ndarray) -> list[Row]:
        """Maps the view's row numbers to the underlying source's, and reads them as a list."""
        return self._whole.read_rows(self._at(rows))

    def read_into(
        self, results: list[np.ndarray], places: np.ndarray, rows: np.ndarray, is_first: bool
    ) -> None:
        """Maps the view's row numbers to the underlying source's, and calls its `read_into`."""
        self._whole.read_into(results, places, self._at(rows), is_first)
