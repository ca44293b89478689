"""Starts and stops every background thread of the pipeline.

A `Threads` is a group of daemon threads that stop together. A `Pool` runs calls in some of a
group's threads, and gives a `Task` for each call:

    threads = Threads()
    task = Pool(threads, 2, "loader").submit(read_batch)
    batch = task.result()  # Raises `Stopped` if `threads.stop()` comes first.
    threads.close()

`concurrent.futures` is not used, for two reasons. It joins its threads at exit with no time limit,
so a source that blocks would hang the program. And its shutdown does not wake a thread that waits
for a result.
"""

import atexit
import contextvars
import os
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Generic, NoReturn, Protocol, TypeVar

from jaxlayers.data.core import host_arrays
from jaxlayers.data.core.settings import Settings

T = TypeVar("T")

# How long to wait for a thread that was told to stop. A thread that takes longer is assumed to be
# blocked while reading the user's data, and is abandoned.
_GRACE_SECONDS = 0.5
# Python kills a daemon thread that wakes during shutdown. If the thread is in the middle of a call
# into C++, that aborts the process. So the exit handler waits longer for a thread that is inside
# one of these libraries.
_NATIVE_LIBRARIES = ("jax.", "h5py.", "pyarrow.", "uproot.")
_NATIVE_GRACE_SECONDS = 10.0

# How often a waiting thread checks whether its `Threads` group was stopped, if it waits on a
# condition that is not the group's, such as a queue's. `Threads.stop` cannot notify such a
# condition: it may run in a finalizer, where taking any lock but the group's own could deadlock.
_POLL_SECONDS = 0.05
_FORKED = (
    "This iterator was started before the process forked, and its threads stayed in the parent. "
    "Make a new iterator in the child."
)


class Stopped(Exception):
    """Raised in a waiting thread when `Threads.stop` stops it, or the threads it waits for."""


class _ThisThread(threading.local):
    # The `Threads` group that the calling thread belongs to, or None if the user started the
    # thread.
    owner: "Threads | None" = None


class _Forkable(Protocol):
    def _reset_after_fork(self) -> None: ...


_this_thread = _ThisThread()
_owners: "weakref.WeakSet[Threads]" = weakref.WeakSet()
_forkable: "weakref.WeakValueDictionary[int, _Forkable]" = weakref.WeakValueDictionary()


def wait_unless_stopped(condition: threading.Condition, seconds: float) -> None:
    """Waits on `condition` for up to `seconds`, and may return early.

    Raises `Stopped` if the calling thread belongs to a group of `Threads` that was told to stop.
    """
    if _this_thread.owner is None:
        condition.wait(None if seconds > threading.TIMEOUT_MAX else seconds)
        return
    condition.wait(min(seconds, _POLL_SECONDS))
    if _this_thread.owner.stopped:
        raise Stopped


def stop_signal() -> Callable[[], bool]:
    """Returns a function that says whether the current thread's `Threads` group has been stopped.

    The function keeps referring to that group, even when it is called from another thread.
    """
    owner = _this_thread.owner
    return lambda: owner is not None and owner.stopped


def note_live_input() -> None:
    """Marks the calling thread's group of `Threads` as reading from a `RebatchingQueue`.

    That is a queue which other threads fill with rows while training runs. A prefetcher whose
    threads have this mark holds only one batch ahead by default, so that training sees the rows
    that were queued most recently.
    """
    if _this_thread.owner is not None:
        _this_thread.owner.live_input = True


def register_for_forks(owner: _Forkable) -> None:
    """Registers `owner`, so that each forked child process calls `owner._reset_after_fork()`."""
    _forkable[id(owner)] = owner


class LostLock:
    """In a forked child, replaces a lock that a thread of the parent held at the fork.

    The thread that held the lock does not exist in the child, so the real lock would never be
    released. Entering a `LostLock` raises an error instead of blocking for ever, so code that takes
    the lock needs no test for a fork.
    """

    def __init__(self, message: str) -> None:
        self._message = message

    def acquire(self, blocking: bool) -> bool:
        """Returns False, since this object replaces a lock that is never released after a fork."""
        return False

    def __enter__(self) -> NoReturn:
        raise RuntimeError(self._message)

    def __exit__(self, *exception: object) -> None: ...


