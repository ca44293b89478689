"""The same data gives the same arrays, or the same refusal, wherever it enters the pipeline."""

from decimal import Decimal

import datasets
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlayers as jl
from tests.data.helpers import assert_same, joined


def loaded(source):
    return joined(jl.DataLoader(source, 4, shuffle=False, last_batch="keep", workers=0))


def queued(batch):
    queue = jl.RebatchingQueue(8)
    queue.enqueue_many(batch)
    return queue.dequeue(4)


def through_own_source(batch):
    class Own(jl.Source):
        def __len__(self):
            return 4

        def read(self, rows):
            return batch

    return Own()[:]


def prefetched(batch):
    with jax.enable_x64(True):
        (result,) = jl.prefetch_to_device([batch])
    leaves = jax.tree.leaves(result)
    assert all(isinstance(x, jax.Array) == (x.dtype.kind in "biuf") for x in leaves)
    return result


ENTRANCES = {
    "loader": loaded,
    "concatenate": lambda batch: jl.concatenate([batch])[:],
    "mix": lambda batch: loaded(jl.mix([batch], [1])),
    "own source": through_own_source,
    "rebatch": lambda batch: joined(jl.rebatch([batch], 3)),
    "queue": queued,
    "prefetcher": prefetched,
}
# Each makes a batch of one library's types from an Arrow table.
FORMS = {
    "Arrow table": lambda table: pa.concat_tables([table[:1], table[1:]]),
    "record batch": lambda table: table.to_batches()[0],
    "Arrow arrays": lambda table: dict(zip(table.column_names, table.columns, strict=True)),
    "pandas": lambda table: table.to_pandas(integer_object_nulls=True).set_axis([3, 1, 2, 0]),
    "pandas over Arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas series": lambda table: dict(table.to_pandas(integer_object_nulls=True).items()),
    "polars": pl.from_arrow,
    "polars series": lambda table: pl.from_arrow(table).to_dict(),
}
every_entrance = pytest.mark.parametrize("enter", ENTRANCES.values(), ids=ENTRANCES)
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)

EXPECTED = {
    "id": 2**60 + np.arange(4),
    "hash": np.array([2**64 - 1, 1, 2**63 + 1, 2**53 + 1], np.uint64),
    "x": np.float32([0.5, np.nan, 2, 3]),
    "flag": np.array([True, False, True, True]),
    "text": np.array(["a", "bcd", "", "ghijk"], object),
    "category": np.array(["cat", "dog", "cat", "ox"], object),
    "time": np.array(["2020", "NaT", "2021", "2022"], "M8[us]"),
    "vector": 2**60 + np.arange(8).reshape(4, 2),
}
TABLE = pa.table(
    {name: pa.array(x, from_pandas=True) for name, x in EXPECTED.items() if x.ndim == 1}
    | {"category": pa.array(EXPECTED["category"]).dictionary_encode()}
    | {"vector": EXPECTED["vector"].tolist()}
)


@every_entrance
@every_form
def test_tables_and_series_keep_their_columns_and_values(enter, form):
    assert_same(enter(form(TABLE)), EXPECTED)


@every_entrance
@every_form
def test_a_null_that_no_dtype_can_hold_is_refused_by_name(enter, form):
    for values in ([1, None, 3, 4], ["a", None, "c", "d"], [True, None, False, True]):
        with pytest.raises(ValueError, match=r"\['y'\](\[1\])? holds a null"):
            enter(form(pa.table({"y": values})))


@every_entrance
def test_a_column_of_dicts_or_tuples_is_opened(enter):
    cells = [
        {"id": 2**60 + n, "at": {"x": n or None, "y": [n, 0.5]}, "s": "a" * n} for n in range(4)
    ]
    cells[1]["at"]["x"] = 1.0
    frame = pd.DataFrame({"meta": cells, "pair": [(n, n / 2) for n in range(4)]})
    at = {"x": np.array([np.nan, 1, 2, 3]), "y": np.array([[n, 0.5] for n in range(4)])}
    meta = {"id": EXPECTED["id"], "at": at, "s": np.array(["", "a", "aa", "aaa"], object)}
    assert_same(enter(frame), {"meta": meta, "pair": (np.arange(4), np.arange(4) / 2)})
    for odd, message in [
        ({"b": "x"}, "all rows need one structure"),
        (None, "all rows need one structure"),
        ({"a": None}, r"\['a'\] holds a null"),
    ]:
        for cells in ([odd] + [{"a": "x"}] * 3, [{"a": "x"}] * 3 + [odd]):
            with pytest.raises(ValueError, match=message):
                enter(pd.DataFrame({"meta": cells}))


def test_a_stream_holds_the_dicts_of_a_lone_series_by_reference():
    infos = [{"lives": 3}, {}, {"won": True}, {}]
    assert queued({"info": pd.Series(infos)})["info"].tolist() == infos


