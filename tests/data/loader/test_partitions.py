"""`partitions` and `shuffle_memory`: what a shard reads, and how well rows mix."""

import contextlib
import inspect
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jaxlayers as jl
from tests.data.helpers import Rows, assert_same, first, joined, our_threads
from tests.data.loader.test_block_reader import columns, parquet
from tests.data.sources.files.file_server import serving
from tests.data.sources.files.test_parquet import write
from tests.subprocesses import run_python


def check_partitions(source, rows, count, batch_size, last_batch, shuffle):
    """`source` holds the ids from 0 to `rows`."""
    options = {"partitions": count, "last_batch": last_batch, "shuffle": shuffle, "epochs": 2}
    whole = list(jl.DataLoader(source, batch_size, **options))
    for shards in (n for n in range(2, count + 1) if count % n == 0):
        if last_batch == "keep" and rows % batch_size % shards:
            continue
        parts = [
            list(jl.DataLoader(source, batch_size, shard=(i, shards), workers=i % 2, **options))
            for i in range(shards)
        ]
        assert_same(list(map(joined, zip(*parts, strict=True))), whole)
        for i, part in enumerate(map(joined, parts)):
            ids = (part[0] if last_batch == "pad" else part)["id"]
            assert rows * i // shards <= ids.min() <= ids.max() < rows * (i + 1) // shards
    for epoch in map(joined, (whole[: len(whole) // 2], whole[len(whole) // 2 :])):
        ids = epoch[0]["id"][epoch[1]] if last_batch == "pad" else epoch["id"]
        assert len(set(ids)) == len(ids) == rows - (last_batch == "drop") * (rows % batch_size)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([1, 2, 3, 4, 6]),
    st.integers(1, 9),
    st.integers(0, 150),
    st.sampled_from(["drop", "keep", "pad"]),
    st.booleans(),
)
@pytest.mark.usefixtures("either_way")
def test_shards_take_their_own_rows_of_the_same_batches(
    tmp_path, count, size, more, last_batch, shuffle
):
    rows = more + count * (size if last_batch == "drop" else 1)
    source = parquet(tmp_path, 0, rows, group=17)
    check_partitions(source, rows, count, count * size, last_batch, shuffle)


def test_many_rows_in_memory():
    rows = 200_003
    check_partitions(columns(0, rows), rows, 3, 9000, "pad", True)
    one, two = joined(jl.DataLoader(np.arange(rows), 9000, partitions=3, epochs=2)).reshape(2, -1)
    assert (one == two).mean() < 0.01
    assert (abs(np.diff(one)) == 1).mean() < 0.01


def test_the_order_is_pinned(tmp_path, request):
    def start():
        loader = jl.DataLoader(parquet(tmp_path), 6, partitions=3, seed=1)
        return loader.peek()["id"].tolist(), iter(loader).get_state()["layout"]

    unshuffled = jl.DataLoader(np.arange(11), 4, partitions=2, shuffle=False, last_batch="keep")
    assert [batch.tolist() for batch in unshuffled] == [[0, 1, 5, 6], [2, 3, 7, 8], [4, 9, 10]]
    assert start() == ([458, 589, 2199, 2178, 3999, 3706], "3-partitions-rows")
    request.getfixturevalue("in_blocks")
    assert start() == ([1148, 1041, 2437, 2554, 3236, 3605], "3-partitions-f0826e12192ba7b2")


@pytest.mark.usefixtures("either_way")
def test_a_state_resumes_on_other_shards_and_with_no_other_partitions(tmp_path):
    source = parquet(tmp_path)
    options = {"batch_size": 240, "partitions": 6, "epochs": 2, "last_batch": "pad"}
    expected = list(jl.DataLoader(source, **options))
    for done in (5, 16, 20):
        batches = iter(jl.DataLoader(source, shard=(1, 2), **options))
        first(done, batches)
        state = json.loads(json.dumps(batches.get_state()))
        batches.close()
        shards = [iter(jl.DataLoader(source, shard=(i, 3), **options)) for i in range(3)]
        for shard in shards:
            shard.set_state(state)
        assert_same(list(map(joined, zip(*shards, strict=True))), expected[done:])
    for shuffle in (True, False):
        loaders = [jl.DataLoader(source, 12, shuffle=shuffle, partitions=n) for n in (None, 2, 3)]
        for one, other in zip(loaders, loaders[1:] + loaders[:1], strict=True):
            with pytest.raises(ValueError, match="partitions"):
                iter(one).set_state(iter(other).get_state())


def add_noise(row, rng):
    return row | {"noise": rng.random()}


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("kind", ["split", "subset", "mix", "row_transform"])
def test_with_other_sources_and_options(tmp_path, kind):
    one, other = parquet(tmp_path, 0, 1000, 50), parquet(tmp_path, 1000, 1300, 50)
    source, extra = {
        "split": (jl.split(jl.concatenate([one, other], labels=[0, 1]), [0.7, 0.3])[0], {}),
        "subset": (jl.subset(one, lambda batch: batch["id"] % 3 > 0), {}),
        "mix": (jl.mix([one, other], [1, 1], length=2000), {}),
        "row_transform": (one, {"row_transform": add_noise}),
    }[kind]
    options = {"batch_size": 48, "partitions": 4, "last_batch": "pad", **extra}
    whole = list(jl.DataLoader(source, **options))
    shards = [list(jl.DataLoader(source, shard=(i, 2), **options)) for i in range(2)]
    assert_same(list(map(joined, zip(*shards, strict=True))), whole)
    assert set(joined(shards[0])[0]["id"]).isdisjoint(joined(shards[1])[0]["id"])
    rows, mask = joined(whole)
    if kind == "mix":
        counts = np.bincount(rows["id"][mask])
        assert (set(counts[:1000]), set(counts[1000:])) == ({1}, {3, 4})
        assert all((batch["id"] < 1000).sum() == 24 for batch, _ in whole[:-1])
    else:
        assert_same(np.sort(rows["id"][mask]), source[:]["id"])


@pytest.mark.usefixtures("in_blocks")
@pytest.mark.slow
def test_worker_processes(tmp_path):
    source = parquet(tmp_path, 0, 300, 20)
    options = {"partitions": 4, "shard": (1, 2), "collate": jl.pad_to({}), "workers": 1}
    assert_same(*(list(jl.DataLoader(source, 40, processes=x, **options)) for x in (True, False)))


@pytest.mark.usefixtures("in_blocks")
def test_partitions_share_their_threads(tmp_path):
    batches = iter(jl.DataLoader(parquet(tmp_path, group=50), 64, partitions=32, workers=2))
    next(batches)
    assert len(our_threads()) <= 6


def test_a_shard_asks_a_dataset_for_its_own_rows_only():
    source = Rows(100)
    list(jl.DataLoader(source, 20, partitions=4, shard=(1, 2)))
    assert set(source.read) - {0} == set(range(50, 100))


def epochs_of_a_shard(url, index):
    # Padded, the rows take 270 MB, and so are read in blocks.
    for most in (1, 1400):
        source = jl.from_parquet(url + "/a.parquet", max_lengths=most)
        loader = jl.DataLoader(source, 300, partitions=6, last_batch="pad", shard=(index, 3))
        yield [row for batch, mask in loader for row in batch["id"][mask].tolist()]


@pytest.mark.slow
def test_each_of_three_shards_fetches_a_third_and_another_process_agrees(tmp_path):
    rows, rng = 50_003, np.random.default_rng(0)
    hits = pa.ListArray.from_arrays(np.zeros(rows + 1, np.int32), np.float32([]))
    x = pa.FixedSizeListArray.from_arrays(rng.random(rows * 25), 25)
    table = {"id": np.arange(rows), "hits": hits, "x": x}
    path = write(tmp_path / "a.parquet", table, row_group_size=700, use_dictionary=False)
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(serving(tmp_path)) for _ in range(3)]
        code = f"import jaxlayers as jl\n{inspect.getsource(epochs_of_a_shard)}"
        code += f"print(list(epochs_of_a_shard({servers[2].url!r}, 2)))"
        other = stack.enter_context(ThreadPoolExecutor()).submit(run_python, code)
        epochs = [list(epochs_of_a_shard(servers[index].url, index)) for index in (0, 1)]
        epochs.append(json.loads(other.result().stdout))
    for server in servers:
        assert 1 / 3 < server.sent / 2 / path.stat().st_size < 1.2 / 3
    in_memory, in_blocks = (np.concatenate(ids) for ids in zip(*epochs, strict=True))
    assert (in_memory != in_blocks).any()
    assert sorted(in_memory) == sorted(in_blocks) == list(range(rows))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partitions": 0}, "partitions must be at least 1"),
        ({"partitions": 5}, "batch_size=12 must be a multiple of partitions=5"),
        ({"partitions": 12, "last_batch": "pad"}, "needs at least as many rows"),
        ({"partitions": 4, "shard": (0, 3)}, "partitions=4 must be a multiple of the 3 shards"),
        ({"partitions": 2, "sampling_weights": np.ones(10)}, "an equal share of each batch"),
        ({"partitions": 2, "groups": np.ones(10), "group_size": 2}, "an equal share of each batch"),
        ({"shuffle_memory": 512}, "shuffle_memory, in bytes, must be at least 1048576"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        jl.DataLoader(np.arange(10), 12, **{"last_batch": "pad"} | options)


def classes_in_a_batch(loader):
    return np.mean([len(set(batch["label"])) for batch in loader])


def widened(columns):
    """Adds lists that `max_lengths=200` pads, so that under two blocks of 400 rows fit a MiB."""
    return columns | {"hits": [[0]] * 4000}


TWO_LANES = {"shuffle_memory": 1 << 20}


@pytest.mark.usefixtures("in_blocks")
@pytest.mark.parametrize(
    "type_", [int, *(pytest.param(x, marks=pytest.mark.slow) for x in (float, str, "folders"))]
)
@pytest.mark.parametrize("partitions", [None, 2])
def test_a_sorted_file_is_warned_of_and_mixes_in_the_memory_named(tmp_path, type_, partitions):
    labels = np.arange(10).repeat(400)
    if type_ == "folders":
        pq.write_to_dataset(pa.table(widened({"label": labels})), tmp_path, ["label"])
    else:
        write(tmp_path / "a.parquet", widened({"label": labels.astype(type_)}), row_group_size=420)
    source = jl.split(jl.from_parquet(tmp_path, max_lengths=200), [0.9, 0.1])[0]
    with pytest.warns(UserWarning, match="sorted by 'label'.* only 2 of the 1[01] blocks") as told:
        poor = jl.DataLoader(source, 256, partitions=partitions, **TWO_LANES)
    assert told[0].filename == __file__
    memory = int(re.search(r"shuffle_memory=(\d+) \* 2\*\*20", str(told[0].message))[1]) << 20
    good = jl.DataLoader(source, 256, partitions=partitions, shuffle_memory=memory)
    assert classes_in_a_batch(poor) < 7
    assert classes_in_a_batch(good) > 9.9
    with pytest.raises(ValueError, match="layout="):
        iter(good).set_state(iter(poor).get_state())


@pytest.mark.usefixtures("in_blocks")
def test_no_warning_of_ids_mixed_classes_or_an_unshuffled_loader(tmp_path):
    rng = np.random.default_rng(0)
    table = {"id": np.arange(4000), "label": rng.integers(10, size=4000), "n": rng.poisson(3, 4000)}
    write(tmp_path / "a.parquet", widened(table), row_group_size=400)
    source = jl.from_parquet(tmp_path, max_lengths=200)
    assert classes_in_a_batch(jl.DataLoader(source, 256, **TWO_LANES)) == 10
    write(tmp_path / "a.parquet", widened({"label": np.sort(table["label"])}), row_group_size=400)
    source = jl.from_parquet(tmp_path, max_lengths=200)
    assert classes_in_a_batch(jl.DataLoader(source, 256, shuffle=False, **TWO_LANES)) < 2


@pytest.mark.usefixtures("in_blocks")
def test_memory_also_mixes_one_huge_row_group(tmp_path, scale_down):
    scale_down(LARGEST_BLOCK_BYTES=3200)
    labels = np.arange(10).repeat(400)
    source = jl.from_parquet(write(tmp_path / "a.parquet", {"label": labels}))
    loader = jl.DataLoader(source, 200, shuffle_memory=1 << 20)
    assert classes_in_a_batch(loader) == 10
    assert_same(np.sort(joined(loader)["label"]), labels)
