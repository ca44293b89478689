"""Finds the leaves of an optimizer's state that have a row for each row of a table."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax

from jaxlayers.sparse.row_grad import RowGrad, is_row_grad

if TYPE_CHECKING:
    import optax

# Wide enough that an optimizer which factors only large matrices does so.
_EXTRA_WIDTH = 1024


def mirrors(
    init: Callable[[optax.Params], optax.OptState], grads: optax.Updates, state: optax.OptState
) -> list[list[int]]:
    """Returns, for each RowGrad in `grads`, the positions of its leaves among those of `state`.

    Shapes alone cannot tell, since a dense leaf may be as long as a table. So `init` is traced with
    tables of other sizes, each with a length of its own, to see what changes with them.
    """
    named, tree = jax.tree.flatten_with_path(grads, is_leaf=is_row_grad)
    longest = max(size for _, leaf in named for size in getattr(leaf, "shape", ()))
    lengths: dict[int, RowGrad] = {}

    def resized(leaf: RowGrad | jax.Array) -> jax.ShapeDtypeStruct | jax.Array:
        if not isinstance(leaf, RowGrad):
            return leaf
        length = longest + 2 * _EXTRA_WIDTH + len(lengths)
        lengths[length] = leaf
        return jax.ShapeDtypeStruct(
            (length, *(n + _EXTRA_WIDTH for n in leaf.shape[1:])), leaf.dtype
        )

    changed = jax.eval_shape(init, jax.tree.unflatten(tree, [resized(leaf) for _, leaf in named]))
    if len(jax.tree.leaves(changed)) != len(jax.tree.leaves(state)):
        raise ValueError(
            f"The optimizer's state has the structure {jax.tree.structure(state)}, but its init "
            f"gives {jax.tree.structure(changed)} for these gradients; make it with that init."
        )
    for path, node in jax.tree.leaves_with_path(changed, is_leaf=_accumulates):
        if _accumulates(node) and any(
            x.shape and x.shape[0] in lengths for x in jax.tree.leaves(node)
        ):
            raise ValueError(
                f"state{jax.tree_util.keystr(path)} is a {type(node).__name__}, which would apply "
                "only the rows of its last step and lose the others. Add up the gradients with "
                "`+`, or scan over the micro-batches inside the loss."
            )
    found: dict[int, list[int]] = {length: [] for length in lengths}
    pairs = zip(jax.tree.leaves_with_path(state), jax.tree.leaves(changed), strict=True)
    for position, ((path, leaf), other) in enumerate(pairs):
        if leaf.shape == other.shape:
            continue
        grad = lengths.get(other.shape[0]) if other.shape else None
        if grad is None or leaf.shape[:1] != grad.shape[:1]:
            raise ValueError(
                f"state{jax.tree_util.keystr(path)} has shape {leaf.shape}, which depends on a "
                "table but does not mirror its rows, so it cannot be updated by the row. Give the "
                "tables another optimizer, such as rowwise_adagrad, with optax.partition."
            )
        found[other.shape[0]].append(position)
    return list(found.values())


def _accumulates(node: object) -> bool:
    import optax

    return isinstance(node, optax.MultiStepsState | optax.ApplyEvery)
