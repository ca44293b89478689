"""Finds out when shuffling in blocks will mix a sorted file poorly.

A batch draws on only one block of each lane. The file's metadata gives each block's least and
greatest value of a column, from which this module estimates how many blocks it takes to cover all
values. For example, if each of 100 blocks holds a single label that no other block holds, it takes
all 100, and a loader with 32 lanes warns that its batches will lack some labels.
"""

from collections import defaultdict
from collections.abc import Sequence

from jaxlayers.data.core.host_arrays import MIB
from jaxlayers.data.order.blocks import BlockOrder
from jaxlayers.data.sources.loadable import Block

# `poor_shuffle` reads the columns' least and greatest values from at most this many blocks, evenly
# spaced through the source. That is enough to tell whether the rows are sorted by a column.
_MOST_BLOCKS_SEEN = 512


def poor_shuffle(partitions: Sequence[tuple[list[Block], BlockOrder]]) -> str | None:
    """Returns a warning if the shuffle of a source in blocks will be poor, and otherwise None.

    It is poor if a row group is too large to hold, or if the rows are sorted by a column and too
    few blocks are open at once to cover its values. `partitions` has the blocks and the order of
    each partition, which is a range of the source's rows that is shuffled by itself.
    """
    for blocks, order in partitions:
        if len(order.longest_sequence) > 2:
            block = blocks[order.longest_sequence[0]]
            return (
                f"{block.file} has a row group too large to hold, so it is read from front to "
                f"back and shuffled only {block.rows:,} rows at a time. If its rows are "
                "sorted, write it again with a smaller row_group_size, or raise shuffle_memory."
            )
    blocks = [block for some, _ in partitions for block in some]
    lanes = sum(order.lane_count for _, order in partitions)
    if lanes == len(blocks):
        return None
    seen = blocks[:: -(-len(blocks) // _MOST_BLOCKS_SEEN)]
    columns = defaultdict(list)
    for block in seen:
        for name, ends in block.ranges().items():
            columns[name, type(ends[0])].append(ends)
    needs = {name: _lanes_needed(x) for (name, _), x in columns.items() if 2 * len(x) > len(seen)}
    needed, name = max(((min(x, len(blocks)), name) for name, x in needs.items()), default=(0, ""))
    if lanes >= needed:
        return None
    mib = -(-min(2 * needed, len(blocks)) * max(block.nbytes for block in blocks) // MIB)
    return (
        f"The rows are sorted by {name!r}, and a batch draws on only {lanes} of the "
        f"{len(blocks):,} blocks, so it will lack some of that column's values. To mix more, pass "
        f"shuffle_memory={mib} * 2**20, or write the rows again, shuffled or in smaller row groups."
    )


def _lanes_needed(ranges: list[tuple]) -> int:
    """Estimates how many blocks it takes to cover a column's whole range of values.

    `ranges` has the column's least and greatest value in each block.
    """
    lows, highs = zip(*ranges, strict=True)
    if max(lows) <= min(highs):  # All ranges overlap, so the column is not sorted.
        return 1
    ranks = {value: rank for rank, value in enumerate(sorted({*lows, *highs}))}
    widths = sum(max(ranks[high] - ranks[low], 1) for low, high in ranges)
    return len(ranks) * len(ranges) // widths
