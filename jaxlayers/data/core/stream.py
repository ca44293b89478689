"""`Stream`, the resumable iterator that each stage of a pipeline reads from and implements."""

import abc
import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple, Self, TypeAlias

from jaxlayers.data.core.threads import Pool, Task, Threads
from jaxlayers.data.core.timing import timed
from jaxlayers.data.core.trees import Batch

# The state of this package's streams is a JSON dict. Another library's iterator may use any type.
State: TypeAlias = Any
# The marker that `snapshot` returns in place of a state if a stream's progress cannot be saved.
NO_STATE = object()


class NotResumable(TypeError):
    """Raised when a stream, or a stream that it reads from, cannot save how far it has read."""


class Lookahead(NamedTuple):
    """The three functions through which the prefetcher reads a stream ahead of its consumer.

    Attributes:
        take: `take(most)` waits for a batch, and returns a list of up to `most` that are ready, or
            an empty list at the end. The stream never changes a batch that it has returned.
        advance: Notes that one more batch has been handed to the consumer.
        get_state: Returns the state after the last batch that was handed to the consumer.
    """

    take: Callable[[int], list[Batch]]
    advance: Callable[[], None]
    get_state: Callable[[], State]


class Stream(abc.ABC):
    """An iterator of batches that can save its progress, and later resume exactly from there.

    A loader's iterator is a stream, and so are the results of `batch`, `rebatch`, `pack` and
    `prefetch_to_device`. Subclass it for a stage of your own: a plain generator would hide the
    state and the shard from the stages above it.

    Attributes:
        shard: `(index, count)` if each global batch is cut into `count` slices, and this stream
            yields slice number `index`.
        endless: Whether the stream is known never to end. `pack` requires this of a stream that is
            one of several shards, which could otherwise run out after different numbers of batches.

    Examples:
        >>> import numpy as np
        >>> import jaxlayers as jl
        >>> class Doubled(jl.Stream):
        ...     def __init__(self, batches):
        ...         self.batches, self.shard = batches, batches.shard
        ...     def __next__(self):
        ...         return 2 * next(self.batches)
        ...     def get_state(self):
        ...         return self.batches.get_state()
        ...     def set_state(self, state):
        ...         self.batches.set_state(state)
        ...     def close(self):
        ...         self.batches.close()
        >>> loader = jl.DataLoader(np.arange(6), 3, shuffle=False)
        >>> with jl.rebatch(Doubled(iter(loader)), 2) as batches:
        ...     state = batches.get_state()
        ...     print(next(batches), next(batches))
        ...     batches.set_state(state)
        ...     print(next(batches))
        [0 2] [4 6]
        [0 2]
    """

    shard: tuple[int, int] | None = None
    endless = False
    # The number of the next batch, counted from the start of epoch 0 if the stream knows its
    # epochs. `prefetch_to_device` folds this number into the random key that it gives to its
    # transform.
    number = 0
    # True if the stream never modifies a batch or a state after returning it. The stages that read
    # from the stream then need not copy its batches and states.
    fresh = False
    # Whether each batch is a list of rows, as with `collate=list`. The batch itself cannot show
    # this, because a list of rows looks like a pytree whose leaves are columns.
    lists_rows = False

    @abc.abstractmethod
    def __next__(self) -> Batch: ...

    @abc.abstractmethod
    def get_state(self) -> State:
        """Returns a state that resumes after the last batch handed out.

        A stream that cannot be resumed raises `NotImplementedError`.
        """

    @abc.abstractmethod
    def set_state(self, state: State) -> None:
        """Resumes from a state that `get_state` returned, even if the stream has been closed.

        If the state is refused with an error, the stream stays where it was.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the iteration and its threads. Any thread may call it."""

    def pause(self) -> None:  # noqa: B027
        """Ends the stream's background threads, but lets a later `next` go on where it left off.

        It does nothing while a `next` is running.
        """

    def lookahead(self, threads: Threads, own: Callable[[Batch], Batch]) -> Lookahead:
        """Starts to read this stream ahead of its consumer, in a thread of the group `threads`.

        This default implementation saves the stream's state after each batch that it reads, so that
        it can report the state that belongs to the last batch handed to the consumer. `own(batch)`
        returns a copy of a batch, and is called if the stream might overwrite its batches later.
        """
        # Reading gets a thread of its own, so that a slow stream makes its next batch while the
        # prefetcher's thread is sending the previous batch to the device.
        reader = Pool(threads, 1, "reader")
        reads: deque[Task[list[Batch]]] = deque()
        states = deque([snapshot(self)])

        def batches() -> Iterator[list[Batch]]:
            for batch in self:
                batch = batch if self.fresh else own(batch)
                states.append(snapshot(self))
                # A closing prefetcher stops `threads`, and calls `pause` to end this stream's own
                # threads. But `pause` does nothing while a read is running. So if the prefetcher
                # closed during this read, `pause` is called again.
                if threads.stopped:
                    self.pause()
                yield [batch]

        remaining = batches()

        def read() -> list[Batch]:
            with timed("read"):
                return next(remaining, [])

        def take(most: int) -> list[Batch]:
            while len(reads) < min(most, 2):
                reads.append(reader.submit(read))
            return reads.popleft().result()

        return Lookahead(take, states.popleft, lambda: saved(self, states[0]))

    def __iter__(self) -> Self:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        shard = "" if self.shard is None else f", shard={self.shard}"
        return f"<{type(self).__name__} stream{shard}{', endless' * self.endless}>"

    def __bool__(self) -> bool:
        # Without `__bool__`, Python would call `__len__`, which raises on an endless stream.
        return True


