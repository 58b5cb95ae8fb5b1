"""Corrects the operators whose fake kernels give other strides than eager's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format

aten = torch.ops.aten

_LAID_OUT_AS_A_PRODUCT = {
    aten.floor_divide.default,
    aten.div.Tensor_mode,
    aten.copysign.Tensor,
    aten.logical_and.default,
    aten.logical_or.default,
    aten.logical_xor.default,
}
# On the CPU. With the rank of a batched operand.
_KEEPING_CHANNELS_LAST = {
    aten.reflection_pad2d.default: 4,
    aten.replication_pad2d.default: 4,
    aten.reflection_pad3d.default: 5,
    aten.replication_pad3d.default: 5,
}


def with_eager_strides(op: OpOverload, args: Sequence[Any], result: Any) -> Any:
    if op in _LAID_OUT_AS_A_PRODUCT and result.dim() > 1:
        product = aten.mul.Tensor(*args)
        return result.new_empty_strided(product.shape, product.stride())
    if op in _KEEPING_CHANNELS_LAST and result.dim() == _KEEPING_CHANNELS_LAST[op]:
        layout = torch.contiguous_format if result.is_cuda else suggest_memory_format(args[0])
        return torch.empty_like(result, memory_format=layout)
    if op is aten.roll.default and result.is_cuda:
        return torch.empty_like(result, memory_format=torch.contiguous_format)
    return result
