"""Differentiates a callback by finite differences, and warns where they are unreliable.

Each input leaf is viewed as a matrix `[column, row]`. With `independent=True` the rows are the
examples, and otherwise there is one row. The columns are the elements of a row. A probe perturbs
one column, in all rows at once. For example, a `[32, 3]` leaf has 3 columns with
`independent=True`, and central differences take 6 calls. Without it, the leaf has 96 columns and
takes 192 calls.

To bound the memory, only some columns are differentiated at a time. If the user gives a `step`,
each column gets a central difference. Otherwise `richardson.py` searches for a step.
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

# One gradient warns of at most this many inaccurate elements, since more would only fill the
# screen.
_MAX_WARNINGS = 10


def differentiate(
    estimator: FiniteDifference, probes: Probes, centre: np.ndarray | None = None
) -> dict[int, Slopes]:
    """Returns the derivatives with respect to each input leaf in `probes.wanted`, keyed by index.

    `centre` is the callback's result at the unperturbed inputs, if the caller already has it. Its
    shape is `[independent examples or 1, result values of each]`.
    """
    scales = scales_of(estimator, probes.callback.tree)
    if centre is None and any(scales[index] is None for index in probes.wanted):
        centre = probes({}, 1)[0]
    if centre is not None:
        probes.width = centre.shape[1]
    # Input leaves are grouped by dtype and by whether their step must be searched for, and each
    # group is probed together. So even a dict of scalars gives enough probes at once to keep an
    # executor busy or to fill a vectorized call.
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
            # The input elements are differentiated a slice (`block`) at a time, to bound the memory
            # of their probes. A fixed step h needs one pair of probes for each element, at x + h
            # and x - h. The search for a step (`richardson.py`) holds two such pairs at once.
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
    """Reshapes an array of `[elements of an example, examples]` back to the shape of `leaf`."""
    return columns.T.reshape(leaf.shape)


def _columns(leaf: np.ndarray, rows: int) -> np.ndarray:
    return leaf.reshape(rows, -1).T


class _Joined:
    """Concatenates several input leaves of one dtype into one matrix `x`, to probe them together.

    `x` has the shape `[elements of an example, independent examples or 1]`. `x[j]` is called column
    j, and holds element j of every example. `parts` maps each leaf's index to its slice of `x`.
    """

    def __init__(self, probes: Probes, indices: Sequence[int]) -> None:
        columns = [_columns(probes.leaves[index], probes.rows) for index in indices]
        edges = itertools.pairwise(itertools.accumulate(map(len, columns), initial=0))
        self.parts = {index: slice(*pair) for index, pair in zip(indices, edges, strict=True)}
        self.probes, self.x = probes, np.concatenate(columns)

    def evaluate(
        self, start: int, columns: np.ndarray, values: np.ndarray, *, tolerant: bool
    ) -> np.ndarray:
        """Calls the callback once for each of `columns`, and returns the results.

        `self.x[j]`, called column j, holds element j of every example of the inputs. Call i gets
        the inputs with `self.x[start + columns[i]]` replaced by `values[i]`.
        """
        count = len(columns)
        whole = self.x.T[None].repeat(count, axis=0)
        whole[np.arange(count), :, start + columns] = values
        # Each perturbed input is made contiguous, because the callback may pass it to native code.
        moved = {
            i: np.ascontiguousarray(whole[..., part]).reshape(count, *self.probes.leaves[i].shape)
            for i, part in self.parts.items()
        }
        return self.probes(moved, count, tolerant=tolerant)


def _finite(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), x, 0)


def _width(x: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Returns the gap between `x + distance` and `x - distance` after rounding to `x`'s dtype."""
    return np.subtract(_finite(x) + distance, _finite(x) - distance, dtype=np.float64)


def _distance(probes: Probes, index: int, step: float | np.ndarray) -> np.ndarray:
    """Returns `step * max(abs(x), 1)`, the perturbation of each element x of input leaf `index`.

    The result has the shape `[elements of an example, independent examples or 1]`.
    """
    leaf = probes.leaves[index]
    # `_finite` replaces infinities and NaN by 0, so that the distance is finite. An infinite
    # element, such as a masked logit, is then the same in both probes, and its derivative is 0.
    distance = np.asarray(step * np.maximum(np.abs(_finite(leaf)), 1), leaf.dtype)
    if not _width(leaf, distance).all():
        raise ValueError(too_small("step", probes.callback.tree, index, leaf))
    return _columns(distance, probes.rows)


def _central(evaluate: Evaluate, x: np.ndarray, distance: np.ndarray, *, summed: bool) -> Slopes:
    values = evaluate(np.tile(np.arange(len(x)), 2), np.concatenate([x + distance, x - distance]))
    # A loss may be an array of terms. The two probes' terms are subtracted before they are summed,
    # so that a term that did not change adds exactly 0 and no rounding error.
    changes = difference(values[len(x) :], values[: len(x)], is_loss=summed)
    slope = (changes.sum(-1, keepdims=True) if summed else changes) / _width(x, distance)[..., None]
    return Slopes(slope, np.zeros(x.shape), np.zeros(x.shape))


def warn_of_unresolved(probes: Probes, found: Mapping[int, Slopes]) -> None:
    """Warns of each derivative that may be more than 1% off, up to `_MAX_WARNINGS` of them.

    `richardson.is_doubtful` chooses them, and leaves out those whose error is too small to matter.
    """
    largest_effect = max(slopes.effect.max() for slopes in found.values())
    doubtful: list[tuple[int, list[int]]] = []
    for index, slopes in found.items():
        leaf = probes.leaves[index]
        size = np.abs(_columns(_finite(leaf), probes.rows))
        mask = as_leaf(richardson.is_doubtful(slopes, size, largest_effect), leaf)
        doubtful += [(index, element) for element in np.argwhere(mask)[:_MAX_WARNINGS].tolist()]
    for index, element in doubtful[:_MAX_WARNINGS]:
        # The message holds no computed values. Python shows identical warnings only once, so this
        # one does not appear again at every training step.
        warnings.warn(
            f"FiniteDifference cannot resolve the derivative for "
            f"{leaf_name(probes.callback.tree, index)}{element or ''} "
            f"({probes.leaves[index].dtype}) to 1%: at each step that it tried, rounding hides the "
            "change or the result is not smooth. Compute in float64, return the terms of a sum "
            "and not the sum, or set step.",
            RuntimeWarning,
            stacklevel=1,
        )
