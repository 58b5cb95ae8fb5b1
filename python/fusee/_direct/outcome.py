"""What a call leaves behind in Python: its result, and the containers among its arguments that it has changed."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.types import py_sym_types

from fusee import _native
from fusee._core.dtensors import is_dtensor
from fusee._direct.trees import Kind, Path, Tree, follow, tree_of

# Where the model's objects follow a call's three parts, for the paths of a result.
HELD = 3


class Outcome:
    """Make it before the call, and `finish` it afterwards."""

    def __init__(self, call: Any, arguments: Tree) -> None:
        paths = [path for path, node in arguments.walk() if node.has_identity and node.kind is not Kind.TENSOR]
        self._containers = [(path, follow(call, path)) for path in paths]
        self._before = [_members(container) for _, container in self._containers]
        self.changed: list[Path] = []
        # The tensors and symbolic numbers in `tree`.
        self.leaves: list[Any] = []

    def containers(self) -> list[Any]:
        return [container for _, container in self._containers]

    def finish(self, result: Any, held: dict[int, str]) -> None:
        """`tree` is then that of the result, or if containers changed, of it and of their new contents.

        `held` are a snapshot's paths. What the model holds is returned itself, and not as a copy.
        """
        contents = []
        for (path, container), before in zip(self._containers, self._before, strict=True):
            now = _members(container)
            if len(now) != len(before) or any(a is not b for a, b in zip(now, before, strict=True)):
                if isinstance(container, dict) and dataclasses.is_dataclass(container):
                    raise _native.Unsupported(f"it changes a {type(container).__name__} among its arguments")
                self.changed.append(path)
                contents.append(now if isinstance(container, list) else dict(_items(container)))
        paths = {id(container): path for path, container in self._containers}

        def as_leaf(_: Path, value: Any) -> Tree | None:
            if id(value) in paths:
                return Tree(Kind.ARGUMENT, type(value), paths[id(value)])
            if id(value) in held and not isinstance(value, torch.Tensor | tuple):
                return Tree(Kind.ARGUMENT, type(value), (HELD, held[id(value)]))
            if not isinstance(value, (torch.Tensor, *py_sym_types)):
                return None
            if is_dtensor(value):
                raise _native.Unsupported("it returns a DTensor")
            self.leaves.append(value)
            return Tree(Kind.TENSOR if isinstance(value, torch.Tensor) else Kind.NUMBER, object)

        self.tree = tree_of((result, *contents) if contents else result, as_leaf)


def repeat_changes(call: Any, changed: Sequence[Path], contents: Sequence[Any]) -> None:
    for container, content in zip([follow(call, path) for path in changed], contents, strict=True):
        if isinstance(container, list):
            container[:] = content
        else:
            items = _items(container)
            items.clear()
            items.update(content)


def _items(container: Any) -> dict[Any, Any]:
    return container if isinstance(container, dict) else container.__dict__


def _members(container: Any) -> list[Any]:
    return list(container) if isinstance(container, list) else [x for pair in _items(container).items() for x in pair]
