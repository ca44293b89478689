"""A first-in, first-out store of pytree rows, shared by `RebatchingQueue` and `rebatch`."""

from typing import NamedTuple

import jax
import numpy as np

from jaxlayers.data.core import host_arrays, trees
from jaxlayers.data.core.trees import Batch, Leaf, Row, Structure, leaf_name


class Arrival(NamedTuple):
    """Rows on their way in, not yet copied.

    Attributes:
        tree: The structure of a row.
        leaves: Its arrays, with the rows along the first axis.
        rows: Their common length.
        weak: The numbers of the leaves that were Python scalars, which have no dtype of their own.
    """

    tree: Structure
    leaves: list[np.ndarray]
    rows: int
    weak: tuple[int, ...] = ()

    @classmethod
    def of_example(cls, example: Row) -> "Arrival":
        """Returns one row."""
        leaves, tree = _flatten(example, "example")
        weak = tuple(i for i, leaf in enumerate(leaves) if type(leaf) in (int, float))
        return cls(tree, [x[None] for x in trees.to_arrays(leaves, tree, "example")], 1, weak)

    @classmethod
    def of_batch(cls, batch: Batch) -> "Arrival":
        """Returns the rows along the first axis of `batch`."""
        leaves, tree = _flatten(batch, "batch")
        for leaf in leaves:
            if type(leaf) is not np.ndarray:
                if not all(getattr(x, "shape", None) for x in leaves):
                    leaves, tree = trees.flatten(batch, trees.is_list_of_values)
                leaves = trees.to_arrays(leaves, tree, "batch")
                break
        return cls(tree, leaves, trees.common_length(leaves, tree, "batch"))


class RowBuffer:
    """A ring of rows for each leaf, which grows as it fills. It is not thread-safe.

    Each method changes the count of rows last, so one that is interrupted has done nothing.
    """

    def __init__(self, example_like: Row = None) -> None:
        self.rows = 0
        self._start = 0
        self._tree: Structure = None
        self._rings: list[np.ndarray] = []
        if example_like is not None:
            leaves, tree = _flatten(example_like, "example_like")
            leaves = [x if isinstance(x, jax.ShapeDtypeStruct) else np.asarray(x) for x in leaves]
            self._rings = [np.empty((0, *x.shape), _stored(x.dtype)) for x in leaves]
            self._tree = tree

    def describe(self) -> str | None:
        """Returns a row's structure, dtypes and shapes, once they are known."""
        if self._tree is None:
            return None
        return trees.describe(self._tree.unflatten(self._rings), "[]")

    def admit(self, block: Arrival) -> list[np.ndarray]:
        """Returns the block's leaves, checked against the first rows ever admitted."""
        if self._tree is None:
            self._rings = [np.empty((0, *x.shape[1:]), _stored(x.dtype)) for x in block.leaves]
            self._tree = block.tree
        if block.tree != self._tree:
            raise ValueError(
                f"These rows have the structure {block.tree}, but {_FIXED_BY} has {self._tree}."
            )
        leaves = list(block.leaves)
        for index, (leaf, ring) in enumerate(zip(leaves, self._rings, strict=True)):
            if leaf.shape[1:] != ring.shape[1:]:
                raise ValueError(
                    f"{leaf_name('row', block.tree, index)} has shape {leaf.shape[1:]}, but "
                    f"{_FIXED_BY} has {ring.shape[1:]}. Pad rows to one shape; only a batch has a "
                    "row axis."
                )
            if _stored(leaf.dtype) == ring.dtype:
                continue
            if index not in block.weak or not _holds(ring.dtype, leaf.item()):
                raise TypeError(
                    f"{leaf_name('row', block.tree, index)} has dtype {leaf.dtype}, but "
                    f"{_FIXED_BY} has {ring.dtype}. Cast it, or declare a wider dtype from the "
                    "start."
                )
            leaves[index] = leaf.astype(ring.dtype)
        return leaves

    def push(self, leaves: list[np.ndarray], start: int, rows: int, limit: int) -> None:
        """Copies in `rows` admitted rows from `start` on, growing no further than `limit`."""
        size = len(self._rings[0])
        if self.rows + rows > size:
            size = max(self.rows + rows, min(2 * size, limit))
            self._rings, self._start = self._oldest(self.rows, size), 0
        end = (self._start + self.rows) % size
        straight = min(rows, size - end)
        for ring, leaf in zip(self._rings, leaves, strict=True):
            _copy(ring[end : end + straight], leaf[start : start + straight])
            if straight < rows:
                _copy(ring[: rows - straight], leaf[start + straight : start + rows])
        self.rows += rows

    def pop(self, rows: int) -> Batch:
        """Removes the oldest `rows` rows, and returns them in arrays of their own."""
        batch = self._tree.unflatten(self._oldest(rows, rows))
        self._start, self.rows = (self._start + rows) % len(self._rings[0]), self.rows - rows
        return batch

    def _oldest(self, rows: int, size: int) -> list[np.ndarray]:
        """Returns new arrays of `size` rows that begin with the oldest `rows`."""
        start = self._start
        straight = min(rows, len(self._rings[0]) - start)
        copies = []
        for ring in self._rings:
            copy = host_arrays.empty((size, *ring.shape[1:]), ring.dtype)
            _copy(copy[:straight], ring[start : start + straight])
            if straight < rows:
                _copy(copy[straight:rows], ring[: rows - straight])
            copies.append(copy)
        return copies


_PLAIN = "?bBhHiIlLqQefd"  # The dtypes that a memoryview can describe.
_FIXED_BY = "the first row (or example_like)"


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    """Copies into a contiguous `target`."""
    # NumPy lets go of the GIL to copy more than 500 elements. Below a MiB, winning it back from
    # another thread takes longer than the copy, so a memoryview, which holds on to it, is faster.
    if (
        source.size > 500
        and source.nbytes < 2**20
        and source.dtype == target.dtype
        and source.dtype.char in _PLAIN
        and source.flags.c_contiguous
    ):
        target.data.cast("B")[:] = source.data.cast("B")
    else:
        target[...] = source


def _flatten(pytree: Batch, name: str) -> tuple[list[Leaf], Structure]:
    leaves, tree = trees.flatten(pytree)
    if not leaves:
        raise ValueError(f"{name} must hold at least one array, got {pytree!r}.")
    return leaves, tree


def _stored(dtype: np.dtype) -> np.dtype:
    """Returns the dtype in which values of `dtype` are kept."""
    if dtype.kind in "SUT":
        # A fixed width would cut off a string that is longer than the first.
        return np.dtype(object)
    # JAX refuses big-endian arrays.
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _holds(dtype: np.dtype, number: float) -> bool:
    """Whether a Python number fits `dtype`, but for a float's rounding."""
    if dtype.kind in "iu":
        return isinstance(number, int) and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    if jax.dtypes.issubdtype(dtype, np.inexact):
        return not float(jax.dtypes.finfo(dtype).max) < abs(number) < np.inf
    return dtype.kind == "O"
