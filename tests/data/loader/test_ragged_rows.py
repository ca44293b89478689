"""Ragged rows: `row_transform`, `collate` and `pad_to`."""

from collections import UserDict

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlayers as jl
from tests.data.helpers import assert_same, first, joined

LISTS = [[1, 2, 3], [], [4], [5, 6], [7, 8, 9, 10], [11]]
COLUMNS = {"id": list(range(6)), "x": LISTS}
ROWS = [{"id": i, "x": x} for i, x in enumerate(LISTS)]
SOURCES = {
    "rows": ROWS,
    "mappings": [UserDict(row) for row in ROWS],
    "lists": COLUMNS,
    "arrays": {"id": np.arange(6), "x": [np.array(x, int) for x in LISTS]},
    "pandas": pd.DataFrame(COLUMNS),
    "polars": pl.DataFrame(COLUMNS),
    "arrow": pa.concat_tables([pa.table(COLUMNS)] * 2).slice(6),
}
every_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


def padded(lists, length, fill=0):
    return np.array([(x + [fill] * length)[:length] for x in lists])


@every_source
@pytest.mark.usefixtures("either_way")
def test_ragged_rows_are_padded(source):
    collate = jl.pad_to({"x": 4}, pad_value=-1)
    halves = jl.concatenate([jl.subset(source, [0, 1]), jl.subset(source, range(2, 6))])
    for part in (source, halves, jl.split(source, [1.0])[0]):
        batch = joined(jl.DataLoader(part, 1, collate=collate))
        assert sorted(batch["id"]) == list(range(6))
        lists = [LISTS[i] for i in batch["id"]]
        assert_same(batch["x"], padded(lists, 4, -1))
        assert_same(batch["x_length"], np.int32([len(x) for x in lists]))


@every_source
def test_the_error_for_ragged_rows_names_the_remedies(source):
    with pytest.raises(ValueError, match=r"\['x'\].*jl.pad_to.*jl.pack.*row_transform"):
        jl.DataLoader(source, 6).peek()


@given(st.lists(st.lists(st.integers(-9, 9), max_size=6), min_size=1), st.integers(1, 7))
def test_pad_to_agrees_with_padding_by_hand(lists, length):
    batch = jl.pad_to(length, pad_value=7, truncate=True)(lists)
    assert_same(batch["values"], padded(lists, length, 7))
    assert batch["values_length"].tolist() == [min(len(x), length) for x in lists]


def test_pad_to_keeps_other_axes_dtypes_and_leaves():
    rows = [
        {"graph": {"nodes": np.ones((n, 2), np.float16)}, "size": [n, n], "words": ["a"] * n}
        for n in (1, 2)
    ]
    batch = jl.pad_to({"graph.nodes": 3, "words": 2}, pad_value={"words": "_"})(rows)
    assert_same(batch["graph.nodes"], np.float16(np.tri(2, 3)[..., None].repeat(2, axis=2)))
    assert batch["words"].tolist() == [["a", "_"], ["a", "a"]]
    assert batch["size"].tolist() == [[1, 1], [2, 2]]
    assert "size_length" not in batch


@pytest.mark.usefixtures("either_way")
def test_lists_from_a_file_lose_their_own_padding(tmp_path):
    pq.write_table(pa.table(COLUMNS), tmp_path / "x.parquet", row_group_size=2)
    source = jl.from_parquet(tmp_path / "x.parquet", max_lengths=9)
    batch = jl.DataLoader(source, 6, shuffle=False, collate=jl.pad_to(5, pad_value=-1)).peek()
    assert_same(batch["x"], padded(LISTS, 5, -1))


def test_lists_of_lists_and_images_of_mixed_sizes_arrive_as_they_are():
    images = [np.arange(h * w * 3, dtype=np.uint8).reshape(h, w, 3) for h, w in [(2, 3), (4, 1)]]
    nested = pa.array([[[1], [2, 3]], [[4, 5, 6]]])
    source = {"image": images, "nested": nested, "pairs": pa.array([[[1, 2]], [[3, 4], [5, 6]]])}
    rows = jl.DataLoader(source, 2, shuffle=False, collate=list).peek()
    assert_same([row["image"] for row in rows], images)
    assert [[x.tolist() for x in row["nested"]] for row in rows] == nested.to_pylist()
    assert rows[1]["pairs"].tolist() == [[3, 4], [5, 6]]


