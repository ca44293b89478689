import gc

import pytest

from jaxlayers.data.order import blocks
from jaxlayers.data.sources import arrays, loadable
from jaxlayers.data.sources.files import base, parquet_file
from tests.data.helpers import assert_threads_end, our_threads


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    for thread in our_threads():
        thread.join(0.02)  # A thread that was just stopped ends sooner than a collection would.
    if our_threads():
        gc.collect()
    assert_threads_end()


@pytest.fixture
def scale_down(monkeypatch):
    """Sets private sizes, which no other fixture or test may do.

    Saved states depend on most of them, so no option sets them, and at their true values each test
    would read from 256 MiB to 4 GiB. test_partitions.py and test_format_1_files.py do use those.
    """

    def set_sizes(**sizes):
        for name, size in sizes.items():
            owners = [x for x in (arrays, base, blocks, loadable, parquet_file) if hasattr(x, name)]
            assert owners, name
            for module in owners:
                monkeypatch.setattr(module, name, size)

    return set_sizes


@pytest.fixture
def in_blocks(scale_down):
    """Has small files read as large ones are: in many blocks, four lanes and several windows."""
    scale_down(IN_MEMORY_BYTES=0, _CACHED_BYTES=0, _STORED_BLOCK_BYTES=1, SMALLEST_BLOCK_BYTES=0)
    scale_down(_MOST_LANES=4, _MOST_WINDOW_ROWS=256, _RUNS_IN_WINDOW=64)


@pytest.fixture(params=["in memory", "in blocks"])
def either_way(request):
    if request.param == "in blocks":
        request.getfixturevalue("in_blocks")
