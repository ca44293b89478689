import pytest


@pytest.fixture(params=["cpu", "xla"])
def implementation(request):
    """Runs a test once for each implementation. "cpu" is never skipped on a CPU."""
    return request.param
