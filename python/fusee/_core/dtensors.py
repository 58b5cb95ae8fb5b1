"""Lets DTensor turn its operators into those on this rank's shards and collectives, which alone are traced."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from fusee._core.internals import LOCAL_TENSOR, current_dispatch_mode, without_current_dispatch_mode
from fusee._core.internals.distributed import sharding_propagation
from fusee._core.patching import patched


def _dtensor_type() -> Any:
    """Importing it takes most of a second, and no tensor can be one before that."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def is_dtensor(value: Any) -> bool:
    return isinstance(value, _dtensor_type())


def is_for_dtensor(types: Iterable[type]) -> bool:
    return any(issubclass(kind, _dtensor_type()) for kind in types)


def shard_of(tensor: Any) -> Any:
    return getattr(tensor, LOCAL_TENSOR) if is_dtensor(tensor) else tensor


@contextlib.contextmanager
def seeing_only_shards(mode: Any) -> Iterator[None]:
    """Enters a dispatch mode, which must answer NotImplemented for DTensors."""

    def hidden(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            with without_current_dispatch_mode() if current_dispatch_mode() is mode else contextlib.nullcontext():
                return method(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for propagator, name in sharding_propagation():
            stack.enter_context(patched(propagator, name, hidden(getattr(propagator, name))))
        stack.enter_context(mode)
        yield


def refuse_split_heads(model: Any, cause: Exception) -> None:
    """A shard that ends inside a head makes the model's own code fail, with words about some view."""
    for path, module in model.named_modules() if isinstance(model, torch.nn.Module) else ():
        size: Any = getattr(module, "head_dim", None) or getattr(module, "attention_head_size", None)
        for name, child in module.named_children() if isinstance(size, int) else ():
            weight: Any = getattr(child, "weight", None)
            if is_dtensor(weight) and weight.dim() == 2 and len(weight) % size == 0 and len(shard_of(weight)) % size:
                raise ValueError(
                    f"fusee: {path}.{name} has {len(weight) // size} heads, which {weight.device_mesh.size()} ranks "
                    "cannot share evenly. Use a number of ranks that divides the heads, or leave attention unsharded."
                ) from cause
