"""Keeps the module path under which pickled states of `rowwise_adagrad` may name their class."""

from jaxlayers.sparse.optim.adagrad import RowwiseAdagradState

__all__ = ["RowwiseAdagradState"]
