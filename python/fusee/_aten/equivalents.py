"""Gets calls to the recorder in the form that the dispatcher has a kernel for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import enable_reentrant_dispatch

from fusee._aten.int4_packing import int4_product
from fusee._aten.interpolation import INTERPOLATIONS, by_sizes
from fusee._core.internals import OpOverload, below_autograd, cudnn_batch_norm, nn_functions, tree_leaves

aten = torch.ops.aten

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_MARGINS = (aten.multi_margin_loss, aten.multilabel_margin_loss, aten.multilabel_margin_loss_forward)
_WHOLE_PACKETS = (*INTERPOLATIONS, aten.one_hot, *_MARGINS, *(getattr(aten, name) for name in _RECURRENT))

# Autograd would break these up before the recorder sees them, into parts that are slower or less exact.
KEPT_WHOLE = {
    F.interpolate,
    F.upsample,
    F.upsample_nearest,
    F.upsample_bilinear,
    F.one_hot,
    F.multi_margin_loss,
    F.multilabel_margin_loss,
    *(getattr(torch, name) for name in _RECURRENT),
    *(getattr(nn_functions, packet.__name__) for packet in INTERPOLATIONS),
    *_WHOLE_PACKETS,
    *(getattr(packet, overload) for packet in _WHOLE_PACKETS for overload in packet.overloads()),
}


def call_whole(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if torch.is_grad_enabled() and any(operand.requires_grad for operand in operands):
        return function(*args, **kwargs)
    with below_autograd():
        return function(*args, **kwargs)


def _batch_norm(
    x: torch.Tensor, weight: Any, bias: Any, mean: torch.Tensor, variance: torch.Tensor, trains: bool, *rest: Any
) -> tuple[torch.Tensor, ...]:
    *results, new_mean, new_variance = aten._native_batch_norm_legit_functional(
        x, weight, bias, mean, variance, trains, *rest
    )
    if trains:
        mean.copy_(new_mean)
        variance.copy_(new_variance)
    return tuple(results)


def _batch_norm_with_reserve(trains: bool, x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
    """The reserve is cuDNN's, for gradients."""
    *tensors, momentum, eps = rest
    return *aten.native_batch_norm(x, *tensors, trains, momentum, eps), x.new_empty(0, dtype=torch.uint8)


def _cudnn_grid_sample(x: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
    """cuDNN has only the bilinear mode, with zeros outside and the corners aligned."""
    return aten.grid_sampler_2d(x, grid, 0, 0, True)


def _one_hot(x: torch.Tensor, classes: Any = -1) -> Any:
    return aten.one_hot(x, int(x.max().item()) + 1) if classes == -1 else NotImplemented


def _as_strided_scatter(x: torch.Tensor, values: torch.Tensor, sizes: Any, strides: Any, offset: Any = None) -> Any:
    storage = x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0).clone()
    storage.as_strided(sizes, strides, x.storage_offset() if offset is None else offset).copy_(values)
    return storage.as_strided(x.shape, x.stride(), x.storage_offset())


def _in_parts_under_autocast(op: OpOverload, x: torch.Tensor, *rest: Any) -> Any:
    """Autocast has no rule for a recurrent layer, but has for its matmuls."""
    with enable_reentrant_dispatch():
        return op.decompose(x, *rest) if torch.is_autocast_enabled(x.device.type) else NotImplemented


# Each makes other calls instead of its operator, or gives NotImplemented.
EQUIVALENTS: dict[OpOverload, Callable[..., Any]] = {
    aten.cudnn_batch_norm.default: cudnn_batch_norm,
    aten.cudnn_grid_sampler.default: _cudnn_grid_sample,
    aten._native_batch_norm_legit.default: _batch_norm,
    aten._batch_norm_with_update.default: partial(_batch_norm_with_reserve, True),
    aten._batch_norm_no_update.default: partial(_batch_norm_with_reserve, False),
    aten.one_hot.default: _one_hot,
    aten.as_strided_copy.default: lambda *args: aten.as_strided(*args).clone(memory_format=torch.contiguous_format),
    aten.as_strided_scatter.default: _as_strided_scatter,
    aten._weight_int4pack_mm_for_cpu.default: int4_product,
    **{packet.vec: partial(by_sizes, packet.default) for packet in INTERPOLATIONS},
    **{op: partial(_in_parts_under_autocast, op) for op in (getattr(aten, name).input for name in _RECURRENT)},
}
