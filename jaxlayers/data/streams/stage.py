"""The base class of the streams that regroup the rows of another stream."""

import abc
from collections.abc import Callable, Iterable, Mapping

from jaxlayers.data.core import tables
from jaxlayers.data.core.stream import Stream, as_stream
from jaxlayers.data.core.threads import LockedIterator, Stopped
from jaxlayers.data.core.trees import Batch


class Stage(LockedIterator, Stream):
    """A stream that reads from another stream, its source, and starts no threads.

    A stage's state holds no rows. It holds a state of the source, from which the rows that the
    stage had read but not handed out can be read again.

    Args:
        iterable: The user's input.
        wrap: Makes a stream of an input that is not a `Stream` already.
    """

    fresh = True

    def __init__(
        self, iterable: Iterable[Batch], wrap: Callable[[Iterable[Batch]], Stream] = as_stream
    ) -> None:
        super().__init__()
        if isinstance(iterable, Mapping) or tables.is_table(iterable):
            kind = type(iterable).__name__
            raise TypeError(
                f"Expected an iterable of examples or batches, but got a {kind}, whose items are "
                "its columns. Put it in a DataLoader."
            )
        self._source = iterable if isinstance(iterable, Stream) else wrap(iterable)
        self._opened_here = self._source is not iterable
        self.shard, self.endless = self._source.shard, self._source.endless
        self._closed = False

    def _reopen(self) -> None:
        """Marks this stream as open after `set_state`, and copies `endless` from its source.

        `endless` says that a stream never ends. A restored state can change that, because a
        loader's state includes the epoch at which it stops, if any.
        """
        self._closed, self.endless = False, self._source.endless

    def _describe(self, summary: str) -> str:
        """Returns a repr made of the stage's summary and the repr of its source."""
        return f"<{summary}{', closed' * self._closed}, from {self._source!r}>"

    @abc.abstractmethod
    def _make(self) -> Batch:
        """Returns the next batch.

        It is never called from two threads at once. After Ctrl-C it may be called again, and must
        then go on without losing rows.
        """

    def __next__(self) -> Batch:
        try:
            with self._next_lock:
                if self._closed:
                    raise StopIteration
                return self._make()
        except (KeyboardInterrupt, Stopped):
            # After an interruption the stage stays open, so that a later `next` can continue. But
            # the source's threads are ended: a notebook stores the last traceback, which refers to
            # this stage, and so would keep those threads alive.
            self.pause()
            raise
        except Exception:
            self.close()
            raise

    def close(self) -> None:
        """Ends the iteration.

        The source is closed too, unless the user passed in a `Stream`, which is only paused.
        """
        self._closed = True
        if self._opened_here:
            self._source.close()
        else:
            self._source.pause()

    def pause(self) -> None:
        """Ends the source's threads. They start again when the next batch is requested."""
        self._source.pause()
