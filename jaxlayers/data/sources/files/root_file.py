"""The TTree or RNTuple in one ROOT file. Importing this imports uproot.

uproot decodes one branch (ROOT's word for a column) at a time, to a NumPy array for plain numbers
and otherwise to an Awkward Array. Each innermost field of that array becomes a column here: a
branch `jet` of records with the fields `pt` and `eta` gives `jet.pt` and `jet.eta`.

A column is returned as `Cells` (see `conversion.py`): its values in one flat array, and *levels*
that give the lengths of its lists and the places of its nulls. For example, if `jet.pt` has the
rows `[[20, 35], [50]]`, it becomes

    Cells(values=[20, 35, 50], levels=[Lists([2, 1])])
"""

import contextlib
import io
import itertools
import os
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from typing import TypeAlias

import awkward as ak
import numpy as np
import uproot
from uproot.behaviors.RNTuple import RNTuple

from jaxlayers.data.core.trees import row_bytes
from jaxlayers.data.sources.files import base
from jaxlayers.data.sources.files.conversion import Cells, Fixed, Lists, Nulls, choose
from jaxlayers.data.sources.files.finding import Found
from jaxlayers.data.sources.files.location import NOT_THE_FILES_FAULT, Location

Tree: TypeAlias = uproot.TTree | RNTuple

# The most ROOT files that `RootFile.read` leaves open for later reads. The limit applies to each
# dict of open files that a caller passes to it as `streams`.
_OPEN_FILES = 32


