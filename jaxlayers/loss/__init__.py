"""Any Python code as the loss of a jitted step, or as a layer of its model."""

from jaxlayers.host.estimators.options import EvolutionStrategy, FiniteDifference
from jaxlayers.host.host_call import host_call
from jaxlayers.host.pytorch import torch_call, torch_callback
from jaxlayers.host.result import LossResult
from jaxlayers.loss.check_gradient import check_gradient
from jaxlayers.loss.memory_loss import memory_loss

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
