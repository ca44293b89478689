"""The order of an epoch over a source that is too large for memory and is read in blocks.

The blocks are dealt into a few lanes, each a stretch of the source. All lanes advance together, at
speeds in proportion to their sizes, and only one block of each is open at a time. The shuffle has
three levels: a lane takes its blocks in a random order, a block gives short runs of its rows in a
random order, and a window of a few MiB takes its share from every lane and permutes the rows. So
every window holds each stretch of the source in its true proportion.

Saved states stand for this order, so neither it nor the constants below may ever change.
"""

import bisect
import dataclasses
import itertools
import warnings
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from jaxlayers.data.permutation import apportion, draw, make_key, permutation
from jaxlayers.data.source import MIB, Block, Source
from jaxlayers.data.threads import Threads

if TYPE_CHECKING:
    from jaxlayers.data.block_reader import BlockReader

# The memory for the lanes' open blocks.
_OPEN_BYTES = 128 * MIB
# Each lane costs a slice for each column of each window.
_MOST_LANES = 32
_MOST_PARTS = 256
_WINDOW_BYTES = 8 * MIB
_MOST_WINDOW_ROWS = 1 << 16
# A window draws on at least this many runs, so that few rows of a batch were stored side by side.
_RUNS_IN_WINDOW = 1024


@dataclasses.dataclass
class Lane:
    """Blocks in the order in which an epoch takes them."""

    blocks: list[Block]

    def __post_init__(self) -> None:
        self.edges = list(itertools.accumulate((block.rows for block in self.blocks), initial=0))

    def between(self, start: int, stop: int) -> Iterator[tuple[int, slice]]:
        """Yields each block that holds some of these rows of the lane, and where it holds them."""
        while start < stop:
            index = bisect.bisect_right(self.edges, start) - 1
            first, end = self.edges[index], min(self.edges[index + 1], stop)
            yield index, slice(start - first, end - first)
            start = end


class BlockOrder:
    """Lays out the lanes and windows of each epoch."""

    def __init__(
        self, source: Source, seed: int, shuffle: bool, weights: np.ndarray | None
    ) -> None:
        self.source = source
        self.seed = seed
        self.shuffle = shuffle
        self._weights = weights
        self._blocks = source.blocks()
        self.row_bytes = max(sum(block.nbytes for block in self._blocks) // len(source), 1)
        self.window_rows = min(max(_WINDOW_BYTES // self.row_bytes, 1), _MOST_WINDOW_ROWS)
        self.run_rows = max(self.window_rows // _RUNS_IN_WINDOW, 1)
        lanes = _deal(self._blocks)
        shape = [[[block.rows for block in chain] for chain in lane] for lane in lanes]
        self.layout = f"blocks-{make_key(self.window_rows, str(shape)):016x}"
        longest = max((chain for lane in lanes for chain in lane), key=len)
        if shuffle and len(longest) > 2:
            warnings.warn(
                f"{longest[0].file} has a row group too large to hold, so it is read from front to "
                f"back and shuffled only {longest[0].rows:,} rows at a time. If its rows are "
                "sorted, write it again with a smaller row_group_size.",
                stacklevel=3,
            )

    def lanes(self, epoch: int) -> list[Lane]:
        """Returns the lanes of an epoch, which together hold `len(source)` rows."""
        if not self.shuffle:
            return [Lane(self._blocks)]
        lanes = []
        blocks = self._blocks if self._weights is None else self._drawn(epoch, self._weights)
        for index, chains in enumerate(_deal(blocks)):
            order = permutation(make_key(self.seed, "lane", epoch, index), len(chains))
            lanes.append(Lane([block for chain in order for block in chains[chain]]))
        return lanes

    def _drawn(self, epoch: int, weights: np.ndarray) -> list[Block]:
        """Gives each block its share of the epoch's draws, as blocks no larger than itself."""
        by_block = np.split(weights, np.cumsum([block.rows for block in self._blocks])[:-1])
        # A running sum adds in one order, whereas that of `sum` depends on the NumPy build.
        ends = np.cumsum([np.cumsum(each)[-1] for each in by_block])
        # Rounding at a random offset gives every block its due on average, however small that is.
        offset = make_key(self.seed, "offset", epoch) % MIB / MIB
        counts = np.diff(np.floor(ends / ends[-1] * len(weights) + offset), prepend=0).astype(int)
        blocks = []
        for index, (block, count) in enumerate(zip(self._blocks, counts.tolist(), strict=True)):
            key = make_key(self.seed, "draws", epoch, index)
            for start in range(0, count, block.rows):
                stop = min(start + block.rows, count)
                pick = partial(_draw_rows, key, by_block[index], start, stop)
                blocks.append(block.select(stop - start, pick))
        return blocks

    def reader(self, threads: Threads, workers: int) -> "BlockReader":
        """Returns a reader for one run."""
        from jaxlayers.data.block_reader import BlockReader

        return BlockReader(self, threads, workers)


def _draw_rows(key: int, weights: np.ndarray, start: int, stop: int) -> np.ndarray:
    return draw(key, np.cumsum(weights), start, stop)


def _deal(blocks: list[Block]) -> list[list[list[Block]]]:
    """Returns lanes of chains, a chain being blocks that must be read one after the other."""
    chains: list[list[Block]] = []
    for block in blocks:
        previous = chains[-1][-1] if chains else None
        if (
            previous
            and block.continues
            and (previous.part, previous.file) == (block.part, block.file)
        ):
            chains[-1].append(block)
        else:
            chains.append([block])

    def largest(chains: list[list[Block]]) -> int:
        return max(block.nbytes for chain in chains for block in chain)

    # A file or a part that has lanes to itself keeps its exact share of every window.
    groups = [chains]
    for key, most, memory in (
        (lambda chain: chain[0].part, _MOST_PARTS, 3 * _OPEN_BYTES),
        (lambda chain: (chain[0].part, chain[0].file), _MOST_LANES, _OPEN_BYTES),
    ):
        finer = [list(group) for _, group in itertools.groupby(chains, key)]
        if len(finer) <= 2 or (len(finer) <= most and sum(map(largest, finer)) <= memory):
            groups = finer

    wanted = min(max(_OPEN_BYTES // max(largest(chains), 1), 2), _MOST_LANES)
    spare = apportion(max(wanted - len(groups), 0), [len(group) for group in groups])
    lanes = []
    for group, extra in zip(groups, spare, strict=True):
        count = min(1 + extra, len(group))
        edges = [len(group) * lane // count for lane in range(count + 1)]
        lanes += [group[start:stop] for start, stop in itertools.pairwise(edges)]
    return lanes
