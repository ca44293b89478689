"""The form of a gradient that optimizers work on: distinct ids, read a chunk of rows at a time.

Take two bags, [4, 1] and [1], whose cotangents are `a` and `b`, in a table of 9 rows:

    ids     [1,     4, 9]    9 is padding
    rows    [a + b, a, 0]
    runs    starts [0, 2, 3, 3], sources [0, 1, 0], values [a, b]

In `runs`, the `i`-th id has the entries from `starts[i]` up to `starts[i + 1]`, and entry `e` adds
`values[sources[e]]`. So the first id has the entries 0 and 1, which add `a` and `b`.

`rows` has one row for each entry, in case all ids differ. `runs` describes the same gradient with
one row for each bag and a few integers for each entry. A jitted step traces both, and XLA drops
whichever is not read. A CPU reads `runs`, and sums the rows of one chunk of ids at a time, so that
those rows fit in the cache. An accelerator reads `rows`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlayers.common.varying import vary, varying_axes
from jaxlayers.sparse import kernels
from jaxlayers.sparse.kernels import Runs

Carry = TypeVar("Carry")

# On a CPU, a gradient is processed in chunks of rows with at most this many elements. A chunk and
# the same rows of the optimizer's state should fit a CPU core's cache together.
_CHUNK_VALUES = 2**17
# On an accelerator, a gradient is cut into chunks of rows only to limit the scratch memory of a
# large batch. Every chunk costs kernel launches, so the chunks are large and few.
_ACCELERATOR_CHUNK_VALUES, _MOST_ACCELERATOR_CHUNKS = 2**24, 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SortedGrad:
    """A table's gradient or update.

    Attributes:
        ids: The distinct ids, ascending, and then padding, which is the table's length.
        rows: A row for each id, in float32 or wider, with zeros for padding.
        runs: The unsummed entries, sorted by id, that add up to `rows`. None if only the summed
            rows are known.
        shape: The table's shape.
        dtype: The table's dtype.
    """

    ids: jax.Array
    rows: jax.Array
    runs: Runs | None
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    def with_rows(self, rows: jax.Array) -> "SortedGrad":
        """Returns a gradient with the same ids and other `rows`."""
        return dataclasses.replace(self, rows=rows, runs=None)

    def is_touched(self, ids: jax.Array, like: jax.Array) -> jax.Array:
        """Returns a mask with the shape of `like`, which is False in the rows whose id is padding.

        `like` has a row for each of `ids`. An id is padding if it equals the table's length.
        """
        return lax.broadcast_in_dim(ids < self.shape[0], like.shape, [0])

    def as_runs(self) -> Runs:
        """Returns the gradient as unsummed entries, sorted by id.

        If only the summed rows are known, each id gets a run of one entry, which is its summed row.
        """
        if self.runs is not None:
            return self.runs
        starts = lax.iota(np.int32, self.ids.size + 1)
        return Runs(starts, starts[:-1], starts[:-1], None, self.rows)


class Chunk(NamedTuple):
    """A slice of a `SortedGrad`'s ids and rows, starting at the index `first`.

    The slice may end with padding: ids equal to the table's length, with rows of zeros.
    """

    first: jax.Array
    ids: jax.Array
    rows: jax.Array


def chunk_size(grad: SortedGrad) -> int:
    """Returns the number of rows in a chunk on a CPU, which depends on shapes alone."""
    return max(1, min(grad.ids.size, _CHUNK_VALUES // max(1, math.prod(grad.shape[1:]))))


def for_chunks(grad: SortedGrad, body: Callable[[Chunk, Carry], Carry], carry: Carry) -> Carry:
    """Runs `carry = body(chunk, carry)` for each chunk of a gradient's rows, and returns `carry`.

    A CPU stops after the last chunk that holds a real id, so the padding at the end of `grad.ids`
    costs nothing. On an accelerator the number of chunks is fixed, because the host would have to
    wait for the device in each iteration of a loop whose length XLA does not know.
    """
    capacity, length = grad.ids.size, grad.shape[0]

    def loop(count: jax.Array | np.int32, size: int, runs: Runs | None, carry: Carry) -> Carry:
        def step(number: jax.Array, carry: Carry) -> Carry:
            first = jnp.asarray(number, np.int32) * size
            positions = first + lax.iota(np.int32, size)
            ids = grad.ids.at[positions].get(mode="fill", fill_value=length)
            if runs is None:
                return body(Chunk(first, ids, kernels.take(grad.rows, positions)), carry)
            return body(Chunk(first, ids, kernels.some_sums(grad.rows, runs, positions)), carry)

        return lax.fori_loop(np.int32(0), count, step, carry)

    def on_cpu(carry: Carry) -> Carry:
        size = chunk_size(grad)
        return loop(jnp.sum(grad.ids[::size] < length, dtype=np.int32), size, grad.runs, carry)

    def on_accelerator(carry: Carry) -> Carry:
        count = min(-(-grad.rows.size // _ACCELERATOR_CHUNK_VALUES), _MOST_ACCELERATOR_CHUNKS)
        if count <= 1:
            return body(Chunk(jnp.int32(0), grad.ids, grad.rows), carry)
        return loop(np.int32(count), -(-capacity // count), None, carry)

    carry = vary(carry, varying_axes(grad))
    return lax.platform_dependent(carry, cpu=on_cpu, default=on_accelerator)
