"""Fake kernels for sizes that may be 1, where PyTorch's own lose a size or add guards that nothing needs."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusee._core.internals import OpOverload, assume

aten = torch.ops.aten

# From this version on, PyTorch can size a slice whose bounds may lie outside the tensor, if it knows their signs.
_CLAMPS_BOUNDS = torch.__version__ >= "2.16"


def is_from_data(number: Any) -> bool:
    return isinstance(number, torch.SymInt) and number.node.hint is None


def _slice(x: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> torch.Tensor:
    """Each comparison that cannot be proved leaves a guard. Without it, the size would seem to depend on data."""
    size = x.shape[dim]

    def place(bound: Any) -> Any:
        return max(bound + size, 0) if bound < 0 else min(bound, size)

    if any(map(is_from_data, (size, start, end))):
        return aten.slice.Tensor(x, dim, start, end, step)
    if _CLAMPS_BOUNDS:
        for bound in (start, end):
            bool(bound is not None and bound < 0)
    else:
        is_open = end is None or (isinstance(end, int) and end == sys.maxsize)
        bool(place(0 if start is None else start) <= (size if is_open else place(end)))
    return aten.slice.Tensor(x, dim, start, end, step)


def _convolution(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    """PyTorch's test for channels-last strides asks whether the batch is 1, though the answer changes nothing."""
    if not isinstance(x.shape[0], torch.SymInt):
        return aten.convolution.default(x, *rest)
    result = aten.convolution.default(x.new_empty_strided((2, *x.shape[1:]), x.stride()), *rest)
    return result.new_empty_strided((x.shape[0], *result.shape[1:]), result.stride())


def _recurrent(op: OpOverload, x: torch.Tensor, state: Any, *rest: Any) -> tuple[torch.Tensor, ...]:
    """PyTorch's own goes through the steps, and so assumes much of the length and of the batch."""
    *_, is_bidirectional, is_batch_first = rest
    states = state if op is aten.lstm.input else [state]
    steps, batch = x.shape[1 if is_batch_first else 0], x.shape[0 if is_batch_first else 1]
    for each in states:
        assume(each.shape[1] == batch)
    width = states[0].shape[2] * (2 if is_bidirectional else 1)
    output = x.new_empty_strided((steps, batch, width), (batch * width, width, 1))
    return output.transpose(0, 1) if is_batch_first else output, *(each.new_empty(each.shape) for each in states)


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """The input of `linear`. PyTorch copies one whose first two dimensions are swapped, unless either is 1."""
    is_swapped = x.dim() > 2 and statically_known_true(x.stride(0) * x.shape[0] == x.stride(1))
    may_be_one = is_swapped and any(isinstance(size, torch.SymInt) for size in x.shape[:2])
    return x.clone(memory_format=torch.contiguous_format) if may_be_one else x


def batch_norm_of_selection(x: torch.Tensor, mean: Any, variance: Any, *, training: bool, **rest: Any) -> Any:
    """None unless a size depends on data. PyTorch's own asks whether the batch is empty, which it cannot know then."""
    if training or mean is None or not any(map(is_from_data, x.shape)):
        return None
    return aten.native_batch_norm(x, rest["weight"], rest["bias"], mean, variance, False, 0.0, rest["eps"])[0]


def equate_attention_sizes(query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **__: Any) -> None:
    """Guards the sizes that are equal in the example. Otherwise PyTorch would not pick the kernel that eager does."""
    scores = [*query.shape[:-1], key.shape[-2]]
    pairs = [*zip(query.shape[:-2], key.shape, strict=False), *zip(key.shape[:-1], value.shape, strict=False)]
    pairs += zip(reversed(scores), reversed(() if attn_mask is None else attn_mask.shape), strict=False)
    for a, b in pairs:
        if type(a) is type(b) is torch.SymInt and a.node.expr != b.node.expr and a.node.hint == b.node.hint is not None:
            bool(a == b)


OBLIVIOUS_FAKES: dict[OpOverload, Callable[..., Any]] = {
    aten.slice.Tensor: _slice,
    aten.convolution.default: _convolution,
    **{x.input: functools.partial(_recurrent, x.input) for x in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)},
}
