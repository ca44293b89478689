"""Turns the rows that were read into the batches that the user gets."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np

from jaxlayers.data.core import host_arrays, trees
from jaxlayers.data.core.trees import Batch, Leaf
from jaxlayers.data.loader.schedule import Schedule

Transform: TypeAlias = Callable[[Batch, np.random.Generator], Batch]


@dataclasses.dataclass(frozen=True)
class BatchMaker:
    """The work on a batch after its rows are read. It pickles if the user's functions do."""

    schedule: Schedule
    transform: Transform | None

    def __call__(self, number: int, count: int, read: Callable[[], Batch]) -> list[Batch]:
        """Reads the rows of `count` batches from `number` on at once, and finishes each."""
        made = [read()]
        if count > 1:
            leaves, structure = trees.flatten(made[0])
            leaves = [x.reshape(count, len(x) // count, *x.shape[1:]) for x in leaves]
            made = [structure.unflatten(batch) for batch in zip(*leaves, strict=True)]
        if self.transform is not None:
            made = [self._transformed(self.transform, number + i, x) for i, x in enumerate(made)]
        if self.schedule.last_batch == "pad":
            mask = self.schedule.mask(number)
            made = [(batch, mask.copy()) for batch in made]
        return made

    def _transformed(self, transform: Transform, number: int, batch: Batch) -> Batch:
        fresh = jax.tree.leaves(batch)
        given = _lengths(batch) if self.schedule.last_batch == "pad" else None
        try:
            batch = transform(batch, self.schedule.rng(number))
        except StopIteration as error:
            raise RuntimeError("The loader's transform raised StopIteration.") from error
        if batch is None:
            raise TypeError("The loader's transform returned None; it must return the batch.")
        if given:
            _check_rows(given, _lengths(batch))
        return _own(batch, fresh)


def _own(batch: Batch, fresh: list[Leaf]) -> Batch:
    """Copies the arrays that are not `fresh`: a transform may fill them again."""

    def own(leaf: Leaf) -> Leaf:
        if trees.is_mapping(leaf):
            # A tokenizer's batch keeps its class, and so its methods.
            result = copy.copy(leaf) if isinstance(leaf, UserDict | dict) else {}
            result.update({key: _own(value, fresh) for key, value in leaf.items()})
            return result
        if trees.is_instance(leaf, "torch", "Tensor") or (
            isinstance(leaf, np.ndarray) and not any(leaf is x for x in fresh)
        ):
            return host_arrays.copy(trees.to_numpy(leaf, "What the transform returned"))
        return leaf

    return jax.tree.map(own, batch)


def _lengths(batch: Batch) -> dict[str, int]:
    leaves, structure = trees.flatten(batch, trees.is_list_of_values)
    shapes = [(len(x),) if type(x) is list else getattr(x, "shape", ()) for x in leaves]
    paths = jax.tree.leaves_with_path(structure.unflatten(range(len(leaves))))
    return {jax.tree_util.keystr(path): shapes[slot][0] for path, slot in paths if shapes[slot]}


def _check_rows(given: dict[str, int], returned: dict[str, int]) -> None:
    # A leaf that the transform added, such as a list of edges, need not have rows.
    rows = next(iter(given.values()))
    for name, count in returned.items():
        if count != rows and (name in given or rows not in returned.values()):
            raise ValueError(
                f"The transform got {rows:,} rows but returned {count:,} in batch{name}, so the "
                "mask of last_batch='pad' would mark the wrong ones. Keep all rows in their order, "
                "and return a column that says which to ignore."
            )
