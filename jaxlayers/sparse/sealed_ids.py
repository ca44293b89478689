"""Stores the ids of a `RowGrad` in a pytree leaf that refuses arithmetic.

`jax.tree.map(lambda g: 2 * g, grads)` reaches every leaf, so it would double integer ids, and a
norm would count them. The leaf therefore has the dtype of a random key. JAX moves and selects keys,
but does no arithmetic on them, and its errors print the dtype's name, which here gives the remedy.
"""

from typing import Any, NoReturn

import jax
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl

from jaxlayers import compat

_NAME = "ids of a RowGrad: use jl.lazy, jl.apply_updates, jl.global_norm, + or .rows"
# The sign bit is stored flipped, so the zeros of `jnp.zeros_like` read as negative ids: padding.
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
    """Returns the leaf that holds int32 `ids`."""
    bits = lax.bitcast_convert_type(ids, np.uint32) ^ _SIGN_BIT
    return jax.random.wrap_key_data(bits[:, None], impl=_IMPL)


def unseal(leaf: jax.Array) -> jax.Array:
    """Returns the int32 ids that `leaf` holds."""
    return lax.bitcast_convert_type(jax.random.key_data(leaf)[..., 0] ^ _SIGN_BIT, np.int32)


def is_sealed(leaf: object) -> bool:
    """Returns whether `leaf` holds ids, and not what a `jax.tree.map` put in their place."""
    return isinstance(leaf, jax.Array) and _NAME in str(leaf.dtype)


def explain_errors_of(leaf: Any) -> None:
    """Makes methods such as `leaf.sum()` name `RowGrad` outside `jit`, as they do inside."""
    if not isinstance(leaf, jax.core.Tracer) and is_sealed(leaf):
        compat.override_missing_key_methods(leaf.__class__, is_sealed, _refuse)
