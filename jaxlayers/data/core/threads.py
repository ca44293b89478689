"""The one owner of background threads and of their shutdown."""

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

# A thread that has not ended after this long is taken to be blocked in its source.
_GRACE_SECONDS = 0.5
# Python kills a daemon thread that wakes during shutdown, which aborts the process if the thread
# has C++ frames. So exit waits longer for one that is inside these libraries.
_NATIVE_LIBRARIES = ("jax.", "h5py.", "pyarrow.", "uproot.")
_NATIVE_GRACE_SECONDS = 10.0

# `stop` may run in a finalizer, where taking a lock that is not ours could deadlock. So a thread
# that waits on such a lock is not notified, and looks up this often.
_POLL_SECONDS = 0.05
_FORKED = (
    "This iterator was started before the process forked, and its threads stayed in the parent. "
    "Make a new iterator in the child."
)


class Stopped(Exception):
    """The threads that were to give a result have been stopped."""


class _Here(threading.local):
    owner: "Threads | None" = None


class _Forkable(Protocol):
    def _left_behind(self) -> None: ...


_here = _Here()
_owners: "weakref.WeakSet[Threads]" = weakref.WeakSet()
_forkable: "weakref.WeakValueDictionary[int, _Forkable]" = weakref.WeakValueDictionary()


def wait_unless_stopped(condition: threading.Condition, seconds: float) -> None:
    """Waits up to `seconds`, but raises `Stopped` in a thread of ours that is to end."""
    if _here.owner is None:
        condition.wait(None if seconds > threading.TIMEOUT_MAX else seconds)
        return
    condition.wait(min(seconds, _POLL_SECONDS))
    if _here.owner.stopped:
        raise Stopped


def stop_signal() -> Callable[[], bool]:
    """Returns a function that tells any thread whether the calling thread has been told to end."""
    owner = _here.owner
    return lambda: owner is not None and owner.stopped


def note_live_input() -> None:
    """Tells the calling thread's owner that what it reads goes stale while it waits."""
    if _here.owner is not None:
        _here.owner.live_input = True


def tell_of_forks(owner: _Forkable) -> None:
    """Has `owner._left_behind()` called in each forked child."""
    _forkable[id(owner)] = owner


class LostLock:
    """Takes the place of a lock in a forked child, so that no call has to test for a fork."""

    def __init__(self, message: str) -> None:
        self._message = message

    def acquire(self, blocking: bool) -> bool:
        """Fails, as it would with the real lock."""
        return False

    def __enter__(self) -> NoReturn:
        raise RuntimeError(self._message)

    def __exit__(self, *exception: object) -> None: ...


class TakesTurns:
    """An iterator that threads use one at a time, under `with self._turn`."""

    def __init__(self) -> None:
        self._turn = threading.RLock()
        self._spare_memory = host_arrays.spare_memory()
        tell_of_forks(self)

    def _left_behind(self) -> None:
        if self._turn.acquire(blocking=False):
            self._turn.release()
        else:
            self._turn = LostLock(_FORKED)  # type: ignore[assignment]


class Threads:
    """Daemon threads that stop together, and the lock that guards what they share.

    The threads must never refer to the object that the user holds: its finalizer stops them.

    Args:
        settings: JAX's settings in the threads. The default is those of whoever starts the first.
        after: Stopped threads that must end before these do anything, because what they read may
            not be safe in two threads.
    """

    def __init__(self, settings: Settings | None = None, after: "Threads | None" = None) -> None:
        # Reentrant, because the garbage collector may run a finalizer in a thread that holds it.
        self.lock = threading.RLock()
        self.stopped = False
        self.live_input = False
        self._settings = settings
        self._forked = False
        self._earlier = after.alive() if after else []
        self._threads = list(self._earlier)
        self._conditions: list[threading.Condition] = []
        _owners.add(self)
        tell_of_forks(self)

    def condition(self) -> threading.Condition:
        """Returns a new condition on the shared lock, which `stop` notifies."""
        condition = threading.Condition(self.lock)
        self._conditions.append(condition)
        return condition

    def start(self, name: str, target: Callable[[], None]) -> None:
        """Runs `target` in a new thread, unless these threads have been stopped."""
        self._settings = self._settings or Settings.current()
        # NumPy keeps `errstate` in a context variable.
        run = partial(contextvars.copy_context().run, self._run, self._settings, target)
        thread = threading.Thread(target=run, name=f"jaxlayers-{name}", daemon=True)
        with self.lock:
            if not self.stopped:
                self._threads.append(thread)
                thread.start()

    def _run(self, settings: Settings, target: Callable[[], None]) -> None:
        _here.owner = self
        self.wait_for_earlier()
        with settings.applied():
            target()

    def stop(self) -> None:
        """Tells every thread to end and wakes all that wait. Never waits for a thread."""
        with self.lock:
            self.stopped = True
            for condition in self._conditions:
                condition.notify_all()

    def close(self) -> None:
        """Stops the threads and gives them a moment to end; a blocked one is abandoned."""
        self.stop()
        self.join(time.monotonic() + _GRACE_SECONDS)

    def join(self, deadline: float | None = None) -> None:
        """Waits for the stopped threads to end, until `deadline` on the monotonic clock."""
        for thread in self.alive():
            thread.join(None if deadline is None else max(deadline - time.monotonic(), 0))

    def wait_for_earlier(self) -> None:
        """Waits for the threads that these come `after`."""
        for thread in self._earlier:
            thread.join()

    def refuse_after_fork(self) -> None:
        """Raises in a forked child of the process in which the threads run."""
        if self._forked:
            raise RuntimeError(_FORKED)

    def _left_behind(self) -> None:
        if self._threads:
            self._forked = not self.stopped
            # A thread that no longer exists may hold the lock.
            self.lock, self.stopped = threading.RLock(), True
            self._earlier, self._threads, self._conditions = [], [], []

    def alive(self) -> list[threading.Thread]:
        """Returns the threads that still run, apart from the calling one."""
        return [t for t in self._threads if t.is_alive() and t is not threading.current_thread()]


class Pool:
    """Runs tasks first in, first out. With no threads, a task runs when its result is wanted."""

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
            del task  # An idle thread must not keep a result alive.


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
        """Makes the call, in this thread."""
        assert self._function is not None
        try:
            self._value = self._function()
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and not self._pool.size:
                self._claimed = False  # Ctrl-C is no result: the next caller tries again.
                raise
            if self._pool.threads.stopped:
                return  # Nobody wants the error, and its frames hold on to other tasks' results.
            self._error = error
        with self._pool.threads.lock:
            self._function = None
            self.done = True
            self._pool.finished.notify_all()
        del self  # Or an error's traceback would lead back to the error, in a cycle.

    def wait(self) -> None:
        """Waits for the pool to run it, but not in a thread that is to end."""
        with self._pool.threads.lock:
            while not (self.done or self._pool.threads.stopped):
                wait_unless_stopped(self._pool.finished, float("inf"))

    def result(self) -> T:
        """Returns what the call returned, or raises what it raised, or `Stopped`."""
        if not self.done:
            threads = self._pool.threads
            with threads.lock:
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
            del self  # As in `run`.


def _in_native_library(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    return frame is not None and any(
        caller.f_globals.get("__name__", "").startswith(_NATIVE_LIBRARIES)
        for caller, _ in traceback.walk_stack(frame)
    )


def _after_fork() -> None:
    for owner in list(_forkable.values()):
        owner._left_behind()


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
