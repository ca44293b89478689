import numpy as np
import pytest

import jaxlayers as jl
from jaxlayers import Event
from tests.data.helpers import assert_same


@pytest.mark.parametrize(
    ("options", "targets"),
    [
        ({}, [[1], [0]]),
        ({"signal_class": 1}, [[0], [1]]),
        ({"num_classes": 3}, [[1, 0, 0], [0, 1, 0]]),
    ],
)
def test_classification(options, targets):
    events = (Event([i, 5], label=i, weight=1 - 3 * i) for i in range(2))
    expected = {"inputs": [[0, 5], [1, 5]], "targets": targets, "weights": [1, -2]}
    batch = next(iter(jl.DataLoader(jl.from_events(events, **options), 2, shuffle=False)))
    assert_same(batch, {name: np.float32(values) for name, values in expected.items()})


@pytest.mark.parametrize(("targets", "expected"), [(0.0, [[0]]), ([1, 2.5], [[1, 2.5]])])
def test_regression(targets, expected):
    assert_same(jl.from_events([Event([1], targets, label=9)])["targets"], np.float32(expected))


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([], "no events"),
        ([Event([1], label=0), Event([1], label=2)], r"events\[1\].label is 2"),
        ([Event([1], label=-1)], "label is -1"),
        ([Event([1], label=0.5)], "label is 0.5"),
        ([Event([1])], "label is None"),
        ([Event([1], 1), Event([1], label=0)], r"events\[0\] and events\[1\] has targets"),
        ([Event([1], 1), Event([1, 2], 1)], r"events\[1\].values has shape \(2,\)"),
        ([Event([1], 1, weight=None)], "weight is None"),
        ([Event([1], 1, weight=[1, 2])], "must be one number"),
    ],
)
def test_errors(events, message):
    with pytest.raises(ValueError, match=message):
        jl.from_events(events)
