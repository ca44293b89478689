"""Random generators in worker processes differ between batches and repeat between runs."""

import random
import weakref

import numpy as np

from tests.data.helpers import (
    assert_same,
)


def test_generators_are_seeded_from_the_epoch_and_the_batch(shared, tmp_path, monkeypatch):
    (tmp_path / "noisy_rows.py").write_text(
        "import numpy as np\n"
        "rng = np.random.default_rng(0)\n"
        "def draw(): return rng.random()\n"
        "class Noise:\n"
        "    rng = np.random.default_rng(0)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from noisy_rows import Noise, draw

    parent = np.random.default_rng(0)
    draws = [
        lambda: random.random(),
        lambda: np.random.rand(),  # noqa: NPY002
        random.random,
        random.Random(0).random,
        np.random.default_rng(0).random,
        np.random.default_rng(0).random,
        np.random.Generator(np.random.Philox(0)).random,
        np.random.RandomState(0).normal,
        lambda: parent.spawn(1)[0].random(),
        draw,
        lambda: Noise.rng.random(),
    ]
    epochs = [shared.rows(lambda row: [draw() for draw in draws], epoch) for epoch in (0, 1, 0)]
    assert epochs[0] == epochs[2]
    assert len(np.unique(epochs[:2])) == 2 * 4 * len(draws)
    shared.loader.set_epoch(1)
    assert shared.loader.peek().tolist() == epochs[1][:2]


def test_generators_that_a_dataset_creates_are_seeded_too(shared, tmp_path, monkeypatch):
    (tmp_path / "lazy_noise.py").write_text(
        "import numpy as np\n"
        "rng = None\n"
        "def draw():\n"
        "    global rng\n"
        "    return (rng := rng or np.random.default_rng(0)).random()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from lazy_noise import draw

    class Lazy:
        rng = None

        def __call__(self, row):
            if self.rng is None:
                self.rng, self.nested = np.random.default_rng(0), {"a": [random.Random(0)]}
                self.dead = weakref.proxy(set())
            self.own = np.random.default_rng(row)
            return [self.rng.random(), self.nested["a"][0].random(), draw(), self.own.random()]

    epochs = np.array([shared.rows(Lazy(), epoch) for epoch in (0, 1, 0)])
    assert_same(epochs[0], epochs[2])
    assert len(np.unique(epochs[:2, :, :3])) == 2 * 4 * 3
    # A generator that is seeded anew for each row keeps the user's seed.
    assert epochs[1, :, 3].tolist() == [np.random.default_rng(row).random() for row in range(4)]
