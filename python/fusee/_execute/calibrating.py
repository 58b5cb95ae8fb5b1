"""Runs a model's example calls unquantised, and hands each graph's arguments to the native calibrator."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from fusee import _native
from fusee._core.calibration import Example, name_of_example, refusal_of
from fusee._core.dtypes import TORCH_DTYPES
from fusee._core.internals import tree_map_only
from fusee._core.listener import listener
from fusee._core.options import Options
from fusee._execute.compiled_program import CompiledProgram, compile_options
from fusee._execute.variant import Variant

# The first runs of a call may be eager's, while they are witnessed.
_MOST_RUNS = 4


class Observer:
    """Stands as the option `calibration` of the unquantised model, whose options are `exact_options`."""

    is_parsed = True

    def __init__(self, options: Options, measures: bool) -> None:
        self.calibrator = _native.Calibrator(measures)
        self.exact_options = replace(options, quantize=None, freeze=False, mode="default", calibration=self)
        self.runs = 0
        self._options, self._measures = replace(options, calibration=None), measures
        self._graphs: dict[int, int] = {}
        # What the calibrator's kept calls point to.
        self._held: list[Any] = []

    def __repr__(self) -> str:
        return "Observer"

    def attach(self, variant: Variant, build: CompiledProgram) -> None:
        if build.place.type != "cpu" or build.strategies:
            raise ValueError("fusee: 'calibration' needs a model that is on the CPU and not sharded. Leave it out.")
        variant.intercept(functools.partial(self._run, build))

    def finish(self) -> _native.Calibration:
        result = self.calibrator.finish()
        # Dynamo's cache may keep this object.
        del self.calibrator, self._held[:]
        return result

    def _run(self, build: CompiledProgram, runner: _native.Runner, arguments: Any, call_out: Any, capture: int) -> Any:
        if runner.fits(arguments):
            self._see(build, arguments, call_out)
        return runner.run(arguments, call_out, capture)

    def _see(self, build: CompiledProgram, arguments: tuple[Any, ...], call_out: Callable[..., None]) -> None:
        if id(build) not in self._graphs:
            compiling = compile_options(build.recorded, self._options, self._options.passes, None)
            self._graphs[id(build)] = self.calibrator.add_graph(build.graph, compiling, build.recorded.names)
        sizes = [arguments[position] for position in build.signature.sizes]
        inputs = [arguments[position] for position in build.signature.inputs]
        call_out = functools.partial(call_out, arguments)
        if self._measures:
            self._held.append(call_out)
        self.calibrator.observe(self._graphs[id(build)], sizes, inputs, call_out, TORCH_DTYPES)
        self.runs += 1


def calibrate(model: Any, options: Options, compile_exactly: Callable[[Options], Callable[..., Any]]) -> None:
    """Gives the options' calibration its result. `compile_exactly` compiles `model` with other options."""
    calibration = options.calibration

    def run_examples() -> _native.Calibration:
        observer = Observer(options, measures=True)
        compiled = compile_exactly(observer.exact_options)
        with torch.no_grad(), _leaving_no_trace(model):
            for number, example in enumerate(calibration.examples):
                _run(compiled, example, name_of_example(number), observer)
            return observer.finish()

    calibration.settle(run_examples)


def _run(compiled: Callable[..., Any], example: Example, name: str, observer: Observer) -> None:
    observer.calibrator.begin_example(name)
    earlier_runs = observer.runs
    for _ in range(_MOST_RUNS):
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), example)
        try:
            compiled(*args, **kwargs)
        except Exception as error:
            if isinstance(error, ValueError) and str(error).startswith("fusee: ") and "calibration" in str(error):
                raise
            raise refusal_of(name, error) from error
        if observer.runs > earlier_runs:
            break
    observer.calibrator.end_example()


@contextlib.contextmanager
def _leaving_no_trace(model: Any) -> Iterator[None]:
    """The examples change no buffer, and `fusee.explain` does not list their graphs."""
    owner = getattr(model, "__self__", model)
    buffers = [(x, x.clone()) for x in owner.buffers()] if isinstance(owner, torch.nn.Module) else []
    token = listener.set(None)
    try:
        yield
    finally:
        listener.reset(token)
        for buffer, before in buffers:
            if not torch.equal(buffer, before):
                buffer.copy_(before)
