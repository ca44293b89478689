"""Worker processes, which loky starts afresh and never by forking.

The loader's threads keep the order and the read-ahead, and each lends its batch to a process.
Batches travel through files in shared memory. Only short messages use loky's pipes, so a process
that is killed cannot leave half of one there, on which the reader would wait for ever.
"""

import contextlib
import functools
import gc
import itertools
import multiprocessing.resource_tracker
import os
import pickle
import shutil
import signal
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future

import jax
import loky
import numpy as np
from loky.backend import resource_tracker

from jaxlayers.data.core.settings import Settings
from jaxlayers.data.core.threads import Stopped, Threads
from jaxlayers.data.core.trees import Batch
from jaxlayers.data.loader import shared_memory
from jaxlayers.data.loader.batches import BatchMaker
from jaxlayers.data.loader.block_reader import Run
from jaxlayers.data.loader.routes import Route

_SHARED_MEMORY = "/dev/shm"
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    # Loky would take the shared pages of a source for a leak, and restart the process.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",
}
_PARENT_POLL_SECONDS = 0.2
_EXIT_SECONDS = 5.0
_MAIN_THREAD_ENDED = (
    "The main thread has ended, and the loader's worker processes end with it. Have it join the "
    "thread that reads the batches."
)

_running: "weakref.WeakSet[Processes]" = weakref.WeakSet()


class Processes:
    """Makes batches as its `BatchMaker` does, but in processes that end when `threads` stop."""

    def __init__(self, threads: Threads, size: int, maker: BatchMaker, route: Route) -> None:
        self._threads = threads
        # Arrays, lists and files are read here, so that no process needs them.
        self._sends_source = route.source.runs_user_code and not route.source.in_blocks
        self._reading = threading.Lock() if route.source.opaque else contextlib.nullcontext()
        self._started: Future[loky.ProcessPoolExecutor] = Future()
        self._changed = threads.condition()
        self._calls = 0
        self._exiting = False
        self._gone = threading.Event()
        self._names = itertools.count()
        job = (maker, route if self._sends_source else None)
        threads.start("processes", functools.partial(self._keep, size, job))

    def _keep(self, size: int, job: tuple[BatchMaker, Route | None]) -> None:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._gone.set)
            try:
                self._started.set_result(self._start(size, job, cleanup))
            except Exception as error:
                self._started.set_exception(error)
            with self._changed:
                self._changed.wait_for(lambda: self._threads.stopped or self._exiting)

    def end_for_exit(self) -> None:
        """Ends the processes but not the run, which a thread that reads on would take for done."""
        with self._changed:
            self._exiting = True
            self._changed.notify_all()
        self._gone.wait(_EXIT_SECONDS)

    def _start(
        self, size: int, job: tuple[BatchMaker, Route | None], cleanup: contextlib.ExitStack
    ) -> loky.ProcessPoolExecutor:
        self._folder = cleanup.enter_context(_folder())
        cleanup.callback(self._wait_for_calls)
        options = Settings.current().options | {"default_device": None}
        try:
            shared_memory.write(os.path.join(self._folder, "job"), (options, np.geterr(), *job))
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"processes=True sends the loader's functions and dataset to the workers, but: "
                f"{error}. Open files and connections in the worker, on first use. (peek reads in "
                "this process.)"
            ) from error
        executor = loky.ProcessPoolExecutor(
            size, initializer=_watch, initargs=(os.getpid(),), env=_ENVIRONMENT
        )
        cleanup.callback(executor.shutdown, kill_workers=True)
        # A terminal sends Ctrl-C to the workers too, but the parent decides what it means. They
        # inherit this thread's mask, which starting a tracker would clear.
        multiprocessing.resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        executor.submit(os.getpid)
        _running.add(self)
        _stop_before_loky_waits()
        return executor

    def _wait_for_calls(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._calls)

    def __call__(self, number: int, count: int, read: Callable[[], Batch]) -> list[Batch]:
        """Has a process make `count` batches from `number` on, and waits for them."""
        rows = None
        if not self._sends_source:
            with self._reading:
                rows = read()
        executor = self._started.result()
        path = os.path.join(self._folder, str(next(self._names)))
        with self._changed:
            if self._threads.stopped:
                raise Stopped
            if self._exiting:
                raise RuntimeError(_MAIN_THREAD_ENDED)
            self._calls += 1
        try:
            if not self._sends_source:
                shared_memory.write(path, rows)
            executor.submit(_work, path, number, count).result()
            result = shared_memory.take(path)
        except RuntimeError as error:
            if self._exiting:
                raise RuntimeError(_MAIN_THREAD_ENDED) from error
            if not isinstance(error, BrokenExecutor):
                raise
            raise RuntimeError(
                f"A worker process died before batch {number:,} was made: it crashed, or was "
                "killed, perhaps for want of memory. The iterator's state is that of the last "
                "batch handed out. To debug, pass processes=False."
            ) from error
        finally:
            with self._changed:
                self._calls -= 1
                self._changed.notify_all()
        if isinstance(result, BaseException):
            raise result
        return result


@contextlib.contextmanager
def _folder() -> Iterator[str]:
    parent = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
    folder = tempfile.mkdtemp(prefix=f"jaxlayers-{os.getpid()}-", dir=parent)
    # Loky's tracker outlives a parent that is killed, and then removes it.
    resource_tracker.register(folder, "folder")
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        resource_tracker.unregister(folder, "folder")


@functools.cache
def _stop_before_loky_waits() -> None:
    """At exit loky waits for unfinished batches, in a hook that runs before any `atexit`."""

    def stop_all() -> None:
        for processes in list(_running):
            processes.end_for_exit()

    os.register_at_fork(after_in_child=_running.clear)
    threading._register_atexit(stop_all)  # type: ignore[attr-defined]


# The rest runs in the workers.


def _watch(parent: int) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


@functools.cache
def _job(folder: str) -> Callable[[str, int, int], list[Batch]]:
    options, errors, maker, route = shared_memory.view(os.path.join(folder, "job"))
    for name, value in options.items():
        jax.config.update(f"jax_{name}", value)
    np.seterr(**errors)
    reader = None if route is None else route.reader(Run(Threads(), 0, maker.as_rows))
    gc.freeze()  # Or every full collection would walk through all that JAX has imported.

    def make(path: str, number: int, count: int) -> list[Batch]:
        if reader is None:
            return maker(number, count, functools.partial(shared_memory.take, path))
        positions = maker.schedule.positions(number, count)
        return maker(number, count, reader(number // maker.schedule.per_epoch, positions))

    return make


def _work(path: str, number: int, count: int) -> None:
    try:
        shared_memory.write(path, _job(os.path.dirname(path))(path, number, count))
    except BaseException as error:
        note = f"In worker process {os.getpid()}:\n{traceback.format_exc()}"
        try:  # Not every exception survives pickling.
            shared_memory.write(path, error)
            error = shared_memory.take(path)
        except Exception:
            error = RuntimeError(f"{type(error).__name__}: {error}")
        error.add_note(note)
        shared_memory.write(path, error)
