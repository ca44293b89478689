"""Checks the arguments of `message_sum`, and traces its function for one batch of edges.

The user's function is traced once, into a jaxpr called the *body*, and `primitive.py` binds the
primitive that loops over the batches. For example, with 1,000 edges, `batch_size=256` and `x` of
shape (50, 8), the function is traced with rows of shape (256, 8). The loop runs that trace 4 times,
and masks out the last 24 rows of the last batch.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlayers.common.varying import vary, varying_axes
from jaxlayers.reindex import arguments, backends
from jaxlayers.reindex.arguments import Tree
from jaxlayers.reindex.backends import Implementation
from jaxlayers.reindex.backends.entries import in_range
from jaxlayers.reindex.edges import Edges, usable_order
from jaxlayers.reindex.gather import batch_reindex
from jaxlayers.reindex.indices import Mode, as_indices, as_mode, marks_bad_rows, resolve
from jaxlayers.reindex.layout import BY_TARGET
from jaxlayers.reindex.mesh_axes import axes_of, to_spec
from jaxlayers.reindex.messages import mixing, state
from jaxlayers.reindex.messages.plan import Arrays, Plan, Role, ceil_div, mesh_of
from jaxlayers.reindex.messages.primitive import bind_body, trace_body, widened
from jaxlayers.reindex.segments import segment_sum

# The default number of edges in one device's batch. With rows of 64 floats, each intermediate value
# of such a batch takes 4 MB, which fits a CPU's last-level cache. Smaller batches spend more of
# their time passing work between XLA's threads.
_EDGES_PER_DEVICE = 16384
# If every input of `message_sum` has at most this many elements in a row, the default batch has
# twice as many edges, since narrow rows take less of the cache.
_NARROW_ROW = 16
# The default batch size is rounded up to a multiple of this, because matrix products are quickest
# at such sizes.
_TILE = 64


def message_sum(
    fn: Callable[[Any, Any, Any], Tree],
    edges: Edges,
    x: Tree,
    y: Tree = None,
    edge_data: Tree = None,
    *,
    batch_size: int | None = None,
    mode: Mode | None = None,
    implementation: Implementation | None = None,
) -> Tree:
    """Sums `fn(x[indices[e]], y[segment_ids[e]], edge_data[e])` over the edges into each segment.

    `fn` runs on one batch of edges at a time, and runs again for each derivative. So neither the
    result nor a derivative of any order holds an array with a row for each edge, apart from
    `edge_data` and its own derivatives.

    The messages are added in a fixed order, and half precision is summed in float32 and rounded
    once. The same holds for the gradients of `x` and `y`. The arithmetic inside `fn` is XLA's own,
    so each batch's contribution to the gradient of a parameter is computed in the parameter's
    dtype. The batches' contributions are then added in float32.

    Args:
        fn: Takes the rows of `x`, `y` and `edge_data` for a batch of edges along the first axis,
            and returns an array or a pytree with that axis. It must treat each edge by itself. It
            may close over parameters, or be an NNX or Linen module, but may not change state or
            draw random numbers from a key that all edges share. During a Linen `init` it gets all
            the edges at once.
        edges: The graph.
        x: A pytree of arrays with `edges.num_rows` rows, or None.
        y: A pytree of arrays with `edges.num_segments` rows, or None.
        edge_data: A pytree of arrays whose shapes start with that of `edges.indices`, or None.
        batch_size: The most edges that `fn` gets at once, rounded up to a multiple of the number of
            devices that the edges are split over. By default a CPU runs batches that fit its cache,
            and an accelerator joins such batches with `jax.vmap` into a few large ones. The last
            bits of the result depend on the batch size.
        mode: As in `gather_sum`. `"fill"` drops an edge with either id out of range. A dropped edge
            adds nothing to the result or to any derivative, even if its message would be NaN.
        implementation: What computes the sums. `None` picks the best for the platform.

    Returns:
        A pytree like the messages, with `edges.num_segments` rows in each array. On an Explicit
        mesh those rows are replicated.

    Raises:
        IndexError: If a known id is out of range and `mode` is `None` or `"raise"`.
        ValueError: If an argument or a message has the wrong number of rows, or if `fn` changes
            state, draws the same random numbers for every batch, or is seen to combine edges.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> edges = jl.Edges([0, 2, 1], [1, 1, 0], num_rows=3, num_segments=3)
        >>> x = jnp.array([1.0, 2.0, 4.0])
        >>> jl.message_sum(lambda sender, receiver, _: (sender - receiver) ** 2, edges, x, x)
        Array([1., 5., 0.], dtype=float32)
    """
    backends.check(implementation)
    mode = as_mode(mode)
    if not callable(fn):
        raise TypeError(f"fn must be a function of three arguments, got {type(fn).__name__}.")
    if not isinstance(edges, Edges):
        raise TypeError(
            f"edges must be Edges, got {type(edges).__name__}; make them with "
            "jl.Edges(senders, receivers, num_rows, num_segments)."
        )
    if batch_size is not None and arguments.as_integer(batch_size, "batch_size") < 1:
        raise ValueError(f"batch_size must be 1 or more, or None for a default, got {batch_size}.")
    inputs = _Inputs(edges, x, y, edge_data)
    ids = inputs.flat_ids(mode)
    if state.is_linen_initializing(fn):
        return _all_at_once(fn, inputs, ids, edges, mode, implementation)

    # Inside `shard_map`, all operands must vary over the same mesh axes. Marking a replicated table
    # as varying makes JAX sum its gradient across devices. A half-precision table is first cast to
    # float32 (`widened`), so that this sum is done in float32.
    varying = varying_axes((ids, inputs.arrays))
    ids = vary(ids, varying)
    operands = [
        a if varying_axes(a) == varying else vary(widened(a), varying) for a in inputs.arrays
    ]
    size = _choose_batch_size(batch_size, ids[0], inputs.arrays)
    structures = []

    def masked_messages(kept: jax.Array, *rows: jax.Array) -> Arrays:
        messages, structure = _messages(fn, inputs.unflatten(rows), size)
        structures.append(structure)
        return [
            jnp.where(lax.expand_dims(kept, range(1, m.ndim)), m, jnp.zeros((), m.dtype))
            for m in messages
        ]

    with state.refusing_changes_of_state(fn):
        body, constants = trace_body(masked_messages, ids, operands, inputs.roles, size)
    state.check_body(body, len(constants))
    mixing.check_edges_stay_apart(body, len(constants), size)
    plan = Plan(
        operands=tuple(inputs.roles),
        results=(Role.TARGET,) * len(body.outvars),
        num_rows=edges.num_rows,
        num_segments=edges.num_segments,
        may_group=batch_size is None,
        poison=marks_bad_rows(mode),
        implementation=implementation,
    )
    return structures[0].unflatten(bind_body(body, ids, operands, constants, plan))


class _Inputs:
    """The checked leaves of `message_sum`'s arguments `x`, `y` and `edge_data`.

    Each leaf is stored as an array whose first axis counts nodes or edges. PRNG keys are stored as
    their raw data.
    """

    def __init__(self, edges: Edges, x: Tree, y: Tree, edge_data: Tree) -> None:
        self.edges = edges
        self.arrays: Arrays = []
        self.roles: list[Role] = []
        self._dtypes: list[Any] = []
        self._structure: Any = jax.tree.structure((x, y, edge_data))
        shape = edges.indices.shape
        self._add(x, "x", Role.SOURCE, (edges.num_rows,), f"num_rows={edges.num_rows}")
        count = edges.num_segments
        self._add(y, "y", Role.TARGET, (count,), f"num_segments={count}")
        self._add(edge_data, "edge_data", Role.EDGE, shape, f"indices of shape {shape}")

    def _add(self, tree: Tree, name: str, role: Role, start: tuple[int, ...], why: str) -> None:
        for leaf, array in arguments.named_leaves(tree, name)[0].items():
            if array.shape[: len(start)] != start:
                raise ValueError(
                    f"{leaf} has shape {array.shape}, but must start with {start} because the "
                    f"Edges have {why}. A list counts as a pytree, and a value that all edges "
                    "share belongs in the closure of fn."
                )
            self._dtypes.append(array.dtype)
            if _is_key(array.dtype):
                array = jax.random.key_data(array)
            self.arrays.append(array.reshape(math.prod(start), *array.shape[len(start) :]))
            self.roles.append(role)

    def flat_ids(self, mode: Mode | None) -> Arrays:
        """Returns the edges' sources and targets as two vectors, with `mode` applied.

        If the ids or `edge_data` are sharded along the edges, both vectors get that sharding.
        """
        edges = self.edges
        ids = [
            resolve(as_indices(getattr(edges, name), name), size, mode, name)
            for name, size in (("indices", edges.num_rows), ("segment_ids", edges.num_segments))
        ]
        # The loop takes the edges sorted by target if it can, because it then reads `y` and writes
        # the result sequentially. But sorted edges would read `edge_data` at random, so with
        # `edge_data` the edges keep their original order.
        if Role.EDGE not in self.roles and (in_order := usable_order(edges, *ids)):
            ids = [in_order[name] for name in BY_TARGET[:2]]
        ids = [x.ravel() for x in ids]
        data = (a for a, role in zip(self.arrays, self.roles, strict=True) if role is Role.EDGE)
        for aval in map(jax.typeof, (*ids, *data)):
            if axes := axes_of(aval)[0]:
                split = jax.NamedSharding(aval.sharding.mesh, to_spec([axes]))
                return [
                    x if axes_of(jax.typeof(x)) == (axes,) else jax.reshard(x, split) for x in ids
                ]
        return ids

    def unflatten(self, rows: Sequence[jax.Array]) -> tuple[Tree, Tree, Tree]:
        """Rebuilds `fn`'s three pytree arguments from a batch of rows of each of `arrays`."""
        return self._structure.unflatten(
            jax.random.wrap_key_data(x, dtype=dtype) if _is_key(dtype) else x.astype(dtype)
            for x, dtype in zip(rows, self._dtypes, strict=True)
        )


