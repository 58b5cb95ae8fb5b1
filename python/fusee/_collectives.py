"""The operators of `torch.distributed`. A call-out waits for its collective, since its result is read at once."""

from collections.abc import Iterable
from typing import Any

import torch

_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd")
WAITS = ("_c10d_functional::wait_tensor", "_c10d_functional::wait_tensors")
# Ranks that each waited for a send before they received would never go on.
POINT_TO_POINT = ("_c10d_functional::isend", "_c10d_functional::irecv", "_c10d_functional::batch_p2p_ops")


def is_collective(op: Any) -> bool:
    return getattr(op, "namespace", None) in _NAMESPACES


def wait_for(results: Iterable[Any]) -> None:
    for result in results:
        if isinstance(result, torch.Tensor):
            torch.ops._c10d_functional.wait_tensor(result)
