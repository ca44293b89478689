import struct
import sys

import awkward as ak
import numpy as np
import pytest
import uproot

import jaxlayers as jl
from tests.data.helpers import assert_same, by_id, write_root

kinds = pytest.mark.parametrize("kind", ["TTree", "RNTuple"])
IDS = np.arange(6)
PLAIN = {"id": IDS, "flag": IDS > 2, "p4": np.arange(24, dtype=np.float32).reshape(6, 4)}


def rows(columns, start, stop):
    return {name: column[start:stop] for name, column in columns.items()}


@kinds
@pytest.mark.usefixtures("either_way")
def test_branch_types_over_clusters_and_files(tmp_path, kind):
    hits = [[1.5], [], [2.5, 3.5], [], [4.5], [5.5, 6.5, 7.5]]
    columns = PLAIN | {"hits": ak.Array(hits), "name": ak.Array([*"abcde", ""])}
    write_root(tmp_path / "a.root", [rows(columns, 0, 1), rows(columns, 1, 4)], kind)
    write_root(tmp_path / "b:1.root", [dict(reversed(rows(columns, 4, 6).items()))], kind)
    write_root(tmp_path / "empty.root", [rows(PLAIN, 0, 0)], kind)
    source = jl.from_root(
        tmp_path, "events", [*columns], max_lengths=2, pad_value=-1, truncate=True
    )
    expected = PLAIN | {
        "hits": np.array([[*row, -1, -1][:2] for row in hits]),
        "hits_length": np.int32([1, 0, 2, 0, 1, 2]),
        "name": np.array([*"abcde", ""], object),
    }
    assert_same(by_id(source), expected)


def test_all_branches_of_both_kinds_together(tmp_path):
    write_root(tmp_path / "a.root", [rows(PLAIN, 0, 2)], "TTree")
    write_root(tmp_path / "b.root", [rows(PLAIN, 2, 6)], "RNTuple")
    assert_same(jl.from_root(tmp_path / "*.root", "events")[:], PLAIN)


def test_records_and_nulls_in_an_rntuple(tmp_path):
    columns = {
        "id": IDS[:2],
        "jet": ak.Array([[{"pt": 1.5, "q": -1}], []]),
        "met": ak.Array([None, 2.5]),
        "count": ak.Array([None, 2]),
    }
    path = write_root(tmp_path / "a.root", [columns], "RNTuple")
    batch = jl.from_root(path, "events", ["jet", "met"], max_lengths=1)[:]
    assert batch.keys() == {"jet.pt", "jet.pt_length", "jet.q", "jet.q_length", "met"}
    assert_same(batch["jet.q"], np.array([[-1], [0]]))
    assert_same(batch["met"], np.array([np.nan, 2.5]))
    alone = jl.from_root(path, "events", ["jet.pt"], max_lengths={"jet.pt": 1})[:]
    assert_same(alone, {"jet.pt": np.array([[1.5], [0]]), "jet.pt_length": np.int32([1, 0])})
    with pytest.raises(ValueError, match=r"Branch 'count' of .*a\.root holds a null"):
        jl.from_root(path, "events", ["count"])[:]


@kinds
def test_errors_name_their_cause(tmp_path, kind):
    path = write_root(tmp_path / "a.root", [{"id": IDS[:1], "hits": ak.Array([[1, 2]])}], kind)
    for arguments, options, message in [
        (["Events"], {}, r"a\.root has no TTree or RNTuple named 'Events'; it has \{'events'"),
        (["events", ["pt"]], {}, r"a\.root has no column 'pt'; it has \[.*'id'"),
        (["events"], {}, "Branch 'hits' .* Pass max_lengths"),
        (["events"], {"max_lengths": 1}, r"Branch 'hits' of .*a\.root has a row of 2 values"),
    ]:
        with pytest.raises(ValueError, match=message):
            jl.from_root(path, *arguments, **options)[:]
    write_root(tmp_path / "b.root", [{"id": np.ones(1)}], kind)
    with pytest.raises(ValueError, match=r"'id' is float64 in .*b\.root but int64"):
        jl.from_root(tmp_path, "events", ["id"])


