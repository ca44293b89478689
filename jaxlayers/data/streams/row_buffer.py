"""A first-in, first-out store of pytree rows, shared by `RebatchingQueue` and `rebatch`.

Each leaf has a ring buffer, and all share one start and one count. For example, with room for 4
rows, pushing a, b and c, popping two, and pushing d and e leaves `[e, _, c, d]`, starting at c.
"""

import contextlib
import dataclasses
import warnings

import jax
import numpy as np

from jaxlayers.data.core import host_arrays, trees
from jaxlayers.data.core.trees import Batch, Leaf, Row, Structure, leaf_name


@dataclasses.dataclass(slots=True)
class Arrival:
    """Rows that have been converted to arrays, but not yet checked or copied into the buffer.

    Attributes:
        tree: The structure of a row.
        leaves: One array for each leaf of `tree`, with the rows along the first axis.
        rows: The number of rows.
        weak: The indices of the leaves that were made from Python numbers or lists. As with JAX's
            weak types, these leaves may be cast to the buffer's dtype.
    """

    tree: Structure
    leaves: list[np.ndarray]
    rows: int
    weak: list[int]


class RowBuffer:
    """A first-in, first-out store of rows, with a growing ring buffer for each leaf.

    It is not thread-safe.

    Rows go in through three steps. `open_example` or `open_batch` converts them to arrays, `admit`
    checks them against the first rows, and `push` copies some or all of them. Each method changes
    the count of rows last, so a call that Ctrl-C interrupts has no effect.
    """

    def __init__(self, example_like: Row = None) -> None:
        self.rows = 0
        self._start = 0
        # This is a placeholder until `example_like` or the first rows give the structure of a row.
        self._tree: Structure = jax.tree.structure(None)
        self._rings: list[np.ndarray] = []
        if example_like is not None:
            leaves, tree = trees.flatten(example_like)
            _refuse_empty(leaves, "example_like", example_like)
            _warn_of_listed_strings(example_like, "example_like")
            leaves = [x if isinstance(x, jax.ShapeDtypeStruct) else np.asarray(x) for x in leaves]
            self._rings = [np.empty((0, *x.shape), _stored(x.dtype)) for x in leaves]
            self._tree = tree

    def describe(self) -> str | None:
        """Returns a row's structure, dtypes and shapes, once they are known."""
        if not self._rings:
            return None
        return trees.describe(self._tree.unflatten(self._rings), "[]")

    def open_example(self, example: Row) -> Arrival:
        """Converts one row to arrays, without adding it to the buffer.

        A caller that guards the buffer with a lock can therefore call this outside the lock.
        """
        leaves, tree = trees.flatten(example)
        known = self._tree
        if tree != known and example is not None:
            # A None where the first row had a leaf is a missing value. Any other difference in
            # structure is left for `admit` to refuse.
            with contextlib.suppress(ValueError):
                found = known.flatten_up_to(tree.unflatten(leaves))
                if jax.tree_util.all_leaves([x for x in found if x is not None]):
                    leaves, tree = found, known
        _refuse_empty(leaves, "example", example)
        # A list of strings in a row is a pytree with a leaf for each string, though the user may
        # have meant one array. Only the first row (when `_rings` is empty) is checked for such a
        # list, because later rows must have the same structure.
        if not self._rings:
            _warn_of_listed_strings(example, "example")
        weak = []
        for slot, leaf in enumerate(leaves):
            if type(leaf) in (int, float):
                weak.append(slot)
            elif leaf is None:
                leaves[slot] = self._missing("example", slot, 1)[0]
        return Arrival(tree, [x[None] for x in trees.to_arrays(leaves, tree, "example")], 1, weak)

    def open_batch(self, batch: Batch) -> Arrival:
        """Converts a batch to arrays, without adding it to the buffer.

        A caller that guards the buffer with a lock can therefore call this outside the lock.
        """
        leaves, tree = trees.flatten(batch)
        weak = []
        if tree != self._tree or not leaves:
            rows = next((x.shape[0] for x in leaves if getattr(x, "shape", None)), None)
            leaves, tree = trees.flatten(batch, lambda node: _is_column(node, rows))
            _refuse_empty(leaves, "batch", batch)
            weak = [slot for slot, leaf in enumerate(leaves) if type(leaf) is list]
            for slot in weak:
                if tree == self._tree and leaves[slot] and all(map(trees.is_null, leaves[slot])):
                    leaves[slot] = self._missing("batch", slot, len(leaves[slot]))
        leaves = trees.to_arrays(leaves, tree, "batch")
        return Arrival(tree, leaves, trees.common_length(leaves, tree, "batch"), weak)

    def _missing(self, root: str, slot: int, rows: int) -> np.ndarray:
        """Returns `rows` rows of NaN, or NaT for times, to replace None in leaf number `slot`.

        It raises if the leaf's dtype has no such value. `root` starts the leaf's name in the error.
        """
        ring = self._rings[slot]
        nan = trees.missing(ring.dtype, leaf_name(root, self._tree, slot))
        return np.full((rows, *ring.shape[1:]), nan)

    def admit(self, block: Arrival) -> list[np.ndarray]:
        """Checks that new rows have the buffer's structure, shapes and dtypes, and returns them.

        The buffer takes its structure, shapes and dtypes from the constructor's `example_like`, or
        else from the first rows admitted. The result is the list of leaves to pass to `push`, with
        Python numbers cast to the buffer's dtypes.
        """
        if not self._rings:
            self._rings = [np.empty((0, *x.shape[1:]), _stored(x.dtype)) for x in block.leaves]
            self._tree = block.tree
        if block.tree != self._tree:
            raise ValueError(
                f"These rows have the structure {block.tree}, but {_FIXED_BY} has {self._tree}."
            )
        leaves = block.leaves.copy()
        for index, ring in enumerate(self._rings):
            leaf = leaves[index]
            if leaf.shape[1:] != ring.shape[1:]:
                raise ValueError(
                    f"{leaf_name('row', block.tree, index)} has shape {leaf.shape[1:]}, but "
                    f"{_FIXED_BY} has {ring.shape[1:]}. Pad rows to one shape; only a batch has a "
                    "row axis."
                )
            if leaf.dtype == ring.dtype or _stored(leaf.dtype) == ring.dtype:
                continue
            if index not in block.weak or not _holds(ring.dtype, leaf.ravel().tolist()):
                raise TypeError(
                    f"{leaf_name('row', block.tree, index)} has dtype {leaf.dtype}, but "
                    f"{_FIXED_BY} has {ring.dtype}. Cast it, or declare a wider dtype from the "
                    "start."
                )
            leaves[index] = leaf.astype(ring.dtype)
        return leaves

    def push(self, leaves: list[np.ndarray], start: int, rows: int, limit: int) -> None:
        """Appends the rows from `start` to `start + rows` of `leaves`, which `admit` returned.

        A buffer that is too small doubles in size, but not beyond `limit` rows. If that is still
        too small, it grows to exactly the size that is needed.
        """
        size = len(self._rings[0])
        if self.rows + rows > size:
            size = max(self.rows + rows, min(2 * size, limit))
            self._rings, self._start = self._oldest(self.rows, size), 0
        end = (self._start + self.rows) % size
        straight = min(rows, size - end)
        for slot, ring in enumerate(self._rings):
            leaf = leaves[slot]
            _copy(ring[end : end + straight], leaf[start : start + straight])
            if straight < rows:
                _copy(ring[: rows - straight], leaf[start + straight : start + rows])
        self.rows += rows

    def pop(self, rows: int) -> Batch:
        """Removes the oldest `rows` rows, and returns them in arrays of their own."""
        rings, size = self._rings, len(self._rings[0])
        if rows == size and not self._start:
            # The batch is exactly the whole buffer, so the buffer's arrays are handed out without a
            # copy and replaced. This is the usual case in `rebatch`.
            batch = self._tree.unflatten(rings)
            rings = [host_arrays.empty(ring.shape, ring.dtype) for ring in rings]
        else:
            batch = self._tree.unflatten(self._oldest(rows, rows))
        self._rings, self._start, self.rows = rings, (self._start + rows) % size, self.rows - rows
        return batch

    def _oldest(self, rows: int, size: int) -> list[np.ndarray]:
        """Copies the `rows` oldest rows of each leaf to the start of a new array of `size` rows."""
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


