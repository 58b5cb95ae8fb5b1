"""PyTorch's dtypes and ours."""

import torch

from fusee._core.dtype_names import DTYPE_NAMES

TORCH_DTYPES = [getattr(torch, name) for name in DTYPE_NAMES]

# In older versions of PyTorch, what is too large for this type becomes NaN.
E4M3_SATURATES = bool(torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float() == 448)
