"""How a `.fusee` file's inputs and outputs nest in Python. docs/format.md describes the nodes."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

from fusee._files.results import Results

Node = dict[str, Any]


def _constant(node: Node) -> Any:
    return float(node["value"]) if node["kind"] == "float" else node["value"]


def _parts(node: Node, value: Any, path: str) -> list[tuple[Any, Node, Any]]:
    keys = node.get("keys", range(len(node["items"])))
    nodes = dict(zip(keys, node["items"], strict=True))
    if node["kind"] == "dict" and not isinstance(value, Mapping) and all(hasattr(value, str(key)) for key in keys):
        value = {key: getattr(value, key) for key in keys}
    elif node["kind"] != "dict" and isinstance(value, tuple | list) and len(value) == len(keys):
        value = dict(zip(keys, value, strict=True))
    elif node["kind"] != "dict" or not isinstance(value, Mapping):
        raise TypeError(
            f"fusee: the argument {path!r} must be a {node['kind']} of {len(keys)} items, as when exported."
        )
    for key in value:
        if key not in nodes:
            where = f"the argument {path!r} has no key" if path else "the model has no input"
            raise TypeError(f"fusee: {where} {key!r}. It has {', '.join(map(str, keys)) or 'none'}.")
    return [(key, nodes[key], item) for key, item in value.items()]


def collect(node: Node, value: Any, path: str, leaves: dict[str, Any]) -> None:
    """Adds the tensors and the numbers that vary to `leaves`, by their names."""
    if "items" in node:
        for key, part, item in _parts(node, value, path):
            collect(part, item, f"{path}.{key}" if path else str(key), leaves)
    elif node["kind"] == "number":
        if not hasattr(value, "__index__") or not -(2**63) <= value < 2**63:
            raise TypeError(f"fusee: input {path!r} must be an integer of 64 bits, not {value!r}.")
        leaves[node["name"]] = int(value)
    elif node["kind"] == "tensor":
        leaves[node["name"]] = value
    elif repr(value) != repr(_constant(node)):
        raise ValueError(
            f"fusee: the argument {path!r} was {_constant(node)!r} when the model was exported, and cannot change."
        )


def positional_count(structure: Node) -> int:
    """The file does not know where `forward` has the arguments that were exported as keywords."""
    return 1 if len(structure["arguments"]["keys"]) == 1 else structure["positional"]


def inputs_of_call(structure: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The values of the file's inputs, by their names."""
    arguments, count = structure["arguments"], positional_count(structure)
    if len(args) > count:
        raise TypeError(
            f"fusee: the model was exported with {count} arguments by position, but got {len(args)}. "
            f"Its arguments are {', '.join(arguments['keys']) or 'none'}."
        )
    given = dict(zip(arguments["keys"], args, strict=False))
    for name in given.keys() & kwargs.keys():
        raise TypeError(f"fusee: the argument {name!r} is given twice.")
    leaves: dict[str, Any] = {}
    collect(arguments, given | kwargs, "", leaves)
    return leaves


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Results", fields, rename=True)


def assemble(node: Node, leaves: dict[str, Any]) -> Any:
    kind = node["kind"]
    if kind == "tensor":
        return leaves[node["name"]]
    if kind == "number":
        return leaves[node["name"]].item()
    if "items" not in node:
        return _constant(node)
    items = [assemble(item, leaves) for item in node["items"]]
    if kind == "dict":
        return Results(zip(node["keys"], items, strict=True))
    if kind == "namedtuple":
        return _named_tuple(tuple(node["keys"]))(*items)
    return items if kind == "list" else tuple(items)
