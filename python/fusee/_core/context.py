"""The settings of the calling thread that change what PyTorch's operators do."""

from typing import Any

import torch

from fusee._core import internals

# In place of the default device, when something wants to see each operator, which only eager can show it.
INTERCEPTED = "a mode or a transform of PyTorch's is active"

_is_grad_enabled = torch.is_grad_enabled
_default_dtype = torch.get_default_dtype


def current_context() -> tuple[Any, ...]:
    """Grad mode, autocast, the default dtype, and the default device."""
    is_intercepted = internals.has_dispatch_modes() or internals.has_transforms() or internals.is_jit_tracing()
    device = INTERCEPTED if is_intercepted else internals.has_function_modes() and _default_device()
    return _is_grad_enabled(), internals.is_autocasting() and _autocast_state(), _default_dtype(), device


def _autocast_state() -> tuple[Any, ...]:
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda"))


def _default_device() -> str:
    modes = internals.function_modes()
    return str(modes[-1].device) if all(isinstance(mode, internals.DeviceContext) for mode in modes) else INTERCEPTED
