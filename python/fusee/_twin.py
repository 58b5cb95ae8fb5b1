"""Runs a module's other methods, such as `encode`, so that their calls of the module go to compiled code."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch


def twin_of(module: torch.nn.Module, call: Callable[..., Any], forward: Callable[..., Any]) -> torch.nn.Module:
    """An object with the module's own attributes, not copies, for which `self(...)` and `self.forward` are these."""
    kind = type(module)

    # Libraries read the signature of `forward` to learn what to pass.
    def get_forward(_: Any) -> Callable[..., Any]:
        return functools.wraps(module.forward)(lambda *args, **kwargs: forward(*args, **kwargs))

    members = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__class__": property(lambda _: kind),
        "__call__": lambda _, /, *args, **kwargs: call(*args, **kwargs),
        "__reduce_ex__": lambda _, protocol: module.__reduce_ex__(protocol),
        "forward": property(get_forward),
    }
    # A first base that keeps `__init_subclass__` from the class's own, which may register each subclass somewhere.
    quiet = type("Quiet", (), {"__init_subclass__": classmethod(lambda *_, **__: None), "__slots__": ()})
    twin: torch.nn.Module = object.__new__(
        types.new_class(kind.__name__, (quiet, kind), {}, lambda x: x.update(members))
    )
    object.__setattr__(twin, "__dict__", module.__dict__)
    return twin
