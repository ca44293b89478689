"""The gradient of a table, as the rows that were looked up.

As a pytree, a `RowGrad` has two leaves: the summed rows, and their ids, which refuse arithmetic
(`sealed_ids.py`). The leaves alone define the gradient, so `jax.tree.map` acts on the gradient's
actual rows. For example, the ids [2, 0, 2] with the rows [1, 2, 4], in a table of 5 rows, give:

    ids     [0, 2, 5]    distinct and ascending; 5, the table's length, is padding
    rows    [2, 5, 0]    the two rows of id 2 are summed

Beside its leaves, a `RowGrad` caches the `SortedGrad` (`sorted_grad.py`) that it was made from,
which is faster to work on. The copy that `jax.tree.map` returns keeps as much of that cache as is
still valid:

| `jax.tree.map` changed | The copy                                                     |
| ---------------------- | ------------------------------------------------------------ |
| neither leaf           | keeps everything                                             |
| only the rows          | knows that its ids are sorted and distinct                   |
| the ids, as `jit` does | sorts its ids again when it is used, and sums repeated ones  |

A map over two gradients that combines their rows but not their ids is refused.
"""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxlayers.common.varying import vary_alike
from jaxlayers.reindex.backends.entries import sum_dtype
from jaxlayers.reindex.indices import as_indices, resolve
from jaxlayers.sparse import kernels, sealed_ids, sharding
from jaxlayers.sparse.sorted_grad import Chunk, SortedGrad, for_chunks

# The most rows that a table may have, and the most ids that a step may look up in one table. Ids
# and positions are int32. The margin below 2**31 keeps positions from overflowing when a loop reads
# rows in chunks of a fixed size, and its last chunk reaches past the end.
MAX_COUNT = 2**31 - 2**20


class Term(NamedTuple):
    """One contribution to a table's gradient, such as that of one lookup, before it is summed.

    For each entry `e`, row `ids[e]` of the gradient gains `weights[e] * values[sources[e]]`. An
    entry whose id is out of range is padding, and adds nothing. `weights` is None if all are 1.
    Otherwise it has one axis of entries, followed by any leading axes of a row, such as attention
    heads.
    """

    ids: jax.Array
    sources: jax.Array
    weights: jax.Array | None
    values: jax.Array


