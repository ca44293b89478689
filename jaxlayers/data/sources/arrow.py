"""The Arrow conversions that the file sources share with tables in memory."""

from jaxlayers.data.core.arrow import is_jagged, rectangular

__all__ = ["is_jagged", "rectangular"]
