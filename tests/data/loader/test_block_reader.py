"""Sources too large for memory, with the limits scaled down to the size of small files."""

import json
import weakref
from collections import Counter

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import stats

import jaxlayers as jl
from tests.data.helpers import assert_same, assert_threads_end, first, joined, write_root

pytestmark = pytest.mark.usefixtures("in_blocks")
ROWS = 4003


def columns(start, stop):
    ids = np.arange(start, stop)
    return {"id": ids, "x": np.float32(ids / 2)}


def parquet(folder, start=0, stop=ROWS, group=203):
    path = folder / f"{start:05}.parquet"
    pq.write_table(pa.table(columns(start, stop)), path, row_group_size=group)
    return jl.from_parquet(path)


@pytest.fixture(params=["Parquet", "TTree", "RNTuple", "HDF5", "memmap"])
def source(request, tmp_path):
    if request.param == "Parquet":
        parquet(tmp_path, 0, 1000), parquet(tmp_path, 1000, ROWS)
        yield jl.from_parquet(tmp_path)
    elif request.param == "HDF5":
        with h5py.File(tmp_path / "a.h5", "w") as file:
            for name, column in columns(0, ROWS).items():
                big_endian = column.astype(column.dtype.newbyteorder())
                file.create_dataset(name, data=big_endian, chunks=203, compression="gzip")
            yield file
    elif request.param == "memmap":
        np.save(tmp_path / "id.npy", np.arange(ROWS))
        yield columns(0, ROWS) | {"id": np.load(tmp_path / "id.npy", mmap_mode="r")}
    else:
        clusters = [columns(start, min(start + 501, ROWS)) for start in range(0, ROWS, 501)]
        yield jl.from_root(write_root(tmp_path / "a.root", clusters, request.param), "events")


class Chunked:
    """A column like HDF5's, with a weak reference to each block that was read from it."""

    shape, dtype, chunks = (40_000,), np.dtype(np.int64), (500,)

    def __init__(self):
        self.decoded = []

    def __getitem__(self, rows):
        block = np.arange(*rows.indices(*self.shape))
        if len(block):
            self.decoded.append(weakref.ref(block))
        return block

    def held(self):
        return sum(reference() is not None for reference in self.decoded)


def ids(source, batch_size=100, **options):
    rows = joined(jl.DataLoader(source, batch_size, last_batch="keep", **options))
    assert_same(rows["x"], np.float32(rows["id"] / 2))
    return rows["id"]


def test_each_epoch_is_a_new_order_of_all_rows(source):
    one, two = ids(source, epochs=2).reshape(2, ROWS)
    assert_same(np.sort(one), np.arange(ROWS))
    assert_same(np.sort(two), np.arange(ROWS))
    assert (one == two).mean() < 0.01
    assert_same(ids(source, 777, workers=0), one)
    assert_same(ids(source, 7, workers=3, read_ahead=2), one)
    assert_same(ids(source, shuffle=False), np.arange(ROWS))


def test_shards_and_padding(source):
    options = {"batch_size": 300, "last_batch": "pad"}
    shards = [jl.DataLoader(source, shard=(index, 3), **options) for index in range(3)]
    whole = list(jl.DataLoader(source, **options))
    assert_same(list(map(joined, zip(*shards, strict=True))), whole)
    rows, mask = joined(whole)
    assert_same(np.sort(rows["id"][mask]), np.arange(ROWS))


def test_resume_at_every_point(source):
    batches = iter(jl.DataLoader(source, 900, epochs=2))
    states, expected = zip(*[(batches.get_state(), next(batches)) for _ in range(8)], strict=True)
    for done, state in enumerate(states):
        batches.set_state(json.loads(json.dumps(state)))
        assert_same(tuple(batches), expected[done:])


def test_a_split_has_the_rows_that_it_has_in_memory(source):
    def parts(source):
        train, test = jl.split(source, [0.85, 0.15], seed=3)
        return test, *jl.split(train, [0.1, 0.9])

    for ours, theirs in zip(parts(source), parts(np.arange(ROWS)), strict=True):
        assert_same(np.sort(ids(ours)), theirs[:])
        assert_same(ours[::50]["id"], theirs[::50])


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, 600), st.integers(1, 400)), min_size=1, max_size=6))
@pytest.mark.slow
def test_any_sizes_of_files_and_row_groups(tmp_path, layouts):
    edges = np.cumsum([1] + [rows for rows, _ in layouts])
    parts = [
        parquet(tmp_path, *edges[i : i + 2], 9 + group) for i, (_, group) in enumerate(layouts)
    ]
    source = jl.concatenate([*parts, columns(0, 1)])
    assert_same(np.sort(ids(source)), np.arange(edges[-1]))