class RootFile(base.File):
    """One table in a file of ROOT, the data format of particle physics.

    The table is a TTree or the newer RNTuple. ROOT calls its columns branches, and its rows
    entries. A branch that holds objects gives a column for each of their members.
    """

    noun = "Branch"
    sequential = False

    def __init__(self, found: Found, tree: str, branches: Sequence[str] | None) -> None:
        self.location = Location(found.store, found.path)
        self._tree = tree
        self.edges = [0]
        self.columns = {}
        self._branches: dict[str, str] = {}
        self._text_bytes: dict[str, int] = {}
        with contextlib.closing(self._opened()) as stream:
            table = next(stream)
            if not table.num_entries:
                return
            present, default = _names(table)
            names = choose(branches, default, {x: [x] for x in present}, str(self.location))
            if isinstance(table, RNTuple):
                starts = [cluster.num_first_entry for cluster in table.cluster_summaries]
            else:
                self._check_lengths(table, names)
                chosen = {id(table[name]) for name in names}
                starts = table.common_entry_offsets(filter_branch=lambda x: id(x) in chosen)
            rows = int(table.num_entries)
            self.edges = sorted({0, *(int(start) for start in starts if start < rows), rows})
            for name in names:
                self._add(table, name)

    def _opened(self) -> Generator[Tree, None, None]:
        """Opens the ROOT file, and yields its table (a "tree") again on every `next`.

        Closing the generator closes the file.
        """
        location = self.location
        with contextlib.ExitStack() as stack:
            with location.decoding("ROOT"):
                file = location.open()
                if isinstance(file, str):
                    # The descriptor is closed by `stack`, and not by the file object. After an
                    # error, the garbage collector may free the file object before this generator,
                    # and a file object that owned the descriptor would warn that it was never
                    # closed.
                    descriptor = os.open(file, os.O_RDONLY | getattr(os, "O_BINARY", 0))
                    stack.callback(os.close, descriptor)
                    file = io.FileIO(descriptor, closefd=False)
                # uproot's caches and threads are turned off. `ObjectSource` makes it read through
                # the file object and not a memory map, whose pages would count toward the process's
                # resident memory.
                directory = uproot.open(
                    file,
                    array_cache=None,
                    object_cache=None,
                    handler=uproot.ObjectSource,
                    use_threads=False,
                )
                stack.enter_context(directory)
                if location.size < directory.file.fEND:
                    raise EOFError(f"its header promises {directory.file.fEND:,} bytes.")
                table = directory.get(self._tree)
            if not isinstance(table, uproot.TTree | RNTuple):
                raise ValueError(
                    f"{location} has no TTree or RNTuple named {self._tree!r}; it has "
                    f"{directory.classnames(cycle=False)}."
                )
            while True:
                yield table

    def _check_lengths(self, table: uproot.TTree, names: list[str]) -> None:
        if short := [name for name in names if table[name].num_entries < table.num_entries]:
            raise ValueError(
                f"{self.where(short[0])} has {table[short[0]].num_entries:,} entries but its tree "
                f"has {table.num_entries:,}. Leave out such branches, by adding "
                f"{[f'!{name}' for name in short]} to those to read."
            )

    def _add(self, table: Tree, name: str) -> None:
        for column, array in _members(name, self._no_entries(table, name)):
            cells = self._cells(column, array)
            self.columns[column], self._branches[column] = cells, name
            if cells.values.dtype.hasobject and isinstance(table, uproot.TTree):
                self._text_bytes[column] = int(table[name].member("fTotBytes")) // self.edges[-1]

    def _no_entries(self, table: Tree, name: str) -> np.ndarray | ak.Array:
        """Returns zero rows of a branch (a column of the ROOT table), which show its type."""
        if _holds_objects(table[name]):
            # For a branch of C++ objects, an empty read gives different fields than a real read. So
            # one row is read and then sliced away.
            return self._array(table, name, 0, 1)[:0]
        # In a TTree, the read of zero rows is placed at the end of the branch (the column).
        # Anywhere else, uproot would fetch compressed data even though no row is wanted.
        end = 0 if isinstance(table, RNTuple) else table[name].num_entries
        return self._array(table, name, end, end)

    def sizes(self, like: base.Columns, earlier: bool) -> list[int]:
        """Returns the decoded bytes of each cluster, which is ROOT's name for a row group.

        `like` is a batch of zero rows. With `earlier`, the estimated length of strings is left out,
        as it is under `OrderVersion.FIRST`. These sizes decide how the file is cut into blocks, and
        a state saved under that version needs the same blocks to resume.
        """
        size = row_bytes(list(like.values()))
        if not earlier:
            size += sum(x for name, x in self._text_bytes.items() if like[name].dtype.hasobject)
        return [size * (stop - start) for start, stop in itertools.pairwise(self.edges)]

    def read(
        self, names: Sequence[str], start: int, stop: int, streams: dict
    ) -> Iterator[tuple[str, Cells]]:
        """Yields the name and the rows `start` to `stop` of each column in `names`.

        Columns that come from one branch (a column as ROOT stores it) are decoded together.
        """
        # Opening a tree (the file's table) can cost more than reading a block of its rows. So the
        # most recently used trees are left open in `streams`, a dict that the caller keeps between
        # reads.
        idle = streams.setdefault("trees", {})
        stream = idle.pop(self, None) or self._opened()
        table = next(stream)
        wanted = set(names)
        for branch in dict.fromkeys(self._branches[name] for name in names):
            for column, array in _members(branch, self._array(table, branch, start, stop)):
                if column in wanted and self._branches[column] == branch:
                    yield column, self._cells(column, array)
        idle[self] = stream
        for file in list(idle)[:-_OPEN_FILES]:
            idle.pop(file, None)

    def _array(self, table: Tree, name: str, start: int, stop: int) -> np.ndarray | ak.Array:
        branch = table[name]
        kind = getattr(branch, "interpretation", None)
        end = stop
        if isinstance(kind, uproot.AsStridedObjects):
            # For a branch (a column) of fixed-size C++ objects, uproot 5.7.9 fails on a read that
            # ends exactly where a basket (a compressed range of its rows) starts. So the read is
            # extended to a row inside a basket, and the extra rows are cut off below.
            edges = set(branch.entry_offsets[1:-1])
            while end in edges and end < branch.num_entries:
                end += 1
        # A branch of plain numbers is read straight into NumPy. Any other needs Awkward Array.
        library = "np" if _is_plain(kind) else "ak"
        with self._decoding(name, branch, of_types=start == stop or _holds_objects(branch)):
            array = branch.array(entry_start=start, entry_stop=end, library=library)
        return array if end == stop else array[: stop - start]

    @contextlib.contextmanager
    def _decoding(self, name: str, branch: uproot.TBranch, of_types: bool) -> Iterator[None]:
        """Turns an error of uproot's in the `with` block into an error that names the branch.

        `of_types` means that the branch's type is the likely cause, as in a read of C++ objects or
        of zero rows. The error then says that the type is unsupported, and otherwise that the
        file may be damaged.
        """
        if not of_types:
            with self.location.decoding("ROOT", f"branch {name!r} of "):
                yield
            return
        try:
            yield
        except NOT_THE_FILES_FAULT:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise TypeError(
                f"{self.where(name)} is a {branch.typename}, which uproot cannot decode "
                f"({type(error).__name__}: {reason:.200}). Leave it out, by adding "
                f"{'!' + name!r} to the branches to read."
            ) from error

    def _cells(self, name: str, array: np.ndarray | ak.Array) -> Cells:
        levels: list[Lists | Fixed | Nulls] = []
        while not isinstance(array, np.ndarray):
            kind = array.type.content
            if isinstance(kind, ak.types.OptionType):
                if (mask := np.asarray(ak.is_none(array))).any():
                    levels.append(Nulls(mask))
                array = ak.drop_none(array, axis=0)
            elif kind.parameter("__array__") in ("string", "bytestring"):
                array = np.array(array.to_list(), object)
            elif isinstance(kind, ak.types.NumpyType):
                array = ak.to_numpy(array, allow_missing=False)
            elif isinstance(kind, ak.types.RegularType):
                levels.append(Fixed(len(array), kind.size))
                array = ak.flatten(array)
            elif isinstance(kind, ak.types.ListType):
                levels.append(Lists(np.asarray(ak.num(array))))
                array = ak.flatten(array)
            else:
                raise TypeError(
                    f"{self.where(name)} holds values of type {kind}, which make no array; leave "
                    "it out."
                )
        return Cells(array, levels)


