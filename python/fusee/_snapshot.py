"""All that a model's Python code can read besides its arguments: attributes, classes, closures and globals.

A snapshot describes that state for the cache's key, finds the tensors in it, and can tell quickly that it still holds.
"""

import collections
import functools
import gc
import hashlib
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.modules import module as modules

from fusee import _native
from fusee._dtensors import is_dtensor
from fusee._trees import VALUES

# Their code and state go with PyTorch's version and Python's, or have no bearing on a graph.
_TRUSTED = frozenset({"torch", "fusee", "sympy", "mpmath", "numpy", *sys.stdlib_module_names})
_TRANSPARENT = (types.SimpleNamespace, torch.nn.Module, collections.UserDict, collections.UserList)
_UNREAD_BY_FORWARD = frozenset(vars(torch.nn.Module())) - {
    *("training", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
}
# Fusee keeps what it has compiled for a model under this name.
OWN_ATTRIBUTE = "_fusee"
# transformers keeps a hash of a generation config's other attributes, which is salted anew in each process.
_SKIPPED = frozenset({OWN_ATTRIBUTE, "_original_object_hash"})
_MOST_VALUES = 2_000_000
_PLAIN_VALUES = frozenset(VALUES)


def is_trusted(module_name: str | None) -> bool:
    package = str(module_name).partition(".")[0]
    return package in _TRUSTED or package.startswith("namedtuple_")


@functools.lru_cache(maxsize=8192)
def _digest_of(code: types.CodeType) -> str:
    def text(constant: Any) -> str:
        if isinstance(constant, types.CodeType):
            return _digest_of(constant)
        return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)

    constants = repr((code.co_names, [text(constant) for constant in code.co_consts]))
    return hashlib.sha256(code.co_code + constants.encode(errors="backslashreplace")).hexdigest()[:16]


