"""Starting a worker imports JAX, so most tests of a file share one loader's workers."""

import gc

import pytest

from tests.data.helpers import until
from tests.data.loader.processes.helpers import Shared, shared_bytes, workers


@pytest.fixture(scope="module")
def shared():
    shared = Shared()
    shared.rows(int)
    shared.pids = workers()
    yield shared
    shared.loader.close()
    assert not workers() & shared.pids


@pytest.fixture(autouse=True)
def nothing_is_left(request):
    before = workers()
    yield
    if "shared" not in request.fixturenames:
        if workers() != before:
            gc.collect()
        until(lambda: workers() == before)
    until(lambda: not shared_bytes())
