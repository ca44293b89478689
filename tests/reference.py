"""What reindexing should give, in float64 NumPy, and how far a result may be from it."""

import jax.numpy as jnp
import numpy as np


def widen(x):
    x = np.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64)
    return x


def take(x, ids, axis=0, fill=0):
    """x[ids] along an axis, with `fill` wherever an id is out of range."""
    x, ids = np.asarray(x), np.asarray(ids)
    size = x.shape[axis]
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, 1)
    padded = np.pad(x, padding, constant_values=fill)
    return np.take(padded, np.where((ids >= 0) & (ids < size), ids.astype(int), size), axis)


def segment_sum(data, ids, num_segments, axis=0):
    """Sums in float64, dropping rows whose id is out of range."""
    data, ids = widen(data), np.asarray(ids)
    rows = np.moveaxis(data, range(axis, axis + ids.ndim), range(ids.ndim))
    keep = (ids >= 0) & (ids < num_segments)
    sums = np.zeros((num_segments, *rows.shape[ids.ndim :]), data.dtype)
    np.add.at(sums, ids[keep].astype(int), rows[keep])
    return np.moveaxis(sums, 0, axis)


def assert_is_sum(actual, data, ids, num_segments, axis=0):
    """Allows for summing in float32 (or wider) and for one rounding, and for nothing else."""
    assert actual.dtype == data.dtype
    expected = segment_sum(data, ids, num_segments, axis)
    assert actual.shape == expected.shape
    info = jnp.finfo(data.dtype)
    summing = 16 * min(float(info.eps), 2.0**-23)
    bound = summing * segment_sum(np.abs(widen(data)), ids, num_segments, axis)
    bound += float(info.eps) / 2 * np.abs(expected) + float(info.smallest_subnormal)
    np.testing.assert_array_less(np.abs(widen(actual) - expected), bound)


def normal(shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def uniform_ids(shape, low, high, seed=1):
    return np.random.default_rng(seed).integers(low, high, shape, dtype=np.int32)


def gather_sum(x, indices, segment_ids, num_segments, weights=None, mean=False):
    """One entry at a time, dropping those with an id out of range."""
    x, indices, segment_ids = widen(x), np.asarray(indices), np.asarray(segment_ids)
    weights = np.ones(indices.shape, int) if weights is None else widen(weights)
    weights = weights.reshape(weights.shape + (1,) * (indices.ndim + x.ndim - 1 - weights.ndim))
    sums = np.zeros((num_segments, *x.shape[1:]), np.result_type(x, weights))
    totals = np.zeros_like(sums)
    for e in np.ndindex(indices.shape):
        if 0 <= indices[e] < len(x) and 0 <= segment_ids[e] < num_segments:
            sums[segment_ids[e]] += weights[e] * x[indices[e]]
            totals[segment_ids[e]] += weights[e]
    return sums / np.where(totals == 0, np.inf, totals) if mean else sums


def gather_max(x, indices, segment_ids, num_segments, cotangent):
    """The maxima, and the gradient for `x` with ties sharing it. Bad ids drop their entry."""
    x, indices, segment_ids = widen(x), np.ravel(indices), np.ravel(segment_ids)
    maxima, gradient = np.full((num_segments, *x.shape[1:]), -np.inf), np.zeros(x.shape)
    for segment in range(num_segments):
        rows = indices[(segment_ids == segment) & (indices >= 0) & (indices < len(x))]
        if len(rows):
            maxima[segment] = x[rows].max(0)
            ties = x[rows] == maxima[segment]
            np.add.at(gradient, rows, ties * widen(cotangent)[segment] / ties.sum(0))
    return maxima, gradient


def gather_dot(x, indices, y, other_indices):
    return (widen(take(x, indices)) * widen(take(y, other_indices))).sum(-1)


def assert_close(actual, expected, dtype=None):
    """Allows for one rounding to the dtype, and for short sums of terms near 1 before it."""
    assert actual.shape == np.shape(expected)
    assert dtype is None or actual.dtype == dtype
    eps = float(jnp.finfo(actual.dtype).eps) if jnp.issubdtype(actual.dtype, jnp.inexact) else 0
    summing = 100 * min(eps, 2.0**-23)
    np.testing.assert_allclose(widen(actual), expected, rtol=eps / 2 + summing, atol=summing)
