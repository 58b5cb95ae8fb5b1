"""Gives `nn.TransformerEncoder` eager's values at padded positions while it is traced or exported.

In inference, eager packs a padded batch into a nested tensor, and so has zeros at those positions before the final
norm. PyTorch skips that path under any tracer, and then gives other values there.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import TransformerEncoder

from fusee._core.internals import canonical_mask
from fusee._core.locks import new_lock

_PYTORCHS_FORWARD = TransformerEncoder.forward
_PATCHING = new_lock()
_patches = 0


def _eager_may_nest(encoder: Any, src: torch.Tensor, mask: Any, padding: Any) -> bool:
    """All of eager's conditions but the one on the padding's values."""
    if padding is None or mask is not None or src.dim() != 3 or src.is_nested or torch.is_autocast_enabled():
        return False
    if not torch.backends.mha.get_fastpath_enabled() or not getattr(encoder, "use_nested_tensor", False):
        return False
    layer = encoder.layers[0]
    attention = layer.self_attn
    parts = (attention.out_proj, layer.norm1, layer.norm2, layer.linear1, layer.linear2)
    tensors = [src, attention.in_proj_weight, attention.in_proj_bias]
    tensors += [tensor for part in parts for tensor in (part.weight, part.bias)]
    return not layer.training and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))


def _forward(
    self: Any, src: torch.Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Any:
    if not torch.compiler.is_compiling() or not _eager_may_nest(self, src, mask, src_key_padding_mask):
        return _PYTORCHS_FORWARD(self, src, mask, src_key_padding_mask, is_causal)
    padding: Any = canonical_mask(src_key_padding_mask, "src_key_padding_mask", None, "mask", src.dtype)
    is_padding = padding != 0
    # Eager keeps as many leading positions as a sequence has tokens. Its check asks whether those are the tokens.
    dropped = torch.arange(src.shape[1], device=src.device) >= (~is_padding).sum(1, keepdim=True)
    nested_padding = torch.zeros_like(padding).masked_fill(dropped, -math.inf)
    if getattr(self, "mask_check", True):
        nests = (dropped == is_padding).all()
        dropped, padding = dropped & nests, torch.where(nests, nested_padding, padding)
    else:
        padding = nested_padding
    output = src.masked_fill(dropped[..., None], 0)
    for layer in self.layers:
        output = layer(output, src_mask=None, is_causal=is_causal is True, src_key_padding_mask=padding)
    output = output.masked_fill(dropped[..., None], 0)
    return output if self.norm is None else self.norm(output)


def unpatched(value: Any) -> Any:
    """For those who watch the model's state, to which the patch does not belong."""
    return _PYTORCHS_FORWARD if value is _forward else value


@contextlib.contextmanager
def with_eager_padding() -> Iterator[None]:
    """Patches the class meanwhile, unless someone else has. Code that is not being traced sees no difference."""
    global _patches
    with _PATCHING:
        _patches += 1
        if (
            TransformerEncoder.forward is _PYTORCHS_FORWARD
            and _PYTORCHS_FORWARD.__globals__["__name__"] == TransformerEncoder.__module__
        ):
            TransformerEncoder.forward = _forward  # type: ignore[method-assign]
    try:
        yield
    finally:
        with _PATCHING:
            _patches -= 1
            if not _patches:
                TransformerEncoder.forward = unpatched(TransformerEncoder.forward)  # type: ignore[method-assign]
