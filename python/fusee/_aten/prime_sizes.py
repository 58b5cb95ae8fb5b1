"""Works out an operator's symbolic sizes and strides without SymPy.

Each symbol is replaced by a large prime, the fake kernel runs on these plain integers, and the results are factored
back into symbols. That is exact for operators that only multiply sizes and test them for equality: sizes that are equal
as products of primes are equal for all values of the symbols, so no guard is needed.
"""

import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from fusee._core.internals import OpOverload

aten = torch.ops.aten

_SMALLEST_PRIME = 10007
_ONLY_MULTIPLYING = {
    *(aten._unsafe_view, aten.expand, aten.permute, aten.transpose, aten.t, aten.unsqueeze, aten.alias),
    *(aten.detach, aten.clone, aten._to_copy, aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.embedding),
    *(aten.native_layer_norm, aten._softmax, aten._log_softmax, aten.sum, aten.mean, aten.cumsum),
    *(aten.scaled_dot_product_attention, aten.ones, aten.zeros, aten.full, aten.new_ones, aten.new_zeros),
    *(aten.view.default, aten.arange.default),
}
# These also add and compare along one dimension, which therefore has to be static.
_ALONG_ONE_DIMENSION = (aten.slice, aten.select, aten.cat)
# The bounds of `x[:]`.
_WHOLE = (0, sys.maxsize)


class NoProduct(Exception):
    """A number is not an integer times a product of symbols, or would be mistaken for one."""


class PrimeSizes:
    def __init__(self, symbols: Sequence[Any]) -> None:
        self._symbols = {size.node.expr: size for size in symbols}
        odd = itertools.count(_SMALLEST_PRIME, 2)
        self._primes = dict(zip(self._symbols, filter(sympy.isprime, odd), strict=False))
        self._integers: dict[sympy.Expr, int] = {}
        self._sizes: dict[int, Any] = {}

    @staticmethod
    def is_exact_for(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if op.overloadpacket not in _ALONG_ONE_DIMENSION:
            return not _ONLY_MULTIPLYING.isdisjoint((op, op.overloadpacket)) or torch.Tag.pointwise in op.tags
        if op is aten.slice.Tensor and not kwargs and all(type(x) is int for x in args[1:]) and args[2:] == _WHOLE:
            return True
        dim, operands = args[1] if len(args) > 1 else 0, args[0] if op is aten.cat.default else args[:1]
        numbers: list[Any] = [*(x.shape[dim] if -x.dim() <= dim < x.dim() else None for x in operands), *args[2:]]
        is_static = not kwargs and all(type(x) is int for x in numbers)
        return is_static and sum(numbers[: len(operands)]) < _SMALLEST_PRIME

    def integer(self, size: Any) -> int:
        if type(size) is int:
            if size and any(size % prime == 0 for prime in self._primes.values()):
                raise NoProduct
            return size
        if type(size) is not torch.SymInt:
            raise NoProduct
        expression = size.node.expr
        if expression not in self._integers:
            self._integers[expression] = math.prod(map(self._power, expression.as_powers_dict().items()))
        return self._integers[expression]

    def strides(self, strides: Sequence[Any]) -> list[int]:
        """Kernels sort strides. The order is the same for all values of the symbols if each divides the next."""
        integers = [*map(self.integer, strides)]
        if any(outer % inner for inner, outer in itertools.pairwise(sorted(filter(None, integers)))):
            raise NoProduct
        return integers

    def size(self, integer: int) -> Any:
        if integer not in self._sizes:
            symbol = next((x for x, prime in self._primes.items() if integer and integer % prime == 0), None)
            self._sizes[integer] = (
                integer if symbol is None else self.size(integer // self._primes[symbol]) * self._symbols[symbol]
            )
        return self._sizes[integer]

    def _power(self, power: tuple[Any, Any]) -> int:
        base, exponent = power
        if not sympy.sympify(exponent).is_Integer or exponent < 1 or not (base.is_Integer or base in self._symbols):
            raise NoProduct
        return (self.integer(int(base)) if base.is_Integer else self._primes[base]) ** int(exponent)
