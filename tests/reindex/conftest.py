import contextlib

import jax
import pytest

from jaxlayers.reindex.backends import gpu


@pytest.fixture(params=["cpu", "xla", "gpu"])
def implementation(request):
    """Runs a test once for each implementation. On a CPU, "gpu" runs in Pallas's interpreter."""
    on_a_cpu = jax.default_backend() == "cpu"
    if request.param == "cpu" and not on_a_cpu:
        pytest.skip("needs a CPU as the default device")
    with gpu.interpreted() if request.param == "gpu" and on_a_cpu else contextlib.nullcontext():
        if request.param == "gpu" and (why := gpu.unavailable()):
            pytest.skip(f"no GPU kernel: {why}")
        yield request.param
