"""torchao's quantised tensors. Each turns its operators into those on its inner tensors, which alone are traced."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch


def is_from_torchao(kind: type) -> bool:
    """A user's subclass does not count, since its code would not be followed."""
    return kind.__module__.startswith("torchao.")


def is_for_torchao(types: Iterable[type]) -> bool:
    return any(is_from_torchao(kind) and hasattr(kind, "__tensor_flatten__") for kind in types)


def is_torchao_tensor(value: Any) -> bool:
    return is_for_torchao([type(value)])


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def wrapping_like(tensor: Any) -> Callable[..., torch.Tensor]:
    """Gives a function from inner tensors to a tensor of the same class and settings."""
    kind, sizes, strides = type(tensor), tensor.shape, tensor.stride()
    names, settings = tensor.__tensor_flatten__()

    def wrap(*inner: torch.Tensor) -> torch.Tensor:
        return kind.__tensor_unflatten__(dict(zip(names, inner, strict=True)), settings, sizes, strides)

    return wrap


def torchao_version() -> str:
    return sys.modules["torchao"].__version__
