"""Stores the ids of a `RowGrad` in a pytree leaf that refuses arithmetic.

`jax.tree.map(lambda g: 2 * g, grads)` reaches every leaf, so it would turn the integer ids [3, 7]
into [6, 14], and a norm would count the ids as gradient values. The ids are therefore *sealed*:
stored in an array with the dtype of a random key. JAX can move and select keys, but does no
arithmetic on them. Its error prints the name of the dtype, so that name (`_NAME`) is written to
tell the user what to do instead.
"""

from typing import Any, NoReturn

import jax
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl

from jaxlayers import compat

_NAME = "ids of a RowGrad: use jl.lazy, jl.apply_updates, jl.global_norm, + or .rows"
# Each id is stored with its sign bit flipped. The zeros that `jnp.zeros_like` makes are therefore
# read back as negative ids, which count as padding, so a zeroed gradient touches no row.
_SIGN_BIT = np.uint32(2**31)


def _refuse(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        "Expected numbers, got the ids of a RowGrad, which are one of its pytree leaves. Use "
        "jl.global_norm for a norm, jl.lazy around an optax optimizer, and .ids or .rows to read "
        "a gradient. To add or scale gradients, pass is_leaf=lambda x: isinstance(x, jl.RowGrad) "
        "to jax.tree.map; to cast or clip them, map over the floating leaves only."
    )


_IMPL = define_prng_impl(
    key_shape=(1,),
    seed=_refuse,
    split=_refuse,
    random_bits=_refuse,
    fold_in=_refuse,
    name="jaxlayers_row_ids",
    tag=_NAME,
)


def seal(ids: jax.Array) -> jax.Array:
    """Wraps int32 `ids` in an array of a random-key dtype, on which JAX refuses arithmetic."""
    bits = lax.bitcast_convert_type(ids, np.uint32) ^ _SIGN_BIT
    return jax.random.wrap_key_data(bits[:, None], impl=_IMPL)


def unseal(leaf: jax.Array) -> jax.Array:
    """Returns the int32 ids that `seal` wrapped in the array `leaf`."""
    return lax.bitcast_convert_type(jax.random.key_data(leaf)[..., 0] ^ _SIGN_BIT, np.int32)


def is_sealed(leaf: object) -> bool:
    """Returns whether `leaf` holds a `RowGrad`'s ids, in the random-key dtype from `seal`.

    The ids are a pytree leaf, so `jax.tree.map` may have put anything else in their place.
    """
    return isinstance(leaf, jax.Array) and _NAME in str(leaf.dtype)


def explain_errors_of(leaf: Any) -> None:
    """Makes `leaf.sum()` and similar methods raise a helpful error if `leaf` is a RowGrad's ids.

    The ids are stored with a random-key dtype, which has no such methods. Only arrays outside `jit`
    need this help, because there JAX's error names neither the array nor the dtype. Inside `jit`,
    the error prints the dtype's name, which mentions `RowGrad`.
    """
    if not isinstance(leaf, jax.core.Tracer) and is_sealed(leaf):
        compat.override_missing_key_methods(leaf.__class__, is_sealed, _refuse)
