import itertools
import threading

import awkward as ak
import jax
import numpy as np
import uproot

import jaxlayers as jl

# Only reached when a test fails.
PATIENCE = 30


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("jaxlayers-")]


def assert_threads_end():
    for thread in our_threads():
        thread.join(PATIENCE)
        assert not thread.is_alive()


def joined(batches):
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches)


def first(count, batches):
    return list(itertools.islice(batches, count))


def assert_same(actual, expected):
    """Compares structure, shapes, dtypes and values."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)


class Rows:
    """A dataset whose row is its number. It counts its reads, and calls `hook` before each."""

    def __init__(self, length, hook=lambda row: None):
        self.length = length
        self.hook = hook
        self.read = []
        self.changed = threading.Condition()

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        if row >= self.length:
            raise IndexError(row)
        self.hook(row)
        with self.changed:
            self.read.append(row)
            self.changed.notify_all()
        return row

    def wait_for_reads(self, count):
        with self.changed:
            assert self.changed.wait_for(lambda: len(self.read) >= count, PATIENCE)


class Gate:
    """A hook that blocks at one row until it is opened."""

    def __init__(self, row):
        self.row = row
        self.reached = threading.Event()
        self.opened = threading.Event()

    def __call__(self, row):
        if row == self.row:
            self.reached.set()
            assert self.opened.wait(PATIENCE)


def by_id(source):
    """Returns the rows of a shuffled epoch, sorted by their column `id`."""
    rows = joined(jl.DataLoader(source, 2, last_batch="keep"))
    return {name: column[np.argsort(rows["id"])] for name, column in rows.items()}


def write_root(path, clusters, kind="TTree"):
    """Writes dicts of columns as the clusters of a tree named `events`."""
    with uproot.recreate(path) as file:
        types = {name: ak.Array(column).type.content for name, column in clusters[0].items()}
        tree = (file.mktree if kind == "TTree" else file.mkrntuple)("events", types)
        for cluster in clusters:
            if len(cluster["id"]):
                tree.extend(cluster)
    return path
