"""PyTorch's dtypes and ours."""

import torch

from fusee import _native
from fusee._core.devices import check_device
from fusee._core.dtype_names import DTYPE_NAMES

TORCH_DTYPES = [getattr(torch, name) for name in DTYPE_NAMES]
_NATIVE_DTYPES = dict(zip(TORCH_DTYPES, _native.DType, strict=True))

# In older versions of PyTorch, what is too large for this type becomes NaN.
E4M3_SATURATES = bool(torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float() == 448)


def native_dtype(dtype: torch.dtype) -> _native.DType:
    try:
        return _NATIVE_DTYPES[dtype]
    except KeyError:
        raise _native.Unsupported(f"there are no kernels for {dtype}") from None


def checked_dtype(tensor: torch.Tensor) -> _native.DType:
    """The dtype of a tensor that kernels can read. Raises Unsupported for any other."""
    check_device(tensor.device)
    if tensor.layout != torch.strided:
        raise _native.Unsupported(f"there are no kernels for the layout {tensor.layout}")
    return native_dtype(tensor.dtype)
