"""`gather_max`, which takes the maximum of gathered rows without storing those rows."""

import jax
from jax.typing import ArrayLike

from jaxlayers.reindex import arguments, backends, reductions
from jaxlayers.reindex.backends import Implementation
from jaxlayers.reindex.edges import Edges, read_entries
from jaxlayers.reindex.indices import Indices, Mode, as_mode, marks_bad_rows
from jaxlayers.reindex.layout import fused_layout


def gather_max(
    x: ArrayLike,
    indices: Indices | Edges,
    segment_ids: Indices | None = None,
    num_segments: int | None = None,
    *,
    empty: float | None = None,
    mode: Mode | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Finds the maximum of `x[indices[e]]` over the entries `e` of each segment, column by column.

    The result equals `segment_max` of `batch_reindex`, but neither this function nor its gradient
    stores the gathered rows. Entries that tie share the gradient equally, and a NaN wins over any
    number.

    Args:
        x: The table, whose first axis is indexed.
        indices: Integers of any shape, or `Edges`, which replace `indices`, `segment_ids` and
            `num_segments`.
        segment_ids: The segment of each index. With None, the maximum is over the last axis of
            `indices`, as in an embedding bag.
        num_segments: As in `segment_sum`.
        empty: The constant that a segment with no entry gets. The default is the lowest value of
            the dtype, which is `-inf` for floats.
        mode: As in `gather_sum`. `"fill"` drops the entry, so -1 pads a bag.
        implementation: What computes the maxima and the gradient.

    Returns:
        An array of shape `(num_segments, *x.shape[1:])` or `(*indices.shape[:-1], *x.shape[1:])`.

    Raises:
        IndexError: If a known id is out of range and `mode` is `None` or `"raise"`.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> x = jnp.array([1.0, 2.0, -4.0])
        >>> jl.gather_max(x, [0, 1, 2], [0, 0, 2], 3, empty=0)
        Array([ 2.,  0., -4.], dtype=float32)
        >>> jl.gather_max(x, [[0, 1], [2, -1]], mode="fill")
        Array([ 2., -4.], dtype=float32)
    """
    backends.check(implementation)
    table, mode = arguments.as_table(x, "x", 1), as_mode(mode)
    arguments.check_real(table, "x")
    fill = None if empty is None else arguments.as_constant(empty, "empty", table.dtype, "x")
    ids, num_segments = read_entries(table.shape[0], indices, segment_ids, num_segments, mode)
    layout = fused_layout(table.ndim, ids)
    segments = reductions.Segments(layout, num_segments, (), implementation, marks_bad_rows(mode))
    maxima = reductions.segment_max(segments, table, ids, table.dtype)
    if fill is None:
        return maxima
    return reductions.fill_empty(segments, table, ids, maxima, fill)
