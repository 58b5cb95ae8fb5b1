"""Runs a model once, and measures each program that it was compiled to."""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fusee import _native
from fusee._core.internals import uncompiled
from fusee._core.internals.dynamo import dynamo_config
from fusee._core.listener import listener
from fusee._core.options import parse_options
from fusee._dynamo.backend import backend
from fusee._execute.calibrating import calibrate
from fusee._execute.call_outs import Phase
from fusee._execute.variant import Variant

_REPEATS = 9
# Repeats end early once they have taken this long.
_SECONDS_PER_GRAPH = 1.0


def explain(model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], options: Any) -> Any:
    if not callable(model):
        raise TypeError(f"fusee: explain takes a module or a function, not {type(model).__name__}.")
    if not isinstance(options, dict):
        raise TypeError(f"fusee: 'fusee_options' must be a dict, not {type(options).__name__}.")
    parsed = parse_options(None, options)
    model = uncompiled(model)
    session = _Session(getattr(model, "__name__", type(model).__name__), options | {"calibration": parsed.calibration})
    # What is compiled here must neither use up the recompiles of the user's own `torch.compile`, nor be denied one.
    apart: dict[str, Any] = {"isolate_recompiles": True}
    apart = {name: value for name, value in apart.items() if name in inspect.signature(torch.compile).parameters}

    def compile_with(chosen: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(model, backend=chosen, dynamic=False, **apart)

    token = listener.set(session)
    try:
        with torch.no_grad(), dynamo_config.patch(recompile_limit=1 << 16, accumulated_recompile_limit=1 << 16):
            if parsed.awaits_calibration:
                calibrate(
                    model, parsed, lambda exact: compile_with(functools.partial(backend, options=exact.for_dynamo()))
                )
            compile_with(session.backend)(*args, **kwargs)
    finally:
        listener.reset(token)
    return session.explanation()


class _Session:
    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self._options = options
        self._programs: list[_MeasuredProgram] = []
        self._found = _native.Explanation(name)

    def backend(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        end = getattr(module, "compile_subgraph_reason", None)
        if end is not None and end.graph_break:
            place = f", at {end.user_stack[-1].filename}:{end.user_stack[-1].lineno}" if end.user_stack else ""
            _native.note_break(self._found, str(end.reason).strip().partition("\n")[0] + place)
        return backend(module, example_inputs, options=self._options)

    def compiled(self, variant: Variant, device: _native.Device | None) -> None:
        variant.runner = program = _MeasuredProgram(variant, device)
        variant.runs_alone = False
        self._programs.append(program)

    def chose_format(self, names: tuple[str, ...], note: _native.WeightNote) -> None:
        for name in names or ["(unnamed)"]:
            _native.note_weight(self._found, name, note)

    def fell_back(self, problem: str) -> None:
        _native.note_fallback(self._found, problem)

    def explanation(self) -> _native.Explanation:
        measurements = [program.measurement for program in self._programs if program.measurement]
        error = calibration.result.error if (calibration := self._options["calibration"]) else None
        _native.finish_explanation(self._found, measurements, torch.get_num_threads(), error)
        return self._found


class _MeasuredProgram:
    """Stands in for a variant's runner, and repeats its first call in a way that changes nothing.

    The repeats write to copies of the inputs. They do not run call-outs, but take the results of the real call.
    """

    def __init__(self, variant: Variant, device: _native.Device | None) -> None:
        self._runner = variant.runner
        self._call_outs = variant.call_outs
        self._device = device
        self.measurement: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def run(self, arguments: tuple[Any, ...], call_out: Callable[..., None], capture: int) -> Any:
        is_first = self.measurement is None
        results = self._measure(arguments, call_out) if is_first else self._runner.run(arguments, call_out, capture)
        if results is not None:
            self.measurement.calls += 1
        return results

    def _measure(self, arguments: tuple[Any, ...], call_out: Callable[..., None]) -> Any:
        before = {position: _copy(arguments[position]) for position in self._runner.written()}
        given: dict[tuple[int, Phase], list[torch.UntypedStorage]] = {}
        # In the order of the steps: the seconds of each call-out, and whether it is a fallback.
        called: list[tuple[float, bool]] = []

        def record(arguments: Any, index: int, operands: Any, results: Any, integers: Any, phase: Phase) -> None:
            start = time.perf_counter()
            call_out(arguments, index, operands, results, integers, phase)
            is_fallback = phase == Phase.WHOLE and self._call_outs[index].is_fallback
            called.append((time.perf_counter() - start, is_fallback))
            given[index, phase] = [storage.clone() for storage, *_ in results if phase != Phase.START]

        def replay(arguments: Any, index: int, operands: Any, results: Any, integers: Any, phase: Phase) -> None:
            for (storage, *_), saved in zip(results, given[index, phase], strict=False):
                storage.copy_(saved)

        results = self._runner.run(arguments, record)
        if results is None:
            return None
        repeats: list[tuple[float, list[float]]] = []
        while len(repeats) < 3 or (len(repeats) < _REPEATS and sum(x for x, _ in repeats) < _SECONDS_PER_GRAPH):
            copies = tuple(_copy(before[i]) if i in before else value for i, value in enumerate(arguments))
            self._wait()
            start = time.perf_counter()
            _, step_seconds = self._runner.run_timed(copies, replay)
            self._wait()
            repeats.append((time.perf_counter() - start, step_seconds))
        notes, memory = self._runner.notes(), self._runner.footprint(arguments)
        self.measurement = _native.Measurement(notes, memory, called, repeats, getattr(self._device, "name", ""))
        return results

    def _wait(self) -> None:
        if self._device is not None and torch.cuda.is_initialized():
            _native.synchronize()


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).copy_(tensor)
