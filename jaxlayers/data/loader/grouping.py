"""Reads a source in runs of rows that share a label."""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from jaxlayers.data.core import checks, trees
from jaxlayers.data.core.threads import Threads
from jaxlayers.data.loader.readers import Reader, Route, RowReader
from jaxlayers.data.order.groups import GroupOrder
from jaxlayers.data.sources.source import Source


class GroupRoute(Route):
    """A source with a `GroupOrder`. It checks the loader's arguments for that."""

    def __init__(
        self,
        source: Source,
        groups: ArrayLike | None,
        size: int | None,
        batch_size: int,
        last_batch: str,
        seed: int,
        shuffle: bool,
    ) -> None:
        if groups is None or size is None:
            raise ValueError("groups and group_size go together; pass both, or neither.")
        self._size = size = checks.integer("group_size", size, 1)
        if batch_size % size:
            raise ValueError(f"batch_size={batch_size} must be a multiple of group_size={size}.")
        if last_batch == "keep":
            raise ValueError(
                "With groups, every label leaves rows that fill no run, so no one short batch can "
                "keep them; use last_batch='pad' or 'drop'."
            )
        if source.in_blocks:
            raise ValueError(
                "groups draws rows from all over the source, and this one is too large to read row "
                "by row. Read fewer columns, or store it as memmaps or as a dataset of files."
            )
        self.source = source
        self._fill = last_batch == "pad"
        self._names, labels = np.unique(_labels(groups, len(source)), return_inverse=True)
        self.groups = GroupOrder(labels, size, batch_size // size, self._fill, seed, shuffle)
        self.layout = self.groups.layout
        if self.groups.rows < batch_size and not self._fill:
            raise ValueError(
                f"The labels fill {self.groups.rows // size} runs of group_size={size}, but a "
                f"batch needs {batch_size // size}; use last_batch='pad', or smaller runs."
            )

    def for_layout(self, layout: str | None) -> Route:
        """Returns this route, whose order does not depend on how the source is stored."""
        return self

    def warn_of_a_poor_shuffle(self) -> None:
        """Tells the caller of `DataLoader` of labels that no epoch will hold."""
        small = self._names[self.groups.counts < self._size].tolist()
        if small and not self._fill:
            warnings.warn(
                f"{len(small):,} labels, such as {small[0]!r}, have fewer than group_size="
                f"{self._size} rows and are never drawn. Use last_batch='pad', which repeats their "
                "rows, or leave them out with subset.",
                stacklevel=3,
            )

    def reader(self, threads: Threads, workers: int, as_rows: bool = False) -> Reader:
        """Returns a reader for one run."""
        return RowReader(self.source, self.groups, as_rows)


def _labels(groups: ArrayLike, rows: int) -> np.ndarray:
    labels = trees.to_numpy(groups, "groups")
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
