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
# What `snapshot` gives for a stream that cannot be saved.
NO_STATE = object()


class NotResumable(TypeError):
    """The position of a stream, or of one below it, cannot be saved."""


class Lookahead(NamedTuple):
    """Reads a stream ahead of its consumer.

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
    """An iterator of batches whose position can be saved. Any stack of streams resumes exactly.

    A loader's iterator is a stream, and so are the results of `batch`, `rebatch`, `pack` and
    `prefetch_to_device`. Subclass it for a stage of your own: a plain generator would hide the
    state and the shard from the stages above it.

    Attributes:
        shard: `(index, count)` if the batches are one slice each of global batches.
        endless: Whether the stream is known never to end. `pack` takes a shard only if so.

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
    # The number of the next batch, counted from the start of epoch 0 where that is known. The
    # prefetcher folds it into its random key.
    number = 0
    # Whether a batch or state never changes once it is returned, so that no stage needs to copy it.
    fresh = False
    # Whether each batch is a list of rows, as with `collate=list`. The batch itself cannot show
    # this, because a list of rows looks like a pytree whose leaves are columns.
    lists_rows = False

    @abc.abstractmethod
    def __next__(self) -> Batch: ...

    @abc.abstractmethod
    def get_state(self) -> State:
        """Returns the position after the last batch handed out, or raises `NotImplementedError`."""

    @abc.abstractmethod
    def set_state(self, state: State) -> None:
        """Goes to a saved position, after `close` too. A state that is refused changes nothing."""

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the iteration and its threads. Any thread may call it."""

    def pause(self) -> None:  # noqa: B027
        """Ends the threads but keeps the position. It does nothing while a `next` is running."""

    def lookahead(self, threads: Threads, own: Callable[[Batch], Batch]) -> Lookahead:
        """Starts to read ahead in `threads`. `own` copies a batch that its source may overwrite."""
        # With its own thread, a slow source makes its next batch while the last is being sent.
        reader = Pool(threads, 1, "reader")
        reads: deque[Task[list[Batch]]] = deque()
        states = deque([snapshot(self)])

        def batches() -> Iterator[list[Batch]]:
            for batch in self:
                batch = batch if self.fresh else own(batch)
                states.append(snapshot(self))
                # A closing prefetcher calls `pause`, which does nothing while a read is running. So
                # if the prefetcher closed during this read, `pause` is called again.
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
        return True  # Python would otherwise call `__len__`, which raises on an endless stream.


def snapshot(stream: Stream) -> State:
    """Returns a stream's state, safe from later changes, or `NO_STATE`."""
    try:
        return stream.get_state() if stream.fresh else copy.deepcopy(stream.get_state())
    except (NotResumable, NotImplementedError):
        return NO_STATE


def saved(stream: Stream, state: State) -> State:
    """Returns a copy of a `snapshot`, or raises the stream's own error if it has no state."""
    if state is NO_STATE:
        stream.get_state()
        raise NotResumable("The stream below gave no state when it was read, so none was kept.")
    return copy.deepcopy(state)


def length(batches: object) -> int | None:
    """Returns how many batches are left, if that is known."""
    # `len` raises TypeError on an endless loader, and on PyTorch's over a dataset with no length.
    # It raises OverflowError if the length does not fit into 63 bits.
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
    """Any other iterator. It can be saved if it has `get_state` and `set_state`, as Grain's do."""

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
