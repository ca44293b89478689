"""Options, and settings for the docstrings' examples; the tests' are in tests/conftest.py."""

import importlib.util

import pytest


def pytest_addoption(parser):
    """Adds the option that tests/conftest.py reads."""
    parser.addoption("--xla-flags", help="XLA_FLAGS for the tests, but not for their subprocesses")


def pytest_runtest_setup(item):
    """Skips the examples that import PyTorch where it is missing."""
    if item.name.startswith("jaxlayers.host.pytorch.") and not importlib.util.find_spec("torch"):
        pytest.skip("This example needs PyTorch.")
