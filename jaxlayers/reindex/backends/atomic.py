"""The backend that leaves every sum to XLA's own scatter-add, and so sorts nothing.

This backend compiles to the same program as plain JAX does for
`segment_sum(weights * x[sources], targets)`, except that half precision is summed in float32 and
rounded once. On a GPU, XLA fuses the gather into the scatter, whose threads add atomically in
whatever order they arrive. The last bits of a sum may therefore differ between runs, and this
backend is never a default.

The terms of a segment are added one by one, so the rounding error grows with the segment's length.
On a CPU, XLA stores the gathered rows before it scatters them.

For example, the float32 terms 1e8, -1e8 and 1 of one segment give 1 if they arrive in that order,
and 0 if the 1 arrives first.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxlayers.reindex.backends import xla
from jaxlayers.reindex.backends.entries import Entries, Keys, in_range, sum_dtype


def gather_sum(
    x: jax.Array, entries: Entries, num_segments: int, out_dtype: DTypeLike, poison: bool
) -> jax.Array:
    """Sums each segment's weighted rows by scatter-add. See `xla.gather_sum` for arguments."""
    rows = _rows(x, entries.sources)
    if entries.weights is not None:
        rows *= entries.weights[None, :, :, None]
    if entries.sources is not None:
        rows = _where(in_range(entries.sources, x.shape[1]), rows, jnp.nan if poison else 0)
    return _add(rows, entries.targets, num_segments).astype(out_dtype)


def sum_ties(x: jax.Array | None, keys: Keys, entries: Entries) -> jax.Array:
    """Sums or counts each segment's ties by scatter-add. See `xla.sum_ties` for arguments."""
    num_segments = keys.target.shape[1]
    sources, targets = xla.explicit_ids(entries, entries.length(keys.source), num_segments)
    ties = _rows(keys.source, sources) == _rows(keys.target, targets)
    dtype = sum_dtype(keys.source.dtype)
    terms = ties.astype(dtype) if x is None else jnp.where(ties, _rows(x, sources), 0)
    terms = _where(in_range(sources, keys.source.shape[1]), terms, 0)
    return _add(terms, entries.targets, num_segments).astype(dtype)


def gather_dot(x: jax.Array, y: jax.Array, entries: Entries) -> jax.Array:
    """Takes each entry's dot product with a plain `sum`. See `xla.gather_dot` for arguments."""
    sources, targets = xla.explicit_ids(entries, entries.length(x), y.shape[0])
    dots = (_rows(x[None], sources) * _rows(y[None], targets))[0].sum(-1)
    kept = in_range(sources, x.shape[0]) & in_range(targets, y.shape[0])
    return jnp.where(kept[:, None], dots, 0)


def _rows(x: jax.Array, ids: jax.Array | None) -> jax.Array:
    """Gathers `x[:, ids]` with the ids clamped into range, and widens half precision.

    With `ids=None`, all rows of `x` are returned.
    """
    rows = x if ids is None else x.at[:, ids].get(mode="clip", wrap_negative_indices=False)
    return rows.astype(sum_dtype(x.dtype))


def _where(kept: jax.Array, rows: jax.Array, other: float) -> jax.Array:
    return jnp.where(kept[None, :, None, None], rows, other)


def _add(rows: jax.Array, targets: jax.Array | None, num_segments: int) -> jax.Array:
    """Scatter-adds each row to its target. With `targets=None`, sums bags of consecutive rows."""
    outer, count, *row = rows.shape
    if targets is None:
        return rows.reshape(outer, num_segments, count // num_segments, *row).sum(2)
    zeros = jnp.zeros_like(rows, shape=(outer, num_segments, *row))
    return zeros.at[:, targets].add(rows, mode="drop", wrap_negative_indices=False)
