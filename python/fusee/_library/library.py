"""`fusee.Library`: users' operators, kernels, passes and patterns."""

from __future__ import annotations

import ctypes
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusee import _native
from fusee._aten.operators import describe
from fusee._core.dtypes import TORCH_DTYPES
from fusee._core.internals import DispatchKey, OpOverload, OpOverloadPacket, can_decompose, overload_of, packet_name
from fusee._custom.c_kernels import CKernel
from fusee._custom.definitions import DEFINED, adopt, define, find
from fusee._custom.kernels import Key
from fusee._custom.signatures import check_signature
from fusee._library.pattern_examples import traced_pattern
from fusee._record.extensions import Extensions
from fusee._record.patterns import PATTERNS
from fusee._record.recorder import Recorder

Operator = str | OpOverload | OpOverloadPacket

_KEYS = {"Python": Key.Python, "CPU": Key.CPU, "CUDA": Key.CUDA, "OpenCL": Key.OpenCL}


class Handle:
    """Keeps one registration in force, until `remove`, or until both it and its library are dropped."""

    def __init__(self, *undo: Callable[[], object]) -> None:
        Extensions.in_force.add(id(self))
        self._undo: list[Callable[[], object]] = [*undo, functools.partial(Extensions.in_force.discard, id(self))]

    def remove(self) -> None:
        undo, self._undo = self._undo, []
        for step in undo:
            step()

    __del__ = remove


class Library:
    """Registrations with Fusee's dispatcher. They reach the graphs that are compiled while they are in force."""

    def __init__(self, namespace: str) -> None:
        """Operators are defined in `namespace`, and looked for there if their name has none."""
        if not (isinstance(namespace, str) and namespace.isidentifier() and namespace.isascii()):
            raise ValueError(f"fusee: a library's namespace must be an identifier, not {namespace!r}.")
        self._namespace = namespace
        self._handles: list[Handle] = []
        Recorder.extensions_type = Extensions

    def __enter__(self) -> Library:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Removes all that it has registered. Its operators stay defined."""
        while self._handles:
            self._handles.pop().remove()

    def define(self, schema: str) -> OpOverload:
        """Defines an operator, such as `scale(Tensor x, float by=2.) -> Tensor`, which `torch.ops` then has too."""
        qualified = self._qualified(schema.strip())
        if not qualified.startswith(f"{self._namespace}::") or self._namespace in ("aten", "prim", "prims"):
            raise ValueError(f"fusee: a library defines operators only in a namespace of its own, unlike {qualified}.")
        return define(qualified, _caller())

    def shape_rule(self, op: Operator, function: Callable[..., Any]) -> Handle:
        """`function` gets tensors without elements, and returns such tensors for the results."""
        found = self._find(op)
        if found not in DEFINED:
            raise ValueError(
                f"fusee: {found.name()} takes its shape rule from PyTorch: see torch.library.register_fake."
            )
        return self._add(found, Key.Meta, function)

    def decomposition(self, op: Operator, function: Callable[..., Any]) -> Handle:
        """`function` is traced in place of the operator, so that what it calls is compiled with the rest."""
        return self._add(self._find(op), Key.Composite, function)

    def kernel(self, op: Operator, key: str, function: Callable[..., Any]) -> Handle:
        """A program for the device `key` calls `function`, which may be a C function from ctypes.

        For the key "Python", it is instead called with fake tensors while the graph is recorded.
        """
        found, native_key = self._find(op), _key_named(key)
        about = describe(found)
        by_data = torch.Tag.dynamic_output_shape in found.tags
        if native_key != Key.Python and (about.gives_view or about.changes_view or by_data):
            raise ValueError(f"fusee: {found.name()} gives views or sizes that depend on data, which a kernel cannot.")
        if isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
            if native_key not in (Key.CPU, Key.OpenCL):
                raise ValueError(f"fusee: a C function works on the host's memory, and cannot serve the key {key!r}.")
            adopt(found)
            function = CKernel(found, function, _caller())
        return self._add(found, native_key, function)

    def fallback(self, key: str, function: Callable[..., Any]) -> Handle:
        """`function(op, *args, **kwargs)` serves the operators that have nothing else for `key`."""
        _check_callable(function)
        return self._keep(_native.add_function(None, _key_named(key), function, _caller(), _warn).remove)

    def graph_pass(self, name: str, function: Callable[[list[_native.Node]], Any]) -> Handle:
        """`function` gets a graph's nodes in order, and returns a dict from nodes to their replacements."""
        _check_callable(function)
        return self._keep(_named(_native.add_pass, name, function, TORCH_DTYPES).remove)

    def pattern(
        self,
        name: str,
        search: Callable[..., torch.Tensor],
        replace: Callable[..., torch.Tensor],
        examples: Sequence[torch.Tensor],
    ) -> Handle:
        """Wherever a graph computes `search(*tensors)`, of any sizes, it computes `replace(*tensors)` instead."""
        pattern = traced_pattern(name, search, replace, examples)
        reserved = _named(_native.add_pattern_name, name)
        PATTERNS[name] = pattern
        return self._keep(functools.partial(PATTERNS.pop, name), reserved.remove)

    def table(self, op: Operator) -> str:
        """What each key runs for the operator, and where that was registered."""
        found = self._find(op)
        adopt(found)
        return _native.table(found.name())

    def _qualified(self, name: str) -> str:
        return name if "::" in name.partition("(")[0] else f"{self._namespace}::{name}"

    def _find(self, op: Operator) -> OpOverload:
        if isinstance(op, OpOverloadPacket):
            op = packet_name(op)
        found = find(self._qualified(op)) if isinstance(op, str) else overload_of(op)
        if not isinstance(found, OpOverload):
            raise ValueError(f"fusee: there is no operator {op!r}. An overload is named as in 'aten::add.Tensor'.")
        return found

    def _add(self, op: OpOverload, key: _native.Key, function: Callable[..., Any]) -> Handle:
        if describe(op).is_query or _is_taken_apart(op):
            raise ValueError(
                f"fusee: {op.name()} never reaches Fusee, since PyTorch answers it or takes it apart first. "
                "Register for its parts, or add a pattern."
            )
        place = _caller()
        adopt(op)
        check_signature(op, function, place)
        return self._keep(_native.add_function(op.name(), key, function, place, _warn).remove)

    def _keep(self, *undo: Callable[[], object]) -> Handle:
        handle = Handle(*undo)
        self._handles.append(handle)
        return handle


def _is_taken_apart(op: OpOverload) -> bool:
    whole = (DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd)
    has_kernel = any(map(op.has_kernel_for_dispatch_key, whole))
    in_python = {DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd} & op.py_kernels.keys()
    return bool(in_python) or (can_decompose(op) and not has_kernel)


def _key_named(key: str) -> _native.Key:
    if key not in _KEYS:
        raise ValueError(
            f"fusee: {key!r} is no key for a kernel. The keys are {', '.join(_KEYS)}; see also `shape_rule` and "
            "`decomposition`."
        )
    return _KEYS[key]


def _check_callable(function: object) -> None:
    if not callable(function):
        raise TypeError(f"fusee: {function!r} is not a function.")


def _named(add: Callable[..., _native.Handle], *arguments: Any) -> _native.Handle:
    try:
        return add(*arguments)
    except RuntimeError as error:
        raise ValueError(str(error)) from None


def _caller() -> str:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown place"


def _warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=1)
