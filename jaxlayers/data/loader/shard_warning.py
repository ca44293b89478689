"""Detects an unshuffled mix in which some shard never gets a row of some source.

An unshuffled loader gives the rows of `mix[:]`, whose sources repeat in a fixed pattern. At 3 to 1
it is A A B A, and with `batch_size=4` on four shards, only shard 2 ever gets a row of B.
"""

from collections.abc import Iterator

import numpy as np

from jaxlayers.data.loader.schedule import Schedule
from jaxlayers.data.sources.loadable import Loadable
from jaxlayers.data.sources.mix import Mix

_MOST_ROWS_SEEN = 1 << 17
# A source is reported only if it gives at least this many rows per shard on average. A rarer source
# may miss a shard by chance.
_ENOUGH_ROWS = 4


def starved_shard(source: Loadable, schedule: Schedule) -> str | None:
    """Returns a warning if some shard of an unshuffled mix gets no row of some source, else None.

    All shards are checked, so every process gives the same warning.
    """
    # The loader's `partitions` option fills each slice of a batch from a separate mix, which holds
    # a part of every source. A shard takes whole slices, so it then cannot miss a source.
    if not isinstance(source, Mix) or schedule.count == 1 or schedule.partitions is not None:
        return None
    size, shards = schedule.batch_size, schedule.count
    rows = np.arange(min(len(source), _MOST_ROWS_SEEN) // size * size)
    for name, places in _places_of_sources(source, rows, ""):
        counts = np.bincount(places % size // (size // shards), minlength=shards)
        if len(places) >= _ENOUGH_ROWS * shards and not counts.all():
            return (
                f"With shuffle=False the mix repeats one pattern, which lines up with the shards: "
                f"in the first {len(rows) // size:,} batches, shard {counts.argmin()} of {shards} "
                f"gets no row of the mix's {name}. Whole batches are still in proportion. If "
                f"every shard needs every source, pass shuffle=True or partitions={shards}."
            )
    return None


def _places_of_sources(mix: Mix, rows: np.ndarray, prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each source's name, and the indices into `rows` of the rows that come from it.

    The sources of nested mixes are included.
    """
    for index, places, its_rows in mix._by_part(rows):
        name, part = f"{prefix}sources[{index}]", mix.parts[index]
        yield name, places
        if isinstance(part, Mix):
            for inner_name, inner_places in _places_of_sources(part, its_rows, f"{name}."):
                yield inner_name, places[inner_places]
