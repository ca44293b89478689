import io
import pickle
import threading
import traceback

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from tqdm import tqdm

import jaxlayers as jl
from tests.data.helpers import PATIENCE, Rows, assert_same, assert_threads_end, first, joined
from tests.subprocesses import run_python


@given(st.integers(1, 300), st.integers(1, 40), st.sampled_from(["drop", "keep", "pad"]))
def test_an_epoch_has_each_row_once(rows, batch_size, last_batch):
    rows += batch_size * (last_batch == "drop")
    source = {"id": np.arange(rows), "x": np.arange(2.0 * rows).reshape(rows, 2)}
    loader = jl.DataLoader(source, batch_size, last_batch=last_batch)
    batches = list(loader)
    assert len(batches) == len(loader)
    seen = joined(batches)
    if last_batch == "pad":
        assert {(len(batch["id"]), len(mask)) for batch, mask in batches} == {(batch_size,) * 2}
        seen, mask = seen
        assert mask.tolist() == [True] * rows + [False] * (-rows % batch_size)
        ids = seen["id"][mask]
    else:
        ids = seen["id"]
    assert len(set(ids)) == len(ids) == rows - rows % batch_size * (last_batch == "drop")
    assert_same(seen["x"], source["x"][seen["id"]])


def test_unshuffled_rows_come_in_order():
    source = np.arange(150_001)
    assert_same(joined(jl.DataLoader(source, 999, shuffle=False, last_batch="keep")), source)


@pytest.mark.parametrize(("workers", "read_ahead"), [(0, None), (1, 1), (3, 2), (2, 7), (4, 500)])
@pytest.mark.parametrize("batch_size", [700, 1000])
def test_order_depends_on_seed_and_epoch_alone(workers, read_ahead, batch_size):
    source = np.arange(140_000)
    options = {"epochs": 2, "workers": workers, "read_ahead": read_ahead}
    whole_epochs = list(jl.DataLoader(source, len(source), epochs=2))
    assert_same(joined(jl.DataLoader(source, batch_size, **options)), joined(whole_epochs))
    assert_same(np.sort(whole_epochs[1]), source)


def test_seeds_and_epochs_have_their_own_orders():
    loaders = [jl.DataLoader(np.arange(50), 50, seed=seed, epochs=3) for seed in range(3)]
    assert len({tuple(batch) for loader in loaders for batch in loader}) == 9


def test_each_iter_goes_on_with_the_next_epoch():
    expected = list(jl.DataLoader(np.arange(20), 10, epochs=6))
    loader = jl.DataLoader(np.arange(20), 10, epochs=2)
    assert_same(list(loader), expected[:4])
    assert_same(first(1, loader), expected[4:5])
    assert_same(list(loader), expected[8:])


@pytest.mark.parametrize("wrap", [iter, jl.prefetch_to_device])
def test_an_endless_loader_goes_on_after_the_last_epoch_handed_out(wrap):
    source = np.arange(20, dtype=np.int32)
    expected = list(jl.DataLoader(source, 10, epochs=4))
    loader = jl.DataLoader(source, 10, epochs=None)
    assert_same(first(3, wrap(loader)), expected[:3])
    assert_same(first(2, wrap(loader)), expected[4:6])
    assert_same(first(1, wrap(loader)), expected[6:7])
    assert loader
    with pytest.raises(TypeError, match="for ever"):
        len(loader)


@pytest.mark.parametrize("epochs", [1, None])
def test_peek_shows_the_next_batch_and_moves_nothing(epochs):
    def noisy(batch, rng):
        return batch + rng.random()

    options = {"epochs": epochs, "last_batch": "pad", "shard": (1, 2), "transform": noisy}
    loader, untouched = (jl.DataLoader(np.arange(20), 8, **options) for _ in range(2))
    for _ in range(2):
        shown, expected = loader.peek(), first(3, untouched)
        assert_same([shown, *first(3, loader)], [expected[0], *expected])


