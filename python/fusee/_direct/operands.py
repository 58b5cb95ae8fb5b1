"""Goes through an operator's operands or results. PyTorch's trees take several times as long."""

from collections.abc import Callable
from typing import Any

import torch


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
