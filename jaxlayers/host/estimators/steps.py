"""Finds each element the step of its finite difference.

Too long a step measures the curve and not the slope, and too short a step measures rounding. No
rule of the element's size avoids both: a rate of 1e-10 under a logarithm needs a step of 1e-12, and
a weight of 1e-10 in a loss of 1 needs 1e-3. So two steps are compared, and both are made longer or
shorter until they agree. Arrays are `[column, row]`, with a last axis for the result's entries.
"""

from typing import NamedTuple

import numpy as np

from jaxlayers.host.estimators.trials import RATIO, Block, Move, Trial, norm

_ROUNDS = 16
# An estimated error, as a share of the slope, that leaves the true error under 1%.
RESOLVED = 5e-3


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


class _Glance(NamedTuple):
    """What three probes at the usual step show. It is enough where the result is nearly straight.

    Attributes:
        trial: The slopes.
        plain: The elements that were probed: those of ordinary size.
        error: An estimate of the largest error in their slopes.
        rough: The entries whose own slope is poor.
        settled: The elements that need no further probe.
    """

    trial: Trial
    plain: np.ndarray
    error: np.ndarray
    rough: np.ndarray
    settled: np.ndarray


def _glance(block: Block, active: np.ndarray, entries: np.ndarray) -> _Glance:
    plain = active & (block.size >= 0.1) & (block.size <= 10) & (block.side == 0)
    trial, gaps = block.glance(plain, entries)
    size, moved = norm(trial.slope), trial.changed.any(-1)
    error = trial.rounding + norm(gaps) / 2 + np.where(moved, 2 * trial.bend**2 / size, 0)
    settled = plain & moved & (error <= block.tolerance * size)
    return _Glance(trial, plain, error, _rough(trial, gaps), settled)


def _rough(trial: Trial, gaps: np.ndarray) -> np.ndarray:
    """Returns the entries that curve too sharply for the step, however small beside the others."""
    # Where a slope passes through 0, its bend gives the scale.
    return gaps > RESOLVED * np.abs(trial.slope) + trial.bends / 20 + 30 * trial.roundings


class _Search:
    """The best slope so far of each element of a block, and the steps that are left to try."""

    def __init__(
        self, block: Block, active: np.ndarray, entries: np.ndarray, glance: _Glance
    ) -> None:
        self.block, self.entries, self.usual = block, entries, block.usual
        self.longest = 0.24 * block.unit  # A round step would give round results.
        self.shortest = 8 * np.spacing(block.size.astype(block.x.dtype)).astype(np.float64)
        small = (block.size > 0) & (block.size < 0.1)
        first = np.where(small, 4 * block.base * block.size, self.usual)
        self.step = np.maximum(first, self.shortest)
        self.too_short, self.too_long = np.zeros(active.shape), np.full(active.shape, np.inf)
        self.nearest, self.reached = self.step.copy(), self.step.copy()

        trial, plain, error, self.rough, settled = glance
        size, flat, rounding = norm(trial.slope), ~trial.changed.any(-1), trial.rounding
        self.slope = np.where(plain[..., None], trial.slope, np.where(active, np.nan, 0)[..., None])
        self.error = np.where(plain & (trial.bend <= size / 10), error, np.where(active, np.inf, 0))
        self.effect = np.where(np.isfinite(self.error), size * block.unit, 0)
        self.changed, self.moved = trial.changed, ~flat
        self.best_step = self.step.copy()
        self.active = active & ~settled
        grow = plain & (trial.bend <= size / 10) & (flat | (rounding > block.tolerance * size))
        self.too_short[grow] = self.usual[grow]
        self.step = np.where(grow, self._longer(rounding, size), self.step)

    def run(self) -> None:
        """Compares steps until each element has a slope that is good, or as good as it can be."""
        for _ in range(_ROUNDS):
            if not self.active.any():
                return
            self._compare()

    def reject_far_slopes(self) -> np.ndarray:
        """Returns the entries whose slope was found beyond a kink, and forgets their elements."""
        block = self.block
        far = (self.best_step > np.maximum(block.size / 2, self.nearest)) & (block.side == 0)
        would_show = (norm(self.slope) * self.nearest)[..., None] > block.resolution
        suspects = far[..., None] & would_show & self.changed
        kinked = block.flat_before_a_kink(self.nearest, self.best_step, suspects)
        for each in (self.slope, self.error, self.effect, self.changed, self.moved):
            each[kinked.any(-1)] = 0
        return kinked

    def _longer(self, rounding: np.ndarray, size: np.ndarray) -> np.ndarray:
        factor = np.fmax(4, np.nan_to_num(8 * rounding / (self.block.tolerance * size), nan=np.inf))
        limit = np.where(self.step < self.usual / 2, self.usual, self.longest)
        return np.minimum(self.step * factor, limit)

    def _compare(self) -> None:
        block, step, active = self.block, self.step, self.active
        long, short = block.compare(step, active, self.entries)
        gaps = np.abs(long.slope - short.slope)
        gap = norm(gaps)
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
        # A longer step that contradicts a slope has passed a kink.
        contradicts = had_slope & (norm(slope - self.slope) > size / 20 + 8 * self.error)
        better &= ~(contradicts & (step > self.best_step))
        first = active & np.isnan(norm(self.slope))
        noisier = had_slope & (step < self.best_step) & ~better
        self.slope = np.where((better | first)[..., None], slope, self.slope)
        self.changed = np.where((better | first)[..., None], changed, self.changed)
        self.rough = np.where(better[..., None], _rough(short, gaps), self.rough)
        self.error = np.where(better, error, self.error)
        self.best_step = np.where(better, step, self.best_step)
        effect = np.where(active & smooth, (size + long.bend) * block.unit, 0)
        self.effect = np.maximum(self.effect, effect)
        self.moved |= long.changed.any(-1)
        # Zero may be the edge of the callback's domain.
        block.side[active & (block.x == 0) & (block.side == 0) & ~np.isfinite(gap)] = 1

        grow = rounded | noisier
        self.too_short = np.where(grow, step, self.too_short)
        self.too_long = np.where(grow, self.too_long, step)
        # The gap falls with the square of the step.
        factor = np.nan_to_num(2 * np.sqrt(gap / (block.tolerance * size)), nan=40)
        shorter = np.maximum(step / np.where(smooth, factor.clip(RATIO, 40), 40), self.shortest)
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
        self.nearest = np.minimum(self.nearest, step)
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
        block = Block(move, x, centre, summed)
        broken = ~np.isfinite(centre.sum(-1, keepdims=True)) if summed else np.isnan(centre)
        # An infinite element, such as a masked logit, stays where it is and gets no gradient.
        found = _resolve(block, np.isfinite(x) & ~broken.all(-1))
        # An element that no step suits may be on the edge of the domain, like a probability of 1.
        for side in (1, -1):
            if not (failed := ~np.isfinite(norm(found.slope))).any():
                break
            block.side[failed] = side
            # One short trial saves a whole search on the side where the callback fails.
            step = 64 * block.eps * np.where(x == 0, 1, block.size)
            trial, _ = block.compare(step, failed, np.isfinite(centre) & failed[..., None])
            failed &= np.isfinite(norm(trial.slope))
            for kept, new in zip(found, _resolve(block, failed), strict=True):
                kept[failed] = new[failed]
    return found._replace(slope=np.where(broken, np.nan, found.slope))


