"""Leaves the splitting operators and the eager pieces to PyTorch, with a cut on each side of the former.

The compiler makes a module of such a graph, whose equal parts share their code.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fusee import _native
from fusee._aten.operators import Description, describe
from fusee._core.internals import FakeTensorMode, OpOverload
from fusee._core.options import Options
from fusee._core.patching import patched
from fusee._record.recorder import Recorder


class SplittingRecorder(Recorder):
    """A piece is one splitting operator, or all the calls between two."""

    def __init__(self, fake_mode: FakeTensorMode, options: Options, *rest: Any) -> None:
        super().__init__(fake_mode, options, *rest)
        self._splitting_ops, self._eager_pieces = options.splitting_ops, options.eager_pieces
        self.piece_count = 0
        self.pieces_in_pytorch: set[int] = set()
        # The number of the piece that the next ordinary call belongs to.
        self._piece = 0
        self._leaves_to_pytorch = False

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if self._extensions and (self._splits_at(func) or self._piece in self._eager_pieces):
            with patched(self, "_extensions", None):
                return super().__torch_dispatch__(func, types, args, kwargs)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def record(self, func: OpOverload, about: Description, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        splits = self._splits_at(func)
        self.piece_count = self.piece_count + 1 if splits else self._piece + 1
        if splits:
            self._piece = self.piece_count
        elif self._piece not in self._eager_pieces:
            return super().record(func, about, args, kwargs)
        self.pieces_in_pytorch.add(self.piece_count - 1)
        is_view = about.gives_view or about.changes_view
        with patched(self, "_leaves_to_pytorch", not is_view), patched(self, "_cuts", splits):
            return super().record(func, replace(about, belongs_in_pytorch=True), args, kwargs)

    @contextlib.contextmanager
    def in_body(self) -> Iterator[None]:
        """In a branch or a loop, a splitting operator is recorded like any other."""
        with super().in_body(), patched(self, "_splitting_ops", ()):
            yield

    def _splits_at(self, func: OpOverload) -> bool:
        names = self._splitting_ops
        return bool(names) and (func.name() in names or describe(func).name in names)

    def _record(self, *args: Any) -> None:
        if self._leaves_to_pytorch:
            raise _native.Unsupported("the options leave it to PyTorch")
        super()._record(*args)
