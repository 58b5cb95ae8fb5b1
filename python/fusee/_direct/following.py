"""Follows a model's code line by line, and has a snapshot take in what each line can touch before it runs."""

import collections
import contextlib
import contextvars
import functools
import gc
import importlib.util
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusee._core.internals import MEMBER_TABLES, SUBMODULES
from fusee._core.internals.names import GRADIENT_TRANSFORMS
from fusee._direct import purity
from fusee._direct.bytecode import Chain, Line, lines_of
from fusee._direct.reading import Reading
from fusee._native import Snapshot, attributes_of, kind_of

Frame = types.FrameType
Tracing = Callable[[Frame, str, Any], Any]

_WITHOUT_ATTRIBUTES = frozenset({type(None), bool, int, float, str, bytes, types.BuiltinFunctionType})
_ENVIRONMENT = type(os.environ)
# The trusted functions that the follower has to know of.
_NOTICED = frozenset(
    {"callHandlers", "isEnabledFor", "import_module", "_find_and_load", "__instancecheck__", "__subclasscheck__"}
)
# PyTorch calls these again from inside a function mode.
_OPERATORS = ("torch.nn.", "torch.functional")
# Trusted code calls these, for the model.
_ALWAYS_FOLLOWED = (*_OPERATORS, GRADIENT_TRANSFORMS)
_METHODS_OF_C = (types.MethodDescriptorType, types.WrapperDescriptorType)
_LISTS_OF_MODULES = torch.nn.ModuleList | torch.nn.ModuleDict | torch.nn.Sequential
_OF_THE_OBJECT_ITSELF = ("__dict__", "__class__", "__getattribute__", "__getattr__", "__setattr__", "__reduce_ex__")
# How far a reflective line is taken to reach into containers, as in `getattr(self.blocks[0][1], name)`.
_DEEPEST = 4


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


@contextlib.contextmanager
def tracing_calls(on_call: Tracing | None) -> Iterator[None]:
    """The collector pauses meanwhile, since the finalizers that it runs would seem to be the model's code."""
    outer = sys.gettrace()
    with collector_paused():
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(outer)


def is_signal_handler(frame: Frame) -> bool:
    """For a frame that is being entered: whether it is given the frame that it interrupts."""
    arguments = [x for each in frame.f_locals.values() for x in (each if type(each) is tuple else (each,))]
    return any(argument is frame.f_back for argument in arguments)