def _is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def _choose_batch_size(wanted: int | None, ids: jax.Array, tables: Arrays) -> int:
    """Returns the number of edges in a batch, given the user's `batch_size` as `wanted`.

    A batch takes the same number of edges from each device, and no more than a device has.
    """
    aval = jax.typeof(ids)
    devices = math.prod(mesh_of([aval]).shape[axis] for axis in axes_of(aval)[0])
    widths = (math.prod(x.shape[1:]) for x in tables)
    is_narrow = all(not jax.export.is_symbolic_dim(n) and n <= _NARROW_ROW for n in widths)
    default = _EDGES_PER_DEVICE * (2 if is_narrow else 1)
    each = default if wanted is None else ceil_div(int(wanted), devices)
    if jax.export.is_symbolic_dim(ids.size):
        return each * devices
    share = max(ids.size // devices, 1)
    if wanted is None:
        # The default size is shrunk to spread the edges evenly over the batches, so that the last
        # batch needs little padding.
        each = ceil_div(share, ceil_div(share, each) * _TILE) * _TILE
    return min(each, share) * devices


def _messages(
    fn: Callable[..., Tree], rows: tuple[Tree, Tree, Tree], count: int
) -> tuple[Arrays, jax.tree_util.PyTreeDef]:
    """Calls `fn` on `count` edges, and returns the checked leaves of its result."""
    try:
        result = fn(*rows)
    except (TypeError, ValueError) as error:
        error.add_note(
            f"message_sum called fn(x_rows, y_rows, edge_rows) on a batch of {count} edges, with "
            "None for an argument that was not given. An array with a row for each edge of the "
            "graph must come in through edge_data."
        )
        raise
    leaves, structure = arguments.named_leaves(result, "fn's result")
    if not leaves:
        raise ValueError(f"fn must return an array or a pytree of arrays, got {result!r}.")
    for name, message in leaves.items():
        if message.shape[:1] != (count,):
            raise ValueError(
                f"{name} has shape {message.shape}, but fn was given {count} edges and must return "
                f"one row for each, in a shape ({count}, ...). Leave the sum over edges to "
                "message_sum, and wrap a function of a single edge in jax.vmap."
            )
    return [arguments.as_numbers(message, name) for name, message in leaves.items()], structure


def _all_at_once(
    fn: Callable[..., Tree],
    inputs: _Inputs,
    ids: Arrays,
    edges: Edges,
    mode: Mode | None,
    implementation: Implementation | None,
) -> Tree:
    """Computes `message_sum` during a Linen `init`, by calling `fn` once on all edges.

    The usual loop traces `fn` into a jaxpr, from which Linen could not keep new parameters.
    """
    (sources, targets), poison = ids, marks_bad_rows(mode)
    ends = {Role.SOURCE: sources, Role.TARGET: targets}
    rows = [
        x if role is Role.EDGE else batch_reindex(x, ends[role], mode="promise_in_bounds")
        for x, role in zip(inputs.arrays, inputs.roles, strict=True)
    ]
    messages, structure = _messages(fn, inputs.unflatten(rows), sources.size)
    if not poison:
        targets = jnp.where(in_range(sources, edges.num_rows), targets, -1)
    options: dict[str, Any] = {"mode": "fill", "implementation": implementation}
    return structure.unflatten(
        segment_sum(m, targets, edges.num_segments, **options) for m in messages
    )