@pytest.mark.parametrize("epochs", [1, None])
def test_set_epoch_chooses_where_the_next_run_starts(epochs):
    expected = list(jl.DataLoader(np.arange(20), 20, epochs=6))
    loader = jl.DataLoader(np.arange(20), 20, epochs=epochs)
    running = iter(loader)
    for epoch in (4, 0, 2):
        loader.set_epoch(epoch)
        first(3, running)
        assert_same(first(1, loader) + first(1, loader), expected[epoch : epoch + 2])
    with pytest.raises(ValueError, match="epoch must be at least 0"):
        loader.set_epoch(-1)


@pytest.mark.parametrize(
    "transform",
    [
        lambda batch: {"x": batch["x"][:2], "y": batch["y"]},
        lambda batch: (np.tile(batch["x"], 2), 0.5),
        lambda batch: batch["x"].tolist()[1:],
    ],
)
def test_under_a_mask_a_transform_must_keep_the_rows(transform):
    def loader(transform, last_batch="pad"):
        source = {"x": np.arange(10), "y": np.arange(10)}
        return jl.DataLoader(source, 4, last_batch=last_batch, transform=lambda b, _: transform(b))

    with pytest.raises(ValueError, match=r"got 4 rows but returned \d in batch"):
        list(loader(transform))
    assert len(list(loader(transform, "keep"))) == 3
    assert len(list(loader(lambda batch: batch | {"edges": np.ones((9, 2)), "scale": 2}))) == 3


@given(st.integers(1, 99), st.integers(1, 5), st.integers(1, 4), st.sampled_from(["drop", "pad"]))
def test_shards_are_slices_of_the_global_batch(rows, local, count, last_batch):
    source = np.arange(rows + local * count * (last_batch == "drop"))
    options = {"batch_size": local * count, "epochs": 2, "last_batch": last_batch}
    shards = [jl.DataLoader(source, shard=(index, count), **options) for index in range(count)]
    assert_same(
        list(map(joined, zip(*shards, strict=True))), list(jl.DataLoader(source, **options))
    )


def test_shards_share_a_short_batch():
    loader = jl.DataLoader(np.arange(12), 8, shuffle=False, last_batch="keep", shard=(1, 2))
    assert [batch.tolist() for batch in loader] == [[4, 5, 6, 7], [10, 11]]


def test_weighted_draws_follow_the_weights():
    weights = np.tile([0, 1, 3, 0, 4, 0], 10) * 1e307
    loader = jl.DataLoader(np.arange(60), 60, sampling_weights=weights, epochs=200)
    counts = np.bincount(joined(loader), minlength=60)
    assert not counts[weights == 0].any()
    assert stats.chisquare(counts[weights > 0], np.tile([150, 450, 600], 10)).pvalue > 1e-3


def test_every_batch_gets_its_own_random_numbers_whatever_the_workers():
    def draws(workers):
        options = {"epochs": 2, "workers": workers, "transform": lambda _, rng: rng.random()}
        return [
            number
            for seed in (0, 1)
            for index in (0, 1)
            for number in jl.DataLoader(np.arange(40), 4, seed=seed, shard=(index, 2), **options)
        ]

    assert len(set(draws(3))) == 80
    assert draws(3) == draws(0)


def test_transforms_run_side_by_side_and_do_not_see_the_mask():
    barrier = threading.Barrier(3, timeout=PATIENCE)

    def double(batch, rng):
        barrier.wait()
        batch *= 2
        return batch

    source = np.arange(5)
    loader = jl.DataLoader(source, 2, shuffle=False, last_batch="pad", transform=double, workers=3)
    assert_same(joined(loader), (np.array([0, 2, 4, 6, 8, 8]), np.arange(6) < 5))
    assert_same(source, np.arange(5))


def test_a_transform_may_refill_one_buffer():
    buffer = np.empty(2, int)
    loader = jl.DataLoader(
        np.arange(8), 2, shuffle=False, workers=1, transform=lambda x, _: np.add(x, 1, out=buffer)
    )
    assert_same(joined(loader), np.arange(1, 9))


