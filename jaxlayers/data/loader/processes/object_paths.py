"""Walks through the attributes, items and variables that an object refers to.

A path is the steps from one object to another, such as "the variable `dataset` of this function,
then its attribute `file`". An error gives the path to the part of a dataset that cannot be pickled.
`seeding.py` derives a random generator's seed from its path, so that every worker seeds it alike.

Paths also serve to repeat, on each new copy of a dataset, what `worker_init` assigned to the first
copy. For example, if `worker_init` runs `dataset.file = open(name)`, `call_and_record` notes the
path to `dataset`, the attribute `file` and the open file. In the next epoch, `repeat` follows that
path to the new copy of `dataset`, and assigns the same open file to it.
"""

import contextlib
import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

# `walk`, which visits every object that a dataset refers to, does not enter a list, tuple or dict
# with more items than this. Such a container probably holds the rows, and would be slow to search.
_MOST_ITEMS = 10_000
_WRAPPERS = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
}
_MISSING = object()


class Step(NamedTuple):
    """A reference from one object to another: an attribute, an item, or a function's variable.

    A function's variables are its globals and the variables of its closure.
    """

    kind: Literal["attribute", "item", "variable"]
    key: Any


Path: TypeAlias = tuple[Step, ...]
# A recorded assignment: the path to the object that was changed, which of its attributes, items or
# variables was assigned, and the assigned value.
Assignment: TypeAlias = tuple[Path, Step, object]


def can_import(value: Any) -> bool:
    """Whether another process can find this function or class in a module, by its name."""
    found = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def name_of(target: object, root: object) -> str | None:
    """Returns a name for `target` in errors, such as `MyDataset.files[0]`, or None.

    The name follows the attributes, items and variables that lead from `root` to `target`.
    """
    path = next((path for path, value in walk(root) if value is target), ())
    name, holder = "", root
    for step in path:
        kind = holder if isinstance(holder, type) else type(holder)
        if step.kind == "variable":
            name = step.key
        elif step.kind == "item":
            name = name and f"{name}[{step.key!r}]"
        elif kind.__module__.startswith("jaxlayers."):
            # The name starts afresh after an object of jaxlayers, whose private attributes would
            # mean nothing to the user.
            name = ""
        elif kind not in _WRAPPERS and step.key != "__class__":
            name = f"{name or kind.__name__}.{step.key}"
        holder = _children(holder).get(step)
    return name or None


def call_and_record(function: Callable[[], object]) -> list[Assignment]:
    """Calls `function`, and returns what it assigned to the objects that it refers to."""
    before = [
        (path, value, _children(value)) for path, value in walk(function) if not _is_data(value)
    ]
    function()
    return [
        (path, step, child)
        for path, value, children in before
        for step, child in _children(value).items()
        if children.get(step, _MISSING) is not child
    ]


def repeat(assignments: list[Assignment], function: Callable[[], object]) -> None:
    """Replays assignments from `call_and_record` on the objects that `function` refers to.

    `function` is a newly unpickled copy of the function that was recorded, and is not called.
    """
    for path, step, value in assignments:
        holder: Any = function
        for part in path:
            holder = _children(holder).get(part, _MISSING)
        if holder is not _MISSING:
            _assign(holder, step, value)


@contextlib.contextmanager
def cells_joined(closures: list[tuple[Any, list[int]]]) -> Iterator[None]:
    """Copies each `nonlocal` assignment in the `with` block to all closures over that variable.

    Closures that shared a variable stop sharing it when they are unpickled, because cloudpickle
    gives each function cells of its own. `closures` has each function with the ids that its cells
    had before pickling, so equal ids mark the cells that were one variable.
    """
    cells = [
        (original, cell, _contents(cell))
        for function, ids in closures
        for original, cell in zip(ids, function.__closure__, strict=True)
    ]
    yield
    assigned = {key: _contents(cell) for key, cell, old in cells if _contents(cell) is not old}
    for original, cell, _ in cells:
        if original in assigned:
            cell.cell_contents = assigned[original]


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return _MISSING


def walk(root: object, most_items: int = _MOST_ITEMS) -> Iterator[tuple[Path, object]]:
    """Yields each object that `root` leads to, once, with a shortest path to it.

    It does not enter a list, tuple or dict that has more than `most_items` items.
    """
    seen = {id(root): root}
    queue: deque[tuple[Path, object]] = deque([((), root)])
    while queue:
        path, value = queue.popleft()
        yield path, value
        for step, child in ({} if _is_data(value, most_items) else _children(value)).items():
            if id(child) not in seen and not issubclass(type(child), str | bytes | int | float):
                seen[id(child)] = child
                queue.append(((*path, step), child))


def _is_data(value: Any, most_items: int = _MOST_ITEMS) -> bool:
    return issubclass(type(value), dict | list | tuple) and len(value) > most_items


def _cells(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _children(value: Any) -> dict[Step, object]:
    # `type` and `issubclass` are used because `isinstance` reads `value.__class__`, which can raise
    # if `value` is a lazy proxy object.
    kind = type(value)
    is_code = issubclass(kind, type | types.FunctionType)
    if issubclass(kind, types.ModuleType) or (is_code and can_import(value)):
        return {}  # Modules and importable code are pickled by name, without their contents.
    if issubclass(kind, dict | list | tuple):
        # The items are copied into a list in one call, since one of the user's threads may be
        # changing the container, which would break a Python loop over it.
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        return {Step("item", key): child for key, child in items}
    if kind is types.FunctionType:
        variables = {
            key: x for key, x in list(value.__globals__.items()) if not key.startswith("__")
        }
        variables |= {key: _contents(cell) for key, cell in _cells(value).items()}
        return {Step("variable", key): child for key, child in variables.items()}
    attributes: dict[str, object] = {"__class__": kind}
    if kind in _WRAPPERS:
        attributes = {key: getattr(value, key) for key in _WRAPPERS[kind]}
    else:
        # `vars` fails on an object with `__slots__`, and on a proxy object that has no target yet.
        # The attributes of such an object are not visited.
        with contextlib.suppress(Exception):
            attributes = {**vars(value), **attributes}
    return {Step("attribute", key): child for key, child in attributes.items()}


def _assign(holder: Any, step: Step, value: object) -> None:
    if step.kind == "variable" and step.key in _cells(holder):
        _cells(holder)[step.key].cell_contents = value
    elif step.kind == "variable":
        holder.__globals__[step.key] = value
    elif isinstance(holder, list):
        # Assigning to a slice replaces the item, or appends it if the index is past the list's end.
        holder[step.key : step.key + 1] = [value]
    elif step.kind == "item":
        holder[step.key] = value
    elif isinstance(holder, type):
        setattr(holder, step.key, value)
    else:
        vars(holder)[step.key] = value
