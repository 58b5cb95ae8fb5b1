"""`F.interpolate` reaches the recorder decomposed, and the decomposition lacks shortcuts that eager's kernels take."""

from typing import Any

import torch
import torch.nn.functional as F
from torch._prims_common import suggest_memory_format

from fusee import _native

_LINEAR_MODES = ("linear", "bilinear", "trilinear")


def interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    """As `F.interpolate`, but with the scale factors that eager really uses."""
    if not antialias and not input.is_floating_point() and mode in (*_LINEAR_MODES, "bicubic"):
        raise _native.Unsupported("eager interpolates integers in fixed point")
    if scale_factor is not None and not recompute_scale_factor and not antialias:
        given = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * (input.dim() - 2)
        if not input.is_cuda:
            scale_factor = [_snapped(input, given, dim, mode) for dim in range(len(given))]
        elif _cuda_copies(input, given, mode):
            scale_factor = 1.0
    result = F.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    if input.dim() == 3:
        return result.contiguous()
    return result if mode == "area" else result.contiguous(memory_format=suggest_memory_format(input))


def _cuda_copies(input: torch.Tensor, scales: Any, mode: str) -> bool:
    """Most of CUDA's kernels ignore the factors if no length changes."""
    has_shortcut = input.dim() == 4 or not mode.startswith("nearest")
    lengths = zip(input.shape[2:], scales, strict=True)
    return has_shortcut and all(1 <= scale < 2 and torch.sym_int(length * scale) == length for length, scale in lengths)


def _snapped(input: torch.Tensor, scales: Any, dim: int, mode: str) -> Any:
    """On the CPU a factor too small to add an element to the same, or twice the, length may count as 1 or 2."""
    scale, length = scales[dim], input.shape[2 + dim]
    for whole in (1, 2) if mode == "nearest" else (1,) if mode in _LINEAR_MODES else ():
        if whole < scale < whole + 1 and torch.sym_int(length * scale) == whole * length:
            return float(whole) if mode != "nearest" or _takes_channels_last_kernel(input, scales) else scale
    return scale


def _takes_channels_last_kernel(input: torch.Tensor, scales: Any) -> bool:
    """Of eager's two kernels for the nearest mode, only this one has the shortcut."""
    if input.dim() == 3:
        return False
    layout = torch.channels_last if input.dim() == 4 else torch.channels_last_3d
    if input.is_contiguous(memory_format=layout) and input.shape[1] > 3:
        return True
    sides = (torch.sym_int(length * scale) for length, scale in zip(input.shape[2:], scales, strict=True))
    return input.dim() == 4 and bool(sum(sides) <= 128)
