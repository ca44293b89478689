"""The host's side of `host_call`: its outputs, its `vjp`, and estimates of its Jacobian.

Each class is a host function: it takes a list of NumPy inputs and fills a list of NumPy outputs.
The classes are frozen dataclasses, so that JAX's caches recognise a repeated call.

For example, take a layer from an input of shape `[32, 3]` to an output of shape `[32, 2]`:

    Forward:      x                  -> y
    Pullback:     x, cotangent of y  -> gradient of x, from one call of the user's `vjp`
    Pushforward:  x, tangent of x    -> tangent of y, from 64 calls of the user's `vjp`
    Linearize:    x                  -> y, estimated Jacobian

With finite differences, that Jacobian's axes are input elements, independent examples and output
elements. Its shape is `[96, 1, 64]`, or `[3, 32, 2]` if the 32 examples are declared `independent`.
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

# Forward mode calls the user's vjp once for each output element, and is refused if that would take
# more calls than this.
_MAX_VJP_CALLS = 10_000


@dataclasses.dataclass(frozen=True)
class Forward:
    """Runs the layer on the host: takes the leaves of the inputs, and fills those of the output.

    Attributes:
        callback: The user's function and state.
        tree: The structure of `out_like`, the user's description of the layer's output.
        types: The shapes and dtypes of the leaves of `out_like`, with floats of fewer than 32 bits
            widened to float32.
        estimator: The gradient estimator, if any. With an evolution strategy, its random seed is
            passed after the leaves of the inputs.
    """

    callback: Callback
    tree: PyTreeDef
    types: Types
    estimator: Gradient | None

    @functools.cached_property
    def floats(self) -> tuple[int, ...]:
        """The indices of the output leaves that are floating, and so have a derivative."""
        return tuple(i for i, like in enumerate(self.types) if is_floating(like))

    def __call__(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        """Calls the user's function on the leaves `inputs`, and copies its result to `outputs`."""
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
    """Runs the user's `vjp` on the host, for reverse mode.

    It takes the input leaves followed by the cotangents of the floating outputs, and fills in the
    gradients of the input leaves whose indices are in `wanted`.
    """

    forward: Forward
    vjp: Callback
    wanted: tuple[int, ...]

    def __call__(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        """Writes the gradient of each input leaf in `self.wanted` into `outputs`."""
        count = self.vjp.tree.num_leaves
        grads = self.gradients(inputs[:count], inputs[count:])
        for out, index in zip(outputs, self.wanted, strict=True):
            out[...] = 0 if grads[index] is None else grads[index]

    def gradients(
        self, leaves: Sequence[np.ndarray], cotangents: Sequence[np.ndarray]
    ) -> list[np.ndarray | None]:
        """Calls the user's `vjp`, and returns the checked gradient, or None, of each input leaf."""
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
        """Writes the tangents of the layer's outputs, with one call of the `vjp` for each element.

        A one-hot cotangent makes the `vjp` return one row of the Jacobian. That row's dot product
        with the input tangents is one element of the output tangents.
        """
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
    """Runs the layer on the host, and also estimates its Jacobian, as one or two arrays (factors).

    In the shapes below, `row` counts the independent examples (1 unless `independent=True`).
    `column` counts a row's differentiated input elements, and `entry` counts its output elements.
    Finite differences give one factor, the Jacobian itself, as `[column, row, entry]`. An evolution
    strategy moves the inputs in a random direction for each sample, and gives two factors: the
    changes of the result as `[sample, row, entry]`, and the directions as `[sample, row, column]`.
    Their product, summed over samples, is the Jacobian.

    The probes run in the forward pass and not in the backward pass. So they see the same
    `user_state` as the call on the unperturbed inputs, and every later product with the Jacobian is
    plain JAX code.
    """

    forward: Forward
    estimator: Gradient
    wanted: tuple[int, ...]

    def __call__(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        """Writes the layer's outputs, followed by the arrays that hold its estimated Jacobian."""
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
        """Returns the shapes of the arrays that hold the estimated Jacobian.

        `shapes` are the shapes of the input leaves being differentiated.
        """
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
