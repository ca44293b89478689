"""Estimates a gradient by an evolution strategy with antithetic Gaussian samples.

Each sample draws standard normal `noise` and calls the callback at `x + sigma * noise` and at
`x - sigma * noise`. Half the difference of the two results, times `noise / sigma`, is an unbiased
estimate of the gradient of the callback smoothed by that noise. For `f(x) = 3 * x`, a sample gives
`3 * noise**2`, whose mean is 3.
"""

import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxlayers.host.estimators.options import EvolutionStrategy, scales_of, too_small
from jaxlayers.host.estimators.probes import Probes, difference


class Samples(NamedTuple):
    """A batch of an evolution strategy's samples, each a pair of calls at `x +- sigma * noise`.

    The derivative is the mean of `changes * directions` over the samples that are kept. In the
    shapes below, `row` counts the independent examples (1 unless `independent=True`), `element` the
    input values of a row, and `entry` the result values of a row.

    Attributes:
        directions: `noise / sigma` as `[sample, row, element]`, keyed by the input leaf's index.
        changes: Half the difference between the two calls' results, as `[sample, row, entry]`. It
            is 0 for a sample that is not kept.
        kept: False where `skip_failed` left the sample out, as `[sample, row]`.
    """

    directions: Mapping[int, np.ndarray]
    changes: np.ndarray
    kept: np.ndarray


def draw(strategy: EvolutionStrategy, probes: Probes, seed: np.ndarray) -> Iterator[Samples]:
    """Draws random perturbations, calls the callback on them, and yields the results in batches.

    Working in batches bounds the memory: the larger the callback's inputs or result, the fewer
    perturbations a batch has (see `Probes.pairs_at_once`).
    """
    tree = probes.callback.tree
    inputs = {index: probes.leaves[index] for index in probes.wanted}
    sigmas = scales_of(strategy, tree)
    for index, x in inputs.items():
        stuck = np.asarray(x + sigmas[index], x.dtype) == x
        if stuck.all():
            raise ValueError(too_small("sigma", tree, index, x))
        if (stuck := stuck & np.isfinite(x)).any():
            message = too_small("sigma", tree, index, x, np.argwhere(stuck)[0].tolist())
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    if probes.is_loss:
        probes.width = 1
    ends = np.cumsum([x.size for x in inputs.values()])
    batch = probes.pairs_at_once(ends[-1])
    rng, skip = np.random.default_rng(seed), bool(strategy.skip_failed)
    for start in range(0, strategy.samples, batch):
        count = min(batch, strategy.samples - start)
        noises = np.split(rng.standard_normal((count, ends[-1])), ends[:-1], axis=1)
        moved, directions = {}, {}
        for (index, x), noise in zip(inputs.items(), noises, strict=True):
            noise = noise.reshape(count, *x.shape)
            shift = sigmas[index] * noise
            moved[index] = np.concatenate([x + shift, x - shift], dtype=x.dtype)
            directions[index] = (noise / sigmas[index]).reshape(count, probes.rows, -1)
        values = probes(moved, 2 * count, tolerant=skip, summed=probes.is_loss)
        changes = difference(values[count:], values[:count], is_loss=probes.is_loss) / 2
        kept = np.isfinite(changes).all(-1) | (not skip)
        changes[~kept] = 0
        yield Samples(directions, changes, kept)


def count_kept(strategy: EvolutionStrategy, probes: Probes, kept: np.ndarray) -> np.ndarray:
    """Returns how many samples succeeded for each independent example, as `[row, 1]`.

    `kept[sample, row]` is False where the callback failed. Failures are reported by a warning, or
    to the user's `skip_failed` function. If every sample of a row failed, an error is raised.
    """
    counts = kept.sum(0)
    if not counts.all():
        where = f" for row {counts.argmin()}" if strategy.independent else ""
        raise FloatingPointError(
            f"All {strategy.samples} samples failed{where}, which leaves no gradient. Lower sigma, "
            "or keep the inputs where the callback works."
        ) from probes.error
    if failed := kept.size - int(counts.sum()):
        if callable(strategy.skip_failed):
            strategy.skip_failed(failed, kept.size)
        else:
            cause = "no finite value" if probes.error is None else type(probes.error).__name__
            message = f"EvolutionStrategy left out {failed} of {kept.size} samples: {cause}."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    return counts[:, None]


def gradients(
    strategy: EvolutionStrategy, probes: Probes, seed: np.ndarray
) -> dict[int, np.ndarray]:
    """Returns the estimated gradient of a loss for each input leaf, keyed by the leaf's index.

    The samples are summed batch by batch, so they are never all in memory at once.
    """
    sums: dict[int, np.ndarray] = {}
    kept = []
    for samples in draw(strategy, probes, seed):
        kept.append(samples.kept)
        for index, direction in samples.directions.items():
            term = np.einsum("sre,sr->re", direction, samples.changes[..., 0])
            sums[index] = sums.get(index, 0) + term
    counts = count_kept(strategy, probes, np.concatenate(kept))
    return {i: (total / counts).reshape(probes.leaves[i].shape) for i, total in sums.items()}
