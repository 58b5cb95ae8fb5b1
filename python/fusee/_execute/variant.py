"""One compiled form of a graph, and what a call of it does besides running the program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from fusee import _native
from fusee._core.internals import is_profiling, set_grad_enabled
from fusee._execute.call_outs import Buffer, Phase
from fusee._execute.sources import Call, Result

if TYPE_CHECKING:
    from fusee._core.frozen import Packer
    from fusee._execute.compiled_program import CompiledProgram
    from fusee._execute.strategies import Transfers


class Variant:
    def __init__(
        self, runner: _native.Runner, build: CompiledProgram, packer: Packer | None, transfers: Transfers | None
    ) -> None:
        self.runner = runner
        self._transfers: Any = transfers
        self.call_outs = build.call_outs
        self.written = build.written
        self._sources, self._order, self._grad_mode = build.sources, build.order, build.grad_mode
        self._packer, self._result_count = packer, build.result_count
        self._returns_results = [self._sources[place] for place in self._order] == [
            *map(Result, range(build.result_count))
        ]
        self._is_plain = self._returns_results and not self.written and self._grad_mode is None
        # Whether a call may need nothing but the runner.
        self.runs_alone = self._is_plain and not (self.call_outs or transfers)
        if packer:
            runner.find_packed_in(packer.ready, packer.sources)

    def with_packed(self, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """The arguments as the program takes them, or None if frozen weights are not laid out as they were traced."""
        packed = self._packer(arguments) if self._packer else ()
        return None if packed is None else arguments + packed

    def warm_up(self, arguments: tuple[Any, ...]) -> None:
        self.with_packed(arguments)

    def bind(self, arguments: tuple[Any, ...]) -> tuple[_native.BoundCall, list[torch.Tensor]] | None:
        """A call that native code can repeat while this variant lives, and the tensors that get its outputs."""
        extended = self.with_packed(arguments)
        return self.runner.bind(extended, self._call_out) if extended and self._returns_results else None

    def fits(self, arguments: tuple[Any, ...]) -> bool:
        """For arguments whose sizes and strides Dynamo does not guard."""
        return self.runner.fits(arguments)

    def run(self, arguments: Any, capture: int = _native.CAPTURE_BY_SIZES) -> Sequence[Any] | None:
        """The graph's outputs, or None if this variant does not fit the arguments."""
        is_native = self.runs_alone and capture == _native.CAPTURE_BY_SIZES
        if is_native and (results := self.runner.run_alone(arguments)) is not None:
            return results
        if self._packer and (arguments := self.with_packed(arguments)) is None:
            return None
        if is_profiling():
            with torch.profiler.record_function("fusee::run"):
                results = self.runner.run(arguments, self._call_out, capture)
        else:
            results = self.runner.run(arguments, self._call_out, capture)
        if self._is_plain or results is None:
            return results

        torch.autograd.graph.increment_version([arguments[position] for position in self.written])
        call = Call(arguments, results, results.pop() if len(results) > self._result_count else [])
        outputs = [source.of(call) for source in self._sources]
        if self._grad_mode is not None:
            set_grad_enabled(self._grad_mode)
        return [outputs[place] for place in self._order]

    def _call_out(
        self,
        arguments: Sequence[Any],
        index: int,
        operands: list[Buffer],
        results: list[Buffer],
        integers: list[int],
        phase: Phase,
    ) -> None:
        if phase == Phase.WHOLE:
            self.call_outs[index].run(arguments, operands, results, integers)
        elif phase == Phase.START:
            self._transfers.start(index, operands[0], results[0], integers)
        else:
            self._transfers.wait(index)
