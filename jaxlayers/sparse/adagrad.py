"""Re-exports the state class of `rowwise_adagrad`, because old pickles look for it here."""

from jaxlayers.sparse.optim.adagrad import RowwiseAdagradState

__all__ = ["RowwiseAdagradState"]