def test_a_kept_view_outlasts_the_reuse_of_memory():
    source = np.arange(64, dtype=np.int32)[:, None].repeat(50_000, axis=1)
    loader = jl.DataLoader(source, 2, shuffle=False, epochs=3, read_ahead=2)
    kept = [batch[:, ::1000].T.view(np.uint32) for batch in loader]
    assert [view[-1].tolist() for view in kept] == [[i, i + 1] for i in range(0, 64, 2)] * 3


@pytest.mark.parametrize("read_ahead", [1, 3])
def test_reads_as_far_ahead_as_asked(read_ahead):
    source = Rows(100)
    batches = iter(jl.DataLoader(source, 2, workers=2, read_ahead=read_ahead))
    assert not source.read
    for handed_out in range(1, 10):
        next(batches)
        source.wait_for_reads(2 * (handed_out + read_ahead))
        assert len(source.read) == 2 * (handed_out + read_ahead)


@pytest.mark.parametrize("workers", [0, 3])
def test_an_error_comes_after_the_batches_before_it(workers):
    def fail_at_five(row):
        if row == 5:
            raise KeyError("no such image")

    batches = iter(jl.DataLoader(Rows(20, fail_at_five), 2, shuffle=False, workers=workers))
    assert_same(joined(first(2, batches)), np.arange(4))
    with pytest.raises(KeyError, match="no such image") as caught:
        next(batches)
    text = "".join(traceback.format_exception(caught.value))
    assert "fail_at_five" in text
    assert "source[5]" in text
    assert batches.get_state()["batch"] == 2


def test_a_stray_stop_iteration_does_not_end_the_epoch_in_silence():
    def stop(*_):
        raise StopIteration

    for loader in (jl.DataLoader(Rows(4, stop), 2), jl.DataLoader(np.ones(4), 2, transform=stop)):
        with pytest.raises(RuntimeError, match="StopIteration"):
            list(loader)


def test_a_transform_that_forgets_to_return_is_an_error():
    with pytest.raises(TypeError, match="returned None"):
        list(jl.DataLoader(np.ones(4), 2, transform=lambda batch, rng: None))


@pytest.mark.parametrize("wrap", [lambda loader: loader, iter, jl.prefetch_to_device])
@pytest.mark.parametrize(("epochs", "total"), [(2, 10), (None, None)])
def test_tqdm_knows_the_total(wrap, epochs, total):
    with tqdm(wrap(jl.DataLoader(np.arange(10), 2, epochs=epochs)), file=io.StringIO()) as bar:
        assert bar.total == total
        assert len(first(10, bar)) == 10


@pytest.mark.parametrize("name", ["batch_size", "shuffle", "transform"])
def test_an_option_cannot_be_assigned(name):
    class Named(jl.DataLoader):
        def __init__(self, value):
            super().__init__(np.arange(4), 2)
            setattr(self, name, value)

    with pytest.raises(AttributeError, match=f"assigning {name} would have no effect"):
        setattr(jl.DataLoader(np.arange(4), 2), name, 10)
    assert getattr(Named(10), name) == 10


def test_a_loader_takes_attributes_that_are_not_options():
    loader = jl.DataLoader(np.arange(4), 2)
    loader.name, loader.dataset = "train", [1]
    assert (loader.name, loader.dataset, len(list(loader))) == ("train", [1], 2)


