"""Compares a callback's gradient with finite differences."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlayers.loss.estimators import FiniteDifference
from jaxlayers.loss.evaluation import Callback
from jaxlayers.loss.result import gradient_leaves
from jaxlayers.loss.trees import is_floating, leaf_name

# The first suits float64; the second, a callback that rounds to float32 on the way.
_STEPS = (1e-6, 5e-3)


def check_gradient(
    callback: Callable[..., Any],
    *inputs: Any,
    rtol: float = 1e-3,
    atol: float | None = None,
    user_state: Any = None,
) -> None:
    """Checks that a callback's `grads` are the derivative of its summed loss.

    Floating inputs are passed as float64. It calls the callback at least twice for each element,
    so give it a small batch. Inputs whose gradient is `None` are skipped.

    Args:
        callback: A callback for `memory_loss` that returns its own gradient.
        *inputs: Pytrees of arrays, away from any kink in the loss.
        rtol: The tolerance relative to each element's derivative.
        atol: The absolute tolerance. By default, `rtol` times the largest derivative in that array.
        user_state: Passed on to the callback.

    Raises:
        AssertionError: If the gradient is wrong. The message names the worst element.

    Examples:
        >>> import numpy as np
        >>> import jaxlayers as jl
        >>> jl.check_gradient(lambda x: (x**2, 2 * x), np.array([1.0, 3.0]))
        >>> jl.check_gradient(lambda x: (x**2, x), np.array([1.0, 3.0]))
        ... # doctest: +NORMALIZE_WHITESPACE
        Traceback (most recent call last):
        AssertionError: The gradient is wrong in 2 of 2 elements. The worst is inputs[0][1]: the
        callback gives 3, finite differences give 6.
    """
    leaves, tree = jax.tree.flatten(inputs)
    leaves = [np.array(x, np.float64 if is_floating(np.asarray(x)) else None) for x in leaves]
    call = Callback(callback, user_state, tree, may_have_grads=True)
    with jax.enable_x64():
        result = call(leaves)
        # Copied, because the callback may refill one buffer at each call.
        grads = {
            index: grad.astype(np.float64)
            for index, grad in enumerate(gradient_leaves(result.grads, tree, leaves))
            if grad is not None and grad.size
        }
        if not grads:
            raise AssertionError("The callback gave no gradient for any input; nothing to check.")
        size = np.abs(result.loss).sum(dtype=np.float64)
        compare = functools.partial(_compare, call, leaves, rtol=rtol, atol=atol, size=size)
        compared = {index: compare(index, grad) for index, grad in grads.items()}

    wrong = sum(np.count_nonzero(excess > 1) for excess, _ in compared.values())
    if wrong:
        index = max(compared, key=lambda i: compared[i][0].max())
        excess, numeric = compared[index]
        where = np.unravel_index(excess.argmax(), excess.shape)
        element = str(list(map(int, where))) if where else ""
        raise AssertionError(
            f"The gradient is wrong in {wrong:,} of {sum(g.size for g in grads.values()):,} "
            f"elements. The worst is {leaf_name(tree, index)}{element}: the callback gives "
            f"{grads[index][where]:.6g}, finite differences give {numeric[where]:.6g}."
        )


def _compare(
    call: Callback,
    leaves: list[np.ndarray],
    index: int,
    grad: np.ndarray,
    *,
    rtol: float,
    atol: float | None,
    size: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each element's error in units of its tolerance, and its numeric derivative."""
    attempts = []
    for step in _STEPS:
        (numeric,) = call.estimate(FiniteDifference(step), leaves, [index])
        known = np.abs(np.nan_to_num(numeric, posinf=0, neginf=0))
        rounding = np.finfo(np.float64).eps * (size + step) / step
        tolerance = rtol * known + (rtol * known.max() if atol is None else atol) + rounding
        with np.errstate(invalid="ignore"):
            excess = np.nan_to_num(np.abs(grad - numeric) / tolerance, nan=np.inf)
        attempts.append((np.asarray(excess), np.asarray(numeric)))
        if excess.max() <= 1:
            return attempts[-1]
    return min(attempts, key=lambda attempt: np.count_nonzero(attempt[0] > 1))
