"""Finds derivatives and their errors by Richardson extrapolation, after Ridders' method.

A long step has a large truncation error, and a short step a large rounding error. So the search
starts with a long step and shrinks it. At each step, a pair of probes and the unmoved point give a
parabola. The error in its slope falls with the square of the step, so two successive slopes can be
extrapolated to a step of 0, and their difference estimates the error. The search keeps the estimate
with the smallest error, and ends when that error is small enough or rounding explains it.

For example, take `exp` at 0. A step of 0.1 gives the slope 1.001668, and a step of 0.038 gives
1.000243. Extrapolation gives 1.000000, with an estimated error of 0.000243.

Many elements are searched at once. Arrays are `[column, row]`, where a probe moves one column of
all the independent rows. Slopes and errors have a last axis for the entries of the result. The
entries of a loss are its terms, and only their sum has a slope.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

# Takes each probe's column number and new values, and returns the results as `[probe, row, entry]`.
Evaluate = Callable[[np.ndarray, np.ndarray], np.ndarray]

# The largest relative error that counts as accurate: half of the 1% that the manual promises.
_RESOLVED = 5e-3
# An element below this size is more likely a quantity in small units than a weight that is near 0.
_TINY = 1e-4
# The ratio of successive steps. No simple fraction is near it, so rounding errors seldom repeat.
_RATIO = 2.618
# The longest step, as a share of `max(abs(x), 1)`. It is not 0.25, because results with few nonzero
# bits would make `_last_bit` overestimate the rounding error.
_LONGEST = 0.24
# This many rounds shrink a step from 1 to 1e-12, or to 1e-24 for an element that is smaller still.
_ROUNDS = 30


class Slopes(NamedTuple):
    """The derivatives by some elements, and how far they can be trusted.

    Attributes:
        slope: The derivative of each entry of the result, or of their sum.
        error: An estimate of the largest error among an element's derivatives.
        effect: About how far the result moves when the element moves by `max(abs(x), 1)`.
    """

    slope: np.ndarray
    error: np.ndarray
    effect: np.ndarray


class _Probe(NamedTuple):
    """A signed step, and the difference quotient `(f(x + step) - f(x)) / step`."""

    step: np.ndarray
    quotient: np.ndarray


class _Estimate(NamedTuple):
    """The slope and the error estimates that come from the last three or four probes.

    Attributes:
        slope: The extrapolated slope.
        error: Its estimated error, from both truncation and rounding.
        disagreement: How far the probes are from lying on one parabola, as an error of the slope.
        rounding: How much of that disagreement rounding can explain.
        curvature: Half the change of the difference quotient between the last two probes.
    """

    slope: np.ndarray
    error: np.ndarray
    disagreement: np.ndarray
    rounding: np.ndarray
    curvature: np.ndarray


def search(evaluate: Evaluate, x: np.ndarray, centre: np.ndarray, *, summed: bool) -> Slopes:
    """Returns the slopes for the elements `x`, at which the result is `centre[row, entry]`."""
    # At about this step, the truncation error (step**3) equals the rounding error (eps / step).
    usual = 2 * float(np.finfo(x.dtype).eps) ** (1 / 4)
    undefined = ~np.isfinite(centre.sum(-1, keepdims=True)) if summed else np.isnan(centre)
    # An infinite element, such as a masked logit, stays where it is and gets no gradient.
    pending = np.isfinite(x) & ~undefined.all(-1)
    size = np.abs(np.where(pending, x, 0), dtype=np.float64)
    unit = np.maximum(size, 1)
    slope, error = np.zeros((2, *x.shape, undefined.shape[-1]))
    effect = np.zeros(x.shape)

    def attempt(step: np.ndarray, active: np.ndarray, *, is_short: bool = False) -> None:
        if active.any():
            function = _Function(evaluate, x, centre, summed, is_short)
            slopes, errors, quotients = _shrink(function, step, active)
            slope[active], error[active] = slopes[active], errors[active]
            effect[active] = (quotients * unit)[active]

    with np.errstate(all="ignore"):
        # An element below `_TINY` first gets a step in proportion to its own size. A function such
        # as `log(x)` changes on that scale, and a step sized for 1 would be far too long.
        tiny = (size > 0) & (size < _TINY)
        attempt(usual * size, tiny, is_short=True)
        pending &= ~(error < _goal(x) * np.abs(slope)).all(-1)
        attempt(usual * unit, pending)
        # Where rounding hides the change, only a longer step can help.
        doubtful = is_doubtful(Slopes(slope, error.max(-1), effect), size, effect.max())
        attempt(_LONGEST * unit, pending & (doubtful | ~slope.any(-1)))
    return Slopes(np.where(undefined, np.nan, slope), error.max(-1), effect)


def is_doubtful(slopes: Slopes, size: np.ndarray, largest_effect: float) -> np.ndarray:
    """Returns the elements, of magnitude `size`, whose derivative may be more than 1% off.

    No step gives a derivative of 0 to within 1%, and elements at a minimum or with no effect are
    common. So an error is excused if, times `max(abs(x), 1)`, it is under a thousandth of both 1
    and the largest effect of any element. A tiny element with any slope is never excused, because
    an optimizer may well work on that element's own scale.
    """
    magnitude = np.abs(np.nan_to_num(slopes.slope)).max(-1)
    negligible = slopes.error * np.maximum(size, 1) <= 1e-3 * min(1, largest_effect)
    tiny = (magnitude > 0) & (size > 0) & (size < _TINY)
    return (slopes.error > _RESOLVED * magnitude) & (tiny | ~negligible)


def _goal(x: np.ndarray) -> float:
    """Returns the relative error that ends a search: 0.5% in float32, and 6e-6 in float64."""
    return float(np.finfo(x.dtype).eps) ** (1 / 3)


class _Function:
    """Evaluates the callback near `x`, and tracks its rounding error and where it is defined.

    `is_short` says that the steps are in proportion to an element below `_TINY`. They are then so
    small that rounding alone may leave a result unchanged. The other arguments are as in `search`.
    """

    def __init__(
        self, evaluate: Evaluate, x: np.ndarray, centre: np.ndarray, summed: bool, is_short: bool
    ) -> None:
        self.evaluate, self.x, self.centre, self.summed = evaluate, x, centre, summed
        self.is_short = is_short
        # Steps are limited by `abs(x)`, so that no probe changes the sign of `x`. Zero has no sign
        # to keep, so its limit is infinite.
        self.scale = np.where(x == 0, np.inf, np.abs(x, dtype=np.float64))
        # The only direction (1 or -1) in which to probe an element, once a probe in the opposite
        # direction has failed. It is 0 while both directions are allowed.
        self.side = np.zeros(x.shape)
        # For each entry of the result: whether any probe has changed it, and the smallest lowest
        # set bit among its values, which estimates how coarsely the callback rounds.
        self.moved = np.zeros((len(x), *centre.shape), bool)
        self.last_bit = np.tile(_last_bit(centre), (len(x), 1, 1))

    def pair(self, step: np.ndarray) -> list[np.ndarray]:
        """Returns two signed steps, in opposite directions if possible. Neither moves `x` to 0."""
        outward, is_long = np.where(self.x < 0, -1, 1), step > self.scale / 2
        # A long step toward 0 is cut short, smoothly, so that successive steps still differ.
        limit = 0.95 * self.scale
        inward = np.where(is_long, limit * np.tanh(step / limit), step)
        # Two probes on one side multiply the rounding error by 4 or more. That is the better
        # choice only once the step toward 0 is under a quarter of the other.
        one_sided = (self.side != 0) | (step > 4 * self.scale)
        side = np.where(is_long | ~one_sided, outward, self.side)
        # If both probes are on one side, the second lies between this round's step and the next.
        return [side * step, side * np.where(one_sided, step / _RATIO**0.5, -inward)]

    def probe(self, steps: Sequence[np.ndarray], active: np.ndarray) -> list[_Probe]:
        """Moves the `active` elements by each of `steps`, in one batch of calls."""
        ends = np.where(active, self.x + np.stack(steps), self.x).astype(self.x.dtype)
        taken = np.subtract(ends, self.x, dtype=np.float64)
        (columns,) = active.any(1).nonzero()
        values = self.evaluate(np.tile(columns, len(steps)), np.concatenate(ends[:, columns]))
        values = np.where(np.isinf(values), np.nan, values)
        values = values.reshape(len(steps), len(columns), *self.centre.shape)
        counts = np.isfinite(self.centre) & active[columns, :, None]
        changes = np.where(counts, values - self.centre, 0)
        bits = np.full(values.shape, np.inf)
        bits[changes != 0] = _last_bit(values[changes != 0])
        self.last_bit[columns] = np.minimum(self.last_bit[columns], bits.min(0))
        self.moved[columns] |= (changes != 0).any(0)
        # The sum is of differences, so a term that did not change adds no rounding error.
        changes = changes.sum(-1, keepdims=True) if self.summed else changes
        quotients = np.zeros((*taken.shape, changes.shape[-1]))
        quotients[:, columns] = changes / taken[:, columns, :, None]
        for step, quotient in zip(taken, quotients, strict=True):
            failed = active & ~np.isfinite(quotient).all(-1) & (np.abs(step) <= self.scale / 2)
            self.side[failed] = -np.sign(step[failed])
        return list(map(_Probe, taken[..., None], quotients))

    def noise(self) -> np.ndarray:
        """Returns the rounding error of one value of each entry, or of their sum."""
        moved, size, bit = self.moved, np.abs(self.centre), _last_bit(self.centre)
        # A result with 12 significant bits or fewer, such as 0.5, does not reveal the precision
        # that it was computed in. It is assumed to have the precision of the input's dtype.
        unseen = np.where(bit > size / 2**12, np.finfo(self.x.dtype).eps * size, bit)
        # If the probes change some entries of the result, the unchanged entries do not depend on
        # the element and add no error. With very short steps, that cannot be concluded.
        may_depend = np.isfinite(size) & (self.is_short | ~moved.any(-1, keepdims=True))
        bits = np.where(moved, self.last_bit, np.where(may_depend, unseen, 0))
        # Rounding has a standard deviation of 0.29 times the last bit, so 0.7 is about 2.5 of
        # those. The errors of a loss's terms are independent, so they add in quadrature.
        return 0.7 * (np.linalg.norm(bits, axis=-1, keepdims=True) if self.summed else bits)


def _last_bit(values: np.ndarray) -> np.ndarray:
    """Returns the value of each number's lowest set bit, as an estimate of its rounding error.

    Unlike the dtype's epsilon, this also detects a float64 result that was computed in float32.
    """
    fraction, exponent = np.frexp(np.where(np.isfinite(values), values, 0))
    bits = (fraction * 2.0**53).astype(np.int64)
    # A value with under 7 bits, such as the 1 of a saturated tanh, is exact rather than rounded.
    lowest = np.minimum(bits & -bits, 2**46).astype(np.float64)
    return np.where(bits == 0, np.inf, np.ldexp(lowest, exponent - 53))


def _shrink(function: _Function, step: np.ndarray, active: np.ndarray) -> tuple[np.ndarray, ...]:
    """Shrinks `step` until no estimate improves.

    Returns the slopes, their errors, and each element's largest difference quotient.
    """
    # The first estimate needs only one probe of the second pair, so most elements take three calls.
    probes = function.probe([*function.pair(step), function.pair(step / _RATIO)[0]], active)
    largest = np.nan_to_num(np.abs([probe.quotient for probe in probes])).max((0, -1))
    slope = previous = np.full(probes[0].quotient.shape, np.nan)
    error, best_step = np.full(slope.shape, np.inf), step[..., None]
    searching = active[..., None]
    step = step / _RATIO
    for _ in range(_ROUNDS):
        new = _extrapolate(probes, function.noise(), previous)
        # The best estimate's error is checked against the estimate of the next round. Their gap is
        # divided by _RATIO, because the shorter step has that much more rounding error.
        gap = np.abs(new.slope - slope)
        error = np.where(searching & (slope == previous), np.fmax(error, gap / _RATIO), error)
        # Two estimates contradict each other if neither one's error explains their gap. The factors
        # are margins: noisy probes seldom agree to a thirtieth of their noise, and a step across a
        # kink errs by up to 8 times its estimated error. The shorter step is then believed, unless
        # rounding inside the callback produced its slope.
        contradicts = searching & (gap > 30 * new.disagreement + 2 * new.rounding + 8 * error)
        is_rounding = _is_staircase(function, new.slope, gap, step, best_step, contradicts)
        # If all probes give exactly the same value, the function is flat here, as `max(x, 1)` is
        # below 1.
        plateau = (new.disagreement == 0) & (new.slope == 0) & (gap < 8 * error)
        better = searching & ~is_rounding & (contradicts | plateau | (new.error < error))
        slope, error = np.where(better, new.slope, slope), np.where(better, new.error, error)
        best_step = np.where(better, _RATIO * step[..., None], best_step)
        searching = searching & ~is_rounding & ~_is_final(function, new, step, better, len(probes))
        if not searching.any():
            break
        if len(probes) == 3:
            steps = function.pair(step)[1:]
        else:
            # The step must shrink for many rounds to reach the size of a tiny element. So it
            # shrinks by the square of the ratio while it is over 100 times the element.
            step = step / np.where(step > 100 * np.abs(function.x), _RATIO**2, _RATIO)
            steps = function.pair(step)
        probes, previous = [*probes, *function.probe(steps, searching.any(-1))][-4:], new.slope
    return slope, error, largest


def _is_final(
    function: _Function, new: _Estimate, step: np.ndarray, improved: np.ndarray, probes: int
) -> np.ndarray:
    """Returns the entries that need no shorter step than the one that gave `new`."""
    magnitude, goal = np.abs(new.slope), _goal(function.x)
    # A kink between `x` and the nearest probe adds the same offset to all probes' values. Divided
    # by a long step, that offset looks like a small error. So the error is scaled up when the step
    # is longer than `abs(x)`.
    excess = np.maximum(_RATIO * step / function.scale, 1)[..., None]
    error = new.error * excess
    converged = error <= goal * magnitude
    # A slope near 0 has no small relative error. It is accepted once its error is small beside the
    # slopes of the other entries, and under a twentieth of its own change over one step.
    largest = magnitude.max(-1, keepdims=True)
    converged |= error <= np.minimum(new.curvature / 20, goal * largest)
    # Three probes agree by chance wherever the third derivative passes through 0. So a step over
    # which the slope changes by a tenth is trusted only after a fourth probe.
    converged &= (probes > 3) | (new.curvature <= largest / 10)
    # As in Ridders' method, the search ends when the error is acceptable and stops falling.
    worsening = ~improved & (error <= _RESOLVED * magnitude)
    # A shorter step has more rounding error, so it cannot help once rounding dominates the error.
    # But near a result of exactly 0, the values and their rounding shrink along with the step.
    is_zero = function.centre == 0
    is_zero = is_zero.any(-1, keepdims=True) if function.summed else is_zero
    rounded = (new.error <= 4 * new.rounding) & ~(is_zero & (excess > 1) & (magnitude > 0))
    # The next probes must still differ from `x`, and from each other, in the input's dtype.
    exhausted = step < 8 * np.spacing(np.abs(function.x))
    return converged | worsening | rounded | exhausted[..., None]


def _parabola(first: _Probe, second: _Probe, noise: np.ndarray) -> tuple[np.ndarray, ...]:
    """Fits `x` and two probes. Returns the slope at `x`, its rounding error and the curvature."""
    (a, to_a), (b, to_b) = first, second
    weight_a, weight_b = b / a / (b - a), a / b / (b - a)
    gain = np.sqrt(weight_a**2 + weight_b**2 + (weight_a - weight_b) ** 2)
    return (to_a * b - to_b * a) / (b - a), gain * noise, np.abs(to_b - to_a) / 2


def _extrapolate(probes: Sequence[_Probe], noise: np.ndarray, previous: np.ndarray) -> _Estimate:
    """Combines the parabolas through the first two and the last two of three or four probes."""
    long, long_rounding, long_curvature = _parabola(probes[0], probes[1], noise)
    short, rounding, curvature = _parabola(probes[-2], probes[-1], noise)
    # The error of a parabola's slope is proportional to the product of its two steps.
    ratio = (probes[0].step / probes[-2].step) * (probes[1].step / probes[-1].step)
    gap = np.abs(short - long)
    # If rounding explains the gap, extrapolation would only amplify it.
    slope = np.where(gap <= rounding, long, short + (short - long) / (ratio - 1))
    # Probes on both sides of a narrow peak agree on a slope of 0, but their curvature grows as the
    # step shrinks. The previous estimate is a further guard against agreement by chance.
    other_checks = np.fmax(curvature - long_curvature, np.abs(slope - previous))
    error = np.maximum(gap / (ratio - 1), 2 * other_checks)
    error += np.where(gap <= rounding, long_rounding, rounding)
    return _Estimate(slope, error, np.maximum(gap, other_checks), rounding, curvature)


def _is_staircase(
    function: _Function,
    slope: np.ndarray,
    gap: np.ndarray,
    step: np.ndarray,
    long_step: np.ndarray,
    entries: np.ndarray,
) -> np.ndarray:
    """Returns which of `entries` owe the `slope` at a short `step` to rounding inside the callback.

    At `x = 1e-10`, both `max(x, 1e-8)` and `(1 + x) - 1` have the slope 0 for short steps and 1 for
    long ones. The first has a kink, so 0 is right. The second is a staircase, so 1 is right. They
    differ far from `x`, where a short step still finds the slope 0 only on the staircase.
    """
    if not entries.any():
        return entries
    # The test points lie at most 10,000 short steps from `x`, where float32 still resolves one
    # step.
    far = np.minimum(np.where(entries, long_step, np.inf).min(-1), 1e4 * step)
    # Each side gets two short steps, since one of them may cross a jump of the rounded function.
    steps = [start - np.sign(start) * n * step for start in function.pair(far) for n in range(3)]
    probes = function.probe(steps, entries.any(-1))
    distances, quotients = (np.reshape(a, (2, 3, *a[0].shape)) for a in zip(*probes, strict=True))
    local = np.diff(distances * quotients, axis=1) / np.diff(distances, axis=1)
    return entries & ~(np.abs(local - slope) > gap / 30).all(1).any(0)
