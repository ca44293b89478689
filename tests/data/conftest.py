import gc

import pytest

from jaxlayers.data.order import blocks
from jaxlayers.data.sources import arrays, source
from jaxlayers.data.sources.files import files
from tests.data.helpers import assert_threads_end, our_threads


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    if our_threads():
        gc.collect()
    assert_threads_end()


@pytest.fixture
def in_blocks(monkeypatch):
    """Scales the memory limits down, so that small files are read as large ones are."""
    for module in (arrays, source):
        monkeypatch.setattr(module, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(arrays, "_STORED_BLOCK_BYTES", 1)
    monkeypatch.setattr(files, "SMALLEST_BLOCK_BYTES", 0)
    monkeypatch.setattr(blocks, "_MOST_LANES", 4)
    monkeypatch.setattr(blocks, "_MOST_WINDOW_ROWS", 256)
    monkeypatch.setattr(blocks, "_RUNS_IN_WINDOW", 64)


@pytest.fixture(params=["in memory", "in blocks"])
def either_way(request):
    if request.param == "in blocks":
        request.getfixturevalue("in_blocks")
