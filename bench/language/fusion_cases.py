"""The parts of a language model that become one kernel, as people write them in PyTorch. The tests use these too."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

Tensor = torch.Tensor
FP8 = torch.float8_e4m3fn
GROUP = 32


def llama_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def gemma_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 3e-7) * (1 + weight.float())).type_as(x)


def functional_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, 1e-3)


def quantized(x: Tensor, scaling: str, dtype: torch.dtype, static_scale: Tensor) -> tuple[Tensor, ...]:
    """The codes, and the scales unless they are static."""
    limit = 448 if dtype == FP8 else 127
    rows = x.float().unflatten(-1, (-1, GROUP)) if scaling == "group" else x.float()
    scale = static_scale if scaling == "static" else rows.abs().amax(-1, keepdim=True).clamp(min=1e-6) / limit
    scaled = rows / scale
    codes = (scaled if dtype == FP8 else scaled.round()).clamp(-limit, limit).to(dtype).reshape(x.shape)
    return (codes,) if scaling == "static" else (codes, scale.squeeze(-1))


def norm_and_quantize(norm: Callable[..., Tensor], scaling: str, dtype: torch.dtype, adds: bool) -> Callable[..., Any]:
    def run(x: Tensor, residual: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
        total = x + residual if adds else x
        return *quantized(norm(total, weight), scaling, dtype, scale), *((total,) if adds else ())

    return run


def silu_and_quantize(scaling: str, dtype: torch.dtype) -> Callable[..., Any]:
    def run(both: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
        gate, up = both.chunk(2, dim=-1)
        return quantized(F.silu(gate) * up, scaling, dtype, scale)

    return run


def attention_and_quantize(scaling: str, dtype: torch.dtype) -> Callable[..., Any]:
    def run(q: Tensor, k: Tensor, v: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return quantized(heads.transpose(1, 2).flatten(2), scaling, dtype, scale)

    return run


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def norm_rotate_and_cache(norm: Callable[..., Tensor], turns_first: bool = False) -> Callable[..., Any]:
    """Qwen3 normalises [batch, tokens, heads, size], and Gemma 3 turns the heads outwards first."""

    def run(
        qkv: Tensor, weights: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        heads, size = keys.shape[1], keys.shape[3]
        q, k, v = qkv.unflatten(-1, (-1, size)).split([qkv.shape[-1] // size - 2 * heads, heads, heads], dim=2)
        q, k = (
            rotated(norm(x.transpose(1, 2), weight) if turns_first else norm(x, weight).transpose(1, 2), cos, sin)
            for x, weight in ((q, weights[0]), (k, weights[1]))
        )
        keys.index_copy_(2, slots, k)
        values.index_copy_(2, slots, v.transpose(1, 2))
        return q

    return run


def cache_arguments(batch: int, tokens: int, heads: int, shared_heads: int, size: int, capacity: int) -> list[Tensor]:
    angles = torch.randn(tokens, size)
    caches = [torch.randn(batch, shared_heads, capacity, size) for _ in range(2)]
    qkv = torch.randn(batch, tokens, (heads + 2 * shared_heads) * size)
    return [qkv, torch.randn(2, size), angles.cos(), angles.sin(), torch.randperm(capacity)[:tokens], *caches]


class Projections(torch.nn.Module):
    def __init__(self, depth: int, widths: list[int], bias: bool = False) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(depth, width, bias) for width in widths)

    def forward(self, x: Tensor) -> Tensor:
        """Two are a gate and what it lets through. More are joined, as attention would read them."""
        parts = [layer(x) for layer in self.layers]
        return F.silu(parts[0]) * parts[1] if len(parts) == 2 else torch.cat(parts, dim=-1).tanh()
