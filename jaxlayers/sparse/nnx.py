"""Sparse training of Flax NNX models."""

import functools
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax
from flax import nnx

from jaxlayers.sparse.grad.value_and_grad import differentiate, split_aux
from jaxlayers.sparse.optim.lazy import apply_updates, lazy

_EXAMPLE = "nnx.PathContains('embedding')"


def sparse_value_and_grad(
    fun: Callable[..., Any],
    tables: nnx.filterlib.Filter,
    *,
    has_aux: bool = False,
    wrt: nnx.filterlib.Filter = nnx.Param,
) -> Callable[..., tuple[Any, nnx.State]]:
    """`nnx.value_and_grad` for the first argument, with a `RowGrad` for each table in it.

    Changes that `fun` makes to its arguments, such as to batch statistics and random streams, are
    written back to them, as in Flax.

    Args:
        fun: A function of a model and any other arguments, as in `jl.sparse_value_and_grad`.
        tables: The filter that selects the tables among the model's parameters.
        has_aux: Whether `fun` returns a pair of the scalar and anything else.
        wrt: The filter that selects all the variables to differentiate.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jaxlayers.nnx import Embed, sparse_value_and_grad
        >>> model = Embed(1000, 8, rngs=nnx.Rngs(0))
        >>> loss = lambda model, ids: model(ids).sum()
        >>> differentiate = sparse_value_and_grad(loss, nnx.PathContains("embedding"))
        >>> value, grads = differentiate(model, jnp.array([7, 3, 7]))
        >>> print(grads["embedding"].get_value().ids)
        [   3    7 1000]
    """
    if isinstance(tables, Mapping):
        raise TypeError(f"In NNX, tables must be a filter, such as {_EXAMPLE}, got {tables!r}.")
    is_table, is_wanted = map(nnx.filterlib.to_predicate, (tables, wrt))

    def is_param(path: tuple[Any, ...], variable: nnx.Variable) -> bool:
        # `path` leads into the list `nodes` that `differentiated` builds: the model, followed by
        # the other arguments that hold variables. Only the model, at index 0, is differentiated.
        return path[0] == 0 and is_wanted(path[1:], variable)

    @functools.wraps(fun)
    def differentiated(model: object, /, *args: object, **kwargs: object) -> tuple[Any, nnx.State]:
        given, structure = jax.tree.flatten((args, kwargs), is_leaf=_holds_variables)
        # The model and the other arguments that hold NNX variables go through one `nnx.split`,
        # because separate splits would duplicate a variable that two of them share.
        nodes = [model, *filter(_holds_variables, given)]
        graph, params, *rest = nnx.split(nodes, is_param, ...)
        leaves = [
            (_name(path[1:], within), is_table(path[1:], variable))
            for path, variable in nnx.to_flat_state(params)
            for within, _ in jax.tree.leaves_with_path(variable)
        ]
        names = [name if chosen else None for name, chosen in leaves]
        if not any(names):
            raise ValueError(
                f"tables={tables!r} selects none of the parameters. Select by path, as in "
                f"{_EXAMPLE}: NNX matches a string against tags, and a class against variables. "
                f"The parameters are {textwrap.shorten(', '.join(dict(leaves)), 500)}."
            )

        def pure(params: nnx.State) -> tuple[object, tuple[object, nnx.State]]:
            copies = nnx.merge(graph, params, *rest, copy=True)
            before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(copies))}
            others = iter(copies[1:])
            args, kwargs = jax.tree.unflatten(
                structure, (next(others) if _holds_variables(x) else x for x in given)
            )
            value, aux = split_aux(fun(copies[0], *args, **kwargs), has_aux)
            # Only the variables that `fun` assigned to are returned. `differentiated` writes their
            # new values back to the caller's objects.
            changed = [
                (path, x)
                for path, x in nnx.to_flat_state(nnx.state(copies))
                if list(map(id, jax.tree.leaves(x))) != list(map(id, before.get(path, ())))
            ]
            return value, (aux, nnx.from_flat_state(changed))

        (value, (aux, changed)), grads = differentiate(pure, params, names, has_aux=True)
        for position, state in changed.items():
            nnx.update(nodes[position], state)
        return (value, aux) if has_aux else value, grads[0]

    return differentiated


def _name(path: tuple[Any, ...], within: jax.tree_util.KeyPath) -> str:
    """Names a leaf for errors, given the path of its variable and its path within the variable."""
    # `within[0]` only names the attribute in which the variable stores its value, so the name that
    # the user sees leaves it out.
    return ".".join(map(str, ("model", *path))) + jax.tree_util.keystr(within[1:])


def _holds_variables(x: object) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


class Optimizer(nnx.Optimizer):
    """Flax's `Optimizer`, extended to take gradients with `RowGrad` leaves.

    Its state is that of Flax's class, so either class can restore a checkpoint of the other.

    Args:
        model: The model to train.
        tx: An optax optimizer. It is wrapped in `jl.lazy`, unless it already is.
        wrt: The filter that selects the variables to train.
        **options: The other keywords of `flax.nnx.Optimizer`.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> from flax import nnx
        >>> from jaxlayers.nnx import Embed, Optimizer, sparse_value_and_grad
        >>> model = Embed(4, 1, embedding_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
        >>> optimizer = Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
        >>> loss = lambda model: model(jnp.array([2, 0, 2])).sum()
        >>> _, grads = sparse_value_and_grad(loss, nnx.PathContains("embedding"))(model)
        >>> updates = optimizer.update(model, grads)
        >>> print(model.embedding[:, 0])
        [-0.5  0.  -1.   0. ]
    """

    def __init__(
        self,
        model: object,
        tx: optax.GradientTransformation,
        *,
        wrt: nnx.filterlib.Filter,
        **options: Any,
    ) -> None:
        super().__init__(model, lazy(tx), wrt=wrt, **options)

    def update(self, model: object, grads: nnx.State, /, **kwargs: object) -> optax.Updates:
        """Updates `model` in place. Keywords, such as `rounding_key`, go to the optimizer."""
        params = nnx.as_pure(nnx.state(model, self.wrt, graph=self.graph))
        gradients = nnx.as_pure(nnx.state(grads, self.wrt, graph=self.graph))
        updates, state = self.tx.update(
            gradients, nnx.as_pure(self.opt_state), params, **nnx.as_pure(kwargs)
        )
        nnx.update(model, apply_updates(params, updates))
        nnx.update(self.opt_state, nnx.state(state, graph=self.graph))
        self.step[...] += 1
        return updates
