"""Seeds the random generators of a worker process, so that a batch is the same in any worker."""

import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from jaxlayers.data.core.trees import is_instance

_GENERATORS = (random.Random, np.random.Generator, np.random.BitGenerator, np.random.RandomState)


def is_generator(value: object) -> bool:
    """Whether this is a random generator of Python, NumPy or PyTorch."""
    return issubclass(type(value), _GENERATORS) or is_instance(value, "torch", "Generator")


def global_generators() -> list[Any]:
    """Returns the generators behind `random.random`, `np.random.rand` and `torch.rand`.

    The last is None if PyTorch has not been imported.
    """
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return [random.random.__self__, np.random.rand.__self__, torch]  # type: ignore[attr-defined]


def global_generator(index: int) -> Any:
    """Returns one of `global_generators`, for a pickle that refers to it."""
    return global_generators()[index]


def reseed(held: Sequence[Any], seeds: ISpawnableSeedSequence) -> None:
    """Gives each global generator, and each of `held`, a seed of its own."""
    generators = [*global_generators(), *held]
    for generator, seed in zip(generators, seeds.spawn(len(generators)), strict=True):
        if generator is not None:
            _seed(generator, seed)


def _seed(generator: Any, seed: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
    if isinstance(generator, np.random.BitGenerator):
        # Unlike `state`, this also replaces the seed sequence, from which `spawn` derives others.
        generator.__setstate__(type(generator)(seed).__getstate__())  # type: ignore[attr-defined]
    elif isinstance(generator, np.random.RandomState):
        algorithm = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state(algorithm(seed).state)
    else:
        number = int(seed.generate_state(1, np.uint64)[0])
        (generator.seed if isinstance(generator, random.Random) else generator.manual_seed)(number)
