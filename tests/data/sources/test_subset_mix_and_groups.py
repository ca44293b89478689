"""Which rows an epoch holds: `subset`, `mix` and `groups`."""

import json
import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlayers as jl
from tests.data.helpers import Rows, assert_same, first, joined


def parquet(path, ids):
    pq.write_table(pa.table({"id": ids}), path, row_group_size=37)
    return jl.from_parquet(path)


def assert_shards_and_resumes(source, size, **options):
    def run(**more):
        return iter(jl.DataLoader(source, size, epochs=3, **options, **more))

    whole = list(run())
    shards = [run(shard=(index, 2), workers=index) for index in range(2)]
    assert_same([joined(slices) for slices in zip(*shards, strict=True)], whole)
    for stop in (1, len(whole) // 3, len(whole) - 2):
        with run(shard=(1, 2)) as stopped, run() as resumed:
            first(stop, stopped)
            resumed.set_state(json.loads(json.dumps(stopped.get_state())))
            assert_same(list(resumed), whole[stop:])


@given(st.lists(st.integers(-20, 19)).filter(lambda rows: len(rows) != 20 or set(rows) - {0, 1}))
def test_a_subset_is_what_numpy_indexes(rows):
    x = np.arange(40).reshape(20, 2)
    assert_same(jl.subset(x, rows)[:], x[np.array(rows, int)])


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("form", ["numbers", "mask", "function"])
def test_a_subset_of_a_file_gives_each_of_its_rows_once(tmp_path, form):
    train = jl.split(parquet(tmp_path / "x", range(900)), [0.8, 0.2])[0]

    def cut(batch):
        return (batch["id"] % 7 > 1) & (batch["id"] // 200 != 1)

    mask = cut(train[:])
    part = jl.subset(train, {"numbers": np.flatnonzero(mask), "mask": mask, "function": cut}[form])
    part, expected = pickle.loads(pickle.dumps(part)), train[:]["id"][mask]
    assert_same(joined(jl.DataLoader(part, 64, shuffle=False, last_batch="keep"))["id"], expected)
    assert_same(np.sort(joined(jl.DataLoader(part, 64, last_batch="keep"))["id"]), expected)
    assert_shards_and_resumes(part, 64)


@pytest.mark.usefixtures("in_blocks")
def test_a_large_file_is_cut_block_by_block_and_in_its_stored_order(tmp_path):
    source, shown = parquet(tmp_path / "x", range(200)), []
    jl.subset(source, lambda batch: shown.append(len(batch["id"])) or batch["id"] < 5)
    assert shown == [37] * 5 + [15]
    with pytest.raises(ValueError, match=r"np\.sort"):
        jl.subset(source, [5, 2])
    assert sorted(jl.DataLoader(jl.subset(source, [2, 2, 150]), 3).peek()["id"]) == [2, 2, 150]
    both = jl.concatenate([source, jl.subset({"id": np.arange(9)}, [5, 2])])
    assert jl.DataLoader(both, 202, shuffle=False).peek()["id"][-2:].tolist() == [5, 2]


def test_a_subset_reads_only_its_rows_and_a_function_sees_ragged_ones():
    rows = Rows(10)
    part = jl.subset(rows, [7, 3])
    assert not rows.read
    assert jl.DataLoader(part, 2, shuffle=False).peek().tolist() == rows.read == [7, 3]
    texts = [{"x": [1] * (n % 5)} for n in range(300)]
    assert len(jl.subset(texts, lambda batch: [len(x) > 2 for x in batch["x"]])) == 120


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ([4], IndexError, "Row 4 is out of range for 4"),
        ([0.0, 1.0], TypeError, "float64"),
        ([[0]], TypeError, r"\[1, 1\]"),
        ([1, 0, 1, 1], ValueError, "like a mask"),
        (np.zeros(4, np.uint8), ValueError, "like a mask"),
        ([True], ValueError, "1 entries.*4 rows"),
        (lambda x: x % 2, ValueError, r"must return bool\[4\].*int64"),
        (lambda x: True, ValueError, r"returned bool\[\]"),
    ],
)
def test_subset_refuses(rows, error, message):
    with pytest.raises(error, match=message):
        jl.subset(np.arange(4), rows)


