"""Which positions of which epoch make up each batch, and which random numbers it gets.

A position is a place in an epoch's order, which a reader turns into a row. With 10 rows and
`batch_size=4`, batch 1 has positions 4 to 7, of which shard 1 of 2 takes 6 and 7. With
`last_batch="pad"`, batch 2 has positions 8, 9, 8, 9, and batch 3 is the first of epoch 1.
"""

import dataclasses
import hashlib

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence
from numpy.typing import DTypeLike

from jaxlayers.data.order.groups import GroupOrder
from jaxlayers.data.order.partitions import Partitions
from jaxlayers.data.order.row_order import Positions


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Says which positions and random numbers one shard gets in each batch.

    The shard takes slice `index` of the `count` equal slices of every batch. Batches are numbered
    from the start of epoch 0, and the numbers go on rising through later epochs.
    """

    rows: int
    batch_size: int
    last_batch: str
    seed: int
    partitions: Partitions | None
    groups: GroupOrder | None
    index: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        if self.batch_size % self.count:
            raise ValueError(
                f"batch_size={self.batch_size} is global, so it must be a multiple of the "
                f"{self.count} shards."
            )
        if self.partitions is not None and self.partitions.count % self.count:
            raise ValueError(
                f"partitions={self.partitions.count} must be a multiple of the {self.count} "
                "shards, since each reads whole partitions."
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
        """Returns how many batches from `number` on can be read at once, from 1 to `most`.

        Batches can be read together only if all of them are full and lie in one epoch.
        """
        return max(min(most, self.rows // self.batch_size - number % self.per_epoch), 1)

    def positions(self, number: int, batches: int) -> Positions:
        """Returns this shard's positions in `batches` consecutive batches, from batch `number` on.

        `batches` must not exceed what the method `together` returns for `number`.
        """
        start = number % self.per_epoch * self.batch_size
        real = min(self.batch_size, self.rows - start)
        size = real if self.last_batch == "keep" else self.batch_size
        if self.partitions is not None and real < size:
            return self.partitions.padded(self._slots(size))[0]
        if self.count == 1 and size == real:
            return range(start, start + batches * size)
        return (start + size * np.arange(batches)[:, None] + self._slots(size) % real).ravel()

    def _slots(self, size: int) -> np.ndarray:
        """Returns the indices of this shard's rows within a whole batch of `size` rows.

        For example, shard 1 of 2 takes `[2, 3]` from a batch of 4.
        """
        return np.arange(size // self.count) + self.index * size // self.count

    def masks(self, number: int, batches: int) -> np.ndarray:
        """Returns this shard's masks, which are false on padding, for `batches` batches in a row.

        `number` is the number of the first of them, counted from the start of epoch 0.
        """
        epoch, batch = divmod(number, self.per_epoch)
        left, slots = self.rows - batch * self.batch_size, self._slots(self.batch_size)
        mask = slots < left
        if self.partitions is not None and left < self.batch_size:
            _, mask = self.partitions.padded(slots)
        masks = np.repeat(mask[None], batches, axis=0)
        if self.groups is not None:
            masks &= self.groups.real(epoch, self.positions(number, batches)).reshape(masks.shape)
        return masks

    def rng(self, number: int) -> np.random.Generator:
        """Returns the `rng` that the loader's `transform` gets for this shard's part of a batch."""
        place = (*divmod(number, self.per_epoch), self.index, self.count)
        seeds = np.random.SeedSequence(self.seed, spawn_key=place)
        return np.random.Generator(np.random.PCG64(seeds))

    def worker_seeds(self, number: int, name: str) -> ISpawnableSeedSequence:
        """Returns the seeds that one random generator gets before a worker makes batch `number`.

        A worker process reseeds the generators that the user's code may draw from, such as NumPy's
        global one, so that a batch does not depend on which worker makes it. `name` identifies the
        generator, for example `"my_module.rng"`. `processes/seeding.py` finds and names them all.
        """
        epoch, batch = divmod(number, self.per_epoch)
        return _NamedSeeds(f"worker/{self.seed}/{epoch}/{batch}/{self.index}/{self.count}/{name}")

    def row_rngs(self, number: int) -> list[np.random.Generator]:
        """Returns a random generator for each row of a batch, for the loader's `row_transform`.

        A row's generator depends on the seed, the epoch and the row's position, but not on the
        shard.
        """
        prefix = f"{self.seed}/{number // self.per_epoch}/"
        seeds = (_NamedSeeds(f"{prefix}{position}") for position in self.positions(number, 1))
        return [np.random.Generator(np.random.PCG64(seed)) for seed in seeds]  # type: ignore[arg-type]


class _NamedSeeds(ISpawnableSeedSequence):
    """Derives seeds from the hash of a name.

    This class stands in for NumPy's `SeedSequence`. Each row needs seeds of its own, and creating a
    `SeedSequence` takes longer than reading and transforming a typical row.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._spawned = 0

    def generate_state(self, n_words: int, dtype: DTypeLike = np.uint32) -> np.ndarray:  # type: ignore[override]
        size = n_words * np.dtype(dtype).itemsize
        return np.frombuffer(hashlib.shake_128(self._name.encode()).digest(size), dtype)

    def spawn(self, n_children: int) -> list["_NamedSeeds"]:  # type: ignore[override]
        first, self._spawned = self._spawned, self._spawned + n_children
        return [_NamedSeeds(f"{self._name}/{child}") for child in range(first, self._spawned)]
