"""Lends src/compile/link_measurement.h the collectives and the kernels that it times."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fusee import _native
from fusee._distributed.transport import Finish, start


def measure_link(group: Any, device: torch.device) -> _native.Link:
    # A GPU's link is still mostly latency at a megabyte.
    many, side, dtype = (1 << 20, 256, torch.float32) if device.type == "cpu" else (32 << 20, 2048, torch.float16)
    matrix = torch.ones(side, side, device=device, dtype=dtype)
    memory = torch.ones(16 * many, device=device, dtype=torch.float32)
    wait = partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    starter = partial(_starter, group, device)
    return _native.measure_link(starter, many, lambda: matrix @ matrix, 2 * side**3, memory.sum, memory.nbytes, wait)


def _starter(group: Any, device: torch.device, kind: str, size: int) -> Callable[[], Finish]:
    ranks = group.size()
    whole, other = (torch.zeros(ranks, size // 4 // ranks, device=device, dtype=torch.float32) for _ in range(2))
    sent = whole[:1] if kind == "all_gather" else whole
    received = whole if kind == "all_reduce" else other[:1] if kind == "reduce_scatter" else other
    return lambda: start(group, kind, "sum", sent, received, [1] * 2 * ranks)
