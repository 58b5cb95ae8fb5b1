"""An inference compiler for PyTorch: `torch.compile(model, backend="fusee")`."""

import fusee._native as _native

__all__ = ["counters"]


def counters() -> dict[str, float]:
    """This process's running totals."""
    return {name: total if name.endswith("seconds") else int(total) for name, total in _native.counters().items()}
