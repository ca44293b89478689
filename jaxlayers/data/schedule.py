"""Which positions of which epoch make up each batch, and how a batch is made from them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlayers.data import host_arrays
from jaxlayers.data.order import Positions


@dataclasses.dataclass(frozen=True)
class Schedule:
    """One shard's batches. A batch's number counts from the start of epoch 0."""

    rows: int
    batch_size: int
    last_batch: str
    seed: int
    transform: Callable[[Any, np.random.Generator], Any] | None
    index: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        if self.batch_size % self.count:
            raise ValueError(
                f"batch_size={self.batch_size} is global, so it must be a multiple of the "
                f"{self.count} shards."
            )
        short = self.rows % self.batch_size
        if self.last_batch == "keep" and short % self.count:
            raise ValueError(
                f"The last batch has {short} rows, which {self.count} shards cannot share equally; "
                "use last_batch='pad' or 'drop'."
            )

    @property
    def per_epoch(self) -> int:
        """The number of batches in an epoch."""
        full, short = divmod(self.rows, self.batch_size)
        return full + bool(short and self.last_batch != "drop")

    def together(self, number: int, most: int) -> int:
        """Returns how many batches from `number` on are full and of one epoch, or 1."""
        return max(min(most, self.rows // self.batch_size - number % self.per_epoch), 1)

    def positions(self, number: int, batches: int) -> Positions:
        """Returns this shard's positions in the epoch, for batches that go `together`."""
        start = number % self.per_epoch * self.batch_size
        real = min(self.batch_size, self.rows - start)
        size = real if self.last_batch == "keep" else self.batch_size
        if self.count == 1 and size == real:
            return range(start, start + batches * size)
        return (start + size * np.arange(batches)[:, None] + self._slots(size) % real).ravel()

    def _slots(self, size: int) -> np.ndarray:
        return np.arange(size // self.count) + self.index * size // self.count

    def make(self, number: int, batches: int, read: Callable[[], Any]) -> list[Any]:
        """Reads the rows of some batches at once, and returns the finished batches."""
        made = [read()]
        if batches > 1:
            structure: Any
            leaves, structure = jax.tree.flatten(made[0])
            leaves = [x.reshape(batches, len(x) // batches, *x.shape[1:]) for x in leaves]
            made = [structure.unflatten(batch) for batch in zip(*leaves, strict=True)]
        if self.transform is not None:
            made = [self._transformed(number + i, batch) for i, batch in enumerate(made)]
        if self.last_batch == "pad":
            mask = self._slots(self.batch_size) < (
                self.rows - number % self.per_epoch * self.batch_size
            )
            made = [(batch, mask.copy()) for batch in made]
        return made

    def _transformed(self, number: int, batch: Any) -> Any:
        assert self.transform is not None
        place = (*divmod(number, self.per_epoch), self.index, self.count)
        rng = np.random.Generator(
            np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=place))
        )
        fresh = jax.tree.leaves(batch)
        try:
            batch = self.transform(batch, rng)
        except StopIteration as error:
            raise RuntimeError("The loader's transform raised StopIteration.") from error
        if batch is None:
            raise TypeError("The loader's transform returned None; it must return the batch.")

        # Any other array may be a buffer that the transform fills again for the next batch.
        def own(leaf: Any) -> Any:
            if host_arrays.is_instance(leaf, "torch", "Tensor") or (
                isinstance(leaf, np.ndarray) and not any(leaf is x for x in fresh)
            ):
                return host_arrays.copy(host_arrays.to_numpy(leaf))
            return leaf

        return jax.tree.map(own, batch)
