"""Computes the normalizer, the number by which `memory_loss` divides the summed loss."""

import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp

from jaxlayers.host.trees import is_floating

NORMALIZATIONS = ("valid", "full", "batch_size", "none")


def fixed_normalizer(
    normalization: str, leaves: Sequence[jax.Array], class_axis: int | None
) -> int | None:
    """Returns the divisor of the loss, or None if it depends on what the callback returns."""
    if normalization == "valid":
        return None
    if normalization == "none":
        return 1
    shape = next((leaf.shape for leaf in leaves if is_floating(leaf)), None)
    if not shape:
        raise ValueError(
            f"normalization={normalization!r} reads the shape of the first floating input, but "
            f"{'there is none' if shape is None else 'that is a scalar'}. Pass the batch first, "
            "or use 'valid' or 'none'."
        )
    if normalization == "batch_size":
        return shape[0]
    if class_axis is None:
        return math.prod(shape)
    if not -len(shape) <= class_axis < len(shape):
        raise ValueError(
            f"class_axis={class_axis} is no axis of the first floating input, of shape {shape}."
        )
    return math.prod(size for axis, size in enumerate(shape) if axis != class_axis % len(shape))


def normalize(
    total: jax.Array, normalizer: jax.Array, normalization: str, axis_name: Hashable | None
) -> jax.Array:
    """Returns `total / normalizer`, after summing each of the two over `axis_name`."""
    if axis_name is not None:
        total, normalizer = jax.lax.psum((total, normalizer), axis_name)
    if normalization == "none":
        return total
    return total / jnp.where(normalizer == 0, 1, normalizer)
