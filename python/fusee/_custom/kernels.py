"""Finds the Python function that the dispatcher has for a call, and calls it as its schema says."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusee import _native
from fusee._aten.operators import describe, functional_name
from fusee._core.internals import OpOverload, schema_of, tree_leaves, tree_map_only

Key = _native.Key

# A schema holds these defaults as numbers.
_ENUMERATED = {
    ("ScalarType", 4): torch.int64,
    ("ScalarType", 6): torch.float32,
    ("Layout", 0): torch.strided,
    ("MemoryFormat", 0): torch.contiguous_format,
}


@dataclass(frozen=True)
class Kernel:
    """Stands in for `op`."""

    op: OpOverload
    function: Callable[..., Any]
    key: _native.Key
    # What it was registered for: `op`, its functional or `.out` variant, or None for a fallback.
    owner: OpOverload | None

    def name(self) -> str:
        return self.op.name()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.owner is None:
            return self.function(self.op, *args, **kwargs)
        args, kwargs = with_defaults(self.op, args, kwargs)
        written = describe(self.op).written_tensors(args, kwargs)
        if self.owner is self.op:
            result = self.function(*args, **kwargs)
            return packed(self.op, written) if returns_written(self.op) else result
        if not written:
            return self._into_new_tensors(self.owner, args, kwargs)
        outs = [argument.name for argument in schema_of(self.op).arguments if argument.is_out]
        values = tree_leaves(self.function(*args, **{name: kwargs[name] for name in kwargs if name not in outs}))
        if [value.shape for value in values] != [target.shape for target in written]:
            raise RuntimeError(
                f"fusee: {self.name()} gives tensors of the shapes {[list(value.shape) for value in values]}, but is "
                f"to write them to {[list(target.shape) for target in written]}."
            )
        if self.key != Key.Meta:
            for target, value in zip(written, values, strict=True):
                target.copy_(value)
        return packed(self.op, written)

    def _into_new_tensors(self, variant: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        device = device_of(args, kwargs)
        results = [torch.empty_like(x, device=device) for x in tree_leaves(self.op(*meta_args, **meta_kwargs))]
        names = [argument.name for argument in schema_of(variant).arguments if argument.is_out]
        self.function(*args, **kwargs, **dict(zip(names, results, strict=True)))
        return packed(self.op, results)


def kernel_for(op: OpOverload, key: _native.Key) -> Kernel | None:
    """None if the key runs nothing for this operator, or something of Fusee's own."""
    choice = _native.choose(op.name(), key)
    if key != Key.Python and (choice is None or choice[2] is None) and describe(op).written:
        functional = functional_name(op)
        choice = (functional and _native.choose(functional, key)) or choice
    if choice is None or choice[0] is None:
        return None
    function, registered_for, owner = choice
    return Kernel(op, function, registered_for, owner and overload_named(owner))


def overload_named(name: str) -> OpOverload:
    """Raises AttributeError if PyTorch has none."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def device_of(args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device:
    leaves = tree_leaves((args, kwargs))
    devices = [
        x.device if isinstance(x, torch.Tensor) else x for x in leaves if isinstance(x, torch.Tensor | torch.device)
    ]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def with_defaults(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """PyTorch leaves out the arguments that have their default."""
    positional, named = list(args), {}
    for argument in schema_of(op).arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        if isinstance(value, int):
            kind = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
            value = _ENUMERATED.get((kind, value), value)
        if argument.kwarg_only:
            named[argument.name] = value
        else:
            positional.append(value)
    return tuple(positional), named


def returns_written(op: OpOverload) -> bool:
    """Whether it has no results but, at most, the tensors that it writes."""
    return all(result.alias_info is not None and result.alias_info.is_write for result in schema_of(op).returns)


def packed(op: OpOverload, tensors: Sequence[torch.Tensor]) -> Any:
    count = len(schema_of(op).returns)
    return None if count == 0 else tensors[0] if count == 1 else tuple(tensors)
