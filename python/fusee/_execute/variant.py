"""One compiled form of a graph, and what a call of it does besides running the program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusee import _native
from fusee._core.frozen import Packer
from fusee._core.internals import is_profiling
from fusee._native import Phase

# The address, device and bytes of memory that the program owns, and a tensor's sizes, strides and dtype.
Buffer = tuple[int, torch.device, int, tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]


class Variant:
    def __init__(self, runner: _native.Runner, build: Any, packer: Packer | None, transfers: Any) -> None:
        """`build` is its `CompiledProgram`, and `transfers` serves its collectives, if it has any."""
        self.runner, self._run, self.fits = runner, runner.run, runner.fits
        self._packer, self._transfers = packer, transfers
        self.call_outs, self.written = build.call_outs, build.outputs.written
        self._outputs = _native.Outputs(build.outputs)
        self._is_plain = self._outputs.are_results and not self._outputs.have_effects
        # Whether a call may need nothing but the runner.
        self.runs_alone = self._is_plain and not (self.call_outs or transfers)
        if packer:
            runner.find_packed_in(packer.ready, packer.sources)

    def intercept(self, run: Callable[..., Any]) -> None:
        """Has each call go through `run`, which takes the runner and the arguments of the runner's `run`."""
        self._run, self.runs_alone = functools.partial(run, self.runner), False

    def warm_up(self, arguments: tuple[Any, ...]) -> None:
        self._with_packed(arguments)

    def bind(self, arguments: tuple[Any, ...]) -> tuple[_native.BoundCall, list[torch.Tensor]] | None:
        """A call that native code can repeat while this variant lives, and the tensors that get its outputs."""
        extended = self._with_packed(arguments)
        return self.runner.bind(extended, self._call_out) if extended and self._outputs.are_results else None

    def run(self, arguments: Any, capture: int = _native.CAPTURE_BY_SIZES) -> Sequence[Any] | None:
        """The graph's outputs, or None if this variant does not fit the arguments."""
        is_native = self.runs_alone and capture == _native.CAPTURE_BY_SIZES
        if is_native and (results := self.runner.run_alone(arguments)) is not None:
            return results
        if self._packer and (arguments := self._with_packed(arguments)) is None:
            return None
        if is_profiling():
            with torch.profiler.record_function("fusee::run"):
                results = self._run(arguments, self._call_out, capture)
        else:
            results = self._run(arguments, self._call_out, capture)
        return results if self._is_plain or results is None else self._outputs.finish(arguments, results)

    def _with_packed(self, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """The arguments as the program takes them, or None if frozen weights are not laid out as they were traced."""
        packed = self._packer(arguments) if self._packer else ()
        return None if packed is None else arguments + packed

    def _call_out(
        self, arguments: Any, index: int, operands: list[Buffer], results: list[Buffer], integers: Any, phase: Phase
    ) -> None:
        if phase == Phase.WHOLE:
            self.call_outs[index].run(arguments, operands, results, integers)
        elif phase == Phase.START:
            self._transfers.start(index, operands[0], results[0], integers)
        else:
            self._transfers.wait(index)
