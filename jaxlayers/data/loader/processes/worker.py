"""The program that a worker process runs: it makes the batches that `pool.py` asks for.

Each request arrives on the worker's socket as three file descriptors:

    the job       a file with the dataset and the user's functions, unpickled on first use
    the message   a file with a `Request` and any rows, which the worker overwrites with the batches
    the reply     a socket, on which one byte says that the batches are written

For example, `Request(number=7, batches=1, job=0, live_jobs=[0])` makes the worker unpickle job 0 if
it has not yet, seed the random generators for batch 7, make that batch, write it into the message
file, and send the byte.

The training process closes the reply socket if it no longer wants the batches, as when the user
breaks out of the training loop.
"""

import contextlib
import gc
import importlib
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from functools import partial
from typing import IO, NamedTuple

import numpy as np

from jaxlayers.data.core import host_arrays, timing
from jaxlayers.data.core.threads import Threads
from jaxlayers.data.core.trees import Batch
from jaxlayers.data.loader.block_reader import ReadContext
from jaxlayers.data.loader.processes import object_paths, seeding, shared_memory
from jaxlayers.data.loader.processes.job import Environment, Job

# The exit code of a worker that quit because it hung on a batch that nobody waits for any more. The
# pool replaces such a worker.
GAVE_UP = 113
# How long a worker may go on with a batch that nobody waits for any more. After that the worker
# exits with `GAVE_UP`, so that the requests queued behind that batch can go to a new worker.
_UNWANTED_SECONDS = 5.0
_POLL_SECONDS = 0.2


class Request(NamedTuple):
    """Asks for `batches` batches, from batch `number` on.

    Attributes:
        job: The number of the job that they belong to.
        live_jobs: The numbers of all jobs that may get further requests.
    """

    number: int
    batches: int
    job: int
    live_jobs: list[int]


class Failure(NamedTuple):
    """What a worker sends in place of batches: an exception, and its traceback as text."""

    error: BaseException
    note: str


def main() -> None:
    """Serves requests until the training process ends.

    The command line gives the file descriptor of the socket for requests, and then the process id
    of the training process.
    """
    requests = socket.socket(fileno=int(sys.argv[1]))
    requests.setblocking(True)
    worker = _Worker()
    threading.Thread(target=worker.watch, args=[int(sys.argv[2])], daemon=True).start()
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        with (
            open(descriptors[0], "rb") as job,
            open(descriptors[1], "r+b") as message,
            socket.socket(fileno=descriptors[2]) as reply,
        ):
            reply.setblocking(False)
            if _is_wanted(reply):
                worker.answer(job, message, reply)
    os._exit(0)  # A normal exit would wait for any thread that the user's code has started.


def _is_wanted(reply: socket.socket) -> bool:
    try:
        return reply.recv(1) != b""
    # The training process never sends on this non-blocking socket. So `recv` raises while the other
    # end is open, and returns b"" once the other end is closed.
    except OSError:
        return True


