"""The compiled variants of one stage."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental import _config as symbolic_config

from fusee import _native
from fusee._core.options import Options
from fusee._record.compiled_graph import Variants
from fusee._record.stage_symbols import Place, StageSymbols
from fusee._record.stage_trace import Exit, StageGraph, StageTrace
from fusee._record.symbols import NeedsExample

if TYPE_CHECKING:
    from fusee._execute.compiled_program import AnyVariant

# Beyond this many, the assumptions are evidently no more general than the sizes themselves.
_MOST_SYMBOLIC = 8


class Stage(Variants):
    """Compiles when it is first reached, so that real sizes steer its schedules.

    The first variant takes no size for a special case, and so serves 0 and 1 too. Others follow only if an operator
    had to decide something about a size, as `x[:3]` does.
    """

    _graph: StageGraph
    _trace_type = StageTrace

    def __init__(self, graph: StageGraph, options: Options) -> None:
        super().__init__(graph, options)
        self.graph = graph
        self._symbolic: list[tuple[AnyVariant, list[Place]]] = []
        self._attempts = 0
        self._counter = "stages"

    def run(self, values: list[Any]) -> tuple[Exit, Sequence[Any]] | None:
        """How the stage ended and what it gave, or None if its nodes must run in PyTorch."""
        arguments = tuple(
            torch.tensor(value, dtype=torch.float64, device="cpu") if type(value) is float else value
            for value in values
        )
        try:
            fitting = self._find(arguments) or self._add_symbolic(values, arguments)
            outputs = fitting[0].run(fitting[1]) if fitting else None
            if outputs is None and not self._runs_eagerly:
                outputs = self._run_specialized(arguments)
        except _native.Unsupported as reason:
            self._give_up(reason)
            return None
        return None if outputs is None else (self._graph.exits[outputs[0]], outputs[1:])

    def _find(self, arguments: tuple[Any, ...]) -> tuple[AnyVariant, tuple[Any, ...]] | None:
        for variant, places in self._symbolic:
            extended = (*arguments, *[place.of(arguments) for place in places])
            if variant.fits(extended):
                return variant, extended
        return None

    def _add_symbolic(self, values: list[Any], arguments: tuple[Any, ...]) -> tuple[AnyVariant, tuple[Any, ...]] | None:
        with self._lock:
            if self._attempts == 0:
                self._graph.check_arguments(values)
                self._attempts += 1
                inputs = enumerate(self._graph.inputs)
                self._graph.floats = {key: position for position, key in inputs if type(values[position]) is float}
                # What fails only for the sizes that stand in for this call's is no fault. The rest fails again below.
                with contextlib.suppress(RuntimeError, IndexError, NeedsExample, _native.Unsupported):
                    self._compile_symbolic(values, arguments, is_general=True)
            if not self._find(arguments) and self._attempts < _MOST_SYMBOLIC and not self._runs_eagerly:
                try:
                    self._compile_symbolic(values, arguments, is_general=False)
                    self._attempts += 1
                except NeedsExample as need:
                    self._note(need)
                    self._attempts = _MOST_SYMBOLIC
        return self._find(arguments)

    def _compile_symbolic(self, values: list[Any], arguments: tuple[Any, ...], is_general: bool) -> None:
        self._graph.symbols = symbols = StageSymbols(values, self._graph.suggestions(), is_general)
        with symbolic_config.patch(backed_size_oblivious=is_general):  # type: ignore[attr-defined]
            variant = self._compile(arguments, symbolic_mode=FakeTensorMode(shape_env=symbols.shape_env))
        self._symbolic.append((variant, [place for place, _ in symbols.sources]))

    def _count_compile(self) -> None:
        _native.count(self._counter, 1)
        self._counter = "graphs"
