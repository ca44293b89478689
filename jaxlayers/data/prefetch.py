"""Keeps the path under which the first release documented the prefetcher."""

from jaxlayers.data.device.prefetch import Prefetcher

__all__ = ["Prefetcher"]