def _names(table: Tree) -> tuple[list[str], list[str]]:
    """Returns all branch names that a user may ask for, and the names to read by default.

    A branch can be named by its full path, or by its last component if that is unique. The defaults
    include only one name for each branch.
    """
    if isinstance(table, RNTuple):
        return table.keys(), table.keys(recursive=False)
    # A branch with sub-branches is left out, because its data is in the sub-branches.
    paths = [path for path, branch in table.iteritems() if not branch.branches]
    counts = Counter(table.keys(full_paths=False))
    short = [name if counts[name := path.split("/")[-1]] == 1 else path for path in paths]
    return list(dict.fromkeys(short + paths)), short


def _is_plain(kind: uproot.interpretation.Interpretation) -> bool:
    return type(kind) is uproot.AsDtype and not kind.to_dtype.names


def _holds_objects(branch: uproot.TBranch) -> bool:
    """Whether a TTree's branch holds C++ objects, and not numbers, lists of numbers or strings."""
    kind = getattr(branch, "interpretation", None)
    if isinstance(kind, uproot.AsJagged):
        kind = kind.content
    plain = kind is None or isinstance(kind, uproot.interpretation.numerical.Numerical)
    return isinstance(kind, uproot.AsStridedObjects) or not (
        plain or isinstance(kind, uproot.AsStrings)
    )


def _members(
    name: str, array: np.ndarray | ak.Array
) -> Iterator[tuple[str, np.ndarray | ak.Array]]:
    """Yields the dotted name and the array of each innermost field of a branch's array.

    Fields with "@" in their names are ROOT's own bookkeeping, and are left out.
    """
    if isinstance(array, np.ndarray) or not array.fields:
        yield name, array
        return
    for field in array.fields:
        if "@" not in field:
            yield from _members(f"{name}.{field.replace('/', '.')}", array[field])
