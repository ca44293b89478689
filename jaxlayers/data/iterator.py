"""Re-exports `LoaderIterator`, for programs that import it from this module."""

from jaxlayers.data.loader.iterator import LoaderIterator

__all__ = ["LoaderIterator"]
