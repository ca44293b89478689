"""Joins a source to an order: which order suits it, and how a run reads in that order."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxlayers.data.core.trees import Batch
from jaxlayers.data.loader.block_reader import BlockReader, Run
from jaxlayers.data.order.blocks import BlockOrder, Budget
from jaxlayers.data.order.row_order import WINDOW_ROWS, Positions, RowOrder, by_window
from jaxlayers.data.sources.loadable import Block, Loadable

# Given an epoch and positions in one thread, returns a function that reads those rows in any other.
Reader: TypeAlias = Callable[[int, Positions], Callable[[], Batch]]
# Given an epoch and the number of a window, returns the rows at its positions.
Windows: TypeAlias = Callable[[int, int], np.ndarray]


class Route(NamedTuple):
    """A source with the order in which its epochs go through it. It pickles.

    Attributes:
        source: The rows.
        layout: Names what else the order depends on, so that a state is not resumed in another.
        reader: Returns the reader for one run.
        windows: The order, if any row is as cheap to read as any other.
        shuffles: For each source in it that is shuffled in blocks, how each stretch of that is.
        earlier: Returns the route as the first release had it.
    """

    source: Loadable
    layout: str | None
    reader: Callable[[Run], Reader]
    windows: Windows | None = None
    shuffles: Sequence[list[tuple[list[Block], BlockOrder]]] = ()
    earlier: "Callable[[], Route] | None" = None

    def for_layout(self, layout: str | None) -> "Route":
        """Returns the route that a state with this layout was saved on, or else this one."""
        route = self.earlier() if self.earlier and layout != self.layout else self
        return route if route.layout == layout else self


def plain_route(
    source: Loadable, seed: int, shuffle: bool, budget: Budget, weights: np.ndarray | None
) -> Route:
    """Returns the route of a source that is no mix: in blocks if it is large, and else by row."""
    if source.in_blocks:
        blocks = source.blocks()
        order = BlockOrder(blocks, seed, shuffle, weights, budget)
        reader = partial(BlockReader, blocks, source.like, order)
        route = Route(source, order.layout, reader, shuffles=[[(blocks, order)]])
    else:
        route = by_row(
            source, RowOrder.layout, RowOrder(len(source), seed, shuffle, weights).window
        )
    if not shuffle:
        return route._replace(layout=None, shuffles=())
    return route._replace(earlier=partial(_earlier, source, seed, budget, weights))


def _earlier(source: Loadable, seed: int, budget: Budget, weights: np.ndarray | None) -> Route:
    return plain_route(source.earlier(), seed, True, budget, weights)


def by_row(source: Loadable, layout: str, windows: Windows) -> Route:
    """Returns the route of a source in which any row is as cheap as any other."""
    return Route(source, layout, partial(_source_reader, source, windows), windows)


def _source_reader(source: Loadable, windows: Windows, run: Run) -> Reader:
    return row_reader(source.read_rows if run.as_rows else source.read, windows)


def row_reader(read: Callable[[np.ndarray], Batch], windows: Windows) -> Reader:
    """Returns a reader that gives `read` the numbers of the rows. Any thread may use it."""
    latest = lru_cache(4)(windows)  # A slower worker may still need the windows just before.
    lock = threading.Lock()  # So that each is worked out once.

    def read_at(epoch: int, positions: Positions) -> Batch:
        with lock:
            parts = [latest(epoch, index)[at] for index, at in by_window(positions, WINDOW_ROWS)]
        return read(np.concatenate(parts))

    return lambda epoch, positions: partial(read_at, epoch, positions)
