"""Settings for the examples in docstrings; those of the tests are in tests/conftest.py."""

import importlib.util

import pytest


def pytest_runtest_setup(item):
    """Skips the examples that import PyTorch where it is missing."""
    if item.name.startswith("jaxlayers.loss.pytorch.") and not importlib.util.find_spec("torch"):
        pytest.skip("This example needs PyTorch.")
