"""An inference compiler for PyTorch: `torch.compile(model, backend="fusee")`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import fusee._native as _native
from fusee._explanation import Explanation

if TYPE_CHECKING:
    from fusee._graph_passes import Node
    from fusee._library import Library

__all__ = ["Library", "Node", "counters", "explain", "synchronize"]


def __getattr__(name: str) -> Any:
    """These two need PyTorch, which `import fusee` does not load."""
    if name == "Library":
        from fusee._library import Library

        return Library
    if name == "Node":
        from fusee._graph_passes import Node

        return Node
    raise AttributeError(f"module 'fusee' has no attribute {name!r}")


def counters() -> dict[str, float]:
    """This process's running totals."""
    return {name: total if name.endswith("seconds") else int(total) for name, total in _native.counters().items()}


def explain(
    model: Callable[..., Any], /, *args: Any, fusee_options: dict[str, Any] | None = None, **kwargs: Any
) -> Explanation:
    """Compiles `model`, calls it once without gradients, and tells what became of it: print that, or `save` it."""
    from fusee._explain import explain

    return explain(model, args, kwargs, {} if fusee_options is None else fusee_options)


def synchronize() -> None:
    """Waits for the current CUDA device, and raises the error of a bad index or divisor that a kernel met there."""
    _native.synchronize()
