"""What the loader asks of every source, beyond the `read` that users implement."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import jax
import numpy as np

from jaxlayers.data.core.host_arrays import MIB, put
from jaxlayers.data.core.row_lists import unstack
from jaxlayers.data.core.trees import Batch, Row, describe, row_bytes
from jaxlayers.data.order.blocks import Extent
from jaxlayers.data.sources.source import Source

# A source that takes no more than this once decoded is kept in memory, and shuffled like an array.
IN_MEMORY_BYTES = 256 * MIB

# The least and the greatest value of some columns, by name.
Ranges = dict[str, tuple[float | str | bytes, float | str | bytes]]


@dataclasses.dataclass(frozen=True)
class Block(Extent):
    """Rows that are cheap to read together. Its functions must pickle, so none is a closure.

    Attributes:
        read: Yields the leaves one by one, so that each can be dropped once it is rearranged. It
            gets a dict that lasts as long as the run, in which to leave streams for later blocks.
        pick: Returns which of the rows that `read` yields are meant, if not all.
        ranges: Returns those of its columns that hold few values, where metadata tells them.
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
    """A source with all that the loader asks of one. Every source of this package extends it."""

    # Whether its rows come from code of the user's, of unknown cost and thread safety.
    opaque = False
    # The decoded size of whatever in it is only cheap to read in blocks.
    block_bytes = 0
    # Whether each epoch holds other rows, so that only a loader can make sense of it.
    changes_by_epoch = False

    def read_rows(self, rows: np.ndarray) -> list[Row]:
        """Returns these rows one by one, for `row_transform` and `collate`. They may be ragged."""
        return unstack(self.read(rows))

    def read_into(
        self, results: list[np.ndarray], places: np.ndarray, rows: np.ndarray, blank: bool
    ) -> None:
        """Writes the leaves of these rows to `places`. If `blank`, it may spoil the others."""
        for result, leaf in zip(results, jax.tree.leaves(self.read(rows)), strict=True):
            put(result, places, leaf)

    @property
    def runs_user_code(self) -> bool:
        """Whether reading it is work that a process should take on, which then needs a copy."""
        return self.opaque

    @cached_property
    def like(self) -> Batch:
        """A batch of no rows, which shows the structure, shapes and dtypes."""
        # It asks for a row, since an empty list would show no type.
        return jax.tree.map(lambda leaf: leaf[:0], self.read(np.arange(min(len(self), 1))))

    @cached_property
    def row_bytes(self) -> int:
        """About how much memory a row takes."""
        return row_bytes(jax.tree.leaves(self.like))

    @property
    def in_blocks(self) -> bool:
        """Whether it is too large to read row by row."""
        return self.block_bytes > IN_MEMORY_BYTES

    def earlier(self) -> "Loadable":
        """Returns the same rows in the blocks and sizes that the first release gave them.

        The order depends on those, so a state of that release resumes on what this returns.
        """
        return self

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

    def __repr__(self) -> str:
        rows = f"{len(self):,} rows"
        return f"<{rows}>" if self.opaque else f"<{rows} of {describe(self.like)}>"


class Custom(Loadable):
    """Wraps a user's subclass of `Source`, whose attributes then cannot clash with the loader's."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    @property
    def runs_user_code(self) -> bool:
        """Always true, since the user wrote `read`."""
        return True

    def read(self, rows: np.ndarray) -> Batch:
        """Calls the user's `read`."""
        return self._source.read(rows)


class View(Loadable):
    """Some rows of another source, which are read as that one is: in blocks or by row.

    Args:
        whole: The other source.
        length: How many of its rows this has.
        at: Returns where some of them lie in the whole.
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
        """Whether the whole does."""
        return self._whole.runs_user_code

    @cached_property
    def like(self) -> Batch:
        """That of the whole."""
        return self._whole.like

    def read(self, rows: np.ndarray) -> Batch:
        """Has the whole read these rows."""
        return self._whole.read(self._at(rows))

    def read_rows(self, rows: np.ndarray) -> list[Row]:
        """As `read`, but as a list."""
        return self._whole.read_rows(self._at(rows))

    def read_into(
        self, results: list[np.ndarray], places: np.ndarray, rows: np.ndarray, blank: bool
    ) -> None:
        """As `read`, but into `results`."""
        self._whole.read_into(results, places, self._at(rows), blank)