def snapshot(stream: Stream) -> State:
    """Returns a stream's state, copied if it might change later, or `NO_STATE` if it has none."""
    try:
        return stream.get_state() if stream.fresh else copy.deepcopy(stream.get_state())
    except (NotResumable, NotImplementedError):
        return NO_STATE


def saved(stream: Stream, state: State) -> State:
    """Returns a copy of a state that `snapshot` returned.

    If that state is `NO_STATE`, this calls `stream.get_state()`, so that the stream raises its own
    explanation of why it cannot be saved.
    """
    if state is NO_STATE:
        stream.get_state()
        raise NotResumable("The stream below gave no state when it was read, so none was kept.")
    return copy.deepcopy(state)


def length(batches: object) -> int | None:
    """Returns how many batches are left, if that is known."""
    # `len` raises TypeError on an endless loader, and on a PyTorch loader whose dataset has no
    # length. `len` raises OverflowError if the length does not fit into 63 bits.
    with contextlib.suppress(TypeError, OverflowError):
        if isinstance(batches, Sized):
            return len(batches)
    return None


def as_stream(batches: Iterable[Batch]) -> Stream:
    """Returns an iterator over `batches` as a stream."""
    if isinstance(batches, Mapping):
        raise TypeError("Expected an iterable of batches but got a dict; put it in a DataLoader.")
    iterator = iter(batches)
    return iterator if isinstance(iterator, Stream) else _Foreign(iterator)


class _Foreign(Stream):
    """Wraps an iterator that is not a `Stream`, such as a generator or another library's loader.

    Its progress can be saved if the iterator has `get_state` and `set_state`, as the iterators of
    the data loading library Grain do.
    """

    def __init__(self, iterator: Iterator[Batch]) -> None:
        self._iterator = iterator

    def __next__(self) -> Batch:
        return next(self._iterator)

    def __repr__(self) -> str:
        return f"<{type(self._iterator).__name__}>"

    def _resumable(self) -> Any:
        if not (hasattr(self._iterator, "get_state") and hasattr(self._iterator, "set_state")):
            raise NotResumable(
                f"A {type(self._iterator).__name__} has no get_state and set_state, so its "
                "position cannot be saved. Pass a DataLoader itself, a jaxlayers.Stream, or an "
                "iterator with the two methods."
            )
        return self._iterator

    def get_state(self) -> State:
        return self._resumable().get_state()

    def set_state(self, state: State) -> None:
        self._resumable().set_state(copy.deepcopy(state))

    def close(self) -> None:
        """Does nothing: the user owns the iterator, and a running generator cannot be closed."""