@dataclasses.dataclass(eq=False)
class _Static:
    """A RowGrad's static pytree data, which compares equal if the shapes and dtypes are equal.

    JAX's caches store this object. `original` and `partner` are weak references, so that a cache
    keeps no array alive. They do not affect equality, so a new gradient causes no new compilation.

    Attributes:
        shape: The table's shape.
        dtype: The table's dtype.
        original: The RowGrad that was flattened.
        partner: A RowGrad with other ids, whose static data was compared with this object.
            `jax.tree.map(f, a, b)` compares the structures of `a` and `b`, and that comparison is
            the only sign that `f` is about to get the leaves of two gradients. `_check_not_mixed`
            then raises if `f` has combined rows that belong to different ids.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    original: "weakref.ref[RowGrad] | None" = dataclasses.field(default=None, repr=False)
    partner: "weakref.ref[RowGrad] | None" = dataclasses.field(default=None, repr=False)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Static):
            return NotImplemented
        ours, theirs = _referent(self.original), _referent(other.original)
        if ours is not None and theirs is not None and ours._ids is not theirs._ids:
            self.partner, other.partner = other.original, self.original
        return (self.shape, self.dtype) == (other.shape, other.dtype)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __reduce__(self) -> tuple[object, ...]:
        return _Static, (self.shape, self.dtype)


def _referent(reference: "weakref.ref[RowGrad] | None") -> "RowGrad | None":
    return reference() if reference else None


class RowGrad:
    """A table's gradient or update, which is zero outside a few rows.

    Use `+`, `-` or `sum` between gradients, and `*` or `/` with a scalar. A `RowGrad` is a pytree
    with two leaves. One is the summed rows, so a map over floating leaves acts on the touched rows.
    The other is the ids, which refuse arithmetic. Mapping `jnp.zeros_like` over both leaves gives a
    gradient that touches no row.

    Within one jitted function, the gradient of a bag needs memory for only one row, and a few
    integers for each entry. It needs a row for each entry if you read `rows`, change the leaves, or
    return the `RowGrad` from that function.

    Args:
        ids: Integers of any shape. The rows of equal ids are summed, and ids outside
            `[0, num_rows)` are dropped.
        rows: A row for each id.
        num_rows: The length of the table.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> grad = jl.RowGrad([2, 0, 2], jnp.array([1.0, 2.0, 4.0]), 5)
        >>> print(grad.ids, grad.rows, grad.to_dense())
        [0 2 5] [2. 5. 0.] [2. 0. 5. 0. 0.]
        >>> grad
        RowGrad(float32[5], 2 rows touched: [0 2])
    """

    _ids: jax.Array
    _rows: jax.Array
    _shape: tuple[int, ...]
    _dtype: np.dtype
    # A cache of the `SortedGrad` that this gradient was made from. `_sorted.ids` always equals the
    # ids in `_ids`. `_sorted.rows` is valid only while it is the same object as `_rows`, which a
    # `jax.tree.map` may have replaced.
    _sorted: SortedGrad | None = None
    # Set only on an update that a `lazy` optimizer returned: the pair of the old table and the
    # table with this update added. Given that very old table, `apply_updates` returns the new
    # table, so a jitted step never has to store the update's rows.
    _applied: tuple[jax.Array, jax.Array] | None = None

    def __init__(self, ids: ArrayLike | Sequence[int], rows: ArrayLike, num_rows: int) -> None:
        given, rows, num_rows = as_indices(ids, "ids"), jnp.asarray(rows), operator.index(num_rows)
        if rows.shape[: given.ndim] != given.shape:
            raise ValueError(
                f"rows has shape {rows.shape}, which does not start with the shape {given.shape} "
                "of ids; give one row for each id."
            )
        shape = (num_rows, *rows.shape[given.ndim :])
        check_table("The table", shape, rows.dtype)
        with sharding.mesh_of((given, rows)):
            flat = sharding.replicate(resolve(given, num_rows, "fill", "ids")).ravel()
            values = sharding.replicate(rows).reshape(flat.size, *shape[1:])
            term = Term(flat, lax.iota(np.int32, flat.size), None, values)
            vars(self).update(vars(from_terms([term], shape, rows.dtype)))

    @property
    def ids(self) -> jax.Array:
        """The distinct ids, ascending. Unused places at the end hold the table's length."""
        is_stack = sealed_ids.is_sealed(self._ids) and self._ids.ndim > 1
        return sealed_ids.unseal(self._ids) if is_stack else sorted_form(self).ids

    @property
    def rows(self) -> jax.Array:
        """Each id's summed row, in float32 or wider, and zeros for padding."""
        return sorted_form(self).rows

    @property
    def shape(self) -> tuple[int, ...]:
        """The table's shape."""
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        """The table's dtype."""
        return self._dtype

    def to_dense(self) -> jax.Array:
        """Returns the gradient as `jax.grad` would: shaped like the table, 0 in untouched rows."""
        grad = sorted_form(self)
        with sharding.mesh_of(grad):
            return sharding.put(jnp.zeros(self.shape, self.dtype), grad.ids, grad.rows)

    def __add__(self, other: "RowGrad | int") -> "RowGrad":
        if _is_python_zero(other):
            return self
        if not isinstance(other, RowGrad):
            raise TypeError(
                f"Cannot add a RowGrad and {type(other).__name__}; use .to_dense() for an array."
            )
        if other.shape != self.shape:
            raise ValueError(f"Cannot add RowGrads of shapes {self.shape} and {other.shape}.")
        with sharding.mesh_of((self, other)):
            return from_terms([_as_term(self), _as_term(other)], self.shape, self.dtype)

    def __radd__(self, other: object) -> "RowGrad":
        if _is_python_zero(other):  # Python's `sum` starts from 0.
            return self
        raise TypeError(
            f"Cannot add {type(other).__name__} and a RowGrad. To update a table, use "
            "jl.apply_updates, jaxlayers.nnx.Optimizer or jaxlayers.linen.TrainState in place of "
            "optax's or Flax's own; for an array, use .to_dense()."
        )

    def __mul__(self, factor: ArrayLike) -> "RowGrad":
        if isinstance(factor, RowGrad) or np.ndim(factor):
            raise TypeError(f"A RowGrad can be scaled only by a scalar, got {factor!r}.")
        grad = sorted_form(self)
        with sharding.mesh_of(grad):
            return from_sorted(_scaled(grad, jnp.asarray(factor, grad.rows.dtype)))

    __rmul__ = __mul__
    # This makes NumPy leave `numpy_scalar * grad` to `RowGrad.__rmul__`.
    __array_ufunc__ = None

    def __neg__(self) -> "RowGrad":
        return self * -1

    def __sub__(self, other: "RowGrad") -> "RowGrad":
        return self + -other

    def __truediv__(self, divisor: ArrayLike) -> "RowGrad":
        return self * (1 / jnp.asarray(divisor, sum_dtype(self.dtype)))

    def __repr__(self) -> str:
        table, leaf = f"{self.dtype}{list(self.shape)}", self._ids
        if not sealed_ids.is_sealed(leaf):
            return f"RowGrad({table}, ids={leaf!r}, rows={self._rows!r})"
        if leaf.ndim != 1:
            return f"RowGrad({table}, a stack of shape {leaf.shape[:-1]})"
        if isinstance(leaf, jax.core.Tracer) or leaf.is_deleted() or not leaf.is_fully_addressable:
            return f"RowGrad({table}, at most {leaf.size:,} rows touched)"
        with jax.ensure_compile_time_eval():
            ids = np.unique(sealed_ids.unseal(leaf))
        ids = ids[(ids >= 0) & (ids < self.shape[0])]
        listed = np.array2string(ids, threshold=8, formatter={"int": str})
        return f"RowGrad({table}, {ids.size:,} row{'s' * (ids.size != 1)} touched: {listed})"

    def _flatten(self) -> tuple[list[tuple[object, object]], _Static]:
        sealed_ids.explain_errors_of(self._ids)
        key = jax.tree_util.GetAttrKey
        static = _Static(self._shape, self._dtype, weakref.ref(self))
        return [(key("_ids"), self._ids), (key("_rows"), self._rows)], static

    @staticmethod
    def _unflatten(static: _Static, leaves: Iterable[Any]) -> "RowGrad":
        grad = object.__new__(RowGrad)
        grad._shape, grad._dtype, (grad._ids, grad._rows) = static.shape, static.dtype, leaves
        original, partner = _referent(static.original), _referent(static.partner)
        if original is not None and partner is not None:
            _check_not_mixed(grad, original, partner)
        if original is not None and original._ids is grad._ids:
            grad._sorted = original._sorted
            grad._applied = original._applied if original._rows is grad._rows else None
        return grad


