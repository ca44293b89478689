"""The options of gradients that are estimated from a black box's values, and their checks."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor
from typing import Self

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxlayers.host.trees import PyTree, UserState, for_each_leaf, leaf_name


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Estimator:
    """The options that all estimators share. A probe is a call of the callback on moved inputs."""

    vectorized: bool = False
    executor: Executor | None = None
    probe_state: Callable[[UserState], object] | None = None

    def __post_init__(self) -> None:
        submits = callable(getattr(self.executor, "submit", None))
        if self.executor is not None and (isinstance(self.executor, type) or not submits):
            raise TypeError(
                f"executor must be a concurrent.futures.Executor, got {self.executor!r}. Pass "
                "ThreadPoolExecutor(16), for example."
            )
        if self.executor is not None and self.vectorized:
            raise ValueError(
                "vectorized=True makes one call of all probes, which leaves an executor nothing to "
                "share out. Pass one of the two."
            )
        if self.probe_state is not None and not callable(self.probe_state):
            raise TypeError(
                "probe_state must be a function of user_state, such as copy.deepcopy, got "
                f"{self.probe_state!r}."
            )

    def __deepcopy__(self, memo: object) -> Self:
        # An estimator is immutable, and copying a model must not try to copy an executor's threads.
        return self

    def _identity(self) -> Hashable:
        # An estimator may be a static argument, which JAX and Flax hash and compare. `step` and
        # `sigma` may hold dicts and arrays, so they are converted to a hashable form.
        def comparable(name: str, value: object) -> Hashable:
            if name not in ("step", "sigma"):
                return value if isinstance(value, Hashable) else id(value)
            leaves, tree = jax.tree.flatten(value)
            return tree, *((np.shape(x), np.asarray(x, np.float64).tobytes()) for x in leaves)

        return type(self), *(comparable(name, value) for name, value in vars(self).items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Estimator) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())


@dataclasses.dataclass(frozen=True, eq=False)
class FiniteDifference(Estimator):
    """Finite differences, as the `gradient` of `memory_loss` or `host_call`.

    It calls the callback once for the value, and twice for each element being differentiated. With
    `step=None`, it searches for each element's step by Richardson extrapolation. Most elements then
    take three or four calls. An element can take dozens if it is smaller than 1e-4, if it lies near
    a kink, or if rounding hides its effect on the result.

    In the search for a step, no probe changes an element's sign, or moves it by more than a quarter
    of `max(abs(x), 1)`. If a probe raises an exception or gives a result that is not finite, its
    step counts as too long. On the edge of the callback's domain, the element is moved in one
    direction only. The callback's exception is raised if no step avoids it. With `host_call`, an
    input element has a derivative for each value of the result, and each gets its own step. Their
    errors are judged relative to the largest of those derivatives.

    A warning names up to ten elements whose derivative may be over 1% off. No step can find a
    derivative near 0 to within 1%, so a negligible error causes no warning. An error is negligible
    if `error * max(abs(x), 1)` is below `0.001 * min(1, effect)`. Here `effect` is the most that
    the result would change if any one element moved by its `max(abs(x), 1)`. No error is negligible
    for an element smaller than 1e-4 whose derivative is not 0.

    Attributes:
        step: None finds each element a step that gives its derivative to 1%, and warns where there
            is none. Otherwise `x` moves by `step * max(abs(x), 1)` each way. A number, an array
            that broadcasts to the input, or a pytree of them that mirrors the inputs.
        independent: Declares that row i of the result depends on row i of the differentiated inputs
            alone. All rows then move in one call, so the cost is that of one row.
        max_calls: Tracing a gradient raises an error if two calls for each element, plus one for
            the value, would exceed this number. The further calls of the search for a step are not
            counted.
        vectorized: The callback takes many probes at once. In every call, each leaf of its inputs
            and of its results has one more axis in front.
        executor: Runs the probes side by side, on its threads or processes.
        probe_state: A function such as `copy.deepcopy`. Each probe gets `probe_state(user_state)`
            in place of `user_state`. By default, probes get `user_state` itself.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> import jaxlayers as jl
        >>> def loss(x):
        ...     return jl.memory_loss(lambda x: (x**2).sum(), x, gradient=jl.FiniteDifference())
        >>> print(jax.grad(loss)(jnp.array([1.0, -2.0])).round(2))
        [ 2. -4.]
    """

    step: PyTree = None
    independent: bool = False
    max_calls: int = dataclasses.field(default=10_000, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "step", _positive(self.step, "step"))


@dataclasses.dataclass(frozen=True, eq=False)
class EvolutionStrategy(Estimator):
    """An antithetic Gaussian estimate, as the `gradient` of `memory_loss` or `host_call`.

    It is unbiased for the gradient of the loss smoothed by Gaussian noise, so it suits losses with
    steps and plateaus. It needs a `key`, and calls the callback `2 * samples + 1` times, whatever
    the inputs' size.

    Attributes:
        samples: The number of directions, each tried both ways.
        sigma: The noise's standard deviation. A number, an array that broadcasts to the input, or a
            pytree of them that mirrors the inputs.
        independent: Declares that row i of the result depends on row i of the differentiated inputs
            alone. Each row's gradient is then estimated from that row's result alone, so the other
            rows add no variance.
        skip_failed: Leaves out the samples for which the callback raises an exception or gives a
            value that is not finite. True reports their number in a warning. A function is called
            instead, as `skip_failed(failed, total)`, for each estimate that left some out.
        vectorized: As in `FiniteDifference`.
        executor: As in `FiniteDifference`.
        probe_state: As in `FiniteDifference`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> import jaxlayers as jl
        >>> def loss(x, key):
        ...     estimator = jl.EvolutionStrategy(samples=1000, sigma=1.0)
        ...     return jl.memory_loss(lambda x: 3 * x.round(), x, gradient=estimator, key=key)
        >>> print(jax.grad(loss)(jnp.array(0.2), jax.random.key(0)).round())
        3.0
    """

    samples: int = 64
    sigma: PyTree = 0.1
    independent: bool = False
    skip_failed: bool | Callable[[int, int], object] = dataclasses.field(
        default=False, kw_only=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.samples, numbers.Integral) or self.samples < 1:
            raise ValueError(f"samples must be a positive integer, got {self.samples!r}.")
        if not isinstance(self.skip_failed, bool) and not callable(self.skip_failed):
            raise TypeError(
                "skip_failed must be True, False or a function of (failed, total), got "
                f"{self.skip_failed!r}."
            )
        object.__setattr__(self, "sigma", _positive(self.sigma, "sigma"))


Gradient = FiniteDifference | EvolutionStrategy


def _positive(scales: PyTree, name: str) -> PyTree:
    """Checks that `scales`, an estimator's `step` or `sigma`, is positive, and returns a copy.

    The arrays are copied and made read-only, because a compiled function would not notice later
    changes to them.
    """

    def check(scale: object) -> object:
        if isinstance(scale, jax.core.Tracer):
            raise ValueError(f"{name} cannot be traced. Make the estimator outside jit.")
        array = np.array(scale)
        if array.dtype.kind not in "iuf" or not np.all((array > 0) & (array < math.inf)):
            raise ValueError(
                f"{name} must be a positive number, an array of them or a pytree of those, got "
                f"{scale!r}."
            )
        array.setflags(write=False)
        return array if array.ndim else array.item()

    return jax.tree.map(check, scales)


def scales_of(estimator: Gradient, tree: PyTreeDef) -> list[PyTree]:
    """Returns the `step` or `sigma` of each leaf of the inputs."""
    if isinstance(estimator, FiniteDifference):
        return for_each_leaf(estimator.step, tree, "step", repeat=True)
    return for_each_leaf(estimator.sigma, tree, "sigma", repeat=True)


def too_small(
    name: str, tree: PyTreeDef, index: int, x: np.ndarray, element: Sequence[int] = ()
) -> str:
    """Returns the message for a `step` or `sigma` so small that adding it changes nothing."""
    return (
        f"{name} is too small to change {leaf_name(tree, index)}{element or ''} in {x.dtype}; "
        "raise it, or enable x64. It may be an array, with a value for each element."
    )


def check_estimator(
    estimator: Gradient, tree: PyTreeDef, leaves: Sequence[jax.Array], wanted: Sequence[int]
) -> None:
    """Raises an error if the estimator does not fit the inputs' shapes, or needs too many calls."""
    scales = scales_of(estimator, tree)
    option = "step" if isinstance(estimator, FiniteDifference) else "sigma"
    for index in wanted:
        scale, shape, name = scales[index], leaves[index].shape, leaf_name(tree, index)
        if scale is None and option == "sigma":
            raise ValueError(f"sigma is None for {name}, which needs a gradient.")
        if scale is not None and not _broadcasts(scale, shape):
            raise ValueError(
                f"{option} must give one number for {name}, or an array that broadcasts to its "
                f"shape {shape}, but gives {scale!r}."
            )
    shapes = {leaf_name(tree, index): leaves[index].shape for index in wanted}
    rows = {shape[:1] for shape in shapes.values()}
    if estimator.independent and (len(rows) > 1 or () in rows):
        raise ValueError(
            "independent=True needs one row an example in every differentiated input, but their "
            f"shapes are {shapes}. Broadcast a shared parameter to the batch first."
        )
    if isinstance(estimator, FiniteDifference):
        first_axis = int(estimator.independent)
        calls = 1 + 2 * sum(math.prod(shape[first_axis:]) for shape in shapes.values())
        if calls > estimator.max_calls:
            shortcut = (
                "" if estimator.independent else "pass independent=True if no row affects another, "
            )
            raise ValueError(
                f"Finite differences over {shapes} need {calls:,} calls of the callback a step, "
                f"above max_calls={estimator.max_calls:,}. Use EvolutionStrategy, {shortcut}"
                f"or allow it with FiniteDifference(max_calls={calls})."
            )


def _broadcasts(scale: object, shape: tuple[int, ...]) -> bool:
    if not isinstance(scale, np.ndarray):
        return isinstance(scale, numbers.Real)
    sizes = zip(reversed(scale.shape), reversed(shape), strict=False)
    return scale.ndim <= len(shape) and all(size in (1, full) for size, full in sizes)
