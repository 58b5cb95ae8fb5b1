"""The state that a model's code reads besides its arguments: attributes, classes, closures, globals and settings.

A snapshot walks from the model along all that a `Reading` names. It describes each value for the cache's key, finds the
tensors, and watches each place that could change. A value that it can neither see into nor trust is a refusal.
"""

import builtins
import collections
import dataclasses
import enum
import functools
import gc
import operator
import os
import sys
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from fusee._aten.padded_encoder import unpatched
from fusee._aten.torchao import inner_tensors, is_from_torchao, is_torchao_tensor, torchao_version
from fusee._core.dtensors import is_dtensor
from fusee._core.frozen import ReleasedWeight
from fusee._core.internals import IS_PARAMETER, LOCAL_TENSOR, MEMBER_TABLES, STATE_DICT_TABLES, without_torch_function
from fusee._core.internals.names import VMAP_MODULE
from fusee._direct import purity
from fusee._direct.bytecode import REFLECTIVE_BUILTINS, Chain, digest_of_code
from fusee._direct.contents import PLAIN_VALUES, Parts, Unwatchable, digest, open_contents, open_trusted
from fusee._direct.reading import Reading, kind_of
from fusee._direct.routing import Router
from fusee._direct.watch import ABSENT, Watch
from fusee._native import attributes_of

