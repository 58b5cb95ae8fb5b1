"""Breaks off a block of a coroutine from outside, without the cost of a task for the block."""

import asyncio
from collections.abc import Callable
from typing import Any


class Interruption:
    """`with Interruption(make_error) as interrupt`: a call of `interrupt` raises the error, until the block is left."""

    def __init__(self, make_error: Callable[[], Exception]) -> None:
        self._make_error, self._task, self._has_happened = make_error, asyncio.current_task(), False

    def __enter__(self) -> Callable[..., None]:
        return self._interrupt

    def __exit__(self, kind: Any, *_: Any) -> None:
        self._task = None
        if self._has_happened and kind is asyncio.CancelledError:
            raise self._make_error() from None

    def _interrupt(self, *_: Any) -> None:
        if self._task is not None:
            self._has_happened = self._task.cancel()
