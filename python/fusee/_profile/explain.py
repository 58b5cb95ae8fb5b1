"""Runs a model once, and measures each program that it was compiled to."""

from __future__ import annotations

import collections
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
from fusee._execute.variant import Variant
from fusee._native import Phase, tensor_in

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
        self._programs.append(_MeasuredProgram(variant, device))
        variant.intercept(self._programs[-1].run)

    def chose_format(self, names: tuple[str, ...], note: _native.WeightNote) -> None:
        for name in names or ["(unnamed)"]:
            _native.note_weight(self._found, name, note)

    def fell_back(self, problem: str) -> None:
        _native.note_fallback(self._found, problem)

    def explanation(self) -> _native.Explanation:
        measurements = [program.measurement for program in self._programs if program.measurement]
        calibration = self._options["calibration"]
        error = calibration.result.error if calibration else None
        _native.finish_explanation(self._found, measurements, torch.get_num_threads(), error)
        return self._found


class _MeasuredProgram:
    """Repeats a variant's first call in a way that changes nothing.

    The repeats write to copies of the inputs. They do not run call-outs, but take the results of the real call.
    """

    def __init__(self, variant: Variant, device: _native.Device | None) -> None:
        self._fallbacks = {(index, Phase.WHOLE) for index, call in enumerate(variant.call_outs) if call.is_fallback}
        self._device = device
        self.measurement: Any = None

    def run(self, runner: _native.Runner, arguments: Any, call_out: Callable[..., None], capture: int) -> Any:
        is_first = self.measurement is None
        results = self._measure(runner, arguments, call_out) if is_first else runner.run(arguments, call_out, capture)
        if results is not None:
            self.measurement.calls += 1
        return results

    def _measure(self, runner: _native.Runner, arguments: tuple[Any, ...], call_out: Callable[..., None]) -> Any:
        before = {position: _copy(arguments[position]) for position in runner.written()}
        # In the order of the calls. A step in a loop makes many, and one in a branch may make none.
        given: collections.deque[list[torch.UntypedStorage]] = collections.deque()
        seconds: dict[tuple[int, Phase], float] = collections.defaultdict(float)

        def record(arguments: Any, index: int, operands: Any, results: Any, integers: Any, phase: Phase) -> None:
            start = time.perf_counter()
            call_out(arguments, index, operands, results, integers, phase)
            seconds[index, phase] += time.perf_counter() - start
            given.append([tensor_in(result).untyped_storage().clone() for result in results if phase != Phase.START])

        def replay(arguments: Any, index: int, operands: Any, results: Any, integers: Any, phase: Phase) -> None:
            for result, saved in zip(results, given[0], strict=False):
                tensor_in(result).untyped_storage().copy_(saved)
            given.rotate(-1)

        earlier = _native.counters()
        results = runner.run(arguments, record)
        if results is None:
            return None
        tokens = [_native.counters()[name] - earlier[name] for name in ("tokens", "tokens_skipped")]
        repeats: list[tuple[float, list[float]]] = []
        while len(repeats) < 3 or (len(repeats) < _REPEATS and sum(x for x, _ in repeats) < _SECONDS_PER_GRAPH):
            copies = tuple(_copy(before[i]) if i in before else value for i, value in enumerate(arguments))
            self._wait()
            start = time.perf_counter()
            _, step_seconds = runner.run_timed(copies, replay)
            self._wait()
            repeats.append((time.perf_counter() - start, step_seconds))
        called = [(seconds[step], step in self._fallbacks) for step in runner.call_out_steps()]
        device = self._device.name if self._device else ""
        self.measurement = _native.Measurement(runner.notes(), runner.footprint(arguments), called, repeats, device)
        self.measurement.padding = _native.Padding(*tokens, runner.padding_obstacle())
        return results

    def _wait(self) -> None:
        if self._device is not None and torch.cuda.is_initialized():
            _native.synchronize()


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).copy_(tensor)
