"""A loader's worker processes, as the training process sees them.

The processes are new interpreters, since forking a process that runs JAX can deadlock. They take
seconds to start, so one `ProcessPool` keeps them for all the iterators of a loader.

The loader's threads keep the order and the read-ahead, just as they do without processes. An epoch
goes like this:

1. The iterator's `ProcessBatchMaker` pickles the dataset and the user's functions into a file in
   memory, the job, and has the pool start any worker that is missing.
2. For each batch, a thread sends a request to the least busy worker, and waits for the reply.
   `worker.py` describes the request and the reply.
3. When the iterator's threads stop, the job is freed. The workers stay for the next iterator.

The workers are in process groups of their own, so a terminal's Ctrl-C or hang-up reaches only the
training process, which decides what it means. A worker exits when the training process has ended.
"""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import IO

from jaxlayers.data.core import timing
from jaxlayers.data.core.threads import Stopped, Threads, register_for_forks
from jaxlayers.data.core.trees import Batch
from jaxlayers.data.loader.batches import BatchMaker
from jaxlayers.data.loader.ordered_source import OrderedSource
from jaxlayers.data.loader.processes import job, shared_memory, worker

_PROGRAM = f"import sys; sys.path[:] = sys.argv[3:]; from {worker.__name__} import main; main()"
# Each worker is limited to one OpenMP thread, unless the user has set the variable. Otherwise BLAS
# and PyTorch would start a thread for every core in every worker.
_DEFAULT_VARIABLES = {"OMP_NUM_THREADS": "1"}
_NO_ACCELERATOR = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
_POLL_SECONDS = 0.05


class _Process:
    """One worker process, and the socket on which it takes requests."""

    def __init__(self) -> None:
        self.requests, theirs = socket.socketpair()
        # How many threads are waiting for a reply from this process.
        self.waiting = 0
        with theirs:
            arguments = map(str, [theirs.fileno(), os.getpid(), *sys.path])
            self._popen = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=_DEFAULT_VARIABLES | os.environ | _NO_ACCELERATOR,
                process_group=0,
            )

    def exit_code(self) -> int | None:
        return self._popen.poll()

    def end(self) -> None:
        """Kills the worker process, and any child processes that the user's code has started."""
        if self.exit_code() is None:
            # `killpg` raises one of these errors if the process has exited since the check above.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._popen.pid, signal.SIGKILL)
            self._popen.wait()
        self.requests.close()


class ProcessPool:
    """The worker processes of one loader. They start with the first job.

    The processes end on `DataLoader.close`, or once the loader is gone and no iterator is using
    them. The loader's finalizer holds the pool, so the pool must hold none of the user's objects:
    one of those objects might refer to the loader, which would then never be garbage collected.
    """

    def __init__(self) -> None:
        # The lock is reentrant because the garbage collector may call `release` in a thread that
        # already holds the lock.
        self._lock = threading.RLock()
        self._processes: list[_Process] = []
        # The threads of each job, by the job's number.
        self._jobs: dict[int, Threads] = {}
        self._numbers = itertools.count()
        self._released = False
        register_for_forks(self)

    def add_job(self, threads: Threads, size: int) -> int:
        """Starts worker processes until `size` are alive, and returns a number for a new job."""
        with self._lock:
            if threads.stopped:
                raise Stopped
            self._jobs[number := next(self._numbers)] = threads
            self._replace(lambda code: code is not None)
            while len(self._processes) < size:
                self._processes.append(_Process())
            return number

    def _replace(self, should_replace: Callable[[int | None], bool]) -> None:
        for index, process in enumerate(self._processes):
            if should_replace(process.exit_code()):
                process.end()
                self._processes[index] = _Process()

    def remove_job(self, number: int) -> None:
        """Notes that a job has ended. No request for it is sent after this returns."""
        with self._lock:
            self._jobs.pop(number, None)
            if self._released:
                self.close_if_idle()

    def live_jobs(self) -> list[int]:
        """Returns the numbers of the jobs whose threads have not been stopped."""
        with self._lock:
            return [number for number, threads in self._jobs.items() if not threads.stopped]

    def call(self, number: int, job_file: IO[bytes], message: IO[bytes]) -> int | None:
        """Sends the request in `message` to the least busy worker, and waits for its answer.

        The request belongs to job `number`. Returns None once the worker has written its answer
        into `message`, or the worker's exit code if it died first.
        """
        reply, theirs = socket.socketpair()
        with reply, theirs:
            with self._lock:
                if number not in self.live_jobs():
                    raise Stopped
                threads = self._jobs[number]
                self._replace(lambda code: code == worker.GAVE_UP)
                process = min(self._processes, key=lambda process: process.waiting)
                descriptors = [job_file.fileno(), message.fileno(), theirs.fileno()]
                # Sending fails if the worker has died. The loop below then returns its exit code.
                with contextlib.suppress(ConnectionError):
                    socket.send_fds(process.requests, [b"?"], descriptors)
                process.waiting += 1
            try:
                reply.settimeout(_POLL_SECONDS)
                while True:
                    code = process.exit_code()
                    with contextlib.suppress(TimeoutError):
                        if reply.recv(1):
                            return None
                    if threads.stopped:
                        raise Stopped
                    if code is not None:
                        return code
            finally:
                # `shutdown` tells the worker that nobody is waiting for this reply any more.
                # Closing the socket would not do that if a forked child still held a copy of it.
                reply.shutdown(socket.SHUT_WR)
                with self._lock:
                    process.waiting -= 1

    def close_if_idle(self) -> None:
        """Ends the processes, unless an iterator is using them. A later job starts new ones."""
        with self._lock:
            if not self.live_jobs():
                while self._processes:
                    self._processes.pop().end()

    def release(self) -> None:
        """Ends the workers once no iterator uses them. The loader's finalizer calls this."""
        self._released = True
        self.close_if_idle()

    def _reset_after_fork(self) -> None:
        for process in self._processes:
            # The workers are children of the parent, not of this forked process. Polling makes
            # `Popen` notice that, so that it does not warn later of a process that still runs.
            process.exit_code()
            process.requests.close()
        self._lock, self._processes, self._jobs = threading.RLock(), [], {}


