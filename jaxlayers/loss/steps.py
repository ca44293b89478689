"""Finds each element the step of its finite difference.

Too long a step measures the curve and not the slope, and too short a step measures rounding. No
rule of the element's size avoids both: a rate of 1e-10 under a logarithm needs a step of 1e-12, and
a weight of 1e-10 in a loss of 1 needs 1e-3. So two steps are compared, and both are made longer or
shorter until they agree. Arrays are `[column, row]`, with a last axis for the result's entries.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# For each probe, a column's number and its new values give a table of the result.
Move = Callable[[np.ndarray, np.ndarray], np.ndarray]

# Of two compared steps. Far from any simple fraction, so that rounding seldom scales alike.
_RATIO = 2.618
_ROUNDS = 16
# An estimated error, as a share of the slope, that leaves the true error under 1%.
RESOLVED = 5e-3
_FLOAT32_EPS = 2.0**-23


class Slopes(NamedTuple):
    """Derivatives, and how far they can be trusted.

    Attributes:
        slope: The derivative of each entry of the result, or of their sum.
        error: An estimate of the largest error in them.
        effect: About how far the result moves with a unit of the element, or with its own size.
        moved: Whether any probe changed the result.
    """

    slope: np.ndarray
    error: np.ndarray
    effect: np.ndarray
    moved: np.ndarray


class _Trial(NamedTuple):
    """The parabola through the point and two probes."""

    slope: np.ndarray
    bend: np.ndarray  # Half the difference between the slopes to the two probes.
    rounding: np.ndarray  # The error that the last bit of the result puts in the slope.
    coarse_rounding: np.ndarray  # The same if the result was ever rounded to the input's dtype.
    changed: np.ndarray  # By entry.


def norm(slope: np.ndarray) -> np.ndarray:
    """Returns the largest size among the entries."""
    return np.abs(slope).max(-1, initial=0)


def _last_bit(values: np.ndarray) -> np.ndarray:
    """Returns the worth of the lowest set bit, which shows any rounding before a cast or a sum."""
    fraction, exponent = np.frexp(np.where(np.isfinite(values), values, 0))
    bits = (fraction * 2.0**53).astype(np.int64)
    return np.where(bits == 0, np.inf, np.ldexp((bits & -bits).astype(np.float64), exponent - 53))


@dataclasses.dataclass
class _Block:
    """Some columns of an input, and the result near them."""

    move: Move
    x: np.ndarray
    centre: np.ndarray
    summed: bool

    def __post_init__(self) -> None:
        self.eps = float(np.finfo(self.x.dtype).eps)
        self.size = np.abs(np.where(np.isfinite(self.x), self.x, 0)).astype(np.float64)
        self.unit = np.maximum(self.size, 1)
        # Balances the error of the curve, step ** 2, against that of rounding, eps / step.
        self.base = self.eps ** (1 / 3)
        self.tolerance = self.base / 2
        self.last_bit = _last_bit(self.centre)
        # A round number shows nothing of its precision, which is taken to be the input's.
        size = np.abs(self.centre)
        shown = np.minimum(self.last_bit, _FLOAT32_EPS * size)
        self.resolution = np.where(self.last_bit > size / 4096, self.eps * size, shown)
        self.upward = np.zeros(self.x.shape, bool)

    def combine(self, errors: np.ndarray) -> np.ndarray:
        """Returns the error of the slope, from those of its entries."""
        return np.sqrt(np.square(errors).sum(-1)) if self.summed else norm(errors)

    def trial(self, step: np.ndarray, active: np.ndarray, entries: np.ndarray) -> _Trial:
        """Probes the `active` elements at `step`, and looks at the given entries alone."""
        shape = self.x.shape
        width = 1 if self.summed else entries.shape[-1]
        bend, rounding, coarse = np.zeros((3, *shape))
        found = _Trial(np.zeros((*shape, width)), bend, rounding, coarse, np.zeros_like(entries))
        (live,) = active.any(1).nonzero()
        if not len(live):
            return found
        x, step, active, entries = self.x[live], step[live], active[live], entries[live]
        # A step that nears zero goes the other way twice, since a sign is often a domain's edge.
        one_sided = np.where(x == 0, self.upward[live], step > np.abs(x) / 2)
        away = np.where(x < 0, -step, step)
        ends = (x + np.stack([np.where(one_sided, away / 2, -away), away])).astype(x.dtype)
        ends = np.where(active, ends, x)
        values = self.move(np.tile(live, 2), np.concatenate(ends)).reshape(2, *entries.shape)

        a, b = ends.astype(np.float64) - x
        rises = np.where(entries & active[..., None], values - self.centre, 0)
        changed = (rises != 0).any(0)
        if self.summed:
            rises = rises.sum(-1, keepdims=True)
        to_a, to_b = rises[0] / a[..., None], rises[1] / b[..., None]
        found.slope[live] = (to_a * b[..., None] - to_b * a[..., None]) / (b - a)[..., None]
        found.bend[live] = norm(to_b - to_a) / 2
        found.changed[live] = changed

        flat = ~changed.any(-1, keepdims=True)
        bits = np.where(flat & entries, self.resolution, 0)
        centre_bits = np.broadcast_to(self.last_bit, changed.shape)[changed]
        bits[changed] = np.minimum(_last_bit(values[:, changed]).min(0), centre_bits)
        weight_a, weight_b = b / a / (b - a), a / b / (b - a)
        # Rounding errors add in quadrature, and 0.7 of a bit is 2.5 standard deviations.
        gain = 0.7 * np.sqrt(weight_a**2 + weight_b**2 + (weight_a - weight_b) ** 2)
        found.rounding[live] = gain * self.combine(bits)
        sizes = np.where(changed, np.abs(self.centre), 0)
        found.coarse_rounding[live] = gain * self.eps * self.combine(sizes)
        return found


class _Search:
    """The best slope so far of each element of a block, and the steps that are left to try."""

    def __init__(self, block: _Block, active: np.ndarray, entries: np.ndarray) -> None:
        self.block, self.active, self.entries = block, active.copy(), entries
        self.usual = block.base * block.unit
        self.longest = 0.24 * block.unit  # A round step would give round results.
        self.shortest = 8 * np.spacing(block.size.astype(block.x.dtype)).astype(np.float64)
        small = (block.size > 0) & (block.size < 0.1)
        self.first = np.where(small, 4 * block.base * block.size, self.usual)
        self.first = np.maximum(self.first, self.shortest)
        self.step = self.first.copy()
        self.too_short, self.too_long = np.zeros(active.shape), np.full(active.shape, np.inf)
        self.reached = self.first.copy()

        # An element of ordinary size needs no second step if the result is nearly straight.
        plain = active & (block.size >= 0.1) & (block.size <= 10)
        trial = block.trial(self.usual, plain, entries)
        size, flat = norm(trial.slope), ~trial.changed.any(-1)
        rounding = np.maximum(trial.rounding, trial.coarse_rounding)
        error = rounding + np.where(flat, 0, 2 * trial.bend**2 / size)
        self.slope = np.where(plain[..., None], trial.slope, np.where(active, np.nan, 0)[..., None])
        self.error = np.where(plain & (trial.bend <= size / 10), error, np.where(active, np.inf, 0))
        self.effect = np.where(np.isfinite(self.error), size * block.unit, 0)
        self.changed, self.moved = trial.changed, ~flat
        self.best_step = self.step.copy()
        self.active &= ~(plain & ~flat & (error <= block.tolerance * size))
        grow = plain & (trial.bend <= size / 10) & (flat | (rounding > block.tolerance * size))
        self.too_short[grow] = self.usual[grow]
        self.step = np.where(grow, self._longer(rounding, size), self.step)

    def run(self) -> None:
        """Compares steps until each element has a slope that is good, or as good as it can be."""
        for _ in range(_ROUNDS):
            if not self.active.any():
                return
            self._compare()

    def _longer(self, rounding: np.ndarray, size: np.ndarray) -> np.ndarray:
        factor = np.fmax(4, np.nan_to_num(8 * rounding / (self.block.tolerance * size), nan=np.inf))
        limit = np.where(self.step < self.usual / 2, self.usual, self.longest)
        return np.minimum(self.step * factor, limit)

    def _compare(self) -> None:
        block, step, active = self.block, self.step, self.active
        long = block.trial(step, active, self.entries)
        short = block.trial(step / _RATIO, active, self.entries)
        gap = norm(long.slope - short.slope)
        chosen = gap <= short.rounding  # The longer step, where rounding explains the gap.
        slope = np.where(chosen[..., None], long.slope, short.slope)
        changed = np.where(chosen[..., None], long.changed, short.changed)
        size, flat = norm(slope), ~changed.any(-1)
        error = np.where(chosen, long.rounding, short.rounding) + gap / 2
        # A peak between the probes can give equal slopes, but its bend grows as the step shrinks.
        allowed = 1.1 * long.bend + 4 * short.rounding + size / 50
        smooth = np.isfinite(gap) & (short.bend <= allowed)
        settled = smooth & ~flat & (error + gap / 2 <= block.tolerance * size)
        rounded = smooth & (gap <= 4 * short.rounding)
        credible = rounded | (smooth & (gap <= np.maximum(size, short.bend) / 10))

        # A result that goes flat under a good slope has run out of digits, somewhere inside.
        had_slope = np.isfinite(self.error) & (norm(self.slope) > 0)
        was_flat = np.isfinite(self.error) & ~had_slope
        better = credible & (error < self.error) & ~(flat & had_slope)
        better = active & (better | settled | (rounded & was_flat & (step > self.best_step)))
        first = active & np.isnan(norm(self.slope))
        noisier = had_slope & (step < self.best_step) & ~better
        self.slope = np.where((better | first)[..., None], slope, self.slope)
        self.changed = np.where((better | first)[..., None], changed, self.changed)
        self.error = np.where(better, error, self.error)
        self.best_step = np.where(better, step, self.best_step)
        effect = np.where(active & smooth, (size + long.bend) * block.unit, 0)
        self.effect = np.maximum(self.effect, effect)
        self.moved |= long.changed.any(-1)
        # Zero may be the edge of the callback's domain.
        block.upward |= active & ~np.isfinite(gap)

        grow = rounded | noisier
        self.too_short = np.where(grow, step, self.too_short)
        self.too_long = np.where(grow, self.too_long, step)
        # The gap falls with the square of the step.
        factor = np.nan_to_num(2 * np.sqrt(gap / (block.tolerance * size)), nan=40)
        shorter = np.maximum(step / np.where(smooth, factor.clip(_RATIO, 40), 40), self.shortest)
        between = np.sqrt(self.too_short * self.too_long)
        self.step = np.where(grow, self._longer(short.rounding, size), shorter)
        self.step = np.where((self.too_short > 0) & (self.too_long < np.inf), between, self.step)
        self._finish(step, settled)

    def _finish(self, step: np.ndarray, settled: np.ndarray) -> None:
        # Flat over the usual step, with a kink further out, is flat.
        is_flat = np.isfinite(self.error) & ~self.changed.any(-1)
        plateau = is_flat & (self.too_long < np.inf) & (self.too_short >= self.usual / 2)
        stuck = (self.step == step) | (self.too_long < 3 * self.too_short) | plateau
        # What looked like a curve may have been noise, which a much longer step gets above.
        self.reached = np.maximum(self.reached, step)
        below_usual = self.reached < self.usual / 2
        poor = ~(self.error <= RESOLVED * norm(self.slope)) & (self.reached < self.longest / 2)
        again = stuck & (below_usual | poor)
        self.step = np.where(again, np.where(below_usual, self.usual, self.longest), self.step)
        self.too_short = np.where(again, self.reached, self.too_short)
        self.too_long = np.where(again, np.inf, self.too_long)
        self.active = self.active & ~settled & (again | ~stuck)


def search(move: Move, x: np.ndarray, centre: np.ndarray, *, summed: bool) -> Slopes:
    """Returns the slopes for the elements `x`, at which the result is the table `centre`."""
    with np.errstate(all="ignore"):
        block = _Block(move, x, centre, summed)
        broken = ~np.isfinite(centre.sum(-1, keepdims=True)) if summed else np.isnan(centre)
        # An infinite element, such as a masked logit, stays where it is and gets no gradient.
        active = np.isfinite(x) & ~broken.all(-1)
        entries = np.broadcast_to(np.isfinite(centre), (*x.shape, centre.shape[-1])).copy()
        slope = np.zeros((*x.shape, broken.shape[-1]))
        total = Slopes(slope, np.zeros(x.shape), np.zeros(x.shape), np.zeros(x.shape, bool))
        while active.any():
            found = _Search(block, active, entries)
            found.run()
            # A step that suits some entries can be too short to move the others, which get a search
            # of their own. In a sum, that is only worth it if they could matter beside the rest.
            if summed:
                slope, done = total.slope + found.slope, found.changed
                hidden = block.combine(np.where(entries & ~done, block.resolution, 0))
                matters = hidden > block.tolerance * norm(slope) * found.best_step
            else:
                slope = np.where(found.changed | ~total.moved[..., None], found.slope, total.slope)
                rise = np.abs(found.slope) * found.best_step[..., None]
                done = found.changed & (block.tolerance * rise > block.resolution)
                matters = (entries & ~done).any(-1)
            # Entries that never move, beside some that do, are taken not to depend on the element.
            error = np.where(total.moved & ~found.changed.any(-1), 0, found.error)
            effect = np.maximum(total.effect, found.effect)
            total = Slopes(slope, total.error + error, effect, total.moved | found.moved)
            entries = entries & ~done
            active &= matters & done.any(-1) & (found.best_step < found.usual / 20)
    return total._replace(slope=np.where(broken, np.nan, total.slope))
