"""PyTorch's tensors and NumPy's arrays as plain memory. Neither library is imported before a caller has used it."""

import sys
from typing import Any

from fusee import _native

Described = tuple[int, _native.DType, Any, Any]

# As PyTorch, NumPy and ml_dtypes name them, in the order of `_native.DType`.
_NAMES = (
    "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float8_e4m3fn float8_e5m2 float16 bfloat16 float32 float64"
).split()
_NAME_OF = dict(zip(_native.DType, _NAMES, strict=True))
_BY_NAME = dict(zip(_NAMES, _native.DType, strict=True))


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _dtype(name: str, dtype: str) -> _native.DType:
    if dtype not in _BY_NAME:
        raise ValueError(f"fusee: input {name!r} has the dtype {dtype}, which Fusee lacks.")
    return _BY_NAME[dtype]


def describe(name: str, value: Any, is_written: bool) -> tuple[Any, Described]:
    """Gives first what owns the memory, which may be a copy."""
    if is_tensor(value):
        if not value.is_cpu or value.layout != sys.modules["torch"].strided or value.is_nested:
            raise ValueError(f"fusee: input {name!r} must be a dense tensor on the CPU.")
        if value.is_neg():
            value = value.resolve_neg()
        dtype = _dtype(name, str(value.dtype).removeprefix("torch."))
        return value, (value.data_ptr(), dtype, value.shape, value.stride())
    import numpy

    if not isinstance(value, numpy.ndarray | numpy.generic):
        raise TypeError(f"fusee: input {name!r} must be a tensor or a NumPy array, not a {type(value).__name__}.")
    array = numpy.asarray(value)
    dtype = _dtype(name, array.dtype.name)
    is_plain = array.dtype.isnative and not any(stride % array.itemsize for stride in array.strides)
    if is_written and not (is_plain and array.flags.writeable and isinstance(value, numpy.ndarray)):
        raise ValueError(
            f"fusee: the model writes input {name!r}, so it must be a writable array in native byte order."
        )
    if not is_plain:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return array, (array.ctypes.data, dtype, array.shape, [stride // array.itemsize for stride in array.strides])


def allocate(dtype: _native.DType, sizes: list[int], as_tensor: bool) -> tuple[Any, int]:
    """With its address."""
    if as_tensor:
        torch = sys.modules["torch"]
        tensor = torch.empty(sizes, dtype=getattr(torch, _NAME_OF[dtype]), device="cpu")
        return tensor, tensor.data_ptr()
    import numpy

    if _NAME_OF[dtype] not in numpy.sctypeDict:
        raise TypeError(f"fusee: an output is {_NAME_OF[dtype]}, which NumPy lacks. Pass tensors, or import ml_dtypes.")
    array = numpy.empty(sizes, _NAME_OF[dtype])
    return array, array.ctypes.data
