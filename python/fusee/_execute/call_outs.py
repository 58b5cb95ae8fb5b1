"""Runs an operator in PyTorch from inside a program."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusee import _native
from fusee._core.internals import OpOverload, tree_leaves, without_autocast
from fusee._core.internals.distributed import FUNCTIONAL, wait_tensor

# A storage that the program owns, and a tensor's dtype, sizes and strides.
Buffer = tuple[torch.UntypedStorage, torch.dtype, list[int], list[int]]


class Phase(enum.IntEnum):
    """As `program.h` numbers them."""

    WHOLE = 0
    START = 1
    WAIT = 2


@dataclass(frozen=True)
class Slot:
    """Stands in a call's arguments for one of its tensors, or for one of its integers."""

    index: int
    is_integer: bool = False


@dataclass
class CallOut:
    op: OpOverload
    args: list[Any]
    kwargs: dict[str, Any]
    # For each operand: the position of the graph's argument that it is, if it is one.
    positions: list[int | None]
    # A program's operands never change, so the operator writes to copies of these. They are the first results.
    written: list[int]
    # For each further result: its place among what the operator returns, or None if nothing reads it.
    returned: list[int | None]
    is_custom: bool
    is_fallback: bool
    # For each operand: whether eager has it on the CPU, wherever the program keeps it.
    on_host: list[bool]
    # For each operand, and then each result. A program holds complex numbers as pairs of reals.
    is_complex: list[bool]

    def run(self, arguments: Sequence[Any], operands: list[Buffer], results: list[Buffer], integers: list[int]) -> None:
        if self.is_fallback:
            _native.count("fallback_calls", 1)
        # The graph already holds autocast's casts.
        with torch.no_grad(), without_autocast():
            held = [
                torch.view_as_complex(tensor_in(buffer)) if is_complex else tensor_in(buffer)
                for buffer, is_complex in zip((*operands, *results), self.is_complex, strict=True)
            ]
            tensors = [self._operand(index, held[index], arguments) for index in range(len(operands))]
            destinations = held[len(operands) :]
            for index, destination in zip(self.written, destinations, strict=False):
                tensors[index] = _empty_like(destination, tensors[index].device).copy_(tensors[index])

            def filled(value: Any) -> Any:
                if isinstance(value, Slot):
                    return integers[value.index] if value.is_integer else tensors[value.index]
                return [filled(item) for item in value] if isinstance(value, list) else value

            returned = tree_leaves(
                self.op(*filled(self.args), **{name: filled(value) for name, value in self.kwargs.items()})
            )
            if getattr(self.op, "namespace", "").startswith(FUNCTIONAL):
                # Its results are read at once.
                for result in returned:
                    if isinstance(result, torch.Tensor):
                        wait_tensor(result)
            values = [tensors[index] for index in self.written] + [
                None if place is None else returned[place] for place in self.returned
            ]
            for destination, value in zip(destinations, values, strict=True):
                if value is not None:
                    self._store(destination, value)

    def _operand(self, index: int, tensor: torch.Tensor, arguments: Sequence[Any]) -> torch.Tensor:
        position = self.positions[index]
        if position is not None:
            return arguments[position]
        if self.on_host[index] and not tensor.is_cpu:
            return _on_host(tensor)
        # A user's operator may keep its operand, but the buffer is reused after the call.
        return tensor.clone() if self.is_custom else tensor

    def _store(self, destination: torch.Tensor, value: torch.Tensor) -> None:
        if value.shape != destination.shape or value.dtype != destination.dtype:
            raise RuntimeError(
                f"fusee: {self.op.name()} gave a {value.dtype} tensor of shape {list(value.shape)}, but its fake "
                f"kernel promised a {destination.dtype} tensor of shape {list(destination.shape)}."
            )
        destination.copy_(value)


def tensor_in(buffer: Buffer) -> torch.Tensor:
    storage, dtype, sizes, strides = buffer
    if 0 in sizes:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=storage.device)
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, sizes, strides)


def _empty_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Copies the storage, since the elements may share addresses."""
    whole = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1])
    return whole.cpu().as_strided(tensor.shape, tensor.stride())
