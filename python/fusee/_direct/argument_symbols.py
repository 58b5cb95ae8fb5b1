"""Gives a call's dynamic sizes their symbols, and later turns what the trace assumed of them into a native check."""

from collections.abc import Hashable
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic

from fusee import _native
from fusee._aten.fake_results import FakeResults, unbounded_meta
from fusee._core.internals import FakeTensorMode
from fusee._core.internals.dynamo import ConstantSource
from fusee._core.internals.symbolic import PythonPrinter, UnlocatedShapeEnv, int_oo
from fusee._direct.arguments import Leaf, Ones
from fusee._direct.formula import FROM_DATA, Formula
from fusee._record.folded_floats import folded_floats


class ArgumentSymbols:
    def __init__(self, leaves: list[Leaf], ones: Ones) -> None:
        self._shape_env = UnlocatedShapeEnv(specialize_zero_one=False, duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self._shape_env)
        self._ones = ones
        self._recording = _native.Recording(_native.DType.f32)
        self._symbols = _native.Symbols(self._recording, folded_floats)
        self._labelled: dict[Hashable, tuple[Any, Leaf, int]] = {}
        self._printer = _Printer()
        self._formulas: dict[sympy.Expr, Formula] = {}
        self.sizes: list[Any] = []
        # What each is in this call.
        self.values: list[int] = []
        # As `_native.Matcher` takes them.
        self.places: list[int] = []
        self.expected: list[Any] = []
        # The first dynamic size of a tensor, which `compile_sizes` and `capture_sizes` are about, among the numbers.
        self.batch: Any = None
        self.examples = [self._example(leaf) for leaf in leaves]
        FakeResults.shared_by(self.mode, self.sizes)

    def flat(self) -> list[Any]:
        """The sizes, and then a meta tensor for each of the call's tensors."""
        return [*self.sizes, *(x for x in self.examples if isinstance(x, torch.Tensor))]

    def leaves(self) -> Formula:
        """Gives the arguments' leaves from a list that begins as `flat` does."""
        places = {id(x): f"s[{place}]" for place, x in enumerate(self.flat())}
        return Formula(f"[{', '.join(places.get(id(x)) or str(x) for x in self.examples)}]")

    def formula(self, number: Any) -> Formula:
        """Call it once the trace is over, when it is known which sizes are equal."""
        expression = number.node.expr
        if expression not in self._formulas:
            is_of_sizes = self._is_of_sizes(expression)
            self._formulas[expression] = Formula(self._printer.doprint(expression)) if is_of_sizes else FROM_DATA
        return self._formulas[expression]

    def _is_of_sizes(self, expression: sympy.Basic) -> bool:
        return self._printer.names.keys() >= expression.free_symbols

    def batch_dims(self) -> list[tuple[int, int]]:
        """For each size that has turned out to be the batch: the number of its leaf, and its dimension."""
        if not isinstance(self.batch, torch.SymInt) or self.batch.node.expr.is_Integer:
            return []
        return [
            (number, dim)
            for number, example in enumerate(self.examples)
            for dim, size in enumerate(example.shape if isinstance(example, torch.Tensor) else [example])
            if isinstance(size, torch.SymInt) and size.node.expr == self.batch.node.expr
        ]

    def margins(self) -> list[_native.Sym]:
        asserted = [check.expr for checks in self._shape_env.deferred_runtime_asserts.values() for check in checks]
        # The program itself checks what is assumed of numbers from data.
        for condition in filter(self._is_of_sizes, [guard.expr for guard in self._shape_env.guards] + asserted):
            self._symbols.assume(condition)
        self._symbols.assume_ranges(self._shape_env.var_to_range)
        return _native.margins_of(self._recording)

    def _example(self, leaf: Leaf) -> Any:
        first = len(self.expected)
        sizes = [self._size(leaf, dim, first + dim) for dim in range(len(leaf.sizes))]
        self.expected += self._symbols.integers(sizes)
        if isinstance(leaf.value, int):
            return sizes[0]
        if self.batch is None and leaf.dynamic:
            self.batch = sizes[min(leaf.dynamic)]
        strides: dict[int, Any] = {}

        def stride(dim: int) -> Any:
            known = leaf.strides[dim]
            if dim not in strides and known is None:
                # Results are laid out in the order of the strides, so PyTorch has to be able to prove that.
                own = leaf.value.stride(dim)
                others = [stride(other) for other, x in enumerate(leaf.value.stride()) if x < own]
                lowest = 1 + max([1, *(x for x in others if type(x) is int)])
                strides[dim] = self._symbol(own, first + len(sizes) + dim, lowest)
            elif dim not in strides:
                strides[dim] = (
                    known
                    if isinstance(known, int)
                    else stride(known[0]) * (sizes[known[0]] if leaf.sizes[known[0]] else 1)
                )
            return strides[dim]

        in_order = [stride(dim) for dim in range(len(sizes))]
        self.expected += self._symbols.integers(in_order)
        return unbounded_meta(sizes, in_order, 0, leaf.value.dtype)

    def _size(self, leaf: Leaf, dim: int, place: int) -> Any:
        value, label = leaf.sizes[dim], leaf.dynamic.get(dim)
        if label in self._labelled:
            size, other, known = self._labelled[label]
            if value != known:
                raise ValueError(f"fusee: the size {label!r} is {known} in {other.name}, but {value} in {leaf.name}.")
            return size
        is_fixed = dim not in leaf.dynamic or value < (1 if self._ones is Ones.STAND_IN else 2)
        size = value if is_fixed else self._symbol(value, place, 2 if self._ones is Ones.APART else 1)
        if label is not None:
            self._labelled[label] = size, leaf, value
        return size

    def _symbol(self, value: int, place: int, lowest: int) -> Any:
        hint, source = max(value, 2), ConstantSource(f"size{len(self.sizes)}")
        symbol = self._shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
        self._shape_env.constrain_symbol_range(symbol, lowest, int_oo)
        number = self._shape_env.create_symintnode(symbol, hint=hint)
        self._printer.names[symbol] = f"s[{len(self.sizes)}]"
        self._symbols.bind_integer(len(self.sizes), number)
        self.sizes.append(number)
        self.values.append(value)
        self.places.append(place)
        return number


class _Printer(PythonPrinter):
    def __init__(self) -> None:
        super().__init__()
        self.names: dict[sympy.Symbol, str] = {}

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        return self.names[symbol]
