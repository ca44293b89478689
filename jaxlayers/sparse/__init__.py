"""Sparse gradients of embedding tables, and optimizers that update only the touched rows."""

from jaxlayers.sparse.grad.value_and_grad import sparse_value_and_grad
from jaxlayers.sparse.optim.adagrad import rowwise_adagrad
from jaxlayers.sparse.optim.lazy import apply_updates, lazy
from jaxlayers.sparse.row_grad import RowGrad, global_norm

__all__ = [
    "RowGrad",
    "apply_updates",
    "global_norm",
    "lazy",
    "rowwise_adagrad",
    "sparse_value_and_grad",
]