class LockedIterator:
    """A base class that gives an iterator a lock, so that several threads can call `next` on it."""

    def __init__(self) -> None:
        self._next_lock = threading.RLock()
        self._spare_memory = host_arrays.spare_memory()
        register_for_forks(self)

    def _reset_after_fork(self) -> None:
        if self._next_lock.acquire(blocking=False):
            self._next_lock.release()
        else:
            self._next_lock = LostLock(_FORKED)  # type: ignore[assignment]


class Threads:
    """Daemon threads that stop together, and the lock that guards what they share.

    The threads must never refer to the iterator that the user holds. The iterator's finalizer
    stops them, and would never run while they kept the iterator alive.

    Args:
        settings: JAX's settings in the threads. The default is those of the thread that calls
            `start` first.
        after: A stopped group whose threads must end before these begin, because both read the same
            source, which may not be thread-safe.
    """

    def __init__(self, settings: Settings | None = None, after: "Threads | None" = None) -> None:
        # The lock is reentrant because the garbage collector may run an iterator's finalizer, which
        # calls `stop`, in a thread that already holds the lock.
        self.lock = threading.RLock()
        self.stopped = False
        self.live_input = False
        self._settings = settings
        self._forked = False
        self._earlier = after.alive() if after else []
        self._threads = list(self._earlier)
        self._conditions: list[threading.Condition] = []
        _owners.add(self)
        register_for_forks(self)

    def condition(self) -> threading.Condition:
        """Returns a new condition on the shared lock, which `stop` notifies."""
        condition = threading.Condition(self.lock)
        self._conditions.append(condition)
        return condition

    def start(self, name: str, target: Callable[[], None]) -> None:
        """Runs `target` in a new thread, unless these threads have been stopped."""
        self._settings = self._settings or Settings.current()
        # The new thread runs in a copy of this thread's context variables, so that it inherits
        # NumPy's `errstate` and the `Timings` object that the prefetcher collects its statistics
        # in.
        run = partial(contextvars.copy_context().run, self._run, self._settings, target)
        thread = threading.Thread(target=run, name=f"jaxlayers-{name}", daemon=True)
        with self.lock:
            if not self.stopped:
                self._threads.append(thread)
                thread.start()

    def _run(self, settings: Settings, target: Callable[[], None]) -> None:
        _this_thread.owner = self
        self.wait_for_earlier()
        with settings.applied():
            target()

    def stop(self) -> None:
        """Tells the threads to end and wakes the waiting ones, but does not join them."""
        with self.lock:
            self.stopped = True
            for condition in self._conditions:
                condition.notify_all()

    def close(self) -> None:
        """Stops the threads and waits briefly for them to end. A blocked thread is abandoned."""
        self.stop()
        self.join(time.monotonic() + _GRACE_SECONDS)

    def join(self, deadline: float | None = None) -> None:
        """Waits for the stopped threads to end, until `deadline` on the monotonic clock."""
        for thread in self.alive():
            thread.join(None if deadline is None else max(deadline - time.monotonic(), 0))

    def wait_for_earlier(self) -> None:
        """Waits until the threads of the group that the constructor got as `after` have ended.

        That stopped group read the same source as this one, and the source may not be thread-safe.
        """
        for thread in self._earlier:
            thread.join()

    def refuse_after_fork(self) -> None:
        """Raises an error if this process was forked while the threads were running."""
        if self._forked:
            raise RuntimeError(_FORKED)

    def _reset_after_fork(self) -> None:
        if self._threads:
            self._forked = not self.stopped
            # The child gets a new lock, since the old lock may be held by one of the parent's
            # threads, which do not exist in the child.
            self.lock, self.stopped = threading.RLock(), True
            self._earlier, self._threads, self._conditions = [], [], []

    def alive(self) -> list[threading.Thread]:
        """Returns the threads that still run, apart from the calling one."""
        return [t for t in self._threads if t.is_alive() and t is not threading.current_thread()]


