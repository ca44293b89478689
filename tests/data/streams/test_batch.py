"""Batches of single examples, from generators, Grain, PyTorch and Hugging Face."""

import json

import datasets
import grain
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jaxlayers as jl
from tests.data.helpers import assert_same, first, joined

COUNT = 22


@given(st.integers(0, 12), st.integers(1, 5), st.sampled_from(["keep", "drop", "pad"]))
def test_matches_slicing_the_whole(count, size, last_batch):
    images = np.arange(count * 12, dtype=np.uint8).reshape(count, 2, 2, 3)

    def examples():
        image = np.empty((2, 2, 3), np.uint8)
        for label in range(count):
            image[:] = images[label]  # One array, filled again and again.
            yield image, {"label": label}

    expected = []
    for start in range(0, count, size):
        real = np.arange(start, min(start + size, count))
        rows = np.resize(real, size) if last_batch == "pad" else real
        batch = (images[rows], {"label": rows})
        if last_batch == "pad":
            expected.append((batch, np.arange(size) < len(real)))
        elif last_batch == "keep" or len(real) == size:
            expected.append(batch)
    assert_same(list(jl.batch(examples(), size, last_batch=last_batch)), expected)


def test_a_leaf_keeps_its_dtype_in_a_batch_that_does_not_show_it():
    hashes = np.array([2**63 + 1, 1, 2**60 + 1, 3, 2**61], np.uint64)
    xs = [np.float32([1, 2]), None, None, None, None]
    examples = [{"h": h, "x": x, "none": None} for h, x in zip(hashes.tolist(), xs, strict=True)]
    batches = list(jl.batch(examples, 2))
    assert [(b["h"].dtype, b["x"].dtype) for b in batches] == [(np.uint64, np.float32)] * 3
    expected = np.float32([[1, 2]] + [[np.nan] * 2] * 4)
    assert_same(joined(batches), {"h": hashes, "x": expected, "none": None})
    with pytest.raises(ValueError, match=r"\['y'\] holds a null"):
        list(jl.batch([{"y": 1}, {"y": None}], 1))


def test_it_reads_no_further_than_it_must():
    examples = iter(range(10))
    next(jl.batch(examples, 4))
    assert next(examples) == 4


def test_a_loaders_batches_can_be_stacked_for_a_scan():
    with jl.batch(jl.DataLoader(np.arange(24), 4, shuffle=False, shard=(1, 2)), 3) as batches:
        assert next(batches).tolist() == [[2, 3], [6, 7], [10, 11]]
        assert batches.shard == (1, 2)


def test_collate_pads_or_lists_ragged_examples():
    examples = [{"x": [1] * n} for n in (1, 3, 2)]
    with pytest.raises(ValueError, match=r"examples\[1\]\['x'\].*pad_to"):
        next(jl.batch(examples, 3))
    assert next(jl.batch(examples, 3, collate=jl.pad_to(3)))["x_length"].tolist() == [1, 3, 2]
    (packed,) = jl.pack(jl.batch(examples, 2, collate=list), 6, 1)
    assert packed["x"].tolist() == [[1] * 6]
    with pytest.raises(TypeError, match="lists of rows"):
        jl.rebatch(jl.batch(examples, 2, collate=list), 2)


def test_a_collate_may_refill_its_array_under_a_prefetcher():
    buffer = np.empty(2, np.int32)
    batches = jl.batch(range(20), 2, collate=lambda examples: np.stack(examples, out=buffer))
    assert joined(list(jl.prefetch_to_device(batches, 8))).tolist() == list(range(20))


@pytest.mark.parametrize(
    ("examples", "options", "error", "message"),
    [
        ({"x": [1]}, {}, TypeError, "Put it in a DataLoader"),
        ([1], {"collate": "list"}, TypeError, "collate must be a function"),
        ([1], {"collate": lambda examples: None}, TypeError, "returned None"),
        ([1], {"collate": lambda examples: next(iter([]))}, RuntimeError, "raised StopIteration"),
        ([1], {"last_batch": "short"}, ValueError, "last_batch must be"),
    ],
)
def test_batch_refuses(examples, options, error, message):
    with pytest.raises(error, match=message):
        list(jl.batch(examples, 2, **options))


def test_a_generator_has_no_state_and_says_why():
    batches = jl.batch((n for n in range(3)), 2)
    with pytest.raises(TypeError, match="generator has neither get_state"):
        batches.get_state()
    assert joined(batches).tolist() == [0, 1, 2]


class Counter:
    """A stateful iterable in PyTorch's style, which goes back to its start when it runs out."""

    def __init__(self, interrupt_at=None):
        self.position, self.interrupt_at = 0, interrupt_at

    def __iter__(self):
        while self.position < COUNT:
            if self.position == self.interrupt_at:
                self.interrupt_at = None
                raise KeyboardInterrupt
            self.position += 1
            yield {"id": self.position - 1}
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_ctrl_c_inside_a_generator_does_not_end_the_epoch():
    batches, seen = jl.batch(Counter(interrupt_at=6), 4), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(batches)
    assert joined([*seen, *batches])["id"].tolist() == list(range(COUNT))


