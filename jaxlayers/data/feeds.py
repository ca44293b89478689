"""The two ways in which a prefetcher reads: from a loader's workers, or from any iterable."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Sized
from typing import Any

from jaxlayers.data.iterator import LoaderIterator
from jaxlayers.data.threads import Pool, Task, Threads
from jaxlayers.data.transfer import Transfer

# Waits for a batch, and gives it with any others that are ready, up to so many, and with the state
# after them. It gives no batch at the end.
Take = Callable[[int], tuple[list[Any], Any]]


class LoaderFeed:
    """Reads ahead of a loader's iterator, which itself moves only as batches are handed out."""

    def __init__(self, iterator: LoaderIterator) -> None:
        self._iterator = iterator
        self.shard: tuple[int, int] | None = (iterator._schedule.index, iterator._schedule.count)
        # Counting on from earlier epochs gives each `for batch in prefetch(loader)` new keys.
        self.first_number = iterator._number

    def open(self, threads: Threads, transfer: Transfer) -> Take:
        """Starts to read at the iterator's position."""
        number, end = self._iterator._number, self._iterator._end
        if self._iterator._threads.stopped:
            end = number
        else:
            self._iterator._rest()
        ahead = self._iterator._read_ahead(threads)

        def take(most: int) -> tuple[list[Any], Any]:
            nonlocal number
            batches = [] if number == end else ahead.take(number, most)
            number += len(batches)
            return batches, None

        return take

    def handed_out(self, state: Any) -> None:
        """Notes that the consumer has got the next batch."""
        self._iterator._advance()

    def remaining(self) -> int:
        """Returns how many batches are still to be handed out."""
        return len(self._iterator)

    def get_state(self) -> Any:
        """Returns the state after the last batch handed out."""
        return self._iterator.get_state()

    def check_state(self, state: Any) -> None:
        """Raises if `set_state` would."""
        self._iterator._position_in(state)

    def set_state(self, state: Any) -> None:
        """Moves the source, which no thread may be reading."""
        self._iterator.set_state(state)


class IteratorFeed:
    """Reads any iterator, and notes its state after each batch if it has one."""

    shard = None
    first_number = 0

    def __init__(self, iterable: Iterable[Any], iterator: Any) -> None:
        self._iterator = iterator
        self._name = type(iterator).__name__
        self._stateful = hasattr(iterator, "get_state") and hasattr(iterator, "set_state")
        self._state = self._snapshot()
        self._sized = iterable if isinstance(iterable, Sized) else None
        self._length = self._count()

    def _count(self) -> int | None:
        try:
            return None if self._sized is None else len(self._sized)
        except TypeError:  # Such as torch's loader over a dataset with no length.
            return None

    def _snapshot(self) -> Any:
        return copy.deepcopy(self._iterator.get_state()) if self._stateful else None

    def open(self, threads: Threads, transfer: Transfer) -> Take:
        """Starts to read at the iterator's position."""
        # A thread of its own, so that a slow source makes its next batch while one is being sent.
        reader = Pool(threads, 1, "reader", transfer.settings)
        reads: deque[Task[tuple[list[Any], Any]]] = deque()
        ended = False

        def read() -> tuple[list[Any], Any]:
            nonlocal ended
            if ended:
                return [], None
            ended = True  # Unless a batch comes: a source that has raised is not asked again.
            try:
                batch = next(self._iterator)
            except StopIteration:
                return [], None
            result = [transfer.own(batch)], self._snapshot()
            ended = False
            return result

        def take(most: int) -> tuple[list[Any], Any]:
            while len(reads) < min(most, 2):
                reads.append(reader.submit(read))
            return reads.popleft().result()

        return take

    def handed_out(self, state: Any) -> None:
        """Notes that the consumer has got the batch that led to `state`."""
        self._state = state
        if self._length:
            self._length -= 1

    def remaining(self) -> int:
        """Returns how many batches are still to be handed out."""
        if self._length is None:
            raise TypeError(f"The {self._name} that is being prefetched has no known length.")
        return self._length

    def get_state(self) -> Any:
        """Returns the state after the last batch handed out."""
        self.check_state(None)
        return copy.deepcopy(self._state)

    def check_state(self, state: Any) -> None:
        """Raises if the iterator has no state."""
        if not self._stateful:
            raise TypeError(
                f"A {self._name} has no get_state and set_state, so its position cannot be saved. "
                "Prefetch a DataLoader itself, or another iterator with the two methods."
            )

    def set_state(self, state: Any) -> None:
        """Moves the source, which no thread may be reading."""
        self._iterator.set_state(copy.deepcopy(state))
        self._state = self._snapshot()
        self._length = None
