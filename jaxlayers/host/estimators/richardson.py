"""Finds derivatives and their errors by Richardson extrapolation, after Ridders' method.

A long step has a large truncation error, and a short step a large rounding error. So the search
starts with a long step and shrinks it. At each step, a pair of probes and the unmoved point give a
parabola. The error in its slope falls with the square of the step, so two successive slopes can be
extrapolated to a step of 0, and their difference estimates the error. The search keeps the estimate
with the smallest error, and ends when that error is small enough or rounding explains it.

For example, take `exp` at 0. A step of 0.1 gives the slope 1.001668, and a step of 0.038 gives
1.000243. Extrapolation gives 1.000000, with an estimated error of 0.000243.

The steps of many input elements are searched at once, in arrays of shape `[element, example]`. With
`independent=True`, each row of the batch is an example, and one probe moves the same element in all
examples. Otherwise the whole input is a single example. Slopes and errors have a further last axis,
for the values of an example's result. A loss has only one slope there, that of its terms' sum.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

# A function that makes a batch of probes. For each probe, it takes the index of the input element
# to perturb, and that element's new value in each example. The examples are the rows of the batch
# if `independent=True`, and otherwise there is one. It returns the callback's results as
# `[probe, example, result value]`.
Evaluate = Callable[[np.ndarray, np.ndarray], np.ndarray]

# A derivative counts as accurate if its estimated relative error is at most this. It is half of the
# 1% that `FiniteDifference` promises.
_RESOLVED = 5e-3
# An input element below this magnitude is first probed with steps in proportion to its own size. It
# is more likely a quantity in small units than a weight that happens to be near 0.
_TINY = 1e-4
# Each finite-difference step is this many times shorter than the one before. The ratio is far from
# any simple fraction, so that two steps seldom have the same rounding error by coincidence.
_RATIO = 2.618
# The longest finite-difference step, as a fraction of `max(abs(x), 1)`. A round number such as 0.25
# would give results that end in many zero bits. `_last_bit` estimates the rounding error from a
# result's lowest set bit, and would then overestimate it.
_LONGEST = 0.24
# The most rounds in the search for a step. They suffice to shrink a step from 1 to 1e-12, or to
# 1e-24 for a very small input element, whose step shrinks by `_RATIO**2` in a round.
_ROUNDS = 30


class Slopes(NamedTuple):
    """The estimated derivatives with respect to some input elements, and their accuracy.

    Attributes:
        slope: The derivative of each value of the callback's result or, for a loss, of their sum.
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
        rounding: The error in the slope that rounding of the callback's results can cause.
        curvature: Half the change of the difference quotient between the last two probes.
    """

    slope: np.ndarray
    error: np.ndarray
    disagreement: np.ndarray
    rounding: np.ndarray
    curvature: np.ndarray


def search(evaluate: Evaluate, x: np.ndarray, centre: np.ndarray, *, summed: bool) -> Slopes:
    """Searches for a good step for each input element in `x`, and returns the derivatives.

    `x` is `[element, example]`, and `centre` is the callback's result at the unperturbed `x`, as
    `[example, result value]`. `evaluate` makes the probes. With `summed`, only the sum of an
    example's result values is differentiated.
    """
    # The first step to try, relative to the element's scale. At about this step, the truncation
    # error (step**3) equals the rounding error (eps / step).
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
        # Where the slope is still inaccurate or exactly 0, rounding may have hidden the change in
        # the result. So those elements are searched again, starting from the longest step allowed.
        doubtful = is_doubtful(Slopes(slope, error.max(-1), effect), size, effect.max())
        attempt(_LONGEST * unit, pending & (doubtful | ~slope.any(-1)))
    return Slopes(np.where(undefined, np.nan, slope), error.max(-1), effect)


def is_doubtful(slopes: Slopes, size: np.ndarray, largest_effect: float) -> np.ndarray:
    """Returns a mask of the input elements whose derivative may be more than 1% off.

    `size` is each element's magnitude, `abs(x)`. `largest_effect` is the largest change of the
    result that moving any one element by `max(abs(x), 1)` would cause.

    No step finds a derivative of 0 to within 1%, and such derivatives are common. So an error is
    ignored if `error * max(abs(x), 1)` is at most `0.001 * min(1, largest_effect)`. The exception
    is a very small element (below `_TINY`) whose slope is not 0. An optimizer may move such an
    element by amounts as small as the element, so `max(abs(x), 1)` is the wrong yardstick.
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

    `x` holds the input elements, `centre` is the result at the unperturbed `x`, and `evaluate`
    makes the probes. With `summed`, only the sum of the result's values is differentiated.
    `is_short` marks the search for very small elements (below `_TINY`), whose steps are a fraction
    of `abs(x)`. Such steps are so short that rounding alone may leave a result unchanged.
    """

    def __init__(
        self, evaluate: Evaluate, x: np.ndarray, centre: np.ndarray, summed: bool, is_short: bool
    ) -> None:
        self.evaluate, self.x, self.centre, self.summed = evaluate, x, centre, summed
        self.is_short = is_short
        # `scale` limits the steps toward 0 to less than `abs(x)`, so that no probe changes the sign
        # of `x`. An element that is 0 has no sign to keep, so its limit is infinite.
        self.scale = np.where(x == 0, np.inf, np.abs(x, dtype=np.float64))
        # For each input element, the only direction (1 or -1) in which to move it, once a probe in
        # the opposite direction has given NaN or infinity. It is 0 while both are allowed.
        self.side = np.zeros(x.shape)
        # For each input element and each value of the callback's result, `moved` says whether any
        # probe has changed that value. `last_bit` is the finest binary digit that was ever set in
        # that value (1/8 for 0.625), which estimates how coarsely the callback rounds.
        self.moved = np.zeros((len(x), *centre.shape), bool)
        self.last_bit = np.tile(_last_bit(centre), (len(x), 1, 1))

    def pair(self, step: np.ndarray) -> list[np.ndarray]:
        """Returns two signed steps, in opposite directions if possible. Neither moves `x` to 0."""
        outward, is_long = np.where(self.x < 0, -1, 1), step > self.scale / 2
        # A long step toward 0 is shortened, so that it does not reach 0. The limit is a smooth tanh
        # and not a hard clip, so that the steps of successive rounds still differ.
        limit = 0.95 * self.scale
        inward = np.where(is_long, limit * np.tanh(step / limit), step)
        # Probing twice on the same side of `x` has at least 4 times the rounding error of probing
        # on both sides. So one side is used only if a probe on the other side has given NaN or
        # infinity, or if the step toward 0, which `abs(x)` limits, would be under a quarter of the
        # step away from 0.
        one_sided = (self.side != 0) | (step > 4 * self.scale)
        side = np.where(is_long | ~one_sided, outward, self.side)
        # Two probes on the same side of `x` need different lengths. The second is therefore
        # halfway, on a log scale, between `step` and the search's next step, `step / _RATIO`.
        return [side * step, side * np.where(one_sided, step / _RATIO**0.5, -inward)]

    def probe(self, steps: Sequence[np.ndarray], active: np.ndarray) -> list[_Probe]:
        """Probes at `x + step` for each of `steps`, and returns the difference quotients.

        Only the input elements in the mask `active` are perturbed. All probes run as one batch.
        """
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
        # A loss may come as an array of terms, whose sum is differentiated. Each term's change is
        # computed first, and those changes are summed. Subtracting two sums of terms instead would
        # let large terms that did not change add rounding error.
        changes = changes.sum(-1, keepdims=True) if self.summed else changes
        quotients = np.zeros((*taken.shape, changes.shape[-1]))
        quotients[:, columns] = changes / taken[:, columns, :, None]
        for step, quotient in zip(taken, quotients, strict=True):
            failed = active & ~np.isfinite(quotient).all(-1) & (np.abs(step) <= self.scale / 2)
            self.side[failed] = -np.sign(step[failed])
        return list(map(_Probe, taken[..., None], quotients))

    def noise(self) -> np.ndarray:
        """Estimates the rounding error of each value that the callback returns, or of their sum."""
        moved, size, bit = self.moved, np.abs(self.centre), _last_bit(self.centre)
        # A result with 12 significant bits or fewer, such as 0.5, does not reveal the precision
        # that it was computed in. It is assumed to have the precision of the input's dtype.
        unseen = np.where(bit > size / 2**12, np.finfo(self.x.dtype).eps * size, bit)
        # If probing an input element changes some values of the result, the unchanged values are
        # taken not to depend on that element, and add no rounding error. The exception is a search
        # with very short steps (`is_short`), where rounding alone may leave a value unchanged.
        may_depend = np.isfinite(size) & (self.is_short | ~moved.any(-1, keepdims=True))
        bits = np.where(moved, self.last_bit, np.where(may_depend, unseen, 0))
        # A rounding error has a standard deviation of 0.29 times the value of the last bit, so the
        # factor 0.7 allows for about 2.5 standard deviations. The errors of a loss's terms are
        # independent, so the error of their sum is the root of the sum of their squares.
        return 0.7 * (np.linalg.norm(bits, axis=-1, keepdims=True) if self.summed else bits)


def _last_bit(values: np.ndarray) -> np.ndarray:
    """Returns the value of each number's lowest set bit, as an estimate of its rounding error.

    Unlike the dtype's epsilon, this also detects a float64 result that was computed in float32.
    """
    fraction, exponent = np.frexp(np.where(np.isfinite(values), values, 0))
    bits = (fraction * 2.0**53).astype(np.int64)
    # The estimate is capped at about 1% of the value. A value with under 7 significant bits, such
    # as the 1 of a saturated tanh, is more likely exact than coarsely rounded.
    lowest = np.minimum(bits & -bits, 2**46).astype(np.float64)
    return np.where(bits == 0, np.inf, np.ldexp(lowest, exponent - 53))


def _shrink(function: _Function, step: np.ndarray, active: np.ndarray) -> tuple[np.ndarray, ...]:
    """Shrinks the finite-difference `step` round by round, until no derivative can be improved.

    Only the input elements in the mask `active` are searched. Returns the best slopes found, their
    estimated errors, and each element's largest difference quotient among its first three probes.
    """
    # The search starts with three probes: a pair at `step`, and one at the next shorter step. Three
    # are enough for a first estimate of slope and error, and most elements need no more.
    probes = function.probe([*function.pair(step), function.pair(step / _RATIO)[0]], active)
    largest = np.nan_to_num(np.abs([probe.quotient for probe in probes])).max((0, -1))
    slope = previous = np.full(probes[0].quotient.shape, np.nan)
    error, best_step = np.full(slope.shape, np.inf), step[..., None]
    searching = active[..., None]
    step = step / _RATIO
    for _ in range(_ROUNDS):
        new = _extrapolate(probes, function.noise(), previous)
        # The new slope is a check on the previous round's slope. If that one is the best so far,
        # its estimated error is raised to at least `gap / _RATIO`. The division allows for the new
        # slope's own rounding error, which is _RATIO times larger because its step is shorter.
        gap = np.abs(new.slope - slope)
        error = np.where(searching & (slope == previous), np.fmax(error, gap / _RATIO), error)
        # The new slope contradicts the best slope so far if their estimated errors cannot explain
        # the gap between them. The new slope then wins, since its step is shorter, unless
        # `_is_staircase` finds that it comes from rounding inside the callback.
        # The factors allow for estimates that are too low. `disagreement`, how far the probes are
        # from one parabola, can by chance be 30 times smaller than the callback's noise. And
        # `error` can be 8 times too small if the step crossed a kink.
        contradicts = searching & (gap > 30 * new.disagreement + 2 * new.rounding + 8 * error)
        is_rounding = _is_staircase(function, new.slope, gap, step, best_step, contradicts)
        # If the latest probes all give exactly the same result, the function is flat around `x`,
        # like `max(x, 1)` at `x = 0.5`. The slope 0 is then accepted, provided that it is within 8
        # estimated errors of the best slope so far.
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
            # For a very small input element, the step would need many rounds to shrink to the
            # element's size. So while the step is over 100 times `abs(x)`, it shrinks by _RATIO**2.
            step = step / np.where(step > 100 * np.abs(function.x), _RATIO**2, _RATIO)
            steps = function.pair(step)
        probes, previous = [*probes, *function.probe(steps, searching.any(-1))][-4:], new.slope
    return slope, error, largest


def _is_final(
    function: _Function, new: _Estimate, step: np.ndarray, improved: np.ndarray, probes: int
) -> np.ndarray:
    """Returns a mask of the derivatives whose search can stop, since a shorter step is not useful.

    `new` is the estimate from the latest `step`, and `improved` marks where `new` became the best
    estimate so far. `probes` is the number of probes behind `new`, which is 3 or 4.
    """
    magnitude, goal = np.abs(new.slope), _goal(function.x)
    # A step longer than `abs(x)` (`function.scale`) can miss a kink close to `x`. For example,
    # `max(x, 1e-6)` is flat at `x = 1e-7`, but long steps upward all find a slope near 1. The
    # longer the step, the better they agree, and the smaller the estimated error. To cancel that,
    # the error is multiplied by how many times longer than `abs(x)` the step is.
    excess = np.maximum(_RATIO * step / function.scale, 1)[..., None]
    error = new.error * excess
    converged = error <= goal * magnitude
    # A slope near 0 cannot reach a small relative error. So a slope is also accepted if its error
    # is small by two other measures: the change of the slope over one step (`curvature`), and
    # `largest`, the steepest slope of any of the callback's outputs with respect to this element.
    largest = magnitude.max(-1, keepdims=True)
    converged |= error <= np.minimum(new.curvature / 20, goal * largest)
    # An error estimate from only three probes is near 0 by chance wherever the function's third
    # derivative passes through 0. So if the slope changes by more than a tenth over one step,
    # convergence is accepted only after a fourth probe.
    converged &= (probes > 3) | (new.curvature <= largest / 10)
    # As in Ridders' method, the search ends when the error is acceptable and stops falling.
    worsening = ~improved & (error <= _RESOLVED * magnitude)
    # The search also ends once rounding dominates the error, because a shorter step has more
    # rounding error. The exception is a result of exactly 0 at `x`: the probes' results, and so
    # their rounding errors, then shrink along with the step.
    is_zero = function.centre == 0
    is_zero = is_zero.any(-1, keepdims=True) if function.summed else is_zero
    rounded = (new.error <= 4 * new.rounding) & ~(is_zero & (excess > 1) & (magnitude > 0))
    # The search also ends when the step nears the spacing of the input's dtype, because further
    # probes would round to `x` or to each other.
    exhausted = step < 8 * np.spacing(np.abs(function.x))
    return converged | worsening | rounded | exhausted[..., None]


def _parabola(first: _Probe, second: _Probe, noise: np.ndarray) -> tuple[np.ndarray, ...]:
    """Fits a parabola through the unperturbed point and two probes.

    `noise` is the rounding error of one result of the callback. Returns the parabola's slope at the
    unperturbed point, that slope's rounding error, and a measure of curvature: half the difference
    between the two probes' difference quotients.
    """
    (a, to_a), (b, to_b) = first, second
    weight_a, weight_b = b / a / (b - a), a / b / (b - a)
    gain = np.sqrt(weight_a**2 + weight_b**2 + (weight_a - weight_b) ** 2)
    return (to_a * b - to_b * a) / (b - a), gain * noise, np.abs(to_b - to_a) / 2


def _extrapolate(probes: Sequence[_Probe], noise: np.ndarray, previous: np.ndarray) -> _Estimate:
    """Estimates the slope and its error from three or four probes, by Richardson extrapolation.

    One parabola is fitted to the first two probes, which have the longer steps, and another to the
    last two. Their slopes are extrapolated to a step of 0. `noise` is the rounding error of one
    result of the callback, and `previous` is the slope from the previous round.
    """
    long, long_rounding, long_curvature = _parabola(probes[0], probes[1], noise)
    short, rounding, curvature = _parabola(probes[-2], probes[-1], noise)
    # The error of a parabola's slope is proportional to the product of its two steps.
    ratio = (probes[0].step / probes[-2].step) * (probes[1].step / probes[-1].step)
    gap = np.abs(short - long)
    # If rounding can explain the gap between the two parabolas' slopes, extrapolation would only
    # amplify the rounding error. The slope from the longer steps is then used as it is.
    slope = np.where(gap <= rounding, long, short + (short - long) / (ratio - 1))
    # The slopes `long` and `short`, from two step lengths, may agree by chance. So the estimated
    # error is also raised in two cases:
    # - The curvature grows as the step shrinks. That reveals a peak narrower than the steps, where
    #   probes on both sides would agree on a false slope of 0.
    # - The slope is far from `previous`, the estimate from the previous, longer step.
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
    """Returns a mask of the slopes that are an artefact of rounding inside the callback.

    The mask `entries` selects the slopes to test: those where `slope`, found with the short `step`,
    differs by `gap` from the slope that `long_step` gave.

    For example, at `x = 1e-10` in float32, both `max(x, 1e-8)` and `(1 + x) - 1` have the slope 0
    for short steps and 1 for long steps. The first function has a kink, so 0 is right. The second
    is rounded into a staircase, so 1 is right. To tell them apart, short steps are also taken far
    from `x`. Only on a staircase do those steps find the slope 0 on every side.
    """
    if not entries.any():
        return entries
    # To tell a kink near `x` from rounding, the slope is measured again at the distance `far` from
    # `x`. That is at most 10,000 times `step`, so that adding `step` there still changes a float32.
    far = np.minimum(np.where(entries, long_step, np.inf).min(-1), 1e4 * step)
    # This tests whether rounding has turned the function into a staircase, which is flat over short
    # steps even at the two points `far` from `x`. Two consecutive short steps are taken at each
    # point, because a single one may happen to cross the edge of a stair.
    steps = [start - np.sign(start) * n * step for start in function.pair(far) for n in range(3)]
    probes = function.probe(steps, entries.any(-1))
    distances, quotients = (np.reshape(a, (2, 3, *a[0].shape)) for a in zip(*probes, strict=True))
    local = np.diff(distances * quotients, axis=1) / np.diff(distances, axis=1)
    return entries & ~(np.abs(local - slope) > gap / 30).all(1).any(0)
