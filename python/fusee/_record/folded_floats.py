"""Notes the symbolic floats whose expressions may round differently from the code that computed them.

SymPy folds `n * 0.7 * 3` into `2.0999999999999996 * n`. For n = 10 the first is 21 and the second is below it, and
nothing in the expression tells it from a single product. So PyTorch's arithmetic is observed, and left unchanged.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.fx.experimental.sym_node import SymNode

_FOLDED = "fusee_folded_floats"


def folded_floats(shape_env: Any) -> set[Any]:
    return vars(shape_env).setdefault(_FOLDED, set())


def _observed(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(a: SymNode, b: SymNode) -> Any:
        result = method(a, b)
        if any(x.is_float() and (x.expr.is_Mul or x.expr.is_Add) for x in (a, b)):
            folded_floats(result.shape_env).add(result.expr)
        return result

    return call


for _name in ("add", "sub", "mul"):
    setattr(SymNode, _name, _observed(getattr(SymNode, _name)))
