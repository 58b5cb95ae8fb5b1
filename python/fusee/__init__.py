"""An inference compiler for PyTorch: `torch.compile(model, backend="fusee")`."""

import fusee._native as _native

__all__ = ["counters", "synchronize"]


def counters() -> dict[str, float]:
    """This process's running totals."""
    return {name: total if name.endswith("seconds") else int(total) for name, total in _native.counters().items()}


def synchronize() -> None:
    """Waits for the current CUDA device, and raises the error of a bad index or divisor that a kernel met there."""
    _native.synchronize()
