"""The host pipeline: sources, order, loader, queue and prefetcher."""

from jaxlayers.data.concatenation import concatenate
from jaxlayers.data.events import Event, from_events
from jaxlayers.data.loader import DataLoader
from jaxlayers.data.parquet import from_parquet
from jaxlayers.data.prefetch import prefetch_to_device
from jaxlayers.data.queue import QueueClosed, RebatchingQueue
from jaxlayers.data.rebatch import rebatch
from jaxlayers.data.root import from_root
from jaxlayers.data.splitting import split

__all__ = [
    "DataLoader",
    "Event",
    "QueueClosed",
    "RebatchingQueue",
    "concatenate",
    "from_events",
    "from_parquet",
    "from_root",
    "prefetch_to_device",
    "rebatch",
    "split",
]
