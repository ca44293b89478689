"""Changes the size of an iterable's batches, with no threads."""

from collections.abc import Iterable, Iterator
from typing import Any

from jaxlayers.data import checks
from jaxlayers.data.checks import LastBatch
from jaxlayers.data.row_buffer import Block, RowBuffer, with_mask


def rebatch(
    iterable: Iterable[Any], batch_size: int, *, last_batch: LastBatch = "keep"
) -> Iterator[Any]:
    """Regroups batches of any sizes into batches of one size.

    It reads no further ahead than the next batch needs. If `iterable` raises, the rows before the
    exception come out first.

    Args:
        iterable: Pytrees of arrays, split along axis 0. The first row fixes structure, shapes and
            dtypes.
        batch_size: The number of rows in each result.
        last_batch: What becomes of the rows left at the end. `"keep"`: a short batch. `"drop"`:
            nothing. `"pad"`: they are repeated to a full batch, and every batch comes as
            `(batch, mask)`, with the mask false on the padding.

    Returns:
        An iterator of NumPy pytrees, which share no memory with the input.

    Examples:
        >>> import numpy as np
        >>> import jaxlayers as jl
        >>> print(*jl.rebatch([np.arange(5), np.arange(5, 7)], 3))
        [0 1 2] [3 4 5] [6]
    """
    checks.last_batch(last_batch)
    return _regroup(iter(iterable), checks.integer("batch_size", batch_size, 1), last_batch)


def _regroup(batches: Iterator[Any], size: int, last_batch: LastBatch) -> Iterator[Any]:
    buffer = RowBuffer()

    def flush() -> Iterator[Any]:
        rows = buffer.rows
        if rows == size or (rows and last_batch != "drop"):
            batch = buffer.pop(rows)
            yield with_mask(batch, rows, size) if last_batch == "pad" else batch

    try:
        for block in map(Block.of_batch, batches):
            leaves = buffer.admit(block) if block.rows else []
            done = 0
            while done < block.rows:
                rows = min(block.rows - done, size - buffer.rows)
                buffer.push(leaves, done, rows, size)
                done += rows
                if buffer.rows == size:
                    yield from flush()
    except Exception:
        yield from flush()
        raise
    yield from flush()
