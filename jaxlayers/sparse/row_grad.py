"""The gradient of a table, as the rows that were looked up."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike, DTypeLike

from jaxlayers.common.varying import vary, vary_alike, varying_axes
from jaxlayers.reindex.backends.entries import sum_dtype
from jaxlayers.reindex.indices import as_indices, resolve
from jaxlayers.sparse import kernels, sharding

Carry = TypeVar("Carry")

# Ids and positions are int32, and a chunk may reach past the last of them.
MAX_COUNT = 2**31 - 2**20
# The values in a chunk of rows: with an optimizer's state, they should fit a core's cache.
_CHUNK_VALUES = 2**17


def _not_a_key(*_: object) -> NoReturn:
    raise TypeError("The ids of a RowGrad are no random key; read them with .ids.")


# `jax.tree.map(lambda g: 2 * g, grads)` would double the ids too, and a norm would count them. As a
# leaf they therefore have a key's dtype, which refuses arithmetic and shows this tag in the error.
_SEALED = define_prng_impl(
    key_shape=(1,),
    seed=_not_a_key,
    split=_not_a_key,
    random_bits=_not_a_key,
    fold_in=_not_a_key,
    name="jaxlayers_row_ids",
    tag="ids of a RowGrad: use jl.lazy, jl.apply_updates or .rows",
)


class Term(NamedTuple):
    """Says that row `ids[e]` of a gradient gains `weights[e] * values[sources[e]]`.

    An id out of range is padding. The axes of `weights` after the first are a row's leading ones.
    """

    ids: jax.Array
    sources: jax.Array
    weights: jax.Array | None
    values: jax.Array


class Runs(NamedTuple):
    """A term's entries, sorted by id: the i-th distinct id has those from `starts[i]` on."""

    starts: jax.Array
    sources: jax.Array
    weights: jax.Array | None


class RowGrad:
    """A table's gradient or update, which is zero outside a few rows.

    It is a pytree, and so passes through `jit`. Its leaves are private, and refuse arithmetic: use
    `+` between two of them and `*` or `/` with a scalar, or read `rows`.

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
    """

    _sealed: jax.Array
    # With `_runs`, the cotangents that the rows are sums of, so that a bag keeps one row for all
    # its entries. Without, the rows themselves.
    _values: jax.Array
    _runs: Runs | None
    _shape: tuple[int, ...]
    _dtype: np.dtype
    # On an update from `lazy`: a table, and that table with the update added. `apply_updates` takes
    # the second if it is given the first. A copy made by JAX forgets them, and costs only memory.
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
        """The distinct ids, ascending, padded to a static size with the table's length."""
        return jax.random.key_data(self._sealed)[..., 0].astype(np.int32)

    @property
    def rows(self) -> jax.Array:
        """Each id's summed row, in float32 or wider, and zeros for padding."""
        with sharding.mesh_of(self):
            return _rows(self, 0, _capacity(self))

    @property
    def shape(self) -> tuple[int, ...]:
        """The table's shape."""
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        """The table's dtype."""
        return self._dtype

    def to_dense(self) -> jax.Array:
        """Returns an array like the table, as `jax.grad` would."""
        with sharding.mesh_of(self):
            return sharding.put(jnp.zeros(self.shape, self.dtype), self.ids, self.rows)

    def __add__(self, other: "RowGrad") -> "RowGrad":
        if not isinstance(other, RowGrad):
            raise TypeError(
                f"Cannot add a RowGrad and {type(other).__name__}; use .to_dense() for an array."
            )
        if other.shape != self.shape:
            raise ValueError(f"Cannot add RowGrads of shapes {self.shape} and {other.shape}.")
        with sharding.mesh_of((self, other)):
            return from_terms([_as_term(self), _as_term(other)], self.shape, self.dtype)

    def __radd__(self, other: object) -> NoReturn:
        raise TypeError(
            f"Cannot add {type(other).__name__} and a RowGrad. To update a table, use "
            "jl.apply_updates, jaxlayers.nnx.Optimizer or jaxlayers.linen.TrainState in place of "
            "optax's or Flax's own; for an array, use .to_dense()."
        )

    def __mul__(self, factor: ArrayLike) -> "RowGrad":
        if isinstance(factor, RowGrad) or np.ndim(factor):
            raise TypeError(f"A RowGrad can be scaled only by a scalar, got {factor!r}.")
        values = self._values * jnp.asarray(factor, self._values.dtype)
        return self._unflatten((self.shape, self.dtype), (self._sealed, values, self._runs))

    __rmul__ = __mul__
    __array_ufunc__ = None  # A NumPy scalar on the left leaves the product to `__rmul__`.

    def __truediv__(self, divisor: ArrayLike) -> "RowGrad":
        return self * (1 / jnp.asarray(divisor, self._values.dtype))

    def __repr__(self) -> str:
        return f"RowGrad(of {self.dtype}{list(self.shape)})"

    def _flatten(self) -> tuple[list[tuple[object, object]], tuple[tuple[int, ...], np.dtype]]:
        names = ("_sealed", "_values", "_runs")
        children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names]
        return list(children), (self._shape, self._dtype)

    @classmethod
    def _unflatten(
        cls,
        table: tuple[tuple[int, ...], np.dtype],
        children: Iterable[Any],
    ) -> "RowGrad":
        grad = object.__new__(RowGrad)
        (grad._shape, grad._dtype), (grad._sealed, grad._values, grad._runs) = table, children
        return grad


