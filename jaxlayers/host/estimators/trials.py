"""Measures slopes at given steps, and the errors that curves and rounding put in them.

Arrays are `[column, row]`, with a last axis for the result's entries where they have one.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# For each probe, a column's number and its new values give a table of the result.
Move = Callable[[np.ndarray, np.ndarray], np.ndarray]

# Of two compared steps. Far from any simple fraction, so that rounding seldom scales alike.
RATIO = 2.618
_FLOAT32_EPS = 2.0**-23


class Trial(NamedTuple):
    """The parabola through the point and two probes. All is 0 for an element that did not move."""

    slope: np.ndarray  # By entry, or of the entries' sum.
    bends: np.ndarray  # Half the difference between the slopes to the two probes, likewise.
    roundings: np.ndarray  # The error that the last bit of the result puts in the slope, likewise.
    changed: np.ndarray  # By entry.

    @property
    def bend(self) -> np.ndarray:
        """The largest of the entries' bends."""
        return norm(self.bends)

    @property
    def rounding(self) -> np.ndarray:
        """The largest of the entries' rounding errors."""
        return norm(self.roundings)


def norm(slope: np.ndarray) -> np.ndarray:
    """Returns the largest size among the entries."""
    return np.abs(slope[..., 0]) if slope.shape[-1] == 1 else np.abs(slope).max(-1)


def _last_bit(values: np.ndarray) -> np.ndarray:
    """Returns the worth of the lowest set bit, which shows any rounding before a cast or a sum."""
    fraction, exponent = np.frexp(np.where(np.isfinite(values), values, 0))
    bits = (fraction * 2.0**53).astype(np.int64)
    return np.where(bits == 0, np.inf, np.ldexp((bits & -bits).astype(np.float64), exponent - 53))


