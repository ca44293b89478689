"""Reads a source in stretches, of which a shard opens only its own."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from jaxlayers.data.core import host_arrays, trees
from jaxlayers.data.core.threads import Threads
from jaxlayers.data.core.trees import Batch, Row
from jaxlayers.data.loader.mixture import MixRoute
from jaxlayers.data.loader.readers import Reader, Route, RowReader
from jaxlayers.data.loader.sortedness import poor_shuffle
from jaxlayers.data.loader.stretches import cut, in_blocks
from jaxlayers.data.order.blocks import BlockOrder, Budget
from jaxlayers.data.order.partitions import PartitionedRows, Partitions
from jaxlayers.data.order.permutation import make_key
from jaxlayers.data.order.rows import Positions
from jaxlayers.data.sources.mix import Mix
from jaxlayers.data.sources.source import Source

_Plan = tuple[np.ndarray, Callable[[], Batch]]


class PartitionRoute(Route):
    """The routes of a source's stretches, as one. It checks the loader's arguments for that."""

    def __init__(
        self, source: Source, batch_size: int, seed: int, shuffle: bool, budget: Budget
    ) -> None:
        count = budget.partitions
        if batch_size % count:
            raise ValueError(f"batch_size={batch_size} must be a multiple of partitions={count}.")
        self.source = source
        self.partitions = Partitions(len(source), batch_size, count)
        self._shuffle = shuffle
        self._stretches = cut(source, budget)
        self._routes: list[Route] = []
        if isinstance(source, Mix) or source.in_blocks:
            for index, stretch in enumerate(self._stretches):
                key = make_key(seed, "stretch", index)
                self._routes.append(
                    MixRoute(stretch, key, shuffle)
                    if isinstance(stretch, Mix)
                    else Route(stretch, key, shuffle, None)
                )
            inner = f"{make_key(str([route.layout for route in self._routes])):016x}"
        else:
            # One gather for all of a shard's slices costs less than one for each.
            self._rows = PartitionedRows(self.partitions, seed, shuffle)
            inner = self._rows.layout
        # Even without a shuffle the order is another, so every state names it.
        self.layout = f"{count}-partitions-{inner}"

    def for_layout(self, layout: str | None) -> Route:
        """Returns this route, since the first release had no partitions."""
        return self

    def warn_of_a_poor_shuffle(self) -> None:
        """Tells the caller of `DataLoader` if all stretches of a source together mix too little."""
        for stretches in zip(*map(in_blocks, self._stretches), strict=True):
            orders = [
                (x.blocks(), BlockOrder(x.blocks(), 0, True, None, x.budget)) for x in stretches
            ]
            if self._shuffle and (doubt := poor_shuffle(orders)):
                warnings.warn(doubt, stacklevel=3)

    def reader(self, threads: Threads, workers: int, as_rows: bool = False) -> Reader:
        """Returns a reader for one run."""
        if not self._routes:
            return RowReader(self.source, self._rows, as_rows)
        openers = [partial(x.reader, threads, workers, as_rows) for x in self._routes]
        return _PartitionReader(self.partitions, openers, _join_rows if as_rows else _join)


class _PartitionReader:
    def __init__(
        self,
        partitions: Partitions,
        openers: Sequence[Callable[[], Reader]],
        join: Callable[[list[_Plan], int], Batch],
    ) -> None:
        self._partitions = partitions
        self._openers = openers
        self._join = join
        self._readers: dict[int, Reader] = {}

    def plan(self, epoch: int, positions: Positions) -> Callable[[], Batch]:
        located = list(self._partitions.locate(positions))
        # All are opened first, so that each knows with how many it shares the memory.
        for stretch, _, _ in located:
            if stretch not in self._readers:
                self._readers[stretch] = self._openers[stretch]()
        plans = []
        for stretch, indices, places in located:
            unbroken = (np.diff(places) == 1).all()
            at = range(int(places[0]), int(places[-1]) + 1) if unbroken else places
            plans.append((indices, self._readers[stretch].plan(epoch, at)))
        return partial(self._join, plans, len(positions))


def _join(plans: list[_Plan], size: int) -> Batch:
    # Even one stretch's rows are copied, since padding may ask for one of them again.
    results: list[np.ndarray] = []
    for indices, read in plans:
        leaves, structure = trees.flatten(read())
        results = results or [host_arrays.empty((size, *x.shape[1:]), x.dtype) for x in leaves]
        for result, leaf in zip(results, leaves, strict=True):
            result[... if len(plans) == 1 else indices] = leaf
    return structure.unflatten(results)


def _join_rows(plans: list[_Plan], size: int) -> list[Row]:
    result: list[Row] = [None] * size
    for indices, read in plans:
        for index, row in zip(indices.tolist(), read(), strict=True):
            result[index] = row
    return result
