"""Runs one of Dynamo's graphs once on fake tensors, and compiles what the recorder saw."""

from __future__ import annotations

import contextlib
import functools
import operator
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.types import py_sym_types

from fusee import _native
from fusee._aten.attention import whole_attention
from fusee._aten.dropout import dropout
from fusee._aten.equivalents import KEPT_WHOLE, call_whole
from fusee._core import internals
from fusee._core.devices import common_device, open_device
from fusee._core.dtensors import seeing_only_shards
from fusee._core.falling_back import NeedsGradients
from fusee._core.gpu_switches import gpu_switches
from fusee._core.internals import FakeTensor, FakeTensorMode
from fusee._core.options import Options
from fusee._execute.compiled_program import CompiledProgram, Recorded, compile_graph
from fusee._execute.storages import Group
from fusee._record.bodies import record_with_bodies
from fusee._record.data_dependent import RecordAgain
from fusee._record.dynamo_graph import DynamoGraph
from fusee._record.origins import line_of
from fusee._record.splitting import SplittingRecorder

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
ABOUT_DATA = (
    internals.DataDependentOutputException,
    internals.DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)
_AUTOCAST_DEVICES = ("cpu", "cuda")


class GraphRecording:
    """With `symbolic_mode`, the fake mode of a running Dynamo compile, sizes stay as symbolic as Dynamo left them.

    Without it they are those of `arguments`, and each of `groups` becomes views of a storage that follows the graph's
    own arguments. `numbers` are those that a call has read from its data, as `CheckFailed` has them.
    """

    _recorder_type: type[SplittingRecorder] = SplittingRecorder

    def __init__(
        self,
        graph: DynamoGraph,
        arguments: Sequence[Any],
        symbolic_mode: FakeTensorMode | None = None,
        groups: Sequence[Group] = (),
        options: Options | None = None,
        numbers: Sequence[int | None] = (),
    ) -> None:
        self._graph = graph
        self._arguments = arguments
        self._groups = groups
        self._is_symbolic = symbolic_mode is not None
        self._mode = symbolic_mode or FakeTensorMode(shape_env=ShapeEnv())
        self._options = options or Options()
        self._finished: _native.FinishedGraph | None = None
        self._guards = self._mode.shape_env.guards if self._mode.shape_env else []
        self._earlier_guards = len(self._guards)
        self._switches = gpu_switches()
        guesser, plans_collectives = _native.Guesser(numbers), True
        while True:
            self._recorder = self._recorder_type(self._mode, self._options, guesser, plans_collectives)
            with contextlib.suppress(RecordAgain):
                self._record_keeping_modes()
                # The ranks choose their strategy by the sizes of all collectives, before the first begins.
                if not (self._recorder.has_collectives and self._recorder.recording.depends_on_data()):
                    break
                plans_collectives = False
        self.missing = self._recorder.missing

    def _record_keeping_modes(self) -> None:
        grad_mode, autocast = torch.is_grad_enabled(), _autocast_state()
        try:
            self._record()
            self._grad_mode = None if torch.is_grad_enabled() == grad_mode else not grad_mode
            if _autocast_state() != autocast:
                raise _native.Unsupported("the graph leaves autocast changed")
        finally:
            internals.set_grad_enabled(grad_mode)
            for kind, enabled, dtype in autocast:
                torch.set_autocast_enabled(kind, enabled)
                torch.set_autocast_dtype(kind, dtype)

    def program(self, passes: dict[str, bool], target: _native.DeviceTarget | None) -> _native.Program:
        return compile_graph(self._finish({}), self._recorded(), self._options, passes, target)

    def _finish(self, fixed: dict[int, int]) -> _native.FinishedGraph:
        if self._finished is None:
            self._finished = _native.finish_graph(self._recorder.values, self._outputs)
        return _native.specialize(self._finished, fixed) if fixed else self._finished

    def build(self, batch: Any = None) -> CompiledProgram:
        """`batch` is the size that `compile_sizes` and `capture_sizes` are about. By default it is the first symbol."""
        recorder, options = self._recorder, self._options
        if unknown := [number for number in options.eager_pieces if number >= recorder.piece_count]:
            raise ValueError(
                f"fusee: 'eager_pieces' names {unknown}, but the pieces are 0 to {recorder.piece_count - 1}."
            )
        if batch is None:
            batch = next((x for root in recorder.values.inputs for x in root.fake.shape if type(x) is not int), None)
        general, number = self._build({}), recorder.symbols.number_of(batch)
        if number is not None:
            general.batch_position = recorder.symbols.size_positions[number]
            for size in options.compile_sizes:
                try:
                    general.by_batch[size] = self._build({number: size})
                except _native.Unsupported as reason:
                    _native.log(f"no build for the size {size}: {reason}")
        general.piece_count = recorder.piece_count
        return general

    def _build(self, fixed: dict[int, int]) -> CompiledProgram:
        """`fixed` gives values to some of the program's sizes."""
        signature, options, start = self._signature(), self._options, time.perf_counter()
        signature.frozen = list(self.weights) if options.freezes else []
        graph, strategies = self._finish(fixed), None
        if self._recorder.has_collectives:
            from fusee._execute.strategies import Strategies

            strategies = Strategies(graph, options.passes)
            graph = strategies.graph_to_compile()
        device = open_device(options.device, self.device)
        program = compile_graph(graph, self._recorded(), options, options.passes, device.target if device else None)
        _native.count("pieces_compiled", max(program.part_count - len(self._recorder.pieces_in_pytorch), 0))
        sizes = f"the size {next(iter(fixed.values()))}" if fixed else "the sizes that were traced"
        _native.log(f"built for {sizes} in {1000 * (time.perf_counter() - start):.1f} ms")
        members = {self._graph.argument_count + index: group for index, group in enumerate(self._groups)}
        bases = [signature.inputs[index] for index in self._written]
        outputs = self._outputs.sources()
        outputs.written = [position for base in bases for position in members.get(base, [base])]
        outputs.grad_mode = self._grad_mode
        return CompiledProgram(
            *(program, signature, self._recorded(), self._recorder.call_outs.finish(), outputs),
            strategies=strategies,
            graph=graph if options.is_observed else None,
        )

    def _recorded(self) -> Recorded:
        return Recorded(self.device, self.weights, *self._switches)

    def _record(self) -> None:
        recorder = self._recorder
        fakes = self._add_inputs()
        floats = self._add_floats(fakes)
        histories = [root.fake.grad_fn for root in recorder.values.inputs]
        unbacked = (
            self._mode.shape_env.ignore_fresh_unbacked_symbols() if self._mode.shape_env else contextlib.nullcontext()
        )
        with self._mode, unbacked, internals.enable_python_dispatcher(), seeing_only_shards(recorder):
            self._view_storages(fakes)
            outputs = self._interpret(dict(zip(self._graph.inputs, fakes, strict=False)) | floats)
        inputs = recorder.values.inputs
        if any(root.fake.grad_fn is not history for root, history in zip(inputs, histories, strict=False)):
            raise NeedsGradients
        self._written = _native.written_inputs(recorder.values)
        self._outputs = _native.OutputPlan(recorder.values, list(outputs), fakes)

        writes_host = any(inputs[index].fake.device.type == "cpu" for index in self._written)
        self.device = common_device(
            recorder.values.devices, "a write to an input" if writes_host else recorder.host_work
        )
        weights = self._graph.weights(self._arguments)
        # By their places among the program's inputs.
        self.weights = {
            index: weights[root.position]
            for index, root in enumerate(inputs)
            if root.position in weights and index not in self._written
        }

    def _add_inputs(self) -> list[Any]:
        examples = self._graph.examples(self._arguments) if self._is_symbolic else self._arguments
        for position, example in enumerate(examples):
            if isinstance(example, torch.SymInt):
                self._recorder.symbols.bind_integer(position, example)
        fakes = list(examples)
        grouped = {position for group in self._groups for position in group}
        for position, real in enumerate(self._arguments):
            if isinstance(real, torch.Tensor) and position not in grouped:
                fakes[position] = self._fake_like(real, examples[position])
                self._recorder.values.add_input(fakes[position], position, position >= self._graph.argument_count)
        return fakes

    def _fake_like(self, real: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
        """A fake in storage of its own: how arguments overlap is a matter for each call."""
        if type(real) not in _PLAIN_TENSORS or real.is_nested or real.is_neg():
            raise _native.Unsupported(f"an input is a {type(real).__name__}, not a plain tensor")
        _native.checked_dtype(real)
        meta = torch.empty_strided(example.shape, example.stride(), dtype=real.dtype, device="meta")
        fake = FakeTensor(self._mode, meta.conj() if real.is_conj() else meta, real.device).requires_grad_(
            real.requires_grad
        )
        if real.grad_fn is None:
            return fake
        with torch.enable_grad():  # Unlike a leaf, it may be written in place.
            return internals.DelayedError("a fake input has no gradient", 1)(fake)

    def _view_storages(self, fakes: list[Any]) -> None:
        for storage, group in zip(fakes[self._graph.argument_count :], self._groups, strict=False):
            for position in group:
                real = self._arguments[position]
                if real.is_conj():
                    raise _native.Unsupported("a conjugated input shares its storage with another")
                fakes[position] = storage.as_strided(real.shape, real.stride(), real.storage_offset())

    def _add_floats(self, fakes: list[Any]) -> dict[fx.Node, Any]:
        if not self._is_symbolic:
            return {node: self._arguments[position].item() for node, position in self._graph.floats.items()}
        for node, position in self._graph.floats.items():
            self._recorder.symbols.bind_float(
                position, node.meta["example_value"], self._recorder.values[fakes[position]]
            )
        return {node: node.meta["example_value"] for node in self._graph.floats}

    def _interpret(self, known: dict[fx.Node, Any]) -> Sequence[Any]:
        return self._record_nodes(self._graph, known)

    def _record_nodes(self, graph: DynamoGraph, known: dict[fx.Node, Any]) -> Any:
        pending = (node for node in graph.calls if node not in known)
        try:
            for node in pending:
                known[node] = self._record_at(line_of(node), functools.partial(self._run_node, graph, node, known))
        except BaseException:
            _leave_contexts(pending, known)
            raise
        return fx.map_arg(graph.outputs, known.__getitem__)

    def _run_node(self, graph: DynamoGraph, node: fx.Node, known: dict[fx.Node, Any]) -> Any:
        if node.op == "get_attr":
            body = DynamoGraph(operator.attrgetter(str(node.target))(graph.module))
            return lambda *args: self._record_nodes(body, dict(zip(body.inputs, args + body.attributes, strict=True)))
        if node.op == "call_module":
            raise _native.Unsupported(f"{node.target} has a body of its own")
        if isinstance(node.target, internals.HigherOrderOperator):
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            return record_with_bodies(self._recorder, node.target.name(), args, kwargs)
        if node.target is internals.set_deterministic:
            # One program serves both settings, so it is the stricter one.
            self._switches = True, self._switches[1]
            return self._recorder.call_outs.add_effect(node.target, node.args, node.kwargs)
        result = _call_node(node, known)
        if self._recorder.recording.reads_numbers:
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            self._recorder.note_possible_view(node.target, args, kwargs, result)
        return result

    def _record_at(self, line: str, call: Callable[[], Any]) -> Any:
        recorder = self._recorder
        recorder.origin = recorder.line = line
        try:
            result = call()
            recorder.check_assumptions()
            return result
        except _native.NeedsExample:
            raise
        except _native.Unsupported as error:
            raise _native.Unsupported(f"{recorder.origin}: {error}") from None
        except ABOUT_DATA as error:
            raise _native.Unsupported(
                f"{recorder.origin} depends on data: {str(error).partition(chr(10))[0]}"
            ) from None
        except Exception as error:
            kind = IndexError if isinstance(error, IndexError) else RuntimeError
            raise kind(f"fusee: could not record {recorder.origin}: {error}") from error

    def _signature(self) -> _native.Signature:
        guards, runs_on_host = self._guards[self._earlier_guards :], self.device.type == "cpu"
        return _native.signature_of(self._recorder.values, self._outputs, self._written, guards, runs_on_host)


def _autocast_state() -> list[tuple[str, bool, torch.dtype]]:
    return [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _AUTOCAST_DEVICES]


def _call_node(node: fx.Node, known: dict[fx.Node, Any]) -> Any:
    args: Any = fx.map_arg(node.args, known.__getitem__)
    kwargs: Any = fx.map_arg(node.kwargs, known.__getitem__)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    if node.target in KEPT_WHOLE:
        return call_whole(node.target, *args, **kwargs)
    if node.target is torch.nn.functional.dropout or node.target is torch.dropout:
        return dropout(*args, **kwargs)
    if node.target is torch.nn.functional.scaled_dot_product_attention:
        return whole_attention(*args, **kwargs)
    return node.target(*args, **kwargs)


def _leave_contexts(remaining: Iterator[fx.Node], known: dict[fx.Node, Any]) -> None:
    """After a failure, runs the nodes that touch no value: among them are the exits of `with` blocks."""
    for node in remaining:
        is_effect = node.op == "get_attr" or node.target is internals.set_deterministic
        if not is_effect and all(operand in known for operand in node.all_input_nodes):
            involved = [node.meta.get("example_value"), *(known[operand] for operand in node.all_input_nodes)]
            if not any(isinstance(value, (torch.Tensor, tuple, list, *py_sym_types)) for value in involved):
                known[node] = _call_node(node, known)
