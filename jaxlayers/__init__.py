"""Deterministic gathers, losses from Python callbacks and a fast input pipeline for JAX."""

from jaxlayers.data import *  # noqa: F403
from jaxlayers.loss import *  # noqa: F403
