"""Adds up where the threads of a pipeline spend their time, for the prefetcher's `stats`.

The prefetcher starts its threads inside `collected(timings)`. A thread inherits the context of the
thread that started it, so every `with timed(...)` further down the pipeline, in a loader's workers
too, adds to the same `Timings`, and no stage has to pass them on.

Nested sections count once. If a section of reading takes 5 s, of which 3 s are inside a section of
transforms, then reading gets 2 s and transforms get 3 s.
"""

import contextlib
import contextvars
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Literal, TypeAlias, get_args

# "wait" is time spent waiting for another thread or process. It is kept apart from the other
# activities because that thread or process reports the same time as its own work.
Activity: TypeAlias = Literal["read", "transform", "transfer", "wait"]


class Timings:
    """The seconds that a pipeline's threads together spent reading, transforming and so on."""

    def __init__(self) -> None:
        self.seconds: dict[Activity, float] = dict.fromkeys(get_args(Activity), 0.0)
        self._lock = threading.Lock()

    def add(self, activity: Activity, seconds: float) -> None:
        """Adds `seconds` to the total of one activity, such as "read". Any thread may call it."""
        with self._lock:
            self.seconds[activity] += seconds


class _ThisThread(threading.local):
    # The total seconds of the finished `timed` blocks that are directly nested in this thread's
    # current `timed` block. The current block subtracts them from its own duration.
    nested = 0.0


_timings: contextvars.ContextVar[Timings | None] = contextvars.ContextVar("timings", default=None)
_this_thread = _ThisThread()


@contextlib.contextmanager
def collected(timings: Timings) -> Iterator[None]:
    """Chooses `timings` as the place where each `with timed(...)` adds the seconds it measures.

    The choice holds within this `with` block, and in the threads that the pipeline starts from it.
    """
    token = _timings.set(timings)
    try:
        yield
    finally:
        _timings.reset(token)


def report(seconds: Mapping[Activity, float]) -> None:
    """Adds a worker process's seconds for each activity, such as "read", to the current `Timings`.

    The current `Timings` is set by `with collected(...)`. Outside one, the seconds are discarded.
    """
    if (timings := _timings.get()) is not None:
        for activity, value in seconds.items():
            timings.add(activity, value)


class timed:
    """A context manager that adds its duration to the total of an activity, such as "read".

    Time spent in a nested `with timed(...)` is subtracted, so that no second is counted twice.
    """

    __slots__ = ("_activity", "_outer", "_start", "_timings")

    def __init__(self, activity: Activity) -> None:
        self._activity, self._timings = activity, _timings.get()

    def __enter__(self) -> None:
        if self._timings is not None:
            self._outer, _this_thread.nested = _this_thread.nested, 0.0
            self._start = time.perf_counter()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._timings is not None:
            elapsed = time.perf_counter() - self._start
            self._timings.add(self._activity, elapsed - _this_thread.nested)
            _this_thread.nested = self._outer + elapsed
