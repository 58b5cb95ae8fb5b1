"""Keeps the model's code from noticing that it runs on fakes, and from doing anything that its real run did not."""

import contextlib
import gc
import math
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.types import py_sym_types

from fusee._core.internals import FakeTensor
from fusee._core.internals.names import CHECKS, LOOP_MODULE
from fusee._core.patching import patched
from fusee._direct import purity
from fusee._direct.bytecode import lines_of
from fusee._direct.effects import Abandon
from fusee._direct.following import is_signal_handler, tracing_calls
from fusee._direct.witness import Followed
from fusee._native import Snapshot

_NUMBERS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_CALCULATIONS = [
    f"__{side}{name}__" for name in ("mul", "pow", "lshift", "truediv", "floordiv", "mod") for side in ("", "r")
]


class Rehearsal:
    """The run on fakes. It is abandoned before any line that the witness has not run, whose effects nobody has seen."""

    def __init__(self, followed: Followed, snapshot: Snapshot, shape_env: Any) -> None:
        self._lines, self._snapshot, self._symbols = followed.lines, snapshot, shape_env.var_to_range
        # Only at fixed sizes does an operator's error that the model catches recur at each call.
        self.passes_errors = followed.has_raised and not self._symbols
        # Kept, in case the code catches it.
        self.stop: Abandon | None = None
        # A frame's variable that is about to get a size's value, and has to get the size itself.
        self._converted: tuple[types.FrameType, str, Any] | None = None

    def abandon(self, reason: str, is_about_sizes: bool = True) -> Abandon:
        self.stop = self.stop or Abandon(reason, is_about_sizes)
        return self.stop

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with self._sizes_as_numbers(), tracing_calls(self._on_call):
                yield
        finally:
            self._remove_fakes()
        if self.stop:
            raise self.stop

    def _on_call(self, frame: types.FrameType, *_: Any) -> Any:
        code = frame.f_code
        if id(code) in self._lines and not self._snapshot.is_cache_miss(code):
            frame.f_trace_lines = not purity.is_library(frame.f_globals.get("__name__"))
            return self._on_line
        is_called_by_model = frame.f_back is not None and frame.f_back.f_trace is not None
        is_known = not is_called_by_model or purity.is_library(frame.f_globals.get("__name__"))
        if not is_known and not is_signal_handler(frame):
            raise self.abandon(f"it calls {code.co_name} only while it is traced")
        return None

    def _on_line(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if self._converted and self._converted[0] is frame:
            (_, variable, size), self._converted = self._converted, None
            frame.f_locals[variable] = size
        if event == "line":
            code, number = frame.f_code, frame.f_lineno
            if number not in self._lines[id(code)]:
                raise self.abandon(f"it reaches {code.co_filename}:{number} only while it is traced")
            if "type" in code.co_names and _may_ask_type_of_size(frame, bool(self._symbols)):
                raise self.abandon(f"it asks for the type of a size at {code.co_filename}:{number}")
        return self._on_line

    def _is_asked_by_model(self) -> bool:
        frame: Any = sys._getframe(2)
        while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
            frame = frame.f_back
        return frame.f_trace == self._on_line and frame.f_trace_lines

    @contextlib.contextmanager
    def _sizes_as_numbers(self) -> Iterator[None]:
        """To the model's own code a size is an `int`, and a comparison a `bool`. Text and keys fix a size at its value.

        `int` and `len` must give a real `int`, which fixes the size too, unless that goes straight into a variable.
        """

        def method(name: str, number: type, original: Any) -> Callable[..., Any]:
            def call(size: Any, *args: Any) -> Any:
                return getattr(number(size), name)(*args) if self._is_asked_by_model() else original(size, *args)

            return call

        def comparing(original: Any) -> Callable[..., Any]:
            def call(size: Any, other: Any) -> Any:
                answer = original(size, other)
                if type(answer) is not torch.SymBool or not self._is_asked_by_model():
                    return answer
                frame = sys._getframe(1)
                if answer.node.hint is None and _takes_symbolic_condition(frame):
                    return answer
                try:
                    return bool(answer)
                except GuardOnDataDependentSymNode:
                    line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                    raise self.abandon(about_data(line), is_about_sizes=False) from None

            return call

        def calculating(name: str, original: Any) -> Callable[..., Any]:
            def call(size: Any, other: Any) -> Any:
                if isinstance(other, (int, float, *py_sym_types)) and self._is_asked_by_model():
                    if not _stays_in_range(name, other):
                        return getattr(int(size), name)(other if type(other) in (int, float) else int(other))
                    divisor = size if name.startswith("__r") else other
                    if name.endswith(("div__", "mod__")) and divisor == 0:
                        raise ZeroDivisionError
                return original(size, other)

            return call

        def converting(original: Any) -> Callable[..., Any]:
            def call(size: Any) -> Any:
                frame = sys._getframe(1)
                line = lines_of(frame.f_code).get(frame.f_lineno) if frame.f_trace == self._on_line else None
                if not (line and line.conversion and frame.f_lasti in line.conversion[1] and frame.f_trace_lines):
                    return original(size)
                self._converted = frame, line.conversion[0], math.trunc(size) if type(size) is torch.SymFloat else size
                return 0

            return call

        def class_of(number: type) -> property:
            return property(lambda size: number if self._is_asked_by_model() else type(size))

        with contextlib.ExitStack() as stack:
            for kind, number in _NUMBERS.items():
                # Assigning to `__class__` would change the class's own class.
                (members,) = gc.get_referents(vars(kind))
                members["__class__"] = class_of(number)
                for name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__") if number is not bool else ():
                    stack.enter_context(patched(kind, name, comparing(getattr(kind, name))))
                # These patches also make Python look the class's members up again, before and after.
                for name in ("__repr__", "__format__", "__hash__"):
                    stack.enter_context(patched(kind, name, method(name, number, getattr(kind, name))))
                stack.callback(members.pop, "__class__")
            for name in _CALCULATIONS:
                stack.enter_context(patched(torch.SymInt, name, calculating(name, getattr(torch.SymInt, name))))
            for kind, name in ((torch.SymInt, "__int__"), (torch.SymInt, "__index__"), (torch.SymFloat, "__int__")):
                stack.enter_context(patched(kind, name, converting(getattr(kind, name))))
            yield

    def _remove_fakes(self) -> None:
        """The real run stored what was there already, such as its argument, and this one has stored the fake of it."""
        for change in self._snapshot.watch.changes():
            stored = change.new if isinstance(change.new, set) else [change.new]
            if change.store and any(isinstance(x, (FakeTensor, *py_sym_types)) for x in stored):
                change.store(change.old)
            self.stop = Abandon(change.as_reason(), has_effect=True)


def about_data(line: str) -> str:
    return f"its Python code depends on data at {line}"


def _stays_in_range(name: str, other: Any) -> bool:
    """Python's integers have no limit, but compiled code has 64 bits for a size, and so a hash of one would wrap."""
    if type(other) is not int:
        return type(other) is not torch.SymInt or not name.endswith(("pow__", "shift__"))
    most = {"__mul__": 1 << 32, "__rmul__": 1 << 32, "__pow__": 3, "__lshift__": 32, "__rpow__": 1, "__rlshift__": 0}
    return abs(other) <= most.get(name, abs(other))


def _takes_symbolic_condition(frame: types.FrameType) -> bool:
    """Whether a comparison of numbers from data goes to a check or a loop. Other code could tell it from a `bool`."""
    line, caller = lines_of(frame.f_code).get(frame.f_lineno), frame.f_back
    is_checked = line is not None and not line.attributes.isdisjoint(CHECKS)
    return is_checked or (caller is not None and caller.f_globals.get("__name__") == LOOP_MODULE)


def _may_ask_type_of_size(frame: types.FrameType, has_symbols: bool) -> bool:
    """Nothing can make `type` say `int`."""
    line = lines_of(frame.f_code).get(frame.f_lineno)
    if line is None or not any(chain[0] == "type" for chain in line.globals):
        return False
    names_size = not line.attributes.isdisjoint(("item", "tolist", *(("shape", "size", "numel") * has_symbols)))
    return names_size or any(type(frame.f_locals.get(chain[0])) in py_sym_types for chain in line.locals)