class _LoadedJob:
    """A job that has been unpickled in this worker."""

    def __init__(self, environment: Environment, packed: shared_memory.Packed) -> None:
        self._environment = environment
        self.job: Job
        with self.settings():
            contents, self.classes = shared_memory.unpack(packed)
        self.job, sent, self.closures = contents
        ordered, context = self.job.ordered, ReadContext(Threads(), 0, self.job.maker.as_rows)
        self._reader = None if ordered is None else ordered.reader(context)
        self.generators = seeding.Generators(self.job, sent, environment.modules)
        self._made = 0

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        with self._environment.settings.applied(), np.errstate(**self._environment.errors):
            yield

    def make(self, request: Request, rows: Batch) -> list[Batch]:
        maker, number = self.job.maker, request.number
        self.generators.reseed(partial(maker.schedule.worker_seeds, number))
        if self._reader is None:
            return maker(number, request.batches, lambda: rows)
        positions = maker.schedule.positions(number, request.batches)
        read = self._reader(number // maker.schedule.per_epoch, positions)
        return maker(number, request.batches, read)

    def created_a_generator(self) -> bool:
        """Whether the user's code created and kept a new random generator during the last batch.

        The worker seeds the generators that it knows before each batch. A new one missed that, so
        the batch must be made again to be reproducible. Searching for generators is slow, and a
        dataset nearly always creates its generator on its first row, so only calls 1, 2, 4, 8 and
        so on of this method search.
        """
        self._made += 1
        return self._made.bit_count() == 1 and self.generators.search()


class _Worker:
    def __init__(self) -> None:
        self._jobs: dict[int, _LoadedJob] = {}
        # The variables, attributes and items that the user's `worker_init` set, such as
        # `dataset.file`, or None if it has not run yet. They are set again on each later job's copy
        # of the dataset.
        self._assignments: list[object_paths.Assignment] | None = None
        # While a batch is being made, the socket on which this worker will report it done. The
        # training process closes the other end if it no longer wants the batch.
        self._making: socket.socket | None = None
        self._frozen: set[str] = set()
        self._spare_memory = host_arrays.spare_memory()

    def watch(self, parent: int) -> None:
        """Exits once the training process has ended, or this worker hangs on an unwanted batch."""
        wanted_at = time.monotonic()
        while os.getppid() == parent:
            if (reply := self._making) is None or _is_wanted(reply):
                wanted_at = time.monotonic()
            elif time.monotonic() - wanted_at > _UNWANTED_SECONDS:
                os._exit(GAVE_UP)
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    def answer(self, job_file: IO[bytes], message: IO[bytes], reply: socket.socket) -> None:
        """Makes the batches that the `Request` in the file `message` asks for.

        The batches, or the exception that was raised, overwrite that file. One byte on the socket
        `reply` then tells the training process to read it.
        """
        timings = timing.Timings()
        known: list[type] = []
        try:
            request, packed = shared_memory.read_copy(message)
            job = self._jobs.get(request.job) or self._load(request, job_file)
            known = job.classes
            if request.job not in self._jobs:
                self._initialize(job)
                job.generators.search()
                self._jobs[request.job] = job
            self._making = reply
            with job.settings(), timing.collected(timings), timing.timed("transfer"):
                rows, classes = shared_memory.unpack(packed, job.classes)
                known = job.classes + classes
                batches = job.make(request, rows)
                if job.created_a_generator():
                    # The user's code created a random generator that was not seeded, so the batch
                    # is made again with it seeded. The rows are unpacked anew, since a transform
                    # may have changed them in place.
                    rows, _ = shared_memory.unpack(shared_memory.read_copy(message)[1], job.classes)
                    batches = job.make(request, rows)
                packed = shared_memory.Pickler(known).pack(batches)
            shared_memory.write(message, timings.seconds, packed)
        except BaseException as error:
            shared_memory.write(message, timings.seconds, _pack_failure(error, known))
        self._making = None
        with contextlib.suppress(OSError):  # The batches may no longer be wanted.
            reply.send(b"!")

    def _load(self, request: Request, file: IO[bytes]) -> _LoadedJob:
        self._jobs = {key: job for key, job in self._jobs.items() if key in request.live_jobs}
        # Collect the jobs that were just dropped. Their functions and globals form reference
        # cycles, which would keep an old copy of the dataset in memory.
        gc.collect()
        environment, packed = shared_memory.read_shared(file)
        sys.path[:], sys.argv[:] = environment.path, environment.argv
        os.chdir(environment.folder)
        self._import(environment.modules)
        try:
            return _LoadedJob(environment, packed)
        except Exception as error:
            error.add_note(
                "While a worker process unpickled the dataset and the loader's functions. Create "
                "what cannot be pickled in the workers, in a function that you pass as worker_init."
            )
            raise

    def _initialize(self, loaded: _LoadedJob) -> None:
        """Runs the user's `worker_init` for the first job, and repeats its assignments for others.

        Every job brings new copies of the dataset and of a script's globals. If `worker_init` ran
        `dataset.file = open(name)`, each new copy of `dataset` is given the same open file.
        """
        if (worker_init := loaded.job.worker_init) is None:
            return
        with loaded.settings(), object_paths.cells_joined(loaded.closures):
            if self._assignments is None:
                self._assignments = object_paths.call_and_record(worker_init)
            else:
                object_paths.repeat(self._assignments, worker_init)

    def _import(self, modules: list[str]) -> None:
        """Imports modules, and hides what they hold from the garbage collector.

        Without `gc.freeze`, each collection would walk through all the objects of JAX and PyTorch.
        Frozen objects are never collected, so no job may be among them: this method is called
        before a job is unpickled, and does nothing if another job is loaded.
        """
        if self._jobs or self._frozen.issuperset(modules):
            return
        importlib.invalidate_caches()
        for name in modules:
            # A failed import is ignored here. If the job needs the module, unpickling raises the
            # error.
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        self._frozen.update(modules)
        gc.freeze()


def _pack_failure(error: BaseException, known: list[type]) -> shared_memory.Packed:
    """Packs an exception, or a `RuntimeError` in its place if it does not survive pickling."""
    note = f"In worker process {os.getpid()}:\n{traceback.format_exc()}"
    try:
        packed = shared_memory.Pickler(known).pack(Failure(error, note))
        shared_memory.unpack(packed, known)
    except Exception:
        substitute = RuntimeError(f"{type(error).__name__}: {error}")
        packed = shared_memory.Pickler().pack(Failure(substitute, note))
    return packed
