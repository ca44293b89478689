"""A source cut into the stretches that have an order each, and the memory that they get for it."""

import bisect
import itertools
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from jaxlayers.data.core.trees import Batch, Row
from jaxlayers.data.order.blocks import Budget
from jaxlayers.data.order.partitions import edges
from jaxlayers.data.sources.mix import Mix
from jaxlayers.data.sources.source import Block, Source


def cut(source: Source, budget: Budget) -> list[Source]:
    """Returns a stretch for each partition. That of a mix is a mix of its sources' stretches."""
    count = budget.partitions
    if len(source) < count:
        raise ValueError(
            f"partitions={count} needs at least as many rows, in each source of a mix too, but "
            f"got {source!r}."
        )
    spans = list(itertools.starmap(range, itertools.pairwise(edges(len(source), count))))
    if isinstance(source, Mix):
        parts = [
            cut(part, budget) if share else [part] * count
            for part, share in zip(source.parts, source.shares, strict=True)
        ]
        return [_MixOf(source, [x[i] for x in parts], len(span)) for i, span in enumerate(spans)]
    blocks = source.blocks() if source.in_blocks else []
    starts = list(itertools.accumulate((block.rows for block in blocks), initial=0))
    return [Stretch(source, span, list(_within(span, blocks, starts)), budget) for span in spans]


def _within(span: range, blocks: list[Block], starts: list[int]) -> Iterator[Block]:
    low, high = bisect.bisect(starts, span.start) - 1, bisect.bisect_left(starts, span.stop)
    for block, start in zip(blocks[low:high], starts[low:high], strict=False):
        first, end = max(span.start - start, 0), min(span.stop - start, block.rows)
        whole = end - first == block.rows
        yield block if whole else block.select(end - first, partial(np.arange, first, end))


def in_blocks(source: Source) -> Iterator["Stretch"]:
    """Yields a stretch, or those that it mixes, if they are read in blocks."""
    if isinstance(source, Mix):
        for part in source.parts:
            yield from in_blocks(part)
    elif isinstance(source, Stretch) and source.in_blocks:
        yield source


class Stretch(Source):
    """Consecutive rows of a source, which are read as the whole would be: in blocks or by row."""

    def __init__(self, whole: Source, span: range, blocks: list[Block], budget: Budget) -> None:
        self._whole = whole
        self._span = span
        self._blocks = blocks
        self.budget = budget
        self.opaque = whole.opaque
        self.block_bytes = whole.block_bytes

    def __len__(self) -> int:
        return len(self._span)

    @property
    def runs_user_code(self) -> bool:
        """Whether the whole does."""
        return self._whole.runs_user_code

    @cached_property
    def like(self) -> Batch:
        """A batch of no rows."""
        return self._whole.like

    def read(self, rows: np.ndarray) -> Batch:
        """Returns these rows of the stretch."""
        return self._whole.read(rows + self._span.start)

    def read_rows(self, rows: np.ndarray) -> list[Row]:
        """As `read`, but as a list."""
        return self._whole.read_rows(rows + self._span.start)

    def blocks(self) -> list[Block]:
        """Returns the blocks of the whole that hold its rows, cut at its ends."""
        return self._blocks


class _MixOf(Mix):
    def __init__(self, whole: Mix, parts: list[Source], length: int) -> None:
        super().__init__(parts, whole.shares, whole._labels, length)
