"""Worker threads that make a loader's batches before they are asked for."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jaxlayers.data.core.threads import Pool, Task, Threads
from jaxlayers.data.core.trees import Batch
from jaxlayers.data.loader.batches import BatchMaker
from jaxlayers.data.loader.block_reader import Run
from jaxlayers.data.loader.routes import Route


class Pace(NamedTuple):
    """How the work is shared out. None of it changes a batch."""

    workers: int
    read_ahead: int
    # How many batches a worker makes at a time: waking a thread costs more than a small batch.
    chunk: int
    processes: bool = False


class Workers:
    """Gives the batches from some number up to `end`, in order, to one thread."""

    def __init__(
        self, threads: Threads, route: Route, maker: BatchMaker, pace: Pace, end: int | None
    ) -> None:
        self._reader = route.reader(Run(threads, pace.workers, maker.as_rows))
        self._maker: Callable[[int, int, Callable[[], Batch]], list[Batch]] = maker
        size = pace.workers
        if pace.processes and size:
            from jaxlayers.data.loader.processes import Processes

            self._maker = Processes(threads, size, maker, route)
            size *= 2  # So that a process finds its next batch waiting.
        self._schedule = maker.schedule
        self._pace = pace
        self._end = end
        self._pool = Pool(threads, size, "loader")
        # Each chunk's first batch number, the one after its last, and its batches.
        self._chunks: deque[tuple[int, int, Task[list[Batch]]]] = deque()
        self._in_hand: tuple[int, int, list[Batch]] = (0, 0, [])
        # The batch number from which another chunk fits into the read-ahead.
        self._room_at = 0

    def take(self, number: int, most: int) -> list[Batch]:
        """Waits for batch `number`, and returns it with those after it that are ready too.

        A call can be repeated after an interrupt, but `number` must never go down.
        """
        start, stop, batches = self._in_hand
        if number >= stop:
            start, stop, batches = self._in_hand = self._wait_for(number)
        batches = batches[number - start : number - start + most]
        if number + len(batches) >= self._room_at and self._pace.workers:
            self._submit(number + len(batches))
        return batches

    def _wait_for(self, number: int) -> tuple[int, int, list[Batch]]:
        while self._chunks and self._chunks[0][1] <= number:
            self._chunks.popleft()
        if not self._chunks:
            self._submit(number)
        start, stop, task = self._chunks[0]
        if self._pace.processes and self._pool.size:
            task.wait()  # So that closing a prefetcher above can end them in the middle of a batch.
        return start, stop, task.result()

    def _submit(self, number: int) -> None:
        start = self._chunks[-1][1] if self._chunks else number
        while start + self._pace.chunk <= number + self._pace.read_ahead and start != self._end:
            count = self._schedule.together(start, self._pace.chunk)
            epoch = start // self._schedule.per_epoch
            read = self._reader(epoch, self._schedule.positions(start, count))
            task = self._pool.submit(partial(self._maker, start, count, read))
            self._chunks.append((start, start + count, task))
            start += count
        self._room_at = start + self._pace.chunk - self._pace.read_ahead
