"""Chooses the order that suits a loader's source and options."""

import dataclasses
import warnings

import numpy as np

from jaxlayers.data.loader.mix_reader import order_mix
from jaxlayers.data.loader.ordered_source import OrderedSource, OrderOptions, by_row, order_plain
from jaxlayers.data.loader.partition_reader import order_partitions
from jaxlayers.data.loader.schedule import Schedule
from jaxlayers.data.loader.shuffle_warning import poor_shuffle
from jaxlayers.data.order.blocks import ShuffleMemory
from jaxlayers.data.order.versions import OrderVersion
from jaxlayers.data.sources.loadable import Loadable
from jaxlayers.data.sources.mix import Mix


def order_source(
    source: Loadable,
    schedule: Schedule,
    shuffle: bool,
    weights: np.ndarray | None,
    shuffle_memory: int | None,
) -> OrderedSource:
    """Chooses the order in which a loader reads `source`, and returns the two together.

    Warns the caller of `DataLoader` if a source that is read in blocks would be poorly shuffled.
    """
    ordered = _Ordering(source, schedule, shuffle, weights, shuffle_memory)(OrderVersion.CURRENT)
    for message in filter(None, map(poor_shuffle, ordered.block_orders)):
        warnings.warn(message, stacklevel=3)
    return ordered


@dataclasses.dataclass(frozen=True)
class _Ordering:
    """Builds the order from the loader's arguments, in any `OrderVersion`.

    The loader keeps this object, so that `set_state` can build the order of an older saved state.
    """

    source: Loadable
    schedule: Schedule
    shuffle: bool
    weights: np.ndarray | None
    shuffle_memory: int | None

    def __call__(self, version: OrderVersion) -> OrderedSource:
        is_current = version == OrderVersion.CURRENT
        source = self.source if is_current else self.source.earlier(version)
        partitions, groups = self.schedule.partitions, self.schedule.groups
        memory = ShuffleMemory(self.shuffle_memory, partitions.count if partitions else 1)
        options = OrderOptions(self.schedule.seed, self.shuffle, memory, version)
        if partitions is not None:
            ordered = order_partitions(source, partitions, options)
        elif groups is not None:
            groups = groups if is_current else groups.earlier()
            ordered = by_row(source, groups.layout, groups.window)
        elif isinstance(source, Mix):
            # A mix takes rows from its sources in a regular pattern, such as A A B A, which could
            # give one shard every B. So a shuffled loader rotates the pattern by a random amount in
            # each batch (see `order/mix_order.py`). An unshuffled one must give the rows of
            # `mix[:]` in order, and older versions of the order have no rotation.
            rotates = is_current and self.shuffle
            ordered = order_mix(source, options, self.schedule.batch_size if rotates else 1)
        else:
            ordered = order_plain(source, options, self.weights)
        layout = ordered.layout
        if is_current and source.selection:
            layout = f"{layout or 'stored order'} of {source.selection}"
        return ordered._replace(source=source, layout=layout, groups=groups, in_version=self)