def test_a_split_across_strata(tmp_path):
    source = parquet(tmp_path, 0, 2**17, group=2**15 - 1)
    ours, theirs = (jl.split(s, [0.01, 0.99])[0] for s in (source, np.arange(2**17)))
    assert_same(ids(ours, shuffle=False), theirs[:])


@pytest.mark.parametrize("change", [lambda s: s, lambda s: jl.split(s, [0.7, 0.3])[0]])
def test_each_block_is_decoded_once_and_few_are_held(change):
    column = Chunked()
    held = [column.held() for _ in jl.DataLoader(change(column), 50, read_ahead=4)]
    assert len(column.decoded) == 80
    assert 4 <= max(held) <= 3 * 4  # lanes


def test_resume_decodes_no_skipped_block():
    batches = iter(jl.DataLoader(column := Chunked(), 50))
    batches.set_state(batches.get_state() | {"batch": 799})
    assert len(list(batches)) == 1
    assert len(column.decoded) == 4


def test_classes_keep_their_shares_through_the_epoch(tmp_path):
    signal, background = parquet(tmp_path, 0, 2000, 2000), parquet(tmp_path, 2000, 20_000, 1000)
    labelled = jl.split(jl.concatenate([signal, background], labels=[1, 0]), [0.8, 0.2])[0]
    rows = joined(jl.DataLoader(labelled, 256))
    assert_same(rows["label"] == 1, rows["id"] < 2000)
    for drawn in (rows["id"], ids(jl.from_parquet(tmp_path))[: 256 * 78]):
        np.testing.assert_allclose((drawn < 2000).reshape(-1, 256).mean(axis=1), 0.1, atol=0.02)


def test_one_sorted_row_group_is_mixed_throughout(tmp_path):
    drawn = ids(parquet(tmp_path, group=ROWS))
    assert abs(stats.spearmanr(drawn, np.arange(ROWS)).statistic) < 0.1
    assert (abs(np.diff(drawn)) == 1).mean() < 0.02


@pytest.mark.slow
def test_weighted_draws(tmp_path):
    weights = np.r_[np.zeros(15), np.full(5, 40.0), np.tile([1.0, 0, 0.2], 20)]
    drawn = ids(parquet(tmp_path, 0, 80, group=10), sampling_weights=weights, epochs=100)
    counts = np.bincount(drawn, minlength=80)
    assert not counts[weights == 0].any()
    expected = 8000 * weights[weights > 0] / weights.sum()
    assert stats.chisquare(counts[weights > 0], expected).pvalue > 1e-3


def test_a_huge_row_group_is_streamed_once(tmp_path, monkeypatch, scale_down):
    scale_down(LARGEST_BLOCK_BYTES=5000)
    calls = Counter()
    iter_batches = pq.ParquetFile.iter_batches

    def spy(self, size, *arguments, **options):
        calls["iter_batches"] += 1
        return iter_batches(self, size - 7, *arguments, **options)  # As with 2 GB of strings.

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", spy)
    source = parquet(tmp_path, group=ROWS)
    assert_same(ids(source, shuffle=False, workers=3), np.arange(ROWS))
    assert calls["iter_batches"] == 1
    with pytest.warns(UserWarning, match=r"00000\.parquet has a row group too large"):
        batches = iter(jl.DataLoader(source, 100, last_batch="keep", workers=3))
    head, state, rest = first(25, batches), batches.get_state(), list(batches)
    assert calls["iter_batches"] == 2
    assert_same(np.sort(joined(head + rest)["id"]), np.arange(ROWS))
    batches.set_state(state)
    assert_same(list(batches), rest)


def test_large_hdf5_rows_are_read_one_by_one_in_a_full_shuffle(tmp_path):
    source = {"image": np.arange(20 * 4096).reshape(20, 4096), "label": np.arange(20)}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("image", data=source["image"], chunks=(1, 4096), compression="lzf")
        file["label"] = source["label"]
        for options in ({}, {"sampling_weights": np.arange(20)}):
            assert_same(*(list(jl.DataLoader(s, 8, **options)) for s in (file, source)))


def test_a_state_from_files_with_other_row_groups_is_refused(tmp_path):
    state = iter(jl.DataLoader(parquet(tmp_path, group=100), 8)).get_state()
    with pytest.raises(ValueError, match="layout="):
        iter(jl.DataLoader(parquet(tmp_path, group=200), 8)).set_state(state)


def test_break_frees_threads_and_blocks(source):
    column = Chunked()
    for rows in (source, column):
        for _ in jl.prefetch_to_device(jl.DataLoader(rows, 10)):
            break
    assert_threads_end()
    assert column.decoded
    assert not column.held()
