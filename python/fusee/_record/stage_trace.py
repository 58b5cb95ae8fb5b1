"""Records the nodes of a stage, up to the first one that needs a number which the stage does not have."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusee import _native
from fusee._core.weight_names import WeightLabel
from fusee._record.data_dependent import NeedsPyTorch, NeedsStages, Question, Unanswered
from fusee._record.dynamo_graph import DynamoGraph
from fusee._record.dynamo_weights import label_of
from fusee._record.graph_recording import GraphRecording
from fusee._record.node_order import NodeOrder, example_value
from fusee._record.stage_symbols import ANY_SIZE, StageSymbols


@dataclass(frozen=True)
class Exit:
    """How a stage ends. Its program returns the exit's number, the `results`, and the answer if there is a question."""

    # Of the first node that has not run.
    position: int
    results: list[fx.Node]
    # The host runs these afterwards, since a program returns neither floats nor bools.
    arithmetic: list[fx.Node]
    # What that node asks. Or else it may have to run in PyTorch, and that may be a fallback.
    question: Question | None = None
    runs_in_pytorch: bool = False
    is_fallback: bool = False


class StageGraph(DynamoGraph):
    """A run of another graph's nodes. Its inputs are the nodes that they use, and the first one's answers."""

    def __init__(self, order: NodeOrder, start: int, questions: Sequence[Question]) -> None:
        self.order = order
        nodes = order.stage_from(start)
        self.start, self.end = start, start + len(nodes)
        # The host runs these first.
        self.prologue = order.ready_arithmetic(nodes, set(nodes))
        early = set(self.prologue)
        self.calls = [node for node in nodes if node not in early]
        own = set(self.calls)
        self.operands = list(dict.fromkeys(x for node in self.calls for x in node.all_input_nodes if x not in own))
        self.questions = list(questions)
        self.inputs: Any = [*self.operands, *questions]
        self.argument_count = len(self.inputs)
        self.floats = {}
        self.outputs = ()
        self.exits: list[Exit] = []
        # Set while a symbolic variant is recorded.
        self.symbols: StageSymbols | None = None

    def suggestions(self) -> list[Any]:
        answers = (None if question.topic == "item" else ANY_SIZE for question in self.questions)
        return [*map(example_value, self.operands), *answers]

    def examples(self, arguments: Sequence[Any]) -> list[Any]:
        """The symbols follow the stage's own arguments."""
        assert self.symbols is not None
        return [*self.symbols.examples, *(number for _, number in self.symbols.sources)]

    def weights(self, arguments: Sequence[Any]) -> dict[int, WeightLabel]:
        """Not buffers, which another stage may write."""
        pairs = enumerate(zip(self.inputs, arguments, strict=False))
        return {position: label_of(node, x) for position, (node, x) in pairs if isinstance(x, torch.nn.Parameter)}


class StageTrace(GraphRecording):
    _graph: StageGraph

    def _add_inputs(self) -> list[Any]:
        symbols = self._graph.symbols if self._is_symbolic else None
        if symbols is not None:
            for index, (_, number) in enumerate(symbols.sources):
                self._recorder.symbols.bind_integer(self._graph.argument_count + index, number)
        return super()._add_inputs()

    def _fake_like(self, real: torch.Tensor, example: Any) -> torch.Tensor:
        return super()._fake_like(real, real if isinstance(example, torch.SymFloat) else example)

    def _add_floats(self, fakes: list[Any]) -> dict[fx.Node, Any]:
        if not self._is_symbolic:
            return super()._add_floats(fakes)
        examples = self._graph.examples(self._arguments)
        for position in self._graph.floats.values():
            self._recorder.symbols.bind_float(position, examples[position], self._recorder.values[fakes[position]])
        return {key: examples[position] for key, position in self._graph.floats.items()}

    def _interpret(self, known: dict[Any, Any]) -> Sequence[Any]:
        graph, recorder = self._graph, self._recorder
        answers = {question: known[question] for question in graph.questions}
        for node in graph.calls:
            position = graph.order.position[node]
            recorder.answers.begin_node(answers if position == graph.start else {})
            try:
                known[node] = self._record_node(node, known)
            except NeedsStages as need:
                if recorder.answers.has_effects([known[operand] for operand in node.all_input_nodes]):
                    raise _native.Unsupported(f"{need}, after it has had an effect") from None
                return self._leave(position, known, need)
        return self._leave(graph.end, known, None)

    def _leave(self, position: int, known: dict[Any, Any], need: NeedsStages | None) -> list[Any]:
        graph, order = self._graph, self._graph.order
        done = [node for node in graph.calls if order.position[node] < position]
        needed = {node for node in done if order.last_use[node] >= position}
        arithmetic = []
        for node in reversed(done):
            if node in needed and node in order.arithmetic and not isinstance(known[node], int | torch.SymInt):
                needed.remove(node)
                needed.update(node.all_input_nodes)
                arithmetic.append(node)
        results = [node for node in done if node in needed]
        is_fallback = isinstance(need, NeedsPyTorch) and not need.is_custom
        if is_fallback:
            self.missing.setdefault(str(order.calls[position].target), str(need))
        question, asked = (need.question, [need.tensor]) if isinstance(need, Unanswered) else (None, [])
        graph.exits.append(
            Exit(position, results, arithmetic[::-1], question, isinstance(need, NeedsPyTorch), is_fallback)
        )
        return [len(graph.exits) - 1, *(known[node] for node in results), *asked]

    def _signature(self) -> dict[str, Any]:
        graph, symbols = self._graph, self._recorder.symbols
        if not self._is_symbolic or graph.symbols is None:
            return super()._signature()
        # Nobody else checks the guards of a stage's own ShapeEnv.
        shape_env = graph.symbols.shape_env
        asserted = [check.expr for checks in shape_env.deferred_runtime_asserts.values() for check in checks]
        for condition in [guard.expr for guard in shape_env.guards] + asserted:
            symbols.assume(condition)
        symbols.assume_ranges(shape_env.var_to_range)
        expected = [
            (position, symbols.integer(example) if isinstance(example, torch.SymInt) else int(example))
            for position, example in enumerate(graph.symbols.examples)
            if isinstance(example, int | torch.SymInt)
        ]
        signature = super()._signature()
        signature["expected"] = expected
        signature["unchecked"] = [
            index
            for index, root in enumerate(self._recorder.values.inputs)
            if root.position not in graph.floats.values()
        ]
        return signature
