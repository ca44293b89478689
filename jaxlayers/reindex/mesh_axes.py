"""Reads and sets the mesh axes that an array is split over, or that it varies over.

A sharding is handled as one tuple of mesh axis names for each dimension. For example,
`P("data", None)` on a matrix becomes `(("data",), ())`.
"""

from collections.abc import Hashable, Iterable

import jax
from jax import lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

# The names of the mesh axes that one dimension is split over, major to minor.
Axes = tuple[Hashable, ...]
Placement = NamedSharding | P | None

# `with_sharding_constraint` is wrapped in `jit` because, outside `jit`, JAX refuses to shard an
# axis whose size the devices do not divide, such as that of a short last batch. This `jit` must not
# have `inline=True`: on JAX 0.10.2, an eager gradient would then lose its sharding over the
# Explicit axes of a mesh that also has Auto axes.
_constrain = jax.jit(lax.with_sharding_constraint, static_argnums=1)


def spec_axes(spec: P, ndim: int) -> tuple[Axes, ...]:
    """Returns the mesh axes that `spec` gives to each of `ndim` dimensions."""
    entries = (*spec.partitions, *[None] * (ndim - len(spec.partitions)))
    return tuple(() if e is None else e if isinstance(e, tuple) else (e,) for e in entries)


def axes_of(x: ShapedArray | jax.ShapeDtypeStruct) -> tuple[Axes, ...]:
    """Returns the mesh axes of each dimension of an abstract value."""
    return spec_axes(x.sharding.spec, x.ndim)


def to_spec(dims: Iterable[Axes]) -> P:
    """Returns the `PartitionSpec` that gives these mesh axes to each dimension."""
    return P(*(axes or None for axes in dims))


def with_axes(x: jax.Array, dims: Iterable[Axes]) -> jax.Array:
    """Reshards `x` so that each dimension is split over its Explicit mesh axes in `dims`.

    Callers use this to match the sharding of another array, as an elementwise operation requires.
    """
    aval, dims = jax.typeof(x), tuple(dims)
    # JAX lets an array that is on no mesh be combined with any other, so it needs no resharding.
    if axes_of(aval) == dims or aval.sharding.mesh.empty:
        return x
    return jax.reshard(x, NamedSharding(aval.sharding.mesh, to_spec(dims)))


def explicit_axes(placement: Placement, ndim: int) -> tuple[Axes, ...]:
    """Returns the mesh axes that an `out_sharding` gives to each dimension, without Auto axes."""
    if placement is None:
        return ((),) * ndim
    spec, auto = _spec_and_auto_axes(placement)
    return tuple(tuple(a for a in axes if a not in auto) for axes in spec_axes(spec, ndim))


def place(x: jax.Array, placement: Placement) -> jax.Array:
    """Shards `x` as the user's `out_sharding` argument, `placement`, asks.

    Explicit mesh axes are applied with `jax.reshard`, and Auto axes with a sharding constraint.
    """
    if placement is None:
        return x
    spec, auto = _spec_and_auto_axes(placement)
    if not auto:
        return jax.reshard(x, placement)

    def like_placement(dims: Iterable[Axes]) -> NamedSharding | P:
        if isinstance(placement, NamedSharding):
            return NamedSharding(placement.mesh, to_spec(dims))
        return to_spec(dims)

    explicit = explicit_axes(placement, x.ndim)
    if explicit != axes_of(jax.typeof(x)):
        x = jax.reshard(x, like_placement(explicit))
    left = (tuple(a for a in axes if a in auto) for axes in spec_axes(spec, x.ndim))
    return _constrain(x, like_placement(left))


def _spec_and_auto_axes(placement: NamedSharding | P) -> tuple[P, Axes]:
    if isinstance(placement, NamedSharding):
        return placement.spec, placement.mesh.auto_axes
    if not isinstance(placement, P):
        raise TypeError(
            f"out_sharding must be a PartitionSpec or a NamedSharding, got {placement!r}."
        )
    return placement, jax.sharding.get_abstract_mesh().auto_axes


def extra_varying_axes(x: jax.Array, beyond: ShapedArray) -> Axes:
    """Returns the `shard_map` axes that `x` varies over and `beyond` does not, in mesh order."""
    aval = jax.typeof(x)
    axes = aval.manual_axis_type.varying - beyond.manual_axis_type.varying
    return tuple(axis for axis in aval.sharding.mesh.axis_names if axis in axes)
