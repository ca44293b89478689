"""Seeds the random generators of a worker process, so that a batch is the same in any worker.

Each iterator sends the workers a new copy of the dataset, so a generator that was not reseeded
would repeat its draws in every worker and for every iterator. Each generator gets a name that is
the same in all workers, and before each batch it is seeded from that name and the batch.

For example, the variable `rng` of the module `augment` has the name `augment.rng`. With seed 0, for
batch 5 of epoch 2 on shard 0 of 1, its seed is a hash of "worker/0/2/5/0/1/augment.rng", whichever
worker makes that batch.
"""

import itertools
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from jaxlayers.data.loader.processes import object_paths

# The search for random generators skips lists, tuples and dicts with more items than this. They
# probably hold data, and the search must be quick because it runs several times for each job.
_MOST_ITEMS_SEARCHED = 32
# The breadth-first search for random generators stops after this many objects, in case the dataset
# refers to the objects of a whole library.
_MOST_OBJECTS_SEARCHED = 5000
_GENERATORS = (random.Random, np.random.Generator, np.random.BitGenerator, np.random.RandomState)


def is_generator(value: object) -> bool:
    """Whether this is a random generator of Python, NumPy or PyTorch."""
    # `issubclass(type(value), ...)` is used because `isinstance` reads `value.__class__`, which can
    # raise or start an import if `value` is a lazy proxy object.
    torch = getattr(sys.modules.get("torch"), "Generator", ())
    return issubclass(type(value), (_GENERATORS, torch))


def global_generators() -> list[Any]:
    """Returns the generators behind `random.random`, `np.random.rand` and `torch.rand`.

    The entry for `torch.rand` is None if PyTorch has not been imported.
    """
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return [random.random.__self__, np.random.rand.__self__, torch]  # type: ignore[attr-defined]


def global_generator(index: int) -> Any:
    """Returns one of `global_generators`, for a pickle that refers to it."""
    return global_generators()[index]


class Generators:
    """Finds and reseeds the random generators that a job's dataset and functions can reach.

    Args:
        job: The unpickled job.
        sent: The generators that were pickled as part of the job.
        modules: The names of the modules that the job refers to.
    """

    def __init__(self, job: object, sent: Sequence[Any], modules: Sequence[str]) -> None:
        self._job, self._sent, self._modules = job, sent, modules
        self._by_name: dict[str, Any] = {}

    def search(self) -> bool:
        """Finds the job's random generators again, and returns whether there is a new one.

        Each is named after where it was found, such as `augment.rng` for a module's variable. A
        generator is new if the previous search did not find its name.
        """
        found: dict[int, tuple[str, Any]] = {}
        for name, generator in self._named():
            found.setdefault(id(generator), (name, generator))
        before, self._by_name = self._by_name, dict(found.values())
        return not self._by_name.keys() <= before.keys()

    def reseed(self, seeds: Callable[[str], ISpawnableSeedSequence]) -> None:
        """Seeds each random generator that `search` found with `seeds(name)`.

        The name says where the generator was found, such as `augment.rng` for a module's variable.
        It is the same in every worker, so a batch's draws do not depend on which worker makes it.
        """
        for name, generator in self._by_name.items():
            _seed(generator, seeds(name))

    def _named(self) -> Iterator[tuple[str, Any]]:
        for index, generator in enumerate([*global_generators(), *self._sent]):
            if generator is not None:
                yield str(index), generator
        # Next come the generators that are global variables of the job's modules, or attributes of
        # those modules' classes. A worker imports the modules itself, so these generators were not
        # pickled with the job, and are not in `_sent`.
        for module in self._modules:
            for name, value in _variables(sys.modules.get(module)):
                if is_generator(value):
                    yield f"{module}.{name}", value
                elif issubclass(type(value), type) and vars(value).get("__module__") == module:
                    found = ((key, x) for key, x in _variables(value) if is_generator(x))
                    yield from ((f"{module}.{name}.{key}", x) for key, x in found)
        # The generators that `worker_init` or the dataset has created in this process.
        reachable = object_paths.walk(self._job, _MOST_ITEMS_SEARCHED)
        for path, value in itertools.islice(reachable, _MOST_OBJECTS_SEARCHED):
            if is_generator(value):
                yield str([step.key for step in path]), value


def _variables(holder: object) -> list[tuple[str, object]]:
    return list(getattr(holder, "__dict__", {}).items())


def _seed(generator: Any, seed: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
    if isinstance(generator, np.random.BitGenerator):
        # `__setstate__` is used instead of assigning `generator.state`, because it also replaces
        # the seed sequence, from which `generator.spawn` derives child generators.
        generator.__setstate__(type(generator)(seed).__getstate__())  # type: ignore[attr-defined]
    elif isinstance(generator, np.random.RandomState):
        algorithm = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state(algorithm(seed).state)
    else:
        number = int(seed.generate_state(1, np.uint64)[0])
        (generator.seed if isinstance(generator, random.Random) else generator.manual_seed)(number)
