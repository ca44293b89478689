"""Shards the results of host calls, since the host takes and returns unsharded arrays."""

import jax

from jaxlayers import compat


def like(result: jax.Array, example: object) -> jax.Array:
    """Shards `result` like `example`, an array or a type, if `example` has a sharding."""
    if isinstance(example, jax.Array):
        result = compat.shard_like(result, example, result.ndim)
    typed = jax.typeof(example) if isinstance(example, jax.Array) else example
    sharding = getattr(typed, "sharding", None)
    if isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes:
        return reshard(result, sharding)
    return result


def reshard(result: jax.Array, sharding: jax.NamedSharding) -> jax.Array:
    """Applies `sharding` to `result`, unless `result` is on no mesh.

    A host call's result is on no mesh if the call is made outside both `jit` and `jax.set_mesh`.
    """
    if not any(sharding.spec) or jax.typeof(result).sharding.mesh.empty:
        return result
    return jax.sharding.reshard(result, sharding)


def whole(tangent: jax.Array) -> jax.Array:
    """Replicates an input's tangent, for a product with an unsharded Jacobian from the host.

    Reverse mode transposes this resharding, so the input's gradient is sharded like the input.
    """
    sharding = jax.typeof(tangent).sharding
    if any(sharding.spec):
        return jax.sharding.reshard(tangent, sharding.update(spec=jax.P()))
    return tangent