@kinds
@pytest.mark.parametrize("kept", [0, 200, 20_000])
def test_a_truncated_file(tmp_path, kind, kept):
    path = write_root(tmp_path / "cut.root", [{"id": np.random.default_rng(0).random(5000)}], kind)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(OSError, match=r"cut\.root, which may be truncated"):
        jl.from_root(path, "events")


def test_a_missing_library_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "uproot", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'jaxlayers\[root\]'"):
        jl.from_root("a.root", "events")


@kinds
def test_patterns(tmp_path, kind):
    jets = ak.Array([[1.0]])
    columns = {"id": IDS[:1], "Jet_pt": jets, "Jet_eta": jets, "Jet_n": IDS[:1]}
    path = write_root(tmp_path / "a.root", [columns], kind)
    batch = jl.from_root(path, "events", ["Jet_*", "!*eta"], max_lengths={"Jet_*": 2})[:]
    assert batch.keys() == {"Jet_n", "Jet_pt", "Jet_pt_length"}


@pytest.mark.parametrize("filled", [1, 2])
def test_a_branch_shorter_than_its_tree(tmp_path, filled):
    path = tmp_path / "a.root"
    with uproot.recreate(path, compression=None) as file:
        file.mktree("events", {"w": "f8"}).extend({"w": np.ones(filled)})
    # uproot cannot write such a tree, so raise the tree's own count of entries.
    with uproot.open(path) as file:
        sizes = [file["events"].member(name) for name in ("fTotBytes", "fZipBytes")]
    old, new = (struct.pack(">3q", entries, *sizes) for entries in (filled, 4))
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(ValueError, match=rf"'w' .* has {filled} entries but its tree has 4.*'!w'"):
        jl.from_root(path, "events")


def reinterpret(monkeypatch, **interpretations):
    """uproot writes no objects, so this makes it read some branches of numbers as if they were."""
    plain = uproot.TBranch.interpretation.fget
    chosen = property(lambda branch: interpretations.get(branch.name) or plain(branch))
    monkeypatch.setattr(uproot.TBranch, "interpretation", chosen)


def vector_class():
    def strided(**members):
        return uproot.AsStridedObjects(uproot.models.TObject.Model_TObject, list(members.items()))

    number = np.dtype(">f8")
    return strided(**{"@fBits": np.dtype(">u8")}, fP=strided(fX=number), fE=number)


@pytest.mark.usefixtures("either_way")
def test_objects_and_vectors_of_them_over_the_edges_of_baskets(tmp_path, monkeypatch):
    met = np.arange(18.0).reshape(6, 3)
    columns = {"id": IDS, "met": met, "jet": ak.Array([[], *met[1:].tolist()])}
    edges = [(0, 1), (1, 2), (2, 4), (4, 6)]
    path = write_root(tmp_path / "a.root", [rows(columns, *edge) for edge in edges])
    reinterpret(monkeypatch, met=vector_class(), jet=uproot.AsJagged(vector_class()))
    expected = {"id": IDS, "met.fP.fX": met[:, 1], "met.fE": met[:, 2]}
    for name, column in {"jet.fP.fX": 1, "jet.fE": 2}.items():
        expected[name] = np.where(IDS, met[:, column], 0)[:, None]
        expected[f"{name}_length"] = np.int32(IDS > 0)
    assert_same(by_id(jl.from_root(path, "events", ["!njet"], max_lengths={"jet": 1})), expected)


def test_a_branch_that_uproot_cannot_decode_is_named(tmp_path, monkeypatch):
    path = write_root(tmp_path / "a.root", [PLAIN])
    unknown = uproot.interpretation.identify.UnknownInterpretation("no streamer", str(path), "p4")
    reinterpret(monkeypatch, p4=unknown)
    with pytest.raises(TypeError, match=r"Branch 'p4' of .*a\.root .* cannot decode.* '!p4'"):
        jl.from_root(path, "events")
    assert jl.from_root(path, "events", ["!p4"])[:].keys() == {"id", "flag"}
