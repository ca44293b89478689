import itertools
import json

import grain
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlayers as jl
from tests.data.helpers import assert_same, first, joined

LENGTHS = np.random.default_rng(0).integers(1, 17, 200)
TEXTS = {"x": [[row] * n for row, n in enumerate(LENGTHS.tolist())]}


def rows_of(source=TEXTS, **options):
    return jl.DataLoader(source, 10, collate=list, **{"last_batch": "keep", **options})


def unpacked(batches, names, fill=0):
    """Reads the rows back by their segment ids, and checks positions and padding on the way."""
    rows = []
    for batch in batches:
        for index in range(len(batch[names[0]])):
            ids = {name: batch[f"{name}_segment_ids"][index] for name in names}
            for name in names:
                assert (batch[name][index][ids[name] < 0] == fill).all()
                runs = [len(list(run)) for i, run in itertools.groupby(ids[name]) if i >= 0]
                positions = [p for n in runs for p in range(n)] + [0] * (ids[name] < 0).sum()
                assert batch[f"{name}_positions"][index].tolist() == positions
            for segment in range(max(x.max() for x in ids.values()) + 1):
                rows.append([batch[name][index][ids[name] == segment].tolist() for name in names])
    return sorted(rows)


@given(
    st.lists(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 9)), max_size=9), max_size=9),
    st.integers(1, 4),
    st.integers(0, 5),
)
def test_every_graph_comes_once_and_whole_and_any_state_resumes(sizes, bins, stop):
    count = itertools.count()
    batches = [
        [{"nodes": np.full((n, 2), i), "edges": [i] * e, "y": i} for (n, e), i in zip(x, count)]  # noqa: B905
        for x in sizes
    ]

    def run():
        stream = jl.DataLoader(batches or [[]], 1, collate=lambda x: x[0], shuffle=False, workers=0)
        return jl.pack(stream, {"nodes": 6, "edges": 9, "y": 3}, bins, pad_value=-7)

    whole = list(run())
    assert all(batch["nodes"].shape == (bins, 6, 2) for batch in whole)
    expected = [[[r["y"]], r["nodes"].tolist(), r["edges"]] for x in batches for r in x]
    assert unpacked(whole, ["y", "nodes", "edges"], -7) == expected
    stopped, resumed = run(), run()
    first(stop, stopped)
    state = json.loads(json.dumps(stopped.get_state()))
    resumed.set_state(state)
    assert resumed.get_state() == state
    assert_same(list(resumed), whole[stop:])


@pytest.mark.usefixtures("either_way")
@pytest.mark.slow
def test_a_file_is_packed_and_resumed_under_a_prefetcher(tmp_path):
    pq.write_table(pa.table(TEXTS), tmp_path / "x", row_group_size=30)
    source = jl.from_parquet(tmp_path / "x", max_lengths=20)

    def run():
        return jl.prefetch_to_device(jl.pack(rows_of(source, epochs=2), 32, 4))

    whole = [{name: np.asarray(x) for name, x in batch.items()} for batch in run()]
    assert unpacked(whole, ["x"]) == sorted([[x] for x in TEXTS["x"]] * 2)
    state = None
    for expected in whole:  # A new pipeline for every batch.
        with run() as batches:
            if state:
                batches.set_state(state)
            assert_same(next(batches), expected)
            state = batches.get_state()


def test_bins_are_as_full_as_grains():
    rows = [{"x": np.array(x)} for x in TEXTS["x"]]
    dataset = grain.MapDataset.source(rows).to_iter_dataset(grain.ReadOptions(0, 0))
    theirs = grain.experimental.FirstFitPackIterDataset(
        dataset, length_struct={"x": 24}, num_packing_bins=4
    )
    ours = joined(jl.pack([rows], 24, 4))["x_segment_ids"]
    assert (ours[:, 0] == 0).sum() <= len(list(theirs))


