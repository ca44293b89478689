"""`subset`, which selects rows of a source by their numbers, by a mask or with a filter function.

Only the row numbers are stored. A subset of a source that is read in blocks reuses those blocks.
For example, with blocks of 100 rows, the subset `[5, 7, 250]` has two blocks: rows 5 and 7 of block
0, and row 50 of block 2.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxlayers.data.core.host_arrays import MIB
from jaxlayers.data.core.trees import Batch, Structure, to_numpy
from jaxlayers.data.order.versions import OrderVersion
from jaxlayers.data.sources.adapt import as_source
from jaxlayers.data.sources.loadable import Block, Loadable, View, name_of_rows
from jaxlayers.data.sources.ragged import columns_of
from jaxlayers.data.sources.source import Source, in_range

# The size of the batches that `subset` passes to the user's filter function: in bytes, or in rows
# if the size of a row is unknown.
_SHOWN_BYTES = 4 * MIB
_SHOWN_ROWS = 256


def subset(source: Any, rows: ArrayLike | Callable[[Batch], ArrayLike]) -> Source:
    """Returns some rows of a source, and copies none of them.

    Args:
        source: Anything that `DataLoader` takes.
        rows: Row numbers, a boolean mask with one entry for each row, or a function from a batch to
            such a mask. The function is run over the whole source during this call, a few MiB at a
            time. For a large source that is read in blocks, row numbers must be sorted. A mask of
            the integers 0 and 1 is refused, because it could also mean row numbers.

    Returns:
        A source with the rows in the order given.

    Examples:
        >>> import numpy as np
        >>> import jaxlayers as jl
        >>> jl.subset({"x": np.arange(6) * 10}, [4, 1])[:]
        {'x': array([40, 10])}
        >>> jl.subset({"x": np.arange(6) * 10}, lambda batch: batch["x"] > 25)[:]
        {'x': array([30, 40, 50])}
    """
    whole = as_source(source)
    # int32 halves the memory for the row numbers, and the cache misses in looking them up.
    dtype = np.int32 if len(whole) < 2**31 else np.int64
    if callable(rows):
        return _Subset(whole, np.concatenate([np.zeros(0, dtype), *_passing(whole, rows, dtype)]))
    part = _Subset(whole, _numbers(to_numpy(rows, "rows"), len(whole)).astype(dtype))
    if whole.in_blocks and not part.is_sorted:
        raise ValueError(
            "This source is too large to read row by row, so its subset keeps the stored order. "
            "Pass np.sort(rows) or a mask; the loader shuffles."
        )
    return part


def _numbers(rows: np.ndarray, length: int) -> np.ndarray:
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "biu"):
        raise TypeError(
            "rows must be a list of integers, a boolean mask or a function, but got "
            f"{rows.dtype.name}{list(rows.shape)}."
        )
    if rows.dtype == bool:
        if len(rows) != length:
            raise ValueError(
                f"The mask has {len(rows):,} entries but the source has {length:,} rows; give one "
                "for each."
            )
        return np.flatnonzero(rows)
    if len(rows) == length > 2 and rows.min() >= 0 and rows.max() <= 1:
        raise ValueError(
            f"rows has a 0 or a 1 for each of the source's {length:,} rows, like a mask, but its "
            f"dtype is {rows.dtype}, which means row numbers. For a mask, pass "
            "np.asarray(rows, bool). To repeat the first two rows, subtract len(source) from them."
        )
    return in_range(rows, length)


def _in_pieces(source: Loadable) -> Iterator[tuple[int, Batch]]:
    """Yields all rows in their stored order, as pairs of a number of rows and a batch."""
    if source.in_blocks:
        structure: Structure = jax.tree.structure(source.like)
        streams: dict = {}
        for block in source.blocks():
            # The rows are picked with an index array even if all are wanted. That makes a copy, so
            # the user's filter function cannot change the source's data.
            pick = np.arange(block.rows) if block.pick is None else block.pick()
            yield block.rows, structure.unflatten([leaf[pick] for leaf in block.read(streams)])
        return
    size = _SHOWN_ROWS if source.opaque else max(_SHOWN_BYTES // source.row_bytes, 1)
    for start in range(0, len(source), size):
        rows = np.arange(start, min(start + size, len(source)))
        if source.opaque:
            columns = columns_of(source.read_rows(rows), f"source[{start}:]")
            yield len(rows), jax.tree.map(lambda column: column[:], columns)
        else:
            yield len(rows), source.read(rows)


def _passing(source: Loadable, keep: Callable[[Batch], ArrayLike], dtype: type) -> list[np.ndarray]:
    """Returns the numbers of the rows for which `keep` is true, in one array for each batch."""
    found: list[np.ndarray] = []
    start = 0
    for rows, batch in _in_pieces(source):
        mask = to_numpy(keep(batch), "The mask")
        if mask.dtype != bool or mask.shape != (rows,):
            raise ValueError(
                f"subset's function got a batch of {rows:,} rows, so it must return bool[{rows}], "
                f"but it returned {mask.dtype.name}{list(mask.shape)}."
            )
        found.append((np.flatnonzero(mask) + start).astype(dtype))
        start += rows
    return found


def _taken(rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return rows.take(indices).astype(np.int64)


class _Subset(View):
    """The source that `subset` returns: the rows of `whole` whose numbers are in `rows`."""

    def __init__(self, whole: Loadable, rows: np.ndarray) -> None:
        super().__init__(whole, len(rows), partial(_taken, rows))
        self._rows = rows

    @cached_property
    def is_sorted(self) -> bool:
        return bool((self._rows[1:] >= self._rows[:-1]).all())

    @cached_property
    def like(self) -> Batch:
        # A PyTorch-style dataset (`opaque`) shows its shapes and dtypes only by giving a row. The
        # subset's own first row is read, because the dataset's first row may be a faulty row that
        # the user made this subset to leave out.
        if self.opaque and len(self):
            return jax.tree.map(lambda leaf: leaf[:0], self.read(np.zeros(1, np.int64)))
        return self._whole.like

    @cached_property
    def selection(self) -> str:
        return self._selection_within_whole(name_of_rows(self._rows))

    def earlier(self, version: OrderVersion) -> Loadable:
        return _Subset(self._whole.earlier(version), self._rows)

    def blocks(self) -> list[Block]:
        if not self.is_sorted or (self.opaque and not self.in_blocks):
            return super().blocks()
        blocks = self._whole.blocks()
        starts = np.cumsum([0, *(block.rows for block in blocks)], dtype=self._rows.dtype)
        parts = np.split(self._rows, np.searchsorted(self._rows, starts[1:-1]))
        return [
            block.select(len(rows), partial(np.subtract, rows, start, dtype=np.int64))
            for block, start, rows in zip(blocks, starts.tolist(), parts, strict=False)
            if len(rows)
        ]