class Block:
    """Some columns `x` of the inputs, near which the result is the table `centre`."""

    def __init__(self, move: Move, x: np.ndarray, centre: np.ndarray, summed: bool) -> None:
        self.move, self.x, self.centre, self.summed = move, x, centre, summed
        self.eps = float(np.finfo(x.dtype).eps)
        self.size = np.abs(np.where(np.isfinite(x), x, 0), dtype=np.float64)
        self.unit = np.maximum(self.size, 1)
        # Balances the error of the curve, step ** 2, against that of rounding, eps / step.
        self.base = self.eps ** (1 / 3)
        self.usual = self.base * self.unit
        self.tolerance = self.base / 2
        self.last_bit = _last_bit(centre)
        # At an edge of the callback's domain, 1 or -1: the only way in which an element may move.
        self.side = np.zeros(x.shape)

    @functools.cached_property
    def resolution(self) -> np.ndarray:
        """The smallest change that each entry can show."""
        # A round number shows nothing of its precision, which is taken to be the input's.
        size = np.abs(self.centre)
        shown = np.minimum(self.last_bit, _FLOAT32_EPS * size)
        return np.where(self.last_bit > size / 4096, self.eps * size, shown)

    def combine(self, errors: np.ndarray) -> np.ndarray:
        """Returns the errors of a slope, from those of the result's entries."""
        return np.sqrt(np.square(errors).sum(-1, keepdims=True)) if self.summed else errors

    def glance(self, active: np.ndarray, entries: np.ndarray) -> tuple[Trial, np.ndarray]:
        """Returns a trial at the usual step, and the errors that a third probe shows in its slope.

        Two probes cannot tell a straight line from the middle of a wave or of a step.
        """
        moves = np.multiply.outer([-1, 1, 1 / RATIO], self.usual)
        runs, values, rises = self._probe(moves, active, entries)
        trial, slopes = self._fit(runs, values, rises, active, entries, coarse=True)
        (a, b, c), (to_a, to_b, to_c) = runs, slopes
        cubic = ((to_b - to_c) / (b - c) - (to_c - to_a) / (c - a)) / (b - a)
        return trial, np.abs(cubic * a * b)

    def compare(self, step: np.ndarray, active: np.ndarray, entries: np.ndarray) -> list[Trial]:
        """Returns the trials at `step` and at a shorter one."""
        way = np.where(self.side != 0, self.side, np.where(self.x < 0, -1, 1))
        step = np.where(way * self.x < 0, np.minimum(step, self.size / 2), step)
        moves = []
        for each in (step, step / RATIO):
            # A step that nears zero goes the other way twice: a sign is often a domain's edge.
            one_sided = (self.side != 0) | ((self.x != 0) & (each > self.size / 2))
            moves += [way * np.where(one_sided, each / 2, -each), way * each]
        runs, values, rises = self._probe(np.stack(moves), active, entries)
        pairs = slice(2), slice(2, 4)
        return [self._fit(runs[i], values[i], rises[i], active, entries)[0] for i in pairs]

    def flat_before_a_kink(
        self, near: np.ndarray, far: np.ndarray, entries: np.ndarray
    ) -> np.ndarray:
        """Returns those of `entries` that a step of `near` leaves flat, though rounding does not.

        Far from a tiny `x`, `max(x, 1e-8)` and `(1 + x) - 1` look alike. But out there the first
        follows a change of `near`, and the second does not.
        """
        far = np.minimum(far, near / (16 * self.eps))
        moves = np.where(self.x < 0, -1, 1) * np.stack([-near, near, far, far + near])
        runs, _, rises = self._probe(moves, entries.any(-1), entries)
        ratio = (rises[3] - rises[2]) / (runs[3] - runs[2]) / (rises[2] / runs[2])
        return (rises[:2] == 0).all(0) & (ratio > 0.6) & (ratio < 1.5)

    def _probe(
        self, moves: np.ndarray, active: np.ndarray, entries: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns, for each move, the run that the dtype took, the result, and its rise."""
        ends = (self.x + moves).astype(self.x.dtype)
        runs = np.where(active, np.subtract(ends, self.x, dtype=np.float64), moves)
        values = np.zeros((len(moves), *entries.shape))
        (live,) = active.any(1).nonzero()
        if len(live):
            ends = np.where(active, ends, self.x)[:, live].reshape(-1, self.x.shape[1])
            tables = self.move(np.concatenate([live] * len(moves)), ends)
            values[:, live] = tables.reshape(len(moves), len(live), *self.centre.shape)
        rises = np.where(entries & active[..., None], values - self.centre, 0)
        return runs[..., None], values, rises

    def _fit(
        self,
        runs: np.ndarray,
        values: np.ndarray,
        rises: np.ndarray,
        active: np.ndarray,
        entries: np.ndarray,
        coarse: bool = False,
    ) -> tuple[Trial, np.ndarray]:
        """Returns the trial of the first two probes, and the slope to each probe.

        With `coarse`, the result may have been rounded to the input's dtype, whatever it shows.
        """
        changed = (rises[:2] != 0).any(0)
        slopes = (rises.sum(-1, keepdims=True) if self.summed else rises) / runs
        a, b, to_a, to_b = runs[0], runs[1], slopes[0], slopes[1]
        bits = np.zeros(changed.shape)
        bits[changed] = _last_bit(values[:2, changed]).min(0)
        bits = np.minimum(bits, self.last_bit)
        if coarse:
            bits = np.where(changed, np.maximum(bits, self.eps * np.abs(self.centre)), 0)
        if (flat := active & ~changed.any(-1)).any():
            bits = np.where(flat[..., None] & entries, self.resolution, bits)
        width = b - a
        weight_a, weight_b = b / a / width, a / b / width
        # Rounding errors add in quadrature, and 0.7 of a bit is 2.5 standard deviations.
        gain = 0.7 * np.sqrt(weight_a**2 + weight_b**2 + (weight_a - weight_b) ** 2)
        slope, bends = (to_a * b - to_b * a) / width, np.abs(to_b - to_a) / 2
        return Trial(slope, bends, gain * self.combine(bits), changed), slopes
