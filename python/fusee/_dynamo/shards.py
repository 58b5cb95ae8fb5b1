"""Gives a graph from Dynamo plain arguments and results, where it had DTensors, meshes or wrapped tensors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fusee._aten.torchao import inner_tensors, is_torchao_tensor, wrapping_like
from fusee._core.dtensors import is_dtensor, shard_of
from fusee._record.dynamo_weights import LABEL

Run = Callable[..., Any]
# Gives one of the new graph's arguments from one of the old one's.
Part = tuple[int, Callable[[Any], Any]]


def needs_unwrapping(module: fx.GraphModule, arguments: Sequence[Any]) -> bool:
    """Not with gradients, which would not find their way to the DTensors."""
    outputs = [_example(node) for node in module.graph.output_node().all_input_nodes]
    is_distributed = any(is_dtensor(x) or _is_mesh(x) or _is_pending(x) for x in (*arguments, *outputs))
    if not is_distributed and not any(map(is_torchao_tensor, arguments)):
        return False
    tracked = [*arguments, *outputs] if torch.is_grad_enabled() else [x for x in outputs if getattr(x, "grad_fn", None)]
    return not any(getattr(x, "requires_grad", False) for x in tracked)


def compile_unwrapped(module: fx.GraphModule, arguments: Sequence[Any], compile_plain: Callable[..., Run]) -> Run:
    plain = _PlainGraph(module, arguments)
    run = compile_plain(fx.GraphModule(module, plain.graph), plain.arguments)
    parts, joins = plain.parts, plain.joins

    def run_unwrapped(*arguments: Any) -> Any:
        results = iter(run(*[part(arguments[position]) for position, part in parts]))
        return [join(*(next(results) for _ in range(count))) for join, count in joins]

    return run_unwrapped


class _PlainGraph:
    def __init__(self, module: fx.GraphModule, arguments: Sequence[Any]) -> None:
        self.graph = fx.Graph()
        self.arguments: list[Any] = []
        self.parts: list[Part] = []
        # For each of the old graph's outputs: what makes it, and from how many of the new one's.
        self.joins: list[tuple[Run, int]] = []
        placeholders = module.graph.find_nodes(op="placeholder")
        taken = [self._take(node, position, arguments[position]) for position, node in enumerate(placeholders)]
        copies = {
            node: self._call(*how, like=node) if isinstance(how, tuple) else how
            for node, how in zip(placeholders, taken, strict=True)
        }
        outputs: Any = self.graph.graph_copy(module.graph, copies)
        self.graph.output([part for output in outputs for part in self._give(output)])

    def _take(self, node: fx.Node, position: int, argument: Any) -> Any:
        """The new placeholder, or a function and the placeholders that it makes the old one's value of."""
        example = _example(node)
        if _is_mesh(argument):  # Dynamo guards it.
            return (lambda: argument,)
        if is_torchao_tensor(argument):  # Dynamo guards its settings.
            parts = map(operator.attrgetter, inner_tensors(argument))
            inner = [self._inner(node, (position, part), part(argument), part(example)) for part in parts]
            return wrapping_like(argument), *inner
        if not (is_dtensor(argument) or _is_pending(argument)):
            return self._add((position, _itself), argument, node.meta)
        shard = getattr(shard_of(example), "elem", shard_of(example))
        plain = self._inner(node, (position, _arrived_shard), _arrived_shard(argument), shard)
        if not is_dtensor(argument):
            return plain
        layout = [self._number(position, x, lambda x, i=i: _layout(x)[i]) for i, x in enumerate(_layout(example))]
        return _joiner(argument), plain, *layout

    def _inner(self, node: fx.Node, part: Part, tensor: torch.Tensor, example: torch.Tensor) -> fx.Node:
        """A placeholder for a tensor inside the argument of `node`, after those for its symbolic sizes."""
        position, read = part
        for kind, numbers in (("size", example.shape), ("stride", example.stride())):
            for dim, number in enumerate(numbers):
                self._number(position, number, lambda x, kind=kind, dim=dim: getattr(read(x), kind)(dim))
        meta = {"example_value": example, "tensor_dict": node.meta.get("tensor_dict", {}), LABEL: node.meta.get(LABEL)}
        return self._add(part, tensor, meta)

    def _number(self, position: int, example: Any, part: Callable[..., int]) -> Any:
        if not isinstance(example, torch.SymInt):
            return example
        return self._add((position, part), example, {"example_value": example})

    def _add(self, part: Part, argument: Any, meta: dict[str, Any]) -> fx.Node:
        node = self.graph.placeholder(f"argument_{len(self.parts)}")
        node.meta = dict(meta)
        self.parts.append(part)
        self.arguments.append(argument)
        return node

    def _call(self, function: Run, *operands: Any, like: fx.Node, example: Any = None) -> fx.Node:
        node = self.graph.call_function(function, operands)
        node.meta = {"example_value": _example(like) if example is None else example}
        return node

    def _give(self, output: Any) -> list[Any]:
        example = _example(output) if isinstance(output, fx.Node) else None
        if not is_dtensor(example):
            self.joins.append((_itself, 1))
            return [output]
        values = _split(example)
        self.joins.append((_joiner(example), len(values)))
        split = self._call(_split, output, like=output, example=values)
        return [self._call(operator.getitem, split, i, like=output, example=x) for i, x in enumerate(values)]


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _itself(value: Any) -> Any:
    return value


def _is_mesh(value: Any) -> bool:
    return type(value).__name__ == "DeviceMesh"


def _is_pending(value: Any) -> bool:
    return type(value).__name__ == "AsyncCollectiveTensor"


def _arrived_shard(tensor: Any) -> torch.Tensor:
    shard = shard_of(tensor)
    return shard.trigger_wait() if _is_pending(shard) else shard


def _layout(dtensor: Any) -> tuple[Any, ...]:
    return *dtensor.shape, *dtensor.stride()


def _split(dtensor: Any) -> tuple[Any, ...]:
    return shard_of(dtensor), *_layout(dtensor)


def _joiner(like: Any) -> Run:
    from_local, mesh, placements, rank = type(like).from_local, like.device_mesh, like.placements, like.dim()

    def join(shard: torch.Tensor, *layout: Any) -> Any:
        return from_local(
            shard, mesh, placements, run_check=False, shape=torch.Size(layout[:rank]), stride=layout[rank:]
        )

    return join
