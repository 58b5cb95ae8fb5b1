"""Describes nested arguments and results. `trees.cpp` takes values apart, and puts them together again."""

import enum
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from fusee import _native

Path = tuple[Any, ...]

VALUES = (
    *(type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis), enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class Kind(enum.IntEnum):
    """As `trees.h` numbers them. The last occurs only in results."""

    CONSTANT = 0
    NUMBER = 1
    TENSOR = 2
    SEQUENCE = 3
    MAPPING = 4
    OBJECT = 5
    # A tensor or a container that has occurred before. They are numbered in the order in which they end.
    REPEATED = 6
    # An attribute that no tree can describe, and that the code therefore must not read. It may hold anything.
    UNREAD = 7
    ARGUMENT = 8


class Tree(NamedTuple):
    kind: Kind
    type: type
    # A constant itself, the keys of a mapping or an object, what is known of a tensor, the number of what is
    # repeated, or the path of an argument.
    facts: Any = None
    children: tuple["Tree", ...] = ()

    def walk(self) -> list[tuple[Path, "Tree"]]:
        return _native.walk_tree(self)

    def build(self, leaves: Iterable[Any]) -> Any:
        return _native.build_tree(self, leaves)
