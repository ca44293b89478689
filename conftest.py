"""Options, and settings for the docstrings' examples; the tests' are in tests/conftest.py."""

import importlib.util
import os

import pytest

# Hugging Face and the AWS client would otherwise reach for the network, in subprocesses too.
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", AWS_EC2_METADATA_DISABLED="true")


def pytest_addoption(parser):
    """Adds `--all`, and the option that tests/conftest.py reads."""
    parser.addoption("--all", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--xla-flags", help="XLA_FLAGS for the tests, but not for their subprocesses")


def pytest_collection_modifyitems(config, items):
    """Leaves out the slow tests, unless `--all` asks for them."""
    if not config.getoption("all"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("slow")])
        items[:] = [x for x in items if not x.get_closest_marker("slow")]


def pytest_runtest_setup(item):
    """Skips the examples that import PyTorch where it is missing."""
    if item.name.startswith("jaxlayers.host.pytorch.") and not importlib.util.find_spec("torch"):
        pytest.skip("This example needs PyTorch.")
