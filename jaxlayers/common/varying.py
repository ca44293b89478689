"""Reads and sets the mesh axes that a value varies over inside `shard_map`.

There, the type of a value names the axes along which devices may hold different numbers. JAX
requires the operands of an operation, and the carry of a loop, to agree on those axes.
"""

from collections.abc import Collection, Hashable
from typing import TypeVar

import jax

Tree = TypeVar("Tree")


def varying_axes(tree: object) -> frozenset[Hashable]:
    """Returns the axes that any leaf of `tree` varies over. There are none outside `shard_map`."""
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(*(x.manual_axis_type.varying for x in types))


def vary(tree: Tree, axes: Collection[Hashable]) -> Tree:
    """Marks every leaf of `tree` as varying over `axes`. The transpose sums over the new axes."""
    if not axes:
        return tree
    # A set has no fixed order, and every process of a job must trace the same program.
    ordered = sorted(axes, key=str)

    def mark(x: jax.Array) -> jax.Array:
        missing = tuple(axis for axis in ordered if axis not in varying_axes(x))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, tree)


def vary_alike(tree: Tree) -> Tree:
    """Marks every leaf of `tree` as varying over each axis that any of its leaves varies over."""
    return vary(tree, varying_axes(tree))
