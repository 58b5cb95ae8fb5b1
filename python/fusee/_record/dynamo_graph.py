"""The parts of a graph from Dynamo that recording needs, and the reasons not to try."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fusee import _native
from fusee._core.falling_back import NeedsGradients
from fusee._core.internals import has_static_address
from fusee._core.weight_names import WeightLabel
from fusee._record.dynamo_weights import label_of


class DynamoGraph:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        nodes = list(module.graph.nodes)
        placeholders = [node for node in nodes if node.op == "placeholder"]
        attributes = [node for node in nodes if node.op == "get_attr" and not _is_body(module, node)]
        # What the module holds is passed after the call's own arguments, so that changes to it are seen.
        self.attributes = tuple(operator.attrgetter(node.target)(module) for node in attributes)
        self.inputs = placeholders + attributes
        self.argument_count = len(self.inputs)
        self.calls = [node for node in nodes if node.op.startswith("call_") or _is_body(module, node)]
        self.outputs = nodes[-1].args[0]
        # Dynamo passes a Python float that may change as a tensor, and calls `item`. This gives the tensor's position.
        self.floats = {node: placeholders.index(node.args[0]) for node in self.calls if _unwraps_float(node)}

    def as_called(self, example_inputs: Sequence[Any]) -> tuple[Any, ...]:
        """A call's arguments. A number comes in a CPU tensor of full precision, whatever Dynamo's example of it is."""
        arguments = [*example_inputs, *self.attributes]
        for position, node in enumerate(self.inputs):
            passed = node.meta.get("grapharg")
            if passed is not None and passed.pass_arg_as_tensor and not passed.is_tensor:
                dtype = torch.float64 if arguments[position].is_floating_point() else arguments[position].dtype
                arguments[position] = torch.empty((), dtype=dtype, device="cpu")
        return tuple(arguments)

    def examples(self, arguments: Sequence[Any]) -> list[Any]:
        """The arguments as Dynamo saw them, with symbols for the sizes that may change."""
        return [node.meta.get("example_value", argument) for node, argument in zip(self.inputs, arguments, strict=True)]

    def weights(self, arguments: Sequence[Any]) -> dict[int, WeightLabel]:
        """By position, the parameters and buffers, which Dynamo marks as having static addresses."""
        return {
            position: label_of(node, argument)
            for position, (node, argument) in enumerate(zip(self.inputs, arguments, strict=False))
            if isinstance(argument, torch.nn.Parameter) or has_static_address(node)
        }

    def check(self, arguments: Sequence[Any]) -> None:
        """Raises Unsupported if the graph as a whole must run in PyTorch."""
        if not isinstance(self.outputs, tuple | list):
            raise _native.Unsupported("it does not return a sequence")
        for output in self.outputs:
            example = (
                output.meta.get("example_value") if isinstance(output, fx.Node) and output.op != "placeholder" else None
            )
            if isinstance(example, torch.Tensor) and example.grad_fn is not None:
                raise NeedsGradients
        for argument in arguments:
            if not isinstance(argument, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
                raise _native.Unsupported(f"it takes a {type(argument).__name__}")


def _is_body(module: fx.GraphModule, node: fx.Node) -> bool:
    return node.op == "get_attr" and isinstance(operator.attrgetter(str(node.target))(module), fx.GraphModule)


def _unwraps_float(node: fx.Node) -> bool:
    if node.op != "call_method" or node.target != "item":
        return False
    source, example = node.args[0], node.meta.get("example_value")
    is_known = isinstance(example, torch.SymFloat) and example.node.hint is not None
    return is_known and isinstance(source, fx.Node) and source.op == "placeholder"
