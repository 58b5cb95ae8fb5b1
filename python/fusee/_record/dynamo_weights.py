"""Labels the weights of a graph from Dynamo with their names in the model.

Dynamo knows only the way to a weight from the frame that it compiles, which after a graph break may be any layer's.
The model itself is among the frames that called that one.
"""

import inspect
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from fusee._core.internals import tree_leaves, uncompiled
from fusee._core.weight_names import WeightLabel, refuse_unmatched

# The key of a placeholder's label in its `meta`.
LABEL = "fusee_weight"
# A registered member, or a plain attribute at the end.
_MEMBER = re.compile(r"_(?:modules|parameters|buffers)(?:\[|, )'([^']*)'|\.(\w+)$")
_VARIABLE = re.compile(r"\b[LG]\['(\w+)'\]")


def label_weights(module: fx.GraphModule, arguments: Sequence[Any], patterns: Iterable[str]) -> None:
    model, is_compiled_whole = calling_model()
    held: dict[str, torch.Tensor] = {} if model is None else dict(model.named_parameters(remove_duplicate=False))
    if is_compiled_whole:
        refuse_unmatched(patterns, held)
    if model is not None:
        held |= model.named_buffers(remove_duplicate=False)
    names_by_id: dict[int, list[str]] = {}
    for name, tensor in held.items():
        names_by_id.setdefault(id(tensor), []).append(name)

    for node, argument in zip(module.graph.find_nodes(op="placeholder"), arguments, strict=False):
        if not isinstance(argument, torch.Tensor):
            continue
        variable, path = _way_to(node)
        names = names_by_id.get(id(argument), [])
        if not names:
            names = [".".join(part for part in (variable, path) if part and part != "self") or node.name]
        elif path not in names:
            # Dynamo reuses a layer's graph for the layers that are like it.
            alike = (name for name in held if name.endswith(f".{path}") and held[name].shape == argument.shape)
            names = list(dict.fromkeys([*names, *alike]))
        node.meta[LABEL] = WeightLabel(isinstance(argument, torch.nn.Parameter), tuple(names))
    _label_bodies(module)


def label_of(node: Any, argument: Any) -> WeightLabel:
    return getattr(node, "meta", {}).get(LABEL) or WeightLabel(isinstance(argument, torch.nn.Parameter))


def calling_model() -> tuple[torch.nn.Module | None, bool]:
    """The module that was given to `torch.compile`, or else the outermost one that runs. And whether it is compiled."""
    from fusee._core.internals.dynamo import OptimizedModule, compiled_call_of  # `fusee.compile` needs no Dynamo.

    model, frame = None, inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(owner, OptimizedModule):
            return uncompiled(owner), True
        model, frame = owner if isinstance(owner, torch.nn.Module) else model, frame.f_back
    return model, model is not None and compiled_call_of(model) is not None


def _way_to(node: fx.Node) -> tuple[str, str]:
    """The frame's variable that an argument comes from, and the dotted path through modules from there."""
    name = getattr(getattr(node.meta.get("grapharg"), "source", None), "name", "")
    text = name() if callable(name) else name
    variable = _VARIABLE.search(text)
    return variable[1] if variable else "", ".".join(map("".join, _MEMBER.findall(text)))


def _label_bodies(module: fx.GraphModule) -> None:
    """An operator with bodies, such as `cond`, passes its last operands to each."""
    for node in module.graph.nodes:
        operands = tree_leaves(node.args) if node.op == "call_function" else []
        for held in (x for x in operands if isinstance(x, fx.Node) and x.op == "get_attr"):
            body = getattr(module, str(held.target), None)
            if not isinstance(body, fx.GraphModule):
                continue
            placeholders = body.graph.find_nodes(op="placeholder")
            for inner, outer in zip(reversed(placeholders), reversed(operands), strict=False):
                if label := getattr(outer, "meta", {}).get(LABEL):
                    inner.meta[LABEL] = inner.meta.get(LABEL, label).joined(label)
            _label_bodies(body)
