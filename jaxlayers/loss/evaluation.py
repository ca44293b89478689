"""The host's side of a loss: runs the callback on NumPy arrays and fills in the results."""

import dataclasses
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxlayers.loss.estimators import Estimator, EvolutionStrategy, estimate
from jaxlayers.loss.result import (
    LossResult,
    as_result,
    aux_leaves,
    check_count_shape,
    gradient_leaves,
    real_array,
)

# Devices call back from threads of their own, and a user's state need not be thread-safe.
_STATE_LOCK = threading.RLock()


@dataclasses.dataclass(frozen=True, eq=False)
class Callback:
    """The user's function and state, comparable so that JAX's caches recognise a repeated call."""

    function: Callable[..., Any]
    state: Any = dataclasses.field(repr=False)
    tree: PyTreeDef
    may_have_grads: bool

    def __call__(self, leaves: Sequence[np.ndarray]) -> LossResult:
        """Calls the function on read-only `leaves`; the result's loss is an array."""
        for leaf in leaves:
            leaf.setflags(write=False)
        inputs = self.tree.unflatten(leaves)
        try:
            if self.state is None:
                returned = self.function(*inputs)
            else:
                with _STATE_LOCK:
                    returned = self.function(*inputs, user_state=self.state)
        except ValueError as error:
            if "read-only" in str(error):
                error.add_note("A loss callback's inputs are read-only; change a copy, x.copy().")
            raise
        loss, *rest = as_result(returned, may_have_grads=self.may_have_grads)
        return LossResult(real_array(loss, "loss"), *rest)

    def estimate(
        self,
        estimator: Estimator,
        leaves: Sequence[np.ndarray],
        wanted: Sequence[int],
        seed: np.ndarray | None = None,
    ) -> list[np.ndarray]:
        """Returns the estimated gradient of the summed loss for the leaves numbered `wanted`."""

        def probe(moved: Mapping[int, np.ndarray]) -> np.ndarray:
            point = [moved.get(index, leaf) for index, leaf in enumerate(leaves)]
            return self(point).loss.astype(np.float64)

        return estimate(estimator, probe, self.tree, {i: leaves[i] for i in wanted}, seed)

    def _identity(self) -> tuple[Any, ...]:
        # Each access to a method makes a new object, so that is known by its two parts.
        function = getattr(self.function, "__func__", self.function)
        owner = getattr(self.function, "__self__", None)
        return id(function), id(owner), id(self.state), self.tree, self.may_have_grads

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Callback) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """A host function from the inputs' leaves to `(loss, normalizer, *aux, *grads)`.

    Attributes:
        callback: What it calls.
        estimator: The source of the gradient, or None for the callback's own. An evolution
            strategy's seed follows the inputs' leaves.
        normalizer: A fixed normalizer, or None for the callback's count.
        divide: Whether loss and gradients come divided by the normalizer. The host has to copy
            them anyway, so this saves the device a pass over the gradients.
        aux_tree: The structure of `aux_like`, or None.
        aux_types: Its leaves.
        wanted: The numbers of the leaves whose gradient is returned.
    """

    callback: Callback
    estimator: Estimator | None
    normalizer: int | None
    divide: bool
    aux_tree: PyTreeDef | None
    aux_types: tuple[jax.ShapeDtypeStruct, ...]
    wanted: tuple[int, ...] = ()

    def __call__(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        """Writes the results for `inputs` into `outputs`."""
        tree = self.callback.tree
        leaves = inputs[: tree.num_leaves]
        grads: Sequence[np.ndarray | None] = ()
        if self.wanted and self.estimator is not None:
            seed = inputs[-1] if isinstance(self.estimator, EvolutionStrategy) else None
            grads = self.callback.estimate(self.estimator, leaves, self.wanted, seed)
        # After the estimator's probes, so that user_state is left describing the real inputs.
        result = self.callback(leaves)
        if self.wanted and self.estimator is None:
            given = gradient_leaves(result.grads, tree, leaves)
            grads = [given[index] for index in self.wanted]

        normalizer = _count(result) if self.normalizer is None else self.normalizer
        divisor = (normalizer or 1) if self.divide else 1
        outputs[0][...] = result.loss.sum(dtype=np.float64) / divisor
        outputs[1][...] = normalizer
        if self.aux_tree is not None:
            aux = aux_leaves(result.aux, self.aux_tree, self.aux_types, np)
            for out, leaf in zip(outputs[2:], aux, strict=False):
                out[...] = leaf
        for out, grad in zip(outputs[2 + len(self.aux_types) :], grads, strict=True):
            if grad is None:
                out[...] = 0
            elif divisor == 1:
                out[...] = grad
            else:
                np.divide(grad, out.dtype.type(divisor), out=out)


def _count(result: LossResult) -> float:
    if result.count is None:
        return result.loss.size
    count = real_array(result.count, "count")
    check_count_shape(count.shape)
    if not 0 <= count < math.inf:
        raise ValueError(f"The callback's count must be finite and not negative, got {count}.")
    return float(count)
