"""How a mix is spread over shards and partitions, and how often it reads a file."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxlayers as jl
from tests.data.helpers import assert_same, first, joined


def labelled(weights, rows=1000, **options):
    return jl.mix([np.arange(rows)] * len(weights), weights, labels=range(len(weights)), **options)


def counts(loader, sources):
    """Returns how many rows each batch has of each source."""
    return np.array([np.bincount(labels, minlength=sources) for _, labels in loader])


@pytest.mark.parametrize("weights", [[7, 1], [31, 1], [4, 2, 1, 1]])
@pytest.mark.parametrize("partitions", [None, 8])
def test_every_shard_gets_every_source_in_proportion(weights, partitions):
    source, shares = labelled(weights, length=32 * 400), np.divide(weights, sum(weights))
    loaders = [
        jl.DataLoader(source, 32, shard=(index, 8), partitions=partitions, workers=0)
        for index in range(8)
    ]
    shards = np.array([counts(loader, len(weights)) for loader in loaders])
    np.testing.assert_allclose(shards.mean(axis=1) / 4, np.tile(shares, (8, 1)), rtol=0.35)
    assert abs(shards.sum(axis=0) - 32 * shares).max() <= (2 if partitions else 0)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("source", "shares", "error"),
    [
        (labelled([99, 1], length=512 * 6), [0.99, 0.01], 1),
        (labelled([99, 1], length=512 * 6 + 29), [0.99, 0.01], 2),
        (labelled([1, 60, 30, 2, 7], length=512 * 6), [0.01, 0.6, 0.3, 0.02, 0.07], 5),
    ],
)
def test_every_batch_is_in_proportion_under_partitions(source, shares, error, shuffle):
    loader = jl.DataLoader(source, 512, partitions=64, epochs=2, shuffle=shuffle, workers=0)
    assert abs(counts(loader, len(shares)) - np.multiply(shares, 512)).max() < error


def test_a_mix_within_a_mix_is_spread_over_partitions_too():
    inner = jl.mix([np.zeros(500, int), np.ones(500, int)], [49, 1])
    source = jl.mix([inner, np.full(500, 2)], [1, 1], length=512 * 8)
    rare = [(batch == 1).sum() for batch in jl.DataLoader(source, 512, partitions=64, workers=0)]
    assert 3 <= min(rare) <= max(rare) <= 7


def test_an_unshuffled_mix_comes_as_indexing_shows_it():
    source = labelled([7, 1], 50)
    assert_same(joined(jl.DataLoader(source, 16, shuffle=False, last_batch="keep")), source[:])


def test_an_unshuffled_mix_warns_if_it_keeps_a_source_from_a_shard():
    source, options = labelled([7, 1]), {"shuffle": False, "workers": 0}
    with pytest.warns(UserWarning, match=r"shard 0 of 8 gets no row of the mix's sources\[1\]"):
        starved = jl.DataLoader(source, 32, shard=(0, 8), **options)
    assert not counts(starved, 2)[:, 1].any()
    nested = jl.mix([jl.mix([np.arange(99)] * 2, [3, 1]), np.arange(99)], [1, 1])
    with pytest.warns(UserWarning, match=r"shard 2 of 4 .* sources\[0\].sources\[0\]"):
        jl.DataLoader(nested, 8, shard=(3, 4), **options)
    # Any warning from these would be an error.
    for more in ({"shard": (0, 4)}, {"shard": (0, 8), "partitions": 8}):
        assert counts(jl.DataLoader(source, 32, **options, **more), 2)[:, 1].any()


class Counted:
    """A column like HDF5's of 512 MiB, which notes the slices that are read from it."""

    shape, dtype, chunks = (1 << 26,), np.dtype(np.int64), (1 << 19,)

    def __init__(self):
        self.starts = []

    def __getitem__(self, rows):
        if rows.stop:
            self.starts.append(rows.start)
        return np.arange(*rows.indices(*self.shape))


@pytest.mark.parametrize("rare_rows", [40, 70_000])
@pytest.mark.parametrize("options", [{}, {"partitions": 2}, {"collate": np.array}])
def test_oversampled_rows_of_a_large_file_are_read_once(rare_rows, options):
    column, rare = Counted(), np.arange(rare_rows) * ((1 << 22) // rare_rows)
    source = jl.mix([jl.subset(column, rare), np.full(10, -1)], [9, 1], length=rare_rows * 10 // 9)
    # One worker, since two may both decode a block before either has stored it.
    loader = jl.DataLoader(source, rare_rows // 4, last_batch="keep", workers=1, **options)
    rows = joined([*loader, *loader])
    assert_same(np.unique(rows), np.r_[-1, rare])
    # The block on the edge of two partitions is read for both.
    assert len(set(column.starts)) == 8
    assert len(column.starts) <= 8 + ("partitions" in options)


def test_a_small_subset_of_a_large_file_is_read_once_and_cannot_be_changed():
    column = Counted()
    loader = jl.DataLoader(jl.subset(column, [5, 1 << 20, 1 << 25]), 3, epochs=None, workers=1)
    for batch in first(20, loader):
        assert sorted(batch) == [5, 1 << 20, 1 << 25]
        batch[:] = 0
    assert len(column.starts) == 3


def test_a_rare_class_of_a_parquet_file_resumes_and_shards(tmp_path, in_blocks, scale_down):
    scale_down(IN_MEMORY_BYTES=1000)
    pq.write_table(pa.table({"id": np.arange(900)}), tmp_path / "a.parquet", row_group_size=50)
    whole, is_rare = jl.from_parquet(tmp_path), np.arange(900) % 100 == 0
    source = jl.mix([jl.subset(whole, ~is_rare), jl.subset(whole, is_rare)], [1, 1])
    expected = list(jl.DataLoader(source, 36))
    assert all((batch["id"] % 100 == 0).sum() == 18 for batch in expected)
    shards = [iter(jl.DataLoader(source, 36, shard=(index, 2))) for index in range(2)]
    for shard in shards:
        shard.set_state(shard.get_state() | {"batch": 7})
    assert_same(list(map(joined, zip(*shards, strict=True))), expected[7:])
