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

# In a path, the way to a dict's own `__dict__`.
ATTRIBUTES = ...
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
        keys = (*keys, ATTRIBUTES) if self.has_attributes else keys
        for child, key in zip(self.children, keys if self.children else (), strict=True):
            yield from child.walk((*path, key))

    @property
    def has_attributes(self) -> bool:
        """A dataclass that is also a dict, as transformers' outputs are, has its `__dict__` as a last child."""
        return self.kind is Kind.MAPPING and len(self.children) > len(self.facts)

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
        """Runs no code of the class's, which has had its effect on the children already."""
        kind: Any = self.type
        if self.kind is Kind.SEQUENCE:
            is_written_in_c = getattr(kind.__new__, "__self__", None) is kind
            return kind(children) if is_written_in_c else tuple.__new__(kind, children)
        items = dict(zip(self.facts, children, strict=False))
        if self.has_attributes:
            base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
            record = base.__new__(kind)
            for key, item in items.items():
                base.__setitem__(record, key, item)
            object.__setattr__(record, "__dict__", children[-1])
            return record
        if self.kind is Kind.MAPPING:
            return kind(items)
        made: Any = types.SimpleNamespace() if self.type is types.SimpleNamespace else object.__new__(self.type)
        made.__dict__.update(items)
        return made


def follow(value: Any, path: Path) -> Any:
    for key in path:
        if key is ATTRIBUTES:
            value = value.__dict__
        else:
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
    if _is_constant(value):
        return Tree(Kind.CONSTANT, kind, value)
    if len(path) > _DEEPEST:
        raise _native.Unsupported(f"its arguments or results are nested more than {_DEEPEST} deep, or hold themselves")
    if (isinstance(value, tuple) and not getattr(value, "__dict__", None)) or kind is list:
        return Tree(Kind.SEQUENCE, kind, None, tuple(visit((*path, i), x) for i, x in enumerate(value)))
    is_record = isinstance(value, dict) and dataclasses.is_dataclass(kind)
    is_mapping = is_record or kind in (dict, collections.OrderedDict)
    # A finalizer would run for each copy that tracing makes.
    if not (is_mapping or _is_plain_object(value)) or hasattr(kind, "__del__"):
        raise _native.Unsupported(f"it takes or returns a {kind.__name__}")
    items = value if is_mapping else value.__dict__
    if not all(_is_constant(part) for key in items for part in (key if type(key) is tuple else [key])):
        raise _native.Unsupported("it takes or returns a dict whose keys are objects")
    children = [visit((*path, key), item, not is_mapping) for key, item in items.items()]
    children += [visit((*path, ATTRIBUTES), value.__dict__)] if is_record else []
    return Tree(Kind.MAPPING if is_mapping else Kind.OBJECT, kind, tuple(items), tuple(children))


def _is_constant(value: Any) -> bool:
    """A snapshot watches the state of those that have any: classes, functions and the members of enumerations."""
    if isinstance(value, type | enum.Enum) or (type(value) is types.FunctionType and not value.__closure__):
        return True
    return isinstance(value, VALUES) and not hasattr(value, "__dict__")


def _is_plain_object(value: Any) -> bool:
    """Whether `__dict__` is all that it holds."""
    kind = type(value)
    is_python = kind.__new__ is object.__new__ and not any(vars(base).get("__slots__") for base in kind.__mro__)
    return kind is types.SimpleNamespace or (is_python and hasattr(value, "__dict__"))
