"""The process of one part that times single operations: `python -m bench.gpu.kernel_worker SETTINGS PART`."""

import functools
import statistics
import sys
import traceback
from typing import Any

import torch

from bench.gpu import device
from bench.gpu.cases import PARTS, Case
from bench.process import serve

ROUND_SECONDS = 0.003
MOST_CALLS = 20


class Server:
    def __init__(self, settings_text: str, part: str) -> None:
        self._settings = device.set_up(settings_text)
        torch.manual_seed(0)
        self._cases = list(PARTS[part](self._settings))
        self._rows: dict[str, dict[str, Any]] = {}
        self._failures: list[str] = []

    def describe(self) -> dict[str, Any]:
        nominal = device.nominal_bytes_per_second() if self._settings.device == "cuda" else None
        return device.describe(self._settings) | {"nominal_bytes_per_second": nominal}

    def prepare(self) -> dict[str, Any]:
        """Compiles and checks every case."""
        for case in self._cases:
            self._rows[case.name] = self._check(case)
        return {}

    def measure(self, rounds: int) -> dict[str, Any]:
        for case in self._cases:
            engines = self._rows[case.name]["engines"]
            functions = case.engines | {"eager": case.function}
            calls = {name: functools.partial(functions[name], *case.inputs) for name in engines}
            once = {name: device.device_seconds(call, 2, self._settings) for name, call in calls.items()}
            times: dict[str, list[float]] = {name: [] for name in calls}
            for _ in range(rounds):
                for name, call in calls.items():
                    count = max(1, min(MOST_CALLS, round(ROUND_SECONDS / once[name])))
                    times[name].append(device.device_seconds(call, count, self._settings))
            for name, seconds in times.items():
                engines[name]["seconds"] = statistics.median(seconds)
        return {"cases": self._rows, "failure": "\n".join(self._failures)}

    def _check(self, case: Case) -> dict[str, Any]:
        eager = case.function(*case.inputs)
        reference = case.function(*map(device.widened, case.inputs))
        eager_error = device.error_of(eager, reference)
        engines = {}
        for name, function in case.engines.items():
            try:
                error = device.error_of(function(*case.inputs), reference)
            except Exception:
                self._failures.append(f"{case.name}, {name}: {traceback.format_exc(limit=-3)[-1200:]}")
                continue
            if device.is_accurate(error, eager_error):
                engines[name] = {"error": error}
            else:
                self._failures.append(f"{case.name}, {name}: its error is {error:.1e}, and eager's {eager_error:.1e}")
        moved = sum(x.nbytes for x in (*case.inputs, eager))
        return {"flops": case.flops, "bytes": moved, "engines": engines | {"eager": {"error": eager_error}}}


if __name__ == "__main__":
    serve(lambda: Server(*sys.argv[1:]))
