"""Computes each primitive on one device, by flattening its arrays to the form that backends take.

A layout may have any number of dimensions in any order. A backend knows only tables of
`[outer, rows, heads, width]` and a flat list of `Entries`. `_Flat` converts between the two forms,
and its docstring describes the four axes.

For example, `vmap` of `segment_sum` over 2 examples, each with 3 segments, has the target
`(m, segments, w)`. Its flat table has 6 rows, and the ids [[0, 2], [1, 1]] become the flat targets
[0, 2, 4, 4]. One call of the backend then serves both examples.

Backends take real floating arrays only, so this module handles integers and complex numbers itself.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxlayers.reindex import small_gradients
from jaxlayers.reindex.backends import BACKENDS, Backend, xla
from jaxlayers.reindex.backends.entries import Entries, Keys, identity, in_range, sum_dtype
from jaxlayers.reindex.indices import index_dtype
from jaxlayers.reindex.layout import BY_TARGET, Dims, Layout, indexed

Arrays = Mapping[str, jax.Array]


def local_gather(
    arrays: Arrays, *, layout: Layout, fill: complex | None, out_dtype: DTypeLike
) -> jax.Array:
    """Gathers with XLA's own gather, which XLA can fuse with what follows and can partition."""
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
    """Sums one device's entries in one call of a backend.

    With `poison`, an entry whose source id is out of range makes its target row NaN. `foreign` is a
    mask of the entries whose source row lies on another device. Those are left out of the sum, and
    cause no NaN. The comment on `sum_p` in `primitives.py` describes the other parameters.
    """
    flat, backend = _Flat.of(layout, arrays, num_segments), BACKENDS[implementation]
    if 0 in flat.shape(layout.target + layout.entries):
        return jnp.zeros(flat.shape(layout.target), out_dtype)
    x, entries = flat.source_and_entries(arrays, backend, foreign)
    size, kernel = flat.size(flat.rows(layout.target)), backend.gather_sum
    if layout.ascending and backend.sorts:
        kernel = functools.partial(xla.sum_ascending, kernel)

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

    if not is_gradient:
        return flat.target(add(entries, size))
    match small_gradients.choose(x, entries, size, out_dtype, platform, backend):
        case "scatter rows":
            assert entries.targets is not None
            rows = x.astype(out_dtype)
            return flat.scattered(entries.targets, rows, backend.merge_repeats)
        case "scatter sums":
            ids, sums = small_gradients.sum_distinct(add, backend.sort_order, entries, size)
            return flat.scattered(ids, sums, None)
        case "gather":
            return flat.target(small_gradients.sum_then_gather(add, entries, size))
        case "whole":
            return flat.target(add(entries, size))


def local_dot(
    arrays: Arrays, *, layout: Layout, out_dtype: DTypeLike, implementation: str
) -> jax.Array:
    """Takes the dot product of the two rows of each of one device's entries.

    An entry with an id out of range gives 0.
    """
    flat, dims = _Flat.of(layout, arrays, None, outer=()), layout.weights or ()
    if 0 in flat.shape(layout.source + layout.target + layout.entries):
        return jnp.zeros(flat.shape(dims), out_dtype)
    x, y = (flat.table(arrays[role], layout.dims()[role])[0] for role in ("source", "target"))
    if sum_dtype(x.dtype) != sum_dtype(y.dtype):
        wide = max(x.dtype, y.dtype, key=lambda dtype: dtype.itemsize)
        x, y = x.astype(wide), y.astype(wide)
    backend = BACKENDS[implementation]
    entries, kernel = flat.entries(arrays, backend), backend.gather_dot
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
    arrays: Arrays,
    *,
    layout: Layout,
    num_segments: int | None,
    out_dtype: DTypeLike,
    implementation: str,
    largest: bool,
    poison: bool,
    foreign: jax.Array | None = None,
) -> jax.Array:
    """Finds each segment's maximum or minimum among one device's entries."""
    flat, dtype = _Flat.of(layout, arrays, num_segments), arrays["source"].dtype
    if 0 in flat.shape(layout.target + layout.entries):
        return jnp.full(flat.shape(layout.target), identity(dtype, largest)).astype(out_dtype)
    backend = BACKENDS[implementation if jnp.issubdtype(dtype, jnp.floating) else "xla"]
    x, entries = flat.source_and_entries(arrays, backend, foreign)
    size = flat.size(flat.rows(layout.target))
    return flat.target(backend.gather_extreme(x, entries, size, largest, poison)).astype(out_dtype)


