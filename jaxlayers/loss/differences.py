"""Finite differences over whole inputs: in blocks of elements, with a warning where they fail."""

import functools
import warnings
from collections.abc import Mapping

import numpy as np

from jaxlayers.loss import steps
from jaxlayers.loss.estimators import FiniteDifference, scales_of, too_small
from jaxlayers.loss.probes import Probes
from jaxlayers.loss.steps import Slopes
from jaxlayers.loss.trees import leaf_name


def differentiate(
    estimator: FiniteDifference, probes: Probes, centre: np.ndarray | None = None
) -> dict[int, Slopes]:
    """Returns the slopes of each wanted leaf, by its number.

    A leaf is seen as `[column, row]`, and a probe moves one column. `centre` is the table of the
    unmoved point, if the caller has it.
    """
    scales = scales_of(estimator, probes.callback.tree)
    if centre is None and any(scales[index] is None for index in probes.wanted):
        centre = probes({}, 1)[0]
    if centre is not None:
        probes.width = centre.shape[1]
    found = {}
    for index in probes.wanted:
        leaf, step = probes.leaves[index], scales[index]
        x = _columns(leaf, probes.rows)
        blocks, start = [], 0
        while start < len(x):
            block = slice(start, start + probes.pairs_at_once(leaf.size))
            if step is None:
                assert centre is not None
                move = functools.partial(_move, probes, index, start, tolerant=True)
                blocks.append(steps.search(move, x[block], centre, summed=probes.is_loss))
            else:
                each = _columns(np.broadcast_to(step, leaf.shape), probes.rows)
                blocks.append(_central(probes, index, start, x[block], each[block]))
            start = block.stop
        found[index] = Slopes(*map(np.concatenate, zip(*blocks, strict=True)))
        if probes.error is not None and np.isnan(found[index].slope).any():
            raise probes.error
    return found


def as_leaf(columns: np.ndarray, leaf: np.ndarray) -> np.ndarray:
    """Returns `[column, row]` in the shape of `leaf`."""
    return columns.T.reshape(leaf.shape)


def _columns(leaf: np.ndarray, rows: int) -> np.ndarray:
    return leaf.reshape(rows, -1).T


def _move(
    probes: Probes,
    index: int,
    start: int,
    columns: np.ndarray,
    values: np.ndarray,
    *,
    tolerant: bool,
) -> np.ndarray:
    leaf = probes.leaves[index]
    moved = np.repeat(leaf.reshape(1, probes.rows, -1), len(columns), axis=0)
    moved[np.arange(len(columns)), :, start + columns] = values
    return probes({index: moved.reshape(-1, *leaf.shape)}, len(columns), tolerant=tolerant)


def _central(probes: Probes, index: int, start: int, x: np.ndarray, step: np.ndarray) -> Slopes:
    # An infinite element, such as a masked logit, stays where it is and gets no gradient.
    finite = np.where(np.isfinite(x), x, 0)
    distance = (step * np.maximum(np.abs(finite), 1)).astype(x.dtype)
    # The run that the dtype really took, which is not quite the one asked for.
    run = np.subtract(finite + distance, finite - distance, dtype=np.float64)
    if not run.all():
        raise too_small("step", probes.callback.tree, index, x)
    ends = np.concatenate([x + distance, x - distance])
    values = _move(probes, index, start, np.tile(np.arange(len(x)), 2), ends, tolerant=False)
    # Subtracting before the sum keeps the examples that did not move out of the rounding.
    rise = values[: len(x)] - values[len(x) :]
    slope = (rise.sum(-1, keepdims=True) if probes.is_loss else rise) / run[..., None]
    return Slopes(slope, np.zeros(x.shape), np.zeros(x.shape), np.zeros(x.shape, bool))


def warn_of_unresolved(probes: Probes, found: Mapping[int, Slopes]) -> None:
    """Warns of the first derivative that may be more than 1% off, unless it is negligible.

    No step gives 0 to within 1%, and an element at a minimum or with no effect is common. So an
    error passes if, over a unit of the element, it is far below 1 and below the largest effect of
    any element. That excuses no tiny parameter that is seen to have an effect.
    """
    largest = min(1, max(slopes.effect.max() for slopes in found.values()))
    for index, (slope, error, _, moved) in found.items():
        leaf = probes.leaves[index]
        size = np.abs(_columns(np.where(np.isfinite(leaf), leaf, 0), probes.rows))
        negligible = error * np.maximum(size, 1) <= 1e-3 * largest
        tiny = moved & (size > 0) & (size < 1e-4)
        doubtful = as_leaf(
            (error > steps.RESOLVED * steps.norm(slope)) & (tiny | ~negligible), leaf
        )
        if doubtful.any():
            # No values in the text, so that Python shows the warning once and not at each step.
            element = np.argwhere(doubtful)[0].tolist() or ""
            warnings.warn(
                f"FiniteDifference cannot resolve the derivative for "
                f"{leaf_name(probes.callback.tree, index)}{element} ({leaf.dtype}) to 1%: at each "
                "step that it tried, rounding hides the change or the result is not smooth. "
                "Compute in float64, return the terms of a sum and not the sum, or set step.",
                RuntimeWarning,
                stacklevel=1,
            )
            return