jax.tree_util.register_pytree_with_keys(RowGrad, RowGrad._flatten, RowGrad._unflatten)


def is_row_grad(x: object) -> bool:
    """The `is_leaf` of trees that hold gradients."""
    return isinstance(x, RowGrad)


def check_table(name: str, shape: tuple[int, ...], dtype: DTypeLike) -> None:
    """Raises unless an array can have a RowGrad."""
    if not shape or not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{name} is {dtype}{list(shape)}, but a table needs rows of real floats.")
    if not 0 < shape[0] <= MAX_COUNT:
        raise ValueError(f"{name} has {shape[0]:,} rows, but a table needs 1 to {MAX_COUNT:,}.")


@functools.partial(jax.jit, static_argnums=(1, 2))
def from_terms(
    terms: Sequence[Term], shape: tuple[int, ...], dtype: np.dtype, zero: ArrayLike = 0
) -> RowGrad:
    """Returns the sum of replicated `terms`, as the gradient of a table of `shape` and `dtype`.

    Whatever uses its ids waits for `zero`.
    """
    term = _joined([term for term in terms if term.ids.size and len(term.values)], shape, dtype)
    ids, starts, order = kernels.group(term.ids, shape[0])
    sources, weights = jax.tree.map(
        lambda x: x.at[order].get(mode="promise_in_bounds", wrap_negative_indices=False),
        (term.sources, term.weights),
    )
    sealed = jax.random.wrap_key_data((ids + zero).astype(np.uint32)[:, None], impl=_SEALED)
    runs = Runs(starts, sources, weights)
    return RowGrad._unflatten((shape, dtype), (sealed, term.values, runs))


def with_rows(grad: RowGrad, rows: jax.Array) -> RowGrad:
    """Returns a RowGrad with the ids of `grad`, and other rows."""
    return RowGrad._unflatten((grad.shape, grad.dtype), (grad._sealed, rows, None))


def _joined(terms: Sequence[Term], shape: tuple[int, ...], dtype: np.dtype) -> Term:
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


def _capacity(grad: RowGrad) -> int:
    """Returns the number of ids, with the padding."""
    if grad._sealed.ndim != 1:
        raise ValueError(
            f"Expected one RowGrad, got a stack of shape {grad._sealed.shape[:-1]}, as `vmap` and "
            "`scan` return. Use each inside them, or map over the batch inside the loss."
        )
    return grad._sealed.size


def _as_term(grad: RowGrad) -> Term:
    capacity = _capacity(grad)
    if grad._runs is None:
        return Term(grad.ids, lax.iota(np.int32, capacity), None, grad._values)
    starts, sources, weights = grad._runs
    owners = jnp.searchsorted(starts, lax.iota(np.int32, sources.size), side="right") - 1
    return Term(grad.ids.at[owners].get(mode="fill", fill_value=-1), sources, weights, grad._values)


def run_operands(grad: RowGrad) -> list[jax.Array]:
    """Returns the operands of `kernels.sum_runs` for a gradient that is stored as runs."""
    assert grad._runs is not None
    starts, sources, weights = grad._runs
    if weights is None:
        weights = jnp.zeros_like(grad._values, shape=0)
    heads, width = math.prod(grad.shape[1 : weights.ndim]), math.prod(grad.shape[weights.ndim :])
    values = grad._values.reshape(len(grad._values), heads, width)
    return [starts, sources, weights.reshape(len(weights), heads), values]


def _rows(grad: RowGrad, first: jax.Array | int, size: int) -> jax.Array:
    """Returns `size` of the summed rows from `first` on, with zeros past the last."""
    if grad._runs is None:
        return kernels.take(grad._values, first + lax.iota(np.int32, size))
    starts, *entries = run_operands(grad)
    starts = starts.at[first + lax.iota(np.int32, size + 1)].get(mode="clip")
    return kernels.sum_runs(starts, *entries).reshape(size, *grad.shape[1:])


class Chunk(NamedTuple):
    """Some of a RowGrad's ids and rows, from position `first` on."""

    first: jax.Array
    ids: jax.Array
    rows: jax.Array


def chunk_size(grad: RowGrad) -> int:
    """Returns the number of rows in a chunk, which depends on shapes alone."""
    size = max(2, min(_capacity(grad), _CHUNK_VALUES // max(1, math.prod(grad.shape[1:]))))
    # `split_jaxpr` knows the axis of the rows by its size, which must differ from the table's.
    return size + (size == grad.shape[0])


def for_chunks(grad: RowGrad, body: Callable[[Chunk, Carry], Carry], carry: Carry) -> Carry:
    """Folds `body` over the chunks that hold ids, so that padding costs no time or memory."""
    size, ids, length = chunk_size(grad), grad.ids, grad.shape[0]

    def step(number: jax.Array, carry: Carry) -> Carry:
        first = number * size
        own = ids.at[first + lax.iota(np.int32, size)].get(mode="fill", fill_value=length)
        return body(Chunk(first, own, _rows(grad, first, size)), carry)

    chunks = jnp.sum(ids[::size] < length, dtype=np.int32)
    carry = vary(carry, varying_axes(grad))
    return lax.fori_loop(np.int32(0), chunks, step, carry)
