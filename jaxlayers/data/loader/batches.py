"""Turns the rows that were read into the batches that the user gets.

The steps are `row_transform` on each row, `collate` or else stacking, `transform` on the batch, and
the mask of `last_batch="pad"`. Without `row_transform` and `collate`, several batches can be read
at once: for three batches of 4 rows, one array of 12 rows is read and cut into three views.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import TypeAlias

import jax
import numpy as np

from jaxlayers.data.core import checks, host_arrays, trees
from jaxlayers.data.core.row_lists import copied
from jaxlayers.data.core.timing import timed
from jaxlayers.data.core.trees import Batch, Leaf, Row
from jaxlayers.data.loader.collate import PadTo
from jaxlayers.data.loader.schedule import Schedule
from jaxlayers.data.sources.items import stack

Transform: TypeAlias = Callable[[Batch, np.random.Generator], Batch]
RowTransform: TypeAlias = Callable[[Row, np.random.Generator], Row]
Collate: TypeAlias = Callable[[list[Row]], Batch]


@dataclasses.dataclass(frozen=True)
class BatchMaker:
    """Makes batches from rows, applying `row_transform`, `collate`, `transform` and a padding mask.

    It can be pickled for a worker process if the user's functions can.
    """

    schedule: Schedule
    transform: Transform | None
    row_transform: RowTransform | None
    collate: Collate | None

    @property
    def as_rows(self) -> bool:
        """Whether a batch must be read as a list of rows, for `row_transform` or `collate`.

        Otherwise the source gives arrays in which the rows are already stacked.
        """
        return self.row_transform is not None or self.collate is not None

    def __call__(self, number: int, count: int, read: Callable[[], Batch]) -> list[Batch]:
        """Reads `count` batches in one call, from batch `number` on, and transforms each."""
        with timed("read"):
            rows = read()
        with timed("transform" if self.as_rows or self.transform is not None else "read"):
            return self._finish(number, count, rows)

    def _finish(self, number: int, count: int, rows: Batch) -> list[Batch]:
        made = [rows]
        if self.as_rows:
            made = [self._collated(number, made[0])]
        elif count > 1:
            leaves, structure = trees.flatten(made[0])
            leaves = [x.reshape(count, len(x) // count, *x.shape[1:]) for x in leaves]
            made = [structure.unflatten(batch) for batch in zip(*leaves, strict=True)]
        if self.transform is not None:
            made = [self._transformed(self.transform, number + i, x) for i, x in enumerate(made)]
        if self.schedule.last_batch == "pad":
            made = list(zip(made, self.schedule.masks(number, count), strict=True))
        return made

    def _each_transformed(self, number: int, rows: list[Row]) -> Iterator[Row]:
        assert self.row_transform is not None
        for slot, (row, rng) in enumerate(zip(rows, self.schedule.row_rngs(number), strict=True)):
            try:
                result = self.row_transform(row, rng)
            except Exception as error:
                epoch, batch = divmod(number, self.schedule.per_epoch)
                error.add_note(
                    f"In row_transform, on row {slot} of batch {batch} of epoch {epoch}: "
                    f"{row!r:.200}"
                )
                raise
            if result is None and self.collate is None:
                raise TypeError(
                    "The loader's row_transform returned None; it must return the row. To leave "
                    "rows out, use subset."
                )
            yield result

    def _collated(self, number: int, rows: list[Row]) -> Batch:
        if self.collate is None:
            return stack(self._each_transformed(number, rows), range(len(rows)), "rows")
        if self.row_transform is not None:
            # `row_transform` may reuse one array for every row, so each result is copied at once.
            rows = [copied(row) for row in self._each_transformed(number, rows)]
        size = len(rows)
        batch = checks.call("The loader's collate", self.collate, rows)
        if self.collate is list or isinstance(self.collate, PadTo):
            return batch
        if batch is None:
            raise TypeError("The loader's collate returned None; it must return the batch.")
        if self.schedule.last_batch == "pad" and not (type(batch) is list and len(batch) == size):
            _check_rows({"rows": size}, _lengths(batch), "collate")
        return _own(batch, set())

    def _transformed(self, transform: Transform, number: int, batch: Batch) -> Batch:
        fresh = jax.tree.leaves(batch)
        listed = self.collate is list
        given = None
        if self.schedule.last_batch == "pad":
            given = {"": len(batch)} if listed else _lengths(batch)
        batch = checks.call("The loader's transform", transform, batch, self.schedule.rng(number))
        if batch is None:
            raise TypeError("The loader's transform returned None; it must return the batch.")
        if given:
            returned = {"": len(batch)} if listed and type(batch) is list else _lengths(batch)
            _check_rows(given, returned, "transform")
        return _own(batch, set(map(id, fresh)))


def _own(batch: Batch, fresh: set[int]) -> Batch:
    """Copies the arrays that the user's function made, since it may reuse them for the next batch.

    `fresh` has the `id()` of each array that the loader made for this batch, which needs no copy.
    """

    def own(leaf: Leaf) -> Leaf:
        if trees.is_mapping(leaf):
            # A mapping such as a tokenizer's `BatchEncoding` keeps its class and its methods.
            result = copy.copy(leaf) if isinstance(leaf, UserDict | dict) else {}
            result.update({key: _own(value, fresh) for key, value in leaf.items()})
            return result
        if trees.is_instance(leaf, "torch", "Tensor") or (
            isinstance(leaf, np.ndarray) and id(leaf) not in fresh
        ):
            return host_arrays.copy(trees.to_numpy(leaf, "What the transform returned"))
        return leaf

    return jax.tree.map(own, batch)


def _lengths(batch: Batch) -> dict[str, int]:
    """Returns the length of each leaf that is not a scalar, by the leaf's path."""
    leaves, structure = trees.flatten(batch, trees.is_list_of_values)
    shapes = [(len(x),) if type(x) is list else getattr(x, "shape", ()) for x in leaves]
    paths = jax.tree.leaves_with_path(structure.unflatten(range(len(leaves))))
    return {jax.tree_util.keystr(path): shapes[slot][0] for path, slot in paths if shapes[slot]}


def _check_rows(given: dict[str, int], returned: dict[str, int], function: str) -> None:
    """Raises if the user's function changed the number of rows, which the padding mask must match.

    `given` and `returned` hold the length of each leaf before and after the function, by path.
    """
    # A leaf that the user's function added, such as a list of edges, may have any length, provided
    # that some returned leaf still has the original number of rows.
    rows = next(iter(given.values()))
    for name, count in returned.items():
        if count != rows and (name in given or rows not in returned.values()):
            raise ValueError(
                f"The {function} got {rows:,} rows but returned {count:,} in batch{name}, so the "
                "mask of last_batch='pad' would mark the wrong ones. Keep all rows in their order, "
                "and return a column that says which to ignore."
            )
