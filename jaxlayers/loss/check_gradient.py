"""Compares a callback's gradient, or a `vjp`, with finite differences.

The inputs are cast to float64, and each element's derivative is estimated numerically. A function
with a `vjp` is first reduced to a scalar, by a dot product of its output with a random cotangent.

For example, suppose a callback computes `x**2` at `x = [1, 3]`, but returns `x` as the gradient.
Finite differences give [2, 6]. The second element's tolerance is `rtol * 6` plus the default `atol`
of `rtol * 6`, about 0.012 in all. Its error of 3 is far larger, so the check fails.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxlayers.host.arguments import refuse_masked
from jaxlayers.host.callback import Callback
from jaxlayers.host.estimators import finite_difference
from jaxlayers.host.estimators.options import FiniteDifference
from jaxlayers.host.estimators.probes import Probes, Reader
from jaxlayers.host.result import gradient_leaves, host_result, unmasked
from jaxlayers.host.trees import PyTree, UserState, is_floating, leaf_name

# The values of `FiniteDifference.step` to try, in order, until one confirms the gradient. None
# searches for each element's step automatically. The fixed steps are a fallback for noisy
# callbacks.
_STEPS = (None, 1e-6, 5e-3)


def check_gradient(
    callback: Callable[..., PyTree],
    *inputs: PyTree,
    vjp: Callable[..., PyTree] | None = None,
    rtol: float = 1e-3,
    atol: float | None = None,
    user_state: object = None,
    probe_state: Callable[[UserState], object] | None = None,
) -> None:
    """Checks that a callback's `grads`, or a function's `vjp`, give the true derivative.

    Floating inputs are passed as float64. The callback runs at least twice for each element, so
    use a small batch. Inputs whose gradient is `None` are skipped.

    Args:
        callback: A callback for `memory_loss` that returns its own gradient or, with `vjp`, a
            function for `host_call`.
        *inputs: Pytrees of arrays, away from any kink in the loss.
        vjp: As in `host_call`. It is checked on one random cotangent, the same at each run.
        rtol: The tolerance relative to each element's derivative.
        atol: The absolute tolerance. By default, `rtol` times the largest derivative in that array.
        user_state: Passed on to the callback.
        probe_state: A function such as `copy.deepcopy`. The callback gets `probe_state(user_state)`
            in place of `user_state`.

    Raises:
        AssertionError: If the gradient is wrong. The message names the worst element.

    Examples:
        >>> import numpy as np
        >>> import jaxlayers as jl
        >>> jl.check_gradient(np.sin, np.array([1.0, 3.0]), vjp=lambda dy, x: dy * np.cos(x))
        >>> jl.check_gradient(lambda x: (x**2, x), np.array([1.0, 3.0]))
        ... # doctest: +NORMALIZE_WHITESPACE
        Traceback (most recent call last):
        AssertionError: The gradient is wrong in 2 of 2 elements. The worst is inputs[0][1]: the
        callback gives 3, finite differences give 6.
    """
    leaves, tree = jax.tree.flatten(inputs)
    for index, leaf in enumerate(leaves):
        refuse_masked(leaf, tree, index)
    leaves = [np.array(x, np.float64 if is_floating(np.asarray(x)) else None) for x in leaves]
    state = user_state if probe_state is None or user_state is None else probe_state(user_state)
    read: Reader
    with jax.enable_x64():
        returned = Callback(callback, state, tree)(leaves)
        if vjp is None:
            read, given = _read_loss, host_result(returned, may_have_grads=True).grads
        else:
            cotangent, weights = _random_cotangent(returned)
            read = functools.partial(_read_weighted, weights)
            given = Callback(vjp, state, tree)(leaves, cotangent)
        size = sum(np.abs(term).sum(dtype=np.float64) for term in read(returned, ()))
        source = "callback" if vjp is None else "vjp"
        # `astype` copies the gradients, because the callback may overwrite the same array during
        # the later calls for finite differences.
        grads = {
            index: grad.astype(np.float64)
            for index, grad in enumerate(gradient_leaves(given, tree, leaves, source=source))
            if grad is not None and grad.size
        }
        if not grads:
            raise AssertionError(f"The {source} gave no gradient for any input; nothing to check.")

        def probes(index: int, step: float | None) -> Probes:
            estimator = FiniteDifference(step, probe_state=probe_state)
            call = Callback(callback, user_state, tree)
            return Probes(call, estimator, leaves, [index], read, is_loss=True)

        compared = {
            index: _compare([probes(index, step) for step in _STEPS], grad, rtol, atol, size)
            for index, grad in grads.items()
        }
    _raise_if_wrong(compared, grads, tree, source)


def _read_loss(returned: PyTree, _: tuple[int, ...]) -> list[np.ndarray]:
    return [host_result(returned, may_have_grads=True).loss]


def _random_cotangent(output: PyTree) -> tuple[PyTree, list[np.ndarray | None]]:
    """Returns a random cotangent for `output`, both as a pytree and as a list of leaves.

    Every value has a magnitude from 0.5 to 1.5, because a value near 0 would hide an error in the
    derivative of that output element.
    """
    rng = np.random.default_rng(0)
    leaves, tree = jax.tree.flatten(output)
    weights = [
        np.asarray(rng.uniform(0.5, 1.5, x.shape) * rng.choice([-1, 1], x.shape))
        if is_floating(x)
        else None
        for x in map(np.asarray, leaves)
    ]
    if all(weight is None for weight in weights):
        raise AssertionError("The function has no floating output; nothing to check.")
    return jax.tree.unflatten(tree, [None if w is None else w.copy() for w in weights]), weights


def _read_weighted(
    weights: Sequence[np.ndarray | None], returned: PyTree, _: tuple[int, ...]
) -> list[np.ndarray]:
    pairs = zip(weights, jax.tree.leaves(returned), strict=True)
    return [np.asarray(w * np.asarray(unmasked(x, "out"))) for w, x in pairs if w is not None]


def _compare(
    each: Sequence[Probes], grad: np.ndarray, rtol: float, atol: float | None, size: float
) -> tuple[np.ndarray, np.ndarray]:
    """Compares `grad` with finite differences, trying several step sizes in turn.

    `each` holds one `Probes` for each step size.

    Returns each element's error divided by its tolerance, and the numeric derivatives, for the step
    size with the fewest wrong elements. `size` is the sum of the magnitudes of the loss's terms,
    from which the rounding error of a difference is estimated.
    """
    attempts: list[tuple[np.ndarray, np.ndarray]] = []
    for probes in each:
        assert isinstance(probes.estimator, FiniteDifference)
        try:
            with np.errstate(all="ignore"):
                (found,) = finite_difference.differentiate(probes.estimator, probes).values()
        except Exception:
            if not attempts:
                raise
            # Every attempt after the first uses a fixed step size (see `_STEPS`), which may move an
            # input outside the callback's domain, such as below 0 for a logarithm. That step size
            # is then skipped.
            continue
        numeric = finite_difference.as_leaf(found.slope[..., 0], grad)
        known = np.abs(np.nan_to_num(numeric, posinf=0, neginf=0))
        step = probes.estimator.step or 1e-6
        rounding = np.finfo(np.float64).eps * (size + step) / step
        tolerance = rtol * known + (rtol * known.max() if atol is None else atol) + rounding
        with np.errstate(invalid="ignore"):
            excess = np.nan_to_num(np.abs(grad - numeric) / tolerance, nan=np.inf)
        attempts.append((np.asarray(excess), numeric))
        if excess.max() <= 1:
            break
    return min(attempts, key=lambda attempt: np.count_nonzero(attempt[0] > 1))


def _raise_if_wrong(
    compared: dict[int, tuple[np.ndarray, np.ndarray]],
    grads: dict[int, np.ndarray],
    tree: PyTreeDef,
    source: str,
) -> None:
    if wrong := sum(np.count_nonzero(excess > 1) for excess, _ in compared.values()):
        index = max(compared, key=lambda i: compared[i][0].max())
        excess, numeric = compared[index]
        where = np.unravel_index(excess.argmax(), excess.shape)
        element = str(list(map(int, where))) if where else ""
        raise AssertionError(
            f"The gradient is wrong in {wrong:,} of {sum(g.size for g in grads.values()):,} "
            f"elements. The worst is {leaf_name(tree, index)}{element}: the {source} gives "
            f"{grads[index][where]:.6g}, finite differences give {numeric[where]:.6g}."
        )
