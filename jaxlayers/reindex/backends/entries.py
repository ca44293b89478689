"""What every backend is given: a flat list of entries, each of which links two rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


class Entries(NamedTuple):
    """Entry e links row `sources[e]` of one table to row `targets[e]` of another.

    An entry with either id out of range is dropped, even if its weight or its other row is NaN.
    There is at least one entry, and the arrays of ids are all int32 or all int64.

    Attributes:
        sources: `[count]`. With None, entry e reads row e.
        targets: `[count]`. With None, the entries are bags of equal size: the first bag goes to
            target 0, the second to target 1, and so on.
        weights: `[count, heads]` in the dtype that `sum_dtype` gives, or None for ones. A head is a
            group of a row's columns that share a weight.
        order: `[count]` if `sources` and `targets` are already stably sorted by target, else None.
            `sources[k]` and `targets[k]` then describe the original entry `order[k]`, while
            `weights` and the results of `gather_dot` stay in the original order. A target that is
            out of range is stored as the number of targets, and so comes last.
    """

    sources: jax.Array | None
    targets: jax.Array | None
    weights: jax.Array | None = None
    order: jax.Array | None = None

    def length(self, x: jax.Array) -> int:
        """Returns the number of entries. `x` is the source table, with its rows along axis -3."""
        return x.shape[-3] if self.sources is None else self.sources.shape[0]


class Keys(NamedTuple):
    """The two tables that are compared to find ties, each `[outer, rows, heads, width]`.

    Ids point into `rows`, and the other three axes hold a row's elements, as `_Flat` in `local.py`
    describes. One table is the data, and the other holds its segments' maxima or minima, in the
    same dtype. An entry links a row of `source` to a row of `target`, and has a tie wherever those
    two rows hold the same value.
    """

    source: jax.Array
    target: jax.Array


# The signature of every backend's sum, which `xla.gather_sum` documents.
GatherSum = Callable[[jax.Array, Entries, int, DTypeLike, bool], jax.Array]


def in_range(ids: jax.Array, size: int) -> jax.Array:
    """Returns which ids lie in `[0, size)`."""
    if not jax.export.is_symbolic_dim(size) and size > jnp.iinfo(ids.dtype).max:
        return ids >= 0
    return (ids >= 0) & (ids < size)


def sum_dtype(dtype: DTypeLike) -> jnp.dtype:
    """Returns the dtype to accumulate sums in: float32 for narrower floats, else `dtype`."""
    dtype = jnp.dtype(dtype)
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype(jnp.float32) if narrow else dtype


def identity(dtype: DTypeLike, largest: bool) -> np.ndarray:
    """Returns the initial value of a maximum if `largest`, and otherwise of a minimum.

    That is the lowest value of `dtype` for a maximum, such as -inf, and the highest for a minimum.
    """
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min if largest else jnp.iinfo(dtype).max, dtype)
    if dtype == np.bool_:
        return np.array(not largest)
    # Some 8-bit floats have no infinity, so their largest finite value is used instead.
    infinity = np.array(np.inf).astype(dtype)
    highest = infinity if infinity == np.inf else np.array(jnp.finfo(dtype).max)
    return -highest if largest else highest
