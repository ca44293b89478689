import contextlib
import itertools
import signal
import sys
import threading
import time
from traceback import walk_stack

import awkward as ak
import jax
import numpy as np
import pytest
import uproot

import jaxlayers as jl

# The seconds after which a wait gives up. Only a failing test waits that long.
PATIENCE = 30


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("jaxlayers-")]


def until(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def assert_threads_end():
    until(lambda: not our_threads())


def waiting_in_next():
    """Returns the ids of the threads that are blocked in a `next`.

    No public call shows this, and a Ctrl-C or `close` that came earlier would test another case.
    """
    stacks = {
        ident: [caller.f_code.co_name for caller, _ in walk_stack(frame)]
        for ident, frame in sys._current_frames().items()
    }
    return {i for i, s in stacks.items() if s[0] == "wait" and "__next__" in s and "start" not in s}


def main_waits_in_next():
    return threading.main_thread().ident in waiting_in_next()


@contextlib.contextmanager
def interrupted(wait):
    """Sends Ctrl-C once `wait` has returned in another thread, and expects the body to raise it."""
    noticed = threading.Event()

    def press_ctrl_c():
        wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        # Python overlooks a signal that lands just before a thread blocks, until the next one.
        while not noticed.wait(0.1):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGURG)

    previous = signal.signal(signal.SIGURG, lambda *_: None)
    thread = threading.Thread(target=press_ctrl_c)
    thread.start()
    try:
        with pytest.raises(KeyboardInterrupt) as raised:
            yield raised
    finally:
        noticed.set()
        thread.join()
        signal.signal(signal.SIGURG, previous)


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