def local_tie_sum(
    arrays: Arrays,
    *,
    layout: Layout,
    num_segments: int | None,
    out_dtype: DTypeLike,
    implementation: str,
    count: bool,
) -> jax.Array:
    """Sums the source's elements at the ties among one device's entries, or counts the ties.

    An entry ties where its row of the data, `arrays["source_keys"]`, equals its segment's maximum
    or minimum, `arrays["target_keys"]`. The values that are summed are `arrays["source"]`.
    """
    flat, backend = _Flat.of(layout, arrays, num_segments), BACKENDS[implementation]
    if 0 in flat.shape(layout.source + layout.target + layout.entries):
        return jnp.zeros(flat.shape(layout.target), out_dtype)
    keys = Keys(
        flat.table(arrays["source_keys"], layout.source),
        flat.table(arrays["target_keys"], layout.target),
    )
    x = None if count else flat.table(arrays["source"], layout.source)
    entries = flat.entries(arrays, backend)
    return flat.target(backend.sum_ties(x, keys, entries)).astype(out_dtype)


class _Flat(NamedTuple):
    """Converts between a layout's tables and tables of `[outer, rows, heads, width]`.

    Backends take tables in that flat form. Ids point into `rows`. `heads` merges the dimensions of
    a row along which the weights vary, such as attention heads. The other dimensions of a row are
    merged into `outer` if they come before the rows in both tables, and otherwise into `width`.

    Attributes:
        layout: The layout of the primitive.
        sizes: The size of each dimension on this device.
        outer: The names of the dimensions that are merged into the axis `outer`.
    """

    layout: Layout
    sizes: dict[str, int]
    outer: Dims

    @classmethod
    def of(
        cls, layout: Layout, arrays: Arrays, num_segments: int | None, outer: Dims | None = None
    ) -> "_Flat":
        if outer is None:
            # A backend takes tables as `[outer, rows, heads, width]`, with ids pointing into
            # `rows`. Leading dimensions that the source and the target share, such as a batch that
            # uses the same ids, become `outer`. Moving them behind the rows would cost a transpose.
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
        """Returns the names of the dimensions of `table` that are merged into its axis of rows.

        A backend takes one such axis. Under `vmap` over both tables and ids, for example, it merges
        the examples with their rows, so that 4 tables of 10 rows become one of 40.
        """
        return tuple(d for d in (*self.layout.entries, indexed(table)) if d in table)

    def groups(self, table: Dims) -> tuple[Dims, ...]:
        """Returns four groups of dimension names, one for each axis of a backend's flat table.

        The axes are `[outer, rows, heads, width]`. Ids point into `rows`. `heads` has the
        dimensions along which an entry's weight varies, such as attention heads. Of the other
        dimensions, `outer` has those that stay in front of the rows, and `width` has the rest.
        """
        inner = tuple(d for d in self.layout.width if d not in self.outer)
        return self.outer, self.rows(table), self.layout.heads, inner

    def table(self, x: jax.Array, dims: Dims) -> jax.Array:
        """Transposes and reshapes `x`, of dimensions `dims`, to the flat form that backends take.

        That form is `[outer, rows, heads, width]`, with ids pointing into `rows` (see `_Flat`).
        """
        groups = self.groups(dims)
        return _arrange(x, dims, sum(groups, ())).reshape(*map(self.size, groups))

    def target(self, x: jax.Array) -> jax.Array:
        """Reshapes and transposes a backend's flat result to the layout's target dimensions."""
        dims = sum(self.groups(self.layout.target), ())
        return _arrange(x.reshape(self.shape(dims)), dims, self.layout.target)

    def scattered(
        self, rows: jax.Array, x: jax.Array, merge_repeats: small_gradients.MergeRepeats | None
    ) -> jax.Array:
        """Scatter-adds the rows of `x` into an array of zeros in the target's shape.

        `x` is `[outer, len(rows), heads, width]`, and `rows` says which row of the flattened target
        each of its rows goes to. The numbers in `rows` must be distinct, unless the backend's
        `merge_repeats` is given to handle repeats.
        """
        target = self.layout.target
        outer, row_dims, heads, inner = self.groups(target)
        dims = (*outer, "row", *heads, *inner)
        x = x.reshape(*self.shape(outer), len(rows), *self.shape(heads + inner))
        x = _arrange(x, dims, ("row", *(d for d in target if d not in row_dims)))
        axes = tuple(map(target.index, row_dims))
        return small_gradients.scatter(rows, x, self.shape(target), axes, merge_repeats)

    def ids(self, arrays: Arrays, role: str) -> jax.Array:
        """Returns each entry's row number in the flattened table `role`, "source" or "target".

        An id that is out of range gives a row number that is out of range too.
        """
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

    def source_and_entries(
        self, arrays: Arrays, backend: Backend, foreign: jax.Array | None
    ) -> tuple[jax.Array, Entries]:
        """Returns the source table in the flat form that backends take, and the entries to sum.

        That form is `[outer, rows, heads, width]`, with ids pointing into `rows` (see `_Flat`). A
        source with no rows gets one dummy row, because XLA cannot gather from an empty table.
        """
        x = self.table(arrays["source"], self.layout.source)
        entries = self.entries(arrays, backend, foreign)
        if entries.sources is None:
            return x, entries
        x, sources = _with_a_row(x, entries.sources, 1)
        return x, entries._replace(sources=sources)

    def entries(
        self, arrays: Arrays, backend: Backend, foreign: jax.Array | None = None
    ) -> Entries:
        """Builds the flat `Entries` that `backend` takes.

        The sorted arrays of `Edges` are used if the backend wants them. Ids that need no array are
        left as None: with bags of 4, for example, entry `e` has the target `e // 4`. Entries in the
        mask `foreign`, whose source row is on another device, get the target -1 and so are dropped.
        """
        layout, weights = self.layout, arrays.get("weights")
        if weights is not None and layout.weights is not None:
            weights = _arrange(weights, layout.weights, layout.entries + layout.heads)
            weights = weights.reshape(self.size(layout.entries), self.size(layout.heads))
            weights = weights.astype(sum_dtype(arrays["source"].dtype))
        if self._uses_order(arrays["source"].dtype, backend):
            source_ids, target_ids, order = map(arrays.get, BY_TARGET)
            # `order[i]` is the index that the i-th sorted entry had before sorting. With no source
            # ids, as in `segment_sum`, that index is also the source row that the entry reads.
            sources = order if source_ids is None else source_ids
            return Entries(sources, target_ids, weights, order)
        row_for_each_entry = self.rows(layout.source) == layout.entries
        sources = None if row_for_each_entry else self.ids(arrays, "source")
        target_rows = self.rows(layout.target)
        are_bags = target_rows == layout.entries[: len(target_rows)]
        if are_bags and sources is not None and foreign is None:
            return Entries(sources, None, weights)
        targets = self.ids(arrays, "target")
        if foreign is not None:
            targets = jnp.where(foreign.ravel(), -1, targets)
        return Entries(sources, targets, weights)

    def _uses_order(self, dtype: jnp.dtype, backend: Backend) -> bool:
        """Whether to give the backend the entries sorted by target, as `Edges` stores them."""
        layout = self.layout
        if not layout.presorted or not jnp.issubdtype(dtype, jnp.inexact):
            return False
        row_bytes = self.size(self.groups(layout.source)[3] + layout.heads) * dtype.itemsize
        count, num_targets = self.size(layout.entries), self.size(self.rows(layout.target))
        return backend.wants_order(row_bytes, count, num_targets)


