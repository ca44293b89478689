"""Requests to remote file systems, with a time-out, retries, and errors that show no secret.

fsspec's calls block and cannot be cancelled. So each attempt runs in a thread of its own, and the
caller waits for that thread. The caller stops waiting when the time is up, on Ctrl-C, and when its
iterator is closed. The attempt is then abandoned, and ends when its connection times out.

tenacity repeats an attempt whose failure may be temporary. With `retries=5`, a request that gets a
503 every time is made six times, with pauses of up to 0.25, 0.5, 1, 2 and 4 seconds in between.
"""

import dataclasses
import logging
import random
import tarfile
import threading
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import tenacity

from jaxlayers.data.core.tables import is_instance
from jaxlayers.data.core.threads import Stopped, stop_signal
from jaxlayers.data.sources.files.store import TransferError, without_secrets

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 30
# How often a waiting thread checks whether it has been told to end.
_POLL_SECONDS = 0.05
# A request that fails with one of these errors is not retried, because it would fail again. Other
# errors count as temporary: file systems raise too many kinds of temporary errors to list them.
_PERMANENT = (
    *(FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError),
    *(AttributeError, ImportError, LookupError, NotImplementedError, TypeError, ValueError),
    *(MemoryError, Stopped, tarfile.TarError, zipfile.BadZipFile),
)

_logger = logging.getLogger("jaxlayers")
# Randomizes the pauses between retries. It is a separate generator, because drawing from Python's
# global generator would change the random numbers of a seeded program.
_jitter = random.SystemRandom()


@dataclasses.dataclass(frozen=True)
class Retrying:
    """How often a request is repeated, and how many seconds each attempt may take."""

    retries: int
    timeout: float

    def request(
        self, action: str, call: Callable[[], T], stopped: Callable[[], bool] | None = None
    ) -> T:
        """Returns the result of `call`, with retries, and a thread and a time-out for each try.

        Args:
            action: What the call does, as in "fetch s3://bucket/a.parquet", for messages.
            call: Makes one attempt.
            stopped: Returns true when the wait should be abandoned with `Stopped`. By default, that
                is when the calling thread is told to end, as when its iterator is closed.
        """
        stopped = stopped or stop_signal()
        return self.repeat(action, partial(_attempt, call, self.timeout, stopped), stopped)

    def repeat(self, action: str, call: Callable[[], T], stopped: Callable[[], bool]) -> T:
        """Calls `call` in this thread, with no time-out, until it succeeds or no retry is left."""
        attempts = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_be_temporary),
            stop=tenacity.stop_after_attempt(1 + self.retries),
            wait=tenacity.wait_exponential(_FIRST_PAUSE_SECONDS, max=_LONGEST_PAUSE_SECONDS),
            before_sleep=partial(_log_retry, action),
            sleep=partial(_pause, stopped),
            reraise=True,
        )
        try:
            return attempts(call)
        except (MemoryError, Stopped):
            raise
        except Exception as error:
            failure = _final_error(action, error, attempts.statistics["attempt_number"])
        # This is outside the `except` block, so that the client's own error, whose text may hold a
        # signed URL, is not attached as the context and printed with the traceback.
        raise failure


def _attempt(call: Callable[[], T], timeout: float, stopped: Callable[[], bool]) -> T:
    """Runs `call` in a new thread, and waits for it no longer than `timeout` seconds."""
    outcome: Future[T] = Future()
    done = threading.Event()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)
        done.set()

    if stopped():
        raise Stopped
    # The request runs in a daemon thread, so that a stalled request does not keep the program from
    # exiting.
    threading.Thread(target=run, name="jaxlayers request", daemon=True).start()
    if not _wait(done, timeout, stopped):
        raise TimeoutError(f"no full answer within timeout={timeout:g} seconds")
    return outcome.result()


def _wait(event: threading.Event, seconds: float, stopped: Callable[[], bool]) -> bool:
    """Returns whether `event` was set in time. Raises `Stopped` once `stopped()` is true."""
    deadline = time.monotonic() + seconds
    while not event.wait(min(deadline - time.monotonic(), _POLL_SECONDS)):
        if stopped():
            raise Stopped
        if time.monotonic() >= deadline:
            return False
    return True


def _pause(stopped: Callable[[], bool], longest: float) -> None:
    """Sleeps for a random time, so that requests that failed together are not repeated together."""
    _wait(threading.Event(), _jitter.uniform(longest / 2, longest), stopped)


def _true_error(error: BaseException) -> BaseException:
    """Returns the time-out or HTTP error that caused `error`, if any, or else `error` itself.

    fsspec wraps every failed web request in a `FileNotFoundError`, sometimes in two nested ones,
    and `zipfile` wraps a failed request in a `BadZipFile`. This function unwraps both kinds.
    """
    cause: BaseException | None = error
    while isinstance(cause, FileNotFoundError | zipfile.BadZipFile):
        cause = cause.__cause__ or cause.__context__
    from_the_web = isinstance(cause, TimeoutError) or is_instance(cause, "aiohttp", "ClientError")
    return cause if cause and from_the_web else error


def _may_be_temporary(error: BaseException) -> bool:
    error = _true_error(error)
    if status := getattr(error, "status", None):
        # HTTP 408 is a time-out, 429 is too many requests, and 500 and above are server errors.
        return status in (408, 429) or status >= 500
    return isinstance(error, Exception) and not isinstance(error, _PERMANENT)


def _reason(error: BaseException) -> str:
    error = _true_error(error)
    return f"{type(error).__name__}: {without_secrets(str(error))}"


def _log_retry(action: str, state: tenacity.RetryCallState) -> None:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None
    # A retry after a time-out is logged as a warning, because the wait holds up the program. Other
    # failures are quick and routine, so their retries are logged as INFO.
    level = logging.WARNING if isinstance(_true_error(error), TimeoutError) else logging.INFO
    _logger.log(level, "Could not %s (%s); trying again.", action, _reason(error))


def _final_error(action: str, error: Exception, attempts: int) -> OSError:
    message = f"Could not {action} ({_reason(error)})"
    if _may_be_temporary(error):
        return TransferError(
            f"{message} in {attempts} attempt{'s' * (attempts > 1)}. Raise retries or timeout to "
            "wait longer. Once the server answers, set_state(get_state()) resumes an iterator."
        )
    kinds = (FileNotFoundError, NotADirectoryError, PermissionError)
    return next((kind for kind in kinds if isinstance(error, kind)), TransferError)(f"{message}.")
