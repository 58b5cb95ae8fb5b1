"""Works around two limits of `torch.export`, for as long as `fusee.export` uses it."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusee._core.internals.support import attribute, required
from fusee._core.patching import patched

with required():
    from torch._export.serde import serialize as _serialize

    _COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
    attribute(_serialize, "_SYM_OPS")
    attribute(torch.ops.aten.lstm.input, "_dispatch_cache")


@contextlib.contextmanager
def traced_by(op: Any, fake_kernel: Callable[..., Any]) -> Iterator[None]:
    """Has `fake_kernel` work out the results of a composite operator on fakes, in place of its parts."""
    usual = op.py_kernels.get(_COMPOSITE) or (lambda *args, **kwargs: op._op_dk(_COMPOSITE, *args, **kwargs))

    def kernel(x: Any, *args: Any, **kwargs: Any) -> Any:
        return (fake_kernel if x._has_symbolic_sizes_strides else usual)(x, *args, **kwargs)

    with patched(op, "py_kernels", op.py_kernels | {_COMPOSITE: kernel}), patched(op, "_dispatch_cache", {}):
        yield


def saving_arithmetic() -> Any:
    """A graph may apply these functions to sizes, but `torch.export.save` does not know them."""
    functions = {torch.sym_sum, operator.abs, operator.xor, round, math.floor, math.ceil}
    return patched(_serialize, "_SYM_OPS", _serialize._SYM_OPS | functions)