@pytest.mark.parametrize("wrap", [iter, jl.prefetch_to_device])
def test_closing_a_loader_ends_its_iterators_and_it_can_be_used_again(wrap):
    loader = jl.DataLoader(np.arange(4, dtype=np.int32), 4, epochs=None, shuffle=False)
    batches = wrap(loader)
    next(batches)
    loader.close()
    assert_threads_end()
    assert len(first(1000, batches)) < 1000
    assert next(wrap(loader)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_grows_is_an_error_at_the_next_epoch(workers):
    source = Rows(6)
    loader = jl.DataLoader(source, 2, epochs=None, workers=workers, read_ahead=1)
    batches = iter(loader)
    next(batches)
    source.length = 8
    assert len(first(2, batches)) == 2
    for go_on in (batches.__next__, loader.__iter__, loader.peek):
        with pytest.raises(ValueError, match=r"had 6 rows .* but has 8"):
            go_on()


def test_a_loader_pickles_with_its_options_and_its_next_epoch():
    loader = jl.DataLoader(np.arange(40), 4, workers=2)
    list(loader)
    copy = pickle.loads(pickle.dumps(loader))
    assert repr(copy) == repr(loader)
    assert_same(list(copy), list(loader))


@pytest.mark.slow
def test_no_memory_is_kept_once_all_loaders_are_gone():
    run_python("""
        import tracemalloc
        import numpy as np
        import jaxlayers as jl

        source = np.zeros((64, 2**18), np.uint8)
        tracemalloc.start()
        loader = jl.DataLoader(source, 8, workers=0)
        last = list(loader)[-1]
        assert tracemalloc.get_traced_memory()[0] >= source.nbytes
        del loader
        assert tracemalloc.get_traced_memory()[0] < 1.5 * last.nbytes
        del last
        assert tracemalloc.get_traced_memory()[0] < 2**20
    """)


def test_repr():
    source = {"x": np.ones((2000, 3), np.float32), "y": np.ones(2000, bool)}
    loader = jl.DataLoader(source, 64, workers=2)
    assert repr(loader) == (
        "DataLoader(<2,000 rows of {'x': float32[3], 'y': bool}>, batch_size=64, shuffle=True, "
        "seed=0, last_batch='drop', epochs=1, workers=2, processes=False; 31 batches an epoch, "
        "next epoch 0)"
    )
    batches = iter(loader)
    next(batches)
    assert repr(batches) == (
        "<DataLoader iterator at epoch 0, batch 1, 30 batches left, workers=2, processes=False>"
    )
    assert "<9 rows of a Rows>" in repr(jl.DataLoader(Rows(9), 3))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 11}, ValueError, "10 rows, fewer than batch_size=11"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"batch_size": 2.0}, TypeError, "batch_size must be an integer"),
        ({"seed": None}, TypeError, "seed must be an integer"),
        ({"epochs": 0}, ValueError, "epochs must be at least 1"),
        ({"workers": -1}, ValueError, "workers must be at least 0"),
        ({"read_ahead": 0}, ValueError, "read_ahead must be at least 1"),
        ({"workers": 10**5}, ValueError, "workers must be at most 256"),
        ({"read_ahead": 10**9}, ValueError, "read_ahead must be at most 10,000"),
        ({"batch_size": 10**10, "last_batch": "pad"}, ValueError, "at most 16,777,216"),
        ({"last_batch": True}, ValueError, "'drop', 'keep' or 'pad'"),
        ({"transform": 3}, TypeError, "transform must be a function"),
        ({"worker_init": 3}, TypeError, "worker_init must be a function of no arguments"),
        ({"shard": 1}, TypeError, "a pair"),
        ({"shard": (2, 2)}, ValueError, "index < count"),
        ({"shard": (0, 3)}, ValueError, "multiple of the 3 shards"),
        ({"shard": (0, 4), "last_batch": "keep"}, ValueError, "2 rows, which 4 shards"),
        ({"sampling_weights": [1] * 9}, ValueError, r"shape \(9,\) but the source has 10"),
        ({"sampling_weights": [1] * 9 + [-1]}, ValueError, r"sampling_weights\[9\] is -1"),
        ({"sampling_weights": [np.nan] * 10}, ValueError, r"sampling_weights\[0\] is nan"),
        ({"sampling_weights": [0] * 10}, ValueError, "all zero"),
        ({"sampling_weights": [1] * 10, "shuffle": False}, ValueError, "needs shuffle=True"),
    ],
)
def test_bad_options_fail_at_once(options, error, message):
    with pytest.raises(error, match=message):
        jl.DataLoader(np.arange(10), **{"batch_size": 4, **options})
