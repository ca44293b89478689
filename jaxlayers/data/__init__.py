"""The host pipeline: sources, the loader, streams that regroup rows, and the prefetcher."""

from jaxlayers.data.core.stream import Stream
from jaxlayers.data.device.prefetch import prefetch_to_device
from jaxlayers.data.loader.collate import pad_to
from jaxlayers.data.loader.loader import DataLoader
from jaxlayers.data.sources.concatenate import concatenate
from jaxlayers.data.sources.events import Event, from_events
from jaxlayers.data.sources.files.parquet import from_parquet
from jaxlayers.data.sources.files.root import from_root
from jaxlayers.data.sources.mix import mix
from jaxlayers.data.sources.source import Source
from jaxlayers.data.sources.split import split
from jaxlayers.data.sources.subset import subset
from jaxlayers.data.streams.batch import batch
from jaxlayers.data.streams.pack import pack
from jaxlayers.data.streams.queue import QueueClosed, RebatchingQueue
from jaxlayers.data.streams.rebatch import rebatch

__all__ = [
    "DataLoader",
    "Event",
    "QueueClosed",
    "RebatchingQueue",
    "Source",
    "Stream",
    "batch",
    "concatenate",
    "from_events",
    "from_parquet",
    "from_root",
    "mix",
    "pack",
    "pad_to",
    "prefetch_to_device",
    "rebatch",
    "split",
    "subset",
]
