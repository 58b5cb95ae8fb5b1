"""The graph as a pass in Python sees it, and the way of that pass's edits back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fusee import _native
from fusee._core.dtypes import TORCH_DTYPES, native_dtype


@dataclass(frozen=True, eq=False)
class Node:
    """A primitive and the value that it gives. `dtype` and `shape` are None for one that a pass has made."""

    op: str
    operands: Sequence[Node] = field(default=(), repr=False)
    attributes: Sequence[Any] = ()
    dtype: torch.dtype | None = field(default=None, kw_only=True)
    shape: Sequence[Any] | None = field(default=None, kw_only=True)


GraphPass = Callable[[list[Node]], Mapping[Node, Node] | None]
# A primitive's name, the positions of its operands, and its attributes.
Recipe = tuple[str, list[int], list[Any]]


def edits_of(name: str, function: GraphPass, described: list[Any]) -> tuple[list[Recipe], dict[int, int]]:
    """The nodes to add, whose positions follow the graph's, and the position of each replaced node's replacement."""
    nodes = _nodes_from(described)
    positions = {node: position for position, node in enumerate(nodes)}
    replacements = function(list(nodes))
    if replacements is None:
        return [], {}
    if not isinstance(replacements, Mapping) or not all(old in positions for old in replacements):
        raise TypeError(f"fusee: the pass {name!r} must return a dict from nodes of its graph to their replacements.")
    added: list[Recipe] = []

    def position_of(node: Node) -> int:
        if not isinstance(node, Node):
            raise TypeError(f"fusee: the pass {name!r} gives {node!r} where a fusee.Node belongs.")
        if node not in positions:
            attributes = [native_dtype(x) if isinstance(x, torch.dtype) else x for x in node.attributes]
            added.append((node.op, [*map(position_of, node.operands)], attributes))
            positions[node] = len(positions)
        return positions[node]

    return added, {positions[old]: position_of(new) for old, new in replacements.items()}


def _nodes_from(described: list[Any]) -> list[Node]:
    dtypes = dict(zip(_native.DType, TORCH_DTYPES, strict=True))
    # One object for each symbolic size, so that equal shapes compare equal.
    sizes: dict[str, _native.Sym] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(plain, value))
        if isinstance(value, _native.Sym):
            return sizes.setdefault(repr(value), value)
        return dtypes[value] if isinstance(value, _native.DType) else value

    nodes: list[Node] = []
    for op, operands, attributes, dtype, shape in described:
        nodes.append(
            Node(op, tuple(nodes[at] for at in operands), plain(attributes), dtype=plain(dtype), shape=plain(shape))
        )
    return nodes
