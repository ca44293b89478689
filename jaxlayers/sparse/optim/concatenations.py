"""Keeps the pieces of a concatenated vector apart, so that each table's rows can be followed.

`optax.flatten` and `ravel_pytree` join all gradients into one vector, in which no axis runs over a
table's rows. That vector is not built as long as the optimizer only does elementwise arithmetic on
it, reduces it, or splits it where it was joined. For `v = concatenate([a, b])`:

    2 * v        becomes the pieces 2 * a and 2 * b
    sum(v)       becomes sum(a) + sum(b)
    split(v)     becomes a and b

Any other operation gets the real vector, and `split_jaxpr.py` then refuses the concatenation.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jaxlayers.sparse.jaxprs import bind, type_of
from jaxlayers.sparse.optim import row_rules

# The elementwise operations that can be applied to each piece of a concatenated vector separately.
# Two are left out: a bitcast may add or remove an axis, and a sharding constraint that fits the
# whole vector need not fit its pieces.
_ARITHMETIC = row_rules.ELEMENTWISE - {"bitcast_convert_type", "sharding_constraint"}


@dataclasses.dataclass(frozen=True)
class Pieces:
    """A concatenated vector that is not built, but kept as the separate `arrays` that form it.

    `optax.flatten` joins all gradients into one vector, which would hide each table's rows.
    `concatenation` is the jaxpr equation that builds the vector if it is needed after all.
    """

    arrays: Sequence[jax.Array]
    concatenation: JaxprEqn

    @property
    def sizes(self) -> tuple[int, ...]:
        """The length of each of the arrays that would be concatenated."""
        return tuple(x.size for x in self.arrays)


def joined(x: Any) -> jax.Array:
    """Concatenates the arrays of `x` if it is a `Pieces`, and otherwise returns `x` as it is."""
    return bind(x.concatenation, x.arrays)[0] if isinstance(x, Pieces) else x


def scalar_of(eqn: JaxprEqn, operands: Sequence[Any], scalars: Sequence[Any]) -> jax.Array | None:
    """If an equation's result is a vector filled with one value, returns that value, or else None.

    `jnp.where` and `jnp.zeros_like` make such vectors. For each operand, `scalars` holds the value
    that fills the operand, or None if the operand is not known to be such a vector.
    """
    if eqn.primitive is lax.broadcast_in_dim_p and type_of(eqn.outvars[0]).ndim == 1:
        return None if type_of(eqn.invars[0]).shape else operands[0]
    is_arithmetic = eqn.primitive.name in _ARITHMETIC
    return bind(eqn, scalars)[0] if is_arithmetic and all(x is not None for x in scalars) else None


def cut_constants(operands: Sequence[Any], scalars: Sequence[jax.Array | None]) -> list[Any]:
    """Splits an equation's constant operands at the same places as its concatenated operand.

    That operand is a `Pieces`: a vector kept as the separate arrays that would be joined to form
    it. A constant operand is a vector filled with one value. `scalars` holds that value for each
    constant operand, and None for the rest. A constant operand that is as long as the concatenated
    vector becomes `Pieces` of the same sizes, so the equation can run on one array at a time.
    """
    like = next((x for x in operands if isinstance(x, Pieces)), None)
    return [
        Pieces([lax.broadcast(scalar, [size]) for size in like.sizes], like.concatenation)
        if like and scalar is not None and x.shape == (sum(like.sizes),)
        else x
        for x, scalar in zip(operands, scalars, strict=True)
    ]


def evaluate(eqn: JaxprEqn, operands: Sequence[Any], may_have_rows: bool) -> list[Any] | None:
    """Evaluates an equation without building the concatenated vectors that it makes or reads.

    Such a vector is held as `Pieces`, the separate arrays that would be joined to form it. Returns
    None if the equation involves no such vector, or needs the real vector. `may_have_rows` says
    whether some operand or result has a length that is a multiple of a table's number of rows.
    """
    name, given = eqn.primitive.name, [x for x in operands if isinstance(x, Pieces)]
    # A split into one part changes nothing. `optax.flatten` makes such a split when the parameters
    # have a single leaf.
    if name == "split" and len(eqn.outvars) == 1:
        return list(operands)
    if name == "concatenate" and (given or may_have_rows):
        if all(type_of(atom).ndim == 1 and type_of(atom).size for atom in eqn.invars):
            groups = (x.arrays if isinstance(x, Pieces) else [x] for x in operands)
            return [Pieces([array for group in groups for array in group], eqn)]
        return None
    if not given:
        return None
    first = given[0]
    if name == "split":
        return list(first.arrays) if tuple(eqn.params["sizes"]) == first.sizes else None
    if not all(
        x.sizes == first.sizes if isinstance(x, Pieces) else not type_of(atom).shape
        for x, atom in zip(operands, eqn.invars, strict=True)
    ):
        return None
    is_reduction = row_rules.reduces_rows(eqn)
    if not is_reduction and name not in _ARITHMETIC:
        return None
    results = [
        bind(eqn, [x.arrays[i] if isinstance(x, Pieces) else x for x in operands])[0]
        for i in range(len(first.arrays))
    ]
    if is_reduction:
        return [functools.reduce(row_rules.REDUCTIONS[name][0], results)]
    return [Pieces(results, first.concatenation)]
