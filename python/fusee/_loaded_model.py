"""What `fusee.load` gives."""

import contextlib
import ctypes
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from fusee import _native
from fusee._arrays import Described, allocate, describe, is_tensor
from fusee._locks import new_lock
from fusee._structure import assemble, collect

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
        self._model = _native.LoadedModel(os.fsencode(path), target or "", [*map(os.fsencode, plugins)], share)
        self.target: str = self._model.target
        self._threads, self._cores = threads, _native.usable_cores()
        self._inputs = self._model.inputs
        self._outputs = [name for name, _ in self._model.outputs]
        self._structure = json.loads(self._model.structure)
        self._lock = new_lock() if self._model.has_state else None

    def reset(self) -> None:
        """Gives the buffers that the model writes the contents that they were exported with."""
        with self._state_lock():
            self._model.reset()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves = self._leaves(args, kwargs)
        torch = sys.modules.get("torch")
        gives_tensors = any(map(is_tensor, leaves.values())) or (
            torch is not None and all(type(leaf) is ctypes.c_int64 for leaf in leaves.values())
        )
        inputs = [self._describe(name, leaves, is_written) for name, is_written in self._inputs]
        call = self._model.plan([described for _, described in inputs])
        outputs = [allocate(dtype, sizes, gives_tensors) for dtype, sizes in call.outputs]
        threads = self._threads or (torch.get_num_threads() if torch and gives_tensors else self._cores)
        with self._state_lock():
            self._model.run(call, [address for _, address in outputs], threads, gives_tensors)
        for name, is_written in self._inputs:
            if torch and is_written and is_tensor(leaves[name]):
                torch.autograd.graph.increment_version(leaves[name])
        return assemble(self._structure["results"], dict(zip(self._outputs, (x for x, _ in outputs), strict=True)))

    def _state_lock(self) -> Any:
        if self._lock is None:
            return _NO_LOCK
        if self._lock._is_owned():
            raise RuntimeError(
                "fusee: a signal handler cannot call or reset this model, since the call that it interrupted is "
                "writing the model's buffers. Set a flag in the handler, and act on it after the call."
            )
        return self._lock

    def _leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        arguments = self._structure["arguments"]
        # The file does not know where `forward` has the arguments that were exported as keywords.
        count = 1 if len(arguments["keys"]) == 1 else self._structure["positional"]
        if len(args) > count:
            raise TypeError(
                f"fusee: the model was exported with {count} arguments by position, but got {len(args)}. "
                f"Its arguments are {', '.join(arguments['keys']) or 'none'}."
            )
        given = dict(zip(arguments["keys"], args, strict=False))
        for name in given.keys() & kwargs.keys():
            raise TypeError(f"fusee: the argument {name!r} is given twice.")
        leaves: dict[str, Any] = {}
        collect(arguments, given | kwargs, "", leaves)
        return leaves

    @staticmethod
    def _describe(name: str, leaves: dict[str, Any], is_written: bool) -> tuple[Any, Described | None]:
        if name not in leaves:
            return None, None
        if type(leaves[name]) is ctypes.c_int64:
            return leaves[name], (ctypes.addressof(leaves[name]), _native.DType.i64, (), ())
        return describe(name, leaves[name], is_written)