# Fusee keeps what it has compiled for a model under this name.
OWN_ATTRIBUTE = "_fusee"
# Caches of Python's, and a hash in transformers' generation configs that is salted anew in each process.
_SKIPPED = frozenset({OWN_ATTRIBUTE, "_original_object_hash", "_abc_impl", "__slotnames__", "__warningregistry__"})
_UNREAD_BY_FORWARD = frozenset(vars(torch.nn.Module())) - Reading().attributes - set(STATE_DICT_TABLES)
# A class holds these outside its dict.
_NAMES_OF_CLASSES = ("__name__", "__qualname__")
_OF_EVERY_CLASS = frozenset({"__dict__", "__weakref__", "__doc__", "__module__", "__annotations__", "__orig_bases__"})
_OF_EVERY_MODULE = frozenset(
    {"__builtins__", "__loader__", "__spec__", "__doc__", "__cached__", "__file__", "__path__"}
)
_ABOUT_RANKS = ("is_initialized", "get_rank", "get_world_size")
_MOST_VALUES = 2_000_000
_GETTING_ATTRIBUTES = (operator.attrgetter, operator.methodcaller)
_BUILTINS = (
    *(types.BuiltinFunctionType, types.MethodWrapperType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
)
# An attribute that no code has named yet: its path, the dict that holds it, its name, and its place in the watch.
Unread = tuple[str, dict[str, Any], str, int | None]


class Setting(NamedTuple):
    """A root that stands for what `read` gives: a number or a string."""

    read: Callable[[], Any]


class Snapshot:
    """The `add` methods follow a reading that is still growing."""

    def __init__(self, roots: dict[str, Any], reading: Reading) -> None:
        self.description: dict[str, str] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        # All but the plain values, and their paths by their `id`.
        self.objects: list[Any] = []
        self.paths: dict[int, str] = {}
        # By the `id` of an inner tensor, the one of torchao's that wraps it.
        self.wrappers: dict[int, torch.Tensor] = {}
        self.watch = Watch()
        # Why no trace can stand for code that reads this state.
        self.refusal: str | None = None
        # The `id` of the code of each function that it has found.
        self.codes: set[int] = set()
        # By the same: a library's cache of that function's results, and how often it had missed when last asked.
        self._caches: dict[int, tuple[Any, int]] = {}
        # Whether it has tensors that eager cannot compute with alone: shards, or weights that were released.
        self.has_partial_weights = False
        self.has_lazy_weights = False
        self._reading = reading
        self._entries: set[tuple[int, Any]] = set()
        self._c_bases: dict[type, type] = {}
        self._unread_by_name: dict[str | tuple[str, str], list[Unread]] = collections.defaultdict(list)
        self._unread_by_kind: dict[str, list[Unread]] = collections.defaultdict(list)
        self._modules: list[tuple[str, dict[str, Any]]] = []
        self._unrun: dict[types.CodeType, list[tuple[str, types.FunctionType]]] = collections.defaultdict(list)
        self._walk([*roots.items(), ("torch.Tensor", torch.Tensor)])
        for namespace, chain in reading.chains:
            self.add_chain(namespace, chain)
        for key in reading.variables:
            self.add_variable(key)
        if not reading.attributes.isdisjoint(_ABOUT_RANKS):
            self._walk([("this process's rank", Setting(_place_among_ranks))])
        if "__subclasses__" in reading.attributes:
            self._refuse("it asks for the subclasses of a class, which cannot be watched")
        for (ask, *arguments), path in reading.questions.items():
            self._walk([(path, self.watch.probe(path, functools.partial(ask, *arguments)))])

    def add_attributes(self, names: Iterable[str]) -> None:
        for name in names:
            self._walk(self._read(self._unread_by_name.pop(name, ())))
            self._walk(
                [part for path, items in self._modules if name in items for part in self._entry(path, items, name)]
            )

    def add_own_attributes(self, kinds_and_names: Iterable[tuple[str, str]]) -> None:
        for key in kinds_and_names:
            if key in self._unread_by_name:
                self._walk(self._read(self._unread_by_name.pop(key)))

    def add_reflected(self, kind: str | None) -> None:
        """None stands for all."""
        for each in list(self._unread_by_kind) if kind is None else [kind]:
            self._walk(self._read(self._unread_by_kind.pop(each, ())))

    def add_code(self, code: types.CodeType) -> None:
        for path, function in self._unrun.pop(code, ()):
            self._walk(self._closure(path, function))

    def add_chain(self, namespace: dict[str, Any], chain: Chain) -> None:
        """Of a module that it only passes through, nothing else counts."""
        if namespace is not sys.modules and chain[0] not in namespace and chain[0] in vars(builtins):
            self._walk(self._entry(str(namespace.get("__name__")), namespace, chain[0]))
            if chain[0] in REFLECTIVE_BUILTINS:
                return
            namespace = vars(builtins)
        for number, name in enumerate(chain, 1):
            path = "sys.modules" if namespace is sys.modules else str(namespace.get("__name__"))
            value = namespace.get(name)
            parts = self._entry(
                path, namespace, name, is_passed := type(value) is types.ModuleType and number < len(chain)
            )
            if not is_passed:
                return self._walk(parts)
            if parts:
                self.description[parts[0][0]] = kind_of(value)
            namespace = vars(value)

    def add_variable(self, key: Any) -> None:
        """Only a digest is described, since the environment holds secrets."""
        values: Any = os.environ._data  # type: ignore[attr-defined]
        if key is None:
            self.watch.items("os.environ", values)
        value = sorted(values.items()) if key is None else self.watch.entry("os.environ", values, key)
        path = "os.environ" if key is None else f"os.environ[{os.fsdecode(key)!r}]"
        self.description[path] = (
            "not set" if value is ABSENT else f"text with the digest {digest(repr(value).encode())}"
        )

    def paths_of_weights(self) -> list[str]:
        return [self.paths[id(self.wrappers.get(id(x), x))] for x in self.tensors.values()]

    def is_cache_miss(self, code: types.CodeType) -> bool:
        """For a function that is being entered: whether a library's cache has called it, to keep the result."""
        if id(code) not in self._caches:
            return False
        cache, before = self._caches[id(code)]
        self._caches[id(code)] = cache, cache.cache_info().misses
        return cache.cache_info().misses != before

    def _refuse(self, reason: str) -> tuple[str, Parts]:
        self.refusal = self.refusal or reason
        return "unknown", []

    def _walk(self, parts: Parts) -> None:
        pending, description = parts[::-1], self.description
        while pending:
            path, value = pending.pop()
            if path in description:
                path = f"{path} #{len(description)}"
            if type(value) in PLAIN_VALUES:
                description[path] = repr(value)
            elif id(value) in self.paths and type(value) is not tuple:
                description[path] = f"the same as {self.paths[id(value)]}"
            else:
                self.paths[id(value)] = path
                self.objects.append(value)
                try:
                    description[path], parts = self._open(path, value)
                except Unwatchable as reason:
                    description[path], parts = self._refuse(str(reason))
                except Exception as error:  # Its class is the user's, and may do anything.
                    description[path], parts = self._refuse(f"it uses {path}, and looking into that raised {error!r}")
                if len(description) + len(pending) + len(parts) > _MOST_VALUES:
                    self._refuse(f"it can reach more than {_MOST_VALUES} Python values, such as {path}")
                    return
                pending += reversed(parts)

    def _open(self, path: str, value: Any) -> tuple[str, Parts]:
        """What it is, and its parts."""
        kind = type(value)
        if kind is types.FunctionType:
            return self._open_function(path, value)
        if issubclass(kind, type):
            return self._open_class(value)
        if issubclass(kind, torch.Tensor):
            return self._open_tensor(path, value)
        if issubclass(kind, types.ModuleType):
            return self._open_module(value)
        if issubclass(kind, _BUILTINS):
            return self._open_builtin(path, value)
        if kind is Setting:
            return str(self.watch.probe(path, value.read)), []
        if kind is dataclasses.Field:
            return f"the field {value.name}", []
        if value is os.environ:
            return "os.environ", []
        if purity.is_trusted(kind.__module__) and not issubclass(kind, torch.nn.Module | dict | list | tuple):
            return open_trusted(self.watch, path, value)
        if issubclass(kind, torch.nn.Module) and any(base.__name__ == "ScriptModule" for base in kind.__mro__):
            return self._refuse(f"it uses {path}, a ScriptModule whose state Python cannot see")
        if issubclass(kind, enum.Enum):
            parts = [(f"{path}.{name}", getattr(value, name)) for name in ("name", "value")]
            return kind_of(value), parts + self._open_object(path, value)
        base = self._c_base_of(kind)
        if base is functools._lru_cache_wrapper and (inner := _installed_function(value.__wrapped__)):
            # What a package has cached is taken to stay so. The user's cache is state like any other.
            self._caches[id(inner.__code__)] = value, value.cache_info().misses
            return f"a cache of {inner.__module__}.{inner.__qualname__}", []
        if base in _GETTING_ATTRIBUTES:
            self._reflect_on_all()
        contents, parts = open_contents(self.watch, path, value, base)
        if base is not kind or attributes_of(value) is not None:
            parts += self._open_object(path, value)
        return f"{kind.__qualname__}{contents}", parts

    def _c_base_of(self, kind: type) -> type:
        if kind not in self._c_bases:
            self._c_bases[kind] = next(filter(purity.is_written_in_c, kind.__mro__))
        return self._c_bases[kind]

    def _open_builtin(self, path: str, function: Any) -> tuple[str, Parts]:
        owner = getattr(function, "__self__", None)
        is_bound = owner is not None and not issubclass(type(owner), types.ModuleType)
        name = f"{getattr(function, '__module__', None) or 'builtin'}.{function.__qualname__}"
        if is_bound and type(owner).__name__ != "PyCapsule" and not type(owner).__name__.startswith("pybind11"):
            return name, [(f"{path}.__self__", owner)]
        if function.__name__ in REFLECTIVE_BUILTINS:
            self._reflect_on_all()
        if purity.is_pure_builtin(function):
            return name, []
        if purity.is_setting(function) and (setting := self._setting(path, function)) is not ABSENT:
            return name, [(f"{path}()", setting)]
        return self._refuse(f"it calls {path}, which is not known to be pure")

    def _setting(self, path: str, read: Callable[[], Any]) -> Any:
        try:
            return self.watch.probe(path, read)
        except (TypeError, RuntimeError):  # It takes arguments.
            return ABSENT

    def _reflect_on_all(self) -> None:
        if not self._reading.reflects_on_all:
            self._reading.reflects_on_all = True
            self.add_reflected(None)

    def _open_tensor(self, path: str, tensor: Any) -> tuple[str, Parts]:
        if is_dtensor(tensor):
            self.has_partial_weights = True
            shard = self.watch.probe(path, functools.partial(getattr, tensor, LOCAL_TENSOR))
            parts = [(f"{path}.{LOCAL_TENSOR}", shard), (f"{path}.device_mesh", tensor.device_mesh)]
            return f"DTensor{list(tensor.shape)} {tensor.placements}", parts
        if is_torchao_tensor(tensor):
            self.wrappers.update(dict.fromkeys(map(id, inner_tensors(tensor).values()), tensor))
            self.watch.identity(path, tensor)
            parts = self._attributes(path, vars(tensor), kind_of(tensor), reads_all=True)
            return f"{kind_of(tensor)} {torchao_version()} {tensor.dtype}{list(tensor.shape)}", parts
        if torch.nn.parameter.is_lazy(tensor):
            self.has_lazy_weights = True
            self.watch.identity(path, tensor)
            return "a lazy weight", []
        self.tensors[path] = tensor
        self.has_partial_weights |= type(tensor) is ReleasedWeight
        with without_torch_function():
            strides = tensor.stride() if tensor.layout == torch.strided and not tensor.is_nested else tensor.layout
            sizes = None if tensor.is_nested else list(tensor.shape)
            text = f"{tensor.dtype}{sizes} {strides} on {tensor.device} {tensor.requires_grad}"
        if type(tensor) is ReleasedWeight:
            return f"{text} {getattr(tensor, IS_PARAMETER)}", []
        parts = self._attributes(path, vars(tensor), kind_of(tensor), {IS_PARAMETER})
        return f"{text} {isinstance(tensor, torch.nn.Parameter)}", parts

    def _attributes(
        self, path: str, items: dict[str, Any], kind: str, skipped: Any = (), reads_all: bool = False
    ) -> Parts:
        """Those that the code may have read. The rest wait until it may."""
        may_read, now = self._reading.may_read, []
        for name, place in self.watch.keys(path, items):
            if name not in _SKIPPED and name not in skipped and not _is_plain_router(name, items):
                unread = path, items, name, place
                if reads_all or may_read(kind, name) or _is_special(name, items):
                    now.append(unread)
                else:
                    self._unread_by_name[name].append(unread)
                    self._unread_by_name[kind, name].append(unread)
                    self._unread_by_kind[kind].append(unread)
        return self._read(now)

    def _read(self, unread: Iterable[Unread]) -> Parts:
        parts = []
        for path, items, name, place in unread:
            if place is None:
                parts += self._entry(path, items, name)
            elif (id(items), name) not in self._entries and (value := unpatched(items.get(name, ABSENT))) is not ABSENT:
                self._entries.add((id(items), name))
                self.watch.value(place, value)
                parts.append((f"{path}.{name}", value))
        return parts

    def _entry(self, path: str, items: dict[str, Any], name: str, only_watch: bool = False) -> Parts:
        """Nothing, if it has been met before."""
        key = id(items), (name, only_watch)
        if key in self._entries or name in _SKIPPED:
            return []
        self._entries.add(key)
        return [(f"{path}.{name}", self.watch.entry(path, items, name))]

    def _open_object(self, path: str, value: Any) -> Parts:
        kind, attributes, parts = type(value), attributes_of(value), []
        self.watch.identity(path, value)
        if attributes is not None and issubclass(kind, torch.nn.Module):
            members = [name for name in MEMBER_TABLES if type(attributes.get(name)) is dict]
            for name in members:
                self.watch.items(path, attributes[name])
                parts += [(f"{path}.{key}", member) for key, member in attributes[name].items()]
                self.paths.setdefault(id(attributes[name]), f"{path}.{name}")
            parts += self._attributes(path, attributes, kind_of(value), _UNREAD_BY_FORWARD)
        elif attributes is not None:
            parts += self._attributes(path, attributes, kind_of(value), reads_all=is_from_torchao(kind))
        for base in kind.__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if type(slot) is types.MemberDescriptorType:
                    read, store = functools.partial(_value_of_slot, slot, value), functools.partial(slot.__set__, value)
                    parts.append((f"{path}.{name}", self.watch.probe(f"{path}.{name}", read, store)))
        return [*parts, (f"{path}.__class__", kind)]

    def _open_class(self, kind: type) -> tuple[str, Parts]:
        name = kind_of(kind)
        if self._c_base_of(kind) is kind:
            if kind in _GETTING_ATTRIBUTES:
                self._reflect_on_all()
            is_known = purity.is_pure_class(kind) or kind is threading.local
            return (f"class {name}", []) if is_known else self._refuse(f"it uses {name}, which is not known to be pure")
        if purity.is_trusted(kind.__module__) and not issubclass(kind, torch.nn.Module):
            return f"class {name}", []
        self.watch.identity(name, kind)
        (attributes,) = gc.get_referents(vars(kind))  # The dict behind the read-only view.
        bases = [(f"base {i} of {name}", base) for i, base in enumerate((*kind.__bases__, type(kind)))]
        parts = self._attributes(name, attributes, name, _OF_EVERY_CLASS) + bases
        for each in () if purity.is_library(kind.__module__) else _NAMES_OF_CLASSES:
            if each in self._reading.attributes:
                parts.append((f"{name}.{each}", Setting(functools.partial(getattr, kind, each))))
        return f"class {name}", parts

    def _open_module(self, module: types.ModuleType) -> tuple[str, Parts]:
        """One that is passed around as a value, so that any attribute that the code names may be its own."""
        kind, items, path = kind_of(module), vars(module), module.__name__
        parts: Parts = [] if type(module) is types.ModuleType else [(f"{path}.__class__", type(module))]
        if purity.is_library(path):
            # Its keys change with each import of a submodule. All that a computed name finds in PyTorch's is code.
            self._modules.append((path, items))
            names = sorted(self._reading.attributes.intersection(items))
            if path.partition(".")[0] not in ("torch", "numpy", "math", "operator"):
                self._unread_by_kind[kind] += [(path, items, name, None) for name in items if name[:2] != "__"]
                if self._reading.reflects_on_all or kind in self._reading.reflected:
                    parts += self._read(self._unread_by_kind.pop(kind))
            return kind, parts + [part for name in names for part in self._entry(path, items, name)]
        return kind, parts + self._attributes(path, items, kind, _OF_EVERY_MODULE)

    def _open_function(self, path: str, function: types.FunctionType) -> tuple[str, Parts]:
        code, module = function.__code__, function.__globals__.get("__name__")
        text = f"function {module}.{function.__qualname__}"
        if purity.is_trusted(module):
            # What it wraps may be the user's. The functions of C that it holds are its own business.
            cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
            parts = [(f"{path}.<{name}>", self.watch.cell(path, cell)) for name, cell in cells]
            wrapped = [(name, x) for name, x in parts if callable(x) and not isinstance(x, _BUILTINS)]
            return text, parts if module == VMAP_MODULE else wrapped
        self.codes.add(id(code))
        parts = self._attributes(path, vars(function), kind_of(function))
        if code not in self._reading.codes:
            self._unrun[code].append((path, function))
            return text, parts
        return f"{text} {digest_of_code(code)}", parts + self._closure(path, function)

    def _closure(self, path: str, function: types.FunctionType) -> Parts:
        self.watch.identity(path, function)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        parts = [(f"{path}.<{name}>", self.watch.cell(f"{path}.<{name}>", cell)) for name, cell in cells]
        if function.__code__.co_kwonlyargcount:
            self.watch.probe(path, functools.partial(getattr, function, "__kwdefaults__"))
        defaults = [(f"{path}.{name}", getattr(function, name)) for name in ("__defaults__", "__kwdefaults__")]
        return parts + [part for part in defaults if part[1] is not None]


def _is_special(name: Any, items: dict[str, Any]) -> bool:
    """Whether Python may call it without the code naming it."""
    return type(name) is not str or (name.startswith("__") and callable(items.get(name)))


def _is_plain_router(name: Any, items: dict[str, Any]) -> bool:
    """One that stands for the class's own `forward` is as good as absent."""
    return name == "forward" and type(router := items.get(name)) is Router and router.stands_for_class


def _place_among_ranks() -> str:
    ranks = torch.distributed
    return (
        f"{ranks.get_rank()} of {ranks.get_world_size()}" if ranks.is_available() and ranks.is_initialized() else "none"
    )


def _installed_function(value: Any) -> types.FunctionType | None:
    is_installed = isinstance(value, types.FunctionType) and purity.is_installed(value.__code__, value.__module__)
    return value if is_installed else None


def _value_of_slot(slot: Any, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return ABSENT


def first_difference(before: dict[str, str], now: dict[str, str]) -> str | None:
    for path in now | before:
        if before.get(path) != now.get(path):
            return f"{path} is {now.get(path, 'gone')}, but was {before.get(path, 'not there')}"
    return None
