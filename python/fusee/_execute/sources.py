"""How a call's arguments, a program's results and its integers give one output of a graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch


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
    # A program gives pairs of reals.
    is_complex: bool = False

    def of(self, call: Call) -> Any:
        return torch.view_as_complex(call.results[self.index]) if self.is_complex else call.results[self.index]


@dataclass(frozen=True)
class Size:
    index: int

    def of(self, call: Call) -> Any:
        return call.integers[self.index]


@dataclass(frozen=True)
class Item:
    """A float or a bool that depends on data."""

    index: int

    def of(self, call: Call) -> Any:
        return call.results[self.index].item()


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
    is_conj: bool
    is_neg: bool

    def of(self, call: Call) -> Any:
        base = self.base.of(call)
        offset, *geometry = call.integers[self.start : self.start + 1 + 2 * self.rank]
        with torch.no_grad():
            base = base.detach() if base.requires_grad and not self.requires_grad else base
            base = base.conj() if base.is_conj() else base
            if base.dtype != self.dtype:
                base = base.as_strided([0], [1]).view(self.dtype)
            view = base.as_strided(geometry[: self.rank], geometry[self.rank :], base.storage_offset() + offset)
            view = torch.ops.aten._neg_view(view) if self.is_neg else view
            return view.conj() if self.is_conj else view


Source = Argument | Result | Size | Item | Constant | View
