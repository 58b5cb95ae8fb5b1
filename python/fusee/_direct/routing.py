"""While one of a compiled module's other methods runs, such as `encode`, its calls of `forward` go to compiled code."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusee._core.locks import new_lock
from fusee._direct.pooled_results import giving_only

_INSTALLING = new_lock()


class Router:
    """Stands in a module's `__dict__` as its `forward` meanwhile. To other threads it is the original."""

    def __init__(self, module: torch.nn.Module, compile: Callable[[Any], Callable[..., Any]]) -> None:
        self._module, self._own, self.function = module, vars(module).get("forward"), module.forward
        self.stands_for_class = self._own is None
        self._compile = compile
        # By the one result that they give, or None for all.
        self._compiled: dict[str | None, Callable[..., Any]] = {}
        # For each method that is running, its thread and what it calls.
        self._routes: list[tuple[int, Callable[..., Any]]] = []
        # Libraries read the signature of `forward` to learn what to pass.
        functools.update_wrapper(self, self.function, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return dict(self._routes).get(threading.get_ident(), self.function)(*args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy that a method makes of its module gets the original."""
        return (getattr, (self._module, "forward")) if self._own is None else (_same, (self._own,))

    def serves(self, module: torch.nn.Module) -> bool:
        return module.forward is self or module.forward == self.function

    @contextlib.contextmanager
    def installed(self, key: str | None) -> Iterator[None]:
        """With a `key`, `forward` gives only that one of its results."""
        attributes = vars(self._module)
        with _INSTALLING:
            if key not in self._compiled:
                self._compiled[key] = self._compile(giving_only(key, self.function) if key else self.function)
            self._routes.append(route := (threading.get_ident(), self._compiled[key]))
            attributes["forward"] = self
        try:
            yield
        finally:
            with _INSTALLING:
                self._routes.remove(route)
                if not self._routes and attributes.get("forward") is self:
                    if self._own is None:
                        del attributes["forward"]
                    else:
                        attributes["forward"] = self._own


def _same(value: Any) -> Any:
    return value
