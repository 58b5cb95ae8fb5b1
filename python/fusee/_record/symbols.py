"""Turns PyTorch's symbolic numbers into ours: integers into `Sym`, and floats into tensors of rank 0."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch.types import py_sym_types

from fusee import _native

Integer: TypeAlias = int | _native.Sym

# By the name of the expression's class.
_INTEGER_FOLDS = {"Add": operator.add, "Mul": operator.mul, "Min": _native.Sym.min, "Max": _native.Sym.max}
_INTEGER_DIVISIONS = {
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
}
_FLOAT_OPERATORS = {
    "Add": "aten::add.Tensor",
    "Mul": "aten::mul.Tensor",
    "FloatTrueDiv": "aten::div.Tensor",
    "IntTrueDiv": "aten::div.Tensor",
    "Pow": "aten::pow.Tensor_Tensor",
    "FloatPow": "aten::pow.Tensor_Tensor",
    "OpaqueUnaryFn_sqrt": "aten::sqrt",
}


class NeedsExample(Exception):
    """The graph can be recorded only for the sizes and places of one call's arguments.

    `addressed` is the position of an argument whose whole storage it needs, if that is the reason.
    """

    def __init__(self, addressed: int | None = None) -> None:
        self.addressed = addressed


def example_of(number: Any) -> Any:
    """The value of a number in the traced example. Asking adds no guard."""
    return number.node.hint if isinstance(number, py_sym_types) else number


class Symbols:
    def __init__(self, recording: _native.Recording) -> None:
        self._recording = recording
        self._integers: dict[sympy.Expr, _native.Sym] = {}
        self._examples: dict[sympy.Symbol, Any] = {}
        self._floats: dict[sympy.Symbol, _native.Tensor] = {}
        self._float_arguments: list[tuple[int, torch.SymFloat]] = []
        self._fixed: set[sympy.Symbol] = set()
        # The argument that gives each of the program's sizes.
        self.size_positions: list[int] = []

    def bind_integer(self, position: int, number: Any) -> None:
        symbol = number.node.expr
        if not symbol.is_Symbol or symbol in self._integers or number.node.hint is None:
            return
        lowest = number.node.shape_env.var_to_range[symbol].lower
        self._examples[symbol] = number.node.hint
        self._integers[symbol] = self._recording.add_size(int(lowest) if lowest.is_Integer else None, number.node.hint)
        self.size_positions.append(position)

    def number_of(self, symbol: sympy.Symbol) -> int:
        """Among the program's sizes."""
        return list(self._examples).index(symbol)

    def bind_float(self, position: int, number: torch.SymFloat, tensor: _native.Tensor) -> None:
        self._float_arguments.append((position, number))
        self._floats[number.node.expr] = tensor

    def integer(self, number: Any) -> Integer:
        if not isinstance(number, torch.SymInt):
            return number
        expression = number.node.expr
        if expression.is_Integer:
            return int(expression)
        try:
            return self._translate_integer(expression)
        except _native.NeedsNumber:
            return self.fix(number)

    def integers(self, numbers: Iterable[Any]) -> list[Integer]:
        return [number if type(number) is int else self.integer(number) for number in numbers]

    def real(self, number: torch.SymFloat) -> float | _native.Tensor:
        if number.node.expr.is_number:
            return self.fix(number)
        try:
            return self._translate_float(number.node.expr).as_number()
        except _native.NeedsNumber:
            return self.fix(number)

    def fix(self, number: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
        """The number's value in the example. Calls in which its symbols have other values will not fit the program."""
        self._fix_symbols(number.node.expr)
        return number.node.hint

    def assume(self, condition: Any) -> None:
        """Calls that break a condition which holds in the example will not fit the program."""
        try:
            self._recording.assume_at_most(0, self._margin(condition))
        except _native.NeedsNumber:
            self._fix_symbols(condition)

    def assume_ranges(self, ranges: dict[sympy.Symbol, Any]) -> None:
        for symbol in self._examples:
            if ranges[symbol].lower.is_Integer:
                self._recording.assume_at_most(int(ranges[symbol].lower), self._integers[symbol])
            if ranges[symbol].upper.is_Integer:
                self._recording.assume_at_most(self._integers[symbol], int(ranges[symbol].upper))

    def fixed_floats(self, guards: Sequence[Any]) -> list[tuple[int, float]]:
        """The position and value of each float argument that this class fixed, or that PyTorch did in `guards`."""
        fixed = self._fixed.union(*(guard.expr.free_symbols for guard in guards if isinstance(guard.expr, sympy.Eq)))
        return [
            (position, example_of(number))
            for position, number in self._float_arguments
            if not number.node.expr.is_Symbol or number.node.expr in fixed
        ]

    def _fix_symbols(self, expression: sympy.Basic) -> None:
        for symbol in expression.free_symbols:
            if symbol in self._floats:
                self._fixed.add(symbol)
            else:
                size, example = self._translate_integer(symbol), self._examples[symbol]
                self._recording.assume_at_most(size, example)
                self._recording.assume_at_most(example, size)

    def _margin(self, condition: Any) -> _native.Sym:
        """An integer that is negative exactly where the condition is false."""
        if isinstance(condition, sympy.And | sympy.Or):
            fold = _native.Sym.min if isinstance(condition, sympy.And) else _native.Sym.max
            return functools.reduce(fold, map(self._margin, condition.args))
        if isinstance(condition, sympy.Not | sympy.Ne):
            return _native.Sym(-1) - self._margin(sympy.Not(condition))
        if not isinstance(condition, sympy.Rel):
            raise _native.NeedsNumber(f"{condition} is not a comparison of sizes")
        left, right = map(self._translate_integer, condition.args)
        if isinstance(condition, sympy.Eq):
            return (left - right).min(right - left)
        gap = right - left if isinstance(condition, sympy.Le | sympy.Lt) else left - right
        return gap - 1 if isinstance(condition, sympy.Lt | sympy.Gt) else gap

    def _translate_integer(self, expression: sympy.Expr) -> _native.Sym:
        if expression not in self._integers:
            self._integers[expression] = self._build_integer(expression)
        return self._integers[expression]

    def _build_integer(self, expression: sympy.Expr) -> _native.Sym:
        if expression.is_Integer:
            return _native.Sym(int(expression))
        if expression.is_Symbol and expression not in self._floats:
            raise NeedsExample
        kind = type(expression).__name__
        if kind in _INTEGER_FOLDS:
            return functools.reduce(_INTEGER_FOLDS[kind], map(self._translate_integer, expression.args))
        if kind in _INTEGER_DIVISIONS:
            dividend, divisor = map(self._translate_integer, expression.args)
            if self._recording.assume_at_most(1, divisor):
                return _INTEGER_DIVISIONS[kind](dividend, divisor)
        if kind in ("Pow", "PowByNatural") and expression.args[1].is_Integer and expression.args[1] > 0:
            return functools.reduce(
                operator.mul, [self._translate_integer(expression.args[0])] * int(expression.args[1])
            )
        raise _native.NeedsNumber(f"{expression} is not arithmetic on sizes")

    def _translate_float(self, expression: sympy.Expr) -> _native.Tensor:
        if expression in self._floats:
            return self._floats[expression]
        kind = type(expression).__name__
        if kind == "ToFloat":
            return self._translate_float(expression.args[0])
        if expression.is_Number or expression.is_integer:
            value = float(expression) if expression.is_Number else self._translate_integer(expression)
            return self._call("aten::scalar_tensor", value, dtype=_native.DType.f64)
        if kind not in _FLOAT_OPERATORS:
            raise _native.NeedsNumber(f"{expression} is not arithmetic on floats")
        call = functools.partial(self._call, _FLOAT_OPERATORS[kind])
        operands = [self._translate_float(operand) for operand in expression.args]
        return call(*operands) if len(operands) == 1 else functools.reduce(call, operands)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> _native.Tensor:
        return self._recording.call(_native.find_operator(name), list(args), kwargs)[0]
