"""A bounded queue of rows between threads, after Caffe2's RebatchingQueue.

The rows lie in a `RowBuffer`, guarded by one lock. Producers wait for free places and consumers for
rows, each on a condition variable of its own. For example, with a capacity of 4, `enqueue_many` of
6 rows copies in four and waits. A `dequeue(3)` takes three and wakes the producer, which adds its
last two.
"""

import math
import threading
import time
from types import TracebackType
from typing import NoReturn

from jaxlayers.data.core import checks, host_arrays
from jaxlayers.data.core.checks import LastBatch
from jaxlayers.data.core.padding import with_mask
from jaxlayers.data.core.stream import NotResumable, State, Stream
from jaxlayers.data.core.threads import (
    LostLock,
    note_live_input,
    register_for_forks,
    wait_unless_stopped,
)
from jaxlayers.data.core.trees import Batch, Row
from jaxlayers.data.streams.row_buffer import Arrival, RowBuffer

_OTHER_PROCESSES = (
    "Have the other process put its rows in a multiprocessing.Queue, and a thread of the queue's "
    "own process pass them on to enqueue_many."
)


class QueueClosed(Exception):
    """Raised to a producer of a closed `RebatchingQueue`, and to a consumer once it is drained.

    Attributes:
        enqueued: The number of rows that the failed call put in the queue.

    Examples:
        >>> import jaxlayers as jl
        >>> queue = jl.RebatchingQueue(4)
        >>> queue.close()
        >>> try:
        ...     queue.dequeue(2)
        ... except jl.QueueClosed as error:
        ...     print(error)
        The queue is closed and has no rows left.
    """

    enqueued: int = 0


