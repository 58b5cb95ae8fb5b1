"""How each output of Dynamo's graph follows from a program's results, with eager's aliasing."""

import collections
from collections.abc import Sequence
from typing import Any

import torch

from fusee import _native
from fusee._execute.sources import Source
from fusee._record.recorder import Recorder
from fusee._record.symbols import Integer
from fusee._record.values import example_sizes, has_sizes_of, is_expanded


class OutputPlan:
    """Decides which tensors the program stores, and which integers it works out, for these outputs."""

    def __init__(self, recorder: Recorder, outputs: Sequence[Any], arguments: Sequence[Any]) -> None:
        self._values, self._symbols = recorder.values, recorder.symbols
        self._positions = {id(fake): position for position, fake in enumerate(arguments)}
        self._stored_roots: dict[int, Source] = {}
        self.stored: list[tuple[Any, list[Integer]]] = []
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
            return "size", len(self.integers) - 1
        if isinstance(output, torch.SymFloat | torch.SymBool):
            if output.node.hint is not None:
                return "constant", self._symbols.fix(output)
            self.stored.append((self._symbols.real(output), []))
            self.stored_devices.append(torch.device("cpu"))
            return "item", len(self.stored) - 1
        if isinstance(output, int | float | str | torch.dtype | torch.device | None):
            return "constant", output
        raise _native.Unsupported(f"the graph returns a {type(output).__name__}")

    def _tensor_source(self, fake: torch.Tensor) -> Source:
        if id(fake) in self._positions:
            return "argument", self._positions[id(fake)]
        value, root = self._values[fake], self._values.root(fake)
        base: Source
        if root.position is not None:
            base = "argument", root.position
        elif self._sharers[value.storage] == 1 and value.covers_storage:
            return self._store(value, fake)
        elif root.fake.is_conj():
            raise _native.Unsupported("several outputs share a result that PyTorch gives with its conjugate bit")
        else:
            if value.storage not in self._stored_roots:
                self._stored_roots[value.storage] = self._store(root.value, root.fake)
            base = self._stored_roots[value.storage]
            if fake is root.fake:
                return base
        view = (
            "view",
            base,
            len(self.integers),
            fake.dim(),
            fake.dtype,
            fake.requires_grad,
            fake.is_conj(),
            fake.is_neg(),
        )
        self.integers += [self._values.offset(fake, root), *self._values.sizes(fake), *self._values.strides(fake)]
        return view

    def _store(self, value: _native.Tensor, fake: torch.Tensor) -> Source:
        if not has_sizes_of(value, fake):
            raise RuntimeError(f"an output has shape {value.example_sizes}, but {example_sizes(fake)} in PyTorch")
        if is_expanded(fake):
            raise _native.Unsupported("an output was allocated with elements that share one address")
        self.stored.append((value, self._values.strides(fake)))
        self.stored_devices.append(fake.device)
        return "complex_result" if fake.is_complex() else "result", len(self.stored) - 1
