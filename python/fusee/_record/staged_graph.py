"""Runs a graph in which the host must look at results on the way: for a size, a number or a branch.

The nodes between two such points are a stage, which is an ordinary program. Real tensors pass between stages, with
eager's strides and aliasing, so a view or a write in one is seen by the next with nothing more to do.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator

from fusee import _native
from fusee._core.falling_back import NeedsGradients, fall_back
from fusee._core.options import Options
from fusee._record.bodies import BODIES
from fusee._record.data_dependent import Question
from fusee._record.node_order import NodeOrder, example_value
from fusee._record.origins import line_of
from fusee._record.stage import Stage
from fusee._record.stage_trace import Exit, StageGraph


def compile_in_stages(module: fx.GraphModule, options: Options) -> Callable[..., Any]:
    try:
        graph = StagedGraph(module, options)
    except _native.Unsupported as reason:
        fall_back(f"cannot compile this graph: {reason}", options)

        def run_eagerly(*arguments: Any) -> Any:
            _native.count("fallback_calls", 1)
            return module(*arguments)

        return run_eagerly
    _native.count("graphs", 1)
    return graph.run


class StagedGraph:
    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        self._options = options
        self._order = order = NodeOrder(module.graph)
        for node in order.calls:
            _check(node)
        nodes = list(module.graph.nodes)
        self._placeholders = [node for node in nodes if node.op == "placeholder"]
        self._outputs = nodes[-1].args[0]
        self._attributes: dict[fx.Node, Any] = {}
        for node in nodes:
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                self._attributes[node] = StagedGraph(held, options).run if isinstance(held, fx.GraphModule) else held
        # For each position, the results that no later node uses.
        self._expiring: list[list[fx.Node]] = [[] for _ in range(len(order.calls) + 1)]
        for position, node in enumerate(order.calls):
            self._expiring[max(position, order.last_use[node])].append(node)
        self._stages: dict[tuple[Any, ...], Stage] = {}

    def run(self, *arguments: Any) -> Any:
        order = self._order
        values = dict(zip(self._placeholders, arguments, strict=True)) | self._attributes
        position = 0
        answers: dict[Question, Any] = {}
        try:
            while position < len(order.calls):
                node = order.calls[position]
                if node in order.for_host or node in order.arithmetic:
                    values[node] = _run_on_host(node, values)
                    reached = position + 1
                else:
                    reached, answers = self._run_stage(position, answers, values)
                for expired in self._expiring[position:reached]:
                    for node in expired:
                        values.pop(node, None)
                position = reached
        except BaseException:
            for node in order.calls[position:]:  # Leaves the `with` blocks.
                if node in order.contexts and all(operand in values for operand in node.all_input_nodes):
                    values[node] = _run_on_host(node, values)
            raise
        return fx.map_arg(self._outputs, values.__getitem__)

    def _run_stage(
        self, start: int, answers: dict[Question, Any], values: dict[fx.Node, Any]
    ) -> tuple[int, dict[Question, Any]]:
        """Returns the position of the next node, and the answers that there are to its questions."""
        stage = self._stages.get((start, *answers)) or self._add_stage(start, list(answers))
        graph = stage.graph
        _run_all(graph.prologue, values)
        ended = stage.run([*map(values.__getitem__, graph.operands), *answers.values()])
        if ended is None:
            _native.count("fallback_calls", 1)
            _run_all(graph.calls, values)
            return graph.end, {}
        return self._follow(*ended, answers if ended[0].position == start else {}, values)

    def _follow(
        self, end: Exit, outputs: Sequence[Any], answers: dict[Question, Any], values: dict[fx.Node, Any]
    ) -> tuple[int, dict[Question, Any]]:
        values.update(zip(end.results, outputs, strict=False))
        _run_all(end.arithmetic, values)
        if end.question is not None:
            answer = outputs[-1] if end.question.wants_tensor else outputs[-1].item()
            return end.position, {**answers, end.question: answer}
        if not end.runs_in_pytorch:
            return end.position, {}
        _native.count("fallback_calls", int(end.is_fallback))
        nodes = self._order.with_parts(end.position)
        _run_all(nodes, values)
        return end.position + len(nodes), {}

    def _add_stage(self, start: int, questions: list[Question]) -> Stage:
        stage = Stage(StageGraph(self._order, start, questions), self._options)
        return self._stages.setdefault((start, *questions), stage)


def _check(node: fx.Node) -> None:
    is_unknown = isinstance(node.target, HigherOrderOperator) and node.target.name() not in BODIES
    if is_unknown or node.op == "call_module":
        raise _native.Unsupported(f"{node.target} at {line_of(node)} has a body of its own")
    example = example_value(node)
    if isinstance(example, torch.Tensor) and example.grad_fn is not None:
        raise NeedsGradients


def _run_all(nodes: Sequence[fx.Node], values: dict[fx.Node, Any]) -> None:
    for node in nodes:
        values[node] = _run_on_host(node, values)


def _run_on_host(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    args: Any = fx.map_arg(node.args, values.__getitem__)
    kwargs: Any = fx.map_arg(node.kwargs, values.__getitem__) if node.kwargs else {}
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    run = BODIES[node.target.name()] if isinstance(node.target, HigherOrderOperator) else node.target
    return run(*args, **kwargs)
