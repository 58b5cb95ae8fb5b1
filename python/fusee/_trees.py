"""Nested arguments and results, taken apart into their leaves and put together again."""

import collections
import dataclasses
import enum
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from fusee import _native

Path = tuple[Any, ...]

# Far beyond real use; an object that holds itself gets there at once.
_DEEPEST = 100
VALUES = (
    *(type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis), enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class Kind(enum.IntEnum):
    """As `assumptions.cpp` numbers them. The last occurs only in results."""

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

    def walk(self, path: Path = ()) -> Iterator[tuple[Path, "Tree"]]:
        yield path, self
        keys = range(len(self.children)) if self.kind is Kind.SEQUENCE else self.facts
        for child, key in zip(self.children, keys if self.children else (), strict=True):
            yield from child.walk((*path, key))

    @property
    def has_identity(self) -> bool:
        return Kind.TENSOR <= self.kind <= Kind.OBJECT and not issubclass(self.type, tuple)

    def build(self, leaves: Iterator[Any], arguments: Any = None, made: list[Any] | None = None) -> Any:
        kind = self.kind
        if kind is Kind.CONSTANT:
            return self.facts
        if kind is Kind.UNREAD:
            return object()
        if kind is Kind.ARGUMENT:
            return follow(arguments, self.facts)
        made = [] if made is None else made
        if kind is Kind.REPEATED:
            return made[self.facts]
        if kind is Kind.NUMBER:
            return next(leaves)
        is_leaf = kind is Kind.TENSOR
        value = next(leaves) if is_leaf else self._joined([x.build(leaves, arguments, made) for x in self.children])
        if not isinstance(value, tuple):
            made.append(value)
        return value

    def _joined(self, children: list[Any]) -> Any:
        if self.kind is Kind.SEQUENCE:
            return getattr(self.type, "_make", self.type)(children)
        items = dict(zip(self.facts, children, strict=True))
        if self.kind is Kind.MAPPING:
            return self.type(**items) if dataclasses.is_dataclass(self.type) else self.type(items)
        made: Any = types.SimpleNamespace() if self.type is types.SimpleNamespace else object.__new__(self.type)
        made.__dict__.update(items)
        return made


def follow(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key] if isinstance(value, tuple | list | dict) else value.__dict__[key]
    return value


def tree_of(value: Any, as_leaf: Callable[[Path, Any], Tree | None], leaves_unread: bool = False) -> Tree:
    """`as_leaf` is asked about each new node first. Raises Unsupported for what could change unseen by the tree."""
    numbers: dict[int, int] = {}

    def visit(path: Path, value: Any, is_attribute: bool = False) -> Tree:
        if is_attribute and leaves_unread and not _has_tree(value):
            return Tree(Kind.UNREAD, object)
        if id(value) in numbers:
            return Tree(Kind.REPEATED, object, numbers[id(value)])
        node = as_leaf(path, value) or _node_for(path, value, visit)
        if node.has_identity:
            numbers[id(value)] = len(numbers)
        return node

    return visit((), value)


def _has_tree(value: Any) -> bool:
    """An object may have one, whatever its own attributes hold."""
    try:
        tree_of(
            value,
            lambda _, x: Tree(Kind.TENSOR, object) if isinstance(x, torch.Tensor) or _is_plain_object(x) else None,
        )
    except _native.Unsupported:
        return False
    return True


def _node_for(path: Path, value: Any, visit: Callable[..., Tree]) -> Tree:
    kind = type(value)
    if isinstance(value, (*VALUES, type)) or (kind is types.FunctionType and not value.__closure__):
        return Tree(Kind.CONSTANT, kind, value)
    if len(path) > _DEEPEST:
        raise _native.Unsupported(f"its arguments or results are nested more than {_DEEPEST} deep, or hold themselves")
    if isinstance(value, tuple) or kind is list:
        return Tree(Kind.SEQUENCE, kind, None, tuple(visit((*path, i), x) for i, x in enumerate(value)))
    is_mapping = kind in (dict, collections.OrderedDict) or (isinstance(value, dict) and dataclasses.is_dataclass(kind))
    if not is_mapping and not _is_plain_object(value):
        raise _native.Unsupported(f"it takes or returns a {kind.__name__}")
    items = value if is_mapping else value.__dict__
    children = tuple(visit((*path, key), item, not is_mapping) for key, item in items.items())
    return Tree(Kind.MAPPING if is_mapping else Kind.OBJECT, kind, tuple(items), children)


def _is_plain_object(value: Any) -> bool:
    """Whether `__dict__` is all that it holds."""
    kind = type(value)
    is_python = kind.__new__ is object.__new__ and not any(vars(base).get("__slots__") for base in kind.__mro__)
    return kind is types.SimpleNamespace or (is_python and hasattr(value, "__dict__"))
