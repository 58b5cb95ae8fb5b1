"""What `_native.Watch` reports."""

from collections.abc import Callable
from typing import Any, NamedTuple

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
