"""A graph's compiled variants, the choice among them at each call, and the way back to PyTorch."""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fusee import _native
from fusee._core.falling_back import fall_back
from fusee._core.internals import FakeTensorMode, TracingContext
from fusee._core.locks import new_lock
from fusee._core.options import Options
from fusee._execute.storages import Group, group_by_storage, whole_storage
from fusee._record.dynamo_graph import DynamoGraph
from fusee._record.graph_recording import GraphRecording

if TYPE_CHECKING:
    from fusee._execute.compiled_program import AnyVariant

# Each holds code and an arena, so a size that is new at every call must not keep adding more.
_MOST_SPECIALIZATIONS = 64
# For one call's sizes. Each answers in its own way what operators have asked about numbers from data.
_MOST_FOR_DATA = 16


class Variants:
    """Compiles a graph, and keeps the variants that are for exactly one call's sizes, numbers and overlaps."""

    _trace_type = GraphRecording

    def __init__(self, graph: DynamoGraph, options: Options) -> None:
        self._graph = graph
        self._options = options
        self._general: AnyVariant | None = None
        self._specialized: dict[Hashable, list[AnyVariant]] = {}
        self._addressed: set[int] = set()
        self._runs_eagerly = False
        # Whether a check on data may end a call after it has run operators in PyTorch.
        self._may_start_over = False
        self._warned_of: set[str] = set()
        self._lock = new_lock()

    def run_compiled(self, arguments: tuple[Any, ...]) -> Sequence[Any] | None:
        """None if the call has to run in PyTorch."""
        general, outputs, numbers, journal = self._general, None, (), None
        try:
            if general and self._may_start_over:
                journal = _native.Journal()
                outputs = journal.attempt(general.run, arguments)
            elif general:
                outputs = general.run(arguments)
        except _native.CheckFailed as failure:
            numbers = failure.numbers
        if outputs is None and not self._runs_eagerly:
            try:
                outputs = self._run_specialized(arguments, numbers, journal)
            except _native.Unsupported as reason:
                self._give_up(reason)
                # Other data may well be served.
                self._runs_eagerly = not numbers
        if outputs is None:
            _native.count("fallback_calls", 1)
        return outputs

    def _run_specialized(
        self, arguments: tuple[Any, ...], numbers: Sequence[int | None] = (), journal: _native.Journal | None = None
    ) -> Sequence[Any]:
        """`numbers` and `journal` are those of an attempt at this call that a check has ended."""
        journal, tried = journal or _native.Journal(), list["AnyVariant"]()
        while len(tried) <= 2 * _MOST_FOR_DATA:
            groups = group_by_storage(arguments, self._addressed, self._general is None or bool(self._general.written))
            extended = (*arguments, *(whole_storage(arguments[group[0]]) for group in groups))
            try:
                tried.append(self._specialize(extended, groups, numbers, tried))
                outputs = journal.attempt(tried[-1].run, extended)
            except _native.NeedsExample as need:
                if not self._note(need):
                    raise _native.Unsupported("it depends on a size that is not among its arguments") from None
            except _native.CheckFailed as failure:
                numbers = failure.numbers
            else:
                if outputs is None:
                    raise _native.Unsupported("it writes an input that overlaps one of another dtype or storage")
                return outputs
        raise _native.Unsupported("its operators treat the numbers that it reads from data in too many ways")

    def _specialize(
        self, arguments: tuple[Any, ...], groups: list[Group], numbers: Sequence[int | None], tried: list[AnyVariant]
    ) -> AnyVariant:
        key = (
            tuple((x.dtype, x.device, x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in arguments),
            tuple(arguments[position].item().hex() for position in self._graph.floats.values()),
            tuple((group, *(arguments[position].storage_offset() for position in group)) for group in groups),
        )

        def untried() -> AnyVariant | None:
            return next((variant for variant in self._specialized.get(key, ()) if variant not in tried), None)

        if (variant := untried()) is None:
            with self._lock:
                if (variant := untried()) is None:
                    variant = self._compile(arguments, groups=groups, numbers=numbers)
                    self._specialized[key] = [variant, *self._specialized.get(key, ())][:_MOST_FOR_DATA]
                if len(self._specialized) > _MOST_SPECIALIZATIONS:
                    del self._specialized[next(iter(self._specialized))]
        return variant

    def _note(self, need: _native.NeedsExample) -> bool:
        """Returns whether recording again could end differently."""
        if need.addressed is None:
            return False
        self._addressed.add(need.addressed)
        return True

    def _compile(
        self,
        arguments: Sequence[Any],
        symbolic_mode: FakeTensorMode | None = None,
        groups: Sequence[Group] = (),
        numbers: Sequence[int | None] = (),
    ) -> AnyVariant:
        self._options.refuse_if_serving("its arguments overlap, or have sizes that no build serves")
        start = time.perf_counter()
        trace = self._trace_type(self._graph, arguments, symbolic_mode, groups, self._options, numbers)
        _native.log(f"recorded in {1000 * (time.perf_counter() - start):.1f} ms")
        self._report_missing(trace.missing)
        build = trace.build()
        self._may_start_over |= build.may_start_over
        variant = build.load(self._options)
        _native.count("graphs", 1)
        _native.count("compile_seconds", time.perf_counter() - start)
        return variant

    def _report_missing(self, missing: dict[str, str]) -> None:
        unreported = [place for name, place in missing.items() if name not in self._warned_of]
        if unreported:
            self._fall_back(f"cannot compile {'; '.join(unreported)}")
        self._warned_of.update(missing)

    def _give_up(self, reason: Exception) -> None:
        self._fall_back(f"cannot compile this graph: {reason}")
        self._runs_eagerly = True

    def _fall_back(self, problem: str) -> None:
        fall_back(problem, self._options)


class CompiledGraph(Variants):
    """The general variant serves all that Dynamo's guards let through, if it can. Other calls get specialized ones."""

    def __init__(self, module: fx.GraphModule, example_inputs: Sequence[Any], options: Options) -> None:
        super().__init__(DynamoGraph(module), options)
        self._attributes = self._graph.attributes
        context = TracingContext.try_get()
        arguments = self._graph.as_called(example_inputs)
        try:
            self._graph.check(arguments)
            if context is not None and isinstance(context.fake_mode, FakeTensorMode):
                self._general = self._compile(arguments, symbolic_mode=context.fake_mode)
        except _native.NeedsExample as need:
            self._note(need)
        except _native.Unsupported as reason:
            self._give_up(reason)

    def run(self, *arguments: Any) -> Any:
        outputs = self.run_compiled(arguments + self._attributes)
        return self._graph.module(*arguments) if outputs is None else outputs
