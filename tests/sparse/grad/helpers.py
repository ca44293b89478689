import pytest


def slow_except(names, *quick):
    """Returns `names` as parameters of a test, of which only those in `quick` run by default."""
    assert set(quick) <= set(names)
    return [pytest.param(x, marks=[] if x in quick else pytest.mark.slow) for x in names]
