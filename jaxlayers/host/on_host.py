"""The host's side of `host_call`: its outputs, its `vjp`, and estimates of its Jacobian.

Each class is a host function: it takes a list of NumPy inputs and fills a list of NumPy outputs.
The classes are frozen dataclasses, so that JAX's caches recognise a repeated call.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
from jax.tree_util import PyTreeDef

from jaxlayers.host.callback import Callback
from jaxlayers.host.estimators import evolution, finite_difference
from jaxlayers.host.estimators.options import EvolutionStrategy, Gradient
from jaxlayers.host.estimators.probes import Probes, holding_state
from jaxlayers.host.result import declared_leaves, gradient_leaves
from jaxlayers.host.runtime.transport import Types
from jaxlayers.host.trees import PyTree, is_floating

# Forward mode calls the vjp once for each element of the outputs.
_MAX_VJP_CALLS = 10_000


@dataclasses.dataclass(frozen=True)
class Forward:
    """A host function from the inputs' leaves to those of the output.

    Attributes:
        callback: The user's function and state.
        tree: The structure of `out_like`.
        types: The shapes and dtypes of the leaves of `out_like`, with narrow floats widened.
        estimator: The estimator, if any. An evolution strategy's seed is the last input.
    """

    callback: Callback
    tree: PyTreeDef
    types: Types
    estimator: Gradient | None

    @functools.cached_property
    def floats(self) -> tuple[int, ...]:
        """The numbers of the outputs that have a derivative."""
        return tuple(i for i, like in enumerate(self.types) if is_floating(like))

    def __call__(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        """Writes the outputs for `inputs`."""
        lead: tuple[int, ...] = ()
        if self.estimator is not None:
            inputs = inputs[: self.callback.tree.num_leaves]
            if self.estimator.vectorized:
                inputs, lead = [x[None] for x in inputs], (1,)
        leaves = _output_leaves(self.callback(inputs), self.tree, self.types, lead)
        for out, leaf in zip(outputs, leaves, strict=True):
            out[...] = leaf[0] if lead else leaf


def _output_leaves(
    returned: PyTree, tree: PyTreeDef, types: Types, lead: tuple[int, ...]
) -> list[np.ndarray]:
    if returned is None and types:
        raise TypeError("The callback returned None; is a return statement missing?")
    return declared_leaves(returned, tree, types, np, "out", lead)


def _read_floats(
    tree: PyTreeDef, types: Types, returned: PyTree, lead: tuple[int, ...]
) -> list[np.ndarray]:
    leaves = _output_leaves(returned, tree, types, lead)
    return [leaf for leaf, like in zip(leaves, types, strict=True) if is_floating(like)]


@dataclasses.dataclass(frozen=True)
class Pullback:
    """A host function from the inputs and the floating outputs' cotangents to the gradients."""

    forward: Forward
    vjp: Callback
    wanted: tuple[int, ...]

    def __call__(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        """Writes the gradients."""
        count = self.vjp.tree.num_leaves
        grads = self.gradients(inputs[:count], inputs[count:])
        for out, index in zip(outputs, self.wanted, strict=True):
            out[...] = 0 if grads[index] is None else grads[index]

    def gradients(
        self, leaves: Sequence[np.ndarray], cotangents: Sequence[np.ndarray]
    ) -> list[np.ndarray | None]:
        """Returns the checked gradient, or None, for each leaf of the inputs."""
        entries: list[np.ndarray | None] = [None] * len(self.forward.types)
        for index, cotangent in zip(self.forward.floats, cotangents, strict=True):
            cotangent.setflags(write=False)
            entries[index] = cotangent
        grads = self.vjp(leaves, self.forward.tree.unflatten(entries))
        return gradient_leaves(grads, self.vjp.tree, leaves, source="vjp")


@dataclasses.dataclass(frozen=True)
class Pushforward:
    """A host function for forward mode, from the inputs and their tangents to output tangents."""

    pullback: Pullback

    def __call__(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        """Writes the outputs' tangents, each element from one row of the Jacobian."""
        count = self.pullback.vjp.tree.num_leaves
        leaves, tangents = inputs[:count], inputs[count:]
        for out in outputs:
            out[...] = 0
        if not any(tangent.any() for tangent in tangents):
            return
        if (calls := sum(out.size for out in outputs)) > _MAX_VJP_CALLS:
            raise ValueError(
                f"Forward mode calls the vjp once for each of the {calls:,} output elements, above "
                f"the limit of {_MAX_VJP_CALLS:,}. Use reverse mode, or an estimator as gradient."
            )
        for number, out in enumerate(outputs):
            for element in np.ndindex(out.shape):
                basis = [np.zeros_like(each) for each in outputs]
                basis[number][element] = 1
                grads = self.pullback.gradients(leaves, basis)
                pairs = zip((grads[i] for i in self.pullback.wanted), tangents, strict=True)
                out[element] = sum(np.sum(g * t) for g, t in pairs if g is not None)


@dataclasses.dataclass(frozen=True)
class Linearize:
    """A host function from the inputs to the outputs, followed by factors of their Jacobian.

    Finite differences give one factor, the Jacobian itself, as `[column, row, entry]`. An evolution
    strategy gives two: each sample's change of the result as `[sample, row, entry]`, and its
    direction as `[sample, row, column]`. Their product, summed over samples, is the Jacobian.

    The probes run here and not in the backward pass, so that they see the state that the real call
    does, and so that every later product with the Jacobian is JAX code.
    """

    forward: Forward
    estimator: Gradient
    wanted: tuple[int, ...]

    def __call__(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        """Writes the outputs and the factors."""
        forward, count = self.forward, len(self.forward.types)
        leaves = inputs[: forward.callback.tree.num_leaves]
        changes, *directions = outputs[count:]
        read = functools.partial(_read_floats, forward.tree, forward.types)
        probes = Probes(
            forward.callback, self.estimator, leaves, self.wanted, read, False, changes.shape[-1]
        )
        with holding_state(forward.callback):
            if isinstance(self.estimator, EvolutionStrategy):
                _sample(self.estimator, probes, inputs[-1], changes, directions[0])
            else:
                found = finite_difference.differentiate(self.estimator, probes)
                finite_difference.warn_of_unresolved(probes, found)
                np.concatenate([slopes.slope for slopes in found.values()], out=changes)
            forward(inputs, outputs[:count])

    def factor_shapes(self, shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, int, int]]:
        """Returns the shapes of the factors, given those of the wanted leaves."""
        outputs = [self.forward.types[i].shape for i in self.forward.floats]
        rows = shapes[0][0] if self.estimator.independent else 1
        if self.estimator.independent and any(shape[:1] != (rows,) for shape in outputs):
            raise ValueError(
                f"independent=True needs each floating output to have the inputs' {rows} rows, but "
                f"their shapes are {outputs}."
            )
        columns, entries = (sum(map(math.prod, each)) // rows for each in (shapes, outputs))
        if isinstance(self.estimator, EvolutionStrategy):
            return [(self.estimator.samples, rows, size) for size in (entries, columns)]
        return [(columns, rows, entries)]


def _sample(
    strategy: EvolutionStrategy,
    probes: Probes,
    seed: np.ndarray,
    changes: np.ndarray,
    directions: np.ndarray,
) -> None:
    kept, start = np.empty(changes.shape[:2], bool), 0
    for samples in evolution.draw(strategy, probes, seed):
        batch = slice(start, start + len(samples.kept))
        kept[batch], changes[batch], start = samples.kept, samples.changes, batch.stop
        np.concatenate(list(samples.directions.values()), axis=-1, out=directions[batch])
    changes /= evolution.count_kept(strategy, probes, kept)
