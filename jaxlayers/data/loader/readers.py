"""Joins a source to an order: which order suits it, and how a run reads in that order."""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from jaxlayers.data.core.rows import unstack
from jaxlayers.data.core.threads import Threads
from jaxlayers.data.core.trees import Batch
from jaxlayers.data.loader.block_reader import BlockReader
from jaxlayers.data.loader.sortedness import poor_shuffle
from jaxlayers.data.loader.stretches import Stretch
from jaxlayers.data.order.blocks import BlockOrder, Budget
from jaxlayers.data.order.rows import WINDOW_ROWS, Positions, RowOrder, by_window
from jaxlayers.data.sources.source import Source


class Reader(Protocol):
    """Plans the reads of one run in one thread, for others to carry out."""

    def plan(self, epoch: int, positions: Positions) -> Callable[[], Batch]:
        """Returns a function that reads the rows at these positions."""


class WindowedOrder(Protocol):
    """An order that a `RowReader` can follow."""

    def window(self, epoch: int, index: int) -> np.ndarray:
        """Returns the rows at the positions of one window."""


class Route:
    """A source with the order in which its epochs go through it."""

    def __init__(
        self, source: Source, seed: int, shuffle: bool, weights: np.ndarray | None
    ) -> None:
        self.source = source
        self._options = (seed, shuffle, weights)
        self.order: RowOrder | BlockOrder
        if source.in_blocks:
            self._blocks = source.blocks()
            budget = source.budget if isinstance(source, Stretch) else Budget()
            self.order = BlockOrder(self._blocks, *self._options, budget)
        else:
            self.order = RowOrder(len(source), *self._options)
        # Names what else the order depends on, so that a state is not resumed in another order.
        self.layout = self.order.layout if shuffle else None

    def for_layout(self, layout: str | None) -> "Route":
        """Returns the route that a state with this layout was saved on, or else this one."""
        if layout != self.layout and (earlier := self.source.earlier()) is not self.source:
            route = Route(earlier, *self._options)
            if route.layout == layout:
                return route
        return self

    def warn_of_a_poor_shuffle(self) -> None:
        """Tells the caller of `DataLoader` if rows stay near their neighbours."""
        if not isinstance(self.order, BlockOrder) or not self.order.shuffle:
            return
        if doubt := poor_shuffle([(self._blocks, self.order)]):
            warnings.warn(doubt, stacklevel=3)

    def reader(self, threads: Threads, workers: int, as_rows: bool = False) -> Reader:
        """Returns a reader for one run, which gives lists of rows if `as_rows`."""
        if isinstance(self.order, BlockOrder):
            reader = BlockReader(self._blocks, self.source.like, self.order, threads, workers)
            return _Unstacking(reader) if as_rows else reader
        return RowReader(self.source, self.order, as_rows)


class _Unstacking:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def plan(self, epoch: int, positions: Positions) -> Callable[[], Batch]:
        read = self._reader.plan(epoch, positions)
        return lambda: unstack(read())


class RowReader:
    """Reads a source in which any row is as cheap as any other."""

    def __init__(self, source: Source, order: WindowedOrder, as_rows: bool) -> None:
        self._read = source.read_rows if as_rows else source.read
        self._order = order
        self._lock = threading.Lock()
        self._latest: dict[tuple[int, int], np.ndarray] = {}

    def plan(self, epoch: int, positions: Positions) -> Callable[[], Batch]:
        """Returns a function that reads the rows at these positions."""
        return partial(self.read, epoch, positions)

    def read(self, epoch: int, positions: Positions) -> Batch:
        """Returns the rows at these positions. Any thread may call it."""
        return self._read(self.numbers(epoch, positions))

    def numbers(self, epoch: int, positions: Positions) -> np.ndarray:
        """Returns which rows stand at these positions."""
        parts = [self._window(epoch, i)[at] for i, at in by_window(positions, WINDOW_ROWS)]
        return np.concatenate(parts)

    def _window(self, epoch: int, index: int) -> np.ndarray:
        rows = self._latest.get((epoch, index))
        if rows is None:
            with self._lock:
                if (epoch, index) not in self._latest:
                    # A slower worker may still need the windows just before.
                    kept = dict(list(self._latest.items())[-3:])
                    self._latest = kept | {(epoch, index): self._order.window(epoch, index)}
                rows = self._latest[epoch, index]
        return rows
