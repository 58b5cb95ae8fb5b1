"""Restates interpolation by its result's sizes, and with the scale factors that eager's kernels really use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import enable_reentrant_dispatch

from fusee._core.internals import OpOverload, below_autograd

aten = torch.ops.aten

INTERPOLATIONS = (
    aten.upsample_nearest1d,
    aten.upsample_nearest2d,
    aten.upsample_nearest3d,
    aten._upsample_nearest_exact1d,
    aten._upsample_nearest_exact2d,
    aten._upsample_nearest_exact3d,
    aten.upsample_linear1d,
    aten.upsample_bilinear2d,
    aten.upsample_trilinear3d,
    aten.upsample_bicubic2d,
    aten._upsample_bilinear2d_aa,
    aten._upsample_bicubic2d_aa,
)


def by_sizes(op: OpOverload, x: torch.Tensor, sizes: Sequence[Any] | None, *rest: Any) -> torch.Tensor:
    """Calls `op` with the arguments of its `vec` overload, which takes either sizes or factors."""
    *flags, factors = rest
    if sizes is None:
        sizes = [
            length * int(factor) if factor == int(factor) else torch.sym_int(length * factor)
            for length, factor in zip(x.shape[2:], factors, strict=True)
        ]
    with (
        enable_reentrant_dispatch(),
        below_autograd(),
    ):  # CUDA's autocast has a rule only for `op`.
        return op(x, sizes, *flags, *(factors or ()))


def without_ignored_factors(op: OpOverload, x: torch.Tensor, sizes: Sequence[Any], *rest: Any) -> Any:
    """Some kernels take a shortcut if a length stays or doubles. Which kernel runs depends on the strides."""
    is_nearest = "nearest" in op.name()
    flags, given = ((), rest) if is_nearest else (rest[:1], rest[1:])
    if all(factor is None for factor in given):
        return NotImplemented
    sides = list(zip(x.shape[2:], sizes, given, strict=False))
    if x.is_cuda and is_nearest and x.dim() == 4:
        used = [None if length == size else factor for length, size, factor in sides]
    elif x.is_cuda:
        has_shortcut = not op.name().endswith("_aa") and not is_nearest
        used = [None if has_shortcut and all(length == size for length, size, _ in sides) else f for f in given]
    elif is_nearest and "exact" not in op.name():
        used = [
            None if _misleads(length, size, factor) and _takes_channels_last_kernel(x, sizes) else factor
            for length, size, factor in sides
        ]
    else:
        return NotImplemented
    return NotImplemented if used == list(given) else op(x, sizes, *flags, *used)


def _misleads(length: Any, size: Any, factor: float | None) -> bool:
    return factor is not None and any(factor != whole and size == whole * length for whole in (1, 2))


def _takes_channels_last_kernel(x: torch.Tensor, sizes: Sequence[Any]) -> bool:
    """Of the CPU's two kernels for the nearest mode, only this one has the shortcut."""
    if x.dim() == 3:
        return False
    layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    if x.is_contiguous(memory_format=layout) and x.shape[1] > 3:
        return True
    return x.dim() == 4 and bool(sum(sizes) <= 128)
