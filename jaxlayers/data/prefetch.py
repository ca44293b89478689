"""Sends batches to the device while the step before them runs."""

import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxlayers.data import checks
from jaxlayers.data.feeds import IteratorFeed, LoaderFeed
from jaxlayers.data.iterator import LoaderIterator
from jaxlayers.data.sender import Sender
from jaxlayers.data.threads import Threads
from jaxlayers.data.transfer import Transfer

_fold_in = jax.jit(jax.random.fold_in)


def prefetch_to_device(
    iterable: Iterable[Any],
    size: int | None = None,
    *,
    sharding: Any = None,
    transform: Callable[..., Any] | None = None,
    key: jax.Array | None = None,
    start: bool = True,
) -> "Prefetcher":
    """Reads batches in a background thread and puts them on the device ahead of time.

    The thread follows the default device, the mesh and the x64 setting that hold at this call.
    Leaves that are no numbers, such as strings, stay on the host. An exception in the source is
    raised by `next`, after the batches before it.

    Args:
        iterable: A `DataLoader`, or any other iterable of pytrees.
        size: The most batches to hold ahead. The default is two, or a few MiB of small ones.
        sharding: A device, a `Sharding`, a `PartitionSpec` or a pytree prefix of them. In a job of
            several processes, each gives its slice of the batch and gets global arrays.
        transform: Called in `next` with the device batch, as `transform(batch)`. Jit it.
        key: If given, the call is `transform(batch, key)`, with `key` folded with the batch number.
            A `DataLoader`'s batches are numbered from the start of its first epoch.
        start: Whether the thread starts now, or with the first `next`.

    Returns:
        An iterator and context manager with `close()`, `stats`, `get_state()` and `set_state()`.

    Examples:
        >>> import numpy as np
        >>> import jaxlayers as jl
        >>> loader = jl.DataLoader(np.arange(4), batch_size=2, shuffle=False)
        >>> list(jl.prefetch_to_device(loader))
        [Array([0, 1], dtype=int32), Array([2, 3], dtype=int32)]
    """
    size = None if size is None else checks.integer("size", size, 1)
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be a function of the batch, but got {transform!r}.")
    if key is not None and transform is None:
        raise ValueError("key is only used by transform(batch, key); pass one, or drop the key.")
    if isinstance(iterable, Mapping):
        raise TypeError("Expected an iterable of batches but got a dict; put it in a DataLoader.")
    iterator = iter(iterable)
    feed: LoaderFeed | IteratorFeed
    if isinstance(iterator, LoaderIterator):
        feed = LoaderFeed(iterator)
    else:
        feed = IteratorFeed(iterable, iterator)
    return Prefetcher(feed, Transfer(sharding, feed.shard), size, transform, key, start)


class Stats(NamedTuple):
    """Whether training waits for its input.

    Attributes:
        batches: How many batches have been handed out.
        wait_seconds: How long `next` has waited for them.
        wait_fraction: That, as a share of the time from the first `next` to the end of the latest.
    """

    batches: int
    wait_seconds: float
    wait_fraction: float


class Prefetcher:
    """The iterator that `prefetch_to_device` returns. Dropping it ends its thread."""

    def __init__(
        self,
        feed: LoaderFeed | IteratorFeed,
        transfer: Transfer,
        size: int | None,
        transform: Callable[..., Any] | None,
        key: jax.Array | None,
        start: bool,
    ) -> None:
        self._feed = feed
        self._transfer = transfer
        self._size = size
        self._transform = transform
        self._key = key
        self._eager = start
        self._number = feed.first_number
        self._batches = 0
        self._waited = self._first_time = self._latest_time = 0.0
        self._reset()

    def _reset(self) -> None:
        self._threads = Threads()
        self._sender: Sender | None = None
        self._closed = False
        if self._eager:
            self._start()

    def _start(self) -> Sender:
        weakref.finalize(self, self._threads.stop)
        take = self._feed.open(self._threads, self._transfer)
        self._sender = sender = Sender(self._threads, take, self._transfer, self._size)
        return sender

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            if self._closed:
                raise StopIteration
            sender = self._sender or self._start()
            self._first_time = self._first_time or time.perf_counter()
            if not sender.ready:
                asked = time.perf_counter()
                try:
                    sender.wait()
                finally:
                    self._latest_time = time.perf_counter()
                    self._waited += self._latest_time - asked
            # The batch stays in the queue for now, so that Ctrl-C in the transform loses nothing.
            batch, state = sender.ready[0]
            if self._transform is not None:
                number = np.uint32(self._number % 2**32)
                keys = () if self._key is None else (_fold_in(self._key, number),)
                batch = self._transform(batch, *keys)
            self._latest_time = time.perf_counter()
            sender.pop()
            self._feed.handed_out(state)
            self._number += 1
            self._batches += 1
            return batch
        except Exception as error:
            if isinstance(error, IndexError) and self._closed:
                raise StopIteration from None  # Another thread has just emptied the queue.
            self.close()
            raise
        finally:
            # A notebook keeps the last traceback, which must keep no threads or batches alive.
            self = sender = batch = None  # type: ignore[assignment]

    def close(self) -> None:
        """Ends the iteration and discards the read-ahead. Any thread may call it."""
        self._closed = True
        if self._sender is not None:
            self._sender.discard()
        self._threads.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def stats(self) -> Stats:
        """The number of batches handed out, and how long they were waited for."""
        elapsed = self._latest_time - self._first_time
        return Stats(self._batches, self._waited, self._waited / elapsed if elapsed > 0 else 0.0)

    def get_state(self) -> dict[str, Any]:
        """Returns the position after the last batch handed out, whatever has been read ahead."""
        source = self._feed.get_state()
        return {"version": checks.STATE_VERSION, "batch_number": self._number, "source": source}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes to a saved position. It first waits for a read that is under way to end."""
        checks.state(state, {"version", "batch_number", "source"}, "prefetch_to_device")
        number = checks.integer("The state's batch_number", state["batch_number"], 0)
        self._feed.check_state(state["source"])
        self.close()
        self._threads.join()
        self._feed.set_state(state["source"])
        self._number = number
        self._reset()

    def __len__(self) -> int:
        return self._feed.remaining()

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        status = "not started" if self._sender is None else f"{len(self._sender.ready)} ready"
        stats = self.stats
        return (
            f"<prefetch_to_device: {'closed' if self._closed else status}, {stats.batches:,} "
            f"batches handed out, {stats.wait_fraction:.1%} of the time spent waiting>"
        )
