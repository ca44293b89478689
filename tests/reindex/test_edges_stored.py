"""`Edges` in checkpoints and exported programs, whose stored form must not change."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxlayers as jl

pytestmark = pytest.mark.usefixtures("unoptimized")

# The leaves of `Edges([2, 0, 1], [1, 1, 0], 3, 2)` in order, as every release has stored them.
STORED = {
    "indices": np.int32([2, 0, 1]),
    "segment_ids": np.int32([1, 1, 0]),
    "source_ids_by_target": np.int32([1, 2, 0]),
    "target_ids_by_target": np.int32([0, 1, 1]),
    "order_by_target": np.int32([2, 0, 1]),
    "target_ids_by_source": np.int32([1, 0, 1]),
    "source_ids_by_source": np.int32([0, 1, 2]),
    "order_by_source": np.int32([1, 2, 0]),
    "seal": np.zeros(6, bool),
}


def test_the_leaves_are_those_that_were_stored():
    leaves = jax.tree.leaves_with_path(jl.Edges([2, 0, 1], [1, 1, 0], 3, 2))
    assert [path[0].name for path, _ in leaves] == list(STORED)
    for (_, leaf), stored in zip(leaves, STORED.values(), strict=True):
        np.testing.assert_array_equal(leaf, stored, strict=True)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_stored_state_replaces_the_whole_graph_of_a_module(implementation):
    class Layer(nnx.Module):
        def __init__(self):
            self.edges = nnx.data(jl.Edges([0, 0, 0], [0, 0, 0], 3, 2))

    graph, state = nnx.split(Layer())
    nnx.replace_by_pure_dict(state, {"edges": STORED})
    edges = nnx.merge(graph, state).edges
    sums = jl.gather_sum(np.float32([1, 2, 4]), edges, implementation=implementation)
    np.testing.assert_array_equal(sums, [2, 5])


def test_an_exported_program_stores_the_sizes_as_a_list():
    edges = jl.Edges([2, 0, 1], [1, 1, 0], 3, 2)
    saved = jax.export.export(jax.jit(lambda edges: edges.indices))(edges).serialize()
    assert b"\t\0\0\0[3, 2, 3]" in saved  # The text follows its length, which is 9.
    np.testing.assert_array_equal(jax.export.deserialize(saved).call(edges), [2, 0, 1])