jax.tree_util.register_pytree_with_keys(RowGrad, RowGrad._flatten, RowGrad._unflatten)


def _check_not_mixed(result: RowGrad, first: RowGrad, second: RowGrad) -> None:
    """Raises if a `jax.tree.map` over two gradients combined rows whose ids may differ."""
    operands = first, second
    kept = [x for x in operands if x._ids is result._ids]
    if not kept or kept[0]._rows is result._rows or not isinstance(result._rows, jax.Array):
        return
    if not all(sealed_ids.is_sealed(x._ids) for x in operands):
        return
    if not any(isinstance(x._ids, jax.core.Tracer) for x in operands):
        with jax.ensure_compile_time_eval():
            if jnp.array_equal(sealed_ids.unseal(first._ids), sealed_ids.unseal(second._ids)):
                return
    raise ValueError(
        "A map over two RowGrads combined their rows by position, but they may belong to different "
        "ids. Pass is_leaf=lambda x: isinstance(x, jl.RowGrad) to that map, and combine whole "
        "gradients with `+` and `*`."
    )


def _is_python_zero(x: object) -> bool:
    return isinstance(x, int | float) and x == 0


def is_row_grad(x: object) -> bool:
    """Returns whether `x` is a RowGrad. Trees of gradients are walked with this as `is_leaf`."""
    return isinstance(x, RowGrad)


