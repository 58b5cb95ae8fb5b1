"""From the example calls that users have to those that `torch.export` needs."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fusee._core.internals import tree_leaves, tree_map

Call = tuple[tuple[Any, ...], dict[str, Any]]


def as_call(args: Any, kwargs: Any) -> Call:
    """A tokeniser's `BatchEncoding`, or any other mapping, stands for keywords."""
    if isinstance(args, Mapping) and not kwargs:
        return (), dict(args)
    if not isinstance(args, tuple | list):
        raise TypeError("fusee: call it as fusee.export(model, (x, y), {'mask': mask}, 'model.fusee').")
    if len(args) == 1 and not kwargs and isinstance(args[0], Mapping) and not isinstance(args[0], dict):
        return (), dict(args[0])
    return tuple(args), dict(kwargs or {})


def with_varying_sizes(calls: Sequence[Call]) -> tuple[Call, Any]:
    """The largest call, with no 1 among the sizes that differ among them all, and `dynamic_shapes` for those."""
    inputs = torch.export.AdditionalInputs()
    calls = [(args, {name: kwargs[name] for name in sorted(kwargs)}) for args, kwargs in calls]
    for call in calls:
        inputs.add(*call)

    def widened(value: Any, *others: Any) -> Any:
        for dim, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            if size == 1 and any(other.shape[dim : dim + 1] != (1,) for other in others):
                value = torch.cat([value, value], dim)
        return value

    largest = max(calls, key=lambda call: sum(x.numel() for x in tree_leaves(call) if isinstance(x, torch.Tensor)))
    return tree_map(widened, largest, *calls), inputs


def without_ones(model: Any, call: Call, dynamic_shapes: Any) -> Call:
    """`torch.export` fixes a size that is 1 in the example, so the example is repeated along such a dimension."""
    if isinstance(dynamic_shapes, torch.export.AdditionalInputs | torch.export.ShapesCollection):
        return call
    varying: dict[int, list[int]] = {}

    def note(value: Any, spec: Any) -> None:
        if isinstance(value, torch.Tensor):
            dims = spec.items() if isinstance(spec, dict) else enumerate(spec if isinstance(spec, list | tuple) else ())
            varying[id(value)] = [dim for dim, size in dims if _must_vary(size) and value.shape[dim : dim + 1] == (1,)]
        elif isinstance(value, dict | list | tuple) and isinstance(spec, dict | list | tuple):
            for item, own in _pairs(value, spec):
                note(item, own)

    def repeated(value: Any) -> Any:
        for dim in varying.get(id(value), ()):
            value = torch.cat([value, value], dim)
        return value

    args, kwargs = call
    note(dict(zip(_positional_names(model), args, strict=False)) | kwargs, dynamic_shapes)
    return tree_map(repeated, call) if any(varying.values()) else call


def _must_vary(size: Any) -> bool:
    return size is torch.export.Dim.DYNAMIC or (type(size) is torch.export.Dim and size.max > 1)


def _pairs(value: Any, spec: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict) and isinstance(spec, dict):
        return [(item, spec.get(name)) for name, item in value.items()]
    return list(zip(value.values() if isinstance(value, dict) else value, spec, strict=False))


def _positional_names(model: Any) -> list[str]:
    return list(inspect.signature(model.forward).parameters)
