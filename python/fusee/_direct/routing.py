"""While one of a compiled module's other methods runs, such as `encode`, its calls of `forward` go to compiled code."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusee._core.locks import new_lock

_INSTALLING = new_lock()


class Router:
    """Stands in a module's `__dict__` as its `forward` meanwhile. To other threads it is the original."""

    def __init__(self, module: torch.nn.Module, compile: Callable[[Any], Callable[..., Any]]) -> None:
        self._module, self._own, self.function = module, vars(module).get("forward"), module.forward
        self.stands_for_class = self._own is None
        self._compiled = compile(self.function)
        # A thread for each method that is running.
        self._threads: list[int] = []
        # Libraries read the signature of `forward` to learn what to pass.
        functools.update_wrapper(self, self.function, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._compiled if threading.get_ident() in self._threads else self.function)(*args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy that a method makes of its module gets the original."""
        return (getattr, (self._module, "forward")) if self._own is None else (_same, (self._own,))

    def serves(self, module: torch.nn.Module) -> bool:
        return module.forward is self or module.forward == self.function

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        attributes = vars(self._module)
        with _INSTALLING:
            self._threads.append(threading.get_ident())
            attributes["forward"] = self
        try:
            yield
        finally:
            with _INSTALLING:
                self._threads.remove(threading.get_ident())
                if not self._threads and attributes.get("forward") is self:
                    if self._own is None:
                        del attributes["forward"]
                    else:
                        attributes["forward"] = self._own


def _same(value: Any) -> Any:
    return value
