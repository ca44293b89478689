"""Chooses the columns to read, and turns stored values into the rectangular arrays of a batch.

The Parquet and ROOT readers both describe a column as `Cells`: a flat array of values, and the
levels of nesting that group them, from the outside in. `Conversion` applies the levels from the
inside out, and pads lists and fills nulls as it goes. For example, the rows `[[4, 5], None, [6]]`
are

    Cells(values=[4, 5, 6], levels=[Nulls([False, True, False]), Lists([2, 1])])

With `max_lengths=2` and a fill value, they become `[[4, 5], [0, 0], [6, 0]]`, and the column of
lengths `[2, 0, 1]`.
"""

import dataclasses
import fnmatch
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxlayers.data.core.padding import Padding

MaxLengths: TypeAlias = int | Sequence[int] | Mapping[str, int | Sequence[int]] | None
Categories: TypeAlias = Sequence[str] | Mapping[str, Sequence[str | bytes | int] | None] | None

_MOST_NAMES_SHOWN = 50


class Lists(NamedTuple):
    """One level of a column's nesting: lists of varying length, with the length of each list."""

    lengths: np.ndarray


class Fixed(NamedTuple):
    """One level of a column's nesting: `lists` lists that each hold `size` elements."""

    lists: int
    size: int


class Nulls(NamedTuple):
    """Marks which values, or which lists, are null at one level of a column's nested lists.

    The nulls are either left out of the stored values, or stored as NaN or NaT. For example,
    `[4, None, 6]` has the mask `[False, True, False]`, and the values `[4, 6]` or `[4, NaN, 6]`.
    """

    mask: np.ndarray


class Cells(NamedTuple):
    """Some rows of a column, as a flat array of values and the levels that nest them into lists.

    The outermost level comes first. For example, the rows `[[4, 5], [6]]` have the values `[4, 5,
    6]` and one level, `Lists([2, 1])`, which holds the lists' lengths.
    """

    values: np.ndarray
    levels: Sequence[Lists | Fixed | Nulls] = ()

    @property
    def depth(self) -> int:
        """How many levels of lists vary in length."""
        return sum(isinstance(level, Lists) for level in self.levels)


def choose(
    wanted: Sequence[str] | None, default: Sequence[str], known: Mapping[str, list[str]], file: str
) -> list[str]:
    """Returns the sorted names of the columns to read.

    Args:
        wanted: The user's column names and glob patterns. An entry that starts with `!` leaves out
            the columns that it matches.
        default: The columns to read if `wanted` is None. Patterns match only these columns.
        known: The columns that each exact name stands for. A struct's name stands for several.
        file: The name of the file, for messages.
    """
    entries = [wanted] if isinstance(wanted, str) else [] if wanted is None else list(wanted)

    def meant(entry: str) -> list[str]:
        if found := known.get(entry) or [name for name in default if _covers(str(entry), name)]:
            return found
        raise ValueError(f"{file} has no column {entry!r}; it has {_some(known)}.")

    unwanted = [entry for entry in entries if entry not in known and str(entry).startswith("!")]
    names = {name for entry in entries if entry not in unwanted for name in meant(entry)}
    if wanted is None or (unwanted and not names):
        names = set(default)
    chosen = set(names)
    for entry in unwanted:
        if names.isdisjoint(left_out := meant(entry[1:])):
            raise ValueError(f"{entry!r} leaves out none of {_some(sorted(names))} in {file}.")
        chosen.difference_update(left_out)
    if not chosen:
        raise ValueError(f"No column is chosen from {file}; it has {_some(known)}.")
    return sorted(chosen)


def _some(names: Collection[str]) -> str:
    more = len(names) - _MOST_NAMES_SHOWN
    return f"{list(names)[:_MOST_NAMES_SHOWN]}" + f" and {more:,} more" * (more > 0)


def _covers(key: str, name: str) -> bool:
    """Whether `key` is the column `name`, a struct that holds that column, or a matching glob."""
    return name == key or name.startswith(f"{key}.") or fnmatch.fnmatchcase(name, key)


