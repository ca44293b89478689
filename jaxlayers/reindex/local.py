"""Computes each primitive on one device: it flattens the arrays to the form that backends take."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxlayers.reindex import small_gradients
from jaxlayers.reindex.backends import BACKENDS
from jaxlayers.reindex.backends.entries import Entries, in_range, sum_dtype
from jaxlayers.reindex.indices import index_dtype
from jaxlayers.reindex.layout import BY_TARGET, Dims, Layout, indexed

Arrays = Mapping[str, jax.Array]


def local_gather(
    arrays: Arrays, *, layout: Layout, fill: complex | None, out_dtype: DTypeLike
) -> jax.Array:
    """XLA's own gather, which fuses with what follows and which XLA can partition."""
    table, ids = arrays["source"], arrays["source_ids"]
    axis = layout.source.index(indexed(layout.source))
    table, ids = _with_a_row(table, ids, axis)
    shared = [d for d in layout.entries if d in layout.source]
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(i for i, d in enumerate(layout.target) if d not in layout.entries),
        collapsed_slice_dims=(axis,),
        start_index_map=(axis,),
        operand_batching_dims=tuple(sorted(map(layout.source.index, shared))),
        start_indices_batching_dims=tuple(
            layout.entries.index(d) for d in layout.source if d in shared
        ),
    )
    sizes = [
        n if d in layout.width else int(n != 0)
        for d, n in zip(layout.source, table.shape, strict=True)
    ]
    rows = lax.gather(table, ids[..., None], numbers, sizes, mode="fill", fill_value=fill)
    entries, width = iter(layout.entries), iter(layout.width)
    dims = tuple(next(entries if d in layout.entries else width) for d in layout.target)
    return _arrange(rows, dims, layout.target).astype(out_dtype)


def local_sum(
    arrays: Arrays,
    *,
    layout: Layout,
    num_segments: int | None,
    out_dtype: DTypeLike,
    implementation: str,
    poison: bool,
    is_gradient: bool,
    platform: str | None,
    foreign: jax.Array | None = None,
) -> jax.Array:
    """Sums one device's entries in one call of a backend, leaving out the `foreign` ones."""
    flat = _Flat.of(layout, arrays, num_segments)
    if 0 in flat.shape(layout.target + layout.entries):
        return jnp.zeros(flat.shape(layout.target), out_dtype)
    x, entries = flat.table(arrays["source"], layout.source), flat.entries(arrays, foreign)
    if entries.sources is not None:
        x, sources = _with_a_row(x, entries.sources, 1)
        entries = entries._replace(sources=sources)
    size, kernel = flat.size(flat.rows(layout.target)), BACKENDS[implementation].gather_sum

    def add(entries: Entries, size: int) -> jax.Array:
        if jnp.issubdtype(x.dtype, jnp.integer):
            return _sum_integers(x, entries, size, poison).astype(out_dtype)
        if jnp.iscomplexobj(x):
            return _from_real_parts(
                lambda x, w: kernel(x, entries._replace(weights=w), size, x.dtype, poison),
                x,
                entries.weights,
            ).astype(out_dtype)
        return kernel(x, entries, size, out_dtype, poison)

    way = small_gradients.choose(x, entries, size, out_dtype, platform) if is_gradient else None
    if way == "scatter":
        sort_order = BACKENDS[implementation].sort_order
        return flat.scattered(*small_gradients.sum_distinct(add, sort_order, entries, size))
    if way == "gather":
        return flat.target(small_gradients.sum_then_gather(add, entries, size))
    return flat.target(add(entries, size))


