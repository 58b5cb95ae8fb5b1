"""The baseline for Fusee's offset calculator: one kernel for all ranks, which divides by sizes given at run time."""

import functools
from typing import Any

import torch

MAX_RANK = 8
THREADS = 256
PER_THREAD = 4

# It gets every other advantage: 32 bits, sizes in registers, and several loads in flight.
SOURCE = f"""
extern "C" __global__ void generic_copy(const unsigned short* from, unsigned short* to, unsigned count, int rank,
    {", ".join(f"unsigned size{dim}, unsigned stride{dim}" for dim in range(MAX_RANK))}) {{
  const unsigned sizes[] = {{{", ".join(f"size{dim}" for dim in range(MAX_RANK))}}};
  const unsigned strides[] = {{{", ".join(f"stride{dim}" for dim in range(MAX_RANK))}}};
  const unsigned first = blockIdx.x * {THREADS * PER_THREAD} + threadIdx.x;
  unsigned short values[{PER_THREAD}];
#pragma unroll
  for (int i = 0; i < {PER_THREAD}; ++i) {{
    unsigned rest = min(first + i * {THREADS}, count - 1), offset = 0;
#pragma unroll
    for (int dim = 0; dim < {MAX_RANK}; ++dim) {{
      if (dim == rank) break;
      offset += rest % sizes[dim] * strides[dim];
      rest /= sizes[dim];
    }}
    values[i] = from[offset];
  }}
#pragma unroll
  for (int i = 0; i < {PER_THREAD}; ++i)
    if (first + i * {THREADS} < count) to[first + i * {THREADS}] = values[i];
}}
"""


@functools.cache
def kernel() -> Any:
    return torch.cuda._compile_kernel(SOURCE, "generic_copy")


def generic_copy(x: torch.Tensor) -> torch.Tensor:
    """`x.contiguous()`, for elements of two bytes."""
    result = x.new_empty(x.shape)
    dims = [*zip(x.shape[::-1], x.stride()[::-1], strict=True), *[(1, 0)] * (MAX_RANK - x.dim())]
    arguments = [x, result, x.numel(), x.dim(), *(number for dim in dims for number in dim)]
    kernel()(grid=(-(-x.numel() // (THREADS * PER_THREAD)), 1, 1), block=(THREADS, 1, 1), args=arguments)
    return result
