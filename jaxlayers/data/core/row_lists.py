"""Batches that are lists of rows, whose leaves may differ in length."""

import itertools
from collections.abc import Sequence

import jax
import numpy as np

from jaxlayers.data.core import promotion, tables, trees
from jaxlayers.data.core.trees import Batch, Leaf, Row

RAGGED_REMEDY = (
    "Pass collate=jl.pad_to(n) to pad the rows, collate=list and then jl.pack to pack them, or a "
    "row_transform that gives them one shape."
)
_IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None)})


class RaggedRows(ValueError):
    """Rows differ in shape, so they cannot be stacked."""


def ragged_dtype(description: str) -> np.dtype:
    """Returns an object dtype that marks a column as ragged: its rows differ in shape.

    The dtype's metadata holds `description` for errors, such as "x holds lists of 1 to 5 values".
    """
    return np.dtype(object, metadata={"ragged": description})


def ragged(leaf: np.ndarray) -> str | None:
    """Returns a description for errors if the leaf's rows differ in shape, and otherwise None.

    `ragged_dtype` stores that description in the metadata of such a leaf's dtype.
    """
    return None if leaf.dtype.metadata is None else leaf.dtype.metadata.get("ragged")


def copied(row: Row) -> Row:
    """Copies a row's containers and arrays, so that changing the copy leaves the original alone."""
    kind = type(row)
    if kind in _IMMUTABLE:
        return row
    if kind is list:
        return row.copy() if _IMMUTABLE.issuperset(map(type, row)) else [copied(x) for x in row]
    if isinstance(row, np.ndarray):
        return np.array(row) if kind is np.memmap else row.copy()
    if kind is dict or trees.is_mapping(row):
        return {key: copied(value) for key, value in row.items()}
    if trees.is_instance(row, "torch", "Tensor"):
        return row.clone()
    if trees.is_instance(row, "pandas", "DataFrame", "Series"):
        return row.copy()
    if jax.tree_util.all_leaves([row]):
        return row
    return jax.tree.map(copied, row, is_leaf=lambda child: child is not row)


def unstack(batch: Batch) -> list[Row]:
    """Splits a freshly read batch into rows, which are views of it that the user may change."""
    leaves, structure = trees.flatten(batch)
    # An object array holds references to Python objects that still belong to the source. Those
    # objects are copied, so that a user who changes a row does not change the source. A ragged
    # column (whose rows differ in shape) is skipped, because reading it already made copies.
    columns = (map(copied, x) if x.dtype.hasobject and not ragged(x) else x for x in leaves)
    return [structure.unflatten(row) for row in zip(*columns, strict=True)]


def by_name(rows: Sequence[Row], owner: str) -> dict[str, list[Leaf]]:
    """Turns rows into one list for each leaf, by name. `owner` names the caller in errors.

    Nested names are joined with dots, and rows that are lone arrays get the name `"values"`.
    """
    if tables.is_table(rows[0]):
        rows = [tables.columns(x, "A row") if tables.is_table(x) else x for x in rows]
    if isinstance(rows[0], tuple) or rows[0] is None:
        raise TypeError(
            f"{owner} names its results after the leaves, so a row must be a dict or one array, "
            f"but got {rows[0]!r:.80}. Give the loader a row_transform that returns a dict."
        )
    if not trees.is_mapping(rows[0]):
        return {"values": list(rows)}
    names = rows[0].keys()
    for index, row in enumerate(rows):
        if not (type(row) is dict or trees.is_mapping(row)) or row.keys() != names:
            found = f"has {list(row)}" if trees.is_mapping(row) else f"is {row!r:.80}"
            raise ValueError(
                f"Row {index} of a batch {found} but row 0 has {list(names)}; {owner} needs the "
                "same leaves in all rows."
            )
    columns: dict[str, list[Leaf]] = {}
    for name in names:
        column = [row[name] for row in rows]
        leaves = {str(name): column}
        if trees.is_mapping(column[0]) or tables.is_table(column[0]):
            leaves = {f"{name}.{key}": x for key, x in by_name(column, owner).items()}
        for twice in leaves.keys() & columns.keys():
            raise ValueError(f"{owner} would name two leaves {twice!r}; rename one of them.")
        columns |= leaves
    return dict(sorted(columns.items()))


def is_sequence(value: Leaf) -> bool:
    """Whether a leaf of a row has a first axis."""
    return isinstance(value, list | tuple | range) or np.ndim(value) > 0


def refuse_scalars(columns: dict[str, list[Leaf]], owner: str) -> None:
    """Raises if every leaf of the first row is a scalar, so that there is nothing to pad or pack.

    The usual causes are text that was not tokenised, or one row passed where a list of rows
    belongs.
    """
    if not any(is_sequence(column[0]) for column in columns.values()):
        row = {name: column[0] for name, column in columns.items()}
        raise TypeError(
            f"{owner} needs a list of rows that hold lists or arrays, but the first row is "
            f"{row!r:.80}. Get the rows from a DataLoader, and tokenise text in its row_transform."
        )


def without_padding(columns: dict[str, list[Leaf]]) -> dict[str, list[Leaf]]:
    """Strips the padding from each leaf `<name>` whose true lengths are in `<name>_length`."""
    result = dict(columns)
    for name, column in columns.items():
        lengths = columns.get(f"{name}_length")
        if lengths is not None and is_sequence(column[0]):
            for value, length in zip(column, lengths, strict=True):
                if not isinstance(length, int | np.integer) or not 0 <= length <= len(value):
                    raise ValueError(
                        f"A row's {name + '_length'!r} is {length!r}, which is not how many of the "
                        f"{len(value):,} values in {name!r} are real; rename it."
                    )
            result[name] = [value[:n] for value, n in zip(column, lengths, strict=True)]
            del result[f"{name}_length"]
    return result


def end_to_end(
    column: Sequence[Leaf], where: str, pad_value: Leaf = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Concatenates the rows of one leaf into a new array, and returns it with each row's length.

    If all rows are empty Python lists, the result has the dtype of `pad_value`.
    """
    if all(type(x) is list and x and type(x[0]) is int for x in column):
        # A fast path for lists of integers, such as token ids: converting all rows to one array at
        # once is much cheaper than converting each row.
        values = trees.to_array(list(itertools.chain.from_iterable(column)), where)
        return values, np.array([len(x) for x in column])
    arrays = [x if type(x) is np.ndarray else trees.to_array(x, where) for x in column]
    if not all(x.ndim for x in arrays):
        raise ValueError(f"{where} must be a list or an array in every row, but one has a scalar.")
    lengths = np.array([len(x) for x in arrays])
    # An empty Python list has no dtype and no further axes, so the result takes both from the rows
    # that are not empty. If all rows are empty, it takes both from any rows that are NumPy arrays.
    typed = [x for x in arrays if len(x)] or [x for x in column if type(x) is np.ndarray]
    if not typed:
        return trees.to_array([pad_value])[:0], lengths
    if len(shapes := {x.shape[1:] for x in typed}) > 1:
        raise ValueError(
            f"Only the first axis of {where} may vary, but the others are {min(shapes)} in one row "
            f"and {max(shapes)} in another. Resize or transpose them in a row_transform."
        )
    return promotion.concatenate(typed, where), lengths
