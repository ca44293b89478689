"""Stochastic rounding, so that updates below a narrow float's spacing still add up.

For example, the bfloat16 values next to 1.002 are 1 and 1.0078125. Rounding to the nearest value
always gives 1, so an update of 0.002 to a weight of 1 would be lost at every step. `round_rows`
gives 1.0078125 with probability 0.256, and otherwise 1, so the expected result is 1.002.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike


def round_rows(rows: jax.Array, ids: jax.Array, seeds: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds float32 `rows` up or down at random to values of `dtype`, without bias.

    Whether an element is rounded up depends only on its value, the two uint32 `seeds`, its row's id
    and its column. It does not depend on the rest of the batch or on the devices.
    """
    info, flat = jnp.finfo(dtype), rows.reshape(ids.size, -1)
    of_row = _mix(ids.astype(np.uint32) ^ seeds[0])[:, None]
    of_column = _mix(lax.iota(np.uint32, flat.shape[1]) ^ seeds[1])[None]
    uniform = (_mix(of_row + of_column) >> 8).astype(np.float32) * 2.0**-24

    # `spacing` is the gap between neighbouring values of `dtype` at each element. It is computed
    # from the element's exponent bits, because XLA may optimize away a conversion to `dtype` and
    # back. It is at least the smallest normal float32, because XLA flushes subnormals to zero.
    exponent = lax.bitcast_convert_type(flat, np.uint32) & np.uint32(0x7F800000)
    power = jnp.maximum(lax.bitcast_convert_type(exponent, np.float32), float(info.tiny))
    spacing = jnp.maximum(power * float(info.eps), float(np.finfo(np.float32).tiny))
    steps = flat / spacing
    below = jnp.floor(steps)
    rounded = jnp.where(uniform < steps - below, below + 1, below) * spacing
    return jnp.where(jnp.isfinite(flat), rounded, flat).reshape(rows.shape)


def _mix(x: jax.Array) -> jax.Array:
    # This hash is MurmurHash3's finalizer. It supplies the random bits for stochastic rounding,
    # because XLA fuses it into the update, whereas `jax.random` would take longer than the update.
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
