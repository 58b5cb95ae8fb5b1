"""Makes an operator known to both dispatchers, PyTorch's and Fusee's, and runs those that users define in eager."""

from __future__ import annotations

import functools
from contextvars import ContextVar
from typing import Any

import torch

from fusee import _native
from fusee._aten.operators import describe
from fusee._core.internals import OpOverload, parse_schema, schema_of
from fusee._core.locks import new_lock
from fusee._custom.kernels import Key, device_of, kernel_for, overload_named, packed, returns_written

# The operators that `fusee.Library` defined. Each has its library of PyTorch's, which would take it back if dropped.
DEFINED: dict[OpOverload, torch.library.Library] = {}

_DEVICE_KEYS = {"cpu": Key.CPU, "cuda": Key.CUDA}
_lock = new_lock()
_in_fallback: ContextVar[OpOverload | None] = ContextVar("in_fallback", default=None)


def define(text: str, place: str) -> OpOverload:
    try:
        schema = parse_schema(text)
    except RuntimeError as error:
        raise ValueError(f"fusee: {text!r}, at {place}, is not a schema: {error}") from None
    name = f"{schema.name}.{schema.overload_name}".removesuffix(".")
    if not all("Tensor" in str(result.type) for result in schema.returns):
        raise ValueError(f"fusee: the results of {text}, at {place}, must be tensors.")
    if any(result.alias_info is not None and not result.alias_info.is_write for result in schema.returns):
        raise ValueError(f"fusee: {text}, at {place}, gives a view, which only PyTorch's own operators may.")
    with _lock:
        if (earlier := find(name)) is not None:
            # Compiled graphs and `torch.ops` keep an operator, so a cell that is run again must get the same one.
            if earlier in DEFINED and schema_of(earlier) == schema:
                return earlier
            raise ValueError(
                f"fusee: {name} is defined twice: as {schema_of(earlier)} at {_native.place_of(name) or 'torch.ops'}, "
                f"and as {text} at {place}."
            )
        _define_natively(str(schema), place)
        namespace, _, unqualified = str(schema).partition("::")
        library = torch.library.Library(namespace, "FRAGMENT")
        library.define(unqualified)
        op = overload_named(name)
        library.impl(op, torch.compiler.disable(functools.partial(_run, op)), "CompositeExplicitAutograd")
        torch.library.register_fake(op, lambda *args, **kwargs: _infer(op, args, kwargs), lib=library)
        DEFINED[op] = library
        return op


def adopt(op: OpOverload) -> None:
    """Gives one of PyTorch's operators an entry in Fusee's registry, if it has none."""
    with _lock:
        if _native.place_of(op.name()) is None:
            _define_natively(str(schema_of(op)), "torch.ops")


def find(name: str) -> OpOverload | None:
    try:
        return overload_named(name)
    except AttributeError:
        return None


def _define_natively(schema: str, place: str) -> None:
    try:
        _native.define(schema, place)
    except RuntimeError as error:
        raise ValueError(f"fusee: cannot define {schema}: {error}.") from None


def _run(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    device = device_of(args, kwargs)
    key = _DEVICE_KEYS.get(device.type, Key.Composite)
    kernel = kernel_for(op, key)
    if kernel is None or (kernel.owner is None and _in_fallback.get() is op):
        raise _native.fail_for_lack_of(op.name(), key)
    outer = _in_fallback.set(op if kernel.owner is None else None)
    try:
        return kernel(*args, **kwargs)
    finally:
        _in_fallback.reset(outer)


def _infer(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    kernel = kernel_for(op, Key.Meta)
    if kernel is not None:
        return kernel(*args, **kwargs)
    if not returns_written(op):
        raise _native.fail_for_lack_of(op.name(), Key.Meta)
    return packed(op, describe(op).written_tensors(args, kwargs))
