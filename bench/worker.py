"""An engine's process: `python -m bench.worker WORKLOAD ENGINE THREADS` answers requests, a JSON line each."""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

from bench.answers import Agreement, compare
from bench.engines import ENGINES
from bench.files import WorkloadFiles
from bench.process import serve
from bench.runtimes import CallFromC, arrays, load

#: A call shorter than this gains from warm caches and woken threads, so each round first makes one untimed.
SHORT_CALL_SECONDS = 0.05


def peak_bytes() -> int:
    """Unlike `ru_maxrss`, this does not inherit the parent's peak."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


class Server:
    def __init__(self, workload: str, engine: str, threads: str) -> None:
        self._files = WorkloadFiles(workload)
        self._engine = ENGINES[engine]
        self._compile = load(self._files, self._engine, int(threads))

    def start(self) -> dict[str, Any]:
        """Compiles, then makes another call, so that peak memory covers the steady state too."""
        start = time.perf_counter()
        self._call = self._compile()
        self._call()
        first_call = time.perf_counter() - start
        self._is_short = self._timed_call() < SHORT_CALL_SECONDS
        fusee = sys.modules.get("fusee")
        return dict(first_call_seconds=first_call, peak_bytes=peak_bytes(), counters=fusee and fusee.counters())

    def measure(self, calls: int) -> float:
        """The median of so many calls."""
        if self._is_short:
            self._timed_call()
        return statistics.median(self._timed_call() for _ in range(calls))

    def check(self) -> Agreement:
        return compare(arrays(self._call(), self._engine), self._files.outputs)

    def _timed_call(self) -> float:
        if isinstance(self._call, CallFromC):
            return float(self._call.timed_call())
        start = time.perf_counter()
        self._call()
        return time.perf_counter() - start


if __name__ == "__main__":
    serve(lambda: Server(*sys.argv[1:]))
