"""Optimizers that read and write only the rows that a step touched."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxlayers.reindex.backends.entries import sum_dtype
from jaxlayers.sparse import sharding
from jaxlayers.sparse.optim.step import update_by_rows
from jaxlayers.sparse.row_grad import RowGrad, is_row_grad, sorted_form
from jaxlayers.sparse.sorted_grad import Chunk, SortedGrad, for_chunks

if TYPE_CHECKING:  # optax is imported on first use: it takes as long to import as JAX.
    import optax

Tree = TypeVar("Tree")


def lazy(
    optimizer: optax.GradientTransformation, *, state_dtype: DTypeLike | None = None
) -> optax.GradientTransformationExtraArgs:
    """Runs an optax optimizer on the touched rows of each table, and on dense leaves as usual.

    The new optimizer's `update(grads, state, params, *, rounding_key=None)` takes gradients with
    `RowGrad` leaves, and returns updates with `RowGrad` leaves, for `apply_updates`. Any other
    keywords go to `optimizer` as they are. Rows are computed in float32 or wider. A row that a step
    did not touch stays exactly as it was, both in the table and in the state. The state has the
    same structure as that of `optimizer`. Step counts, and so Adam's bias correction, are global
    and not kept for each row.

    Give `update` the parameters even if the optimizer does not need them. It can then write the new
    rows straight into the table, and need not store the updates. With a new `rounding_key` for each
    step, tables narrower than float32 are rounded stochastically.

    Args:
        optimizer: The whole optimizer, with any clipping, schedule or partition inside it.
        state_dtype: Parameters and gradients narrower than this dtype are cast to it before the
            optimizer sees them, so their state gets this dtype too. Use float32 for bfloat16 and
            float16 tables.

    Raises:
        ValueError: From `update`, if an operation on a table is not known to treat each row by
            itself, and is not a reduction such as a sum or a maximum. The error names the operation
            and its line. Also raised if a table's state does not have a row for each row of the
            table, as in Adafactor.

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
        if params is not None:
            _check_shapes(params, updates)
        with_extra = functools.partial(dense_update, **extra)
        return update_by_rows(init, with_extra, updates, state, params, rounding_key)

    update.is_lazy = True  # type: ignore[attr-defined]
    return optax.GradientTransformationExtraArgs(init, update)


def _is_none_or_row_grad(update: object) -> bool:
    return update is None or is_row_grad(update)


def _check_shapes(params: optax.Params, updates: optax.Updates) -> None:
    def check(path: jax.tree_util.KeyPath, update: object, table: jax.Array | None) -> None:
        if isinstance(update, RowGrad) and table is not None and jnp.shape(table) != update.shape:
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} has shape {jnp.shape(table)}, but its "
                f"RowGrad is for a table of shape {update.shape}."
            )

    jax.tree.map_with_path(check, updates, params, is_leaf=_is_none_or_row_grad)


def apply_updates(params: Tree, updates: optax.Updates) -> Tree:
    """`optax.apply_updates` that also takes `RowGrad` leaves, and adds those in place.

    A parameter whose update is None stays as it is, as with `equinox.apply_updates`.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> print(jl.apply_updates(jnp.ones(3), jl.RowGrad([2], jnp.array([0.5]), 3)))
        [1.  1.  1.5]
    """
    import optax

    _check_shapes(params, updates)

    def apply(update: RowGrad | jax.Array | None, param: Any) -> Any:
        if update is None or param is None:
            return param
        if not isinstance(update, RowGrad):
            return optax.apply_updates(param, update)
        if update._applied is not None and update._applied[0] is param:
            return update._applied[1]
        return _add_rows(param, sorted_form(update))

    return jax.tree.map(apply, updates, params, is_leaf=_is_none_or_row_grad)


@jax.jit
def _add_rows(table: jax.Array, update: SortedGrad) -> jax.Array:
    def add_chunk(chunk: Chunk, table: jax.Array) -> jax.Array:
        old = sharding.take(table, chunk.ids).astype(sum_dtype(table.dtype))
        return sharding.put(table, chunk.ids, old + chunk.rows.astype(old.dtype))

    with sharding.mesh_of((table, update)):
        return for_chunks(update, add_chunk, table)
