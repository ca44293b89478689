"""Differentiates a callback by finite differences, and warns where they are unreliable.

Each leaf is viewed as `[column, row]`. With `independent=True` its rows are the examples, and
otherwise it has one row. A probe moves one column, in all rows at once: a `[32, 3]` leaf has 3
columns with `independent=True` and 96 without. Columns are differentiated in blocks that bound the
memory, by a central difference at the user's `step` or by the search in `richardson.py`.
"""

import functools
import itertools
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from jaxlayers.host.estimators import richardson
from jaxlayers.host.estimators.options import FiniteDifference, scales_of, too_small
from jaxlayers.host.estimators.probes import Probes, difference
from jaxlayers.host.estimators.richardson import Evaluate, Slopes
from jaxlayers.host.trees import leaf_name

# Warnings about further elements of one gradient would only fill the screen.
_MAX_WARNINGS = 10


def differentiate(
    estimator: FiniteDifference, probes: Probes, centre: np.ndarray | None = None
) -> dict[int, Slopes]:
    """Returns the derivatives with respect to each wanted leaf, keyed by the leaf's number.

    `centre` is the result at the unmoved inputs, as `[row, entry]`, if the caller already has it.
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
            # The search holds the results of two pairs of probes at a time.
            block = slice(start, start + probes.pairs_at_once(x.size, 2 if searched else 1))
            evaluate = functools.partial(joined.evaluate, start, tolerant=searched)
            if distance is None:
                assert centre is not None
                blocks.append(richardson.search(evaluate, x[block], centre, summed=probes.is_loss))
            else:
                blocks.append(_central(evaluate, x[block], distance[block], summed=probes.is_loss))
            start = block.stop
        whole = Slopes(*map(np.concatenate, zip(*blocks, strict=True)))
        if probes.error is not None and np.isnan(whole.slope).any():
            raise probes.error
        found |= {i: Slopes(*(each[part] for each in whole)) for i, part in joined.parts.items()}
    return {index: found[index] for index in probes.wanted}


def as_leaf(columns: np.ndarray, leaf: np.ndarray) -> np.ndarray:
    """Reshapes an array of `[column, row]` to the shape of `leaf`."""
    return columns.T.reshape(leaf.shape)


def _columns(leaf: np.ndarray, rows: int) -> np.ndarray:
    return leaf.reshape(rows, -1).T


class _Joined:
    """Joins the columns of several leaves of one dtype into one array `x`."""

    def __init__(self, probes: Probes, indices: Sequence[int]) -> None:
        columns = [_columns(probes.leaves[index], probes.rows) for index in indices]
        edges = itertools.pairwise(itertools.accumulate(map(len, columns), initial=0))
        self.parts = {index: slice(*pair) for index, pair in zip(indices, edges, strict=True)}
        self.probes, self.x = probes, np.concatenate(columns)

    def evaluate(
        self, start: int, columns: np.ndarray, values: np.ndarray, *, tolerant: bool
    ) -> np.ndarray:
        """Makes one probe for each of `columns`, counted from `start`, with its new `values`."""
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


def _width(x: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Returns how far apart the two probes lie once they are rounded to the dtype of `x`."""
    return np.subtract(_finite(x) + distance, _finite(x) - distance, dtype=np.float64)


def _distance(probes: Probes, index: int, step: float | np.ndarray) -> np.ndarray:
    """Returns how far the user's `step` moves each element of a leaf, as `[column, row]`."""
    leaf = probes.leaves[index]
    # An infinite element, such as a masked logit, stays where it is and gets no gradient.
    distance = np.asarray(step * np.maximum(np.abs(_finite(leaf)), 1), leaf.dtype)
    if not _width(leaf, distance).all():
        raise ValueError(too_small("step", probes.callback.tree, index, leaf))
    return _columns(distance, probes.rows)


def _central(evaluate: Evaluate, x: np.ndarray, distance: np.ndarray, *, summed: bool) -> Slopes:
    values = evaluate(np.tile(np.arange(len(x)), 2), np.concatenate([x + distance, x - distance]))
    # The terms are subtracted before they are summed, so that a term that did not change adds
    # exactly 0 and no rounding error.
    changes = difference(values[len(x) :], values[: len(x)], is_loss=summed)
    slope = (changes.sum(-1, keepdims=True) if summed else changes) / _width(x, distance)[..., None]
    return Slopes(slope, np.zeros(x.shape), np.zeros(x.shape))


def warn_of_unresolved(probes: Probes, found: Mapping[int, Slopes]) -> None:
    """Warns of each derivative that may be more than 1% off, up to `_MAX_WARNINGS` of them."""
    largest_effect = max(slopes.effect.max() for slopes in found.values())
    doubtful: list[tuple[int, list[int]]] = []
    for index, slopes in found.items():
        leaf = probes.leaves[index]
        size = np.abs(_columns(_finite(leaf), probes.rows))
        mask = as_leaf(richardson.is_doubtful(slopes, size, largest_effect), leaf)
        doubtful += [(index, element) for element in np.argwhere(mask)[:_MAX_WARNINGS].tolist()]
    for index, element in doubtful[:_MAX_WARNINGS]:
        # The text holds no values, so that Python shows it once and not at every step.
        warnings.warn(
            f"FiniteDifference cannot resolve the derivative for "
            f"{leaf_name(probes.callback.tree, index)}{element or ''} "
            f"({probes.leaves[index].dtype}) to 1%: at each step that it tried, rounding hides the "
            "change or the result is not smooth. Compute in float64, return the terms of a sum "
            "and not the sum, or set step.",
            RuntimeWarning,
            stacklevel=1,
        )
