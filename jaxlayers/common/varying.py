"""Reads and sets the mesh axes that a value varies over inside `shard_map`.

Inside `shard_map`, the type of a value names the mesh axes along which devices may hold different
numbers. JAX requires the operands of an operation, and the carry of a loop, to agree on those axes.
For example, if `x` is sharded over the axis "data", then `varying_axes(x)` is `{"data"}`. A loop
that adds `x` to a carry of zeros must start from `vary(zeros, {"data"})`.
"""

from collections.abc import Collection, Hashable
from typing import TypeVar

import jax

Tree = TypeVar("Tree")


def varying_axes(tree: object) -> frozenset[Hashable]:
    """Returns the mesh axes along which any leaf of `tree` may differ between devices.

    JAX records these varying axes in a value's type inside `shard_map`. There are none outside it.
    """
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(*(x.manual_axis_type.varying for x in types))


def vary(tree: Tree, axes: Collection[Hashable]) -> Tree:
    """Marks every leaf of `tree` as varying over the mesh axes `axes` of a `shard_map`.

    In reverse mode, a leaf's gradient is summed over the axes that were newly marked.
    """
    if not axes:
        return tree
    # The axes are sorted, because a set has no fixed order and every process of a multi-process job
    # must trace the same program.
    ordered = sorted(axes, key=str)

    def mark(x: jax.Array) -> jax.Array:
        missing = tuple(axis for axis in ordered if axis not in varying_axes(x))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, tree)


def vary_alike(tree: Tree) -> Tree:
    """Marks every leaf of `tree` as varying over each axis that any of its leaves varies over.

    Inside `shard_map`, a value varies over the mesh axes along which devices may hold different
    numbers. JAX requires the operands of an operation to agree on those axes.
    """
    return vary(tree, varying_axes(tree))
