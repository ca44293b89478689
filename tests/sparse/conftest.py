import pytest


@pytest.fixture(autouse=True)
def _optax_promotes(default_promotion):
    pass