def assert_no_early_repeat(drawn, rows):
    """All rows come before any comes again."""
    for start in range(0, len(drawn), len(rows)):
        epoch = list(drawn[start : start + len(rows)])
        assert len(set(epoch)) == len(epoch)
        assert set(epoch) <= set(rows)


@given(
    st.lists(st.tuples(st.integers(1, 40), st.floats(0.01, 9)), min_size=1, max_size=7),
    st.integers(1, 90),
    st.integers(1, 20),
)
def test_any_range_of_batches_of_a_mix_is_in_proportion_and_no_row_repeats_early(
    parts, length, size
):
    sizes, weights = zip(*parts, strict=True)
    source = jl.mix([np.arange(n) for n in sizes], weights, labels=range(len(sizes)), length=length)
    batches = list(jl.DataLoader(source, size, epochs=4, last_batch="keep", workers=0))
    rows, labels = joined(batches)
    ends = np.cumsum([len(batch[0]) for batch in batches]) - 1
    assert len(rows) == 4 * length
    for label, (count, weight) in enumerate(parts):
        ahead = np.cumsum(labels == label) - np.arange(1, len(rows) + 1) * weight / sum(weights)
        assert np.ptp([0, *ahead[ends]]) <= np.ceil(np.log2(len(parts))) + 1e-6
        assert_no_early_repeat(rows[labels == label], range(count))


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("collate", [None, jl.pad_to({})])
def test_a_mix_of_files_and_a_dataset(tmp_path, collate):
    files = [parquet(tmp_path / "a", range(500)), parquet(tmp_path / "b", range(1000, 1090))]
    dataset = [{"id": np.int16(2000 + i)} for i in range(7)]
    source = jl.mix([jl.mix(files, [5, 3]), dataset, []], [8, 2, 0], length=400)
    ids = joined(jl.DataLoader(source, 50, epochs=3, collate=collate))["id"]
    assert np.bincount(ids // 1000).tolist() == [600, 360, 240]
    for index, rows in enumerate([range(500), range(1000, 1090), range(2000, 2007)]):
        assert_no_early_repeat(ids[ids // 1000 == index], rows)
    epochs = ids[ids // 1000 == 1].reshape(4, 90)
    assert len({tuple(epoch) for epoch in [*epochs, np.sort(epochs[0])]}) == 5
    assert_shards_and_resumes(source, 48, last_batch="pad", collate=collate)


@pytest.mark.parametrize("width", [3, 5000])
def test_a_mix_of_arrays_gives_the_rows_that_their_ids_name(width):
    x = np.random.default_rng(0).random((90, width)).astype(np.float32)
    whole = {"id": np.arange(90), "x": x, "name": np.arange(90).astype(str).astype(object)}
    parts = [
        jl.subset(whole, range(40)),
        jl.split({**whole, "x": np.asfortranarray(x)}, [0.5, 0.5])[0],
        jl.concatenate([{**whole, "id": np.arange(90, dtype=np.int8)}]),
    ]
    for weights in ([6, 3, 1], [1, 6, 3], [3, 1, 6]):
        source = jl.mix(parts, weights, labels=[[0, 0], [1, 1], [2, 2]])
        batch = joined(jl.DataLoader(source, 10))
        assert np.bincount(batch.pop("label")[:, 1]).tolist() == [17 * w for w in weights]
        assert_same(batch, {name: leaf[batch["id"]] for name, leaf in whole.items()})
    assert_shards_and_resumes(source, 10, last_batch="pad")


def test_a_mix_far_into_a_run_is_computed_and_keeps_its_shares():
    class Numbers(jl.Source):
        def __len__(self):
            return 10**10

        def read(self, rows):
            return rows.copy()

    source = jl.mix([Numbers(), Numbers()], [3, 1], labels=[0, 1])
    assert source[[4, 16 * 10**9]][0].tolist() == [3, 2 * 10**9]
    loader = jl.DataLoader(source, 100)
    loader.set_epoch(10**12)
    assert loader.peek()[1].sum() == 25


def test_a_mix_of_ragged_rows_gets_labels():
    source = jl.mix([[{"x": [1]}, {"x": [2, 2]}], {"x": [[3] * 3, []]}], [1, 1], labels=["a", "b"])
    batch = jl.DataLoader(source, 4, shuffle=False, collate=jl.pad_to(3)).peek()
    assert batch["label"].tolist() == ["a", "b", "a", "b"]
    assert batch["x_length"].tolist() == [1, 3, 2, 0]
    with pytest.raises(ValueError, match="pad_to"):
        jl.DataLoader(source, 4).peek()


X = np.arange(8)
MIX = jl.mix([X, X], [1, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jl.mix([X, X], [1]), ValueError, "2 sources"),
        (lambda: jl.mix([X, X], [1, -1]), ValueError, "none negative"),
        (lambda: jl.mix([X, X], [0, 0]), ValueError, "not all zero"),
        (lambda: jl.mix([X, X], [1, np.nan]), ValueError, "finite"),
        (lambda: jl.mix([X, X[:0]], [1, 1]), ValueError, r"sources\[1\] is empty"),
        (lambda: jl.mix(X, [1]), TypeError, "list of one or more"),
        (lambda: jl.DataLoader(jl.mix([X, {"x": X}], [1, 1]), 2), ValueError, "one structure"),
        (lambda: jl.split(MIX, [0.5, 0.5]), TypeError, "mix the results"),
        (lambda: jl.subset(MIX, [0]), TypeError, "mix the results"),
        (lambda: jl.concatenate([MIX]), TypeError, "mix the results"),
        (lambda: jl.DataLoader(MIX, 2, sampling_weights=[1] * 16), ValueError, "only one"),
        (lambda: jl.DataLoader(MIX, 2, groups=[1] * 16, group_size=2), ValueError, "only one"),
        (lambda: jl.DataLoader(X, 4, groups=X), ValueError, "go together"),
        (lambda: jl.DataLoader(X, 4, groups=X, group_size=3), ValueError, "multiple"),
        (lambda: jl.DataLoader(X, 4, groups=X[1:], group_size=2), ValueError, "one label a row"),
        (lambda: jl.DataLoader(X, 4, groups=X, group_size=2), ValueError, "fill 0 groups"),
        (lambda: jl.DataLoader(X, 4, groups=X * np.nan, group_size=2), ValueError, "missing"),
        (lambda: jl.DataLoader(X, 4, groups=X, group_size=1, last_batch="keep"), ValueError, "pad"),
    ],
)
def test_mix_and_groups_refuse(call, error, message):
    with pytest.raises(error, match=message):
        call()


def start_of(source, layout=None, **options):
    """Returns the first batch and the layout, of the order that `layout` names if it is given."""
    batches = iter(jl.DataLoader(source, 6, seed=1, **options))
    if layout is not None:
        batches.set_state(batches.get_state() | {"layout": layout})
    return next(batches).tolist(), batches.get_state()["layout"]


@pytest.mark.parametrize("unused", [X, MIX])
def test_the_order_of_a_mix_is_pinned_whatever_has_no_weight(unused):
    source = jl.mix([X, unused, X + 10], [2, 0, 1], length=24)
    for rows, layout, options in [
        ([0, 16, 2, 7, 15, 1], "mix-706e11885cb17bd4", {}),
        ([3, 11, 1, 7, 14, 6], "2-partitions-01df2ec1775b34c2", {"partitions": 2}),
    ]:
        assert start_of(source, layout, **options) == (rows, layout)


def test_the_order_of_groups_is_pinned():
    assert start_of(np.arange(24), groups=np.arange(24) % 3, group_size=2) == (
        [10, 22, 18, 15, 2, 17],
        "groups-2-679654fc2f1337e6",
    )


def test_a_state_does_not_resume_on_other_weights_or_groups():
    for one, other in [
        (jl.DataLoader(MIX, 2), jl.DataLoader(jl.mix([X, X], [2, 1]), 2)),
        (jl.DataLoader(MIX, 2), jl.DataLoader(jl.mix([X, X[:0], X], [1, 0, 1]), 2)),
        [jl.DataLoader(X, 2, groups=groups, group_size=2) for groups in (X % 2, X // 4)],
    ]:
        with pytest.raises(ValueError, match="layout"):
            iter(other).set_state(iter(one).get_state())


@given(st.lists(st.integers(4, 30), min_size=4, max_size=12), st.integers(1, 4), st.integers(1, 4))
def test_batches_are_runs_of_distinct_labels_as_far_as_the_counts_allow(counts, classes, size):
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(counts)), counts))
    rows = np.arange(len(labels))
    loader = jl.DataLoader(rows, classes * size, groups=labels, group_size=size, workers=0)
    epoch = np.array(list(loader))
    assert len(epoch) == sum(n // size for n in counts) // classes == len(loader)
    assert len(np.unique(epoch)) == epoch.size
    runs = labels[epoch].reshape(len(epoch), classes, size)
    assert (runs == runs[..., :1]).all()
    for batch in runs[..., 0]:
        for label, times in Counter(batch).items():
            assert times <= -(-(counts[label] // size) // len(epoch))


@given(st.lists(st.integers(1, 9), min_size=5, max_size=9), st.integers(2, 5), st.integers(0, 99))
def test_the_padded_last_batch_has_distinct_labels_too(counts, per_batch, seed):
    labels = np.repeat(range(len(counts)), counts)
    options = {"groups": labels, "group_size": 1, "last_batch": "pad", "seed": seed, "workers": 0}
    batches = [rows[mask] for rows, mask in jl.DataLoader(labels, per_batch, **options)]
    assert len(set(batches[-1])) == len(batches[-1]) or len(batches[-1]) == per_batch
    if max(counts) <= len(batches) and counts.count(len(batches)) <= len(batches[-1]):
        assert all(len(set(batch)) == len(batch) for batch in batches)


@pytest.mark.parametrize("shuffle", [False, True])
def test_padded_groups_mark_each_row_once(shuffle):
    labels = np.array(list("abacabadabacabaeaab"))
    options = {"groups": labels, "group_size": 3, "last_batch": "pad", "shuffle": shuffle}
    rows, mask = joined(jl.DataLoader(np.arange(19), 6, **options))
    assert sorted(rows[mask]) == list(range(19))
    assert all(len(set(run)) == 1 for run in labels[rows].reshape(-1, 3))
    assert_shards_and_resumes(np.arange(19), 6, **options)


def test_groups_meet_other_labels_and_drop_other_rows_in_each_epoch():
    labels = np.arange(20 * 9) % 20
    batches = np.array(
        list(jl.DataLoader(np.arange(180), 8, groups=labels, group_size=2, epochs=20))
    )
    assert len(np.unique(batches)) == 180
    pairs = {(a, b) for batch in labels[batches] for a in batch for b in batch}
    assert len(pairs) > 0.95 * 400


def test_groups_warn_of_labels_that_are_too_small_and_refuse_a_large_file(tmp_path, in_blocks):
    with pytest.warns(UserWarning, match="1 labels, such as 1, .* never drawn"):
        jl.DataLoader(X, 2, groups=X // 7, group_size=2)
    with pytest.raises(ValueError, match="too large to read row by row"):
        jl.DataLoader(parquet(tmp_path / "x", X), 2, groups=X % 2, group_size=2)