def _resolve(block: Block, active: np.ndarray) -> Slopes:
    """Finds the `active` elements their steps, and others for entries that those do not suit."""
    entries = np.isfinite(block.centre) & active[..., None]
    glance = _glance(block, active, entries)
    if glance.settled.all() and (block.summed or not glance.rough.any()):
        slope = glance.trial.slope
        return Slopes(slope, glance.error, norm(slope) * block.unit, glance.settled)

    zeros = np.zeros(active.shape)
    total = Slopes(np.zeros(glance.trial.slope.shape), zeros, zeros.copy(), np.zeros_like(active))
    while True:
        found = _Search(block, active, entries, glance)
        found.run()
        kinked = found.reject_far_slopes()
        # Entries that an earlier search left flat stay so, unless their slope stands out.
        is_noise = total.moved & (norm(found.slope) < 4 * found.error)
        found.error[is_noise] += norm(found.slope)[is_noise]
        found.slope[is_noise[..., None] & (block.summed | (total.slope == 0))] = 0
        # A step that suits some entries can be too short to move the others, which get a search
        # of their own. In a sum, that is only worth it if they could matter beside the rest.
        again = found.best_step < block.usual / 20
        if block.summed:
            slope, done = total.slope + found.slope, found.changed
            hidden = norm(block.combine(np.where(entries & ~done, block.resolution, 0)))
            again &= hidden > block.tolerance * norm(slope) * found.best_step
        else:
            slope = np.where(found.changed | ~total.moved[..., None], found.slope, total.slope)
            rise = np.abs(found.slope) * found.best_step[..., None]
            shows = block.tolerance * rise > block.resolution
            # So do entries for which it is too long, if they are far too small to have had a say.
            rough = found.rough & (np.abs(found.slope) < norm(found.slope)[..., None] / 10)
            done = np.where(again[..., None], found.changed & shows, entries) & ~rough
            again = (entries & ~done).any(-1)
        # Entries that never move, beside some that do, are taken not to depend on the element.
        error = np.where(total.moved & ~found.changed.any(-1), 0, found.error)
        effect = np.maximum(total.effect, found.effect)
        total = Slopes(slope, total.error + error, effect, total.moved | found.moved)
        repeat = kinked.any(-1)
        entries = entries & ~np.where(repeat[..., None], kinked, done)
        active = active & (repeat | (again & done.any(-1))) & entries.any(-1)
        if not active.any():
            return total
        glance = _glance(block, active, entries)
