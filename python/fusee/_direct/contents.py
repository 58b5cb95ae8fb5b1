"""Looks into objects whose state is not in their attributes, such as arrays and partial functions, and watches it."""

import array
import collections
import contextvars
import functools
import gc
import hashlib
import logging
import operator
import os
import re
import sys
import threading
import types
import weakref
from typing import Any

import torch

from fusee._core.internals import LOCAL_TENSOR, without_torch_function
from fusee._core.internals.distributed import group_names_of
from fusee._core.internals.names import AUTOCAST_STATE
from fusee._direct.bytecode import digest_of_code
from fusee._direct.trees import VALUES
from fusee._direct.watch import ABSENT
from fusee._native import Watch, attributes_of, kind_of

# An array is compared before each call.
_MOST_BYTES = 1 << 20
PLAIN_VALUES = frozenset({*VALUES, type(ABSENT), type(NotImplemented)})
CACHED_FUNCTION = functools._lru_cache_wrapper
ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_IMMUTABLE = (re.Pattern, types.GenericAlias, types.UnionType, torch.finfo, torch.iinfo, types.CodeType)
_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType, type(collections.namedtuple("_", "x").x))  # type: ignore[attr-defined]
_CONSTANTS_OF_NUMPY = ("DType", "ufunc", "Dispatcher", "finfo", "iinfo", "Class", "IndexExpression")
# Objects of C that hold nothing but these.
_HOLDING = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}

# The values that an object holds, each with its path. The functions here give them after a description of the object.
Parts = list[tuple[str, Any]]


class Unwatchable(Exception):
    pass


def open_contents(watch: Watch, path: str, value: Any, base: Any) -> tuple[str, Parts]:
    """Of the part of an object that is written in C, unless that is a dict, a sequence or a set."""
    if base in (types.SimpleNamespace, *_DESCRIPTORS) or base.__name__ == "PyCapsule":
        return "", []
    if base in PLAIN_VALUES or base in _IMMUTABLE:
        return f" {digest_of_code(value) if base is types.CodeType else base.__repr__(value)}", []
    if base in _HOLDING:
        return "", [(f"{path}.{name}", getattr(value, name)) for name in _HOLDING[base]]
    if base in (bytearray, array.array):
        return _open_memory(watch, path, value, getattr(value, "typecode", ""))
    if base is types.MappingProxyType:
        return "", [(f"the dict behind {path}", gc.get_referents(value)[0])]
    if base is CACHED_FUNCTION:
        return _open_cached_function(watch, path, value)
    if base in (operator.attrgetter, operator.methodcaller, operator.itemgetter):
        return "", [(f"the arguments of {path}", value.__reduce__())]
    if base is weakref.ref:
        return "", [(f"{path}()", watch.probe(path, value))]
    if base is contextvars.ContextVar:
        return "", [(f"{path}.get()", watch.probe(path, functools.partial(_value_of_variable, value), value.set))]
    if base is threading.local:
        return "", [(f"vars({path})", watch.probe(path, functools.partial(vars, value)))]
    raise Unwatchable(f"it uses {path}, a {kind_of(value)} whose state Python cannot see")


def open_trusted(watch: Watch, path: str, value: Any) -> tuple[str, Parts]:
    """Of an object whose methods are not followed."""
    kind = type(value)
    name = kind_of(value)
    package = kind.__module__.partition(".")[0]
    if package == "numpy" and hasattr(value, "tobytes"):
        if value.dtype.hasobject:
            raise Unwatchable(f"it uses {path}, an array of objects")
        layout = watch.probe(path, lambda: f"{value.dtype}{value.shape}")
        return _open_memory(watch, path, value, layout)
    if package in ("numpy", "sympy", "mpmath") and not kind.__name__.endswith(_CONSTANTS_OF_NUMPY):
        raise Unwatchable(f"it uses {path}, a {name} whose state is not watched")
    if kind.__name__ == "ScriptFunction":
        text = str(value.inlined_graph)
    elif isinstance(value, logging.Logger):
        text = f"{value.name} {watch.probe(path, value.getEffectiveLevel)}"
    elif kind.__module__.startswith("torch.distributed"):
        # A mesh, a group or a placement.
        text = repr(group_names_of(value) or getattr(value, "group_name", value))
    elif kind.__module__.startswith("fusee"):
        return name, [(f"{path}.function", value.function)] if hasattr(value, "function") else []
    elif kind.__module__.startswith("torch.amp"):
        text = repr([getattr(value, each, None) for each in AUTOCAST_STATE])
    else:
        text = repr(value)
    return f"{name} {re.sub(' at 0x[0-9a-f]+', '', text)}", []


def open_dtensor(watch: Watch, path: str, tensor: Any) -> tuple[str, Parts]:
    shard = watch.probe(path, functools.partial(getattr, tensor, LOCAL_TENSOR))
    parts = [(f"{path}.{LOCAL_TENSOR}", shard), (f"{path}.device_mesh", tensor.device_mesh)]
    return f"DTensor{list(tensor.shape)} {tensor.placements}", parts


def describe_layout(tensor: torch.Tensor) -> str:
    with without_torch_function():
        strides = tensor.stride() if tensor.layout == torch.strided and not tensor.is_nested else tensor.layout
        sizes = None if tensor.is_nested else list(tensor.shape)
        return f"{tensor.dtype}{sizes} {strides} on {tensor.device} {tensor.requires_grad}"


def describe_result(tensor: torch.Tensor) -> tuple[Any, ...]:
    """For a transcript: the dtype and the sizes."""
    with without_torch_function():
        return str(tensor.dtype), *(() if tensor.is_nested or torch.nn.parameter.is_lazy(tensor) else tensor.shape)


def describe_variable(key: bytes | None, value: Any) -> tuple[str, str]:
    """The path and the description. That is only a digest, since the environment holds secrets."""
    path = "os.environ" if key is None else f"os.environ[{os.fsdecode(key)!r}]"
    return path, "not set" if value is ABSENT else f"text with the digest {digest(repr(value).encode())}"


def value_of_slot(slot: Any, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return ABSENT


def _open_memory(watch: Watch, path: str, value: Any, layout: str) -> tuple[str, Parts]:
    if (size := getattr(value, "nbytes", None) or sys.getsizeof(value)) > _MOST_BYTES:
        raise Unwatchable(f"it uses {path}, an array of {size} bytes, and only {_MOST_BYTES} are watched")
    read = value.tobytes if hasattr(value, "tobytes") else functools.partial(bytes, value)
    return f" {layout} {digest(watch.probe(path, read))}", []


def _open_cached_function(watch: Watch, path: str, function: Any) -> tuple[str, Parts]:
    held = [x for x in gc.get_referents(function) if x is not attributes_of(function)]
    count = watch.probe(path, lambda: function.cache_info().currsize or None)
    watch.probe(path, lambda: function.cache_info().misses or None)
    watch.probe(path, lambda: str([*map(id, gc.get_referents(function))]) if count else None)
    # A bounded cache keeps its keys and results in links, which its dict cannot show.
    results = [x for x in held if type(x) is not dict] if function.cache_info().maxsize else held
    return f" with {count} results", [(f"part {i} of {path}", x) for i, x in enumerate(results)]


def _value_of_variable(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
