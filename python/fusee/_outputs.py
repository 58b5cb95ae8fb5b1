"""How each output of Dynamo's graph follows from a program's results, with eager's aliasing."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusee import _native
from fusee._recorder import Recorder
from fusee._symbols import Integer
from fusee._values import example_sizes, is_expanded


@dataclass(frozen=True)
class Call:
    arguments: Sequence[Any]
    results: list[torch.Tensor]
    integers: list[int]


@dataclass(frozen=True)
class Argument:
    position: int

    def of(self, call: Call) -> Any:
        return call.arguments[self.position]


@dataclass(frozen=True)
class Result:
    index: int

    def of(self, call: Call) -> Any:
        return call.results[self.index]


@dataclass(frozen=True)
class Size:
    index: int

    def of(self, call: Call) -> Any:
        return call.integers[self.index]


@dataclass(frozen=True)
class Constant:
    value: Any

    def of(self, call: Call) -> Any:
        return self.value


@dataclass(frozen=True)
class View:
    base: Argument | Result
    # The offset from the base, the sizes and the strides are the call's integers from here on.
    start: int
    rank: int
    requires_grad: bool
    dtype: torch.dtype

    def of(self, call: Call) -> Any:
        base = self.base.of(call)
        offset, *geometry = call.integers[self.start : self.start + 1 + 2 * self.rank]
        with torch.no_grad():
            base = base.detach() if base.requires_grad and not self.requires_grad else base
            if base.dtype != self.dtype:
                base = base.as_strided([0], [1]).view(self.dtype)
            return base.as_strided(geometry[: self.rank], geometry[self.rank :], base.storage_offset() + offset)


Source = Argument | Result | Size | Constant | View


class OutputPlan:
    """Decides which tensors the program stores, and which integers it works out, for these outputs."""

    def __init__(self, recorder: Recorder, outputs: Sequence[Any], arguments: Sequence[Any]) -> None:
        self._values, self._symbols = recorder.values, recorder.symbols
        self._positions = {id(fake): position for position, fake in enumerate(arguments)}
        self._stored_roots: dict[int, Result] = {}
        self.stored: list[tuple[_native.Tensor, list[Integer]]] = []
        self.stored_devices: list[torch.device] = []
        self.integers: list[Integer] = []

        distinct = {id(output): output for output in outputs}
        self._sharers = collections.Counter(
            self._values[output].storage for output in distinct.values() if isinstance(output, torch.Tensor)
        )
        self.sources = [self._source(output) for output in distinct.values()]
        # For each output, its source: an object that is returned twice is made once.
        places = {key: place for place, key in enumerate(distinct)}
        self.order = [places[id(output)] for output in outputs]

    def _source(self, output: Any) -> Source:
        if isinstance(output, torch.Tensor):
            return self._tensor_source(output)
        if isinstance(output, torch.SymInt):
            self.integers.append(self._symbols.integer(output))
            return Size(len(self.integers) - 1)
        if isinstance(output, torch.SymFloat | torch.SymBool):
            return Constant(self._symbols.fix(output))
        if isinstance(output, int | float | str | torch.dtype | torch.device | None):
            return Constant(output)
        raise _native.Unsupported(f"the graph returns a {type(output).__name__}")

    def _tensor_source(self, fake: torch.Tensor) -> Source:
        if id(fake) in self._positions:
            return Argument(self._positions[id(fake)])
        value, root = self._values[fake], self._values.root(fake)
        base: Argument | Result
        if root.position is not None:
            base = Argument(root.position)
        elif self._sharers[value.storage] == 1 and value.covers_storage:
            return self._store(value, fake)
        else:
            if value.storage not in self._stored_roots:
                self._stored_roots[value.storage] = self._store(root.value, root.fake)
            base = self._stored_roots[value.storage]
            if fake is root.fake:
                return base
        view = View(base, len(self.integers), fake.dim(), fake.requires_grad, fake.dtype)
        self.integers += [self._values.offset(fake, root), *self._values.sizes(fake), *self._values.strides(fake)]
        return view

    def _store(self, value: _native.Tensor, fake: torch.Tensor) -> Result:
        if value.example_sizes != example_sizes(fake):
            raise RuntimeError(f"an output has shape {value.example_sizes}, but {example_sizes(fake)} in PyTorch")
        if is_expanded(fake):
            raise _native.Unsupported("an output was allocated with elements that share one address")
        self.stored.append((value, self._values.strides(fake)))
        self.stored_devices.append(fake.device)
        return Result(len(self.stored) - 1)