class Follower:
    """`on_call` is the function for `sys.settrace`. `leave` is called where tracing would disturb the code."""

    def __init__(self, roots: dict[str, Any], leave: Callable[[], None]) -> None:
        self.reading = Reading()
        self.snapshot = Snapshot(roots, self.reading)
        self.refusal: str | None = None
        # The lines that have run, by the `id` of their code.
        self.lines: dict[int, set[int]] = {}
        # Whether a function is running that will not run again, since a library caches its result.
        self.is_filling_cache = False
        self._leave = leave
        self._local: dict[int, Tracing] = {}
        # The classes that each method's `self` has had.
        self._selves: dict[int, set[type]] = {}
        self._held: list[Any] = []
        self._nested: set[int] = set()
        self._chains: set[tuple[int, Chain]] = set()
        # Those that start at a module which is about to be imported.
        self._awaited: list[Chain] = []
        self._passing_over = 0
        self._reflecting: dict[int, Line] = {}
        self._reflected: set[int] = set()

    def on_call(self, frame: Frame, *_: Any) -> Tracing | None:
        if self._passing_over:
            return None
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if purity.is_trusted(module):
            return self._enter_trusted(frame, module) if code.co_name in _NOTICED else None
        # PyTorch's machinery uses the same libraries for its own ends.
        is_for_model = id(code) in self.snapshot.codes or (frame.f_back and frame.f_back.f_trace)
        if not is_for_model and purity.is_library(module) and not str(module).startswith(_ALWAYS_FOLLOWED):
            return None
        if self.snapshot.is_cache_miss(code):
            self.is_filling_cache = True
            return self._pass_over(frame, lambda _: setattr(self, "is_filling_cache", False))
        if id(code) not in self._local:
            if (module, code.co_name) in purity.TRUSTED_FUNCTIONS or is_signal_handler(frame):
                return self._pass_over(frame)
            if module == "os" and isinstance(frame.f_locals.get("self"), _ENVIRONMENT):
                return self._enter_environment(frame)
            if purity.transforms_functions(module):
                self.refusal = f"it calls {module}.{code.co_name}, which takes a function"
                self._leave()
                return None
            self._guarded(self._begin, code, module)
            if id(code) not in self._local:
                return None
        if id(code) in self._selves and (kind := type(frame.f_locals.get("self"))) not in self._selves[id(code)]:
            self._selves[id(code)].add(kind)
            lines = lines_of(code)
            self._note_own(
                {kind}, {name for x in self.lines[id(code)] & lines.keys() for name in lines[x].own_attributes}
            )
        return self._local[id(code)]

    @contextlib.contextmanager
    def unfollowed(self) -> Iterator[None]:
        self._passing_over += 1
        try:
            yield
        finally:
            self._passing_over -= 1

    def _guarded(self, step: Callable[..., None], *args: Any) -> None:
        """An error here would reach the model's code as one of its own."""
        try:
            step(*args)
        except Exception as error:
            self.refusal = self.refusal or f"following its code raised {error!r}"

    def _enter_trusted(self, frame: Frame, module: Any) -> Tracing | None:
        name = frame.f_code.co_name
        if module == "logging" and name == "callHandlers":
            self.refusal = self.refusal or "it writes to a log"
        elif module == "logging" and name == "isEnabledFor":
            logger, level = frame.f_locals["self"], frame.f_locals["level"]
            self.reading.questions[logger.isEnabledFor, level] = f"whether {logger.name} logs at the level {level}"
        elif module == "abc":
            return self._enter_abstract_check(frame)
        elif not str(module).startswith(("importlib", "_frozen_importlib")):
            return None
        return self._pass_over(frame, self._note_module if name == "import_module" else self._note_awaited)

    def _enter_abstract_check(self, frame: Frame) -> Tracing | None:
        """A later `register` can turn a no into a yes."""
        caller, variables = frame.f_back, frame.f_locals
        if not caller or not caller.f_trace or purity.is_library(caller.f_globals.get("__name__")):
            return None
        base, kind = variables["cls"], variables["subclass"] if "subclass" in variables else type(variables["instance"])

        def until_return(_: Frame, event: str, answer: Any) -> Any:
            if event == "return" and answer is False:
                self.reading.questions[issubclass, kind, base] = f"whether {kind_of(kind)} is a {kind_of(base)}"
            return until_return

        return until_return

    def _pass_over(self, frame: Frame, on_return: Callable[[Any], None] | None = None) -> Tracing:
        def until_return(_: Frame, event: str, result: Any) -> Any:
            if event == "return":
                self._passing_over -= 1
                if on_return:
                    on_return(result)
            return until_return

        self._passing_over += 1
        frame.f_trace_lines = False
        return until_return

    def _enter_environment(self, frame: Frame) -> Tracing:
        name, variables = frame.f_code.co_name, frame.f_locals
        key = variables.get("key") if name in ("__getitem__", "__setitem__", "__delitem__") else None
        key = os.fsencode(key) if isinstance(key, str | bytes) else None
        if key not in self.reading.variables:
            self.reading.variables.append(key)
            self.snapshot.add_variable(key)
        return self._pass_over(frame)

    def _begin(self, code: types.CodeType, module: Any) -> None:
        reading, lines = self.reading, lines_of(code)
        done = self.lines[id(code)] = set()
        reading.codes.add(code)
        self._held.append(code)
        self._nested.update(id(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
        self._note_attributes({code.co_name})
        self.snapshot.add_code(code)
        if not purity.is_library(module):
            reading.files.add(code.co_filename)
        is_found = id(code) in self.snapshot.codes or id(code) in self._nested
        if not is_found and set(code.co_freevars) - {"__class__"}:
            self.refusal = self.refusal or f"it calls {module}.{code.co_name}, whose closure cannot be found"
        if any(line.own_attributes for line in lines.values()):
            self._selves[id(code)] = set()
        reflective = {number for number, line in lines.items() if line.is_reflective}

        def on_event(frame: Frame, event: str, result: Any) -> Any:
            number = frame.f_lineno
            if event == "line":
                if number not in done:
                    done.add(number)
                    self._guarded(self._note_line, frame, lines.get(number) or Line())
                if reflective:
                    self._reflecting.pop(id(frame), None)
                    if number in reflective:
                        self._guarded(self._reflect, frame, lines[number])
            elif event == "return" and self._reflecting:
                self._reflecting.pop(id(frame), None)
                if line := self._reflecting.get(id(frame.f_back)):
                    self._guarded(self._open, result, line, 0)
            return on_event

        self._local[id(code)] = on_event

    def _note_line(self, frame: Frame, line: Line) -> None:
        self._note_attributes(line.attributes)
        self._note_own(self._selves.get(id(frame.f_code), set()), line.own_attributes)
        for chain in line.globals:
            self._note_chain(frame.f_globals, chain)
        for module, *names in line.imports:
            self._note_chain(
                sys.modules, (importlib.util.resolve_name(module, frame.f_globals.get("__package__")), *names)
            )

    def _note_chain(self, namespace: dict[str, Any], chain: Chain) -> None:
        if (id(namespace), chain) not in self._chains:
            self._chains.add((id(namespace), chain))
            self.reading.chains.append((namespace, chain))
            if namespace is sys.modules and chain[0] not in namespace:
                self._awaited.append(chain)
            else:
                self.snapshot.add_chain(namespace, chain)

    def _note_attributes(self, names: set[str]) -> None:
        if new := names - self.reading.attributes:
            self.reading.attributes |= new
            self.snapshot.add_attributes(sorted(new))

    def _note_own(self, kinds: set[type], names: set[str]) -> None:
        for kind in kinds if names else ():
            if issubclass(kind, type | types.ModuleType | torch.Tensor):
                self._note_attributes(names)
            elif (
                new := {(kind_of(base), name) for base in kind.__mro__ for name in names} - self.reading.own_attributes
            ):
                self.reading.own_attributes |= new
                self.snapshot.add_own_attributes(sorted(new))

    def _note_module(self, module: Any) -> None:
        if isinstance(module, types.ModuleType):
            self._note_chain(sys.modules, (module.__name__,))

    def _note_awaited(self, _: Any) -> None:
        awaited, self._awaited = self._awaited, []
        for chain in awaited:
            if chain[0] in sys.modules:
                self.snapshot.add_chain(sys.modules, chain)
            else:
                self._awaited.append(chain)

    def _reflect(self, frame: Frame, line: Line) -> None:
        """The line computes the name of an attribute, so all attributes of whatever it has at hand count."""
        self._reflecting[id(frame)] = line
        variables = frame.f_locals
        chains = [(variables, chain) for chain in line.locals] + [(frame.f_globals, chain) for chain in line.operands]
        if ("super",) in line.operands:
            chains += [(variables, (name,)) for name in frame.f_code.co_varnames[:1]]
        for namespace, (first, *rest) in chains:
            value = namespace.get(first)
            for name in rest:
                found = None if name in _OF_THE_OBJECT_ITSELF else _attribute(value, name)
                # A method of C may give anything that its object holds, and no event shows what.
                if found is None or isinstance(found, _METHODS_OF_C):
                    break
                value = found
            self._open(value, line, 0)

    def _open(self, value: Any, line: Line, depth: int) -> None:
        kind = type(value)
        if kind in _WITHOUT_ATTRIBUTES or depth > _DEEPEST:
            return
        for item in _items_of(value):
            self._open(item, line, depth + 1)
        if not issubclass(kind, type | types.ModuleType) and line.reflects_twice:
            for item in list((attributes_of(value) or {}).values()):
                self._open(item, line, depth + 1)
        for name in line.attributes if depth else ():
            self._open(_attribute(value, name), line, depth + 1)
        owner = value if issubclass(kind, type | types.ModuleType) else kind
        if id(owner) not in self._reflected:
            self._reflected.add(id(owner))
            self._held.append(owner)
            for name in map(kind_of, owner.__mro__ if isinstance(owner, type) else [owner]):
                if name not in self.reading.reflected:
                    self.reading.reflected.add(name)
                    self.snapshot.add_reflected(name)


def _items_of(value: Any) -> list[Any]:
    """What C can take out of an object."""
    kind = type(value)
    if issubclass(kind, _LISTS_OF_MODULES):
        return list(attributes_of(value).get(SUBMODULES, {}).values())
    if issubclass(kind, dict):
        return list(dict.values(value))
    if issubclass(kind, list | tuple | set | frozenset | collections.deque):
        return list(value)
    if issubclass(kind, weakref.ref):
        return [weakref.ref.__call__(value)]
    if kind is contextvars.ContextVar:
        with contextlib.suppress(LookupError):
            return [value.get()]
    if issubclass(kind, threading.local):
        return list(vars(value).values())
    return gc.get_referents(value) if kind in (types.MappingProxyType, functools._lru_cache_wrapper) else []


def _attribute(value: Any, name: str) -> Any:
    """None if it would take code to find it. That code's result is then seen when it returns."""
    is_class = issubclass(type(value), type)
    own = {} if is_class else attributes_of(value) or {}
    classes = (value if is_class else type(value)).__mro__
    tables = [own.get(table) for table in MEMBER_TABLES]
    for table in (own, *(x for x in tables if isinstance(x, dict)), *map(vars, classes)):
        if name in table:
            found = table[name]
            with contextlib.suppress(AttributeError, TypeError):
                return found.__get__(value) if type(found) is types.MemberDescriptorType else found
    return None
