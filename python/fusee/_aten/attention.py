"""Attention is recorded whole, since the parts that PyTorch breaks it into pad and convert masks and heads."""

from collections.abc import Callable
from typing import Any

import torch

from fusee import _native
from fusee._core.internals import OpOverload, below_autograd

aten = torch.ops.aten

WHOLE_ATTENTION = aten.scaled_dot_product_attention.default

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def whole_attention(*args: Any, **kwargs: Any) -> torch.Tensor:
    """`F.scaled_dot_product_attention` without autograd, which is what would decompose it before the recorder."""
    operands = (*args, *kwargs.values())
    if torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in operands):
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)
    with below_autograd():
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)


def _with_bias(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_bias: torch.Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> Arguments:
    return (query, key, value, attn_bias, dropout_p, is_causal), {"scale": scale, "enable_gqa": True}


def _flash(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> Arguments:
    if is_causal and query.shape[-2] != key.shape[-2]:
        raise _native.Unsupported("its causal mask ends at the last key instead of starting at the first")
    return _with_bias(query, key, value, None, False, dropout_p, is_causal, scale=scale)


# Functions that call attention from inside, such as `F.multi_head_attention_forward`, still reach CUDA's kernels.
# This gives the arguments of the whole operator, whose result is the kernel's first.
CUDA_ATTENTION: dict[OpOverload, Callable[..., Arguments]] = {
    aten._scaled_dot_product_flash_attention.default: _flash,
    aten._scaled_dot_product_efficient_attention.default: _with_bias,
    aten._scaled_dot_product_cudnn_attention.default: _with_bias,
}
