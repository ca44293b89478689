import jax
import pytest

from jaxlayers.host.runtime.transport import forget_failure


@pytest.fixture(autouse=True)
def _no_failure_outlives_its_test():
    yield
    forget_failure()


@pytest.fixture(params=["eager", "jit"])
def run(request):
    """Runs a test with and without jit, which reach the host in different ways."""
    return jax.jit if request.param == "jit" else lambda function: function
