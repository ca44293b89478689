"""Gives results their place on a mesh. The host sees whole arrays, and returns whole arrays."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp


def vary_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Marks all as varying in `shard_map` where any does, so that their gradients are summed."""
    each = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    varying = frozenset().union(*each)
    return [
        x if own == varying else jax.lax.pcast(x, tuple(varying - own), to="varying")
        for x, own in zip(arrays, each, strict=True)
    ]


def hint(result: jax.Array, x: jax.Array, axes: int) -> jax.Array:
    """Has the compiler shard the first `axes` of `result` as those of `x`, where it may choose.

    It passes shardings along elementwise operations, so the result passes through one that reads
    `x` and changes nothing. The plainer ways to write that are simplified away too early.
    """
    mesh = jax.typeof(x).sharding.mesh
    if mesh.size <= 1 or not mesh.are_all_axes_auto or not x.size:
        return result
    corner = jax.lax.stop_gradient(x)[(...,) + (0,) * (x.ndim - axes)]
    never = (corner != corner).astype(jnp.int32) > 1
    never = jax.lax.broadcast_in_dim(never, result.shape, range(axes))
    return jax.lax.select(never, jnp.zeros_like(result), result)


def like(result: jax.Array, example: object) -> jax.Array:
    """Returns `result` with the sharding of `example`, an array or a type, if it has one."""
    if isinstance(example, jax.Array):
        result = hint(result, example, result.ndim)
    typed = jax.typeof(example) if isinstance(example, jax.Array) else example
    sharding = getattr(typed, "sharding", None)
    if isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes:
        return reshard(result, sharding)
    return result


def reshard(result: jax.Array, sharding: jax.NamedSharding) -> jax.Array:
    """Shards a whole result. Outside `jit` and `set_mesh` it is on no mesh, and stays so."""
    if not any(sharding.spec) or jax.typeof(result).sharding.mesh.empty:
        return result
    return jax.sharding.reshard(result, sharding)


def whole(tangent: jax.Array) -> jax.Array:
    """Returns `tangent` with no axis sharded. The transpose shards the gradient again."""
    sharding = jax.typeof(tangent).sharding
    if any(sharding.spec):
        return jax.sharding.reshard(tangent, sharding.update(spec=jax.P()))
    return tangent
