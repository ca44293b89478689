"""Sparse training of Flax Linen models."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import optax
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from jaxlayers.sparse.optim.lazy import apply_updates, lazy


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, extended to take gradients with `RowGrad` leaves.

    Its fields are those of Flax's class, so either class can restore a checkpoint of the other.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, jaxlayers as jl
        >>> from jaxlayers.linen import Embed, TrainState
        >>> model, params = Embed(4, 1), {"embedding": jnp.zeros((4, 1))}
        >>> state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.5))
        >>> loss = lambda params: model.apply({"params": params}, jnp.array([2, 0, 2])).sum()
        >>> _, grads = jl.sparse_value_and_grad(loss, {"embedding": True})(state.params)
        >>> print(state.apply_gradients(grads=grads).params["embedding"][:, 0])
        [-0.5  0.  -1.   0. ]
    """

    @classmethod
    def create(
        cls,
        *,
        apply_fn: Callable[..., Any] | None,
        params: optax.Params,
        tx: optax.GradientTransformation,
        **kwargs: object,
    ) -> Self:
        """Returns the state at step 0, with `tx` wrapped in `jl.lazy` unless it already is."""
        return super().create(apply_fn=apply_fn, params=params, tx=lazy(tx), **kwargs)

    def apply_gradients(
        self, *, grads: Any, rounding_key: jax.Array | None = None, **kwargs: object
    ) -> Self:
        """Applies one step of the optimizer, and returns the new `TrainState`.

        With a `rounding_key`, tables narrower than float32 are rounded stochastically, as in
        `jl.lazy`. Any other keyword replaces the field of that name.
        """
        # Flax's float8 layers keep their scales in a collection of their own. The scales are not
        # optimized: their "gradients" are their new values.
        scaled = isinstance(grads, Mapping) and OVERWRITE_WITH_GRADIENT in grads
        trained, gradients = (
            (self.params["params"], grads["params"]) if scaled else (self.params, grads)
        )
        updates, state = lazy(self.tx).update(
            gradients, self.opt_state, trained, rounding_key=rounding_key
        )
        params = apply_updates(trained, updates)
        if scaled:
            params = {"params": params, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        return self.replace(step=self.step + 1, params=params, opt_state=state, **kwargs)
