"""Hands PyTorch's symbolic numbers to src/ops/numbers, which makes integers `Sym`s, and floats tensors of rank 0."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch.types import py_sym_types

from fusee import _native
from fusee._record.folded_floats import folded_floats

Integer: TypeAlias = int | _native.Sym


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
        self._numbers: dict[sympy.Basic, _native.Number] = {}
        self._integers: dict[sympy.Expr, _native.Sym] = {}
        self._folded: set[sympy.Expr] = set()
        self._examples: dict[sympy.Symbol, Any] = {}
        self._sizes: list[torch.SymInt] = []
        self._floats: set[sympy.Symbol] = set()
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
        self._numbers[symbol] = _native.Number(self._integers[symbol])
        self._folded = folded_floats(number.node.shape_env)
        self._sizes.append(number)
        self.size_positions.append(position)

    def number_of(self, size: Any) -> int | None:
        """Among the program's sizes, if it is one of them."""
        symbol = size.node.expr if isinstance(size, torch.SymInt) else None
        return list(self._examples).index(symbol) if symbol in self._examples else None

    def replaced_sizes(self) -> dict[int, Integer]:
        """By their numbers, the sizes that PyTorch has found since to be constant, or to follow from others."""
        pairs = enumerate(zip(self._examples, self._sizes, strict=True))
        return {number: self.integer(size) for number, (symbol, size) in pairs if size.node.expr != symbol}

    def bind_float(self, position: int, number: torch.SymFloat, tensor: _native.Tensor) -> None:
        self._float_arguments.append((position, number))
        self._floats.add(number.node.expr)
        self._numbers[number.node.expr] = _native.number_in(self._recording, tensor)

    def bind_number(self, symbol: sympy.Symbol, value: _native.Number) -> None:
        """For a symbol that stands for a number from data."""
        self._numbers[symbol] = value

    def unknown_in(self, number: Any) -> list[sympy.Symbol]:
        """The symbols of a number or an expression that have no value yet."""
        expression = number.node.expr if isinstance(number, py_sym_types) else number
        return [symbol for symbol in getattr(expression, "free_symbols", ()) if symbol not in self._numbers]

    @contextlib.contextmanager
    def forgetting(self) -> Iterator[None]:
        """What is bound or worked out meanwhile is dropped at the end."""
        before = self._numbers.copy(), self._integers.copy()
        yield
        self._numbers, self._integers = before

    def number(self, number: Any) -> _native.Number:
        """From one of Python's, PyTorch's or SymPy's."""
        return self._exactly(number.node.expr if isinstance(number, py_sym_types) else sympy.sympify(number))

    def integer(self, number: Any) -> Integer:
        if not isinstance(number, torch.SymInt):
            return number
        expression = number.node.expr
        if expression.is_Integer:
            return int(expression)
        try:
            if expression not in self._integers:
                self._integers[expression] = self._exactly(expression).integer()
            return self._integers[expression]
        except _native.Unsupported:
            return self.fix(number)

    def integers(self, numbers: Iterable[Any]) -> list[Integer]:
        return [number if type(number) is int else self.integer(number) for number in numbers]

    def real(self, number: torch.SymFloat | torch.SymBool) -> float | _native.Tensor:
        if number.node.expr.is_number:
            return self.fix(number)
        try:
            return _native.tensor_of(self._recording, self._number(number.node.expr))
        except _native.Unsupported:
            return self.fix(number)

    def fix(self, number: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
        """The number's value in the example. Calls in which its symbols have other values will not fit the program."""
        if number.node.hint is None:
            raise _native.Unsupported("it needs a fixed number, but gets one that depends on data")
        self._fix_symbols(number.node.expr)
        return number.node.hint

    def assume(self, condition: Any) -> None:
        """Calls that break a condition which holds in the example will not fit the program."""
        try:
            self._recording.assume_at_most(0, self._exactly(condition).margin())
        except _native.Unsupported:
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
                size, example = self._number(symbol).integer(), self._examples[symbol]
                self._recording.assume_at_most(size, example)
                self._recording.assume_at_most(example, size)

    def _exactly(self, expression: sympy.Basic) -> _native.Number:
        """For a size or a condition, which the last bit of a float can change."""
        if self._folded and expression.has(*self._folded):
            raise _native.Unsupported(f"SymPy has reordered the floats in {expression}")
        return self._number(expression)

    def _number(self, expression: sympy.Basic) -> _native.Number:
        if expression in self._numbers:
            return self._numbers[expression]
        if expression.is_Symbol:
            raise NeedsExample
        if expression.is_Number:
            return _native.Number(_native.Sym(int(expression)) if expression.is_Integer else float(expression))
        name, parts = type(expression).__name__, expression.args
        if expression in (sympy.true, sympy.false):
            name, parts = "eq", (sympy.Integer(bool(expression)), sympy.Integer(1))
        elif name == "Piecewise":
            name, parts = "sym_ite", (parts[0].cond, parts[0].expr, sympy.Piecewise(*parts[1:]))
        self._numbers[expression] = _native.calculate(self._recording, name, [*map(self._number, parts)])
        return self._numbers[expression]
