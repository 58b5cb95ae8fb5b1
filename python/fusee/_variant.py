"""One compiled form of a graph, and what a call of it does besides running the program."""

from collections.abc import Sequence
from typing import Any

import torch

from fusee import _native
from fusee._call_outs import Buffer, CallOut
from fusee._outputs import Call, OutputPlan, Result

_is_profiling = torch._C._autograd._profiler_enabled


class Variant:
    def __init__(
        self,
        runner: _native.Runner,
        call_outs: list[CallOut],
        outputs: OutputPlan,
        written: list[int],
        grad_mode: bool | None,
    ) -> None:
        """`written` are positions of arguments. `grad_mode` is the mode that the graph leaves, if it changes it."""
        self.runner = runner
        self.call_outs = call_outs
        self._sources, self._order = outputs.sources, outputs.order
        self._grad_mode = grad_mode
        self.written = written
        returns_results = [self._sources[place] for place in self._order] == [*map(Result, range(len(outputs.stored)))]
        self._is_plain = returns_results and not written and grad_mode is None

    def fits(self, arguments: tuple[Any, ...]) -> bool:
        """For arguments whose sizes and strides Dynamo does not guard."""
        return self.runner.fits(arguments)

    def run(self, arguments: tuple[Any, ...]) -> Sequence[Any] | None:
        """The graph's outputs, or None if this variant does not fit the arguments."""
        if _is_profiling():
            with torch.profiler.record_function("fusee::run"):
                results = self.runner.run(arguments, self._call_out)
        else:
            results = self.runner.run(arguments, self._call_out)
        if self._is_plain or results is None:
            return results

        torch.autograd.graph.increment_version([arguments[position] for position in self.written])
        call = Call(arguments, results, self.runner.integers(arguments))
        outputs = [source.of(call) for source in self._sources]
        if self._grad_mode is not None:
            torch._C._set_grad_enabled(self._grad_mode)
        return [outputs[place] for place in self._order]

    def _call_out(
        self, arguments: Sequence[Any], index: int, operands: list[Buffer], results: list[Buffer], integers: list[int]
    ) -> None:
        self.call_outs[index].run(arguments, operands, results, integers)
