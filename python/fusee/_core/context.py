"""The settings of the calling thread that change what PyTorch's operators do."""

from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

# In place of the default device, when something wants to see each operator, which only eager can show it.
INTERCEPTED = "a mode or a transform of PyTorch's is active"

_is_grad_enabled = torch.is_grad_enabled
_is_autocasting = torch._C._is_any_autocast_enabled
_default_dtype = torch.get_default_dtype
_has_function_modes = torch._C._is_torch_function_mode_enabled
_has_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_transforms = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing


def current_context() -> tuple[Any, ...]:
    """Grad mode, autocast, the default dtype, and the default device."""
    is_intercepted = _has_dispatch_modes() or _has_transforms() or _is_jit_tracing()
    device = INTERCEPTED if is_intercepted else _has_function_modes() and _default_device()
    return _is_grad_enabled(), _is_autocasting() and _autocast_state(), _default_dtype(), device


def _autocast_state() -> tuple[Any, ...]:
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda"))


def _default_device() -> str:
    modes = _get_current_function_mode_stack()
    return str(modes[-1].device) if all(isinstance(mode, DeviceContext) for mode in modes) else INTERCEPTED
