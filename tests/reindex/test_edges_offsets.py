"""The offsets that `Edges` holds, and `Edges` from the releases that had none."""

import json
import pickle

import jax
import numpy as np
import pytest

import jaxlayers as jl
from tests import reference

pytestmark = pytest.mark.usefixtures("unoptimized")


def leaves_by_name(edges):
    return {path[0].name: leaf for path, leaf in jax.tree.leaves_with_path(edges)}


def test_the_offsets_are_those_of_a_csr_matrix_without_the_ids_out_of_range():
    leaves = leaves_by_name(jl.Edges([2, 0, -1, 2, 4], [1, 3, 1, 1, 0], 4, 3))
    np.testing.assert_array_equal(leaves["source_offsets"], [0, 1, 1, 3, 3])
    np.testing.assert_array_equal(leaves["target_offsets"], [0, 1, 4, 4])


def test_an_end_with_few_edges_takes_no_memory_for_its_ids():
    edges = jl.Edges([900, 7, 900], [1, 1, 0], 1000, 2)
    assert max(leaf.size for leaf in jax.tree.leaves(edges)) < 10
    sums = jl.gather_sum(np.float32([1, 2]), edges.T, implementation="xla")
    np.testing.assert_array_equal(sums, 3 * np.eye(1000)[900] + 2 * np.eye(1000)[7])


def test_skewed_degrees_give_the_same_bits_with_and_without_edges():
    ids, segments = np.random.default_rng(0).zipf(1.3, (2, 3000)).astype(np.int32) % 50
    x, weights = reference.normal((50, 9)), reference.normal((3000,), seed=1)

    @jax.jit
    def both(edges):
        options = {"weights": weights, "implementation": "xla"}
        return jl.gather_sum(x, edges, **options), jl.gather_sum(x, ids, segments, 50, **options)

    with_edges, without = both(jl.Edges(ids, segments, 50, 50))
    np.testing.assert_array_equal(with_edges, without)
    expected = reference.gather_sum(x, ids, segments, 50, weights)
    np.testing.assert_allclose(with_edges, expected, atol=1e-4)


def test_a_pickle_with_no_offsets_gains_them():
    edges = jl.Edges([2, 0, 1], [1, 1, 0], 3, 2)
    older = [leaf for name, leaf in leaves_by_name(edges).items() if "offsets" not in name]
    for saved in (edges, jl.Edges.tree_unflatten((3, 2, 3), older)):
        jax.tree.map(np.testing.assert_array_equal, pickle.loads(pickle.dumps(saved)), edges)


def test_a_program_that_was_exported_with_no_offsets_is_refused():
    edges = jl.Edges([2, 0, 1], [1, 1, 0], 3, 2)
    saved = jax.export.export(jax.jit(lambda edges: edges.indices))(edges).serialize()
    np.testing.assert_array_equal(jax.export.deserialize(saved).call(edges), [2, 0, 1])
    sizes = json.dumps({"sizes": [3, 2, 3]}).encode()
    older = saved.replace(sizes, b"[3, 2, 3]".ljust(len(sizes)))
    with pytest.raises(ValueError, match=r"earlier release .* Export it again"):
        jax.export.deserialize(older)
