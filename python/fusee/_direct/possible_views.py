"""`reshape` and `contiguous` copy for most sizes, but may give a view if a size is 1. A trace copies for all sizes.

Only a write can show the difference. So if one side of such a copy is read after the other was written, the trace is
restricted to sizes other than 1.
"""

from collections.abc import Iterable
from typing import Any

import torch

from fusee import _native

_COPYING_IF_NEEDED = frozenset({"reshape", "reshape_as", "flatten", "ravel", "contiguous", "to"})


class PossibleViews:
    def __init__(self, values: _native.Values) -> None:
        self._values = values
        # By a storage: the others that it may share in eager, each with the sizes that decide that.
        self._partners: dict[int, list[tuple[int, list[Any]]]] = {}
        # The storages that a write may have reached in eager, and those sizes.
        self._in_doubt: dict[int, list[Any]] = {}

    def note_call(self, function: Any, args: Any, result: Any) -> None:
        if getattr(function, "__name__", "") not in _COPYING_IF_NEEDED or not args:
            return
        source, copy = self._storage(args[0]), self._storage(result)
        if source and copy and source != copy and result.dtype == args[0].dtype:
            sizes = [size for size in args[0].shape if isinstance(size, torch.SymInt)]
            self._partners.setdefault(source, []).append((copy, sizes))
            self._partners.setdefault(copy, []).append((source, sizes))

    def note_writes(self, targets: Iterable[torch.Tensor]) -> None:
        pending = [*map(self._storage, targets)]
        reached = set(pending)
        while pending:
            storage = pending.pop()
            for other, sizes in self._partners.get(storage, ()):
                if other not in reached:
                    reached.add(other)
                    pending.append(other)
                    self._in_doubt.setdefault(other, []).extend(sizes)

    def note_reads(self, operands: Any) -> None:
        for tensor in _native.tensors_in(operands) if self._in_doubt else ():
            for size in self._in_doubt.pop(self._storage(tensor), ()):
                bool(size == 1)

    def _storage(self, tensor: Any) -> int:
        """0 for anything that the recording does not have."""
        return 0 if self._values.peek(tensor) is None else id(self._values.root(tensor).fake)
