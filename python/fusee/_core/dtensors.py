"""Lets DTensor turn its operators into those on this rank's shards and collectives, which alone are traced."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

# They run an operator on fakes of the whole tensors, only to learn its sizes and placements.
_PROPAGATING = ("propagate_op_sharding_non_cached", "_propagate_tensor_meta_non_cached")


def _dtensor_type() -> Any:
    """Importing it takes most of a second, and no tensor can be one before that."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def is_dtensor(value: Any) -> bool:
    return isinstance(value, _dtensor_type())


def is_for_dtensor(types: Iterable[type]) -> bool:
    return any(issubclass(kind, _dtensor_type()) for kind in types)


def shard_of(tensor: Any) -> Any:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


@contextlib.contextmanager
def seeing_only_shards(mode: Any) -> Iterator[None]:
    """Enters a dispatch mode, which must answer NotImplemented for DTensors."""

    def hidden(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            with _pop_mode_temporarily() if _get_current_dispatch_mode() is mode else contextlib.nullcontext():
                return method(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for name in _PROPAGATING if _dtensor_type() else ():
            propagator = sys.modules["torch.distributed.tensor._sharding_prop"].ShardingPropagator
            stack.enter_context(mock.patch.object(propagator, name, hidden(getattr(propagator, name))))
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
