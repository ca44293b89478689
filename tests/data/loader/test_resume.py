import json

import jax
import numpy as np
import pytest

import jaxlayers as jl
from jaxlayers.data.sources.loadable import Loadable
from tests.data.helpers import PATIENCE, Gate, Rows, assert_same, first, joined

SOURCE = np.arange(11, dtype=np.int32)


def noisy(batch, rng):
    return batch, rng.random(len(batch), np.float32)


def prefetched(loader):
    def add_bits(batch, key):
        return batch, jax.random.bits(key)

    return jl.prefetch_to_device(loader, transform=add_bits, key=jax.random.key(0))


@pytest.mark.parametrize("wrap", [iter, prefetched])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"last_batch": "keep"},
        {"last_batch": "pad", "transform": noisy},
        {"sampling_weights": SOURCE},
    ],
    ids=["drop", "keep", "pad", "weights"],
)
def test_resume_at_every_point(wrap, options):
    def loader():
        return jl.DataLoader(SOURCE, 4, epochs=3, **options)

    unbroken = loader()
    batches = wrap(unbroken)
    states, expected = [batches.get_state()], []
    for batch in batches:
        expected.append(batch)
        states.append(batches.get_state())
    next_run = list(wrap(unbroken))
    for done, state in enumerate(json.loads(json.dumps(states))):
        resumed = loader()
        fresh = wrap(resumed)
        for iterator in (fresh, batches):
            iterator.set_state(state)
            assert iterator.get_state() == state
            assert_same(list(iterator), expected[done:])
        assert_same(list(wrap(resumed)), next_run)


def test_set_state_finishes_the_saved_run_and_reads_no_skipped_row():
    saved = iter(jl.DataLoader(Rows(20), 2, epochs=3))
    first(27, saved)
    source = Rows(20)
    resumed = iter(jl.DataLoader(source, 2, epochs=3))
    resumed.set_state(saved.get_state())
    assert joined(resumed).tolist() == joined(saved).tolist() == source.read


@pytest.mark.parametrize("epochs", [10, None])
def test_a_state_from_a_shorter_run_warns_and_its_remedy_works(epochs):
    saved = iter(jl.DataLoader(SOURCE, 5, epochs=2))
    next(saved)
    expected = first(20, jl.DataLoader(SOURCE, 5, epochs=10))
    resumed = iter(jl.DataLoader(SOURCE, 5, epochs=epochs))
    with pytest.warns(UserWarning, match=f"after 2 epochs.*'end_epoch' to {epochs}"):
        resumed.set_state(saved.get_state())
    assert_same(list(resumed), expected[1:4])
    resumed.set_state(saved.get_state() | {"end_epoch": epochs})
    assert_same(first(19, resumed), expected[1:])


def test_a_state_chooses_the_order_in_which_it_was_saved():
    class Numbers(Loadable):
        def __init__(self, block_bytes):
            self.block_bytes = block_bytes

        def __len__(self):
            return 50

        def read(self, rows):
            return rows.copy()

        def earlier(self, version):
            return Numbers(0)

    def loader(block_bytes):
        return jl.DataLoader(jl.split(jl.concatenate([Numbers(block_bytes)]), [0.8, 0.2])[0], 4)

    old, new = loader(0), loader(1 << 40)
    saved, resumed = iter(old), iter(new)
    assert saved.get_state()["layout"] != resumed.get_state()["layout"]
    next(saved)
    state = saved.get_state() | {"layout": "rows"}  # Earlier versions did not name the split.
    resumed.set_state(state)
    assert resumed.get_state() == state
    assert_same([*resumed, *new], [*saved, *old])


def test_set_state_discards_the_read_ahead():
    batches = iter(jl.DataLoader(SOURCE, 2, epochs=None))
    state = batches.get_state()
    expected = first(8, batches)
    batches.set_state(state)
    assert_same(first(8, batches), expected)


def test_resume_on_another_number_of_shards():
    def shards(count):
        return [iter(jl.DataLoader(np.arange(50), 6, shard=(i, count))) for i in range(count)]

    before = shards(2)
    for shard in before:
        first(3, shard)
    assert before[0].get_state() == before[1].get_state()
    after = shards(3)
    for shard in after:
        shard.set_state(before[0].get_state())
    assert_same(*([joined(slices) for slices in zip(*run, strict=True)] for run in (before, after)))


@pytest.mark.parametrize("wrap", [iter, prefetched])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"source": SOURCE[1:]}, "rows=10 but this loader has rows=11"),
        ({"seed": 1}, "seed=1"),
        ({"batch_size": 3}, "batch_size=3"),
        ({"shuffle": False}, "shuffle=False"),
        ({"sampling_weights": SOURCE}, "sampling_weights="),
    ],
)
def test_another_loaders_state_is_refused_and_harms_nothing(wrap, change, message):
    options = {"source": SOURCE, "batch_size": 2}
    batches = wrap(jl.DataLoader(**options))
    with pytest.raises(ValueError, match=message):
        batches.set_state(wrap(jl.DataLoader(**options | change)).get_state())
    assert_same(list(batches), list(wrap(jl.DataLoader(**options))))


def test_malformed_states():
    batches = iter(jl.DataLoader(SOURCE, 2))
    state = batches.get_state()
    for bad, message in [
        (state | {"version": 2}, "format version 2"),
        (state | {"batch": 5}, "an epoch has 5"),
        (state | {"epoch": 2}, "end_epoch must be at least 2"),
        (prefetched(batches).get_state(), "a DataLoader's iterator"),
        (json.dumps(state), "a dict with the keys"),
    ]:
        with pytest.raises(ValueError, match=message):
            batches.set_state(bad)


def test_prefetching_leaves_an_iterator_after_the_last_batch_handed_out():
    batches = iter(jl.DataLoader(SOURCE, 1))
    seen = first(2, batches)
    with jl.prefetch_to_device(batches) as ahead:
        seen += first(3, ahead)
    assert_same([*seen, *batches], list(jl.DataLoader(SOURCE, 1)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
def test_resume_over_grain():
    import grain

    dataset = grain.MapDataset.source(SOURCE).shuffle(seed=0).batch(2).to_iter_dataset()
    batches = prefetched(dataset)
    first(2, batches)
    resumed = prefetched(dataset)
    resumed.set_state(json.loads(json.dumps(batches.get_state())))
    rest = list(batches)
    assert len(rest) == 4
    assert_same(list(resumed), rest)


def test_a_state_that_its_iterator_changes_in_place():
    gate = Gate(3)

    class Counting:
        def __init__(self):
            self.state = {"next": 0}

        def __iter__(self):
            return self

        def __next__(self):
            gate(self.state["next"])
            self.state["next"] += 1
            return self.state["next"] - 1

        def get_state(self):
            return self.state

        def set_state(self, state):
            self.state = state

    with jl.prefetch_to_device(Counting(), 4) as batches:
        assert next(batches) == 0
        assert gate.reached.wait(PATIENCE)
        state = batches.get_state()
        gate.opened.set()
        batches.set_state(state)
        assert first(2, batches) == [1, 2]
        assert state["source"] == {"next": 1}


def test_a_source_with_no_state():
    with pytest.raises(TypeError, match="list_iterator has no get_state"):
        jl.prefetch_to_device([1]).get_state()
