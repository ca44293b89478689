"""`concatenate`, which presents several sources as one, with their rows end to end.

Nothing is copied. A read looks up which source holds each row, and `Joined` in `joined.py` puts the
results into one batch. For example, with sources of 2 and 3 rows, row 3 of the concatenation is row
1 of the second source.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxlayers.data.core import trees
from jaxlayers.data.core.row_lists import unstack
from jaxlayers.data.core.trees import Row
from jaxlayers.data.order.versions import OrderVersion
from jaxlayers.data.sources.adapt import as_source
from jaxlayers.data.sources.joined import Joined, check_categories, one_for_each
from jaxlayers.data.sources.loadable import Block, Loadable
from jaxlayers.data.sources.source import Source


def concatenate(
    sources: Sequence[Any], *, labels: Any = None, constants: Mapping[str, ArrayLike] | None = None
) -> Source:
    """Joins sources of one structure end to end, and copies nothing.

    Args:
        sources: A list of anything that `DataLoader` takes. Their dtypes are promoted as in NumPy,
            but it is an error if that would change a value. Columns of category codes must agree.
        labels: One value for each source, which all its rows get. A dict gains the column
            `"label"`, a tuple gains a last entry, and a lone array becomes `(array, label)`.
        constants: Further columns by name, each with one value for each source, as in
            `{"cross_section": [0.2, 831.8]}`. The sources' rows must be dicts.

    Returns:
        A source for `DataLoader` or `split`.

    Examples:
        >>> import numpy as np
        >>> import jaxlayers as jl
        >>> signal, background = {"x": np.ones(2)}, {"x": np.zeros(3)}
        >>> jl.concatenate([signal, background], labels=[1, 0])[:]
        {'label': array([1, 1, 0, 0, 0]), 'x': array([1., 1., 0., 0., 0.])}
    """
    if not isinstance(sources, list | tuple) or not sources:
        raise TypeError(f"Expected a list of one or more sources, but got {sources!r:.80}.")
    parts = [as_source(source) for source in sources]
    if constants is not None and not isinstance(constants, Mapping):
        raise TypeError(f"constants must be a dict of columns, but got {constants!r:.80}.")
    columns = {
        name: one_for_each(parts, values, f"constants[{name!r}]")
        for name, values in (constants or {}).items()
    }
    if labels is not None:
        labels = one_for_each(parts, trees.to_numpy(labels, "labels"), "labels")
    check_categories(parts)
    whole = Concatenation(parts, labels, columns)
    # `opaque` means that a part is a PyTorch-style dataset or a list. The shapes of the rows are
    # then not checked, because they may differ if the loader has a `collate` function.
    if not whole.opaque:
        _ = whole.like  # Raises if the parts do not fit together.
    return whole


class Concatenation(Joined):
    """The source that `concatenate` returns: all rows of each source in `parts`, in turn."""

    def __init__(
        self, parts: list[Loadable], labels: np.ndarray | None, constants: dict[str, np.ndarray]
    ) -> None:
        super().__init__(parts, labels, constants)
        self._edges = np.cumsum([0, *map(len, parts)])
        self.block_bytes = sum(part.block_bytes for part in parts)

    def __len__(self) -> int:
        return int(self._edges[-1])

    def _by_part(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        owners = np.searchsorted(self._edges, rows, side="right") - 1
        for index in np.flatnonzero(np.bincount(owners)).tolist():
            places = np.flatnonzero(owners == index)
            yield index, places, rows[places] - self._edges[index]

    def read_rows(self, rows: np.ndarray) -> list[Row]:
        """Returns these rows as a list.

        They have the dtypes common to all parts, unless a part is a PyTorch-style dataset or a list
        (`opaque`). In that case each row keeps the types that its own part gives it.
        """
        return super().read_rows(rows) if self.opaque else unstack(self.read(rows))

    def earlier(self, version: OrderVersion) -> Loadable:
        """Returns this concatenation, cut into the blocks that an older `OrderVersion` used."""
        parts = [part.earlier(version) for part in self.parts]
        return Concatenation(parts, self.labels, self._constants)

    def _read_block(self, index: int, read: Callable, streams: dict) -> Iterator[np.ndarray]:
        return self._conform(index, read(streams))

    def blocks(self) -> list[Block]:
        """Returns the blocks of all the joined sources, in turn.

        Reading one gives its rows in the sources' common dtypes, with the columns that the
        arguments `labels` and `constants` add.
        """
        read = self._read_block
        return [
            dataclasses.replace(b, read=partial(read, index, b.read), part=(index, *b.part))
            for index, part in enumerate(self.parts)
            if len(part)
            for b in part.blocks()
        ]
