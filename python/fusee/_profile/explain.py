"""Runs a model once, and measures each program that it was compiled to."""

from __future__ import annotations

import functools
import inspect
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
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
from fusee._profile.explanation import Explanation, Graph, Kernel, Memory, Origin, Weight

_REPEATS = 9
# Repeats end early once they have taken this long.
_SECONDS_PER_GRAPH = 1.0


def explain(model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], options: Any) -> Explanation:
    if not callable(model):
        raise TypeError(f"fusee: explain takes a module or a function, not {type(model).__name__}.")
    if not isinstance(options, dict):
        raise TypeError(f"fusee: 'fusee_options' must be a dict, not {type(options).__name__}.")
    parsed = parse_options(None, options)
    model = uncompiled(model)
    session = _Session(options | {"calibration": parsed.calibration})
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
    return session.explanation(getattr(model, "__name__", type(model).__name__))


class _Session:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._programs: list[_MeasuredProgram] = []
        self._fallbacks: list[str] = []
        self._breaks: list[str] = []
        self._weights: list[Weight] = []

    def backend(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        end = getattr(module, "compile_subgraph_reason", None)
        if end is not None and end.graph_break:
            place = f", at {end.user_stack[-1].filename}:{end.user_stack[-1].lineno}" if end.user_stack else ""
            self._breaks.append(str(end.reason).strip().partition("\n")[0] + place)
        return backend(module, example_inputs, options=self._options)

    def compiled(self, variant: Variant, device: _native.Device | None) -> None:
        variant.runner = program = _MeasuredProgram(variant, device)
        variant.runs_alone = False
        self._programs.append(program)

    def chose_format(self, names: tuple[str, ...], note: _native.WeightNote) -> None:
        self._weights += [Weight(name, note.format or None, note.reason) for name in names or ["(unnamed)"]]

    def fell_back(self, problem: str) -> None:
        self._fallbacks.append(problem)

    def explanation(self, name: str) -> Explanation:
        programs = [program for program in self._programs if program.calls]
        ceilings = _Ceilings(torch.get_num_threads(), sum(program.memory.total for program in programs))
        on_cpu = any(program.device is None for program in programs)
        return Explanation(
            name,
            [program.graph(ceilings) for program in programs],
            list(dict.fromkeys(self._fallbacks)),
            list(dict.fromkeys(self._breaks)),
            ceilings.threads,
            ceilings.flops_per_second if on_cpu else None,
            ceilings.bytes_per_second(ceilings.model_bytes) if on_cpu else None,
            list(dict.fromkeys(self._weights)),
            calibration.result.error if (calibration := self._options["calibration"]) else None,
        )


class _Ceilings:
    """The CPU's, each measured when it is first needed."""

    def __init__(self, threads: int, model_bytes: int) -> None:
        self.threads = threads
        self.model_bytes = model_bytes
        self._measure_reading = functools.cache(_native.measure_bytes_per_second)

    @functools.cached_property
    def flops_per_second(self) -> float:
        return _native.measure_flops_per_second(self.threads)

    def bytes_per_second(self, held: float) -> float:
        """From the level of the memory that holds so many bytes."""
        return self._measure_reading(1 << min(max(int(held).bit_length() - 1, 16), 29), self.threads)

    def least_seconds(self, note: _native.Note) -> tuple[float, str]:
        """Between two reads of a weight lies the whole model, but other buffers were just written."""
        arithmetic = note.flops * (2 if note.computes_in_f64 else 1) / self.flops_per_second
        memory = note.input_bytes / self.bytes_per_second(self.model_bytes)
        memory += note.other_bytes / self.bytes_per_second(note.other_bytes)
        return max((arithmetic, "arithmetic"), (memory, "memory"))


class _MeasuredProgram:
    """Stands in for a variant's runner, and repeats its first call in a way that changes nothing.

    The repeats write to copies of the inputs. They do not run call-outs, but take the results of the real call.
    """

    def __init__(self, variant: Variant, device: _native.Device | None) -> None:
        self._runner = variant.runner
        self._call_outs = variant.call_outs
        self.device = device
        self.calls = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def run(self, arguments: tuple[Any, ...], call_out: Callable[..., None], capture: int) -> Any:
        results = self._runner.run(arguments, call_out, capture) if self.calls else self._measure(arguments, call_out)
        self.calls += results is not None
        return results

    def _measure(self, arguments: tuple[Any, ...], call_out: Callable[..., None]) -> Any:
        before = {position: _copy(arguments[position]) for position in self._runner.written()}
        given: dict[tuple[int, Phase], list[torch.UntypedStorage]] = {}
        # In the order of the steps: the seconds of each call-out, and whether it is a fallback.
        self._called: list[tuple[float, bool]] = []

        def record(arguments: Any, index: int, operands: Any, results: Any, integers: Any, phase: Phase) -> None:
            start = time.perf_counter()
            call_out(arguments, index, operands, results, integers, phase)
            self._called.append(
                (time.perf_counter() - start, phase == Phase.WHOLE and self._call_outs[index].is_fallback)
            )
            given[index, phase] = [storage.clone() for storage, *_ in results if phase != Phase.START]

        def replay(arguments: Any, index: int, operands: Any, results: Any, integers: Any, phase: Phase) -> None:
            for (storage, *_), saved in zip(results, given[index, phase], strict=False):
                storage.copy_(saved)

        results = self._runner.run(arguments, record)
        if results is None:
            return None
        footprint = self._runner.footprint(arguments)
        self.memory = Memory(
            footprint.inputs, footprint.outputs, footprint.constants, footprint.temporaries, footprint.arena
        )
        self._alive = footprint.alive

        totals: list[float] = []
        steps = []
        while len(totals) < 3 or (len(totals) < _REPEATS and sum(totals) < _SECONDS_PER_GRAPH):
            copies = tuple(_copy(before[i]) if i in before else value for i, value in enumerate(arguments))
            self._wait()
            start = time.perf_counter()
            steps.append(self._runner.run_timed(copies, replay)[1])
            self._wait()
            totals.append(time.perf_counter() - start)
        self._seconds = statistics.median(totals) + sum(seconds for seconds, _ in self._called)
        self._step_seconds = [statistics.median(times) for times in zip(*steps, strict=True)]
        return results

    def _wait(self) -> None:
        if self.device is not None and torch.cuda.is_initialized():
            _native.synchronize()

    def graph(self, ceilings: _Ceilings) -> Graph:
        called = iter(self._called)
        kernels = [self._kernel(step, note, ceilings, called) for step, note in enumerate(self._runner.notes())]
        if self.device is not None:
            return Graph(self.device.name, self.calls, self._seconds, kernels, self.memory, self._alive)
        return Graph(
            "cpu", self.calls, sum(kernel.seconds or 0 for kernel in kernels), kernels, self.memory, self._alive
        )

    def _kernel(
        self, step: int, note: _native.Note, ceilings: _Ceilings, called: Iterator[tuple[float, bool]]
    ) -> Kernel:
        origins = tuple(origin for origin in map(Origin.parse, note.origins) if origin)
        if note.call_out >= 0:
            seconds, is_fallback = next(called)
            return Kernel(
                note.operation,
                "fallback" if is_fallback else "call-out",
                origins,
                seconds=None if self.device else seconds,
            )
        if not note.other_bytes and not note.sizes:  # A user's own kernel, of which only the name is known.
            return Kernel(note.operation, "kernel", origins, seconds=None if self.device else self._step_seconds[step])
        name = f"{note.operation} {note.dtype.name}[{', '.join(map(str, note.sizes))}]"
        kernel = Kernel(name, "kernel", origins, note.flops, note.input_bytes + note.other_bytes)
        if self.device is None:
            kernel.seconds = self._step_seconds[step]
            kernel.least_seconds, kernel.bound_by = ceilings.least_seconds(note)
        return kernel


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).copy_(tensor)