class Snapshot:
    def __init__(self, root: Any) -> None:
        self.description: dict[str, str] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        # Each DTensor, and its shard.
        self.shards: list[tuple[Any, torch.Tensor]] = []
        self.paths: dict[int, str] = {}
        # The lists that `_native.is_unchanged` takes.
        self.watched: tuple[list[Any], list[Any], list[Any]] = ([], [], [])
        # Functions that remember their results, and how many they had computed.
        self.memos: list[tuple[Any, int]] = []
        # False if it holds something that the description cannot tell from another of its kind.
        self.is_described = True
        self._held: list[Any] = []
        self._read: set[tuple[int, str]] = set()
        self._add("model", root)
        self._add("PyTorch's forward hooks", modules._global_forward_hooks)
        self._add("PyTorch's forward pre-hooks", modules._global_forward_pre_hooks)

    def add_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        """`names` are those that some code mentions, and so also those that it may look up in a module."""
        for name in names:
            if (id(namespace), name) in self._read:
                continue
            self._read.add((id(namespace), name))
            if name in namespace and not name.startswith("__"):
                self.watched[1].extend((namespace, name, namespace[name]))
                self._add(f"{namespace.get('__name__')}.{name}", namespace[name])

    def is_unchanged(self) -> bool:
        return _native.is_unchanged(*self.watched)

    def restore(self) -> None:
        whole, entries, cells = map(iter, self.watched)
        for container in whole:
            items = [next(whole) for _ in range(next(whole) * (1 if isinstance(container, list) else 2))]
            if isinstance(container, list):
                container[:] = items
            elif not _native.is_unchanged([container, len(items) // 2, *items], [], []):
                kind = collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
                kind.clear(container)  # type: ignore[arg-type]
                for key, value in zip(items[::2], items[1::2], strict=True):
                    kind.__setitem__(container, key, value)  # type: ignore[arg-type]
        for namespace, name, value in zip(entries, entries, entries, strict=True):
            namespace[name] = value
        for cell, value in zip(cells, cells, strict=True):
            cell.cell_contents = value

    def _add(self, path: str, value: Any) -> None:
        pending = [(path, value)]
        while pending:
            path, value = pending.pop()
            if type(value) in _PLAIN_VALUES or isinstance(value, VALUES):
                self.description[path] = repr(value)
            elif id(value) in self.paths and type(value) is not tuple:
                self.description[path] = f"the same as {self.paths[id(value)]}"
            else:
                self.paths[id(value)] = path
                self._held.append(value)
                self.description[path], parts = self._open(path, value)
                pending += reversed(parts)
            if len(self.description) > _MOST_VALUES:
                raise _native.Unsupported(f"it can reach more than {_MOST_VALUES} Python values, such as {path}")

    def _open(self, path: str, value: Any) -> tuple[str, list[tuple[str, Any]]]:
        """What it is, and its parts."""
        kind = type(value)
        if isinstance(value, torch.Tensor):
            if is_dtensor(value):
                return self._open_dtensor(path, value)
            self.tensors[path] = value
            strides = value.stride() if value.layout == torch.strided and not value.is_nested else value.layout
            return f"{value.dtype}{list(value.shape)} {strides} on {value.device} {value.requires_grad}", []
        if isinstance(value, dict):
            self._watch(value)
            parts = [(f"{path}[{_key_text(key)}]", item) for key, item in dict.items(value)]
            return f"{kind.__name__}({', '.join(map(_key_text, dict.keys(value)))})", parts
        if isinstance(value, list | tuple):
            if isinstance(value, list):
                self.watched[0].extend((value, len(value), *value))
            return f"{kind.__name__} of {len(value)}", [(f"{path}[{i}]", item) for i, item in enumerate(value)]
        if isinstance(value, set | frozenset):
            return repr(sorted(map(_key_text, value))), []
        if isinstance(value, type):
            return f"class {value.__module__}.{value.__qualname__}", self._open_class(value)
        if kind is types.FunctionType:
            return self._open_function(path, value)
        if kind is types.MethodType:
            return "a method", [(path + ".__self__", value.__self__), (path + ".__func__", value.__func__)]
        if isinstance(value, functools.partial):
            return "a partial", [(f"{path}.{name}", getattr(value, name)) for name in ("func", "args", "keywords")]
        if isinstance(value, types.ModuleType):
            return f"module {value.__name__}", []
        if kind is functools._lru_cache_wrapper:
            self.memos.append((value, value.cache_info().misses))
            return "a function with a cache", [(path + ".__wrapped__", value.__wrapped__)]
        is_open = isinstance(value, _TRANSPARENT) or kind.__module__ == "argparse" or not is_trusted(kind.__module__)
        if is_open and (type(getattr(value, "__dict__", None)) is dict or hasattr(kind, "__slots__")):
            return kind.__qualname__, self._open_object(path, value)
        if kind.__module__ == "numpy" and hasattr(value, "tobytes"):
            return f"{value.dtype}{value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}", []
        if kind.__module__.startswith("torch.distributed") or hasattr(kind, "__members__"):
            # A mesh, a group, a placement, or one of PyTorch's enumerations.
            text = repr(getattr(value, "_dim_group_names", None) or getattr(value, "group_name", value))
            self.is_described &= " at 0x" not in text
            return f"{kind.__qualname__} {text}", []
        if not is_trusted(kind.__module__):
            self.is_described = False
        is_named = kind.__module__.startswith("torch._ops") or kind is types.BuiltinFunctionType
        return (
            f"{kind.__qualname__} {getattr(value, '__module__', '')}.{value.__name__}"
            if is_named
            else kind.__qualname__,
            [],
        )

    def _open_dtensor(self, path: str, tensor: Any) -> tuple[str, list[tuple[str, Any]]]:
        self.shards.append((tensor, tensor._local_tensor))
        parts = [(f"{path}.{name}", getattr(tensor, name)) for name in ("_local_tensor", "device_mesh")]
        return f"DTensor{list(tensor.shape)} {tensor.placements}", parts

    def _watch(self, items: dict[Any, Any]) -> None:
        self.watched[0].extend((items, len(items)))
        for pair in dict.items(items):
            self.watched[0].extend(pair)

    def _open_object(self, path: str, value: Any) -> list[tuple[str, Any]]:
        attributes = getattr(value, "__dict__", {})
        self._watch(attributes)
        unread = _UNREAD_BY_FORWARD if isinstance(value, torch.nn.Module) else ()
        parts = [(path + ".__class__", type(value))]
        for name, item in attributes.items():
            if name in ("_parameters", "_buffers", "_modules") and unread and type(item) is dict:
                self._watch(item)
                parts += [(f"{path}.{key}", member) for key, member in item.items()]
            elif name not in unread and name not in _SKIPPED:
                parts.append((f"{path}.{name}", item))
        slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
        return parts + [(f"{path}.{name}", getattr(value, name, None)) for name in slots]

    def _open_class(self, kind: type) -> list[tuple[str, Any]]:
        if is_trusted(kind.__module__):
            return []
        name = f"{kind.__module__}.{kind.__qualname__}"
        parts: list[tuple[str, Any]] = [(f"{name}.__bases__", kind.__bases__)]
        (attributes,) = gc.get_referents(vars(kind))  # The dict behind the read-only view.
        for key, item in attributes.items():
            function = item.fget if isinstance(item, property) else getattr(item, "__func__", item)
            if isinstance(function, types.FunctionType) or not key.startswith("__"):
                self.watched[1].extend((attributes, key, item))
                parts.append((f"{name}.{key}", function))
        return parts

    def _open_function(self, path: str, function: types.FunctionType) -> tuple[str, list[tuple[str, Any]]]:
        code = function.__code__
        parts: list[tuple[str, Any]] = []
        if not is_trusted(function.__globals__.get("__name__")):
            parts += [
                (path + ".__defaults__", function.__defaults__),
                (path + ".__kwdefaults__", function.__kwdefaults__),
            ]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                self.watched[2].extend((cell, cell.cell_contents))
            except ValueError:  # It has not been assigned yet.
                continue
            parts.append((f"{path}.<{name}>", cell.cell_contents))
        return f"function {function.__qualname__} {_digest_of(code)}", parts


def _key_text(key: Any) -> str:
    """Without addresses, which differ from process to process."""
    if isinstance(key, tuple):
        return f"({', '.join(map(_key_text, key))})"
    return repr(key) if isinstance(key, (*VALUES, type)) else getattr(key, "__qualname__", type(key).__qualname__)


def first_difference(before: dict[str, str], now: dict[str, str]) -> str | None:
    for path in now | before:
        if before.get(path) != now.get(path):
            return f"{path} is {now.get(path, 'gone')}, but was {before.get(path, 'not there')}"
    return None
