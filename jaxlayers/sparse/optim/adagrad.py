"""Adagrad with one accumulator for each row."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jaxlayers.reindex.backends.entries import sum_dtype
from jaxlayers.sparse.optim.lazy import lazy

if TYPE_CHECKING:
    import optax


class RowwiseAdagradState(NamedTuple):
    """The state of `rowwise_adagrad`, with one accumulator for each row of each parameter.

    At every step, a row's accumulator gains the mean of the squares of that row's gradient.
    """

    sum_of_squares: optax.Updates


def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: float = 0.0,
    eps: float = 1e-8,
) -> optax.GradientTransformationExtraArgs:
    """Adagrad with one float32 accumulator for each row, so that its state is tiny.

    A row's accumulator gains the mean square of its gradient, and the row moves by
    `-learning_rate * gradient / (sqrt(accumulator) + eps)`. A row is a slice along the first axis
    of any leaf. The optimizer is already `lazy`, and may also go inside another `lazy`.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> table, optimizer = jnp.zeros((3, 2)), jl.rowwise_adagrad(0.5)
        >>> grad = jl.RowGrad([1], jnp.array([[2.0, -2.0]]), 3)
        >>> updates, state = optimizer.update(grad, optimizer.init(table), table)
        >>> print(updates.rows, state[0].sum_of_squares)
        [[-0.5  0.5]] [0. 4. 0.]
    """
    import optax

    def init(params: optax.Params) -> RowwiseAdagradState:
        def accumulators(x: jax.Array) -> jax.Array:
            # The sum over each row serves only to give `full_like` a shape and a sharding, so that
            # each accumulator lies on the device that holds its row.
            return jnp.full_like(
                jnp.sum(x, range(1, x.ndim)), initial_accumulator_value, sum_dtype(x.dtype)
            )

        return RowwiseAdagradState(jax.tree.map(accumulators, params))

    def update(
        updates: optax.Updates, state: RowwiseAdagradState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, RowwiseAdagradState]:
        def accumulate(grad: jax.Array, total: jax.Array) -> jax.Array:
            return total + jnp.square(grad.astype(total.dtype)).mean(range(1, grad.ndim))

        def scale(grad: jax.Array, total: jax.Array) -> jax.Array:
            root = jnp.sqrt(total) + eps
            factor = jnp.expand_dims(jnp.where(root == 0, 0, 1 / root), range(1, grad.ndim))
            return grad.astype(total.dtype) * factor

        totals = jax.tree.map(accumulate, updates, state.sum_of_squares)
        return jax.tree.map(scale, updates, totals), RowwiseAdagradState(totals)

    scaling = optax.GradientTransformation(init, update)
    return lazy(optax.chain(scaling, optax.scale_by_learning_rate(learning_rate)))
