"""A run of ATen calls as plain data: it can be stored, compared, recorded, and run in PyTorch."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fusee._core.internals import without_autocast
from fusee._core.weight_names import WeightLabel

_SIZE_FUNCTIONS = {"math": math, "torch": torch, "max": torch.sym_max, "min": torch.sym_min}


@dataclass(frozen=True)
class Ref:
    """A piece's argument, or after those a result of one of its calls."""

    index: int


@dataclass(frozen=True)
class Formula:
    """Python's text for arithmetic on the list `s` of a trace's sizes."""

    text: str

    def of(self, sizes: Sequence[Any]) -> Any:
        return _function_for(self.text)(sizes)


@functools.lru_cache(maxsize=4096)
def _function_for(text: str) -> Callable[[Sequence[Any]], Any]:
    return eval(f"lambda s: {text}", dict(_SIZE_FUNCTIONS))


class OperatorCall(NamedTuple):
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    line: str


def tensors_in(result: Any) -> list[torch.Tensor]:
    if isinstance(result, tuple | list):
        return [tensor for item in result for tensor in tensors_in(item)]
    return [result] if isinstance(result, torch.Tensor) else []


def map_operands(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple, torch.Size):
        return (list if type(value) is list else tuple)([map_operands(function, item) for item in value])
    if type(value) is dict:
        return {name: map_operands(function, item) for name, item in value.items()}
    return function(value)


@dataclass
class Piece:
    """Its arguments begin with the trace's sizes."""

    argument_count: int
    calls: list[OperatorCall]
    outputs: list[int]
    # The arguments that belong to the model, by position.
    weights: dict[int, WeightLabel] = field(default_factory=dict)

    def run(self, arguments: Sequence[Any], make_call: Callable[..., Any]) -> list[Any]:
        values = list(arguments[: self.argument_count])

        def filled(operand: Any) -> Any:
            if type(operand) is Ref:
                return values[operand.index]
            return operand.of(values) if type(operand) is Formula else operand

        for call in self.calls:
            values += tensors_in(make_call(call, map_operands(filled, call.args), map_operands(filled, call.kwargs)))
        return [values[index] for index in self.outputs]

    def run_eagerly(self, arguments: Sequence[Any]) -> list[Any]:
        # The calls already hold autocast's casts.
        with torch.no_grad(), without_autocast():
            return self.run(arguments, lambda call, args, kwargs: call.operator(*args, **kwargs))
