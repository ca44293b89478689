"""Keeps the path under which the first release documented the loader's iterator."""

from jaxlayers.data.loader.iterator import LoaderIterator

__all__ = ["LoaderIterator"]
