"""Gives a graph from Dynamo the pieces and sizes of `fusee.compile`, by tracing it as a function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fusee import _native
from fusee._core.falling_back import fall_back
from fusee._core.options import Options
from fusee._direct.arguments import DynamicDims
from fusee._direct.compiled_function import CompiledFunction, as_call
from fusee._record.compiled_graph import CompiledGraph
from fusee._record.dynamo_graph import DynamoGraph


def compile_in_pieces(module: fx.GraphModule, options: Options) -> Callable[..., Any]:
    # Dynamo's module would write its `forward` at the first call, which is an effect in Python.
    module = fx.GraphModule(module, module.graph)
    graph = DynamoGraph(module)
    placeholders = module.graph.find_nodes(op="placeholder")
    dims = {position: _dynamic_dims(node.meta.get("example_value")) for position, node in enumerate(placeholders)}
    # Dynamo passes a float that may change as a tensor. Here it is an argument like any other.
    floats = set(graph.floats.values())

    def run_graph(*arguments: Any) -> Any:
        return module.forward(*(_Float(x) if position in floats else x for position, x in enumerate(arguments)))

    traced = CompiledFunction(run_graph, DynamicDims(run_graph, dims), options)
    uncut: Callable[..., Any] | None = None

    def run(*arguments: Any) -> Any:
        nonlocal uncut
        if uncut is None:
            call = as_call(tuple(x.item() if position in floats else x for position, x in enumerate(arguments)), {})
            try:
                loaded, flat = traced.prepare(call)
            except _native.Unsupported as reason:
                fall_back(f"cannot compile this graph in pieces: {reason}", options, "as a whole")
                uncut = CompiledGraph(module, arguments, options).run
            else:
                return loaded.run(flat, call)
        return uncut(*arguments)

    return run


class _Float:
    def __init__(self, value: float) -> None:
        self.item = lambda: value


def _dynamic_dims(example: Any) -> dict[int, str]:
    sizes = example.shape if isinstance(example, torch.Tensor) else [example]
    symbolic = {dim: size.node.expr for dim, size in enumerate(sizes) if isinstance(size, torch.SymInt)}
    return {dim: str(expression) for dim, expression in symbolic.items() if not expression.is_Integer}
