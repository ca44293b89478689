"""The host's side of a loss: runs the callback on NumPy arrays and fills in the results.

An `Evaluation` calls the callback, sums its loss, and takes the gradient from the callback or from
an estimator. For example, if the callback returns the losses [1, 9] and the gradient [2, 6], the
host writes the loss 5, the normalizer 2 and the gradient [1, 3]. With an `axis_name`, it writes the
undivided 10 and [2, 6], and JAX divides after summing the loss and the normalizer over that axis.
"""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
from jax.tree_util import PyTreeDef

from jaxlayers.host.callback import Callback
from jaxlayers.host.estimators import evolution, finite_difference
from jaxlayers.host.estimators.options import EvolutionStrategy, Gradient
from jaxlayers.host.estimators.probes import Probes, holding_state, tabulate
from jaxlayers.host.result import (
    LossResult,
    aux_leaves,
    check_count_shape,
    gradient_leaves,
    host_result,
    read_loss,
    real_array,
)
from jaxlayers.host.runtime.transport import Types
from jaxlayers.host.trees import PyTree


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """A host function from the inputs' leaves to `(loss, normalizer, *aux, *grads)`.

    Attributes:
        callback: The user's function and state.
        may_have_grads: Whether the callback is the source of the gradient.
        estimator: The gradient estimator, if any. With an evolution strategy, its random seed is
            passed after the leaves of the inputs.
        normalizer: The fixed divisor of the loss. With None, the divisor is the `count` that the
            callback returns, or else the number of values in its loss.
        divide: Whether the host divides the loss and the gradients by the normalizer. The host has
            to copy the gradients anyway, so dividing there saves the device a pass over them.
        aux_tree: The structure of the user's `aux_like`, which describes the callback's auxiliary
            results, or None if there are none.
        aux_types: The shapes and dtypes of the leaves of `aux_like`.
        wanted: The indices of the input leaves whose gradient is returned.
    """

    callback: Callback
    may_have_grads: bool
    estimator: Gradient | None
    normalizer: int | None
    divide: bool
    aux_tree: PyTreeDef | None
    aux_types: Types
    wanted: tuple[int, ...] = ()

    def __call__(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        """Runs the user's loss, and writes `(loss, normalizer, *aux, *grads)` into `outputs`.

        The normalizer is the number that the loss will be divided by, such as the batch size.
        """
        tree = self.callback.tree
        leaves = inputs[: tree.num_leaves]
        grads: Sequence[np.ndarray | None] = ()
        if self.estimator is None:
            result, divisor = self._evaluate(leaves, outputs)
            if self.wanted:
                given = gradient_leaves(result.grads, tree, leaves)
                grads = [given[index] for index in self.wanted]
        else:
            with holding_state(self.callback):
                estimated, divisor = self._estimate(self.estimator, inputs, outputs)
            grads = [estimated.get(index) for index in self.wanted]

        for out, grad in zip(outputs[2 + len(self.aux_types) :], grads, strict=True):
            if grad is None:
                out[...] = 0
            elif divisor == 1:
                out[...] = grad
            else:
                np.divide(grad, out.dtype.type(divisor), out=out)

    def _evaluate(
        self, leaves: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
    ) -> tuple[LossResult, float]:
        """Calls the callback on the unperturbed inputs, and writes the loss, normalizer and aux.

        Returns the callback's result, and the number by which to divide its gradients.
        """
        if self.estimator is not None and self.estimator.vectorized:
            result = _only_probe(self.callback([leaf[None] for leaf in leaves]), self.aux_tree)
        else:
            result = host_result(self.callback(leaves), may_have_grads=self.may_have_grads)
        normalizer = _count(result) if self.normalizer is None else self.normalizer
        divisor = (normalizer or 1) if self.divide else 1
        outputs[0][...] = result.loss.sum(dtype=np.float64) / divisor
        outputs[1][...] = normalizer
        if self.aux_tree is not None:
            aux = aux_leaves(result.aux, self.aux_tree, self.aux_types, np)
            for out, leaf in zip(outputs[2:], aux, strict=False):
                out[...] = leaf
        return result, divisor

    def _estimate(
        self, estimator: Gradient, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
    ) -> tuple[Mapping[int, np.ndarray], float]:
        leaves = inputs[: self.callback.tree.num_leaves]
        wanted = [index for index in self.wanted if leaves[index].size]
        if not wanted:
            return {}, self._evaluate(leaves, outputs)[1]
        probes = Probes(self.callback, estimator, leaves, wanted, read_loss, is_loss=True)
        if isinstance(estimator, EvolutionStrategy):
            grads = evolution.gradients(estimator, probes, inputs[-1])
            return grads, self._evaluate(leaves, outputs)[1]
        if self.callback.state is None:
            result, divisor = self._evaluate(leaves, outputs)
            centre = tabulate([result.loss], (), probes.rows if estimator.independent else None)
            found = finite_difference.differentiate(estimator, probes, centre)
        else:
            # The call on the unperturbed inputs may change `user_state`. The probes run before it,
            # so that they start from the same state.
            found = finite_difference.differentiate(estimator, probes)
            _, divisor = self._evaluate(leaves, outputs)
        finite_difference.warn_of_unresolved(probes, found)
        grads = {i: finite_difference.as_leaf(x.slope[..., 0], leaves[i]) for i, x in found.items()}
        return grads, divisor


def _only_probe(returned: object, aux_tree: PyTreeDef | None) -> LossResult:
    """Converts the result of a vectorized callback that was given a batch of just one input.

    Returns a `LossResult` from which the leading axis of length 1 has been removed.
    """
    result = host_result(returned, may_have_grads=False)
    (loss,) = read_loss(result, (1,))
    # The leading axis of length 1 is removed from each leaf of `aux`. If `aux` lacks that axis or
    # has the wrong structure, it is passed on unchanged, for `aux_leaves` in `host/result.py` to
    # check.
    aux = result.aux
    if aux is not None and aux_tree is not None:
        with contextlib.suppress(ValueError):
            aux = aux_tree.unflatten(map(_first, aux_tree.flatten_up_to(aux)))
    return LossResult(loss[0, ...], None, aux, _first(result.count))


def _first(value: PyTree) -> PyTree:
    return value[0] if np.shape(value)[:1] == (1,) else value


def _count(result: LossResult) -> float:
    if result.count is None:
        return result.loss.size
    if np.ma.is_masked(result.count):
        # A count that is the sum of a fully masked array is itself masked, and stands for 0.
        return 0
    count = real_array(result.count, "count")
    check_count_shape(count.shape)
    if not 0 <= count < math.inf:
        raise ValueError(
            f"The callback's count must be finite and not negative, got {count}. With signed "
            "weights, a batch's sum can be negative or near 0, and dividing by it would flip or "
            "blow up the gradient. Return count=abs(weights).sum(), or the batch size times the "
            "whole data set's mean weight."
        )
    return float(count)