def local_dot(
    arrays: Arrays, *, layout: Layout, out_dtype: DTypeLike, implementation: str
) -> jax.Array:
    """Takes the dots of one device's entries. One with an id out of range gives 0."""
    flat, dims = _Flat.of(layout, arrays, None, outer=()), layout.weights or ()
    if 0 in flat.sizes.values():
        return jnp.zeros(flat.shape(dims), out_dtype)
    x, y = (flat.table(arrays[role], layout.dims()[role])[0] for role in ("source", "target"))
    if sum_dtype(x.dtype) != sum_dtype(y.dtype):
        wide = max(x.dtype, y.dtype, key=lambda dtype: dtype.itemsize)
        x, y = x.astype(wide), y.astype(wide)
    entries, kernel = flat.entries(arrays), BACKENDS[implementation].gather_dot
    if jnp.issubdtype(x.dtype, jnp.integer):
        products = _take(x, entries.sources, 0) * _take(y, flat.ids(arrays, "target"), 0)
        dots = products.sum(-1, dtype=x.dtype)
    elif jnp.iscomplexobj(x):
        dots = _from_real_parts(lambda x, y: kernel(x, y, entries), x, y)
    else:
        dots = kernel(x, y, entries)
    flat_dims = layout.entries + layout.heads
    return _arrange(dots.reshape(flat.shape(flat_dims)), flat_dims, dims).astype(out_dtype)


def local_extreme(
    arrays: Arrays, *, layout: Layout, num_segments: int, out_dtype: DTypeLike, largest: bool
) -> jax.Array:
    """Finds each segment's maximum or minimum, which no order changes, with XLA's scatter."""
    flat = _Flat.of(layout, arrays, num_segments)
    x, entries = flat.table(arrays["source"], layout.source), flat.entries(arrays)
    size = flat.size(flat.rows(layout.target))
    empty = jnp.full_like(x, identity(x.dtype, largest), shape=(x.shape[0], size, *x.shape[2:]))
    slots = empty.at[:, entries.targets]
    update = slots.max if largest else slots.min
    rows = x if entries.sources is None else x[:, entries.sources]
    return flat.target(update(rows, mode="drop", wrap_negative_indices=False)).astype(out_dtype)


def identity(dtype: DTypeLike, largest: bool) -> np.ndarray:
    """Returns the maximum, or else the minimum, of no values."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min if largest else jnp.iinfo(dtype).max, dtype)
    if dtype == np.bool_:
        return np.array(not largest)
    infinity = np.array(np.inf).astype(dtype)
    highest = infinity if infinity == np.inf else np.array(jnp.finfo(dtype).max)
    return -highest if largest else highest


class _Flat(NamedTuple):
    """Converts between a layout's tables and tables of `[outer, rows, heads, width]`."""

    layout: Layout
    sizes: dict[str, int]
    outer: Dims

    @classmethod
    def of(
        cls, layout: Layout, arrays: Arrays, num_segments: int | None, outer: Dims | None = None
    ) -> "_Flat":
        if outer is None:
            # What precedes the rows in both tables stays there, which saves a transposed copy.
            pairs = zip(layout.source, layout.target, strict=False)
            same = itertools.takewhile(lambda p: p[0] == p[1] and p[0] in layout.width, pairs)
            outer = tuple(d for d, _ in same)
        shapes = {role: arrays[role].shape for role in layout.dims() if role in arrays}
        return cls(layout, layout.sizes(shapes, num_segments), outer)

    def shape(self, dims: Dims) -> tuple[int, ...]:
        return tuple(self.sizes[d] for d in dims)

    def size(self, dims: Dims) -> int:
        return math.prod(self.shape(dims))

    def rows(self, table: Dims) -> Dims:
        return tuple(d for d in (*self.layout.entries, indexed(table)) if d in table)

    def groups(self, table: Dims) -> tuple[Dims, ...]:
        inner = tuple(d for d in self.layout.width if d not in self.outer)
        return self.outer, self.rows(table), self.layout.heads, inner

    def table(self, x: jax.Array, dims: Dims) -> jax.Array:
        groups = self.groups(dims)
        return _arrange(x, dims, sum(groups, ())).reshape(*map(self.size, groups))

    def target(self, x: jax.Array) -> jax.Array:
        dims = sum(self.groups(self.layout.target), ())
        return _arrange(x.reshape(self.shape(dims)), dims, self.layout.target)

    def scattered(self, rows: jax.Array, x: jax.Array) -> jax.Array:
        """Returns the target table, given the only flat `rows` of it that are not zero."""
        target = self.layout.target
        outer, row_dims, heads, inner = self.groups(target)
        dims = (*outer, "row", *heads, *inner)
        x = x.reshape(*self.shape(outer), len(rows), *self.shape(heads + inner))
        x = _arrange(x, dims, ("row", *(d for d in target if d not in row_dims)))
        return small_gradients.scatter(
            rows, x, self.shape(target), tuple(map(target.index, row_dims))
        )

    def ids(self, arrays: Arrays, role: str) -> jax.Array:
        """Returns each entry's row in a flat table, or a number out of range."""
        layout = self.layout
        table, ids = layout.dims()[role], arrays.get(f"{role}_ids")
        dtype = index_dtype(*(self.size(self.rows(t)) for t in (layout.source, layout.target)))
        if ids is not None and self.rows(table) == (indexed(table),):
            return ids.astype(dtype).ravel()
        shape = self.shape(layout.entries)
        rows = jnp.zeros(shape, dtype)
        for d in self.rows(table):
            size = jnp.asarray(self.sizes[d], dtype)
            if ids is None or d in layout.entries:
                rows = rows * size + lax.broadcasted_iota(dtype, shape, layout.entries.index(d))
            else:
                rows = jnp.where(in_range(ids, self.sizes[d]), rows * size + ids.astype(dtype), -1)
        return rows.ravel()

    def entries(self, arrays: Arrays, foreign: jax.Array | None = None) -> Entries:
        layout, weights = self.layout, arrays.get("weights")
        if weights is not None and layout.weights is not None:
            weights = _arrange(weights, layout.weights, layout.entries + layout.heads)
            weights = weights.reshape(self.size(layout.entries), self.size(layout.heads))
            weights = weights.astype(sum_dtype(arrays["source"].dtype))
        if layout.presorted and jnp.issubdtype(arrays["source"].dtype, jnp.inexact):
            source_ids, target_ids, order = (arrays[role] for role in BY_TARGET)
            return Entries(source_ids, target_ids, weights, order)
        in_turn = self.rows(layout.source) == layout.entries
        bags = self.rows(layout.target)
        in_bags = bags == layout.entries[: len(bags)] and not in_turn and foreign is None
        sources = None if in_turn else self.ids(arrays, "source")
        if in_bags:
            return Entries(sources, None, weights)
        targets = self.ids(arrays, "target")
        if foreign is not None:
            targets = jnp.where(foreign.ravel(), -1, targets)
        return Entries(sources, targets, weights)


