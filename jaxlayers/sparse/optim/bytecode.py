"""Compiles an optimizer's arithmetic on rows for the kernel in `csrc/update.cc`.

In one pass, that kernel sums a gradient's rows, reads the same rows of the table and the state,
computes new rows and writes them back, while it prefetches the next rows. It supports float32 and
the operations that most optimizers are made of. Any other optimizer runs as an XLA loop over chunks
of rows (`writing.py`).

The kernel is a small register machine. A register holds either a scalar or several rows. The rows
are narrow (one value each) or wide (all the table's columns). SGD with a learning rate of 0.1
compiles to the following, where `emit` outputs the update:

    a = gradient;  b = mul a -0.1;  c = load table;  d = add c b;  emit b;  store table d
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxlayers.sparse.jaxprs import Atom, type_of
from jaxlayers.sparse.optim.split_jaxpr import RowFunction

# The operations of the C++ kernel. An operation's index is its opcode, so the order must match the
# enum `Operation` in csrc/update.h.
_OPERATIONS = (
    *("gradient", "load", "store", "emit", "spread", "row_sum", "select_n"),
    *("add", "sub", "mul", "div", "max", "min", "lt", "le", "eq", "ne", "abs", "sign", "sqrt"),
)
_ARITHMETIC = _OPERATIONS[_OPERATIONS.index("select_n") :]
_MIRRORED = {"gt": "lt", "ge": "le"}
# These primitives change no value, so they compile to no instruction. Even a reshape needs none,
# because a register of the C++ kernel has no shape.
_SAME_VALUES = {"broadcast_in_dim", "copy", "pvary", "reshape", "squeeze", "stop_gradient"}
_SCALAR, _NARROW, _WIDE = range(3)


class Fused(NamedTuple):
    """An optimizer's arithmetic on rows, compiled for the kernel in `csrc/update.cc`.

    Attributes:
        code: Six integers for each instruction: the opcode, whether the result has all the table's
            columns (or else one number a row), the result's register, and the registers of three
            operands.
        scalars: The values, such as the learning rate, with which the first registers are filled.
    """

    code: tuple[int, ...]
    scalars: tuple[Atom | float, ...]


class _Value(NamedTuple):
    number: int
    kind: int


class _UnsupportedError(Exception):
    pass


def fuse(function: RowFunction, has_param: bool) -> Fused | None:
    """Compiles an optimizer's work on each row to instructions for `csrc/update.cc`.

    Returns None if that kernel lacks one of the operations or dtypes.

    The first output of `function` is the update, and its other outputs are the new rows of the
    state. With `has_param`, the last input of `function` is the parameter, and the compiled code
    also adds the update to the parameter.
    """
    eqns = [eqn for eqn, _ in function.eqns]
    # The C++ kernel cannot run an equation that has no operands, such as `iota`. Nor can it run a
    # reshape that splits or merges rows, since the kernel computes each table row separately.
    if any(not eqn.invars or type_of(eqn.outvars[0]).shape[0] != function.length for eqn in eqns):
        return None
    try:
        return _Compiler(function.inputs).compile(eqns, function.outputs, has_param)
    except _UnsupportedError:
        return None


def storing_only(code: Sequence[int], arrays: Sequence[int]) -> list[int]:
    """Returns `code` with its "store" instructions removed, except those that write `arrays`.

    A "store" instruction writes rows back to the table or to an array of the optimizer's state,
    which it names by index. `arrays` lists the indices of those that are to be written.
    """
    store, steps = _OPERATIONS.index("store"), np.reshape(code, (-1, 6))
    return steps[(steps[:, 0] != store) | np.isin(steps[:, 2], arrays)].ravel().tolist()


def _width(atom: Atom) -> int:
    return math.prod(type_of(atom).shape[1:])


class _Compiler:
    def __init__(self, inputs: Sequence[Var]) -> None:
        self.inputs, self.width = inputs, _width(inputs[0])
        self.scalars: list[Atom | float] = [1.0]
        self.one = _Value(0, _SCALAR)
        # The instructions so far, before registers are assigned. Each holds the operation's name,
        # its result, its operands and, for a load or a store, the index of the array it accesses.
        # That array is the table or a part of the optimizer's state.
        self.steps: list[tuple[str, _Value, Sequence[_Value], int]] = []
        self.values: dict[Var, _Value] = {}

    def compile(self, eqns: Sequence[JaxprEqn], outputs: Sequence[Atom], has_param: bool) -> Fused:
        self.values[self.inputs[0]] = self._step("gradient", kind=_WIDE)
        for eqn in eqns:
            self._kind(eqn.outvars[0])
            self.values[eqn.outvars[0]] = self._equation(eqn)
        change, *rows = map(self._read, outputs)
        if has_param:
            rows.append(self._map("add", self._read(self.inputs[-1]), change))
        self._step("emit", self._as(_WIDE, change), kind=_WIDE)
        for array, (var, new) in enumerate(zip(self.inputs[1:], rows, strict=True)):
            self._step("store", self._as(self._kind(var), new), kind=_WIDE, array=array)
        return Fused(self._assemble(), tuple(self.scalars))

    def _equation(self, eqn: JaxprEqn) -> _Value:
        name, operands = eqn.primitive.name, list(map(self._read, eqn.invars))
        first, result = operands[0], eqn.outvars[0]
        to_float = name == "convert_element_type" and type_of(result).dtype == np.float32
        power = eqn.params["y"] if name == "integer_pow" else None
        if name in _SAME_VALUES or to_float or power == 1:
            return first
        if name == "reduce_sum":
            if _width(result) == _width(eqn.invars[0]):
                return first
            return self._step("row_sum", self._as(_WIDE, first), kind=_NARROW)
        if name == "square" or power == 2:
            return self._map("mul", first, first)
        if name == "neg":
            return self._map("mul", first, self._scalar(-1.0))
        if name == "rsqrt":
            return self._map("div", self.one, self._map("sqrt", first))
        if name in _MIRRORED:
            return self._map(_MIRRORED[name], *reversed(operands))
        if name in _ARITHMETIC and len(operands) <= 3:
            return self._map(name, *operands)
        raise _UnsupportedError

    def _kind(self, atom: Atom) -> int:
        if type_of(atom).dtype not in (np.float32, np.bool_) or _width(atom) not in (1, self.width):
            raise _UnsupportedError
        return _WIDE if _width(atom) == self.width else _NARROW

    def _read(self, atom: Atom) -> _Value:
        if isinstance(atom, Var) and atom in self.values:
            return self.values[atom]
        kind = self._kind(atom)
        if isinstance(atom, Var) and atom in self.inputs:
            self.values[atom] = self._step("load", kind=kind, array=self.inputs.index(atom) - 1)
            return self.values[atom]
        if type_of(atom).size != 1:
            raise _UnsupportedError
        return self._scalar(atom)

    def _scalar(self, value: Atom | float) -> _Value:
        self.scalars.append(value)
        return _Value(len(self.scalars) - 1, _SCALAR)

    def _as(self, kind: int, value: _Value) -> _Value:
        """Broadcasts `value` to `kind`: `_NARROW` (one number a row) or `_WIDE` (all columns)."""
        if value.kind == _SCALAR:
            return self._step("mul", value, self.one, kind=kind)
        return value if value.kind == kind else self._step("spread", value, kind=kind)

    def _map(self, operation: str, *operands: _Value) -> _Value:
        kind = max(_NARROW, *(x.kind for x in operands))
        matched = (x if x.kind == _SCALAR else self._as(kind, x) for x in operands)
        return self._step(operation, *matched, kind=kind)

    def _step(self, operation: str, *operands: _Value, kind: int, array: int = 0) -> _Value:
        result = _Value(len(self.steps), kind)
        self.steps.append((operation, result, operands, array))
        return result

    def _assemble(self) -> tuple[int, ...]:
        """Assigns a register to each value, and encodes the instructions for `csrc/update.cc`.

        Each instruction becomes six integers, which `Fused.code` describes. A register is reused
        after the last instruction that reads its value.
        """
        last_use = {x: result for _, result, operands, _ in self.steps for x in operands}
        registers = {_Value(number, _SCALAR): number for number in range(len(self.scalars))}
        free = list(reversed(range(len(self.scalars), len(self.scalars) + len(self.steps))))
        code: list[int] = []
        for operation, result, operands, array in self.steps:
            registers[result] = free.pop()
            target = array if operation == "store" else registers[result]
            sources = [array] if operation == "load" else [registers[x] for x in operands]
            code += [_OPERATIONS.index(operation), int(result.kind == _WIDE), target]
            code += [*sources, 0, 0, 0][:3]
            done = {x for x in (*operands, result) if last_use.get(x, result) == result}
            free += sorted(registers[x] for x in done if x.kind != _SCALAR)
        return tuple(code)
