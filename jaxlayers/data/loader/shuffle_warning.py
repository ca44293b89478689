"""Whether an order in blocks leaves rows too close to those that they were stored with."""

from collections import defaultdict
from collections.abc import Sequence

from jaxlayers.data.core.host_arrays import MIB
from jaxlayers.data.order.blocks import BlockOrder
from jaxlayers.data.sources.loadable import Block

# The metadata of this many blocks is enough to see a sorted column.
_MOST_BLOCKS_SEEN = 512


def poor_shuffle(stretches: Sequence[tuple[list[Block], BlockOrder]]) -> str | None:
    """Returns a warning, if one is due, for shuffles that all give rows to every batch."""
    for blocks, order in stretches:
        if len(order.longest_chain) > 2:
            block = blocks[order.longest_chain[0]]
            return (
                f"{block.file} has a row group too large to hold, so it is read from front to "
                f"back and shuffled only {block.rows:,} rows at a time. If its rows are "
                "sorted, write it again with a smaller row_group_size, or raise shuffle_memory."
            )
    blocks = [block for some, _ in stretches for block in some]
    lanes = sum(order.lane_count for _, order in stretches)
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
    """Returns how many blocks of the usual range it takes to span the whole column."""
    lows, highs = zip(*ranges, strict=True)
    if max(lows) <= min(highs):  # Every block holds some one value.
        return 1
    ranks = {value: rank for rank, value in enumerate(sorted({*lows, *highs}))}
    widths = sum(max(ranks[high] - ranks[low], 1) for low, high in ranges)
    return len(ranks) * len(ranges) // widths
