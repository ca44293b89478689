import tracemalloc
from collections import OrderedDict, UserDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlayers as jl
from tests.data.helpers import Rows, assert_same, joined


@given(
    st.integers(40, 200) | st.sampled_from([65_536, 131_073, 200_000]),
    st.lists(st.integers(0, 5), min_size=1, max_size=4).filter(any),
    st.integers(0, 9),
)
def test_parts_are_disjoint_and_cover_the_source(rows, shares, seed):
    fractions = np.array(shares) / sum(shares)
    parts = jl.split(np.arange(rows), fractions, seed=seed)
    np.testing.assert_allclose([len(part) for part in parts], fractions * rows, atol=1)
    assert all((np.diff(part[:]) > 0).all() for part in parts)
    assert_same(np.sort(joined([part[:] for part in parts])), np.arange(rows))


def test_a_part_is_spread_over_the_source_and_depends_on_the_seed():
    one, other = (jl.split(np.arange(300_000), [0.9, 0.1], seed=seed)[1][:] for seed in (0, 1))
    for bins in (one // 10_000, one % 30):
        np.testing.assert_allclose(np.bincount(bins), 1000, atol=120)
    assert len(np.intersect1d(one, other)) == pytest.approx(3000, rel=0.1)


@pytest.mark.slow
def test_splitting_a_billion_rows_reads_and_stores_none():
    source = Rows(10**9)
    tracemalloc.start()
    train, _ = jl.split(source, [0.9, 0.1])
    assert not source.read
    batch = next(iter(jl.DataLoader(train, 256, workers=0)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(batch)) == 256
    assert batch.max() > 9e8
    assert peak < 50e6


def test_indexing_a_source():
    source = jl.concatenate([{"x": np.arange(3)}, {"x": np.arange(3, 5)}])
    assert source[-1] == {"x": 4}
    assert_same(source[::-2], {"x": np.array([4, 2, 0])})
    assert_same(source[[3, 0, 3]], {"x": np.array([3, 0, 3])})
    assert_same(source[:0], {"x": np.arange(0)})
    with pytest.raises(IndexError, match="Row 5 is out of range for 5 rows"):
        source[5]
    with pytest.raises(TypeError, match="an integer, a slice"):
        source["x"]


@given(st.lists(st.integers(0, 20), min_size=1, max_size=5).filter(any))
def test_a_concatenation_loads_like_the_joined_arrays(sizes):
    parts = [{"x": 100 * i + np.arange(size), "a": np.ones(size)} for i, size in enumerate(sizes)]
    labels = np.arange(len(sizes)) + 7
    expected = joined(parts) | {"label": np.repeat(labels, sizes)}
    assert_same(
        list(jl.DataLoader(jl.concatenate(parts, labels=labels), 4, last_batch="pad")),
        list(jl.DataLoader(expected, 4, last_batch="pad")),
    )


def test_labels_for_tuples_arrays_and_datasets():
    x, labels = np.arange(2), np.array(["a", "a", "b", "b"])
    twice = np.tile(x, 2)
    assert_same(jl.concatenate([x, Rows(2)], labels=["a", "b"])[:], (twice, labels))
    assert_same(jl.concatenate([(x, x)] * 2, labels=["a", "b"])[:], (twice, twice, labels))


def test_dtypes_are_promoted():
    assert_same(jl.concatenate([np.int8([1]), np.float32([0.5])])[:], np.float32([1, 0.5]))
    assert_same(jl.concatenate([np.array(["a"]), np.array(["bcd"])])[:], np.array(["a", "bcd"]))


@pytest.mark.parametrize(
    "join", [jl.concatenate, lambda s, labels: jl.mix(s, [1, 1], labels=labels)]
)
def test_labels_leave_the_columns_of_an_ordered_dict_under_their_names(join):
    class Large(jl.Source):
        block_bytes = 2**40

        def __len__(self):
            return 4

        def read(self, rows):
            return OrderedDict(z=rows + 10, a=rows + 20, m=rows + 30)

    for part in (Large()[:], Large()):
        source = join([part, part], labels=[7, 8])
        for batch in (source[:], jl.DataLoader(source, 8).peek()):
            rows = sorted(zip(*(batch[name] for name in ("label", "z", "a", "m")), strict=True))
            assert rows == [(n, i + 10, i + 20, i + 30) for n in (7, 8) for i in range(4)]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "load",
    [
        lambda parts: jl.DataLoader(jl.concatenate(parts), 2),
        lambda parts: jl.DataLoader(jl.mix(parts, [1, 1]), 2),
        lambda parts: jl.DataLoader(jl.mix(parts, [1, 1]), 2, row_transform=lambda row, rng: row),
        lambda parts: jl.DataLoader([part[0] for part in parts], 2),
    ],
)
def test_a_time_gets_the_finer_unit_only_if_that_holds_it(load, order):
    near, far, fine = (
        np.array(["1999"], "M8[s]"),
        np.array(["3000"], "M8[s]"),
        np.zeros(1, "M8[ns]"),
    )
    assert_same(np.sort(load([near, fine][::order]).peek()), np.array(["1970", "1999"], "M8[ns]"))
    with pytest.raises(ValueError, match="coarser unit"):
        load([far, fine][::order]).peek()


def test_a_source_of_ones_own_may_give_lists_and_any_mapping():
    class Names(jl.Source):
        def __len__(self):
            return 4

        def read(self, rows):
            return UserDict(id=rows.tolist(), name=[f"n{row}" for row in rows])

    expected = {"id": np.arange(4), "name": np.array(["n0", "n1", "n2", "n3"], object)}
    for source in (Names(), jl.concatenate([Names()]), jl.mix([Names()], [1])):
        assert_same(joined(jl.DataLoader(source, 2, shuffle=False)), expected)


def test_a_mix_does_not_cut_the_strings_of_a_source_to_its_first():
    class Words(jl.Source):
        def __len__(self):
            return 4

        def read(self, rows):
            return np.array(["a" * (row + 1) for row in rows], str)

    with pytest.raises(ValueError, match="all its rows need one type"):
        jl.DataLoader(jl.mix([Words()], [1]), 4).peek()


X = np.ones((4, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jl.split(X, [0.5, 0.4]), "add up to 0.9"),
        (lambda: jl.split(X, [1.5, -0.5]), "fractions such as"),
        (lambda: jl.split(X, 0.8), "fractions such as"),
        (lambda: jl.split(X, [0.99, 0.01]), "0.01 leaves none of the source's 4 rows"),
        (lambda: jl.concatenate([]), "one or more sources"),
        (lambda: jl.concatenate([{"a": X}, {"b": X}]), r"sources\[1\] has rows of \{'b'"),
        (lambda: jl.concatenate([{"a": X}, {"a": X.T}]), r"sources\[1\]\['a'\] .* float64\[4\]"),
        (lambda: jl.concatenate([X, X.astype(str)]), "one kind of value"),
        (lambda: jl.concatenate([[1, 2.5]])[1], "float64 after int64"),
        (lambda: jl.concatenate([X, X], labels=[1]), "one value for each source"),
        (lambda: jl.concatenate([{"label": X}], labels=[1]), "'label' column already"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
