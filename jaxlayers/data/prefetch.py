"""Re-exports `Prefetcher`, for programs that import it from this module."""

from jaxlayers.data.device.prefetch import Prefetcher

__all__ = ["Prefetcher"]
