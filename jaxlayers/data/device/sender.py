"""The prefetcher's thread, which keeps a queue of batches that are already on their devices.

Waking a thread costs more than sending a small batch, so the queue has two watermarks. With room
for 64 batches that arrive 8 at a time, the thread fills the queue beyond 56, sleeps until the
consumer has drained it to 32, and then fills it again.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

from jaxlayers.data.core.host_arrays import MIB
from jaxlayers.data.core.threads import Threads
from jaxlayers.data.core.trees import Batch
from jaxlayers.data.device.transfer import Transfer, explicit_transfers

Take: TypeAlias = Callable[[int], list[Batch]]

_AHEAD_BYTES = 4 * MIB
_MOST_AHEAD = 64


class Sender:
    """Keeps `ready` filled with batches on their devices."""

    def __init__(self, threads: Threads, take: Take, transfer: Transfer, size: int | None) -> None:
        self.ready: deque[Batch] = deque()
        self._error: BaseException | None = None
        self._threads = threads
        self._changed = threads.condition()
        self._size = size
        # The most batches to hold ready. This is the user's `size`. If that is None, `_send` works
        # out a capacity from the bytes in a batch.
        self._capacity = size or 1
        # With more than `_high` batches ready, the thread sleeps until only `_low` are left.
        self._high = self._low = self._capacity - 1
        self._asleep = False
        self._started_at = time.perf_counter()
        # How long the first batch took to reach its device, or 0 until it has.
        self.startup_seconds = 0.0
        threads.start("prefetch", lambda: self._run(take, transfer))

    def _run(self, take: Take, transfer: Transfer) -> None:
        try:
            with explicit_transfers():
                while (room := self._room()) and self._send(take(room), transfer):
                    pass
        except BaseException as error:
            if not self._threads.stopped:
                self._error = error
        # No more batches will be sent. If they came from a `DataLoader`, its worker threads also
        # belong to `_threads`, so this ends them too.
        self._threads.stop()

    def _room(self) -> int:
        """Waits until more batches are needed, and returns how many fit, or 0 once stopped."""
        with self._threads.lock:
            if len(self.ready) > self._high:
                # `_asleep` must be set before the loop below tests the queue's length, because
                # `pop` reads the flag without the lock. If it were set after the test, `pop` could
                # drain the queue in between and never wake this thread.
                self._asleep = True
                while len(self.ready) > self._low and not self._threads.stopped:
                    self._changed.wait()
                self._asleep = False
            return 0 if self._threads.stopped else self._capacity - len(self.ready)

    def _send(self, batches: list[Batch], transfer: Transfer) -> bool:
        """Puts `batches` on their devices and into `ready`. Returns whether more may follow."""
        for sent, nbytes in transfer(batches):
            self.startup_seconds = self.startup_seconds or time.perf_counter() - self._started_at
            with self._threads.lock:
                if self._threads.stopped:
                    return False
                self.ready.extend(sent)
                if self._size is None and self._threads.live_input:
                    # The batches come from a `RebatchingQueue`, whose rows should reach training
                    # while they are recent. So only one batch is held ahead.
                    self._capacity, self._high, self._low = 1, 0, 0
                elif self._size is None:
                    self._capacity = min(max(_AHEAD_BYTES // max(nbytes, 1), 2), _MOST_AHEAD)
                    # The thread sleeps until the queue is half empty, since waking it for each
                    # small batch would cost more than sending the batch.
                    self._low = self._capacity // 2
                    self._high = max(self._capacity - len(batches), self._low)
        with self._threads.lock:
            self._changed.notify_all()
        return bool(batches)

    def wait(self) -> None:
        """Waits until a batch is ready. If none will come, raises whatever ended the source."""
        with self._threads.lock:
            # Ctrl-C may have interrupted `pop` before it woke the thread, so wake the thread here.
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.ready or self._threads.stopped)
            if self.ready:
                return
            error, self._error = self._error, None
        try:
            raise StopIteration if error is None else error
        finally:
            # The error's traceback refers to this frame. Deleting the variable avoids the reference
            # cycle error -> frame -> error.
            del error

    def pop(self) -> None:
        """Removes the first ready batch, and wakes the sending thread if the queue has run low."""
        self.ready.popleft()
        if self._asleep and len(self.ready) <= self._low:
            with self._threads.lock:
                self._changed.notify_all()
                self._asleep = len(self.ready) > self._low

    def discard(self) -> None:
        """Stops the prefetching thread, and drops the batches that wait on their devices."""
        with self._threads.lock:
            self._threads.stop()
            self.ready.clear()
            self._error = None
