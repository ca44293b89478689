"""Sends batches to the device while the step before them runs.

`Stream.lookahead` reads the source, the thread in `sender.py` sends its batches with `transfer.py`,
and `next` takes them from that thread's queue. The saved position moves only in `next`: if batches
0 to 4 are on the device and two have been handed out, a restored state goes on with batch 2.
"""

import time
import weakref
from collections.abc import Callable, Iterable, Sized
from typing import NamedTuple

import jax
import numpy as np

from jaxlayers.data.core import checks, timing
from jaxlayers.data.core.stream import State, Stream, as_stream, length
from jaxlayers.data.core.threads import LockedIterator, Threads, note_live_input
from jaxlayers.data.core.trees import Batch
from jaxlayers.data.device.sender import Sender
from jaxlayers.data.device.transfer import Placement, Transfer

_fold_in = jax.jit(jax.random.fold_in)


def prefetch_to_device(
    iterable: Iterable[Batch],
    size: int | None = None,
    *,
    sharding: Placement = None,
    transform: Callable[..., Batch] | None = None,
    key: jax.Array | None = None,
    start: bool = True,
) -> "Prefetcher":
    """Reads batches in a background thread and puts them on the device ahead of time.

    The thread follows the default device, the mesh and the x64 setting that hold at this call.
    Leaves that are not numbers, such as strings, stay on the host. An exception in the source is
    raised by `next`, after the batches before it.

    If the thread is blocked in the source, closing the prefetcher waits briefly and then abandons
    it. But a thread that is waiting for a `RebatchingQueue` ends, and takes no further rows.
    Several threads may call `next`, and each batch goes to one of them. In a forked child, `next`
    raises.

    Args:
        iterable: A `DataLoader`, a `Stream`, or any other iterable of pytrees.
        size: The most batches to hold ahead, at most 1,000,000. The default is two, or a few MiB of
            batches if they are small. If the batches come from a `RebatchingQueue`, the default is
            one, so that training sees recent rows.
        sharding: A device, a `Sharding`, a `PartitionSpec` or a pytree prefix of them. In a job of
            several processes, each gives its slice of the batch and gets global arrays.
        transform: Called in `next` with the device batch, as `transform(batch)`. Jit it.
        key: If given, the call is `transform(batch, key)`, with `key` folded with the batch number.
            A `DataLoader`'s batches are numbered from the start of its first epoch.
        start: Whether the thread starts now, or with the first `next`.

    Returns:
        A `Stream` that also has `stats`.

    Examples:
        >>> import numpy as np
        >>> import jaxlayers as jl
        >>> loader = jl.DataLoader(np.arange(4), batch_size=2, shuffle=False)
        >>> list(jl.prefetch_to_device(loader))
        [Array([0, 1], dtype=int32), Array([2, 3], dtype=int32)]
    """
    size = None if size is None else checks.integer("size", size, 1, checks.MOST_BATCHES_SENT)
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be a function of the batch, but got {transform!r}.")
    if key is not None and transform is None:
        raise ValueError("key is only used by transform(batch, key); pass one, or drop the key.")
    return Prefetcher(iterable, sharding, size, transform, key, start)


class _Waiting(NamedTuple):
    batches: int
    wait_seconds: float
    wait_fraction: float


class Stats(_Waiting):
    """Whether training waits for its input, and where the input's time goes.

    As a tuple it holds the first three attributes. The seconds of reading, transforms and transfer
    are summed over all threads and worker processes, so together they can exceed the elapsed time.

    Attributes:
        batches: How many batches have been handed out.
        wait_seconds: How long `next` has waited for them.
        wait_fraction: That wait, as a share of the time from the first `next` to the latest.
        startup_seconds: How long the first batch took to reach the device. This includes opening
            files and starting worker processes.
        read_seconds: Time in the source or dataset, and in stages such as `pack`.
        transform_seconds: Time in `row_transform`, `collate` and `transform`.
        transfer_seconds: Time in moving batches between processes, and to the device.
    """

    startup_seconds = 0.0
    read_seconds = 0.0
    transform_seconds = 0.0
    transfer_seconds = 0.0

    def _asdict(self) -> dict[str, float]:
        return super()._asdict() | vars(self)

    def __repr__(self) -> str:
        times = "".join(f", {name}={seconds:.3g}" for name, seconds in vars(self).items())
        return (
            f"Stats(batches={self.batches}, wait_seconds={self.wait_seconds:.3g}, "
            f"wait_fraction={self.wait_fraction:.3g}{times})"
        )


