"""Changes the size of an iterable's batches, with no threads.

Rows are copied from the input batches into a `RowBuffer` until it holds one output batch. For
example, input batches of 5 and 2 rows with `batch_size=3` give batches of 3, 3 and 1. A state saved
after the first output batch holds two things: the source's state before the batch of 5, and the
number of that batch's rows that are used, 3. Resuming reads that batch again and skips 3 rows.
"""

from collections.abc import Iterable

import numpy as np

from jaxlayers.data.core import checks
from jaxlayers.data.core.checks import LastBatch
from jaxlayers.data.core.padding import with_mask
from jaxlayers.data.core.stream import NO_STATE, State, Stream, saved, snapshot
from jaxlayers.data.core.threads import Stopped
from jaxlayers.data.core.trees import Batch
from jaxlayers.data.streams.row_buffer import RowBuffer
from jaxlayers.data.streams.stage import Stage


def rebatch(
    iterable: Iterable[Batch], batch_size: int, *, last_batch: LastBatch = "keep"
) -> Stream:
    """Regroups batches of any sizes into batches of one size.

    The stream reads no further ahead than the next batch needs. If `iterable` raises an exception,
    the rows that came before the exception are handed out first.

    Args:
        iterable: Pytrees of arrays, which are split along axis 0, or pandas, polars or Arrow
            tables, which become dicts of columns, as in a `DataLoader`. The first row fixes
            structure, shapes and dtypes. For an iterable of single examples, use `batch`.
        batch_size: The number of rows in each output batch. If `iterable` is one shard of a stream,
            it is the number for that shard alone.
        last_batch: What becomes of the rows left at the end. `"keep"`: a short batch. `"drop"`:
            nothing. `"pad"`: they are repeated to a full batch, and every batch comes as
            `(batch, mask)`, with the mask false on the padding.

    Returns:
        A `Stream` of NumPy pytrees, which share no memory with the input. It can be saved if the
        iterator of `iterable` can.

    Examples:
        >>> import numpy as np
        >>> import jaxlayers as jl
        >>> print(*jl.rebatch([np.arange(5), np.arange(5, 7)], 3))
        [0 1 2] [3 4 5] [6]
    """
    batch_size = checks.integer("batch_size", batch_size, 1)
    checks.last_batch(last_batch, batch_size)
    return _Rebatch(iterable, batch_size, last_batch)


class _Rebatch(Stage):
    """The stream that `rebatch` returns.

    It collects only as many rows as the next output batch needs. So between two batches, the only
    rows held are the unused rows of one input batch. The state is the source's state before that
    input batch, and the number of its rows that are used.
    """

    def __init__(self, batches: Iterable[Batch], size: int, last_batch: LastBatch) -> None:
        super().__init__(batches)
        if self._source.lists_rows:
            raise TypeError(
                "rebatch splits arrays along their first axis, but a loader with collate=list "
                "gives lists of rows. Use pack, collate=jl.pad_to(n), or the loader's batch_size."
            )
        self._size, self._last_batch = size, last_batch
        self._shards = self.shard[1] if self.shard else 1
        self._start(0, 0)

    def _start(self, used: int, rows: int) -> None:
        self._buffer = RowBuffer()
        # The current input batch: its arrays, its length, how many of its rows are used, and the
        # source's states before and after it.
        self._leaves: list[np.ndarray] = []
        self._rows = self._used = 0
        self._before = self._after = snapshot(self._source)
        # If a restored state lies inside an input batch, this holds how many rows of that batch to
        # skip, and the length that the batch must have when it is read again.
        self._resumed = (used, rows) if used else None
        self._position = (self._before, used, rows)
        self._unopened: list[Batch] = []
        # The source's StopIteration or error, which is raised after the rows that came before it.
        self._end: Exception | None = None

    def _read(self) -> None:
        """Makes the source's next batch the current input batch."""
        # The batch is stored before it is converted, so that Ctrl-C during a slow conversion, such
        # as a copy from a device, does not lose it.
        self._unopened = self._unopened or [next(self._source)]
        arrival = self._buffer.open_batch(self._unopened[0])
        used, rows = self._resumed or (0, arrival.rows)
        if arrival.rows != rows:
            raise ValueError(
                f"The state was saved within a batch of {rows:,} rows, but that batch now has "
                f"{arrival.rows:,}. If the shards' batches differ in size, save each one's state."
            )
        leaves = self._buffer.admit(arrival) if rows else []
        after = NO_STATE if self._after is NO_STATE else snapshot(self._source)
        self._before, self._after, self._resumed = self._after, after, None
        self._leaves, self._rows, self._used, self._unopened = leaves, rows, used, []

    def _make(self) -> Batch:
        buffer, size = self._buffer, self._size
        while buffer.rows < size and self._end is None:
            if rows := min(self._rows - self._used, size - buffer.rows):
                buffer.push(self._leaves, self._used, rows, size)
                self._used += rows
                continue
            try:
                self._read()
            except Stopped:
                raise
            except Exception as error:
                self._end = error
        rows = buffer.rows
        if rows < size and (not rows or self._last_batch == "drop" or self._closed):
            try:
                raise StopIteration if self._end is None else self._end
            finally:
                # The stored error is dropped, because its traceback refers to `self`, and keeping
                # it would make a reference cycle.
                self._end = None
        batch = buffer.pop(rows)
        within = self._used < self._rows
        self._position = (self._before, self._used, self._rows) if within else (self._after, 0, 0)
        return with_mask(batch, rows, size) if self._last_batch == "pad" else batch

    def get_state(self) -> State:
        """Returns the state from which to resume after the last batch handed out."""
        source, used, rows = self._position
        return {
            "version": checks.STATE_VERSION,
            "source": saved(self._source, source),
            "rows_used": used,
            "rows": rows,
            "shards": self._shards,
        }

    def set_state(self, state: State) -> None:
        """Resumes from a saved state. An input batch that was partly used is read again."""
        checks.state(state, set(self.get_state()), "rebatch")
        rows = checks.integer("The state's rows", state["rows"], 0)
        used = checks.integer("The state's rows_used", state["rows_used"], 0, rows)
        if used:
            checks.same_settings(state, {"shards": self._shards}, "rebatch")
        with self._next_lock:
            self._source.set_state(state["source"])
            self._start(used, rows)
            self._reopen()

    def __repr__(self) -> str:
        return self._describe(f"rebatch: {self._size:,} rows at a time")