@pytest.mark.parametrize(
    ("collate", "rows", "error", "message"),
    [
        (jl.pad_to(3), ROWS, ValueError, "a row of 4 values.*truncate=True"),
        (jl.pad_to({"y": 3}), ROWS, ValueError, r"names 'y'.*\['x'\]"),
        (jl.pad_to(4, pad_value=0.5), ROWS, ValueError, "cannot hold pad_value"),
        (jl.pad_to(4), [([1], 0)], TypeError, "returns a dict"),
        (jl.pad_to(4), [{"x": [1]}, {"y": [1]}], ValueError, "same leaves"),
        (jl.pad_to(4), [{"x": [1]}, {"x": 1}], ValueError, "scalar"),
        (jl.pad_to(4), [np.ones((1, 2)), np.ones((1, 3))], ValueError, "Only the first axis"),
        (jl.pad_to(4), [{"x": [1], "x_length": 2.5}], ValueError, "rename it"),
    ],
)
def test_pad_to_refuses(collate, rows, error, message):
    with pytest.raises(error, match=message):
        collate(rows)


@pytest.mark.parametrize("null", [None, pd.NA, pd.NaT])
@pytest.mark.parametrize("size", [1, 2])
def test_a_null_in_a_row_is_nan_or_nat(null, size):
    rows = [{"t": np.datetime64("2020-01-02"), "x": 1.0}, {"t": null, "x": null}]
    expected = {"t": np.array(["2020-01-02", "NaT"], "M8[D]"), "x": np.array([1, np.nan])}
    assert_same(joined(jl.DataLoader(rows, size, shuffle=False)), expected)


def noisy(row, rng):
    return {"row": row, "noise": rng.random(), "child": rng.spawn(1)[0].random()}


@pytest.mark.usefixtures("either_way")
def test_a_rows_random_numbers_depend_on_seed_epoch_and_position_alone(tmp_path):
    pq.write_table(pa.table({"id": range(24)}), tmp_path / "x.parquet", row_group_size=5)
    source = jl.from_parquet(tmp_path / "x.parquet")

    def run(size=6, **options):
        return iter(jl.DataLoader(source, size, epochs=2, row_transform=noisy, **options))

    whole = joined(run())
    assert len({*whole["noise"], *whole["child"], *joined(run(seed=1))["noise"]}) == 3 * 48
    assert_same(joined(run(4, workers=0)), whole)
    shards = [run(shard=(index, 3)) for index in range(3)]
    assert_same(joined(x for batch in zip(*shards, strict=True) for x in batch), whole)
    stopped, resumed = run(), run()
    head = first(5, stopped)
    resumed.set_state(stopped.get_state())
    stopped.close()
    assert_same(joined([*head, *resumed]), whole)


@pytest.mark.parametrize("kind", ["rows", "columns", "objects"])
@pytest.mark.parametrize("collate", [None, list, lambda rows: np.stack(rows)])
def test_a_row_may_be_changed_and_an_array_reused(kind, collate):
    arrays = [np.arange(n) for n in (1, 2, 3)]
    source = {
        "rows": [{"x": x} for x in arrays],
        "columns": {"x": arrays},
        "objects": {"x": np.array(arrays, object)},
    }[kind]
    total = np.zeros(1)

    def add(row, rng):
        row["x"] += 1
        total[0] = row.pop("x").sum()
        return total

    options = {"shuffle": False, "epochs": 2, "workers": 0, "collate": collate}
    batches = list(jl.DataLoader(source, 3, row_transform=add, **options))
    assert np.ravel(batches).tolist() == [1, 3, 6] * 2


@pytest.mark.parametrize("values", [np.zeros(2), [0.0, 0.0]])
def test_a_list_that_starts_with_a_number_is_copied_in_depth(values):
    def add(row, rng):
        row["pair"][1][0] += 1
        return row["pair"][1][0]

    loader = jl.DataLoader([{"pair": [7, values]}], 1, epochs=2, row_transform=add, workers=0)
    assert np.ravel(list(loader)).tolist() == [1, 1]
    assert list(values) == [0, 0]


