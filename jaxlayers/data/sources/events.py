"""Turns a list of events into arrays.

An event is one example with its inputs, target and weight, as in TMVA, the machine learning toolkit
of the particle physics framework ROOT.
"""

import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxlayers.data.core import checks


class Event(NamedTuple):
    """One example for `from_events`.

    Attributes:
        values: The input variables.
        targets: For regression, the value or values to predict.
        label: For classification, the class, counted from 0.
        weight: How much the event counts in a loss. It may be negative.

    Examples:
        >>> import jaxlayers as jl
        >>> jl.Event([0.5, 2.0], label=1)
        Event(values=[0.5, 2.0], targets=None, label=1, weight=1.0)
    """

    values: Any
    targets: Any = None
    label: int | None = None
    weight: float = 1.0


def from_events(
    events: Iterable[Event], *, num_classes: int = 2, signal_class: int = 0
) -> dict[str, np.ndarray]:
    """Returns events as a source of the float32 arrays `inputs`, `targets` and `weights`.

    If the events have `targets`, the task is regression and those are returned. Otherwise the
    targets come from each event's `label`. With two classes they are one column that is 1.0 for
    `signal_class` and 0.0 for the other class, and with more classes they are one-hot.

    Args:
        events: The events, all for regression or all for classification.
        num_classes: The number of classes.
        signal_class: The class whose target is 1.0, if there are two.

    Examples:
        >>> import jaxlayers as jl
        >>> source = jl.from_events([jl.Event([0.5, 2], label=0), jl.Event([1, 3], label=1)])
        >>> source["targets"].tolist(), source["weights"].tolist()
        ([[1.0], [0.0]], [1.0, 1.0])
    """
    num_classes = checks.integer("num_classes", num_classes, 2)
    if checks.integer("signal_class", signal_class, 0) >= num_classes:
        raise ValueError(f"signal_class={signal_class} is not among the {num_classes} classes.")
    events = list(events)
    if not events:
        raise ValueError("Got no events; a source needs at least one.")
    regression = events[0].targets is not None
    for index, event in enumerate(events):
        if (event.targets is not None) != regression:
            raise ValueError(
                f"Only one of events[0] and events[{index}] has targets; give them to all events "
                "for regression, or to none for classification."
            )
        if not isinstance(event.weight, numbers.Real) and np.shape(event.weight):
            raise ValueError(f"events[{index}].weight is {event.weight!r}, but must be one number.")
        if not regression and event.label not in range(num_classes):
            raise ValueError(
                f"events[{index}].label is {event.label!r}, but with num_classes={num_classes} it "
                f"must be one of 0 to {num_classes - 1}."
            )
    if regression:
        targets = _column(events, "targets")
    else:
        classes = [signal_class] if num_classes == 2 else range(num_classes)
        targets = np.equal.outer(np.array([e.label for e in events]), classes).astype(np.float32)
    weights = _column(events, "weight")[:, 0]
    return {"inputs": _column(events, "values"), "targets": targets, "weights": weights}


def _column(events: list[Event], field: str) -> np.ndarray:
    rows = []
    for index, event in enumerate(events):
        if getattr(event, field) is None:
            raise ValueError(f"events[{index}].{field} is None, but must hold numbers.")
        rows.append(np.array(getattr(event, field), np.float32, ndmin=1))
        if rows[-1].shape != rows[0].shape:
            raise ValueError(
                f"events[{index}].{field} has shape {rows[-1].shape} but events[0].{field} has "
                f"{rows[0].shape}; all events need one shape."
            )
    return np.stack(rows)
