"""What the operators that have bodies do in inference. Each body arrives as a function that runs its stages."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Body = Callable[..., Any]


def _cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any], **_: Any) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(goes_on: Body, step: Body, carried: Sequence[Any], others: Sequence[Any], **_: Any) -> Any:
    if not goes_on(*carried, *others):  # A loop's results are never its operands.
        return tuple(value.clone() if isinstance(value, torch.Tensor) else value for value in carried)
    carried = step(*carried, *others)
    while goes_on(*carried, *others):
        carried = step(*carried, *others)
    return carried


def _call(body: Body, *operands: Any, **_: Any) -> Any:
    """The keywords are about gradients."""
    return body(*operands)


def _named_call(body: Body, name: str, *operands: Any) -> Any:
    return body(*operands)


def _with_grad_mode(enabled: bool, body: Body, *operands: Any) -> Any:
    with torch.set_grad_enabled(enabled):
        return body(*operands)


def _with_autocast(device: str, dtype: Any, enabled: bool, caches: Any, body: Body, *operands: Any) -> Any:
    with torch.autocast(device, dtype, enabled, caches):
        return body(*operands)


BODIES: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "wrap": _call,
    "tag_activation_checkpoint": _call,
    "wrap_activation_checkpoint": _call,
    "invoke_subgraph": _named_call,
    "wrap_with_set_grad_enabled": _with_grad_mode,
    "wrap_with_autocast": _with_autocast,
}