def hugging_face(**columns):
    dataset = datasets.Dataset.from_dict({"id": list(range(COUNT)), **columns})
    return dataset.to_iterable_dataset(num_shards=3)


def streamed_parquet(folder):
    paths = [str(folder / f"{start}.parquet") for start in (0, 11)]
    for start, path in zip((0, 11), paths, strict=True):
        pq.write_table(pa.table({"id": range(start, start + 11)}), path, row_group_size=5)
    return datasets.IterableDataset.from_parquet(paths, cache_dir=str(folder))


def grain_dataset(folder):
    examples = grain.MapDataset.range(COUNT).shuffle(0).map(lambda n: {"id": n})
    return examples.to_iter_dataset(grain.ReadOptions(0, 0))


def shuffled_in_a_map(folder):
    def permute(rows, indices):
        return {"id": np.random.default_rng(indices[0]).permutation(rows["id"])}

    stream = hugging_face().shuffle(seed=1, buffer_size=1)
    return stream.map(permute, batched=True, batch_size=9, with_indices=True)


ITERABLES = {
    "state_dict": lambda folder: Counter(),
    "Grain": grain_dataset,
    "Hugging Face": lambda folder: hugging_face(),
    "Hugging Face, NumPy format": lambda folder: hugging_face().with_format("numpy"),
    "Hugging Face, mapped": lambda folder: hugging_face().map(dict, batched=True, batch_size=5),
    "Hugging Face, shuffled in a map": shuffled_in_a_map,
    "Hugging Face, Parquet": streamed_parquet,
}


@pytest.mark.parametrize("name", ITERABLES)
@pytest.mark.parametrize(
    "wrap", [iter, pytest.param(jl.prefetch_to_device, marks=pytest.mark.slow)]
)
def test_it_resumes_after_every_batch(name, wrap, tmp_path):
    def start():
        return wrap(jl.batch(ITERABLES[name](tmp_path), 4))

    batches = start()
    states, expected = [batches.get_state()], []
    for batch in batches:
        expected.append(batch)
        states.append(batches.get_state())
    assert sorted(joined(expected)["id"]) == list(range(COUNT))
    with start() as other:
        for done, state in enumerate(json.loads(json.dumps(states))):
            for resumed in (other, batches):
                resumed.set_state(state)
                assert resumed.get_state() == state
                assert_same(list(resumed), expected[done:])


def test_hugging_face_images_stay_whole():
    photos = [Image.new("RGB", (5, 4), (n, 0, 0)) for n in range(COUNT)]
    batch = next(jl.batch(hugging_face(image=photos), 3))
    assert batch["image"].shape == (3, 4, 5, 3)
    assert batch["image"][:, 0, 0, 0].tolist() == batch["id"].tolist() == [0, 1, 2]


def test_a_hugging_face_stream_resumes_in_a_later_pass_and_starts_the_next_one_afresh():
    dataset = hugging_face(x=[[n] * (1 + n % 9) for n in range(COUNT)])

    def start():
        return jl.pack(jl.batch(dataset, 8, collate=list), 4, 2, split=True)

    whole = list(start())
    for done in (1, 9):  # The first of these states goes back to before the first example.
        batches, resumed = start(), start()
        first(done, batches)
        resumed.set_state(batches.get_state())
        assert_same(list(resumed), whole[done:])
    assert_same(list(start()), whole)


def test_a_hugging_face_stream_resumes_in_the_saved_epoch():
    dataset = hugging_face()
    dataset.set_epoch(3)
    batches, resumed = jl.batch(dataset, 4), jl.batch(hugging_face(), 4)
    first(2, batches)
    resumed.set_state(batches.get_state())
    assert_same(list(resumed), list(batches))


def test_a_state_that_the_user_loaded_into_a_hugging_face_stream_is_its_start():
    dataset = hugging_face()
    first(5, dataset)
    dataset.load_state_dict(dataset.state_dict())
    batches, resumed = jl.batch(dataset, 4), jl.batch(hugging_face(), 4)
    resumed.set_state(batches.get_state())
    assert joined(batches)["id"].tolist() == joined(resumed)["id"].tolist() == [*range(5, COUNT)]


def test_a_pytorch_iterable_dataset():
    torch = pytest.importorskip("torch")

    class Images(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((torch.full((3, 4, 4), float(n)), n) for n in range(4))

    (batch,) = jl.batch(Images(), 4)
    images = np.arange(4, dtype=np.float32).repeat(48).reshape(4, 3, 4, 4)
    assert_same(batch, (images, np.arange(4)))


def test_each_stream_describes_itself_and_its_source():
    queue = jl.RebatchingQueue(8)
    assert repr(jl.rebatch(queue.batches(2), 3)) == (
        f"<rebatch: 3 rows at a time, from <batches: 2 rows at a time, from {queue!r}>>"
    )
    with jl.pack(jl.batch(Counter(), 4, collate=list), 16, 2) as packed:
        pass
    assert repr(packed) == (
        "<pack: 2 bins of length 16, closed, from <batch: 4 examples at a time, from <Counter>>>"
    )