class ProcessBatchMaker:
    """Makes one iterator's batches in the worker processes of a pool.

    The workers run a copy of `maker`, which applies the user's transforms and `collate` to rows.
    """

    def __init__(
        self,
        pool: ProcessPool,
        size: int,
        threads: Threads,
        maker: BatchMaker,
        ordered: OrderedSource,
        worker_init: Callable[[], object] | None,
    ) -> None:
        self._pool = pool
        # The workers get a copy of the source only if reading it runs the user's code and it is not
        # read in blocks. Any other source, such as an array or a file, is read in this process,
        # which sends the workers only the rows of each batch.
        self._sends_source = ordered.source.runs_user_code and not ordered.source.in_blocks
        self._reading = threading.Lock() if ordered.source.opaque else contextlib.nullcontext()
        # The job's number, the file that holds the pickled job, and the classes that were pickled
        # by value (by their definitions, because a worker cannot import them).
        self._job: Future[tuple[int, IO[bytes], list[type]]] = Future()
        contents = job.Job(ordered if self._sends_source else None, maker, worker_init)
        threads.start("job", partial(self._hold_job, contents, size, threads))

    def _hold_job(self, contents: job.Job, size: int, threads: Threads) -> None:
        """Pickles the job for the workers into a file, and keeps it open until `threads` stop."""
        with contextlib.ExitStack() as cleanup:
            try:
                file = cleanup.enter_context(shared_memory.new_file())
                classes = job.write(file, contents)
                number = self._pool.add_job(threads, size)
            except BaseException as error:
                self._job.set_exception(error)
                return
            cleanup.callback(self._pool.remove_job, number)
            self._job.set_result((number, file, classes))
            stopped = threads.condition()
            with stopped:
                stopped.wait_for(lambda: threads.stopped)

    def __call__(self, number: int, count: int, read: Callable[[], Batch]) -> list[Batch]:
        """Has a process make `count` batches from batch `number` on, and waits for them."""
        rows = None
        if not self._sends_source:
            with self._reading, timing.timed("read"):
                rows = read()
        job_number, job_file, known = self._job.result()
        request = worker.Request(number, count, job_number, self._pool.live_jobs())
        with timing.timed("transfer"), shared_memory.new_file() as message:
            pickler = shared_memory.Pickler(known)
            shared_memory.write(message, request, pickler.pack(rows))
            with timing.timed("wait"):
                code: int | None = worker.GAVE_UP
                # The exit code `GAVE_UP` means that the worker quit because it was stuck in an
                # earlier batch that nobody wanted any more. This request is not at fault, so it is
                # sent again.
                while code == worker.GAVE_UP:
                    code = self._pool.call(job_number, job_file, message)
            if code is not None:
                raise _died(code, number)
            seconds, packed = shared_memory.read_copy(message)
            result, _ = shared_memory.unpack(packed, known + pickler.classes)
        timing.report(seconds)
        if isinstance(result, worker.Failure):
            result.error.add_note(result.note)
            raise result.error
        return result


def _died(code: int, number: int) -> RuntimeError:
    cause = f"it exited with code {code}"
    if code < 0:
        cause = f"it got signal {-code} ({signal.strsignal(-code)})"
        cause += ", perhaps for want of memory" * (-code == signal.SIGKILL)
    return RuntimeError(
        f"A worker process died before batch {number:,} was made: {cause}. The iterator's state is "
        "that of the last batch handed out. To debug, pass processes=False."
    )
