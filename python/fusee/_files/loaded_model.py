"""What `fusee.load` gives."""

import contextlib
import json
import os
from collections.abc import Sequence
from typing import Any

from fusee import _native
from fusee._core.locks import new_lock
from fusee._files import arrays
from fusee._files.structure import assemble, inputs_of_call, positional_count

_MOST_THREADS = 1024
_NO_LOCK = contextlib.nullcontext()


class LoadedModel:
    """Takes `forward`'s arguments, and gives its results: tensors if it is given any, and else NumPy's arrays."""

    def __init__(self, path: Any, target: str | None, threads: int | None, plugins: Sequence[Any], share: bool) -> None:
        if threads is not None and not (type(threads) is int and 1 <= threads <= _MOST_THREADS):
            raise ValueError(f"fusee: 'threads' must be an integer from 1 to {_MOST_THREADS}, not {threads!r}.")
        if not isinstance(share, bool):
            raise ValueError(f"fusee: 'share' must be True or False, not {share!r}.")
        plugins = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
        os.stat(path)  # For Python's own errors.
        paths = [*map(os.fsencode, plugins)]
        self._model = _native.LoadedModel(os.fsencode(path), target or "", paths, share, threads or 0, arrays)
        self.target: str = self._model.target
        self._inputs: list[str] = self._model.inputs
        self._outputs: list[str] = self._model.outputs
        self._structure = json.loads(self._model.structure)
        arguments, results = self._structure["arguments"], self._structure["results"]
        # How many arguments by position are the file's inputs as they stand, if any number is.
        names = [item.get("name") if item["kind"] == "tensor" else None for item in arguments["items"]]
        self._flat_count = (
            len(names) if names == self._inputs and len(names) <= positional_count(self._structure) else None
        )
        self._returns_tensor = results["kind"] == "tensor" and self._outputs == [results["name"]]
        self._lock = new_lock() if self._model.has_state else None

    def reset(self) -> None:
        """Gives the buffers that the model writes the contents that they were exported with."""
        with self._state_lock():
            self._model.reset()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = args if len(args) == self._flat_count and not kwargs else self._flattened(args, kwargs)
        if self._lock is None:
            outputs = self._model.call(inputs)
        else:
            with self._state_lock():
                outputs = self._model.call(inputs)
        if self._returns_tensor:
            return outputs[0]
        return assemble(self._structure["results"], dict(zip(self._outputs, outputs, strict=True)))

    def _state_lock(self) -> Any:
        if self._lock is None:
            return _NO_LOCK
        if self._lock._is_owned():
            raise RuntimeError(
                "fusee: a signal handler cannot call or reset this model, since the call that it interrupted is "
                "writing the model's buffers. Set a flag in the handler, and act on it after the call."
            )
        return self._lock

    def _flattened(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """A value for each of the file's inputs, or `...` if it is missing."""
        leaves = inputs_of_call(self._structure, args, kwargs)
        return tuple(leaves.get(name, ...) for name in self._inputs)
