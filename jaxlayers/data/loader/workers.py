"""Makes a loader's batches ahead of time, in worker threads or through them in processes.

The unit of work is a chunk: consecutive batches that one worker reads together. Small batches are
made many to a chunk, because waking a thread costs more than gathering one of them. With chunks of
4 and `read_ahead=8`, the first `next` submits batches 0-3 and 4-7, and handing out batch 3 makes
room for batches 8-11.
"""

import dataclasses
import os
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jaxlayers.data.core import host_arrays
from jaxlayers.data.core.host_arrays import MIB
from jaxlayers.data.core.threads import Pool, Task, Threads
from jaxlayers.data.core.timing import timed
from jaxlayers.data.core.trees import Batch
from jaxlayers.data.loader.batches import BatchMaker
from jaxlayers.data.loader.block_reader import ReadContext
from jaxlayers.data.loader.ordered_source import OrderedSource
from jaxlayers.data.loader.processes.pool import ProcessBatchMaker, ProcessPool
from jaxlayers.data.sources.loadable import Loadable

# The default number of workers is at most this. Further threads would mostly wait for the GIL and
# for memory.
_MOST_DEFAULT_WORKERS = 4
# The target size of a chunk, the consecutive batches that one worker reads together. It is large
# enough to hide the cost of handing a chunk between threads, and small enough for the CPU's cache.
_CHUNK_BYTES = 2 * MIB
_MOST_CHUNK_BATCHES = 64
_FEW_ROWS = 512


class WorkerOptions(NamedTuple):
    """How one iterator shares out its work. None of these options changes a batch.

    Attributes:
        workers: The number of threads or processes.
        read_ahead: The most batches that are made ahead.
        chunk: The most consecutive batches that a worker reads together, as one task.
        processes: The loader's pool, or None if the workers are threads.
        worker_init: The user's function that each worker process runs once.
        running: The set to which the iterator adds its threads, so that `DataLoader.close` can stop
            them.
    """

    workers: int
    read_ahead: int
    chunk: int
    processes: ProcessPool | None
    worker_init: Callable[[], object] | None
    running: "weakref.WeakSet[Threads]"


