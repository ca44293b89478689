"""Entries of every form that a backend is given, and what they sum to in NumPy."""

import itertools

import numpy as np

from jaxlayers.reindex.backends.entries import Entries, sum_dtype
from tests import reference

FORMS = [
    "-".join(filter(None, parts))
    for parts in itertools.product(
        ["unsorted", "sorted", "bags"], ["", "indexed"], ["", "weighted"]
    )
]


def whole_numbers(shape, dtype=np.float32, seed=0):
    """These sum exactly, so a row that is lost or doubled always shows."""
    return reference.uniform_ids(shape, 1, 9, seed).astype(dtype)


def with_lengths(lengths):
    """Shuffled ids, of which segment i has `lengths[i]`."""
    ids = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    return np.random.default_rng(0).permutation(ids)


def hostile_ids(count, size, seed, dtype):
    """Skewed ids, with a few that are out of range in each way."""
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    ids = (rng.zipf(1.5, count) % size).astype(dtype)
    bad = [-1, size, limits.min, limits.max, limits.max // 2 + 1][: count // 3]
    ids[rng.choice(count, len(bad), replace=False)] = bad
    return ids


def case(form, count, num_segments, shape=(2, 7, 3, 2), dtype=np.float32, seed=0, index=np.int32):
    """Returns a table, the entries as a backend gets them, and the same with nothing implied."""
    outer, rows, heads, width = shape
    indexed, weighted = "indexed" in form, "weighted" in form
    x = whole_numbers((outer, rows if indexed else count, heads, width), dtype, seed)
    sources = hostile_ids(count, rows, seed + 1, index) if indexed else np.arange(count)
    targets = hostile_ids(count, num_segments, seed + 2, index)
    if form.startswith("bags"):
        targets = np.arange(count) // (count // num_segments)
    weights = np.ones((count, heads), sum_dtype(dtype))
    kept = (targets >= 0) & (targets < num_segments)
    if weighted:
        weights = whole_numbers(weights.shape, weights.dtype, seed + 3)
        weights[~kept | (sources < 0) | (sources >= x.shape[1])] = np.nan
    # No entry that is kept reads row 0 or the last, where indices out of range are clamped to.
    if indexed:
        sources[(sources == 0) | (sources == rows - 1)] = 1
        x[:, [0, -1]] = np.nan
    else:
        x[:, ~kept] = np.nan
    entries = Entries(sources if indexed else None, targets, weights if weighted else None)
    if form.startswith("bags"):
        entries = entries._replace(targets=None)
    elif form.startswith("sorted"):
        clipped = np.where(kept, targets, num_segments).astype(index)
        order = np.argsort(clipped, kind="stable").astype(index)
        entries = Entries(
            sources[order] if indexed else None, clipped[order], entries.weights, order
        )
    return x, entries, Entries(sources, targets, weights)


def gather_sum(x, entries, num_segments, poison=False):
    x = reference.widen(x)
    sums = np.zeros((x.shape[0], num_segments, *x.shape[2:]))
    for source, target, weight in zip(*entries[:3], strict=True):
        if 0 <= target < num_segments and 0 <= source < x.shape[1]:
            sums[:, target] += weight[:, None] * x[:, source]
        elif 0 <= target < num_segments and poison:
            sums[:, target] = np.nan
    return sums


def gather_dot(x, y, entries):
    x, y = reference.widen(x), reference.widen(y)
    dots = np.zeros((len(entries.sources), x.shape[1]))
    for e, (source, target) in enumerate(zip(*entries[:2], strict=True)):
        if 0 <= source < len(x) and 0 <= target < len(y):
            dots[e] = (x[source] * y[target]).sum(-1)
    return dots
