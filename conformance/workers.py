"""Judges cases in forked processes, so that PyTorch is imported once and a crash or a hang ends only one case."""

import gc
import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait

import torch

from conformance.samples import Case
from conformance.verdicts import Verdict

Judge = Callable[[Case], Verdict]


class _Worker:
    def __init__(self, judge: Judge) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs, judge), daemon=True)
        self.process.start()
        theirs.close()

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _serve(pipe: Connection, judge: Judge) -> None:
    # OpenMP's threads do not survive a fork.
    torch.set_num_threads(1)
    # Or each collection would walk, and so copy, all that the parent has imported.
    gc.freeze()
    while True:
        pipe.send(judge(pipe.recv()))


def sweep(cases: Iterable[Case], judge: Judge, jobs: int, patience: float = 300) -> Iterator[tuple[Case, Verdict]]:
    """Yields each verdict as it comes. A case may take `patience` seconds."""
    waiting = deque(cases)
    idle: list[_Worker] = []
    busy: dict[_Worker, tuple[Case, float]] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                worker = idle.pop() if idle else _Worker(judge)
                worker.pipe.send(waiting[0])
                busy[worker] = waiting.popleft(), time.monotonic() + patience
            wait([worker.pipe for worker in busy], min(end for _, end in busy.values()) - time.monotonic())
            for worker, (case, end) in list(busy.items()):
                if worker.pipe.poll():
                    try:
                        verdict = worker.pipe.recv()
                        idle.append(worker)
                    except EOFError:
                        worker.process.join()
                        verdict = Verdict("wrong", f"the process ended with status {worker.process.exitcode}")
                        worker.end()
                elif time.monotonic() >= end:
                    verdict = Verdict("wrong", f"no answer in {patience:g} s")
                    worker.end()
                else:
                    continue
                del busy[worker]
                yield case, verdict
    finally:
        for worker in [*idle, *busy]:
            worker.end()
