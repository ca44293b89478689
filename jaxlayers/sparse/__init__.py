"""Gradients of tables as rows, and optimizers that update only those."""

from jaxlayers.sparse.adagrad import rowwise_adagrad
from jaxlayers.sparse.gradient import sparse_value_and_grad
from jaxlayers.sparse.optimizers import apply_updates, lazy
from jaxlayers.sparse.row_grad import RowGrad

__all__ = ["RowGrad", "apply_updates", "lazy", "rowwise_adagrad", "sparse_value_and_grad"]
