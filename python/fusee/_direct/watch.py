"""Remembers what Python objects hold, so that native code can tell before each call that they still hold it."""

import collections
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from fusee import _native
from fusee._aten.padded_encoder import unpatched

# Stands for a key, a slot or a cell that holds nothing.
ABSENT = type("Absent", (), {"__repr__": lambda _: "absent"})()


class Change(NamedTuple):
    path: str
    old: Any
    new: Any
    # Stores another value in the same place, where that is possible.
    store: Callable[[Any], None] | None = None

    def as_reason(self) -> str:
        return f"it has an effect in Python, which later calls would lack: it changes {self.path}"

    @property
    def is_initialisation(self) -> bool:
        """Whether it is of the kind that lazy code makes once: it fills an empty place, or flips a flag."""
        is_empty = self.old is ABSENT or self.old is None or (type(self.old) in (tuple, dict) and not self.old)
        return is_empty or (type(self.old) is bool and type(self.new) is bool)


class Watch:
    def __init__(self) -> None:
        # As `_native.is_unchanged` takes them.
        self._whole: list[Any] = []
        self._entries: list[Any] = []
        self._objects: list[Any] = []
        self._probes: list[Any] = []
        self._paths: dict[int, str] = {}
        self._stores: dict[int, Callable[[Any], None]] = {}

    def items(self, path: str, items: dict[Any, Any]) -> None:
        self._paths[id(items)] = path
        pairs = list(dict.items(items))
        self._whole += (items, len(pairs), *(x for pair in pairs for x in pair))
        if isinstance(items, collections.OrderedDict) and len(pairs) > 1:
            self.members(path, collections.OrderedDict.keys(items))

    def keys(self, path: str, items: dict[Any, Any]) -> list[tuple[Any, int]]:
        """Watches none of the values yet. Gives each key with the place that `value` takes."""
        self._paths[id(items)] = path
        keys, first = list(dict.keys(items)), len(self._whole) + 3
        self._whole += (items, len(keys), *(x for key in keys for x in (key, items)))
        return list(zip(keys, range(first, first + 2 * len(keys), 2), strict=True))

    def value(self, place: int, value: Any) -> None:
        self._whole[place] = value

    def members(self, path: str, container: Iterable[Any]) -> list[Any]:
        self._paths[id(container)] = path
        members = list.copy(container) if isinstance(container, list) else list(container)
        self._whole += (container, len(members), *members)
        return members

    def entry(self, path: str, items: dict[Any, Any], key: Any) -> Any:
        self._paths.setdefault(id(items), path)
        value = items.get(key, ABSENT)
        self._entries += (items, key, items if value is ABSENT else value)
        return value

    def identity(self, path: str, value: Any) -> None:
        """Of a function's code and defaults, of a class's bases, or of any other object's class and dict."""
        self._paths[id(value)] = path
        self._objects += (value, *_identity_of(value))

    def probe(self, path: str, read: Callable[[], Any], store: Callable[[Any], None] | None = None) -> Any:
        """For state that takes a call to read. It has to give the same object again, or an equal number or string."""
        self._paths[id(read)] = path
        if store:
            self._stores[id(read)] = store
        self._probes += (read, value := read())
        return value

    def cell(self, path: str, cell: types.CellType) -> Any:
        self._paths[id(cell)] = path
        self._objects += (cell, value := _contents_of(cell), ABSENT)
        return value

    def as_arguments(self) -> tuple[Any, ...]:
        """For `_native.is_unchanged`. Nothing may be added afterwards."""
        return self._whole, self._entries, self._objects, self._probes, _native.Fingerprint()

    def changes(self) -> list[Change]:
        if _native.is_unchanged(self._whole, self._entries, self._objects, self._probes, None):
            return []
        changes = [*self._changes_in_containers(), *self._changes_in_places()]
        return [change for change in changes if change.new is change.old or unpatched(change.new) is not change.old]

    def _changes_in_containers(self) -> Iterator[Change]:
        flat = iter(self._whole)
        for container in flat:
            is_dict, length = isinstance(container, dict), next(flat)
            old = [next(flat) for _ in range(length * (1 + is_dict))]
            if _native.is_unchanged([container, length, *old], [], [], [], None):
                continue
            path, before = self._paths[id(container)], dict(zip(old[::2], old[1::2], strict=True) if is_dict else ())
            if is_dict:
                now = dict(dict.items(container))
                changes = [
                    _change_of_item(path, container, key, before.get(key, ABSENT), now.get(key, ABSENT))
                    for key in before | now
                    if before.get(key, ABSENT) is not now.get(key, ABSENT)
                    and (before.get(key) is not container or key not in now)
                ]
            else:
                same_length = isinstance(container, list | collections.deque) and len(container) == length
                pairs = zip(old, list(container), strict=False) if same_length else ()
                changes = [_change_of_item(path, container, i, a, b) for i, (a, b) in enumerate(pairs) if a is not b]
            yield from changes or [Change(path, old, container, _refilling(container))]

    def _changes_in_places(self) -> Iterator[Change]:
        entries, objects, probes = iter(self._entries), iter(self._objects), iter(self._probes)
        for items, key, value in zip(entries, entries, entries, strict=True):
            if items.get(key, items) is not value:
                old = ABSENT if value is items else value
                yield _change_of_item(self._paths[id(items)], items, key, old, items.get(key, ABSENT))
        for value, first, second in zip(objects, objects, objects, strict=True):
            if not _native.is_unchanged([], [], [value, first, second], [], None):
                if isinstance(value, types.CellType):
                    store = types.MethodType(types.CellType.cell_contents.__set__, value)  # type: ignore[attr-defined]
                    yield Change(self._paths[id(value)], first, _contents_of(value), store)
                else:
                    yield Change(self._paths[id(value)], first, _identity_of(value)[0])
        for read, value in zip(probes, probes, strict=True):
            if not _native.is_unchanged([], [], [], [read, value], None):
                yield Change(self._paths[id(read)], value, read(), self._stores.get(id(read)))


def _change_of_item(path: str, container: Any, key: Any, old: Any, new: Any) -> Change:
    name = f"{path}.{key}" if isinstance(key, str) and key.isidentifier() else f"an item of {path}"
    return Change(name, old, new, lambda value: container.__setitem__(key, value))


def _refilling(container: Any) -> Callable[[Any], None] | None:
    def refill(members: list[Any]) -> None:
        container.clear()
        container.update(members)

    return refill if isinstance(container, set) else None


def _contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _identity_of(value: Any) -> tuple[Any, Any]:
    if type(value) is types.FunctionType:
        return value.__code__, value.__defaults__
    if issubclass(type(value), type):
        return value.__mro__, None
    return type(value), _native.attributes_of(value)
