import gc
import os
import signal
from unittest import mock

import jax
import pytest
from hypothesis import HealthCheck, settings

# A job that a shell starts in the background ignores Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure(config):
    if flags := config.getoption("xla_flags"):
        with mock.patch.dict(os.environ, XLA_FLAGS=flags):
            jax.jit(jax.numpy.negative)(1)  # XLA reads the variable once.


def pytest_collection_finish():
    # The garbage collector would otherwise walk through every imported module, again and again.
    gc.collect()
    gc.freeze()


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def unoptimized():
    """Halves compile time, for tests of how a program is put together and not of its last bits.

    It turns off LLVM's optimizations alone. XLA still fuses and partitions as it does for users.
    """
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def default_promotion():
    """For tests that run Flax layers or optax, which rely on implicit promotion."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
