"""Predicts how much faster a frozen model runs on 16 and 64 threads, from the time of each task on one.

The runtime's scheduler is played through with those times. A task costs more when its thread has to prepare scratch
first, such as packed activations, so each is timed both ways. Barriers are assumed, and memory is ignored: the
prediction says whether kernels are cut well, and a real machine may do worse.
"""

import argparse
import collections
import heapq
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import fusee
from bench.workloads import build
from fusee._core.listener import listener

THREADS = (16, 64)
DEFAULT_WORKLOADS = ("hf/bert:8x128", "timm/resnet50:8x224")
# The key of a thread that has prepared nothing, and of a task that needs nothing.
NO_KEY = -1
# How long a thread that has run out of tasks waits before it steals.
PATIENCE_SECONDS = 0.4e-6


def barrier_seconds(threads: int) -> float:
    """An assumption: each thread adds to one counter in its turn, and then all read it."""
    return 0.3e-6 + 0.05e-6 * threads if threads > 1 else 0


@dataclass(frozen=True)
class Task:
    key: int
    # Its seconds if the thread's last task had the same key, and if not.
    prepared: float
    unprepared: float


@dataclass(frozen=True)
class Kernel:
    name: str
    tasks: Sequence[Task]


def play(tasks: Sequence[Task], threads: int) -> tuple[float, float]:
    """The seconds until the last task ends, and those of all tasks together, as `scheduler.cpp` hands them out."""
    starts = [-(-len(tasks) * thread // threads) for thread in range(threads + 1)]
    shares = [collections.deque(tasks[begin:end]) for begin, end in zip(starts, starts[1:], strict=False)]
    # When each thread is free, the thread, whether it has begun to steal, and the key in its scratch.
    free = [(0.0, thread, False, NO_KEY) for thread in range(threads)]
    end = work = 0.0
    while free:
        now, thread, steals, key = heapq.heappop(free)
        if not shares[thread] and not steals:
            heapq.heappush(free, (now + PATIENCE_SECONDS, thread, True, key))
        elif share := next(filter(None, shares[thread:] + shares[:thread]), None):
            task = share.pop() if steals else share.popleft()
            seconds = task.prepared if task.key == key else task.unprepared
            end, work = max(end, now + seconds), work + seconds
            heapq.heappush(free, (now + seconds, thread, steals, task.key))
    return end, work


def tasks_from(keys: Sequence[int], in_order: Sequence[float], unprepared: Sequence[float]) -> list[Task]:
    """`in_order` are the times on one thread, where only the first of a run of equal keys prepares."""
    follows = [key != NO_KEY and key == before for key, before in zip(keys, [NO_KEY, *keys], strict=False)]
    extras = [cold - warm for cold, warm, does in zip(unprepared, in_order, follows, strict=True) if does]
    preparing = max(statistics.median(extras), 0) if extras else 0
    return [
        Task(key, seconds, max(cold, seconds)) if does else Task(key, max(seconds - preparing, 0), seconds)
        for key, seconds, cold, does in zip(keys, in_order, unprepared, follows, strict=True)
    ]


class _Programs:
    """Watches what is compiled."""

    def __init__(self) -> None:
        self.calls: list[tuple[Any, ...]] = []

    def compiled(self, variant: Any, device: Any) -> None:
        if variant.call_outs:
            raise SystemExit("The model leaves operators to PyTorch, whose scaling cannot be predicted.")
        variant.intercept(self._run)

    def _run(self, runner: Any, arguments: tuple[Any, ...], call_out: Callable[..., None], capture: int) -> Any:
        if (results := runner.run(arguments, call_out, capture)) is not None:
            self.calls.append((runner, arguments, call_out))
        return results

    def chose_format(self, names: Any, note: Any) -> None:
        pass

    def fell_back(self, problem: str) -> None:
        print(f"Note: {problem}")


def _time_tasks(call: tuple[Any, ...], forgets_keys: bool, repeats: int) -> list[list[tuple[float, int]]]:
    """For each task of each kernel, its least time and its key."""
    runner, arguments, call_out = call
    runs = [runner.time_tasks(arguments, call_out, forgets_keys) for _ in range(repeats)]
    return [[min(samples) for samples in zip(*kernel, strict=True)] for kernel in zip(*runs, strict=True)]


def measure(model: Any, inputs: dict[str, Any], repeats: int) -> tuple[list[Kernel], float]:
    """The kernels of one call, and the seconds that it really takes on PyTorch's number of threads."""
    programs = _Programs()
    token = listener.set(programs)
    try:
        compiled = fusee.compile(model, freeze=True)
        compiled(**inputs)
        seconds = []
        for _ in range(repeats):
            programs.calls.clear()
            start = time.perf_counter()
            compiled(**inputs)
            seconds.append(time.perf_counter() - start)
    finally:
        listener.reset(token)
    kernels = []
    for call in programs.calls:
        timings = (_time_tasks(call, forgets_keys, repeats) for forgets_keys in (False, True))
        for note, in_order, unprepared in zip(call[0].notes(), *timings, strict=True):
            keys, warm, cold = [x[1] for x in in_order], [x[0] for x in in_order], [x[0] for x in unprepared]
            kernels.append(Kernel(f"{note.operation} {note.sizes}", tasks_from(keys, warm, cold)))
    return kernels, min(seconds)


def predict(kernels: Sequence[Kernel], threads: int) -> float:
    return sum(play(kernel.tasks, threads)[0] + barrier_seconds(threads) for kernel in kernels)


def print_losses(kernels: Sequence[Kernel], threads: int, count: int) -> None:
    """The kernels that take longest beyond their time on one thread divided by `threads`."""
    by_name = collections.defaultdict(list)
    for kernel in kernels:
        by_name[kernel.name, len(kernel.tasks)].append(kernel)
    rows = []
    for (name, tasks), alike in by_name.items():
        alone, together = predict(alike, 1), predict(alike, threads)
        repeated = sum(play(kernel.tasks, threads)[1] for kernel in alike) / alone - 1 if tasks else 0
        rows.append((together - alone / threads, len(alike), tasks, alone / together, repeated, name))
    total = predict(kernels, threads)
    print(f"\n  Predicted on {threads} threads:\n  time lost  kernels  tasks  speed-up  repeated work")
    for lost, uses, tasks, gain, repeated, name in sorted(rows, reverse=True)[:count]:
        print(f"  {lost / total:9.1%}  {uses:7}  {tasks:5}  {gain:8.1f}  {repeated:13.0%}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.scaling", description=__doc__)
    parser.add_argument("--workload", action="append", help="as in `make bench`; may be given several times")
    parser.add_argument("--repeats", type=int, default=3, help="each task counts with the least of so many times")
    parser.add_argument("--kernels", type=int, default=8, help="how many of the worst kernels to list")
    settings = parser.parse_args()
    if settings.repeats < 1:
        parser.error("--repeats must be at least 1")
    barriers = " and ".join(f"{1e6 * barrier_seconds(threads):.1f} µs on {threads}" for threads in THREADS)
    print(
        "These are PREDICTIONS from tasks timed on one thread. They ignore memory bandwidth, transfers between caches"
    )
    print(f"and lower clocks, and assume that a barrier takes {barriers} threads.")
    for name in settings.workload or DEFAULT_WORKLOADS:
        try:
            model, inputs = build(name)
        except ValueError as error:
            parser.error(str(error))
        with torch.no_grad():
            kernels, measured = measure(model, inputs, settings.repeats)
        alone, here = predict(kernels, 1), torch.get_num_threads()
        gains = ", ".join(f"{alone / predict(kernels, threads):.1f} on {threads} threads" for threads in THREADS)
        print(f"\n{name}: {len(kernels)} kernels, {1e3 * alone:.2f} ms on one thread. Predicted speed-up: {gains}.")
        print(
            f"  As a check, on {here}: {alone / predict(kernels, here):.2f} predicted, {alone / measured:.2f} measured."
        )
        for threads in THREADS:
            print_losses(kernels, threads, settings.kernels)


if __name__ == "__main__":
    main()
