"""Optimizers that read and write only the rows that a step touched."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlayers.reindex.backends.entries import sum_dtype
from jaxlayers.sparse import sharding
from jaxlayers.sparse.optim import split_jaxpr
from jaxlayers.sparse.optim.split_jaxpr import Arrays, Table
from jaxlayers.sparse.optim.state_rows import mirrors
from jaxlayers.sparse.optim.writing import write
from jaxlayers.sparse.row_grad import Chunk, RowGrad, for_chunks, is_row_grad

if TYPE_CHECKING:  # optax is imported on first use: it takes as long to import as JAX.
    import optax

Tree = TypeVar("Tree")


def lazy(
    optimizer: optax.GradientTransformation, *, state_dtype: DTypeLike | None = None
) -> optax.GradientTransformationExtraArgs:
    """Runs an optax optimizer on the touched rows of each table, and on dense leaves as usual.

    Its `update(grads, state, params, *, rounding_key=None)` takes `RowGrad` leaves and returns
    them, for `apply_updates`. Rows are computed in float32 or wider. Those that a step did not
    touch keep their bits, in the table and in the state, which is the optimizer's own.

    Give `update` the parameters even if the optimizer does not need them, so that it need not store
    the updates. With a new `rounding_key` for each step, tables narrower than float32 are rounded
    stochastically.

    Args:
        optimizer: The whole optimizer, with any clipping, schedule or partition inside it.
        state_dtype: The dtype in which the optimizer sees narrower parameters, and so that of their
            state. Use float32 for bfloat16 tables.

    Raises:
        ValueError: From `update`, if the state does not mirror a table's rows, as Adafactor's.

    Examples:
        >>> import jax.numpy as jnp, optax, jaxlayers as jl
        >>> table, optimizer = jnp.zeros(4), jl.lazy(optax.sgd(1.0, momentum=0.5))
        >>> state = optimizer.init(table)
        >>> for ids in ([0, 1], [1, 2]):
        ...     updates, state = optimizer.update(jl.RowGrad(ids, jnp.ones(2), 4), state, table)
        ...     table = jl.apply_updates(table, updates)
        >>> print(table)
        [-1.  -2.5 -1.   0. ]
    """
    import optax

    if state_dtype is not None and not jnp.issubdtype(state_dtype, jnp.floating):
        raise TypeError(f"state_dtype must be floating, got {jnp.dtype(state_dtype)}.")
    if state_dtype is None and getattr(optimizer.update, "is_lazy", False):
        return optimizer
    optimizer = optax.with_extra_args_support(optimizer)

    def widen(tree: Tree) -> Tree:
        def cast(x: jax.Array) -> jax.Array:
            floating = jnp.issubdtype(x.dtype, jnp.floating)
            narrow = floating and x.dtype.itemsize < jnp.dtype(state_dtype).itemsize
            return x.astype(state_dtype) if narrow else x

        return tree if state_dtype is None else jax.tree.map(cast, tree)

    def init(params: optax.Params) -> optax.OptState:
        return optimizer.init(widen(params))

    def dense_update(
        grads: optax.Updates, state: optax.OptState, params: optax.Params | None, **extra: object
    ) -> tuple[optax.Updates, optax.OptState]:
        return optimizer.update(widen(grads), state, widen(params), **extra)

    by_rows = jax.jit(functools.partial(_update_by_rows, init, dense_update))

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        *,
        rounding_key: jax.Array | None = None,
        **extra: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        if not any(map(is_row_grad, jax.tree.leaves(updates, is_leaf=is_row_grad))):
            return dense_update(updates, state, params, **extra)
        if params is None and rounding_key is not None:
            raise ValueError(
                "rounding_key needs the parameters: call update(grads, state, params)."
            )
        tables = [] if params is None else _tables(params, updates)
        updates, state, results = by_rows(updates, state, params, rounding_key, extra)
        changes = filter(is_row_grad, jax.tree.leaves(updates, is_leaf=is_row_grad))
        for change, table, result in zip(changes, tables, results, strict=False):
            if isinstance(table, jax.Array):
                change._applied = table, result
        return updates, state

    update.is_lazy = True  # type: ignore[attr-defined]
    return optax.GradientTransformationExtraArgs(init, update)


def _tables(params: optax.Params, updates: optax.Updates) -> Arrays:
    """Returns the leaves of `params` that have a RowGrad in `updates`."""
    tables = []

    def check(path: jax.tree_util.KeyPath, table: jax.Array, update: object) -> None:
        if isinstance(update, RowGrad):
            if jnp.shape(table) != update.shape:
                raise ValueError(
                    f"params{jax.tree_util.keystr(path)} has shape {jnp.shape(table)}, but its "
                    f"RowGrad is for a table of shape {update.shape}."
                )
            tables.append(table)

    jax.tree.map_with_path(check, params, updates)
    return tables


def _update_by_rows(
    init: Callable[[optax.Params], optax.OptState],
    update: Callable[..., tuple[optax.Updates, optax.OptState]],
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params | None,
    key: jax.Array | None,
    extra: Mapping[str, object],
) -> tuple[optax.Updates, optax.OptState, Arrays]:
    """Returns the updates, the new state and, given `params`, the tables with the updates added."""
    leaves, tree = jax.tree.flatten(grads, is_leaf=is_row_grad)
    state_leaves, state_tree = jax.tree.flatten(state)
    param_leaves = [] if params is None else tree.flatten_up_to(params)  # type: ignore[attr-defined]
    # In one list of gradients, state and parameters: the places of each table's gradient and rows.
    flat, first_param = [*leaves, *state_leaves, *param_leaves], len(leaves) + len(state_leaves)
    own = [i for i, leaf in enumerate(leaves) if is_row_grad(leaf)]
    places = [
        [i, *(len(leaves) + position for position in positions)]
        for i, positions in zip(own, mirrors(init, grads, state), strict=True)
    ]
    inputs = [place if params is None else [*place, first_param + place[0]] for place in places]
    others = sorted(set(range(first_param)).difference(*places))

    def step(rows: list[Arrays]) -> tuple[list[Arrays], Arrays]:
        given = _replaced(flat, inputs, rows)
        updates, new_state = update(
            jax.tree.unflatten(tree, given[: len(leaves)]),
            jax.tree.unflatten(state_tree, given[len(leaves) : first_param]),
            None if params is None else jax.tree.unflatten(tree, given[first_param:]),
            **extra,
        )
        new = [*jax.tree.leaves(updates), *jax.tree.leaves(new_state)]
        return [[new[i] for i in place] for place in places], [new[i] for i in others]

    with sharding.mesh_of(flat):
        tables = [Table(flat[grad], [flat[i] for i in arrays]) for grad, *arrays in inputs]
        finishes, results = split_jaxpr.plan(step, tables)
        seeds = None if key is None else jax.random.bits(key, (len(tables), 2), np.uint32)
        written = [
            write(table, finish, params is not None, None if seeds is None else seeds[number])
            for number, (table, finish) in enumerate(zip(tables, finishes, strict=True))
        ]
        new = _replaced(flat, [others, *inputs], [results, *written])
        # Rows in float32 can widen what is shared too, such as an injected learning rate.
        pairs = zip(new[len(leaves) : first_param], state_leaves, strict=True)
        new_state = [x if x.dtype == old.dtype else x.astype(old.dtype) for x, old in pairs]
    new_tables = [] if params is None else [new[first_param + i] for i in own]
    return (
        jax.tree.unflatten(tree, new[: len(leaves)]),
        jax.tree.unflatten(state_tree, new_state),
        new_tables,
    )


def _replaced(leaves: list[Tree], places: list[list[int]], values: list[list[Tree]]) -> list[Tree]:
    new = {i: x for group in zip(places, values, strict=True) for i, x in zip(*group, strict=True)}
    return [new.get(i, leaf) for i, leaf in enumerate(leaves)]


def apply_updates(params: Tree, updates: optax.Updates) -> Tree:
    """`optax.apply_updates` that also takes `RowGrad` leaves, and adds those in place.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> print(jl.apply_updates(jnp.ones(3), jl.RowGrad([2], jnp.array([0.5]), 3)))
        [1.  1.  1.5]
    """
    import optax

    _tables(params, updates)

    def apply(param: jax.Array, update: RowGrad | jax.Array) -> jax.Array:
        if not isinstance(update, RowGrad):
            return optax.apply_updates(param, update)
        if update._applied is not None and update._applied[0] is param:
            return update._applied[1]
        return _add_rows(param, update)

    return jax.tree.map(apply, params, updates)


@jax.jit
def _add_rows(table: jax.Array, update: RowGrad) -> jax.Array:
    def add_chunk(chunk: Chunk, table: jax.Array) -> jax.Array:
        old = sharding.take(table, chunk.ids).astype(sum_dtype(table.dtype))
        return sharding.put(table, chunk.ids, old + chunk.rows.astype(old.dtype))

    with sharding.mesh_of((table, update)):
        return for_chunks(update, add_chunk, table)
