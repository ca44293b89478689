"""States that release ff1fd97 saved for stacks of streams, and the batches that follow them.

Never write saved_states.json again: these states must go on giving these batches.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlayers as jl
from tests.data.helpers import first

FIXTURE = Path(__file__).with_name("saved_states.json")
TEXTS = [{"x": [row] * (1 + row * 7 % 11), "y": row} for row in range(90)]


def numbers(**options):
    return jl.DataLoader(np.arange(100), 8, seed=1, epochs=2, workers=0, **options)


def texts(**options):
    options = {"epochs": 2, "workers": 0, "collate": list, "last_batch": "keep"} | options
    return jl.DataLoader(TEXTS, 10, seed=2, **options)


STACKS = {
    "rebatch": lambda: jl.rebatch(numbers(), 5),
    "rebatch of a shard": lambda: jl.rebatch(numbers(shard=(1, 2)), 3, last_batch="pad"),
    "rebatch twice": lambda: jl.rebatch(jl.rebatch(numbers(), 13), 3),
    "prefetched rebatch": lambda: jl.prefetch_to_device(jl.rebatch(numbers(), 5)),
    "rebatched prefetcher": lambda: jl.rebatch(jl.prefetch_to_device(numbers()), 5),
    "pack": lambda: jl.pack(texts(), 12, 2),
    "pack with budgets": lambda: jl.pack(texts(), {"x": 16, "y": 2}, 2),
    "pack that truncates": lambda: jl.pack(texts(), 8, 2, truncate=True),
    "pack with a shard": lambda: jl.pack(texts(), 12, 1, shard=(1, 2)),
    "pack of a shard": lambda: jl.pack(texts(shard=(1, 2), epochs=None), 12, 2),
    "pack, rebatch, prefetch": lambda: jl.prefetch_to_device(
        jl.rebatch(jl.pack(texts(), 12, 3), 2)
    ),
}


def next_batches(batches):
    return [
        batch["x"].tolist() if isinstance(batch, dict) else jax.tree.leaves(batch)[0].tolist()
        for batch in first(3, batches)
    ]


@pytest.mark.parametrize("name", STACKS)
def test_a_stack_saves_the_same_state_and_resumes_from_it(name):
    saved = json.loads(FIXTURE.read_text())[name]
    with STACKS[name]() as batches:
        batches.set_state(saved["state"])
        assert batches.get_state() == saved["state"]
        assert next_batches(batches) == saved["batches"]
    with STACKS[name]() as batches:
        first(7, batches)
        assert batches.get_state() == saved["state"]