def _arrange(x: jax.Array, dims: Dims, wanted: Dims) -> jax.Array:
    """Transposes an array with the dimensions `dims` to the order `wanted`."""
    return lax.transpose(x, [dims.index(d) for d in wanted])


def _with_a_row(table: jax.Array, ids: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """If the table is empty, which XLA's gather refuses, adds a row and sets all ids to -1."""
    if table.shape[axis] != 0:
        return table, ids
    shape = (*table.shape[:axis], 1, *table.shape[axis + 1 :])
    return jnp.zeros_like(table, shape=shape), jnp.full_like(ids, -1)


def _take(x: jax.Array, ids: jax.Array | None, fill: int | None) -> jax.Array:
    """Gathers rows of `x`, `[..., rows, heads, width]`. With `ids=None`, returns all of `x`."""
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
    # Integer sums do not depend on the order of the additions. So XLA's own gather and scatter are
    # deterministic on every platform, and no backend's kernel is needed.
    rows = _take(x, entries.sources, None if poison else 0)
    if entries.weights is not None:
        rows *= entries.weights[None, :, :, None]
    if entries.targets is None:
        return rows.reshape(x.shape[0], size, -1, *x.shape[2:]).sum(2, dtype=x.dtype)
    zeros = jnp.zeros_like(rows, shape=(x.shape[0], size, *x.shape[2:]))
    return zeros.at[:, entries.targets].add(rows, mode="drop", wrap_negative_indices=False)
