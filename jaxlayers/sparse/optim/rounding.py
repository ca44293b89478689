"""Stochastic rounding, so that updates below a narrow float's spacing still add up."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike


def round_rows(rows: jax.Array, ids: jax.Array, seeds: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds float32 `rows` up or down to values of `dtype`, with the chances that keep the mean.

    Each choice depends on two uint32 `seeds`, the id and the column alone, and so not on the rest
    of the batch or on the devices.
    """
    info, flat = jnp.finfo(dtype), rows.reshape(ids.size, -1)
    of_row = _mix(ids.astype(np.uint32) ^ seeds[0])[:, None]
    of_column = _mix(lax.iota(np.uint32, flat.shape[1]) ^ seeds[1])[None]
    uniform = (_mix(of_row + of_column) >> 8).astype(np.float32) * 2.0**-24

    # The spacing of `dtype` at each value comes from the exponent, since XLA may skip a conversion
    # to `dtype` and back. It is kept above float32's subnormals, which XLA flushes to zero.
    exponent = lax.bitcast_convert_type(flat, np.uint32) & np.uint32(0x7F800000)
    power = jnp.maximum(lax.bitcast_convert_type(exponent, np.float32), float(info.tiny))
    spacing = jnp.maximum(power * float(info.eps), float(np.finfo(np.float32).tiny))
    steps = flat / spacing
    below = jnp.floor(steps)
    rounded = jnp.where(uniform < steps - below, below + 1, below) * spacing
    return jnp.where(jnp.isfinite(flat), rounded, flat).reshape(rows.shape)


def _mix(x: jax.Array) -> jax.Array:
    # MurmurHash3's finalizer, which XLA fuses into the update. `jax.random` would take longer than
    # the update itself.
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