def test_collate_runs_between_the_transforms_and_under_a_mask():
    loader = jl.DataLoader(
        np.arange(3),
        2,
        shuffle=False,
        last_batch="pad",
        row_transform=lambda row, rng: int(row) + 1,
        collate=list,
        transform=lambda rows, rng: [str(row) for row in rows],
    )
    assert [(rows, mask.tolist()) for rows, mask in loader] == [
        (["1", "2"], [True, True]),
        (["3", "3"], [True, False]),
    ]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"collate": "list"}, TypeError, "collate must be a function"),
        ({"collate": lambda rows: None}, TypeError, "collate returned None"),
        ({"collate": lambda rows: next(iter([]))}, RuntimeError, "StopIteration"),
        ({"collate": lambda rows: rows[1:], "last_batch": "pad"}, ValueError, "returned 1"),
        ({"row_transform": lambda row, rng: None}, TypeError, "returned None.*subset"),
        ({"row_transform": lambda row, rng: next(iter([]))}, RuntimeError, "StopIteration"),
        ({"row_transform": lambda row, rng: row.y}, AttributeError, "row 0 of batch 0 of epoch 0"),
        ({"processes": 2}, TypeError, "workers=n"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        list(jl.DataLoader(np.arange(4), 2, **options))


@pytest.mark.parametrize("rows", [[1, 2, 3], ["some", "text"], [{"text": "some"}], [{}]])
def test_rows_with_nothing_to_pad_or_pack_are_refused(rows):
    with pytest.raises(TypeError, match="hold lists or arrays"):
        jl.pad_to(4)(rows)
    with pytest.raises(TypeError, match="hold lists or arrays"):
        next(jl.pack([rows], 4, 1))


@pytest.mark.parametrize("row", [{"a.b": [1], "a": {"b": [2]}}, {1: [1], "1": [2]}])
def test_no_leaf_takes_the_name_of_another(row):
    with pytest.raises(ValueError, match="two leaves"):
        jl.pad_to(2)([row])


def test_text_pads_strings_only():
    assert jl.pad_to(2)([np.array(["ab"])])["values"].tolist() == [["ab", ""]]
    with pytest.raises(ValueError, match="cannot hold pad_value='<pad>'"):
        jl.pad_to(2, pad_value="<pad>")([[1]])


def test_rebatch_does_not_cut_through_the_rows_in_a_list():
    rows = jl.DataLoader({"x": np.ones((4, 3))}, 2, collate=list)
    for stream in (rows, jl.prefetch_to_device(rows, start=False)):
        with pytest.raises(TypeError, match="collate=list"):
            jl.rebatch(stream, 2)


def test_a_stage_knows_of_an_end_that_a_state_adds_or_removes():
    ends, endless = (jl.rebatch(jl.DataLoader(np.arange(4), 2, epochs=n), 3) for n in (1, None))
    ending = ends.get_state()
    ends.set_state(endless.get_state())
    assert ends.endless
    ends.set_state(ending)
    assert not ends.endless


@pytest.mark.parametrize(
    ("slip", "error", "message"),
    [
        (lambda rows: next(iter([])), RuntimeError, "raised StopIteration"),
        (lambda rows: rows[:1], ValueError, "must give (each row|one for each)"),
    ],
)
def test_a_source_cannot_end_a_run_early_or_lose_rows(slip, error, message):
    class Own(jl.Source):
        def __len__(self):
            return 6

        def read(self, rows):
            return slip(rows) if len(rows) > 1 else rows.copy()

    class Dataset:
        __len__, __getitem__, __getitems__ = Own.__len__, None, staticmethod(slip)

    for source, collate in ((Own(), list), (jl.mix([Own(), np.arange(6)], [1, 1]), None)):
        with pytest.raises(error, match=message):
            list(jl.DataLoader(source, 6, collate=collate))
    with pytest.raises(error, match=message):
        list(jl.DataLoader(Dataset(), 6))


def test_a_label_that_pandas_marks_as_missing_is_named():
    labels = pd.Series(["a", None], dtype="string")
    with pytest.raises(ValueError, match=r"groups\[1\] is missing"):
        jl.DataLoader(np.arange(2), 1, groups=labels, group_size=1)
