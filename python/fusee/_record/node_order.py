"""Sorts the nodes of a graph that runs in stages into those for programs and those for the host."""

import operator
from collections.abc import Container
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_ITEMS = ("item", torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
_CHANGING_VIEWS = ("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "detach_")


class NodeOrder:
    def __init__(self, graph: fx.Graph) -> None:
        calls = [node for node in graph.nodes if node.op.startswith("call_")]
        # A tuple is taken apart as soon as it is made, so that only tensors and numbers pass between stages.
        ranks: dict[fx.Node, int] = {}
        for rank, node in enumerate(calls):
            ranks[node] = ranks.get(_tuple_of(node), rank)
        self.calls = sorted(calls, key=ranks.__getitem__)
        self.position = {node: position for position, node in enumerate(self.calls)}
        self.last_use = {
            node: max((self.position.get(user, len(calls)) for user in node.users), default=-1) for node in graph.nodes
        }
        # They enter or leave a `with` block, or switch a mode.
        self.contexts: set[fx.Node] = set()
        # They need no tensor's elements, so the host may run them whenever it has their operands.
        self.arithmetic: set[fx.Node] = set()
        self.for_host: set[fx.Node] = set()
        for node in self.calls:
            operands = node.all_input_nodes
            if not isinstance(example_value(node), (*_NUMBERS, torch.Tensor, tuple, list)) and all(
                operand in self.contexts for operand in operands
            ):
                self.contexts.add(node)
            elif _is_passed_number(node) or (operands and _is_arithmetic(node)):
                self.arithmetic.add(node)
            elif _needs_host(node) or _tuple_of(node) in self.for_host:
                self.for_host.add(node)
        self.for_host |= self.contexts

    def stage_from(self, start: int) -> list[fx.Node]:
        """The most that one stage can hold: it ends at the next node that is known to need a number, or before."""
        end = start + 1
        while end < len(self.calls) and self.calls[end] not in self.for_host:
            if self.calls[end].meta.get("unbacked_bindings"):
                return self.calls[start:end] + self.with_parts(end)
            end += 1
        return self.calls[start:end]

    def with_parts(self, position: int) -> list[fx.Node]:
        """A node, and those that take its result apart."""
        end = position + 1
        while end < len(self.calls) and _tuple_of(self.calls[end]) in self.calls[position:end]:
            end += 1
        return self.calls[position:end]

    def ready_arithmetic(self, nodes: list[fx.Node], unknown: Container[fx.Node]) -> list[fx.Node]:
        """Those of `nodes` that are arithmetic on one another's results, or on values that are not `unknown`."""
        ready: dict[fx.Node, None] = {}
        for node in nodes:
            if node in self.arithmetic and all(x in ready or x not in unknown for x in node.all_input_nodes):
                ready[node] = None
        return list(ready)


def example_value(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _tuple_of(node: fx.Node) -> Any:
    """The node whose result this one takes a part of, if any."""
    if node.target is not operator.getitem or node.all_input_nodes != [node.args[0]]:
        return None
    return node.args[0] if isinstance(example_value(node.all_input_nodes[0]), tuple | list) else None


def _is_arithmetic(node: fx.Node) -> bool:
    return isinstance(example_value(node), (*_NUMBERS, type(None))) and all(
        isinstance(example_value(operand), _NUMBERS) for operand in node.all_input_nodes
    )


def _is_passed_number(node: fx.Node) -> bool:
    """Dynamo passes a Python number that may change as a tensor, and calls `item`."""
    passed = node.all_input_nodes[0].meta.get("grapharg") if node.target in _ITEMS else None
    return passed is not None and passed.pass_arg_as_tensor and not passed.is_tensor


def _picks_item(node: fx.Node) -> bool:
    """`tolist` is spelled as a view and an `item` for each element."""
    is_view = node.target is operator.getitem and isinstance(node.args[1], int)
    return is_view and bool(node.users) and all(user.target in _ITEMS or _picks_item(user) for user in node.users)


def _needs_host(node: fx.Node) -> bool:
    has_body = node.op == "call_module" or isinstance(node.target, HigherOrderOperator)
    return has_body or node.target in _ITEMS or node.target in _CHANGING_VIEWS or _picks_item(node)
