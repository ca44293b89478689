"""Runs any Python code as a layer of a jitted model. `loss/` builds on this package."""

from jaxlayers.host.estimators.options import EvolutionStrategy, FiniteDifference
from jaxlayers.host.host_call import host_call
from jaxlayers.host.pytorch import torch_call, torch_callback
from jaxlayers.host.result import LossResult

__all__ = [
    "EvolutionStrategy",
    "FiniteDifference",
    "LossResult",
    "host_call",
    "torch_call",
    "torch_callback",
]
