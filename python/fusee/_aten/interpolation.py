"""Gets interpolation to src/ops/interpolation.cpp whole, with what that needs to know of eager's strides."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import enable_reentrant_dispatch

from fusee import _native
from fusee._aten.operators import Description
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
# For these, eager picks its kernel by the input's layout.
LAYOUT_DEPENDENT = (aten.upsample_nearest2d.default, aten.upsample_nearest3d.default)


def by_sizes(op: OpOverload, x: torch.Tensor, sizes: Sequence[Any] | None, *rest: Any) -> torch.Tensor:
    """Calls `op` with the arguments of its `vec` overload, which takes either sizes or factors."""
    *flags, factors = rest
    if sizes is None:
        sizes = [
            length * int(factor) if factor == int(factor) else torch.sym_int(length * factor)
            for length, factor in zip(x.shape[2:], factors, strict=True)
        ]
    # CUDA's autocast has a rule only for `op`.
    with enable_reentrant_dispatch(), below_autograd():
        return op(x, sizes, *flags, *(factors or ()))


def for_layout(about: Description, x: torch.Tensor, sizes: Any, *factors: Any) -> Description:
    """Asking for the layout may add guards, so it is left unasked where no factor could be ignored."""
    if any(factors) and x.is_contiguous(memory_format=torch.channels_last if x.dim() == 4 else torch.channels_last_3d):
        return dataclasses.replace(about, native=_native.find_operator(_native.channels_last_form(about.name)))
    return about
