"""Corrects the operators whose fake kernels give other strides, dtypes or sizes than eager's."""

from collections.abc import Sequence
from typing import Any

import torch

from fusee._aten.interpolation import INTERPOLATIONS
from fusee._core.internals import OpOverload, suggest_memory_format

aten = torch.ops.aten

_LAID_OUT_AS_A_PRODUCT = {
    aten.floor_divide.default,
    aten.div.Tensor_mode,
    aten.copysign.Tensor,
    aten.logical_and.default,
    aten.logical_or.default,
    aten.logical_xor.default,
}
# On the CPU.
_KEEPING_CHANNELS_LAST = {
    aten.reflection_pad2d.default,
    aten.replication_pad2d.default,
    aten.reflection_pad3d.default,
    aten.replication_pad3d.default,
    aten.pixel_shuffle.default,
    aten.pixel_unshuffle.default,
    aten.channel_shuffle.default,
}
_BATCH_NORMS = {
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit_no_training.default,
    aten._native_batch_norm_legit.no_stats,
}
# With the place of `dim` among their arguments.
_UNIQUE = {aten._unique2.default: None, aten.unique_dim.default: 1, aten.unique_consecutive.default: 3}
_NORMS = {aten.native_layer_norm.default, aten.native_group_norm.default, *_BATCH_NORMS}


def with_eager_strides(op: OpOverload, args: Sequence[Any], result: Any) -> Any:
    if op in _LAID_OUT_AS_A_PRODUCT and result.dim() > 1:
        product = aten.mul.Tensor(*args)
        return result.new_empty_strided(product.shape, product.stride())
    if op in _KEEPING_CHANNELS_LAST:
        return _laid_out(result, args[0], keeps_format=not result.is_cuda)
    if op.overloadpacket in INTERPOLATIONS:
        return _laid_out(result, args[0], keeps_format=True)
    if op in _NORMS:
        # The statistics have the parameters' dtype, except that CUDA keeps those of the batch wide.
        dtype = next((x.dtype for x in args[1:5] if isinstance(x, torch.Tensor)), args[0].dtype)
        kept = 3 if result[0].is_cuda else 1
        if op in _BATCH_NORMS and not result[0].is_cuda:
            result = _laid_out(result[0], args[0], keeps_format=True), *result[1:]
        return *result[:kept], *(statistic.to(dtype) for statistic in result[kept:])
    if op.overloadpacket is aten.index_fill:
        return torch.empty_like(args[0])
    if op is aten.lstm.input and result[1].dim() > 3:  # PyTorch 2.11 gives the states a dimension too many.
        return result[0], *(state.new_empty(given.shape) for state, given in zip(result[1:], args[1], strict=True))
    if op is aten.multi_margin_loss.default and result.dim():
        return result.new_empty(args[1].shape)
    if op is aten.multilabel_margin_loss_forward.default and args[0].dim() < 2:
        return result[0].new_empty(()), result[1]
    if op.name() == "quantized_decomposed::choose_qparams_per_token":
        return tuple(x.to(torch.float32 if args[0].dtype == torch.float16 else args[0].dtype) for x in result)
    if op is aten.pow.Scalar:
        return _laid_out(result, result, keeps_format=False)
    if op is aten.log_sigmoid_forward.default and not result[0].is_cuda:
        return _laid_out(result[0], result[0], keeps_format=False), result[1]
    if op is aten.roll.default:  # On the CPU it is a `cat` for each dimension that is named.
        return _laid_out(result, args[0], keeps_format=not result.is_cuda and len(args) > 2 and bool(args[2]))
    return result


def _laid_out(result: torch.Tensor, operand: torch.Tensor, keeps_format: bool) -> torch.Tensor:
    layout = suggest_memory_format(operand) if keeps_format else torch.contiguous_format
    return torch.empty_like(result, memory_format=layout)


def with_sizes_from_data(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls the fake kernel of such an operator. In PyTorch 2.11, some give their results other dtypes than eager's."""
    if op is aten.bincount.default and len(args) > 1 and args[1] is not None:
        return _retyped(op(*args, **kwargs), torch.float32 if args[1].dtype == torch.float32 else torch.float64)
    if op not in _UNIQUE:
        return op(*args, **kwargs)
    place = _UNIQUE[op]
    dim = None if place is None else args[place] if place < len(args) else kwargs.get("dim")
    if place is None or dim is None or not args[0].dim():
        values, *positions = op(*args, **kwargs)
    else:
        # The kernel gives too many dimensions if it is told to count from the last.
        dim %= args[0].dim()
        values, *positions = (
            op(*args[:place], dim, *args[place + 1 :], **kwargs)
            if place < len(args)
            else op(*args, **kwargs | {"dim": dim})
        )
        # Eager stacks the slices that it keeps, whichever dimension they are of.
        values = values.new_empty(values.movedim(dim, 0).shape).movedim(0, dim)
    return values, *(_retyped(x, torch.int64) for x in positions)


def _retyped(result: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return result if result.dtype == dtype else result.new_empty(result.shape, dtype=dtype)