def _arrange(x: jax.Array, dims: Dims, wanted: Dims) -> jax.Array:
    return lax.transpose(x, [dims.index(d) for d in wanted])


def _with_a_row(table: jax.Array, ids: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """XLA cannot slice an empty axis. This gives it one row, and no id that points there."""
    if table.shape[axis] != 0:
        return table, ids
    shape = (*table.shape[:axis], 1, *table.shape[axis + 1 :])
    return jnp.zeros_like(table, shape=shape), jnp.full_like(ids, -1)


def _take(x: jax.Array, ids: jax.Array | None, fill: int | None) -> jax.Array:
    """Gathers the rows of a flat table."""
    if ids is None:
        return x
    return x.at[..., ids, :, :].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def _from_real_parts(
    product: Callable[..., jax.Array], x: jax.Array, y: jax.Array | None
) -> jax.Array:
    """Extends a real bilinear function to complex numbers. A missing `y` stands for ones."""
    if y is None:
        return lax.complex(product(x.real, None), product(x.imag, None))
    return lax.complex(
        product(x.real, y.real) - product(x.imag, y.imag),
        product(x.real, y.imag) + product(x.imag, y.real),
    )


def _sum_integers(x: jax.Array, entries: Entries, size: int, poison: bool) -> jax.Array:
    # Integer addition gives the same bits in any order, so XLA's scatter serves everywhere.
    rows = _take(x, entries.sources, None if poison else 0)
    if entries.weights is not None:
        rows *= entries.weights[None, :, :, None]
    if entries.targets is None:
        return rows.reshape(x.shape[0], size, -1, *x.shape[2:]).sum(2, dtype=x.dtype)
    zeros = jnp.zeros_like(rows, shape=(x.shape[0], size, *x.shape[2:]))
    return zeros.at[:, entries.targets].add(rows, mode="drop", wrap_negative_indices=False)
