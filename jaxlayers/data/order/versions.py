"""The versions of the order, which let a state resume in the order that it was saved in."""

import enum


class OrderVersion(enum.IntEnum):
    """The versions of the order in which a loader reads rows. A new loader uses `CURRENT`.

    Earlier versions are kept so that old saved states resume with the same rows. `set_state` picks
    the version whose layout string equals the one in the state.
    """

    # In this version, the size of a block in bytes does not count strings, pandas indices or HDF5
    # array types. The sizes of the blocks decide the lanes and windows, and so the order.
    FIRST = 1
    # In this version, the size of a block in bytes counts all of its rows' data. The version also
    # supports mixes of several sources, and the loader's options `groups` and `partitions`.
    SECOND = 2
    # This version differs from `SECOND` in five ways:
    # - When shards or the loader's `partitions` divide a batch into slices, each source of a mix is
    #   spread evenly over those slices.
    # - A mix reads its small sources by row instead of in blocks.
    # - A memmap whose rows overlap, as from `sliding_window_view`, is read by row too.
    # - The loader's `groups` option fills batches with groups of rows that share a label. In a
    #   padded last batch, those groups have distinct labels.
    # - The state's layout string names the split or subset that is read.
    CURRENT = 3
