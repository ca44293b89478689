"""A loader's iterator: a position in a run, and the threads that read on from there."""

import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any, Self

from jaxlayers.data import checks
from jaxlayers.data.block_order import BlockOrder
from jaxlayers.data.order import RowOrder
from jaxlayers.data.read_ahead import Pace, ReadAhead
from jaxlayers.data.schedule import Schedule
from jaxlayers.data.threads import Stopped, Threads


@dataclasses.dataclass
class EpochCounter:
    """The epoch at which a loader's next run starts."""

    next: int = 0


class LoaderIterator:
    """One run of a `DataLoader`. Its threads start with the first `next`."""

    def __init__(
        self,
        order: RowOrder | BlockOrder,
        schedule: Schedule,
        pace: Pace,
        settings: Mapping[str, Any],
        counter: EpochCounter,
        epochs: int | None,
    ) -> None:
        self._order = order
        self._schedule = schedule
        self._pace = pace
        self._settings = settings
        self._counter = counter
        self._per_epoch = schedule.per_epoch
        self._threads = Threads()
        self._ahead: ReadAhead | None = None
        self._place(counter.next, 0, None if epochs is None else counter.next + epochs)

    def _place(self, epoch: int, batch: int, end_epoch: int | None) -> None:
        self._number = epoch * self._per_epoch + batch
        self._end = None if end_epoch is None else end_epoch * self._per_epoch
        self._counter.next = epoch + bool(batch) if end_epoch is None else end_epoch

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            number, ahead = self._number, self._ahead
            if self._threads.stopped or number == self._end:
                raise StopIteration
            if ahead is None:
                ahead = self._ahead = self._read_ahead(self._threads)
                weakref.finalize(self, self._threads.stop)
            (batch,) = ahead.take(number, 1)
            if number + 1 == self._end:
                self.close()
            self._advance()
            return batch
        except Stopped:
            raise StopIteration from None
        except Exception:
            self.close()
            raise
        finally:
            # A notebook keeps the last traceback, which must keep no threads or batches alive.
            self = ahead = None  # type: ignore[assignment]

    def _read_ahead(self, threads: Threads) -> ReadAhead:
        reader = self._order.reader(threads, self._pace.workers)
        return ReadAhead(threads, reader, self._schedule, self._pace, self._end)

    def _advance(self) -> None:
        if self._end is None:
            self._counter.next = max(self._counter.next, self._number // self._per_epoch + 1)
        self._number += 1

    def close(self) -> None:
        """Ends the iteration and its threads. Any thread may call it."""
        self._threads.close()
        self._ahead = None

    def _rest(self) -> None:
        """Ends the threads but not the iteration."""
        self.close()
        # The source may not be safe in two threads, so no new one may start beside an old one.
        self._threads.join()
        self._threads = Threads()

    def get_state(self) -> dict[str, Any]:
        """Returns the position after the last batch handed out, as JSON. All shards agree on it."""
        epoch, batch = divmod(self._number, self._per_epoch)
        return {
            "version": checks.STATE_VERSION,
            "epoch": epoch,
            "batch": batch,
            "end_epoch": None if self._end is None else self._end // self._per_epoch,
            **self._settings,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes to a saved position, from which it finishes the saved run."""
        position = self._position_in(state)
        self._rest()
        self._place(*position)

    def _position_in(self, state: Mapping[str, Any]) -> tuple[int, int, int | None]:
        checks.state(state, set(self.get_state()), "a DataLoader's iterator")
        for name, value in self._settings.items():
            if state[name] != value:
                raise ValueError(
                    f"The state was saved with {name}={state[name]!r} but this loader has "
                    f"{name}={value!r}, so other batches would follow. Resume with the same "
                    "source and options."
                )
        epoch = checks.integer("The state's epoch", state["epoch"], 0)
        batch = checks.integer("The state's batch", state["batch"], 0)
        if batch >= self._per_epoch:
            raise ValueError(f"The state is at batch {batch}, but an epoch has {self._per_epoch}.")
        if state["end_epoch"] is None:
            return epoch, batch, None
        end = checks.integer("The state's end_epoch", state["end_epoch"], epoch + bool(batch))
        return epoch, batch, end

    def __len__(self) -> int:
        if self._end is None:
            raise TypeError("A loader with epochs=None runs for ever, so it has no length.")
        return self._end - self._number

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        epoch, batch = divmod(self._number, self._per_epoch)
        left = "endless" if self._end is None else f"{len(self):,} batches left"
        return f"<DataLoader iterator at epoch {epoch}, batch {batch}, {left}>"
