"""The slow cases of a loaded model's tensors and arrays, which `loaded_model.cpp` leaves to Python.

Neither PyTorch nor NumPy is imported before a caller has used it.
"""

import sys
from typing import Any

from fusee._core.dtype_names import DTYPE_NAMES


def _number_of(name: str, dtype: str) -> int:
    if dtype not in DTYPE_NAMES:
        raise ValueError(f"fusee: input {name!r} has the dtype {dtype}, which Fusee lacks.")
    return DTYPE_NAMES.index(dtype)


def made_plain(name: str, value: Any, is_written: bool) -> tuple[Any, int]:
    """The value or a copy, as a dense tensor or an array of whole elements, and the number of its `_native.DType`."""
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        if not value.is_cpu or value.layout != sys.modules["torch"].strided or value.is_nested:
            raise ValueError(f"fusee: input {name!r} must be a dense tensor on the CPU.")
        if is_written and (value.is_conj() or value.is_neg()):
            raise ValueError(f"fusee: the model writes input {name!r}, so call resolve_conj() and resolve_neg() first.")
        return value.resolve_conj().resolve_neg(), _number_of(name, str(value.dtype).removeprefix("torch."))
    import numpy

    if not isinstance(value, numpy.ndarray | numpy.generic):
        raise TypeError(f"fusee: input {name!r} must be a tensor or a NumPy array, not a {type(value).__name__}.")
    array = numpy.asarray(value)
    dtype = _number_of(name, array.dtype.name)
    is_plain = array.dtype.isnative and not any(stride % array.itemsize for stride in array.strides)
    if is_written and not (is_plain and array.flags.writeable and isinstance(value, numpy.ndarray)):
        raise ValueError(
            f"fusee: the model writes input {name!r}, so it must be a writable array in native byte order."
        )
    return array if is_plain else array.astype(array.dtype.newbyteorder("="), order="C"), dtype


def tensor_dtypes() -> list[Any]:
    return [getattr(sys.modules["torch"], name) for name in DTYPE_NAMES]


def array_dtype(number: int) -> Any:
    import numpy

    if DTYPE_NAMES[number] not in numpy.sctypeDict:
        raise TypeError(
            f"fusee: an output is {DTYPE_NAMES[number]}, which NumPy lacks. Pass tensors, or import ml_dtypes."
        )
    return numpy.dtype(DTYPE_NAMES[number])
