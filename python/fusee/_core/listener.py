"""Lets `fusee.explain` see what is compiled, and what falls back, while it runs a model."""

from contextvars import ContextVar
from typing import Any, Protocol

from fusee import _native


class CompileListener(Protocol):
    def compiled(self, variant: Any, device: _native.Device | None) -> None: ...
    def chose_format(self, names: tuple[str, ...], note: _native.WeightNote) -> None: ...
    def fell_back(self, problem: str) -> None: ...


listener: ContextVar[CompileListener | None] = ContextVar("fusee.listener", default=None)
