"""Any Python code as the loss of a jitted step."""

from jaxlayers.loss.api import memory_loss
from jaxlayers.loss.checking import check_gradient
from jaxlayers.loss.estimators import EvolutionStrategy, FiniteDifference
from jaxlayers.loss.pytorch import torch_callback
from jaxlayers.loss.result import LossResult

__all__ = [
    "EvolutionStrategy",
    "FiniteDifference",
    "LossResult",
    "check_gradient",
    "memory_loss",
    "torch_callback",
]
