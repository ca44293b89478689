"""The versions of the order, which let a state resume in the order that it was saved in."""

import enum


class OrderVersion(enum.IntEnum):
    """A new loader uses `CURRENT`. `set_state` picks the version whose layout the state names."""

    # In this version, the size of a block in bytes does not count strings, pandas indices or HDF5
    # array types. The sizes of the blocks decide the lanes and windows, and so the order.
    FIRST = 1
    # In this version, the size of a block in bytes counts all of its rows' data. The version also
    # supports mixes, groups and partitions.
    SECOND = 2
    # This version differs from `SECOND` in five ways. The sources of a mix are spread evenly over
    # shards and partitions. A mix reads its small sources by row instead of in blocks. A memmap
    # that is viewed as overlapping sliding windows is read by row too. With `groups`, the padded
    # last batch has distinct labels. And the state's layout string names the split or subset that
    # is read.
    CURRENT = 3
