"""Finds the leaves of an optimizer's state that have a row for each row of a table.

The shapes in the state do not identify those leaves, since a dense parameter may be as long as a
table. So the optimizer's `init` is traced with resized tables, each with a length that no other
array has. For example, a table of shape (5, 3) is resized to (2053, 1027). Adam's two moments then
get the length 2053, so they belong to that table. Adam's count stays a scalar, so it does not.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, keystr

from jaxlayers.sparse.row_grad import RowGrad, is_row_grad

if TYPE_CHECKING:
    import optax

# To see which of an optimizer's state depends on a table's shape, `paths_with_rows` traces `init`
# with enlarged tables, adding this number to every axis but the first. The number is large so that
# Adafactor is refused whatever the table's real size. For a large matrix, Adafactor keeps
# statistics of each column, which cannot be updated one row at a time.
_EXTRA_WIDTH = 1024


def paths_with_rows(
    init: Callable[[optax.Params], optax.OptState], grads: optax.Updates, state: optax.OptState
) -> list[list[KeyPath]]:
    """Finds, for each RowGrad in `grads`, the leaves of `state` with a row for each table row.

    Returns the paths of those leaves and not their positions, because a state may have more leaves
    than `init` gave it, as the state of `optax.monitor` does.
    """
    leaves, tree = jax.tree.flatten(grads, is_leaf=is_row_grad)
    longest = max(size for leaf in leaves for size in getattr(leaf, "shape", ()))
    by_length: dict[int, RowGrad] = {}

    def resize(leaf: RowGrad | jax.Array) -> jax.ShapeDtypeStruct | jax.Array:
        if not isinstance(leaf, RowGrad):
            return leaf
        length = longest + 2 * _EXTRA_WIDTH + len(by_length)
        by_length[length] = leaf
        shape = (length, *(n + _EXTRA_WIDTH for n in leaf.shape[1:]))
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    resized = jax.eval_shape(init, jax.tree.unflatten(tree, list(map(resize, leaves))))
    for path, node in jax.tree.leaves_with_path(resized, is_leaf=_spans_steps):
        if _spans_steps(node) and any(
            x.shape and x.shape[0] in by_length for x in jax.tree.leaves(node)
        ):
            raise ValueError(
                f"state{keystr(path)} is a {type(node).__name__}, which finishes in one step what "
                "it began in others. It would finish only the rows of that step and lose the "
                "others. Add up gradients with `+`, or scan over the micro-batches inside the "
                "loss; or give the tables another optimizer with optax.partition."
            )
    given = dict(jax.tree.leaves_with_path(state))
    found: dict[int, list[KeyPath]] = {length: [] for length in by_length}
    for path, other in jax.tree.leaves_with_path(resized):
        if path not in given:
            raise ValueError(
                f"The optimizer's state has the structure {jax.tree.structure(state)}, but its "
                f"init gives {jax.tree.structure(resized)} for these gradients; make it with that "
                "init, and give masks and labels as pytrees or by path, not by size."
            )
        shape = jnp.shape(given[path])
        if shape == other.shape:
            continue
        grad = by_length.get(other.shape[0]) if other.shape else None
        if grad is None or shape[:1] != grad.shape[:1]:
            raise ValueError(
                f"state{keystr(path)} has shape {shape}, which depends on a table but does not "
                "mirror its rows, so it cannot be updated by the row. Give the tables another "
                "optimizer, such as rowwise_adagrad, with optax.partition."
            )
        _warn_of_underflow(path, given[path].dtype)
        found[other.shape[0]].append(path)
    return list(found.values())


def _spans_steps(node: object) -> bool:
    import optax

    return isinstance(node, optax.MultiStepsState | optax.ApplyEvery | optax.contrib.SAMState)


def _warn_of_underflow(path: KeyPath, dtype: np.dtype) -> None:
    if jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).nexp < np.finfo(np.float32).nexp:
        warnings.warn(
            f"state{keystr(path)} is {dtype}, in which the square of a small gradient rounds to "
            "zero. An optimizer such as Adam then divides by almost nothing, and ruins the row. "
            "Pass state_dtype=jnp.float32 to jl.lazy, and make the state again with its init.",
            stacklevel=5,
        )
