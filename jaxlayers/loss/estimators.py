"""Gradients estimated from a black box's values alone."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxlayers.loss.trees import for_each_leaf, leaf_name

# Gives the callback's loss, in float64, with some leaves of the inputs replaced.
Probe = Callable[[Mapping[int, np.ndarray]], np.ndarray]


@dataclasses.dataclass(frozen=True)
class FiniteDifference:
    """Central differences, as the `gradient` of `memory_loss`.

    It calls the callback twice for each element being differentiated, and once for the loss.

    Attributes:
        step: An element `x` moves by `step * max(abs(x), 1)` each way. A number, or a pytree of
            numbers that mirrors the inputs as `grads` does. `None` is the cube root of the dtype's
            epsilon: 5e-3 in float32 and 6e-6 in float64.
        independent: Declares that `loss[i]` depends on row i of the differentiated inputs alone.
            All rows then move in one call, so the cost is that of one row.
        max_calls: A gradient that needs more calls than this is refused when it is traced.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> import jaxlayers as jl
        >>> def loss(x):
        ...     return jl.memory_loss(lambda x: (x**2).sum(), x, gradient=jl.FiniteDifference())
        >>> print(jax.grad(loss)(jnp.array([1.0, -2.0])).round(2))
        [ 2. -4.]
    """

    step: Any = None
    independent: bool = False
    max_calls: int = dataclasses.field(default=10_000, kw_only=True)

    def __post_init__(self) -> None:
        _check_positive(self.step, "step")

    def __hash__(self) -> int:
        # Flax hashes a module's static fields, and `step` may be a dict.
        return hash((*jax.tree.leaves(self.step), self.independent, self.max_calls))


@dataclasses.dataclass(frozen=True)
class EvolutionStrategy:
    """An antithetic Gaussian estimate, as the `gradient` of `memory_loss`, which then needs `key`.

    It is unbiased for the gradient of the loss smoothed by Gaussian noise, so it suits losses with
    steps and plateaus. It calls the callback `2 * samples + 1` times, whatever the inputs' size.

    Attributes:
        samples: The number of directions, each tried both ways.
        sigma: The noise's standard deviation. A number, or a pytree of numbers that mirrors the
            inputs as `grads` does.
        independent: Declares that `loss[i]` depends on row i of the differentiated inputs alone.
            Each row is then credited with its own loss, and the other rows add no variance.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> import jaxlayers as jl
        >>> def loss(x, key):
        ...     estimator = jl.EvolutionStrategy(samples=1000, sigma=1.0)
        ...     return jl.memory_loss(lambda x: 3 * x.round(), x, gradient=estimator, key=key)
        >>> print(jax.grad(loss)(jnp.array(0.2), jax.random.key(0)).round())
        3.0
    """

    samples: int = 64
    sigma: Any = 0.1
    independent: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.samples, numbers.Integral) or self.samples < 1:
            raise ValueError(f"samples must be a positive integer, got {self.samples!r}.")
        _check_positive(self.sigma, "sigma")

    def __hash__(self) -> int:
        return hash((self.samples, *jax.tree.leaves(self.sigma), self.independent))


Estimator = FiniteDifference | EvolutionStrategy


def _check_positive(scales: Any, name: str) -> None:
    for scale in jax.tree.leaves(scales):
        if np.ndim(scale) or isinstance(scale, str | jax.Array) or not 0 < scale < math.inf:
            raise ValueError(
                f"{name} must be a positive Python number or a pytree of them, got {scale!r}."
            )


def _scales(estimator: Estimator, tree: PyTreeDef) -> list[Any]:
    if isinstance(estimator, FiniteDifference):
        return for_each_leaf(estimator.step, tree, "step", repeat=True)
    return for_each_leaf(estimator.sigma, tree, "sigma", repeat=True)


def check_estimator(
    estimator: Estimator, tree: PyTreeDef, leaves: Sequence[Any], wanted: Sequence[int]
) -> None:
    """Refuses, from the shapes alone, an estimate that cannot work or would take too long."""
    scales = _scales(estimator, tree)
    for index in wanted:
        if np.ndim(scales[index]) or isinstance(scales[index], dict):
            raise ValueError(
                f"{estimator} must give one number for {leaf_name(tree, index)}, an array."
            )
        if scales[index] is None and isinstance(estimator, EvolutionStrategy):
            raise ValueError(f"sigma is None for {leaf_name(tree, index)}, which needs a gradient.")
    shapes = {leaf_name(tree, index): leaves[index].shape for index in wanted}
    rows = {shape[:1] for shape in shapes.values()}
    if estimator.independent and (len(rows) > 1 or () in rows):
        raise ValueError(
            "independent=True needs one row an example in every differentiated input, but their "
            f"shapes are {shapes}. Broadcast a shared parameter to the batch first."
        )
    if isinstance(estimator, FiniteDifference):
        first_axis = int(estimator.independent)
        calls = 1 + 2 * sum(math.prod(shape[first_axis:]) for shape in shapes.values())
        if calls > estimator.max_calls:
            shortcut = (
                "" if estimator.independent else "pass independent=True if no row affects another, "
            )
            raise ValueError(
                f"Finite differences over {shapes} need {calls:,} calls of the callback a step, "
                f"above max_calls={estimator.max_calls:,}. Use EvolutionStrategy, {shortcut}"
                f"or allow it with FiniteDifference(max_calls={calls})."
            )


def estimate(
    estimator: Estimator,
    probe: Probe,
    tree: PyTreeDef,
    inputs: Mapping[int, np.ndarray],
    seed: np.ndarray | None,
) -> list[np.ndarray]:
    """Returns the gradient of the summed loss for each of `inputs`, keyed by leaf number."""
    scales = _scales(estimator, tree)
    rows = len(next(iter(inputs.values()))) if estimator.independent else None

    def rise(above: Mapping[int, np.ndarray], below: Mapping[int, np.ndarray]) -> np.ndarray:
        high, low = probe(above), probe(below)
        if rows is None:
            # Subtracting first keeps the examples that did not move out of the rounding.
            return np.sum(high - low) if high.shape == low.shape else high.sum() - low.sum()
        if high.shape[:1] != (rows,):
            raise ValueError(
                f"independent=True needs a loss for each of the {rows} rows, but the callback's "
                f"loss has shape {high.shape}. Return the per-example losses, not their sum."
            )
        return np.sum(high - low, axis=tuple(range(1, high.ndim)))

    if isinstance(estimator, EvolutionStrategy):
        for index, x in inputs.items():
            if x.size and np.all(x + float(scales[index]) == x):
                raise _too_small(f"sigma={scales[index]}", tree, index, x)
        return _evolve(rise, inputs, scales, estimator.samples, np.random.default_rng(seed))
    return [
        _differences(rise, index, x, scales[index], estimator.independent, tree)
        for index, x in inputs.items()
    ]


def _too_small(scale: str, tree: PyTreeDef, index: int, x: np.ndarray) -> ValueError:
    return ValueError(
        f"{scale} is too small to change {leaf_name(tree, index)} in {x.dtype}; raise it, or "
        "enable x64."
    )


def _differences(
    rise: Callable[..., np.ndarray],
    index: int,
    x: np.ndarray,
    step: float | None,
    independent: bool,
    tree: PyTreeDef,
) -> np.ndarray:
    if step is None:
        # Balances the truncation error, step ** 2, against the rounding error, eps / step.
        step = float(np.finfo(x.dtype).eps) ** (1 / 3)
    # An infinite element, such as a masked logit, stays where it is and gets no gradient.
    finite = np.isfinite(x)
    centre = np.where(finite, x, 0)
    distance = float(step) * np.maximum(np.abs(centre), 1)
    high, low = np.asarray(x + distance), np.asarray(x - distance)
    # The run that the dtype really took, which is not quite the one asked for.
    run = np.subtract(centre + distance, centre - distance, dtype=np.float64)
    if not run.all():
        raise _too_small(f"step={step}", tree, index, x)
    rises = np.empty(x.shape)
    for element in np.ndindex(x.shape[independent:]):
        where = (slice(None), *element) if independent else element
        above, below = x.copy(), x.copy()
        above[where], below[where] = high[where], low[where]
        rises[where] = rise({index: above}, {index: below})
    return rises / run


def _evolve(
    rise: Callable[..., np.ndarray],
    inputs: Mapping[int, np.ndarray],
    sigmas: Sequence[Any],
    samples: int,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    sums = {index: np.zeros(x.shape) for index, x in inputs.items()}
    for _ in range(samples):
        noise = {index: rng.standard_normal(x.shape) for index, x in inputs.items()}
        above, below = (
            {i: np.asarray(x + sign * sigmas[i] * noise[i], x.dtype) for i, x in inputs.items()}
            for sign in (1, -1)
        )
        gain = rise(above, below)
        for index, direction in noise.items():
            # Transposed, so that a gain for each row broadcasts along the first axis.
            sums[index] += (direction.T * gain).T
    return [total / (2 * samples * sigmas[index]) for index, total in sums.items()]
