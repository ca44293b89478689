"""Calls the user's function on the host, with read-only inputs and any `user_state`."""

import dataclasses
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
from jax.tree_util import PyTreeDef

from jaxlayers.host.trees import PyTree

# Calls with `user_state` hold this lock, because devices call back from threads of their own and
# the state need not be thread-safe.
STATE_LOCK = threading.RLock()


def invoke(
    function: Callable[..., PyTree], arguments: Sequence[PyTree], keywords: Mapping[str, object]
) -> PyTree:
    """Calls `function`. If it fails by writing to a read-only input, the error gains a hint."""
    try:
        return function(*arguments, **keywords)
    except ValueError as error:
        if "read-only" in str(error):
            error.add_note("A callback's inputs are read-only; change a copy, x.copy().")
        raise


@dataclasses.dataclass(frozen=True, eq=False)
class Callback:
    """The user's function, its `user_state`, and the pytree structure of its inputs.

    Two instances are equal if they hold the same function, state and structure, so that JAX's
    caches recognise a repeated call.
    """

    function: Callable[..., PyTree]
    state: object = dataclasses.field(repr=False)
    tree: PyTreeDef

    def __call__(self, leaves: Sequence[np.ndarray], *before: PyTree) -> PyTree:
        """Calls `function(*before, *inputs)`, where the inputs are rebuilt from `leaves`.

        If there is a state, it is passed as the keyword `user_state`.
        """
        arguments = before + self.inputs(leaves)
        if self.state is None:
            return invoke(self.function, arguments, {})
        with STATE_LOCK:
            return invoke(self.function, arguments, {"user_state": self.state})

    def inputs(self, leaves: Sequence[np.ndarray]) -> tuple[PyTree, ...]:
        """Makes `leaves` read-only, and unflattens them into the function's positional inputs."""
        for leaf in leaves:
            leaf.setflags(write=False)
        return self.tree.unflatten(leaves)

    def _identity(self) -> Hashable:
        # Each access to `obj.method` makes a new bound method with a new id. So a method is
        # identified by its underlying function and the object that it is bound to.
        function = getattr(self.function, "__func__", self.function)
        owner = getattr(self.function, "__self__", None)
        return id(function), id(owner), id(self.state), self.tree

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Callback) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())
