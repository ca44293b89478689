"""A loader's iterator, which holds the number of the next batch and starts the workers.

Batches are numbered from the start of epoch 0, and the number of the next batch is all that the
iterator needs in order to resume. With 10 batches an epoch, the number 23 is saved as epoch 2,
batch 3. The workers read ahead without changing that number. So pausing or restoring only discards
the workers' results, and new workers start from the number.
"""

import dataclasses
import warnings
import weakref
from collections.abc import Callable

from jaxlayers.data.core import checks
from jaxlayers.data.core.stream import Lookahead, State, Stream
from jaxlayers.data.core.threads import LockedIterator, Stopped, Threads
from jaxlayers.data.core.trees import Batch
from jaxlayers.data.loader.batches import BatchMaker
from jaxlayers.data.loader.ordered_source import OrderedSource
from jaxlayers.data.loader.workers import ReadAhead, WorkerOptions


@dataclasses.dataclass
class NextStart:
    """The epoch and order with which a loader's next iterator starts. Iterators update it."""

    ordered: OrderedSource
    epoch: int = 0


class LoaderIterator(LockedIterator, Stream):
    """The batches of one `iter(loader)`. Its threads start with the first `next`."""

    fresh = True

    def __init__(
        self,
        next_start: NextStart,
        maker: BatchMaker,
        options: WorkerOptions,
        settings: dict[str, object],
        epochs: int | None,
    ) -> None:
        self.shard = (maker.schedule.index, maker.schedule.count)
        self.lists_rows = maker.collate is list and maker.transform is None
        self._next_start = next_start
        self._ordered = next_start.ordered
        self._maker = maker
        self._options = options
        self._settings = settings
        self._epochs = epochs
        self._per_epoch = maker.schedule.per_epoch
        super().__init__()
        self._threads = Threads()
        self._workers: ReadAhead | None = None
        self._move_to(next_start.epoch, 0, None if epochs is None else next_start.epoch + epochs)

    def _move_to(self, epoch: int, batch: int, end_epoch: int | None) -> None:
        """Moves this iterator to batch `batch` of `epoch`, to stop before the epoch `end_epoch`.

        It also sets the epoch at which the next `iter(loader)` starts: `end_epoch`, or if this
        iterator is endless, the first epoch that it has not begun.
        """
        self.number = epoch * self._per_epoch + batch
        self._end = None if end_epoch is None else end_epoch * self._per_epoch
        self.endless = end_epoch is None
        self._next_start.epoch = epoch + bool(batch) if end_epoch is None else end_epoch

    def __next__(self) -> Batch:
        try:
            with self._next_lock:
                number, workers, threads = self.number, self._workers, self._threads
                if threads.stopped or number == self._end:
                    threads.refuse_after_fork()
                    raise StopIteration
                if workers is None:
                    weakref.finalize(self, threads.stop)
                    workers = self._workers = self._start(threads)
                (batch,) = workers.take(number, 1)
                if number + 1 == self._end:
                    self.close()
                self._advance()
                return batch
        except Stopped:
            if threads.stopped:
                raise StopIteration from None
            # This iterator's workers were not stopped. So it is the thread that called `next` that
            # was told to end, such as the thread of a prefetcher that is closing. The iterator is
            # therefore only paused, and can be used again.
            self.pause()
            raise
        except Exception:
            self.close()
            raise
        except KeyboardInterrupt:
            # The user may have pressed Ctrl-C because a worker process hangs. So the processes are
            # ended, and the next call of `next` starts new ones.
            if self._options.processes is not None:
                self.pause()
                self._options.processes.close_if_idle()
            raise
        finally:
            # A notebook keeps the last traceback, and with it this frame's variables. Clearing
            # the variables lets an iterator that the user has dropped be garbage collected, which
            # ends its threads.
            self = workers = threads = None  # type: ignore[assignment]

    def _start(self, threads: Threads) -> ReadAhead:
        # With the loader's option `groups`, batches consist of groups of rows that share a label.
        # The schedule makes each batch's mask by asking the order which rows only pad a group. It
        # is given the order again here, because `set_state` may have switched to an older version.
        schedule = dataclasses.replace(self._maker.schedule, groups=self._ordered.groups)
        maker = dataclasses.replace(self._maker, schedule=schedule)
        return ReadAhead(threads, self._ordered, maker, self._options, self._end)

    def _advance(self) -> None:
        if self._end is None:
            self._next_start.epoch = max(self._next_start.epoch, self.number // self._per_epoch + 1)
        self.number += 1

    def lookahead(self, threads: Threads, own: Callable[[Batch], Batch]) -> Lookahead:
        """Lets the prefetcher take batches straight from this iterator's workers.

        The workers are started in `threads`, so closing `threads` ends them. The iterator's
        position moves only when the prefetcher hands a batch to its consumer.
        """
        self._threads.refuse_after_fork()
        taken = handed_out = self.number
        end = taken if self._threads.stopped else self._end
        self.pause()
        self._threads.wait_for_earlier()
        workers = self._start(threads)

        def take(most: int) -> list[Batch]:
            nonlocal taken
            batches = [] if taken == end else workers.take(taken, most)
            taken += len(batches)
            return batches

        def advance() -> None:
            nonlocal handed_out
            if self.number != handed_out:
                raise RuntimeError(
                    "The loader's iterator was moved while it was being prefetched, so batches "
                    "would be repeated or lost. Call next and set_state on the prefetcher only."
                )
            self._advance()
            handed_out += 1

        return Lookahead(take, advance, self.get_state)

    def close(self) -> None:
        """Ends the iteration and its threads. Any thread may call it."""
        self._threads.close()
        self._workers = None

    def pause(self) -> None:
        """Ends the worker threads, which a later `next` starts again at the same batch.

        It does nothing while another thread is inside `next`.
        """
        if self._workers is not None and self._next_lock.acquire(blocking=False):
            try:
                if not self._threads.stopped:
                    self._renew_threads()
            finally:
                self._next_lock.release()

    def _renew_threads(self) -> None:
        self.close()
        self._threads = Threads(after=self._threads)

    def get_state(self) -> State:
        """Returns the position after the last batch handed out, as a dict that JSON can store.

        The state is the same on all shards.
        """
        epoch, batch = divmod(self.number, self._per_epoch)
        return {
            "version": checks.STATE_VERSION,
            "epoch": epoch,
            "batch": batch,
            "end_epoch": None if self._end is None else self._end // self._per_epoch,
            **self._settings,
            "layout": self._ordered.layout,
        }

    def set_state(self, state: State) -> None:
        """Goes to a saved position. Iteration then ends where the saved iterator would have."""
        self._threads.refuse_after_fork()
        checks.state(state, set(self.get_state()), "a DataLoader's iterator")
        ordered = self._ordered.for_layout(state["layout"])
        checks.same_settings(state, self._settings | {"layout": ordered.layout}, "loader")
        epoch = checks.integer("The state's epoch", state["epoch"], 0)
        batch = checks.integer("The state's batch", state["batch"], 0)
        if batch >= self._per_epoch:
            raise ValueError(f"The state is at batch {batch}, but an epoch has {self._per_epoch}.")
        end = state["end_epoch"]
        if end is not None:
            end = checks.integer("The state's end_epoch", end, epoch + bool(batch))
        self._warn_of_an_early_end(end)
        with self._next_lock:
            self._renew_threads()
            self._threads.wait_for_earlier()
            self._ordered = self._next_start.ordered = ordered
            self._move_to(epoch, batch, end)

    def _warn_of_an_early_end(self, end: int | None) -> None:
        if end is not None and (self._epochs is None or end < self._epochs):
            warnings.warn(
                f"This loader has epochs={self._epochs}, but it will stop with the saved run, "
                f"after {end} epochs. To go on, set the state's 'end_epoch' to {self._epochs} "
                "before set_state. Each stage above the loader has its state under 'source'.",
                stacklevel=3,
            )

    def __len__(self) -> int:
        if self._end is None:
            raise TypeError("A loader with epochs=None runs for ever, so it has no length.")
        return self._end - self.number

    def __repr__(self) -> str:
        epoch, batch = divmod(self.number, self._per_epoch)
        left = "endless" if self._end is None else f"{self._end - self.number:,} batches left"
        return (
            f"<DataLoader iterator at epoch {epoch}, batch {batch}, {left}, "
            f"workers={self._options.workers}, processes={self._options.processes is not None}>"
        )
