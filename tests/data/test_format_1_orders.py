"""States over mixes, groups, partitions, subsets and memmaps, in each version of the order.

format_1_orders.json is from the second release. format_1_orders_3.json has the cases whose layout
is another in the third version. Never write either again. Each entry holds a state, the rows of the
batches that follow it, and their masks if they are padded. The files are over the real memory
limits once padded, though small on disk.
"""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import jaxlayers as jl
from tests.data.helpers import Rows, first, joined
from tests.data.test_format_1_files import ROWS, WIDE, table, texts

SECOND, THIRD = (
    json.loads(Path(__file__).with_name(f"format_1_orders{end}.json").read_text())
    for end in ("", "_3")
)
IDS = np.arange(1003)
LABELS = IDS * IDS % 37
PAD = {"last_batch": "pad"}


def two(folder):
    return jl.mix([IDS, 5000 + np.arange(40)], [7, 1])


def five(folder):
    parts = [10_000 * i + np.arange(size) for i, size in enumerate([900, 7, 50, 300, 9])]
    return jl.mix(parts, [5, 1, 0, 2.5, 0.7], length=150_001)


def nested(folder):
    return jl.mix([two(folder), jl.subset(Rows(9000), range(8000, 8030))], [2, 1])


def halves(folder):
    return jl.mix([jl.split(IDS, [0.5, 0.5], seed=4)[1], jl.subset(-IDS, IDS % 50 == 1)], [3, 1])


def large(folder):
    columns = table(0, ROWS, text=texts(ROWS, 300))
    pq.write_table(columns, folder / "a.parquet", row_group_size=250)
    return jl.from_parquet(folder, **WIDE)


def rare(folder):
    return jl.subset(large(folder), np.arange(7, ROWS, 4000))


def oversampled(folder):
    source, is_rare = large(folder), np.arange(ROWS) % 4000 == 7
    return jl.mix([jl.subset(source, ~is_rare), jl.subset(source, is_rare)], [1, 1])


def memmap(folder):
    np.arange(600_000, dtype="i4").tofile(folder / "tokens")
    return np.memmap(folder / "tokens", "i4", "r")


def windows(folder):
    """6 MB in the file, and over 4 GiB if each window is counted in full."""
    np.arange(1_500_000, dtype="i4").tofile(folder / "tokens")
    return sliding_window_view(np.memmap(folder / "tokens", "i4", "r"), 800, subok=True)


def polars_series(folder):
    return {"id": np.arange(ROWS), "x": pl.Series(np.zeros((ROWS, 1700), "f4"))}


CASES = {
    "mix": (two, {}),
    "mix, unshuffled": (two, {"shuffle": False}),
    "mix, shard": (two, {"shard": (1, 4), **PAD}),
    "mix, short last batch": (two, {"last_batch": "keep"}),
    "mix, partitions": (two, {"partitions": 4, **PAD}),
    "mix, partitions, shard": (two, {"partitions": 4, "shard": (1, 2)}),
    "mix, partitions, unshuffled": (two, {"partitions": 4, "shuffle": False}),
    "mix of five": (five, {}),
    "mix of five, collate": (five, {"collate": np.array, "shard": (0, 2)}),
    "mix of five, partitions": (five, {"partitions": 2}),
    "mix of a mix and a dataset": (nested, {}),
    "mix of a mix and a dataset, partitions": (nested, {"partitions": 2, **PAD}),
    "mix of a split and a subset": (halves, {}),
    "groups": (lambda _: IDS, {"groups": LABELS, "group_size": 2}),
    "groups, padded": (lambda _: IDS, {"groups": LABELS, "group_size": 2, **PAD}),
    "groups, padded, shard": (
        lambda _: IDS,
        {"groups": LABELS, "group_size": 4, "shard": (1, 2), **PAD},
    ),
    "groups, unshuffled": (
        lambda _: IDS,
        {"groups": LABELS, "group_size": 2, "shuffle": False, **PAD},
    ),
    "groups of a subset": (
        lambda _: jl.subset(IDS, IDS[::2]),
        {"groups": LABELS[::2], "group_size": 4},
    ),
    "partitions": (lambda _: np.arange(200_003), {"partitions": 4, **PAD}),
    "partitions, shard": (lambda _: IDS, {"partitions": 4, "shard": (1, 2), **PAD}),
    "partitions, unshuffled": (lambda _: IDS, {"partitions": 2, "shuffle": False}),
    "subset": (lambda _: jl.subset(IDS, IDS[::-3]), {}),
    "subset, unshuffled": (lambda _: jl.subset(IDS, LABELS > 9), {"shuffle": False}),
    "subset, weights": (lambda _: jl.subset(IDS, IDS[:500]), {"sampling_weights": LABELS[:500]}),
    "split, unshuffled": (lambda _: jl.split(IDS, [0.8, 0.2])[1], {"shuffle": False}),
    "split, partitions": (lambda _: jl.split(IDS, [0.8, 0.2])[0], {"partitions": 2}),
    "splits, concatenated": (lambda _: jl.concatenate(jl.split(IDS, [0.3, 0.3, 0.4])[1:]), {}),
    "file": (large, {}),
    "file, shuffle_memory": (large, {"shuffle_memory": 1 << 24}),
    "file, partitions": (large, {"partitions": 4, "shard": (1, 2), "shuffle_memory": 1 << 25}),
    "file, small split": (lambda folder: jl.split(large(folder), [0.9, 0.1])[1], {}),
    "file, rare subset": (rare, {}),
    "file, oversampled": (oversampled, {"shuffle_memory": 1 << 24}),
    "file, oversampled, partitions": (oversampled, {"partitions": 2, "shuffle_memory": 1 << 24}),
    "memmap": (memmap, {}),
    "windows": (windows, {}),
    "windows, unshuffled": (windows, {"shuffle": False}),
    "windows, partitions": (windows, {"partitions": 2}),
    "windows, split": (lambda folder: jl.split(windows(folder), [0.9, 0.1])[0], {}),
    "windows, concatenated": (lambda folder: jl.concatenate([windows(folder)] * 2), {}),
    "windows, mixed": (
        lambda folder: jl.mix([windows(folder), -np.ones((3, 800), "i4")], [3, 1]),
        {},
    ),
    "polars series": (polars_series, {}),
}


def start(name, folder):
    make_source, options = CASES[name]
    return iter(jl.DataLoader(make_source(folder), 8, seed=7, epochs=4, workers=0, **options))


def next_batches(name, batches):
    """Returns the ids in the next four batches, and their masks if they have any."""
    rows = joined(first(4, batches))
    rows, mask = rows if CASES[name][1].get("last_batch") == "pad" else (rows, np.zeros(0))
    ids = rows["id"] if isinstance(rows, dict) else rows.reshape(len(rows), -1)[:, 0]
    return {"rows": ids.tolist(), "mask": mask.astype(int).tolist()}


@pytest.mark.parametrize("name", CASES)
def test_the_rows_that_follow_a_state(name, tmp_path):
    batches = start(name, tmp_path)
    assert batches.get_state()["layout"] == THIRD.get(name, SECOND[name])["state"]["layout"]
    for saved in (version[name] for version in (SECOND, THIRD) if name in version):
        batches.set_state(saved["state"])
        assert {"state": batches.get_state()} | next_batches(name, batches) == saved
