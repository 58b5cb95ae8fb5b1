"""A kernel with the C interface of `fusee/kernel.h`."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from fusee import _native
from fusee._core.internals import OpOverload, schema_of, tree_leaves
from fusee._custom.kernels import packed

_NUMBERS = {"int": torch.int64, "float": torch.float64, "bool": torch.bool}


class CKernel:
    def __init__(self, op: OpOverload, pointer: Any, place: str) -> None:
        schema = schema_of(op)
        if (
            schema.is_mutable
            or {str(result.type) for result in schema.returns} != {"Tensor"}
            or not {str(argument.type) for argument in schema.arguments} <= {"Tensor", *_NUMBERS}
        ):
            raise TypeError(
                f"fusee: the C function at {place} does not fit {schema}, defined at {_native.place_of(op.name())}: "
                "it can only take tensors, ints, floats and bools, write none of them, and give tensors."
            )
        address = ctypes.cast(pointer, ctypes.c_void_p).value
        if not address:
            raise ValueError(f"fusee: the C function at {place} is a null pointer.")
        self._op = op
        self.linked = _native.link_kernel(op.name(), address, pointer)

    def operands(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """From all of the schema's arguments."""
        return [
            value
            if isinstance(value, torch.Tensor)
            else torch.scalar_tensor(value, dtype=_NUMBERS.get(str(argument.type)), device="cpu")
            for argument, value in zip(schema_of(self._op).arguments, (*args, *kwargs.values()), strict=True)
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """For eager. A compiled program calls the C function by itself."""
        shapes = self._op(*map(_on_meta, args), **{name: _on_meta(value) for name, value in kwargs.items()})
        results = [torch.empty(like.shape, dtype=like.dtype, device="cpu") for like in tree_leaves(shapes)]
        operands = [operand.contiguous() for operand in self.operands(args, kwargs)]
        self.linked.run([*map(_memory_of, operands)], [*map(_memory_of, results)])
        return packed(self._op, results)


def _on_meta(value: Any) -> Any:
    return value.to("meta") if isinstance(value, torch.Tensor) else value


def _memory_of(tensor: torch.Tensor) -> tuple[int, _native.DType, list[int]]:
    return tensor.data_ptr(), _native.checked_dtype(tensor), list(tensor.shape)
