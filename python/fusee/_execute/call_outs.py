"""Runs an operator in PyTorch from inside a program."""

import contextlib
import enum
import functools
import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fusee import _native
from fusee._core.internals import borrowed_storage, tree_leaves, without_autocast
from fusee._core.internals.distributed import FUNCTIONAL, wait_tensor
from fusee._core.patching import patched

# The address, device and bytes of memory that the program owns, and a tensor's sizes, strides and dtype.
Buffer = tuple[int, torch.device, int, tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
_AS_IT_IS = contextlib.nullcontext()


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
    # The sizes, strides and offset, if the argument is only a view of that tensor.
    view: Any = None


class Place(NamedTuple):
    """One of the leaves of what an operator returns, or one size of that."""

    leaf: int
    dim: int | None = None
    is_number: bool = False

    def of(self, returned: Sequence[Any]) -> Any:
        return returned[self.leaf] if self.dim is None else returned[self.leaf].shape[self.dim]


class _ThisThread(threading.local):
    # What the last call-out with `keeps_results` returned.
    kept: list[Any] = []
    journal: "Journal | None" = None


_this_thread = _ThisThread()


class Journal:
    """Keeps what random and users' operators gave, so that a call which starts over does not run them twice."""

    def __init__(self) -> None:
        self.outcomes: list[tuple[list[Any], list[Any]]] = []
        self.position = 0

    def attempt(self) -> Any:
        """The context for one attempt at the call."""
        self.position = 0
        return patched(_this_thread, "journal", self)


@dataclass
class CallOut:
    # None stands for what the call-out before this one has kept.
    op: Any
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    # For each operand: the position of the graph's argument that it is, if it is one.
    positions: list[int | None] = field(default_factory=list)
    # For each operand: whether eager has it on the CPU, wherever the program keeps it.
    on_host: list[bool] = field(default_factory=list)
    # A program's operands never change, so the operator writes to copies of these. They are the first results.
    written: list[int] = field(default_factory=list)
    # For each further result: where it comes from, or None if nothing reads it.
    returned: Sequence[Place | None] = ()
    # For each operand, and then each result. A program holds complex numbers as pairs of reals.
    is_complex: list[bool] = field(default_factory=list)
    keeps_results: bool = False
    is_custom: bool = False
    is_fallback: bool = False

    def run(self, arguments: Sequence[Any], operands: list[Buffer], results: list[Buffer], integers: list[int]) -> None:
        if self.is_fallback:
            _native.count("fallback_calls", 1)
        # The graph already holds autocast's casts.
        with torch.no_grad() if torch.is_grad_enabled() else _AS_IT_IS, without_autocast():
            buffers: Any = itertools.zip_longest((*operands, *results), self.is_complex, self.positions)
            held = [_held(x, is_complex) if at is None else arguments[at] for x, is_complex, at in buffers]
            journal, destinations = _this_thread.journal, held[len(operands) :]
            written: list[Any]
            if self.op is None:
                written, returned, _this_thread.kept = [], _this_thread.kept, []
            elif journal is None or self.is_fallback:
                written, returned = self._call(held[: len(operands)], destinations, integers)
            else:
                if journal.position == len(journal.outcomes):
                    with patched(_this_thread, "journal", None):
                        journal.outcomes.append(self._call(held[: len(operands)], destinations, integers))
                written, returned = journal.outcomes[journal.position]
                journal.position += 1
            if self.keeps_results:
                _this_thread.kept = returned
            values = written + [place and place.of(returned) for place in self.returned]
            for destination, value in zip(destinations, values, strict=True):
                if value is not None:
                    self._store(destination, value)

    def _call(self, operands: list[Any], destinations: list[Any], integers: list[int]) -> tuple[list[Any], list[Any]]:
        """The tensors that the operator has written, and the leaves of what it has returned."""
        tensors = [x if self.positions[i] is not None else self._operand(i, x) for i, x in enumerate(operands)]
        for index, destination in zip(self.written, destinations, strict=False):
            tensors[index] = _empty_like(destination, tensors[index].device).copy_(tensors[index])

        def filled(value: Any) -> Any:
            if not isinstance(value, Slot):
                return [filled(item) for item in value] if isinstance(value, list) else value
            if value.is_integer:
                return integers[value.index]
            tensor = tensors[value.index]
            if not value.view:
                return tensor
            sizes, strides, offset = filled(value.view)
            return tensor.as_strided(sizes, strides, tensor.storage_offset() + offset)

        given = self.op(*filled(self.args), **{name: filled(x) for name, x in self.kwargs.items()})
        returned = [given] if type(given) is torch.Tensor else tree_leaves(given)
        if getattr(self.op, "namespace", "").startswith(FUNCTIONAL):
            # Its results are read at once.
            for result in filter(torch.is_tensor, returned):
                wait_tensor(result)
        return [tensors[index] for index in self.written], returned

    def _operand(self, index: int, tensor: torch.Tensor) -> torch.Tensor:
        if self.on_host[index] and not tensor.is_cpu:
            return _on_host(tensor)
        # A user's operator may keep its operand, but the buffer is reused after the call.
        return tensor.clone() if self.is_custom else tensor

    def _store(self, destination: torch.Tensor, value: Any) -> None:
        if not isinstance(value, torch.Tensor):
            value = torch.tensor(value, dtype=destination.dtype)
        if 0 in destination.stride() and value.dim() == destination.dim():
            value = value[tuple(slice(None if stride else 1) for stride in destination.stride())]
        if value.shape != destination.shape or value.dtype != destination.dtype:
            name = self.op.name() if self.op else "an operator"
            raise RuntimeError(
                f"fusee: {name} gave a {value.dtype} tensor of shape {list(value.shape)}, but its fake kernel "
                f"promised a {destination.dtype} tensor of shape {list(destination.shape)}."
            )
        destination.copy_(value)


def _held(buffer: Buffer, is_complex: bool) -> torch.Tensor:
    return torch.view_as_complex(tensor_in(buffer)) if is_complex else tensor_in(buffer)


@functools.lru_cache(maxsize=1024)
def tensor_in(buffer: Buffer) -> torch.Tensor:
    """It does not own its memory. Making one takes longer than a small operator, and a program's buffers recur."""
    address, device, count, (sizes, strides, dtype) = buffer
    with torch.inference_mode(False):
        if 0 in sizes:
            return torch.empty_strided(sizes, strides, dtype=dtype, device=device)
        storage = borrowed_storage(address, device, count)
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, sizes, strides)


def _empty_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Copies the storage, since the elements may share addresses."""
    whole = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1])
    return whole.cpu().as_strided(tensor.shape, tensor.stride())
