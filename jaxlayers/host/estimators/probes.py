"""Makes an estimator's probes, which are calls of the callback on moved inputs.

Probes run in turn, on an executor, or in one vectorized call. Whichever way they run, the estimator
gets each result as a float64 table `[row, value]`. With `independent=True` each example has a row
of its own result values, and otherwise one row holds all the values.
For example, a layer that returns arrays of shapes `[32, 3]` and `[32]` gives a table of `[32, 4]`
with `independent=True` and of `[1, 128]` without.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from jaxlayers.host.callback import STATE_LOCK, Callback, invoke
from jaxlayers.host.estimators.options import Gradient
from jaxlayers.host.runtime.transport import HostContext
from jaxlayers.host.trees import PyTree

# A reader checks what a callback returned, and picks the arrays to differentiate. Its second
# argument is the shape of the leading axis of probes: `(count,)` in a vectorized call, else `()`.
# A reader must pickle, because it is sent to an executor's processes.
Reader = Callable[[PyTree, tuple[int, ...]], Sequence[np.ndarray]]

# To bound memory, probes are made in batches whose inputs, or results, hold about this many
# numbers.
_BATCH_SIZE = 2**23


def tabulate(arrays: Sequence[np.ndarray], lead: tuple[int, ...], rows: int | None) -> np.ndarray:
    """Flattens the arrays of a callback's result into one float64 array of `[*lead, rows, values]`.

    `lead` is the shape of a vectorized call's axis of probes, or `()`. `rows` is the number of
    independent examples, or None to put all values in a single row.
    """
    for array in arrays:
        shape = array.shape[len(lead) :]
        if rows is not None and shape[:1] != (rows,):
            raise ValueError(
                f"independent=True needs a loss for each of the {rows} rows, but the callback's "
                f"loss has shape {shape}. Return the per-example losses, not their sum."
            )
    flat = [array.reshape(*lead, rows or 1, -1) for array in arrays]
    table = np.concatenate(flat, axis=-1, dtype=np.float64)
    # An empty loss array sums to 0, so it is represented by a single zero in each row.
    return table if table.size else np.zeros((*lead, rows or 1, 1))


def difference(low: np.ndarray, high: np.ndarray, *, is_loss: bool) -> np.ndarray:
    """Returns `high - low`, the change of the callback's result between two probes.

    For a layer's output (`is_loss=False`), equal infinities such as masked logits give 0, not NaN.
    """
    with np.errstate(invalid="ignore"):
        return high - low if is_loss else np.where(high == low, 0, high - low)


@dataclasses.dataclass(frozen=True)
class _Task:
    """Calls the callback once, and flattens its result to float64 values with `tabulate`.

    A task can be pickled, so that it can be sent to an executor's processes.
    """

    function: Callable[..., PyTree]
    read: Reader
    lead: tuple[int, ...]
    rows: int | None
    summed: bool
    tolerant: bool

    def __call__(
        self, inputs: Sequence[PyTree], keywords: Mapping[str, object]
    ) -> np.ndarray | Exception:
        try:
            with np.errstate(all="ignore") if self.tolerant else contextlib.nullcontext():
                returned = invoke(self.function, inputs, keywords)
        except Exception as error:
            if self.tolerant:
                return error
            raise
        table = tabulate(self.read(returned, self.lead), self.lead, self.rows)
        if not self.summed:
            return table
        with np.errstate(invalid="ignore"):
            return table.sum(-1, keepdims=True)


@dataclasses.dataclass
class Probes:
    """Calls the callback at points near the real inputs, and returns the results in one array.

    Attributes:
        callback: The user's function and state.
        estimator: The options that say how probes run.
        leaves: The leaves of the real inputs.
        wanted: The indices of the leaves to differentiate. None of these leaves is empty.
        read: Checks what the callback returned, and picks the arrays to differentiate.
        is_loss: Whether the result is a loss, so that only the sum of its values matters.
        width: The number of result values for each independent example, or None until it is known.
        error: The first exception that a probe raised and that was replaced by a result of NaN.
    """

    callback: Callback
    estimator: Gradient
    leaves: Sequence[np.ndarray]
    wanted: Sequence[int]
    read: Reader
    is_loss: bool
    width: int | None = None
    error: Exception | None = None

    @property
    def rows(self) -> int:
        """The number of examples in the batch if `independent=True`, and otherwise 1."""
        return len(self.leaves[self.wanted[0]]) if self.estimator.independent else 1

    def pairs_at_once(self, moved: int, times: int = 1) -> int:
        """Returns how many input elements or random samples to probe at once, to bound memory.

        Finite differences move one input element at a time, and the evolution strategy moves the
        inputs by one random sample at a time. Each such move takes `times` pairs of probes, and
        each probe stores `moved` input values. The answer is 1 until the size of the callback's
        result is known.
        """
        if self.width is None:
            return 1
        return max(1, _BATCH_SIZE // (2 * times * max(moved, self.rows * self.width)))

    def __call__(
        self,
        moved: Mapping[int, np.ndarray],
        count: int,
        *,
        tolerant: bool = False,
        summed: bool = False,
    ) -> np.ndarray:
        """Makes `count` probes, and returns their results as `[probe, row, value]`.

        With `independent=True` each example has a row of its own result values. Otherwise one row
        holds all the values.

        Args:
            moved: The perturbed input leaves, keyed by index, each with a leading axis of probes.
            count: The length of that axis.
            tolerant: Whether a probe that raises an exception gives a table of NaN instead.
            summed: Whether to sum each row's values into one.
        """
        rows = self.rows if self.estimator.independent else None
        task = functools.partial(
            _Task, self.callback.function, self.read, rows=rows, summed=summed, tolerant=tolerant
        )
        if not self.estimator.vectorized:
            results = self._run(task(()), (self._point(moved, i) for i in range(count)))
            return self._stack(results)
        # The probes are split into vectorized calls of `size` probes each, to bound memory. Inputs
        # that are not perturbed are only broadcast, but they count toward that bound, because the
        # callback's arithmetic expands them into full arrays.
        size = max(1, _BATCH_SIZE // sum(leaf.size for leaf in self.leaves))
        parts = []
        for start in range(0, count, size):
            length = min(size, count - start)
            whole = [
                moved[i][start : start + size]
                if i in moved
                else np.broadcast_to(x, (length, *x.shape))
                for i, x in enumerate(self.leaves)
            ]
            parts.append(self._run_vectorized(task, whole, length))
        if len(parts) == 1 and isinstance(parts[0], np.ndarray) and parts[0].shape[2] == self.width:
            return parts[0]
        return self._stack([result for part in parts for result in part])

    def _run_vectorized(
        self, task: Callable[[tuple[int, ...]], _Task], whole: Sequence[np.ndarray], count: int
    ) -> np.ndarray | list[np.ndarray | Exception]:
        (result,) = self._run(task((count,)), [whole])
        if not isinstance(result, Exception):
            return result
        # The vectorized call failed. The probes are repeated one by one to find which of them fail.
        each = self._run(task((1,)), ([x[i : i + 1] for x in whole] for i in range(count)))
        return [x if isinstance(x, Exception) else x[0] for x in each]

    def _point(self, moved: Mapping[int, np.ndarray], probe: int) -> list[np.ndarray]:
        return [moved[i][probe, ...] if i in moved else x for i, x in enumerate(self.leaves)]

    def _run(
        self, task: _Task, points: Iterable[Sequence[np.ndarray]]
    ) -> list[np.ndarray | Exception]:
        calls = ((self.callback.inputs(point), self._keywords()) for point in points)
        if self.estimator.executor is None:
            return [task(*call) for call in calls]
        run = functools.partial(HostContext.current().run, task)
        futures = [self.estimator.executor.submit(run, *call) for call in calls]
        try:
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def _keywords(self) -> dict[str, object]:
        state, replace = self.callback.state, self.estimator.probe_state
        return {} if state is None else {"user_state": state if replace is None else replace(state)}

    def _stack(self, results: Sequence[np.ndarray | Exception]) -> np.ndarray:
        if self.width is None:
            self.width = next((x.shape[1] for x in results if isinstance(x, np.ndarray)), None)
        tables = np.zeros((len(results), self.rows, self.width or 1))
        for table, result in zip(tables, results, strict=True):
            if isinstance(result, Exception):
                self.error = self.error or result
                table[...] = np.nan
            elif result.shape == table.shape:
                table[...] = result
            else:
                # This probe returned a loss array of another length than the first probe's, so its
                # values do not fit in `table`. Only a loss's sum matters, so the sum is stored in
                # the first column, and the other columns stay 0.
                table[:, 0] = result.sum(-1)
        return tables


def holding_state(callback: Callback) -> contextlib.AbstractContextManager[object]:
    """Returns a context that locks `user_state`, if the callback has one.

    An estimator holds the lock across its probes and the call on the unperturbed inputs, so that no
    other thread changes the state in between.
    """
    return contextlib.nullcontext() if callback.state is None else STATE_LOCK
