"""An engine's process: `python -m bench.worker WORKLOAD ENGINE THREADS` answers requests, a JSON line each."""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from bench.engines import ENGINES
from bench.files import WorkloadFiles
from bench.process import serve
from bench.runtimes import load

#: A call shorter than this gains from warm caches and woken threads, so each round first makes one untimed.
SHORT_CALL_SECONDS = 0.05


def peak_bytes() -> int:
    """Unlike `ru_maxrss`, this does not inherit the parent's peak."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


class Server:
    def __init__(self, workload: str, engine: str, threads: int) -> None:
        self._files = WorkloadFiles(workload)
        self._compile = load(self._files, ENGINES[engine], threads)

    def start(self) -> dict[str, Any]:
        """Compiles, then makes a few calls, so that peak memory covers the steady state too."""
        start = time.perf_counter()
        self._call = self._compile()
        self._call()
        first_call = time.perf_counter() - start
        self._is_short = min(self._timed_call() for _ in range(2)) < SHORT_CALL_SECONDS
        fusee = sys.modules.get("fusee")
        return dict(first_call_seconds=first_call, peak_bytes=peak_bytes(), counters=fusee and fusee.counters())

    def measure(self, calls: int) -> float:
        """The median of so many calls."""
        if self._is_short:
            self._call()
        return statistics.median(self._timed_call() for _ in range(calls))

    def check(self) -> tuple[float, float]:
        """Against eager: the largest difference as a share of an output's largest value, and the least cosine."""
        errors, cosines = [], []
        for output, expected in zip(self._call(), np.load(self._files.outputs).values(), strict=True):
            # NumPy has no bf16.
            actual = np.asarray(output.float() if str(output.dtype) == "torch.bfloat16" else output)
            if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                raise ValueError(f"got {actual.dtype}{actual.shape}; eager gives {expected.dtype}{expected.shape}")
            errors.append(np.abs(actual - expected).max() / np.abs(expected).max())
            cosines.append(np.vdot(actual, expected) / np.linalg.norm(actual) / np.linalg.norm(expected))
        return float(np.max(errors)), float(np.min(cosines))

    def _timed_call(self) -> float:
        start = time.perf_counter()
        self._call()
        return time.perf_counter() - start


def main(workload: str, engine: str, threads: str) -> None:
    serve(lambda: Server(workload, engine, int(threads)))


if __name__ == "__main__":
    main(*sys.argv[1:])
