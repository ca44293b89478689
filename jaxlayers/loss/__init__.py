"""Any Python code as the loss of a jitted step, or as a layer of its model."""

from jaxlayers.loss.api import memory_loss
from jaxlayers.loss.checking import check_gradient
from jaxlayers.loss.estimators import EvolutionStrategy, FiniteDifference
from jaxlayers.loss.layer import host_call
from jaxlayers.loss.pytorch import torch_call, torch_callback
from jaxlayers.loss.result import LossResult

__all__ = [
    "EvolutionStrategy",
    "FiniteDifference",
    "LossResult",
    "check_gradient",
    "host_call",
    "memory_loss",
    "torch_call",
    "torch_callback",
]
