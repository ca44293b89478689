"""`Source`, the public base class for anything that a loader can read rows from."""

import abc
import operator
from collections.abc import Callable, Sequence
from functools import wraps

import jax
import numpy as np

from jaxlayers.data.core import checks, trees
from jaxlayers.data.core.trees import Batch, describe


def in_range(rows: np.ndarray, length: int) -> np.ndarray:
    """Returns row numbers as int64, with the negative ones counted from the end."""
    outside = rows[(rows < -length) | (rows >= length)]
    if outside.size:
        raise IndexError(f"Row {outside[0]} is out of range for {length:,} rows.")
    return rows.astype(np.int64) % max(length, 1)


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("jaxlayers.")


def _checked(read: Callable[["Source", np.ndarray], Batch]) -> Callable[..., Batch]:
    """Wraps a user's `read` to convert its result to arrays, and to check the number of rows."""

    @wraps(read)
    def checked(self: "Source", rows: np.ndarray) -> Batch:
        name = f"{type(self).__name__}.read"
        batch = checks.call(name, read, self, rows)
        leaves, structure = trees.flatten(batch, trees.is_list_of_values, f"{name}(rows)")
        leaves = trees.to_arrays(leaves, structure, f"{name}(rows)")
        for leaf in leaves:
            if leaf.shape[:1] != (len(rows),):
                raise ValueError(
                    f"{name} was asked for {len(rows):,} rows but gave a leaf of shape "
                    f"{leaf.shape}; it must give each row. Choose rows with subset."
                )
        return structure.unflatten(leaves)

    return checked


class Source(abc.ABC):
    """A fixed number of rows that a `DataLoader` can read in any order.

    `split`, `subset`, `concatenate`, `mix` and the file readers return a `Source`, which can be
    pickled. Indexing it with an integer gives a row, and with a slice or an array a batch.

    Subclass `Source` if your storage reads many rows faster than one at a time. Define `__len__`
    and `read`, and use any other attribute names freely. The loader calls `read` from several
    threads at once, and may ask for the rows of several batches in one call.

    Examples:
        >>> import jaxlayers as jl
        >>> class Squares(jl.Source):
        ...     def __len__(self):
        ...         return 10**9
        ...     def read(self, rows):
        ...         return {"x": rows.copy(), "y": rows**2}
        >>> jl.DataLoader(Squares(), 3, shuffle=False).peek()
        {'x': array([0, 1, 2]), 'y': array([0, 1, 4])}
    """

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if "read" in vars(cls) and not _is_ours(cls):
            cls.read = _checked(cls.read)  # type: ignore[method-assign]

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, rows: np.ndarray) -> Batch:
        """Returns a batch of the given rows.

        Args:
            rows: An int64 array of row numbers from 0 to `len(self) - 1`. They come in any order,
                and may repeat.

        Returns:
            A pytree of arrays, or a table, with `len(rows)` rows in that order. The loader hands
            the arrays on without a copy, so the source must not write to them later.
        """

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> Batch:
        if isinstance(index, slice):
            return self.read(np.arange(*index.indices(len(self))))
        rows = np.asarray(index)
        if rows.ndim > 1 or (rows.size and rows.dtype.kind not in "iu"):
            raise TypeError(f"Expected an integer, a slice or a list of integers, got {index!r}.")
        batch = self.read(in_range(rows.reshape(-1), len(self)))
        return batch if rows.ndim else jax.tree.map(operator.itemgetter(0), batch)

    def __repr__(self) -> str:
        return f"<{len(self):,} rows of {describe(self[:1])}>"
