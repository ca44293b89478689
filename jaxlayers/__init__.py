"""Deterministic gathers, losses from Python callbacks and a fast input pipeline for JAX."""

from jaxlayers.data import (
    DataLoader,
    Event,
    QueueClosed,
    RebatchingQueue,
    Source,
    Stream,
    concatenate,
    from_events,
    from_parquet,
    from_root,
    prefetch_to_device,
    rebatch,
    split,
)
from jaxlayers.images import transform_images
from jaxlayers.loss import (
    EvolutionStrategy,
    FiniteDifference,
    LossResult,
    check_gradient,
    memory_loss,
    torch_callback,
)
from jaxlayers.reindex import available_implementations, batch_reindex, segment_sum

__all__ = [
    "DataLoader",
    "Event",
    "EvolutionStrategy",
    "FiniteDifference",
    "LossResult",
    "QueueClosed",
    "RebatchingQueue",
    "Source",
    "Stream",
    "available_implementations",
    "batch_reindex",
    "check_gradient",
    "concatenate",
    "from_events",
    "from_parquet",
    "from_root",
    "memory_loss",
    "prefetch_to_device",
    "rebatch",
    "segment_sum",
    "split",
    "torch_callback",
    "transform_images",
]