@every_form
def test_lists_of_different_lengths_stay_apart_in_a_stream(form):
    lists = [[1, 2], [3], [2**60 + 1, 5, 6], [7]]
    batch = joined(jl.rebatch([form(pa.table({"x": lists}))], 3))
    assert [row.tolist() for row in batch["x"]] == lists


@every_form
def test_a_row_may_be_a_table(form):
    row = form(TABLE.select(["id", "x"]))
    (packed,) = jl.pack([[row, row]], 8, 1)
    padded = jl.DataLoader([row, row], 2, collate=jl.pad_to(4)).peek()
    stacked = jl.DataLoader([row, row], 2).peek()
    for batch in (packed, padded, stacked):
        for name in ("id", "x"):
            assert_same(batch[name].ravel(), np.tile(EXPECTED[name], 2))


def test_polars_categories_and_enums_come_as_their_values():
    for dtype in (pl.Categorical, pl.Enum(["ox", "dog", "cat"])):
        series = pl.Series(EXPECTED["category"].tolist(), dtype=dtype)
        assert_same(loaded(series), EXPECTED["category"])
        with pytest.raises(ValueError, match="holds a null"):
            loaded(pl.Series(["ox", None], dtype=dtype))


@given(st.lists(st.integers(0, 2**64 - 1) | st.integers(0, 9), min_size=1, max_size=9))
def test_python_integers_stay_exact(values):
    rows = [{"h": h} for h in values]
    halves = [{"h": values[:1]}, {"h": values[1:] or values}]
    results = [
        loaded({"h": values})["h"],
        loaded(pd.DataFrame({"h": pd.Series(values, dtype=object)}))["h"],
        jl.DataLoader(rows, len(rows), shuffle=False).peek()["h"],
        jl.concatenate(halves)[: len(values)]["h"],
        next(jl.rebatch([{"h": values}], 9))["h"],
        jl.pad_to(9)([values])["values"][0, : len(values)],
        np.concatenate(jl.concatenate([{"h": [values[:1], values[1:], []]}])[:]["h"]),
        next(jl.pack([[np.array([h]) for h in values]], 9, 1))["values"][0, : len(values)],
    ]
    for result in results:
        assert result.dtype == (np.uint64 if max(values) >= 2**63 else np.int64)
        assert result.tolist() == values


def test_every_batch_of_a_datasets_hashes_has_one_dtype():
    hashes = np.random.default_rng(0).integers(0, 2**64, 64, np.uint64)
    for source in ([{"h": h} for h in hashes.tolist()], datasets.Dataset.from_dict({"h": hashes})):
        for wrapped in (source, jl.concatenate([source]), jl.mix([source], [1])):
            assert_same(joined(jl.DataLoader(wrapped, 1, shuffle=False))["h"], hashes)


def test_hashes_that_label_groups_stay_distinct():
    labels = [2**63 + 1, 2**63 + 2, 1] * 2
    for batch in jl.DataLoader(np.arange(6), 2, groups=labels, group_size=2, epochs=8):
        assert batch[0] % 3 == batch[1] % 3


@pytest.mark.parametrize("values", [[2**53 + 1, 0.5], [0.5, 2**63 - 1], [-1, 2**63 + 1]])
@pytest.mark.parametrize(
    "load",
    [
        lambda values: loaded({"x": values}),
        lambda values: loaded([{"x": x} for x in values]),
        lambda values: loaded(jl.concatenate([np.array([x]) for x in values])),
        lambda values: loaded(jl.mix([np.array([x]) for x in values], [1, 1])),
        lambda values: next(jl.rebatch([{"x": values}], 2)),
        lambda values: jl.pad_to(1)([np.array([x]) for x in values]),
    ],
)
def test_an_integer_that_promotion_would_change_is_refused(load, values):
    with pytest.raises(ValueError, match=r"holds the integer .* which would change"):
        load(values)


def test_large_floats_and_integers_that_a_float_holds_are_accepted():
    values = [2**60, 1e300, np.inf, 0.5]
    assert_same(loaded({"x": values})["x"], np.array(values))


def test_a_column_whose_slices_differ_in_dtype_is_refused():
    class Words:
        shape, dtype = (2,), np.dtype(str)

        def __getitem__(self, rows):
            return np.array(["a", "bcd"][rows], str)

    with pytest.raises(TypeError, match="slices differ in dtype"):
        loaded(jl.mix([Words()], [1]))


def test_ids_that_are_stored_as_decimals_are_not_rounded():
    assert_same(loaded(pa.array([Decimal(3), Decimal(4)])), np.array([3.0, 4.0]))
    with pytest.raises(ValueError, match="float64 would round"):
        loaded(pa.array([Decimal(2**60 + 1)]))
