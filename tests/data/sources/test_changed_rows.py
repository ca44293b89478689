"""A source whose rows are not the ones that they seem to be is refused."""

import datasets
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import jaxlayers as jl
from tests.data.helpers import Rows, assert_same

X = np.arange(40)
JOINS = {"concatenate": jl.concatenate, "mix": lambda parts: jl.mix(parts, [1] * len(parts))}
every_join = pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)

# Each makes different sources of one length from 0 and from 1.
CHOICES = {
    "seed": lambda n: jl.split(X, [0.8, 0.2], seed=n)[0],
    "part": lambda n: jl.split(X, [0.5, 0.5])[n],
    "fractions": lambda n: jl.split(X, [0.1 + n / 10, 0.5, 0.4 - n / 10])[1],
    "subset": lambda n: jl.subset(X, X[n::2]),
    "split of a subset": lambda n: jl.split(jl.subset(X, X[n::2]), [0.8, 0.2])[0],
    "subset of a split": lambda n: jl.subset(jl.split(X, [0.8, 0.2], seed=n)[0], range(8)),
    "concatenated": lambda n: jl.concatenate([X, jl.split(X, [0.5, 0.5])[n]]),
    "mixed": lambda n: jl.mix([X, jl.split(X, [0.5, 0.5])[n]], [1, 1]),
}


def assert_resumes_only_on_the_same_rows(make, **options):
    saved, same, other = (iter(jl.DataLoader(make(n), 4, **options)) for n in (0, 0, 1))
    next(saved)
    state = saved.get_state()
    with pytest.raises(ValueError, match=r"layout=.*(split|subset)"):
        other.set_state(state)
    same.set_state(state)
    assert_same(list(same), list(saved))


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"partitions": 2}])
@pytest.mark.parametrize("make", CHOICES.values(), ids=CHOICES)
def test_a_state_does_not_resume_on_another_split_or_subset(make, options):
    assert_resumes_only_on_the_same_rows(make, **options)


def test_a_state_does_not_resume_on_another_of_pytorchs_splits():
    torch = pytest.importorskip("torch")
    assert_resumes_only_on_the_same_rows(
        lambda n: torch.utils.data.random_split(X, [32, 8], torch.Generator().manual_seed(n))[0]
    )


def test_a_new_state_resumes_after_an_old_one():
    batches = iter(jl.DataLoader(CHOICES["mixed"](0), 4, partitions=2))
    new, expected = batches.get_state(), next(batches)
    batches.set_state(new | {"layout": "2-partitions-a202b49bebf263ae"})
    batches.set_state(new)
    assert_same(next(batches), expected)


def parquet(folder, names):
    path = folder / f"{'-'.join(names)}.parquet"
    pq.write_table(pa.table({"kind": names}), path)
    return jl.from_parquet(path, categories=["kind"])


def class_labels(folder, names):
    features = datasets.Features(kind=datasets.ClassLabel(names=names))
    return datasets.Dataset.from_dict({"kind": names}, features)


def token_labels(folder, names):
    features = datasets.Features(kind=datasets.List(datasets.ClassLabel(names=names)))
    return datasets.Dataset.from_dict({"kind": [[name] for name in names]}, features)


@every_join
@pytest.mark.parametrize("make", [parquet, class_labels, token_labels])
def test_category_codes_must_agree(tmp_path, join, make):
    short, long, other = (make(tmp_path, list(names)) for names in ("ab", "abc", "abd"))
    assert join([short, long]).categories == {"kind": ["a", "b", "c"]}
    for part in (other, jl.split(other, [1.0])[0], jl.concatenate([short, other])):
        with pytest.raises(
            ValueError, match=r"'kind', the code 2 means 'c' in sources\[1\] but 'd'"
        ):
            join([short, long, part])


class Own(jl.Source):
    length = 8

    def __len__(self):
        return self.length

    def read(self, rows):
        return rows.copy()


@pytest.mark.parametrize("make", [lambda: Rows(8), Own])
@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: jl.mix([jl.concatenate(jl.split(x, [0.5, 0.5]))], [1])]
)
def test_a_dataset_that_grew_is_refused(make, wrap):
    dataset = make()
    loader = jl.DataLoader(wrap(dataset), 4)
    assert len(list(loader)) == 2
    dataset.length = 12
    with pytest.raises(ValueError, match=r"had 8 rows .* has 12 now"):
        list(loader)


def test_an_hdf5_dataset_that_grew_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        loader = jl.DataLoader(file.create_dataset("x", data=X, maxshape=(None,)), 4)
        file["x"].resize((50,))
        with pytest.raises(ValueError, match=r"had 40 rows .* has 50 now"):
            list(loader)


@pytest.mark.parametrize("file_bytes", [12 << 20, 5 << 30])
def test_sliding_windows_of_a_memmap_are_shuffled_by_row(tmp_path, file_bytes):
    tokens = np.memmap(tmp_path / "tokens", "i4", "w+", shape=file_bytes // 4)
    windows = sliding_window_view(tokens, 513, subok=True)
    starts = jl.DataLoader(Rows(len(windows)), 16).peek()
    tokens[starts] = np.arange(1, 17)
    assert jl.DataLoader(windows, 16).peek()[:, 0].tolist() == list(range(1, 17))
