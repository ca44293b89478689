"""Checks the loader's arguments `groups` and `group_size`, and makes their order."""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from jaxlayers.data.core import checks, tables, trees
from jaxlayers.data.order.groups import GroupOrder
from jaxlayers.data.sources.loadable import Loadable


def group_order(
    source: Loadable,
    groups: ArrayLike | None,
    size: int | None,
    batch_size: int,
    last_batch: str,
    seed: int,
    shuffle: bool,
) -> GroupOrder:
    """Checks the loader's `groups` and `group_size`, and returns the order that they ask for.

    `groups` has a label for each row, and each batch is made of groups of `size` rows that share a
    label. Warns if some labels have too few rows to fill a group, so that their rows would never be
    used.
    """
    if groups is None or size is None:
        raise ValueError("groups and group_size go together; pass both, or neither.")
    size = checks.integer("group_size", size, 1)
    if batch_size % size:
        raise ValueError(f"batch_size={batch_size} must be a multiple of group_size={size}.")
    if last_batch == "keep":
        raise ValueError(
            "With groups, every label leaves rows that fill no group, so no one short batch can "
            "keep them; use last_batch='pad' or 'drop'."
        )
    if source.in_blocks:
        raise ValueError(
            "groups draws rows from all over the source, and this one is too large to read row "
            "by row. Read fewer columns, or store it as memmaps or as a dataset of files."
        )
    fill = last_batch == "pad"
    names, labels = np.unique(_labels(groups, len(source)), return_inverse=True)
    order = GroupOrder(labels, size, batch_size // size, fill, seed, shuffle)
    if order.rows < batch_size and not fill:
        raise ValueError(
            f"The labels fill {order.rows // size} groups of group_size={size}, but a batch needs "
            f"{batch_size // size}; use last_batch='pad', or smaller groups."
        )
    if not fill and (small := names[order.counts < size].tolist()):
        warnings.warn(
            f"{len(small):,} labels, such as {small[0]!r}, have fewer than group_size={size} rows "
            "and are never drawn. Use last_batch='pad', which repeats their rows, or leave them "
            "out with subset.",
            stacklevel=3,
        )
    return order


def _labels(groups: ArrayLike, rows: int) -> np.ndarray:
    # `trees.to_numpy` refuses nulls among the integers or strings of a pandas, polars or Arrow
    # column. `np.asarray` keeps them, so that the check for missing labels below can name the row.
    labels = np.asarray(groups) if tables.is_column(groups) else trees.to_numpy(groups, "groups")
    if labels.shape != (rows,):
        raise ValueError(
            f"groups has shape {labels.shape} but the source has {rows:,} rows; give one label a "
            "row, such as the column source['label']."
        )
    if labels.dtype.hasobject:
        missing = np.array([trees.is_null(label) or label != label for label in labels])
    else:
        missing = labels != labels
    if missing.any():
        raise ValueError(
            f"groups[{missing.argmax()}] is missing; give it a label, or leave it out with subset."
        )
    return labels
