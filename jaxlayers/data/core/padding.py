"""Pads a short batch to the full size, and rows of varying length to one length."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxlayers.data.core import checks
from jaxlayers.data.core.trees import Batch

PadValue: TypeAlias = float | str | bytes | Mapping[str, float | str | bytes]


def with_mask(batch: Batch, rows: int, size: int) -> tuple[Batch, np.ndarray]:
    """Repeats a batch's `rows` rows up to `size`, and adds a mask that is false for the repeats."""
    slots = np.arange(size)
    padded = batch if rows == size else jax.tree.map(lambda leaf: leaf[slots % rows], batch)
    return padded, slots < rows


@dataclasses.dataclass(frozen=True)
class Padding:
    """How a file source, `pad_to` or `pack` pads the columns whose rows vary in length."""

    max_lengths: int | Mapping[str, int] | None
    pad_value: Any
    truncate: bool

    def check(self, jagged: Collection[str]) -> None:
        """Raises if an option names a column whose rows do not vary in length."""
        for option in ("max_lengths", "pad_value"):
            value = getattr(self, option)
            for name in value if isinstance(value, Mapping) else ():
                if name not in jagged:
                    raise ValueError(
                        f"{option} names {name!r}, but the jagged columns are {sorted(jagged)}."
                    )

    def pad(
        self, name: str, where: str, values: np.ndarray, lengths: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Pads the rows of one column to a fixed length.

        `values` holds all rows end to end, and `lengths` has the length of each row. The result has
        the padded array under `name`, and each row's unpadded length under `<name>_length`.
        """
        most = self.max_lengths
        most = most.get(name) if isinstance(most, Mapping) else most
        if most is None:
            raise ValueError(
                f"{where} holds lists, whose length may vary. Pass max_lengths={{{name!r}: n}} to "
                "pad them, or leave it out."
            )
        most = checks.integer(f"max_lengths for {name!r}", most, 1, checks.MOST_PADDED_LENGTH)
        if lengths.max(initial=0) > most:
            if not self.truncate:
                raise ValueError(
                    f"{where} has a row of {lengths.max():,} values but max_lengths allows {most}; "
                    "raise that, or pass truncate=True."
                )
            places = np.arange(len(values)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
            values, lengths = values[places < most], np.minimum(lengths, most)
        fill = self.fill(name, where, values.dtype)
        padded = np.full((len(lengths), most, *values.shape[1:]), fill, values.dtype)
        padded[np.arange(most) < lengths[:, None]] = values
        return {name: padded, f"{name}_length": lengths.astype(np.int32)}

    def value_for(self, name: str) -> Any:
        """Returns the pad value that was given for a column, or 0 if a dict omits the column."""
        value = self.pad_value
        return value.get(name, 0) if isinstance(value, Mapping) else value

    def fill(self, name: str, where: str, dtype: np.dtype) -> Any:
        """Returns the value that pads a column of `dtype`.

        A column of text or objects is padded with "" unless the pad value is text. A column of
        integers or booleans raises if its dtype cannot hold the pad value.
        """
        value = self.value_for(name)
        is_text = isinstance(value, str | bytes)
        if dtype.hasobject or dtype.kind in "SU":
            return value if is_text else ""
        if dtype.kind in "biu":
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if is_text or not (low <= value <= high and value == int(value)):
                raise ValueError(
                    f"{where} is of {dtype}, which cannot hold pad_value={value!r}; pass a dict "
                    "with a value for each column."
                )
        return value