_PLAIN = "?bBhHiIlLqQefd"  # The `dtype.char` codes that Python's memoryview supports.
_FIXED_BY = "the first row (or example_like)"


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    """Copies into a contiguous `target`."""
    # NumPy releases the GIL to copy more than 500 elements. Below a MiB, getting the GIL back from
    # another thread takes longer than the copy. So such arrays are copied through a memoryview
    # (`.data`), which keeps the GIL.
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


def _refuse_empty(leaves: list[Leaf], name: str, pytree: Batch) -> None:
    if not leaves:
        raise ValueError(f"{name} must hold at least one array, got {pytree!r}.")


def _warn_of_listed_strings(row: Row, root: str) -> None:
    leaves, tree = trees.flatten(row, lambda node: type(node) is list and trees.holds_text(node))
    if slots := [slot for slot, leaf in enumerate(leaves) if type(leaf) is list]:
        warnings.warn(
            f"{leaf_name(root, tree, slots[0])} is a list of strings. In one row a list is a "
            "pytree, so a batch will have a list of arrays there, one for each place in the list. "
            "Pass np.array(strings) to get one array with a row for each example, or a tuple to "
            "keep the places apart.",
            stacklevel=4,
        )


def _is_column(node: Batch, rows: int | None) -> bool:
    """Whether `node` is a list with one value for each row, as opposed to a pytree of arrays."""
    if type(node) is not list:
        return False
    value: Leaf = node
    while type(value) is list:
        value = next((x for x in value if not trees.is_null(x)), None)
    return rows in (None, len(node)) if value is None else np.isscalar(value)


def _stored(dtype: np.dtype) -> np.dtype:
    """Returns the dtype in which values of `dtype` are kept."""
    # Strings are stored as objects, because a fixed-width dtype taken from the first row would cut
    # off longer strings in later rows.
    return np.dtype(object) if dtype.kind in "SUT" else host_arrays.native(dtype)


def _holds(dtype: np.dtype, values: list[Leaf]) -> bool:
    """Whether all values are Python numbers within the range of `dtype`. Floats may be rounded."""
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return all(type(x) is int and low <= x <= high for x in values)
    if jax.dtypes.issubdtype(dtype, np.inexact):
        top = float(jax.dtypes.finfo(dtype).max)
        return all(type(x) in (int, float) and not top < abs(x) < np.inf for x in values)
    return dtype.kind == "O"