class RebatchingQueue:
    """A thread-safe queue of rows, which are added and removed in batches of any sizes.

    Rows are pytrees. They are copied on the way in, and leave first in, first out, as NumPy arrays.
    A time-out, a `close` or Ctrl-C during a wait loses no row and repeats none.

    Args:
        capacity: The number of queued rows at which producers wait. Once a `dequeue(n)` with a
            larger `n` has had to wait, the queue accepts up to `n` rows until a dequeue succeeds.
        example_like: One row, of arrays or `jax.ShapeDtypeStruct`s, that fixes the structure,
            shapes and dtypes of all rows. By default, the first row enqueued fixes them.

    Examples:
        >>> import numpy as np
        >>> import jaxlayers as jl
        >>> queue = jl.RebatchingQueue(8)
        >>> queue.enqueue_many({"reward": np.arange(4.0)})
        >>> queue.enqueue({"reward": 4.0})
        >>> queue.close()
        >>> queue
        <RebatchingQueue: 5 of 8 rows of {'reward': float64[]}, closed>
        >>> list(queue.batches(3))
        [{'reward': array([0., 1., 2.])}, {'reward': array([3., 4.])}]
    """

    def __init__(self, capacity: int, *, example_like: Row = None) -> None:
        self._capacity = checks.integer("capacity", capacity, 1)
        # The most rows that the queue may hold. This is the capacity, except that a `dequeue(n)`
        # that waits for more rows than the capacity raises it to `n`.
        self._limit = self._capacity
        self._buffer = RowBuffer(example_like)
        # `host_arrays` recycles the memory of dropped batches for new batches, but only while some
        # object holds its pool of spare memory. This attribute exists only to hold the pool.
        self._spare_memory = host_arrays.spare_memory()
        self._closed = False
        self._error: BaseException | None = None
        self._traceback: TracebackType | None = None
        # The lock is reentrant, so that a signal handler can call `close` without a deadlock, even
        # if it interrupts a thread that holds the lock.
        self._lock = threading.RLock()
        self._room = _Signal(self._lock)
        self._rows = _Signal(self._lock)
        register_for_forks(self)

    @property
    def capacity(self) -> int:
        """The number of rows at which producers wait."""
        return self._capacity

    @property
    def closed(self) -> bool:
        """Whether `close` was called. Rows may remain."""
        return self._closed

    def __len__(self) -> int:
        return self._buffer.rows

    def __repr__(self) -> str:
        row = self._buffer.describe()
        state = "closed" if self._closed else "open"
        return (
            f"<RebatchingQueue: {len(self):,} of {self._capacity:,} rows"
            f"{f' of {row}' if row else ''}, {state}"
            f"{'' if self._error is None else f' by {self._error!r}'}>"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A RebatchingQueue joins the threads of one process, so it cannot be pickled or "
            f"copied. {_OTHER_PROCESSES}"
        )

    def enqueue(self, example: Row, timeout: float | None = None) -> None:
        """Adds one row, waiting for room.

        Args:
            example: A pytree of arrays. A Python number takes its leaf's dtype, if it fits.
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            QueueClosed: If the queue is closed.
            TimeoutError: If there was no room in time.
        """
        self._put(self._buffer.open_example(example), timeout)

    def enqueue_many(self, batch: Batch, timeout: float | None = None) -> None:
        """Adds a batch's rows in order, as room appears. The batch may exceed the capacity.

        If the call has to wait for room, other producers' rows may come between the batch's rows. A
        `QueueClosed`, `TimeoutError` or `KeyboardInterrupt` from this call has the attribute
        `enqueued`, the number of rows that went in.

        Args:
            batch: A pytree of arrays with one length along axis 0, or a pandas, polars or Arrow
                table, which becomes a dict of columns.
            timeout: The most seconds to wait in all, or None for no limit.

        Raises:
            QueueClosed: If the queue closed before the last row was in.
            TimeoutError: If there was no room for the last row in time.
        """
        self._put(self._buffer.open_batch(batch), timeout)

    def dequeue(self, n: int, timeout: float | None = None) -> Batch:
        """Removes the oldest `n` rows and returns them stacked. A closed queue may give fewer.

        Args:
            n: The number of rows. It may exceed the capacity.
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            QueueClosed: If the queue is closed and empty. If it was closed with `close(error)`,
                `error` is raised instead.
            TimeoutError: If too few rows came in time. They stay in the queue.
        """
        batch, rows = self._take(checks.integer("n", n, 1), timeout)
        if not rows:
            raise QueueClosed("The queue is closed and has no rows left.")
        return batch

    def batches(
        self, n: int, last_batch: LastBatch = "keep", timeout: float | None = None
    ) -> Stream:
        """Returns an iterator of batches that ends when the queue is closed and drained.

        After `close(error)` it ends by raising that error.

        Args:
            n: The number of rows in a batch.
            last_batch: What becomes of the rows left at the end. `"keep"`: a short batch.
                `"drop"`: nothing. `"pad"`: they are repeated to a full batch, and every batch comes
                as `(batch, mask)`, with the mask false on the padding.
            timeout: The most seconds to wait for each batch, or None for no limit. After that,
                `next` raises `TimeoutError`. The rows stay queued, and `next` may be called again.
        """
        n = checks.integer("n", n, 1)
        checks.last_batch(last_batch, n)
        _check_timeout(timeout)
        return _Batches(self, n, last_batch, timeout)

    def close(self, error: BaseException | None = None) -> None:
        """Refuses further rows, and lets consumers drain the queue. Later calls do nothing.

        Args:
            error: An exception to raise in consumers after the last row, in place of `QueueClosed`.
        """
        if error is not None and not isinstance(error, BaseException):
            raise TypeError(f"error must be an exception instance or None, got {error!r}.")
        with self._lock:
            if not self._closed:
                self._error, self._traceback = error, getattr(error, "__traceback__", None)
                self._closed = True
            self._room.offer(math.inf)
            self._rows.offer(math.inf)

    def _reset_after_fork(self) -> None:
        self._lock = LostLock(  # type: ignore[assignment]
            "This queue joins the threads of the parent process, and a forked child has only a "
            f"copy. {_OTHER_PROCESSES}"
        )

    def _put(self, block: Arrival, timeout: float | None) -> None:
        deadline = _deadline(timeout)
        buffer = self._buffer
        done = 0
        try:
            with self._lock:
                leaves = buffer.admit(block) if block.rows and not self._closed else []
                while not self._closed:
                    rows = min(block.rows - done, self._limit - buffer.rows)
                    if rows > 0:
                        buffer.push(leaves, done, rows, self._limit)
                        done += rows
                        self._rows.offer(buffer.rows)
                    if done == block.rows:
                        return
                    # Waking a thread costs more than copying a few rows. So the producer does not
                    # wake for every free row, but once half the queue is free or its rows all fit.
                    worthwhile = min(block.rows - done, (self._capacity + 1) // 2)
                    if not self._room.wait(worthwhile, deadline):
                        raise TimeoutError(
                            f"The queue stayed full for {timeout} s; {done:,} of {block.rows:,} "
                            "rows went in."
                        )
                raise QueueClosed(
                    f"The queue is closed; {done:,} of {block.rows:,} rows went in."
                ) from self._error
        except (QueueClosed, TimeoutError, KeyboardInterrupt) as error:
            error.enqueued = done  # type: ignore[union-attr]
            raise

    def _take(self, n: int, timeout: float | None) -> tuple[Batch, int]:
        """Returns a batch and its length. The length is 0 if the queue is closed and empty."""
        note_live_input()
        deadline = _deadline(timeout)
        buffer = self._buffer
        with self._lock:
            while buffer.rows < n and not self._closed:
                # If `n` is above the capacity, producers are allowed to fill the queue up to `n`
                # rows. That limit stays after a time-out. Otherwise a consumer that polls with
                # short time-outs could never gather more rows than the capacity.
                self._limit = max(self._limit, n)
                self._room.offer(math.inf)
                if not self._rows.wait(n, deadline):
                    raise TimeoutError(
                        f"Only {buffer.rows:,} of {n:,} rows came in {timeout} s; they stay queued."
                    )
            rows = min(n, buffer.rows)
            if not rows:
                if self._error is not None:
                    raise self._error.with_traceback(self._traceback)
                return None, 0
            # `_limit`, the most rows that the queue may hold, may have been lifted above the
            # capacity for a large `n`. It is reset here, and waiting consumers are woken so that
            # they can lift it again if they need to. `pop` comes last, so that Ctrl-C during these
            # steps cannot lose rows that have already left the buffer.
            self._limit = self._capacity
            self._rows.offer(math.inf)
            self._room.offer(self._capacity - (buffer.rows - rows))
            return buffer.pop(rows), rows


class _Signal:
    """A condition variable that wakes its waiters only when one of them can proceed."""

    def __init__(self, lock: "threading.RLock") -> None:
        self._condition = threading.Condition(lock)
        self._least_needed = math.inf

    def wait(self, needed: int, deadline: float) -> bool:
        """Sleeps until `offer` wakes the waiters, or until `deadline`.

        `needed` is the number of queued rows that a consumer wants, or of rows that a producer
        wants room for. The caller must check again after waking. Returns False if the deadline had
        already passed.
        """
        seconds = deadline - time.monotonic()
        if seconds <= 0:
            return False
        self._least_needed = min(self._least_needed, needed)
        # This wait raises `Stopped` if the calling thread belongs to a prefetcher that has been
        # closed. Otherwise that thread would go on to take rows meant for the next consumer.
        wait_unless_stopped(self._condition, seconds)
        return True

    def offer(self, available: float) -> None:
        """Wakes all waiting threads if `available` is at least what one of them asked `wait` for.

        `available` counts the queued rows if the waiters are consumers, and the rows that would
        still fit if they are producers. `math.inf` wakes them whatever they asked for.
        """
        if available >= self._least_needed < math.inf:
            self._condition.notify_all()
            self._least_needed = math.inf


class _Batches(Stream):
    """The stream that `RebatchingQueue.batches` returns. Any number of threads may share it."""

    fresh = True

    def __init__(
        self, queue: RebatchingQueue, n: int, last_batch: LastBatch, timeout: float | None
    ) -> None:
        self._queue, self._n, self._last_batch, self._timeout = queue, n, last_batch, timeout
        self._closed = False

    def __repr__(self) -> str:
        closed = ", closed" * self._closed
        return f"<batches: {self._n:,} rows at a time{closed}, from {self._queue!r}>"

    def get_state(self) -> State:
        raise NotResumable("A queue gives each row once, so its position cannot be saved.")

    def set_state(self, state: State) -> None:
        self.get_state()

    def close(self) -> None:
        """Ends this iterator but not the queue. A `next` in progress is not interrupted."""
        self._closed = True

    def __next__(self) -> Batch:
        while not self._closed:
            try:
                batch, rows = self._queue._take(self._n, self._timeout)
            except StopIteration as error:
                # The queue was closed with `close(StopIteration())`. The error is converted,
                # because a `for` loop would take a StopIteration for the normal end of the data.
                raise RuntimeError("The queue was closed with a StopIteration.") from error
            if not rows:
                raise StopIteration
            if self._last_batch == "pad":
                return with_mask(batch, rows, self._n)
            if rows == self._n or self._last_batch == "keep":
                return batch
        raise StopIteration


def _check_timeout(timeout: float | None) -> None:
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be None or seconds, not negative; got {timeout}.")


def _deadline(timeout: float | None) -> float:
    _check_timeout(timeout)
    return math.inf if timeout is None else time.monotonic() + timeout
