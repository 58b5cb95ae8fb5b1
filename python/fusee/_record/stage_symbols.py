"""Gives the arguments of a stage symbolic sizes.

Dynamo's examples only suggest which numbers vary, and how they hang together: each call checks what was assumed.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, statically_known_true
from torch.utils._sympy.numbers import int_oo

# The example of an integer of which only its sign is known.
ANY_SIZE = object()


class Place(NamedTuple):
    """One integer among a stage's arguments: an argument itself, or a size or a stride of one."""

    position: int
    dim: int | None = None
    is_stride: bool = False

    def of(self, arguments: Sequence[Any]) -> Any:
        argument = arguments[self.position]
        if self.dim is None:
            return argument
        return argument.stride(self.dim) if self.is_stride else argument.size(self.dim)


class Layout(NamedTuple):
    """As much of a tensor as a fake needs."""

    shape: list[Any]
    strides: list[Any]

    def stride(self) -> list[Any]:
        return self.strides


class StageSymbols:
    """With `is_general`, what would make the example a special case is replaced: sizes of 0 and 1, and NaN."""

    def __init__(self, arguments: Sequence[Any], suggestions: Sequence[Any], is_general: bool) -> None:
        self.shape_env = ShapeEnv(
            specialize_zero_one=False,
            duck_shape=False,
            allow_scalar_outputs=False,
            allow_dynamic_output_shape_ops=False,
        )
        self._arguments = arguments
        self._is_general = is_general
        # By the expression of Dynamo's that each stands for: ours, and its value in this call.
        self._ours: dict[sympy.Expr, sympy.Expr] = {}
        self._values: dict[sympy.Expr, sympy.Expr] = {}
        self._hints: dict[sympy.Expr, sympy.Expr] = {}
        self.sources: list[tuple[Place, torch.SymInt]] = []

        places = {
            place: suggested
            for position, (argument, suggestion) in enumerate(zip(arguments, suggestions, strict=True))
            for place, suggested in _places(position, argument, suggestion)
        }
        sizes = {_expression(suggested) for place, suggested in places.items() if place.dim is not None}
        found = {
            place: self._integer(place, places[place], _expression(places[place]) in sizes)
            for place in sorted(places, key=lambda place: (place.is_stride, _complexity(places[place])))
        }
        self.examples = [self._example(position, found) for position in range(len(arguments))]

    def _example(self, position: int, found: dict[Place, Any]) -> Any:
        argument = self._arguments[position]
        if isinstance(argument, torch.Tensor):
            dims = range(argument.dim())
            return Layout([found[Place(position, d)] for d in dims], [found[Place(position, d, True)] for d in dims])
        if isinstance(argument, float):
            hint = argument if math.isfinite(argument) else 0.5
            return self.shape_env.create_symfloatnode(self._symbol(hint), hint=hint)
        return found.get(Place(position), argument)

    def _integer(self, place: Place, suggested: Any, is_size: bool) -> Any:
        value, theirs = place.of(self._arguments), _expression(suggested)
        if theirs is not None and (theirs.xreplace(self._values) == value or self._is_unused(place, theirs)):
            ours = theirs.xreplace(self._ours)
            if ours.is_Integer:
                return int(ours)
            return self.shape_env.create_symintnode(ours, hint=int(ours.xreplace(self._hints)))
        if self._is_general or value != 0:
            is_size = is_size or place.dim is not None or suggested is ANY_SIZE or _is_known_size(suggested)
            number = self._new_integer(place, value, is_size and value >= 0)
        else:  # Operators have ways of their own for tensors that are known to be empty.
            number = 0
        if theirs is not None and not theirs.is_number and theirs not in self._ours:
            self._ours[theirs], self._values[theirs] = _expression(number), sympy.Integer(value)
        return number

    def _is_unused(self, place: Place, theirs: sympy.Expr) -> bool:
        """Whether this call leaves the stride open, and the suggestion for it can be taken."""
        tensor = self._arguments[place.position]
        is_open = place.is_stride and (tensor.numel() == 0 or tensor.size(place.dim) == 1)
        return is_open and theirs.xreplace(self._values).is_Integer

    def _new_integer(self, place: Place, value: int, is_size: bool) -> Any:
        hint = 2 if self._is_general and value in (0, 1) else value
        symbol = self._symbol(hint)
        if is_size:
            self.shape_env.constrain_symbol_range(symbol, 0, int_oo)
        self._hints[symbol] = sympy.Integer(hint)
        number: Any = self.shape_env.create_symintnode(symbol, hint=hint)
        self.sources.append((place, number))
        return number

    def _symbol(self, hint: float) -> Any:
        source = ConstantSource(f"number{len(self.shape_env.var_to_range)}")
        return self.shape_env.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC)


def _places(position: int, argument: Any, suggestion: Any) -> list[tuple[Place, Any]]:
    if type(argument) is int:
        return [(Place(position), suggestion)]
    if not isinstance(argument, torch.Tensor):
        return []
    rank = argument.dim()
    is_like = isinstance(suggestion, torch.Tensor) and suggestion.dim() == rank
    numbers = [*suggestion.shape, *suggestion.stride()] if is_like else [None] * (2 * rank)
    return [(Place(position, index % rank, index >= rank), number) for index, number in enumerate(numbers)]


def _expression(number: Any) -> Any:
    if isinstance(number, torch.SymInt):
        return number.node.expr
    return sympy.Integer(number) if type(number) is int else None


def _complexity(number: Any) -> int:
    """Symbols are found before what is made of them."""
    return len(list(sympy.preorder_traversal(number.node.expr))) if isinstance(number, torch.SymInt) else 0


def _is_known_size(number: Any) -> bool:
    return isinstance(number, torch.SymInt) and statically_known_true(number >= 0)
