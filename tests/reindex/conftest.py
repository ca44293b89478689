import jax
import pytest

from tests.reindex.backends import interpreter

# Without `--all`, backends/test_gpu.py and backends/test_atomic.py still reach these two.
OPT_IN = [pytest.param(name, marks=pytest.mark.slow) for name in ("gpu", "atomic")]


@pytest.fixture(params=["cpu", "xla", *OPT_IN])
def implementation(request):
    """Runs a test once for each implementation. On a CPU, "gpu" runs its kernel in NumPy."""
    if request.param == "cpu" and jax.default_backend() != "cpu":
        pytest.skip("needs a CPU as the default device")
    if request.param == "gpu" and jax.default_backend() == "cpu":
        # No user runs this implementation as compiled for a CPU.
        request.getfixturevalue("unoptimized")
    with interpreter.running(request.param, by="numpy") as why_not:
        if request.param == "gpu" and why_not:
            pytest.skip(f"no GPU kernel: {why_not}")
        yield request.param
