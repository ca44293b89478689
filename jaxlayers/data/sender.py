"""The prefetcher's thread, and the batches that it has sent ahead."""

from collections import deque
from typing import Any

from jaxlayers.data.feeds import Take
from jaxlayers.data.source import MIB
from jaxlayers.data.threads import Threads
from jaxlayers.data.transfer import Transfer

_AHEAD_BYTES = 4 * MIB
_MOST_AHEAD = 64


class Sender:
    """Keeps `ready` filled with pairs of a device batch and the source's state after it."""

    def __init__(self, threads: Threads, take: Take, transfer: Transfer, size: int | None) -> None:
        self.ready: deque[tuple[Any, Any]] = deque()
        self._error: BaseException | None = None
        self._threads = threads
        self._changed = threads.condition()
        self._size = size
        self._capacity = size or 2
        # The thread sleeps until no more than this many are left.
        self._low = self._capacity - 1
        self._asleep = self._awaited = False
        threads.start("prefetch", lambda: self._run(take, transfer))

    def _run(self, take: Take, transfer: Transfer) -> None:
        try:
            with transfer.settings():
                while (room := self._room()) and self._send(take(room), transfer):
                    pass
        except BaseException as error:
            if not self._threads.stopped:
                self._error = error
        self._threads.stop()  # A loader's workers have nothing more to do either.

    def _room(self) -> int:
        if len(self.ready) >= self._capacity:
            with self._threads.lock:
                self._asleep = True
                self._changed.wait_for(
                    lambda: len(self.ready) <= self._low or self._threads.stopped
                )
                self._asleep = False
        return 0 if self._threads.stopped else self._capacity - len(self.ready)

    def _send(self, batches: list[tuple[Any, Any]], transfer: Transfer) -> bool:
        nbytes = 0
        for batch, state in batches:
            if self._threads.stopped:
                return False
            batch, nbytes = transfer(batch)
            with self._threads.lock:
                if not self._threads.stopped:
                    self.ready.append((batch, state))
        if self._awaited:
            with self._threads.lock:
                self._changed.notify_all()
        if self._size is None:
            self._capacity = min(max(_AHEAD_BYTES // max(nbytes, 1), 2), _MOST_AHEAD)
            # Waking the thread for each small batch would cost more than sending it.
            self._low = self._capacity // 2
        return bool(batches)

    def wait(self) -> None:
        """Waits until a batch is ready or none will come."""
        with self._threads.lock:
            self._awaited = True
            self._changed.notify_all()  # In case an interrupt came between `pop` and its notice.
            self._changed.wait_for(lambda: self.ready or self._threads.stopped)
            self._awaited = False

    def first(self) -> tuple[Any, Any]:
        """Returns the first ready pair. If there is none, raises whatever ended the source."""
        with self._threads.lock:
            if self.ready:
                return self.ready[0]
            error, self._error = self._error, None
        try:
            raise StopIteration if error is None else error
        finally:
            del error  # Or its traceback would lead back to it, in a cycle.

    def pop(self) -> None:
        """Drops the first ready pair."""
        with self._threads.lock:
            if self.ready:
                self.ready.popleft()
            if self._asleep and len(self.ready) <= self._low:
                self._asleep = False
                self._changed.notify_all()

    def discard(self) -> None:
        """Stops the thread, and drops what it has sent."""
        with self._threads.lock:
            self._threads.stop()
            self.ready.clear()
            self._error = None
