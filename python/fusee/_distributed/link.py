"""Measures what the cost model needs to know of a process group. All of its ranks do so together."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from fusee import _native
from fusee._distributed.transport import Finish, start

_KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "shift")
_FEW_BYTES, _MANY_BYTES = 1 << 13, 1 << 20
_REPEATS = 6


def measure_link(group: Any, device: torch.device) -> _native.Link:
    # A GPU's link is still mostly latency at a megabyte.
    many, side = (_MANY_BYTES, 256) if device.type == "cpu" else (32 * _MANY_BYTES, 2048)

    def seconds_of(work: Callable[[], Any]) -> float:
        """The mean, since a model pays for the slow ones too."""
        work()
        _synchronize(device)
        began = time.perf_counter()
        for _ in range(_REPEATS):
            work()
        _synchronize(device)
        return (time.perf_counter() - began) / _REPEATS

    def seconds_to_send(kind: str, size: int) -> float:
        begin = _starter(group, device, kind, size)
        return seconds_of(lambda: begin()())

    # One latency for all kinds, since it is mostly the luck of the scheduler, which must not pass for a difference.
    latency = statistics.mean(seconds_to_send(kind, _FEW_BYTES) for kind in _KINDS)
    prices = {kind: (latency, max(seconds_to_send(kind, many) - latency, 0) / many) for kind in _KINDS}
    matrix = torch.ones(side, side, device=device, dtype=torch.float32 if device.type == "cpu" else torch.float16)
    product = seconds_of(lambda: matrix @ matrix)
    memory = torch.ones(16 * many, device=device, dtype=torch.float32)
    reading = seconds_of(memory.sum)

    sending = prices["shift"][0] + prices["shift"][1] * many
    begin = _starter(group, device, "shift", many)

    def compute(finish: Finish = int) -> None:
        for _ in range(1 + int(sending / product)):
            matrix @ matrix
        finish()

    alone = seconds_of(compute)
    hidden = min(max(1 - (seconds_of(lambda: compute(begin())) - alone) / sending, 0), 1)
    _native.log(f"the link takes {prices} seconds, and seconds per byte; computing hides {hidden:.0%} of that")
    return _native.Link(prices, hidden, 2 * side**3 / product, memory.nbytes / reading)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _starter(group: Any, device: torch.device, kind: str, size: int) -> Callable[[], Finish]:
    ranks = group.size()
    whole, other = (torch.zeros(ranks, size // 4 // ranks, device=device, dtype=torch.float32) for _ in range(2))
    sent = whole[:1] if kind == "all_gather" else whole
    received = whole if kind == "all_reduce" else other[:1] if kind == "reduce_scatter" else other
    return lambda: start(group, kind, "sum", sent, received, [1] * 2 * ranks)
