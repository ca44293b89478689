"""A gather whose gradient is a deterministic segment-sum."""

from jaxlayers.reindex.api import batch_reindex, segment_sum
from jaxlayers.reindex.implementations import Implementation, available_implementations
from jaxlayers.reindex.indices import Mode

__all__ = ["Implementation", "Mode", "available_implementations", "batch_reindex", "segment_sum"]
