"""Reads the weights of `_weight_int4pack_mm_for_cpu`.

Their layout depends on the instruction set that PyTorch uses, and no tensor or archive records it. So the operator
becomes portable ones here, in the process that has packed the weights.
"""

from typing import Any

import torch

# So many columns lie side by side, for each place along the depth.
_BLOCK_COLUMNS = {"AVX512": 64, "AVX2": 32}
_ZERO_CODE = 8


def _codes_of(packed: torch.Tensor, block: int) -> torch.Tensor:
    """[depth, columns]. In a whole block, the high nibbles hold the second half. In the rest, they alternate."""
    columns, depth = packed.shape[0], 2 * packed.shape[1]
    whole, parts = columns - columns % block, []
    shifts = torch.arange(0, 8, 4, dtype=torch.int32)
    if whole:
        halves = packed[:whole].view(-1, depth, 1, block // 2).int() >> shifts[:, None]
        parts.append(halves.transpose(0, 1).reshape(depth, whole))
    if whole < columns:
        parts.append((packed[whole:].view(depth, -1, 1).int() >> shifts).view(depth, -1))
    return torch.cat(parts, 1) & 15


def int4_product(x: torch.Tensor, packed: torch.Tensor, group: int, scales_and_offsets: torch.Tensor) -> Any:
    block = _BLOCK_COLUMNS.get(torch.backends.cpu.get_cpu_capability())
    if block is None:
        return NotImplemented
    scales, offsets = scales_and_offsets.float().unsqueeze(1).unbind(-1)
    levels = _codes_of(packed, block).unflatten(0, (-1, group)).float() - _ZERO_CODE
    return (x.float() @ (levels * scales + offsets).flatten(0, 1)).to(x.dtype)
