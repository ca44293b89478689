"""A `collate` that pads rows of varying length."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxlayers.data.core import checks
from jaxlayers.data.core.padding import Padding, PadValue
from jaxlayers.data.core.row_lists import (
    by_name,
    end_to_end,
    is_sequence,
    refuse_scalars,
    without_padding,
)
from jaxlayers.data.core.trees import Row
from jaxlayers.data.sources.items import stack


def pad_to(
    max_lengths: int | Mapping[str, int], *, pad_value: PadValue = 0, truncate: bool = False
) -> Callable[[Sequence[Row]], dict[str, np.ndarray]]:
    """Returns a `collate` for `DataLoader` that pads the first axis of leaves to a fixed length.

    For each padded leaf, the batch gains a leaf `<name>_length` with the rows' true lengths, as it
    does for the list columns of `from_parquet`. Other leaves are stacked. A row is a dict, whose
    nested keys are joined with dots, or a single array, which gets the name `"values"`.

    Only the first axis may vary, up to a length of 16,777,216. If a row already has a
    `<name>_length`, the leaf `<name>` is first cut to that length. An empty Python list has no
    dtype or further axes, so use arrays if a leaf may be empty in all rows of a batch. These rules
    hold for `pack` too.

    Args:
        max_lengths: A dict with the length of each leaf to pad, or one length for all leaves that
            are not scalars.
        pad_value: One value, or a dict by name.
        truncate: Whether to cut a row that is too long. Otherwise it is an error.

    Examples:
        >>> import jaxlayers as jl
        >>> rows = [{"ids": [5, 6, 7], "y": 1}, {"ids": [8], "y": 0}]
        >>> batch = jl.DataLoader(rows, 2, shuffle=False, collate=jl.pad_to(4)).peek()
        >>> print(batch["ids"].tolist(), batch["ids_length"], batch["y"])
        [[5, 6, 7, 0], [8, 0, 0, 0]] [3 1] [1 0]
    """
    return PadTo(Padding(checks.lengths("max_lengths", max_lengths), pad_value, truncate))


@dataclasses.dataclass(frozen=True)
class PadTo:
    """The `collate` function that `pad_to` returns.

    The loader recognizes this class, and skips the checks and the copy that it applies to the
    result of a user's `collate`, since this one always makes new arrays.
    """

    padding: Padding

    def __call__(self, rows: Sequence[Row]) -> dict[str, np.ndarray]:
        """Pads and stacks one or more rows."""
        padding = self.padding
        columns = by_name(rows, "pad_to")
        padded = [name for name, column in columns.items() if is_sequence(column[0])]
        padding.check(padded)
        if isinstance(padding.max_lengths, Mapping):
            padded = list(padding.max_lengths)
        else:
            refuse_scalars(columns, "pad_to")
        to_pad = {x for name in padded for x in (name, f"{name}_length")} & columns.keys()
        batch: dict[str, np.ndarray] = {}
        for name, column in without_padding({name: columns[name] for name in to_pad}).items():
            values, lengths = end_to_end(column, repr(name), padding.value_for(name))
            batch |= padding.pad(name, f"The leaf {name!r}", values, lengths)
        if others := [name for name in columns if name not in to_pad]:
            rest = ({name: columns[name][i] for name in others} for i in range(len(rows)))
            batch |= stack(rest, range(len(rows)), "rows")
        return dict(sorted(batch.items()))
