"""The versions of the order, which let a state resume in the order that it was saved in."""

import enum


class OrderVersion(enum.IntEnum):
    """A new loader uses `CURRENT`. `set_state` picks the version whose layout the state names."""

    # Leaves strings, pandas indices and HDF5 array types out of the size of a block.
    FIRST = 1
    # Counts all of a row's data in the size of a block, and supports mixes, groups and partitions.
    SECOND = 2
    # Spreads a mix's sources over shards and partitions, and reads its small sources by row. Reads
    # overlapping windows of a memmap by row. Gives the padded last batch of groups distinct labels.
    # Names the rows of a split or a subset in the layout.
    CURRENT = 3
