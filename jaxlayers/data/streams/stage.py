"""What the streams that regroup another stream's rows have in common."""

import abc
from collections.abc import Iterable

from jaxlayers.data.core.stream import Stream, as_stream
from jaxlayers.data.core.threads import Stopped, TakesTurns
from jaxlayers.data.core.trees import Batch


class Stage(TakesTurns, Stream):
    """A stream over another, with no threads. Its batches are arrays of its own.

    Its state holds no rows, but a state of the stream below from which to read them again.
    """

    fresh = True

    def __init__(self, batches: Iterable[Batch]) -> None:
        super().__init__()
        self._source = as_stream(batches)
        self._opened_here = self._source is not batches
        self.shard, self.endless = self._source.shard, self._source.endless
        self._closed = False

    def _reopen(self) -> None:
        """Follows a new state of the stream below, which may have added or removed its end."""
        self._closed, self.endless = False, self._source.endless

    @abc.abstractmethod
    def _make(self) -> Batch:
        """Returns the next batch. One thread at a time calls it, and again after an interrupt."""

    def __next__(self) -> Batch:
        try:
            with self._turn:
                if self._closed:
                    raise StopIteration
                return self._make()
        except (KeyboardInterrupt, Stopped):  # Whoever was reading has left, but the rows stay.
            self.pause()  # A notebook keeps the last traceback, which must keep no threads alive.
            raise
        except Exception:
            self.close()
            raise

    def close(self) -> None:
        """Ends the iteration. An iterator that it was given stays open."""
        self._closed = True
        if self._opened_here:
            self._source.close()
        else:
            self._source.pause()

    def pause(self) -> None:
        """Ends the threads below."""
        self._source.pause()
