"""What every backend is given: a flat list of entries, each from one row to another."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class Entries(NamedTuple):
    """Entry e links row `sources[e]` of one table to row `targets[e]` of another.

    An entry with either end out of range is dropped, whatever its weight and its other row hold.
    No size is 0, and the arrays of rows are both int32 or both int64.

    Attributes:
        sources: `[count]`. With None, entry e reads row e.
        targets: `[count]`. With None, the entries are bags: each target in turn has equally many.
        weights: `[count, heads]` in the dtype of the sums, or None for ones.
        order: `[count]`, if `sources` and `targets` are already stably sorted by target. Position k
            then holds entry `order[k]`, while `weights` and dots stay in the entries' own order. A
            target that is out of range equals the number of targets, and so comes last.
    """

    sources: jax.Array | None
    targets: jax.Array | None
    weights: jax.Array | None = None
    order: jax.Array | None = None

    def length(self, x: jax.Array) -> int:
        """Returns the number of entries, given the table `[..., rows, heads, width]` they read."""
        return x.shape[-3] if self.sources is None else self.sources.shape[0]


def in_range(ids: jax.Array, size: int) -> jax.Array:
    """Returns which ids lie in `[0, size)`."""
    if not jax.export.is_symbolic_dim(size) and size > jnp.iinfo(ids.dtype).max:
        return ids >= 0
    return (ids >= 0) & (ids < size)


def sum_dtype(dtype: DTypeLike) -> jnp.dtype:
    """Returns the dtype that sums of `dtype` are kept in until they are complete."""
    dtype = jnp.dtype(dtype)
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype(jnp.float32) if narrow else dtype
