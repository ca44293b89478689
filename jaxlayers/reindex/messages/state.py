"""Refuses a message function that changes state or repeats its random numbers.

`message_sum` traces the function once, and then runs that trace for every batch of edges and again
for each derivative. A change of state would happen once, during tracing, and not for each batch,
and a dropout mask drawn from one key would be the same in every batch.

For example, with 1,000 edges in batches of 100, a function that closes over `key` and calls
`jax.random.bernoulli(key, 0.5, rows.shape)` would give edges 0, 100, 200 and so on the same mask.
`check_body` raises, because it finds a draw whose key is not computed from the edges' inputs.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, Var, jaxprs_in_params

from jaxlayers import compat

_RANDOM_DRAWS = {"random_bits", "random_gamma", "rng_bit_generator", "rng_uniform"}
_FOR_DROPOUT = (
    "For dropout, pass edge_data=jax.random.split(key, num_edges) and draw from each edge's own "
    "key under jax.vmap, or turn dropout off inside fn with deterministic=True."
)
_CHANGES_STATE = (
    "fn must not change state, because message_sum runs it for each batch of edges and again in "
    "the backward pass, but it {}. Apply batch normalization to the nodes, outside fn, or set "
    f"use_running_average=True. {_FOR_DROPOUT}"
)


def _linen_modules(fn: Any) -> list[Any]:
    """Returns the bound Linen modules whose variables `fn` can reach."""
    own = getattr(fn, "__self__", fn)
    modules = [*compat.running_linen_modules(), *[own] * hasattr(type(own), "is_initializing")]
    return [module for module in modules if module.scope is not None]


def is_linen_initializing(fn: Any) -> bool:
    """Returns whether `fn` runs under Flax Linen's `init`, and so may create variables.

    `message_sum` then calls `fn` directly, because variables that were created while it traced `fn`
    to a jaxpr would be lost.
    """
    modules = _linen_modules(fn)
    return bool(modules) and modules[-1].is_initializing()


@contextlib.contextmanager
def refusing_changes_of_state(fn: Any) -> Iterator[None]:
    """Raises if the trace of `fn` inside this context assigns to a Flax variable."""

    def linen_variables() -> dict[str, Any]:
        trees = (jax.tree.leaves_with_path(module.variables) for module in _linen_modules(fn))
        return {jax.tree_util.keystr(path): x for tree in trees for path, x in tree}

    before = linen_variables()
    try:
        yield
    except Exception as error:
        # NNX itself raises `TraceContextError` for an assignment inside a trace. That error is
        # replaced by one that tells the user of `message_sum` what to do instead.
        if type(error).__name__ != "TraceContextError":
            raise
        what = "updates an NNX variable, such as a random stream or a running average"
        raise ValueError(_CHANGES_STATE.format(what)) from error
    for name, value in linen_variables().items():
        if value is not before.get(name):
            raise ValueError(_CHANGES_STATE.format(f"sets the Linen variable {name}"))


def check_body(body: Jaxpr, num_constants: int) -> None:
    """Raises if the traced message function uses a `jax.Ref`, or repeats its random numbers.

    The numbers repeat in every batch of edges if their PRNG key does not depend on the edges. The
    last `num_constants` inputs of `body` are the values that the function closed over.
    """
    if not all(isinstance(var.aval, ShapedArray) for var in body.invars):
        raise ValueError(_CHANGES_STATE.format("closes over a mutable jax.Ref"))
    if _repeats_a_draw(body, [True] * (len(body.invars) - num_constants) + [False] * num_constants):
        raise ValueError(
            "fn draws random numbers from a key that does not depend on the edge, so every batch "
            f"of edges would get the same numbers. {_FOR_DROPOUT}"
        )


def _repeats_a_draw(jaxpr: Jaxpr, depends_on_edges: Sequence[bool]) -> bool:
    """Returns whether `jaxpr` draws random numbers from a key that is the same for all edges.

    `depends_on_edges` says, for each input of `jaxpr`, whether it is computed from the edges.
    """
    # In a recursive call, `depends_on_edges` describes the operands of the enclosing equation.
    # Those are matched to the jaxpr's inputs from the end, because an equation may have extra
    # operands in front, such as the branch index of `cond`.
    pairs = zip(reversed(jaxpr.invars), reversed(depends_on_edges), strict=False)
    dependent = {var for var, depends in pairs if depends}
    for eqn in jaxpr.eqns:
        inputs = [isinstance(var, Var) and var in dependent for var in eqn.invars]
        if eqn.primitive.name in _RANDOM_DRAWS and not inputs[0]:
            return True
        if any(_repeats_a_draw(inner, inputs) for inner in jaxprs_in_params(eqn.params)):
            return True
        if any(inputs):
            dependent.update(eqn.outvars)
    return False
