"""Finite differences over whole inputs: in blocks of elements, with a warning where they fail."""

import functools
import itertools
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from jaxlayers.host.estimators import steps
from jaxlayers.host.estimators.options import FiniteDifference, scales_of, too_small
from jaxlayers.host.estimators.probes import Probes, rise
from jaxlayers.host.estimators.steps import Slopes
from jaxlayers.host.estimators.trials import Move, norm
from jaxlayers.host.trees import leaf_name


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
    # Leaves are probed together, so that a dict of scalars fills an executor or a vectorized call.
    groups: dict[tuple[np.dtype, bool], list[int]] = {}
    for index in probes.wanted:
        groups.setdefault((probes.leaves[index].dtype, scales[index] is None), []).append(index)
    found: dict[int, Slopes] = {}
    for (_, searched), indices in groups.items():
        joined = _Joined(probes, indices)
        x = joined.x
        distance = (
            None if searched else np.concatenate([_distance(probes, i, scales[i]) for i in indices])
        )
        blocks, start = [], 0
        while start < len(x):
            # A round of the search makes two pairs of probes.
            block = slice(start, start + probes.pairs_at_once(x.size, 2 if searched else 1))
            move = functools.partial(joined.move, start, tolerant=searched)
            if distance is None:
                assert centre is not None
                blocks.append(steps.search(move, x[block], centre, summed=probes.is_loss))
            else:
                blocks.append(_central(move, x[block], distance[block], summed=probes.is_loss))
            start = block.stop
        whole = Slopes(*map(np.concatenate, zip(*blocks, strict=True)))
        if probes.error is not None and np.isnan(whole.slope).any():
            raise probes.error
        found |= {i: Slopes(*(each[part] for each in whole)) for i, part in joined.parts.items()}
    return {index: found[index] for index in probes.wanted}


def as_leaf(columns: np.ndarray, leaf: np.ndarray) -> np.ndarray:
    """Returns `[column, row]` in the shape of `leaf`."""
    return columns.T.reshape(leaf.shape)


def _columns(leaf: np.ndarray, rows: int) -> np.ndarray:
    return leaf.reshape(rows, -1).T


class _Joined:
    """Some leaves of one dtype, as the columns of one array `x`."""

    def __init__(self, probes: Probes, indices: Sequence[int]) -> None:
        columns = [_columns(probes.leaves[index], probes.rows) for index in indices]
        edges = itertools.pairwise(itertools.accumulate(map(len, columns), initial=0))
        self.parts = {index: slice(*pair) for index, pair in zip(indices, edges, strict=True)}
        self.probes, self.x = probes, np.concatenate(columns)

    def move(
        self, start: int, columns: np.ndarray, values: np.ndarray, *, tolerant: bool
    ) -> np.ndarray:
        """Is a `Move` for the columns from `start` on."""
        count = len(columns)
        whole = self.x.T[None].repeat(count, axis=0)
        whole[np.arange(count), :, start + columns] = values
        # Native code expects each input to be contiguous.
        moved = {
            i: np.ascontiguousarray(whole[..., part]).reshape(count, *self.probes.leaves[i].shape)
            for i, part in self.parts.items()
        }
        return self.probes(moved, count, tolerant=tolerant)


def _finite(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), x, 0)


def _run(x: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Returns the run that the dtype really takes, which is not quite the one asked for."""
    return np.subtract(_finite(x) + distance, _finite(x) - distance, dtype=np.float64)


def _distance(probes: Probes, index: int, step: float | np.ndarray) -> np.ndarray:
    """Returns how far the user's `step` moves each element of a leaf, as `[column, row]`."""
    leaf = probes.leaves[index]
    # An infinite element, such as a masked logit, stays where it is and gets no gradient.
    distance = np.asarray(step * np.maximum(np.abs(_finite(leaf)), 1), leaf.dtype)
    if not _run(leaf, distance).all():
        raise ValueError(too_small("step", probes.callback.tree, index, leaf))
    return _columns(distance, probes.rows)


def _central(move: Move, x: np.ndarray, distance: np.ndarray, *, summed: bool) -> Slopes:
    values = move(np.tile(np.arange(len(x)), 2), np.concatenate([x + distance, x - distance]))
    # Subtracting before the sum keeps the examples that did not move out of the rounding.
    rises = rise(values[len(x) :], values[: len(x)], is_loss=summed)
    slope = (rises.sum(-1, keepdims=True) if summed else rises) / _run(x, distance)[..., None]
    return Slopes(slope, np.zeros(x.shape), np.zeros(x.shape), np.zeros(x.shape, bool))


def warn_of_unresolved(probes: Probes, found: Mapping[int, Slopes]) -> None:
    """Warns of the first derivative that may be more than 1% off, unless it is negligible.

    No step gives 0 to within 1%, and an element at a minimum or with no effect is common. So an
    error passes if, over a unit of the element, it is far below 1 and below the largest effect of
    any element. That excuses no tiny parameter that is seen to have an effect.
    """
    for index, (slope, error, _, moved) in found.items():
        poor = error > steps.RESOLVED * norm(_finite(slope))
        if not poor.any():
            continue
        leaf = probes.leaves[index]
        size = np.abs(_columns(_finite(leaf), probes.rows))
        largest = min(1, max(slopes.effect.max() for slopes in found.values()))
        negligible = error * np.maximum(size, 1) <= 1e-3 * largest
        tiny = moved & (size > 0) & (size < 1e-4)
        doubtful = as_leaf(poor & (tiny | ~negligible), leaf)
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
