"""Gathers, segment reductions and their fusions, with accurate and deterministic sums."""

from jaxlayers.reindex import derivatives  # noqa: F401 (It registers the rules.)
from jaxlayers.reindex.arguments import check_options
from jaxlayers.reindex.backends import Implementation, available_implementations
from jaxlayers.reindex.edges import Edges
from jaxlayers.reindex.gather import batch_reindex
from jaxlayers.reindex.gather_max import gather_max
from jaxlayers.reindex.gather_sum import gather_dot, gather_sum
from jaxlayers.reindex.indices import Mode
from jaxlayers.reindex.messages import message_sum
from jaxlayers.reindex.segments import (
    segment_argmax,
    segment_logsumexp,
    segment_max,
    segment_mean,
    segment_min,
    segment_softmax,
    segment_sum,
)

__all__ = [
    "Edges",
    "Implementation",
    "Mode",
    "available_implementations",
    "batch_reindex",
    "check_options",
    "gather_dot",
    "gather_max",
    "gather_sum",
    "message_sum",
    "segment_argmax",
    "segment_logsumexp",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_softmax",
    "segment_sum",
]