class Pool:
    """Runs tasks first in, first out, in up to `size` threads of a `Threads` group.

    With `size=0`, a task runs in the thread that first asks for its result.
    """

    def __init__(self, threads: Threads, size: int, name: str) -> None:
        self.threads = threads
        self.size = size
        self.finished = threads.condition()
        self._submitted = threads.condition()
        self._name = name
        self._started = 0
        self._waiting: deque[Task] = deque()

    def submit(self, function: Callable[[], T]) -> "Task[T]":
        """Queues a call of `function`."""
        task = Task(self, function)
        with self.threads.lock:
            if self.size and not self.threads.stopped:
                self._waiting.append(task)
                self._submitted.notify()
                if self._started < self.size:
                    self.threads.start(self._name, self._work)
                    self._started += 1
        return task

    def _work(self) -> None:
        while True:
            with self.threads.lock:
                self._submitted.wait_for(lambda: self._waiting or self.threads.stopped)
                if self.threads.stopped:
                    self._waiting.clear()
                    return
                task = self._waiting.popleft()
            task.run()
            # Without this, the variable would keep the task's result alive while the thread is
            # idle.
            del task


class Task(Generic[T]):
    """A call that is made once, and whose result or exception any thread can wait for."""

    _value: T

    def __init__(self, pool: Pool, function: Callable[[], T]) -> None:
        self._pool = pool
        self._function: Callable[[], T] | None = function
        self._error: BaseException | None = None
        self._claimed = pool.size > 0
        self.done = False

    def run(self) -> None:
        """Calls the task's function in the current thread, and stores its result or exception."""
        assert self._function is not None
        try:
            self._value = self._function()
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and not self._pool.size:
                # A pool with no threads runs the task in the thread that calls `result`, where
                # Ctrl-C can interrupt it. That is no failure of the task, so it is not stored.
                # Clearing `_claimed` lets the next call of `result` run the task again.
                self._claimed = False
                raise
            if self._pool.threads.stopped:
                # The pool has been stopped, so nobody will ask for this error. It is not stored,
                # because its traceback would keep batches in memory.
                return
            self._error = error
        with self._pool.threads.lock:
            self._function = None
            self.done = True
            self._pool.finished.notify_all()
        # A stored error's traceback refers to this frame. Deleting `self` from the frame avoids the
        # reference cycle task -> error -> frame -> task.
        del self

    def wait(self) -> None:
        """Waits until the task is done, or until the threads of its pool are told to stop.

        Raises `Stopped` if the calling thread belongs to a group of `Threads` that is told to stop.
        """
        with self._pool.threads.lock:
            while not (self.done or self._pool.threads.stopped):
                wait_unless_stopped(self._pool.finished, float("inf"))

    def result(self) -> T:
        """Waits for the task's function, and returns its result or raises its exception.

        Raises `Stopped` if the pool's threads are told to stop before the function has finished.
        """
        if not self.done:
            threads = self._pool.threads
            with threads.lock:
                # In a pool with no threads, the first caller runs the task itself.
                mine = not (self._claimed or threads.stopped)
                if mine:
                    self._claimed = True
                while not (mine or self.done or threads.stopped):
                    self._pool.finished.wait()
            if mine:
                self.run()
            if not self.done:
                raise Stopped
        if self._error is None:
            return self._value
        try:
            raise self._error
        finally:
            # The raised error's traceback refers to this frame. Deleting `self` from the frame
            # avoids the reference cycle task -> error -> frame -> task.
            del self


def _in_native_library(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    return frame is not None and any(
        caller.f_globals.get("__name__", "").startswith(_NATIVE_LIBRARIES)
        for caller, _ in traceback.walk_stack(frame)
    )


def _after_fork() -> None:
    for owner in list(_forkable.values()):
        owner._reset_after_fork()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


@atexit.register
def _stop_all() -> None:
    owners = list(_owners)
    start = time.monotonic()
    for owner in owners:
        owner.stop()
    for owner in owners:
        owner.join(start + _GRACE_SECONDS)
        for thread in owner.alive():
            while _in_native_library(thread) and time.monotonic() < start + _NATIVE_GRACE_SECONDS:
                thread.join(_GRACE_SECONDS)