@dataclasses.dataclass(frozen=True)
class Conversion:
    """The options of `from_parquet` or `from_root` that turn stored columns into arrays.

    Attributes:
        names: The names of the columns that are read. `base.open_files` fills this in.
        codes: For each column that `categories` names, the integer code of each of its values.
            `base.open_files` fills this in.
    """

    max_lengths: MaxLengths
    pad_value: Any
    truncate: bool
    fill_values: Any
    categories: Categories
    names: frozenset[str] = frozenset()
    codes: Mapping[str, Mapping[object, int]] = dataclasses.field(default_factory=dict)

    def _for_column(self, option: Any, name: str, default: Any = None) -> Any:
        """Returns the value that an option, such as `max_lengths`, has for the column `name`.

        An option is one value for all columns, or a dict. In a dict, the column's exact name wins,
        and otherwise the first key that is a struct holding the column or a pattern matching it.
        """
        if not isinstance(option, Mapping):
            return option
        if name in option:
            return option[name]
        # A key that is the exact name of some column applies only to that column, even if it could
        # also be read as a struct's name or a pattern that covers `name`.
        keys = (key for key in option if key not in self.names and _covers(str(key), name))
        return next((option[key] for key in keys), default)

    def check(self, columns: Mapping[str, Cells]) -> None:
        """Raises if a key of a dict option matches no column that the option can apply to."""
        jagged = [name for name, cells in columns.items() if cells.depth]
        for option, keys, kind, names in (
            ("max_lengths", self.max_lengths, "jagged columns", jagged),
            ("pad_value", self.pad_value, "jagged columns", jagged),
            ("fill_values", self.fill_values, "columns", columns),
            ("categories", self._categories(), "columns", columns),
        ):
            for key in keys if isinstance(keys, Mapping) else ():
                if key not in names and not any(_covers(str(key), name) for name in names):
                    raise ValueError(
                        f"{option} names {key!r}, but the {kind} are {_some(sorted(names))}."
                    )

    def _categories(self) -> Mapping[str, Sequence | None]:
        given = [self.categories] if isinstance(self.categories, str) else self.categories
        return (
            given if isinstance(given, Mapping) else dict.fromkeys(() if given is None else given)
        )

    def coded(self, columns: Mapping[str, Cells]) -> Iterator[tuple[str, list | None]]:
        """Yields the name of each column to be converted to category codes, and its categories.

        The categories are None if the user named the column without listing its values.
        """
        categories = self._categories()
        for name, cells in columns.items():
            if (given := self._for_column(categories, name, False)) is False:
                continue
            if cells.values.dtype.kind not in "Obiu":
                raise TypeError(
                    f"categories names {name!r}, which is of {cells.values.dtype}; only strings, "
                    "bytes, integers and booleans can be coded."
                )
            if given is None:
                yield name, None
                continue
            values = np.array(given, object)
            if values.ndim != 1 or len(set(values)) < len(values):
                raise ValueError(
                    f"categories for {name!r} must be a list of distinct values, but got "
                    f"{given!r:.200}."
                )
            yield name, values.tolist()

    def __call__(self, name: str, where: str, cells: Cells) -> dict[str, np.ndarray]:
        """Returns a column as a padded array, and its lists' lengths, in a dict by column name.

        Each level of variable-length lists adds an array of lengths: `<name>_length` for the
        outermost, `<name>_length2` for the next, and so on. `where` names the column in errors.
        """
        values = self._encode(name, where, cells.values) if name in self.codes else cells.values
        lengths: list[np.ndarray] = []
        levels = list(cells.levels)
        limits = self._limits(name, where, cells.depth)
        while levels:
            level = levels.pop()
            if isinstance(level, Fixed):
                values, *lengths = (x.reshape(*level, *x.shape[1:]) for x in (values, *lengths))
            elif isinstance(level, Nulls):
                fill = self._fill(name, where, values.dtype, bool(lengths))
                values = _with_nulls(values, level.mask, fill)
                lengths = [_with_nulls(x, level.mask, 0) for x in lengths]
            else:
                counts, most = level.lengths, limits.pop()
                if levels and isinstance(levels[-1], Nulls) and self.fill(name) is not None:
                    counts = _with_nulls(counts, levels[-1].mask, 0)  # A null list becomes empty.
                    levels.pop()
                padding = Padding(most, self._for_column(self.pad_value, name, 0), self.truncate)
                values, kept = padding.pad(name, where, values, counts).values()
                zeros = Padding(most, 0, self.truncate)
                lengths = [kept, *(zeros.pad(name, where, x, counts)[name] for x in lengths)]
        suffixes = (f"_length{level + 1 if level else ''}" for level in range(len(lengths)))
        return {name: values} | {name + end: x for end, x in zip(suffixes, lengths, strict=True)}

    def _limits(self, name: str, where: str, depth: int) -> list[int | None]:
        """Returns the length to pad each level of a column's lists to, the outermost first."""
        most = self._for_column(self.max_lengths, name) if depth else None
        if not isinstance(most, list | tuple):
            return [most] * depth
        if len(most) != depth:
            raise ValueError(
                f"{where} has {depth} levels of lists but its max_lengths is {most!r}; give one "
                "length, or one for each level."
            )
        return list(most)

    def _encode(self, name: str, where: str, values: np.ndarray) -> np.ndarray:
        codes = self.codes[name]
        try:
            found = np.fromiter(map(codes.__getitem__, values.ravel().tolist()), np.int32)
        except KeyError as error:
            raise ValueError(
                f"{where} holds {error.args[0]!r:.80}, which is not among its {len(codes):,} "
                "categories; add it to them."
            ) from None
        return found.reshape(values.shape)

    def fill(self, name: str) -> Any:
        """Returns the user's replacement for a column's nulls, or None if none was given."""
        return self._for_column(self.fill_values, name)

    def _fill(self, name: str, where: str, dtype: np.dtype, for_list: bool) -> Any:
        """Returns what replaces a column's nulls, or None to leave them as NaN or NaT."""
        value = self.fill(name)
        if value is not None and _can_hold(dtype, value):
            return value
        # The nulls of a float or time column stay NaN or NaT if the user gave no fill value for it.
        # They also do if the user gave one value for all columns, and this dtype cannot hold it.
        shared = not isinstance(self.fill_values, Mapping)
        if dtype.kind in "fmM" and not for_list and (value is None or shared):
            return None
        kind = "a list" if for_list else "a string" if dtype.hasobject else dtype
        if value is not None:
            raise ValueError(
                f"{where} holds a null, but {kind} cannot hold the fill value {value!r}; pass "
                "fill_values a dict with a value for each column."
            )
        raise ValueError(
            f"{where} holds a null, which {kind} cannot express. Pass fill_values={{{name!r}: "
            f"value}}, or leave it out with {'!' + name!r} among the columns."
        )


def _can_hold(dtype: np.dtype, value: Any) -> bool:
    if dtype.hasobject:
        return isinstance(value, str | bytes)
    if dtype.kind in "mM" or isinstance(value, np.timedelta64):
        return np.asarray(value).dtype.kind == dtype.kind
    if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
        return False
    if dtype.kind == "f":
        return not float(np.finfo(dtype).max) < abs(float(value)) < np.inf
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return bool(low <= value <= high and value % 1 == 0)


def _with_nulls(values: np.ndarray, mask: np.ndarray, fill: Any) -> np.ndarray:
    """Returns one value for each entry of `mask`, with `fill` where the mask is true.

    `values` has either only the entries that are not null, or all entries with NaN or NaT for the
    nulls. In the second case, a `fill` of None leaves the NaN or NaT in place.
    """
    has_all = len(values) == len(mask)
    if has_all and fill is None:
        return values
    result = np.empty((len(mask), *values.shape[1:]), values.dtype)
    result[... if has_all else ~mask] = values
    result[mask] = fill
    return result
