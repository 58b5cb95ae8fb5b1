"""What `fusee.load` gives."""

import contextlib
import copy
import os
from collections.abc import Sequence
from typing import Any

from fusee import _native
from fusee._core.locks import new_lock
from fusee._files import arrays

_MOST_THREADS = 1024


class LoadedModel:
    """Takes `forward`'s arguments, and gives its results: tensors if it is given any, and else NumPy's arrays."""

    def __init__(self, model: Any, threads: int) -> None:
        self._model, self._threads = model, threads
        self.target: str = self._model.target
        self._lock = new_lock() if self._model.has_state else None

    def reset(self) -> None:
        """Gives the buffers that the model writes the contents that they were exported with."""
        with self._state_lock():
            self._model.reset()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._lock is None:
            return self._model.call(args, kwargs, self._threads)
        with self._state_lock():
            return self._model.call(args, kwargs, self._threads)

    def _with_threads(self, threads: int) -> "LoadedModel":
        """The same model and state."""
        other = copy.copy(self)
        other._threads = threads
        return other

    def _state_lock(self) -> Any:
        if self._lock is None:
            return contextlib.nullcontext()
        if self._lock._is_owned():
            raise RuntimeError(
                "fusee: a signal handler cannot call or reset this model, since the call that it interrupted is "
                "writing the model's buffers. Set a flag in the handler, and act on it after the call."
            )
        return self._lock


def load(
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    threads: int | None = None,
    plugins: Sequence[str | os.PathLike[str]] = (),
    share: bool = False,
) -> LoadedModel:
    """A `.fusee` file as a callable on tensors or NumPy's arrays. It holds machine code: load only what you trust.

    With `share`, the weights are mapped so that processes share them, and the file must not be written while in use.
    """
    if threads is not None and not (type(threads) is int and 1 <= threads <= _MOST_THREADS):
        raise ValueError(f"fusee: 'threads' must be an integer from 1 to {_MOST_THREADS}, not {threads!r}.")
    if not isinstance(share, bool):
        raise ValueError(f"fusee: 'share' must be True or False, not {share!r}.")
    os.stat(path)  # For Python's own errors.
    paths = [*map(os.fsencode, [plugins] if isinstance(plugins, str | os.PathLike) else plugins)]
    return LoadedModel(_native.LoadedModel(os.fsencode(path), target or "", paths, share, arrays), threads or 0)