@dataclasses.dataclass(eq=False)
class LoaderWorkers:
    """A loader's options for its workers, and the process pool that its iterators share."""

    workers: int | None
    read_ahead: int | None
    processes: bool
    worker_init: Callable[[], object] | None

    def __post_init__(self) -> None:
        self._spare_memory = host_arrays.spare_memory()
        self._running: weakref.WeakSet[Threads] = weakref.WeakSet()
        self._pool = self._pending_init = None
        if self.processes and self.workers != 0:
            self._pool = ProcessPool()
            weakref.finalize(self, self._pool.release)
        else:
            self._pending_init = self.worker_init

    def __reduce__(self) -> tuple:
        return LoaderWorkers, (self.workers, self.read_ahead, self.processes, self.worker_init)

    def may_read_here(self, source: Loadable) -> bool:
        """Whether the loader may read a row of `source` just to learn its shapes.

        It may not if rows come one at a time from a dataset or a list (`source.opaque`), since such
        rows may differ in shape. It also may not if reading runs the user's code and the loader has
        worker processes or a `worker_init`. That code might open a file that cannot be sent to a
        worker, or might need `worker_init` to run first.
        """
        needs_worker = self._pool is not None or self.worker_init is not None
        return not (source.opaque or (source.runs_user_code and needs_worker))

    def prepare(self, source: Loadable, maker: BatchMaker) -> WorkerOptions:
        """Returns the worker options for a new iterator, with the defaults filled in.

        If the loader has no worker processes, the first call also runs the user's `worker_init`.
        """
        if self._pending_init is not None:
            self._pending_init()
            self._pending_init = None
        rows = maker.schedule.batch_size // maker.schedule.count
        chunk = 1
        # Several batches are made in one task (a chunk) only if no dataset or transform of the
        # user's is involved, since such code may be slow or make large batches.
        if self.may_read_here(source) and not (maker.as_rows or maker.transform is not None):
            # The number of batches in a chunk is a power of two, so that a chunk usually splits
            # evenly into the groups of up to eight batches that `device/transfer.py` sends in one
            # call.
            chunk = 2 ** (_CHUNK_BYTES // 2 // (source.row_bytes * rows)).bit_length()
            chunk = min(chunk, _MOST_CHUNK_BATCHES)
        workers = self.workers
        if workers is None:
            # Handing out tiny batches costs as much as making them, so one core is left free for
            # the consumer's thread.
            reserved = chunk > 2 and rows < _FEW_ROWS and not source.in_blocks
            cores = max((os.cpu_count() or 1) - reserved, 1)
            maybe_unsafe = source.opaque and not self.processes
            workers = 1 if maybe_unsafe else min(cores, _MOST_DEFAULT_WORKERS)
        chunks = 2 * max(workers, 1)
        # Processes get twice the default read-ahead of threads. They finish their batches out of
        # order, and would otherwise sit idle until the consumer has taken the oldest batch.
        read_ahead = self.read_ahead or chunks * chunk * (2 if self.processes else 1)
        chunk = min(chunk, max(read_ahead // chunks, 1))
        return WorkerOptions(
            workers, read_ahead, chunk, self._pool, self.worker_init, self._running
        )

    def close(self) -> None:
        """Stops the threads of all iterators, and ends the processes."""
        for threads in list(self._running):
            threads.close()
        if self._pool is not None:
            self._pool.close_if_idle()


class ReadAhead:
    """Makes batches ahead of time in workers, and gives them to one consumer in order.

    It stops before batch number `end`, or never if `end` is None.
    """

    def __init__(
        self,
        threads: Threads,
        ordered: OrderedSource,
        maker: BatchMaker,
        options: WorkerOptions,
        end: int | None,
    ) -> None:
        options.running.add(threads)
        self._source = ordered.source
        self._reader = ordered.reader(ReadContext(threads, options.workers, maker.as_rows))
        self._maker: Callable[[int, int, Callable[[], Batch]], list[Batch]] = maker
        size = options.workers
        if options.processes is not None:
            self._maker = ProcessBatchMaker(
                options.processes, size, threads, maker, ordered, options.worker_init
            )
            size *= 2  # Two threads feed each process, so that a request is always waiting.
        self._schedule = maker.schedule
        self._options = options
        self._end = end
        self._pool = Pool(threads, size, "loader")
        # For each submitted chunk of consecutive batches: the number of its first batch, the number
        # after its last batch, and the task that makes it.
        self._chunks: deque[tuple[int, int, Task[list[Batch]]]] = deque()
        # The chunk being handed out: its first batch number, the number after its last, and its
        # batches.
        self._current: tuple[int, int, list[Batch]] = (0, 0, [])
        # When the consumer reaches this batch number, the limit `read_ahead` leaves room to submit
        # another chunk of batches.
        self._room_at = 0

    def take(self, number: int, most: int) -> list[Batch]:
        """Waits for batch `number`, and returns a list of up to `most` batches that starts with it.

        The list holds only batches that were made in the same task. A call can be repeated after an
        interrupt, but `number` must never go down.
        """
        start, stop, batches = self._current
        if number >= stop:
            start, stop, batches = self._current = self._wait_for(number)
        batches = batches[number - start : number - start + most]
        if number + len(batches) >= self._room_at and self._options.workers:
            self._submit(number + len(batches))
        return batches

    def _wait_for(self, number: int) -> tuple[int, int, list[Batch]]:
        while self._chunks and self._chunks[0][1] <= number:
            self._chunks.popleft()
        if not self._chunks:
            self._submit(number)
        start, stop, task = self._chunks[0]
        with timed("wait"):
            if self._options.processes is not None:
                # Unlike `task.result`, `task.wait` raises `Stopped` as soon as the calling thread
                # is told to end, as when it belongs to a prefetcher that is being closed.
                task.wait()
            return start, stop, task.result()

    def _submit(self, number: int) -> None:
        """Submits chunks of batches to the workers, up to `read_ahead` batches beyond `number`."""
        chunk, read_ahead = self._options.chunk, self._options.read_ahead
        start = self._chunks[-1][1] if self._chunks else number
        while start + chunk <= number + read_ahead and start != self._end:
            count = self._schedule.together(start, chunk)
            epoch = start // self._schedule.per_epoch
            read = self._reader(epoch, self._schedule.positions(start, count))
            make = partial(self._maker, start, count, read)
            if start % self._schedule.per_epoch == 0:
                make = partial(_begin_epoch, self._source, make)
            task = self._pool.submit(make)
            self._chunks.append((start, start + count, task))
            start += count
        self._room_at = start + chunk - read_ahead


def _begin_epoch(source: Loadable, make: Callable[[], list[Batch]]) -> list[Batch]:
    # This runs in the worker that makes an epoch's first batch, and checks that the dataset has not
    # changed length. Checking when the task is submitted would raise the error too early, before
    # the consumer has received the previous epoch's last batches.
    source.check_length()
    return make()