def check_table(name: str, shape: tuple[int, ...], dtype: DTypeLike) -> None:
    """Raises unless `shape` and `dtype` suit a table: real floats, in 1 to `MAX_COUNT` rows."""
    if not shape or not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{name} is {dtype}{list(shape)}, but a table needs rows of real floats.")
    if not 0 < shape[0] <= MAX_COUNT:
        raise ValueError(f"{name} has {shape[0]:,} rows, but a table needs 1 to {MAX_COUNT:,}.")


def global_norm(grads: Any) -> jax.Array:
    """Returns the L2 norm of all the leaves of a pytree, which may include `RowGrad` leaves.

    It equals `optax.tree.norm` of the dense gradients, but is summed in float32 or wider.

    Examples:
        >>> import jax.numpy as jnp, jaxlayers as jl
        >>> table = jl.RowGrad([7, 7], jnp.array([1.0, 2.0]), 1000)
        >>> print(jl.global_norm({"table": table, "bias": jnp.array([4.0])}))
        5.0
    """
    leaves = jax.tree.leaves(grads, is_leaf=is_row_grad)
    return _norm([sorted_form(x) if is_row_grad(x) else x for x in leaves])


@jax.jit
def _norm(leaves: Sequence[SortedGrad | jax.Array]) -> jax.Array:
    def add_chunk(chunk: Chunk, total: jax.Array) -> jax.Array:
        return total + jnp.square(chunk.rows).sum()

    def sum_of_squares(x: SortedGrad | jax.Array) -> jax.Array:
        if isinstance(x, SortedGrad):
            return for_chunks(x, add_chunk, jnp.zeros((), x.rows.dtype))
        x = jnp.abs(x) if jnp.iscomplexobj(x) else x
        return jnp.square(x.astype(jnp.promote_types(x.dtype, np.float32))).sum()

    with sharding.mesh_of(leaves), jax.numpy_dtype_promotion("standard"):
        return jnp.sqrt(sum(map(sum_of_squares, leaves), jnp.float32(0)))


def from_terms(
    terms: Sequence[Term], shape: tuple[int, ...], dtype: np.dtype, zero: ArrayLike = 0
) -> RowGrad:
    """Returns the sum of `terms`, as the gradient of a table of `shape` and `dtype`.

    The arrays of `terms` must be replicated on all devices.

    `zero` makes the optimizer's write wait for the table's reads, so that XLA need not copy the
    table. It is an integer 0 that XLA can compute only after those reads, and it is added to the
    gradient's ids, which the write needs.
    """
    return from_sorted(_sort(terms, shape, dtype, zero))


def from_sorted(grad: SortedGrad) -> RowGrad:
    """Returns a RowGrad with the ids and rows of `grad`, and caches `grad` in its `_sorted`."""
    leaves = sealed_ids.seal(grad.ids), grad.rows
    result = RowGrad._unflatten(_Static(grad.shape, grad.dtype), leaves)
    # Outside `jit`, `grad.rows` has already been computed. Keeping `grad.runs`, the unsummed
    # entries that the rows came from, would only waste memory, so `with_rows` drops them.
    is_traced = isinstance(grad.rows, jax.core.Tracer)
    result._sorted = grad if is_traced else grad.with_rows(grad.rows)
    return result


def sorted_form(grad: RowGrad) -> SortedGrad:
    """Returns `grad` with sorted, distinct ids, reusing the cache `grad._sorted` where valid."""
    known = grad._sorted
    if known is not None and known.rows is grad._rows:
        return known
    with sharding.mesh_of(grad):
        term = _term_of_leaves(grad)
        if known is None:
            return _sort([term], grad.shape, grad.dtype, 0)
        return known.with_rows(jnp.where(known.is_touched(known.ids, term.values), term.values, 0))