class Prefetcher(LockedIterator, Stream):
    """The iterator that `prefetch_to_device` returns. Dropping it ends its thread."""

    def __init__(
        self,
        batches: Iterable[Batch],
        sharding: Placement,
        size: int | None,
        transform: Callable[..., Batch] | None,
        key: jax.Array | None,
        start: bool,
    ) -> None:
        super().__init__()
        self._source = source = as_stream(batches)
        self._transfer = Transfer(sharding, source.shard)
        self.shard = None if self._transfer.makes_global else source.shard
        self._left = length(source if isinstance(source, Sized) else batches)
        self.lists_rows = source.lists_rows and transform is None
        self._size = size
        self._transform = transform
        self._key = key
        self._eager = start
        # Each batch's random key is `key` folded with the batch's number. A loader numbers its
        # batches across epochs, and the count starts from there, so a new prefetcher for each epoch
        # does not repeat the keys.
        self.number = source.number
        self._batches = 0
        self._waited = self._first_time = self._latest_time = 0.0
        self._timings = timing.Timings()
        self._sender: Sender | None = None
        self._earlier_startup = 0.0
        self._reset()

    def _reset(self) -> None:
        self._threads = Threads(self._transfer.settings)
        self._earlier_startup += self._startup()
        self._sender = None
        self._source_state = self._source.get_state
        self.endless = self._source.endless
        self._closed = False
        if self._eager:
            self._start()

    def _start(self) -> Sender:
        weakref.finalize(self, self._threads.stop)
        with timing.collected(self._timings):
            ahead = self._source.lookahead(self._threads, self._transfer.own)
            self._advance, self._source_state = ahead.advance, ahead.get_state
            self._sender = sender = Sender(self._threads, ahead.take, self._transfer, self._size)
        return sender

    def __next__(self) -> Batch:
        self._threads.refuse_after_fork()
        try:
            with self._next_lock:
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
                if self._threads.live_input:
                    # The batches come from a `RebatchingQueue`, which is filled while training
                    # runs. This prefetcher then holds only one batch ahead by default, so that the
                    # rows are recent. If the caller is the thread of another prefetcher, this call
                    # tells that prefetcher to do the same.
                    note_live_input()
                # The batch stays queued until the transform returns, so Ctrl-C loses no batch.
                batch = sender.ready[0]
                if self._transform is not None:
                    key, number = self._key, self.number % 2**32
                    keys = () if key is None else (_fold_in(key, np.uint32(number)),)
                    called = time.perf_counter()
                    batch = checks.call("The prefetcher's transform", self._transform, batch, *keys)
                    self._timings.add("transform", time.perf_counter() - called)
                self._latest_time = time.perf_counter()
                sender.pop()
                self._advance()
                self.number += 1
                self._batches += 1
                if self._left:
                    self._left -= 1
                return batch
        except Exception as error:
            if isinstance(error, IndexError) and self._closed:
                # Another thread has just called `close`, which emptied the queue of ready batches.
                raise StopIteration from None
            self.close()
            raise
        finally:
            # A notebook keeps the last traceback, and with it this frame's variables. They must not
            # keep the prefetcher's threads or its batches alive.
            self = sender = batch = None  # type: ignore[assignment]

    def close(self) -> None:
        """Ends the iteration and discards the read-ahead. Any thread may call it."""
        self._closed = True
        if self._sender is not None:
            self._sender.discard()
        self._threads.close()
        self._source.pause()

    @property
    def stats(self) -> Stats:
        """How long `next` has waited, and where the threads and workers have spent their time."""
        elapsed = self._latest_time - self._first_time
        stats = Stats(self._batches, self._waited, self._waited / elapsed if elapsed > 0 else 0.0)
        seconds = self._timings.seconds
        stats.startup_seconds = self._earlier_startup + self._startup()
        stats.read_seconds = seconds["read"]
        stats.transform_seconds = seconds["transform"]
        stats.transfer_seconds = seconds["transfer"]
        return stats

    def _startup(self) -> float:
        return 0.0 if self._sender is None else self._sender.startup_seconds

    def get_state(self) -> State:
        """Returns a state that resumes after the last batch handed out, not the last read ahead."""
        source = self._source_state()
        return {"version": checks.STATE_VERSION, "batch_number": self.number, "source": source}

    def set_state(self, state: State) -> None:
        """Resumes from a state that `get_state` returned, once any read under way has ended."""
        self._threads.refuse_after_fork()
        checks.state(state, {"version", "batch_number", "source"}, "prefetch_to_device")
        number = checks.integer("The state's batch_number", state["batch_number"], 0)
        with self._next_lock:
            before, was_open = self._source_state(), not self._closed
            self.close()
            self._threads.join()
            try:
                self._source.set_state(state["source"])
            except Exception:
                # The source refused the state, so this prefetcher must go on from where it was.
                # `close` discarded the batches that had been read ahead, so the source is rewound
                # to read them again.
                if was_open:
                    self._source.set_state(before)
                    self._reset()
                raise
            self.number, self._left = number, length(self._source)
            self._reset()

    def __len__(self) -> int:
        if self._left is None:
            raise TypeError("The batches that are being prefetched have no known end or length.")
        return self._left

    def __repr__(self) -> str:
        status = "not started" if self._sender is None else f"{len(self._sender.ready)} ready"
        stats = self.stats
        return (
            f"<prefetch_to_device of {self._source!r}: {'closed' if self._closed else status}, "
            f"{stats.batches:,} batches handed out, {stats.wait_fraction:.1%} of the time spent "
            "waiting>"
        )