def test_no_row_waits_for_long_so_the_state_stays_small():
    # Larger rows keep arriving, and no two share a bin.
    source = {"x": [[0] * (9 if row % 50 == 0 else 10) for row in range(500)]}
    with jl.pack(rows_of(source, epochs=None), 16, 4) as batches:
        for _ in itertools.islice(batches, 200):
            assert batches.get_state()["rows"] <= 30


@pytest.mark.parametrize("count", [2, 6])
def test_shards_that_see_all_rows_end_together_and_share_a_state(count):
    whole = list(jl.pack(rows_of(), 16, 6))
    shards = [jl.pack(rows_of(), 16, 6 // count, shard=(index, count)) for index in range(count)]
    assert shards[1].shard == (1, count)
    assert_same([joined(slices) for slices in zip(*shards, strict=True)], whole)
    with jl.pack(rows_of(), 16, 6) as stopped:
        first(3, stopped)
        shards[1].set_state(stopped.get_state())
    assert_same(joined([next(shards[1])])["x"], np.split(whole[3]["x"], count)[1])
    shards[1].close()


def test_shards_with_their_own_rows_must_be_endless_and_keep_their_own_state():
    with pytest.raises(ValueError, match=r"wait for ever.*epochs=None.*shard=\(0, 1\)"):
        jl.pack(rows_of(shard=(0, 2)), 16, 2)
    one, again, other = (jl.pack(rows_of(shard=(i, 2), epochs=None), 16, 2) for i in (0, 0, 1))
    with one, again, other:
        seen = [{row[0][0] for row in unpacked(first(5, x), ["x"])} for x in (one, other)]
        assert not seen[0] & seen[1]
        again.set_state(one.get_state())
        assert_same(first(40, again), first(40, one))
        state = one.get_state()
        with pytest.raises(ValueError, match="run that ends"), pytest.warns(match="will stop"):
            again.set_state(state | {"source": state["source"] | {"end_epoch": 99}})
        assert_same(next(again), next(one))
        with pytest.raises(ValueError, match="their own state"):
            other.set_state(one.get_state())


def test_an_error_below_loses_no_row():
    whole, calls = list(jl.pack(rows_of(), 16, 3)), itertools.count()
    failing = rows_of(workers=0, transform=lambda rows, rng: 1 // (7 - next(calls)) * [] + rows)
    batches, got = jl.pack(failing, 16, 3), []
    with pytest.raises(ZeroDivisionError):
        got.extend(batches)
    batches.set_state(batches.get_state())
    assert_same([*got, *batches], whole)


def test_truncation_and_a_source_that_reuses_its_array():
    def batches():
        row = np.zeros(5, np.uint8)
        for value in (1, 2):
            row[:] = value
            yield [row]

    (batch,) = jl.pack(batches(), 3, 2, truncate=True)
    assert_same(batch["values"], np.uint8([[1, 1, 1], [2, 2, 2]]))


@pytest.mark.parametrize(
    ("batches", "length", "error", "message"),
    [
        ([[{"x": [1, 2, 3]}]], 2, ValueError, "3 values but a bin holds 2.*truncate"),
        ([{"x": np.ones((2, 2))}], 2, TypeError, "collate=list"),
        ([[{"x": [1], "y": 1}]], {"x": 2}, ValueError, "Give each leaf a length"),
        ([[{"x": [1]}], [{"y": [1]}]], 2, ValueError, "same leaves"),
        ([[{"x": [1], "x_positions": [0]}]], 2, ValueError, "adds itself"),
        ([], 0, ValueError, "at least 1"),
        ([], {"x": 2**30}, ValueError, "at most"),
    ],
)
def test_pack_refuses(batches, length, error, message):
    with pytest.raises(error, match=message):
        list(jl.pack(batches, length, 2))


def test_a_batch_that_no_memory_holds_is_refused_at_once():
    with pytest.raises(ValueError, match="length times batch_size must be at most"):
        jl.pack([], 2**24, 2**24)


@given(st.lists(st.integers(1, 40), max_size=12), st.integers(1, 3), st.integers(0, 9))
def test_split_loses_no_value_and_any_state_resumes(lengths, bins, stop):
    texts = [list(range(100 * row, 100 * row + n)) for row, n in enumerate(lengths)]
    rows = [{"x": x, "y": [-value for value in x], "id": row} for row, x in enumerate(texts)]

    def run():
        stream = jl.DataLoader([rows[:5], rows[5:]], 1, collate=lambda x: x[0], workers=0)
        return jl.pack(stream, {"x": 6, "y": 7, "id": 3}, bins, split=True)

    whole = list(run())
    expected = [
        [[row["id"]], row["x"][start : start + 6], row["y"][start : start + 6]]
        for row in rows
        for start in range(0, len(row["x"]), 6)
    ]
    assert unpacked(whole, ["id", "x", "y"]) == expected
    stopped, resumed = run(), run()
    first(stop, stopped)
    resumed.set_state(json.loads(json.dumps(stopped.get_state())))
    assert_same(list(resumed), whole[stop:])


def test_books_of_thousands_of_pieces_are_split_and_resumed():
    books = [{"x": np.arange(10_001) + 10_001 * book} for book in range(3)]
    batches = jl.pack(rows_of(books), 4, 300, split=True)
    start = first(3, batches)
    state, rest = batches.get_state(), list(batches)
    whole = joined(start + rest)
    assert sorted(whole["x"][whole["x_segment_ids"] >= 0]) == list(range(30_003))
    batches.set_state(state)
    assert_same(list(batches), rest)


def test_split_refuses_what_it_cannot_cut_alike():
    fits, too_long = ({"question": [1] * n, "answer": [2]} for n in (4, 5))
    assert len(list(jl.pack([[fits]], 4, 1, split=True))) == 1
    with pytest.raises(ValueError, match=r"\{'answer': 1, 'question': 5\}.*one length"):
        list(jl.pack([[too_long]], 4, 1, split=True))
    with pytest.raises(ValueError, match="both split=True and truncate=True"):
        jl.pack([], 4, 1, split=True, truncate=True)


@pytest.mark.parametrize("split", [False, True])
def test_a_state_with_the_other_split_is_refused(split):
    state = jl.pack(rows_of(), 16, 2, split=split).get_state()
    with pytest.raises(ValueError, match=f"split={split} but this pack has split={not split}"):
        jl.pack(rows_of(), 16, 2, split=not split).set_state(state)


def test_a_state_of_other_bins_is_refused():
    with pytest.raises(ValueError, match="length=16 but this pack has length=17"):
        jl.pack(rows_of(), 17, 2).set_state(jl.pack(rows_of(), 16, 2).get_state())


def test_saved_states_stand_for_these_orders():
    mixed = jl.mix([np.arange(5), np.arange(10, 13), np.arange(20, 24)], [0.5, 0.3, 0.2])
    mixed = iter(jl.DataLoader(mixed, 12))
    start = {"version": 1, "epoch": 0, "batch": 0, "end_epoch": 1, "rows": 12, "batch_size": 12}
    options = {"seed": 0, "shuffle": True, "last_batch": "drop", "sampling_weights": None}
    mixed.set_state(start | options | {"layout": "mix-b8b0dc1fda7952af"})  # As ff1fd97 saved it.
    grouped = jl.DataLoader(np.arange(12), 4, groups=np.arange(12) % 3, group_size=2)
    packed = list(jl.pack(rows_of(), 16, 2))[5]["x"]
    drawn = jl.DataLoader(
        np.arange(2), 2, row_transform=lambda row, rng: rng.bit_generator.random_raw() % 1000
    )
    found = [joined(mixed), joined(grouped), np.unique(packed), drawn.peek()]
    assert [x.tolist() for x in found] == [
        [1, 11, 2, 22, 4, 10, 3, 21, 0, 12, 3, 12],
        [6, 0, 10, 4, 9, 3, 5, 8, 11, 2, 7, 1],
        [0, 91, 158, 187],
        [588, 653],
    ]