def _term_of_leaves(grad: RowGrad) -> Term:
    """Returns the pytree leaves as a `Term`, and raises if `jax.tree.map` has corrupted them."""
    ids, rows = grad._ids, grad._rows
    if sealed_ids.is_sealed(ids) and ids.ndim > 1:
        raise ValueError(
            f"Expected one RowGrad, got a stack of shape {ids.shape[:-1]}, as `vmap` and "
            "`scan` return. Use each inside them, or map over the batch inside the loss."
        )
    if not (
        sealed_ids.is_sealed(ids)
        and ids.ndim == 1
        and getattr(rows, "shape", None) == (ids.size, *grad.shape[1:])
        and jnp.issubdtype(rows.dtype, jnp.floating)
    ):
        found = [jax.typeof(x) if isinstance(x, jax.Array) else x for x in (ids, rows)]
        raise TypeError(
            f"Expected a RowGrad to hold ids, and for each a floating row of shape "
            f"{grad.shape[1:]}, but a map over its leaves left {found[0]} and {found[1]}. Pass "
            "is_leaf=lambda x: isinstance(x, jl.RowGrad) to that map, and use .rows or .to_dense()."
        )
    values = sharding.replicate(jnp.asarray(rows, sum_dtype(grad.dtype)))
    ids = sharding.replicate(sealed_ids.unseal(ids))
    return Term(ids, lax.iota(np.int32, ids.size), None, values)


def _as_term(grad: RowGrad) -> Term:
    known = grad._sorted
    if known is None or known.rows is not grad._rows or known.runs is None:
        return _term_of_leaves(grad)
    ids = known.ids.at[known.runs.owners].get(mode="fill", fill_value=-1)
    return Term(ids, known.runs.sources, known.runs.weights, known.runs.values)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _sort(
    terms: Sequence[Term], shape: tuple[int, ...], dtype: np.dtype, zero: ArrayLike
) -> SortedGrad:
    term = _joined([term for term in terms if term.ids.size and len(term.values)], shape, dtype)
    ids, starts, owners, order = kernels.group(term.ids, shape[0])
    sources, weights = jax.tree.map(
        lambda x: x.at[order].get(mode="promise_in_bounds", wrap_negative_indices=False),
        (term.sources, term.weights),
    )
    runs = kernels.Runs(starts, owners, sources, weights, term.values)
    return SortedGrad(ids + zero, kernels.sum_runs(runs), runs, shape, dtype)


@jax.jit
def _scaled(grad: SortedGrad, factor: jax.Array) -> SortedGrad:
    if grad.runs is None:
        return grad.with_rows(
            jnp.where(grad.is_touched(grad.ids, grad.rows), grad.rows * factor, 0)
        )
    runs = grad.runs._replace(values=grad.runs.values * factor)
    return dataclasses.replace(grad, rows=kernels.sum_runs(runs), runs=runs)


def _joined(terms: Sequence[Term], shape: tuple[int, ...], dtype: np.dtype) -> Term:
    """Concatenates `terms` into one. If only some have weights, the rest get weights of 1."""
    dtype = sum_dtype(dtype)
    if not terms:
        padding = jnp.full(1, -1, np.int32)
        return Term(padding, padding, None, jnp.zeros((1, *shape[1:]), dtype))
    if (count := sum(max(term.ids.size, len(term.values)) for term in terms)) > MAX_COUNT:
        raise ValueError(f"A table can be looked up {MAX_COUNT:,} times a step, got {count:,}.")
    terms = vary_alike(terms)
    head_axes = max((t.weights.ndim for t in terms if t.weights is not None), default=0)

    def weights(term: Term) -> jax.Array:
        given = jnp.ones_like(term.ids, dtype) if term.weights is None else term.weights
        full = (term.ids.size, *shape[1:head_axes])
        return lax.broadcast_in_dim(given.astype(dtype), full, range(given.ndim))

    offsets = np.cumsum([0, *(len(term.values) for term in terms[:-1])]).tolist()
    return Term(
        jnp.concatenate([term.ids for term in terms]),
        jnp.concatenate([t.sources + offset for t, offset in zip(terms, offsets, strict=True)]),
        jnp.concatenate([weights(term) for term in terms]) if head_axes else None,
        jnp.concatenate([term.values.astype(dtype) for term in terms]),
    )
