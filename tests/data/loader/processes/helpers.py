"""What the tests of worker processes share.

The tests define classes and functions locally, so that those travel by value as a script's do.
"""

import contextlib
import os
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import jaxlayers as jl

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def workers():
    found = set()
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if "processes.worker" in " ".join(child.cmdline()):
                found.add(child.pid)
    return found


def shared_bytes():
    """Returns the size of each file in memory that this process has open."""
    sizes = []
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            if "memfd:jaxlayers" in os.readlink(link):
                sizes.append(link.stat().st_size)
    return sizes


def dataset_of(read, length=4):
    class Rows:
        def __len__(self):
            return length

        def __getitem__(self, row):
            return self.read(row)

    rows = Rows()
    rows.read = read
    return rows


class Shared:
    """One loader with two workers, whose dataset each test replaces by assigning to it."""

    def __init__(self):
        self._dataset = dataset_of(None)
        self.loader = jl.DataLoader(self._dataset, 2, shuffle=False, processes=True, workers=2)
        self.pids = set()

    def reading(self, read, epoch=0):
        self._dataset.read = read
        self.loader.set_epoch(epoch)
        return self.loader

    def rows(self, read, epoch=0):
        return np.concatenate(list(self.reading(read, epoch))).tolist()
