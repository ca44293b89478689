"""The roles of the arrays that the primitive of `message_sum` reads and writes, and their types."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh

from jaxlayers.reindex.backends import Implementation
from jaxlayers.reindex.mesh_axes import Axes, axes_of, to_spec

Arrays = list[jax.Array]


class Role(enum.Enum):
    """What an operand or result of `message_sum` has a row for: a node, an edge, or neither."""

    SOURCE = "a row for each node that edges come from"
    TARGET = "a row for each node that edges go to"
    EDGE = "a row for each edge"
    SHARED = "one value for all edges"

    def __repr__(self) -> str:
        return self.name


class Plan(NamedTuple):
    """The static description of a loop over edges, apart from the traced message function.

    Attributes:
        operands: The `Role` of each operand after the two arrays of ids, which says whether it has
            a row for each source node, target node or edge, or is shared by all edges.
        results: The role of each result.
        num_rows: The number of rows of an array with the role `SOURCE`.
        num_segments: The number of rows of an array with the role `TARGET`.
        may_group: Whether an accelerator may run many batches side by side in one step of the loop.
            It is False if the user chose the batch size.
        poison: Whether an edge whose source is out of range makes its target NaN.
        implementation: The backend that sums the rows of a batch.
    """

    operands: tuple[Role, ...]
    results: tuple[Role, ...]
    num_rows: int
    num_segments: int
    may_group: bool
    poison: bool
    implementation: Implementation | None

    def length(self, role: Role, num_edges: int) -> int:
        """Returns the number of rows of an array with the role `SOURCE`, `TARGET` or `EDGE`."""
        return {Role.SOURCE: self.num_rows, Role.TARGET: self.num_segments}.get(role, num_edges)


def resized(aval: ShapedArray, axis: int, size: int, mesh_axes: Axes) -> ShapedArray:
    """Returns `aval` with another size and sharding along one axis."""
    shape, dims = list(aval.shape), list(axes_of(aval))
    shape[axis], dims[axis] = size, mesh_axes
    return aval.update(shape=tuple(shape), sharding=aval.sharding.update(spec=to_spec(dims)))


def whole_type(rows: ShapedArray, role: Role, plan: Plan, ids_shape: Sequence[int]) -> ShapedArray:
    """Returns the type of a whole operand or result, given its type for one batch of edges."""
    if role is Role.SHARED:
        return rows
    axis = len(ids_shape) - 1
    mesh_axes = axes_of(rows)[axis] if role is Role.EDGE else ()
    return resized(rows, axis, plan.length(role, ids_shape[-1]), mesh_axes)


def mesh_of(types: Sequence[ShapedArray]) -> AbstractMesh:
    """Returns the mesh that the arrays are on, or else the current one."""
    meshes = (aval.sharding.mesh for aval in types)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def without_shared(values: Sequence[Any], roles: Sequence[Role]) -> list[Any]:
    """Returns the `values` that have a row for each node or edge, and so are not `SHARED`."""
    return [x for x, role in zip(values, roles, strict=True) if role is not Role.SHARED]


def types_of(variables: Sequence[Any]) -> list[ShapedArray]:
    """Returns the types of those variables of a jaxpr that are arrays."""
    return [var.aval for var in variables if isinstance(var.aval, ShapedArray)]


def ceil_div(a: int, b: int) -> int:
    """Returns `a / b`, rounded up."""
    return (a + b - 1) // b
