"""The process of one engine on one workload: `python -m bench.gpu.model_worker SETTINGS WORKLOAD ENGINE`."""

import copy
import itertools
import statistics
import sys
import time
from typing import Any

import torch
import torch._dynamo.utils
from torch.profiler import DeviceType, ProfilerActivity

from bench.gpu import device
from bench.process import serve
from bench.workloads import Inputs, build

INPUT_SETS = 4
ROUND_SECONDS = 0.025
PROFILED_CALLS = 7
#: Between profiled calls, so that the gaps tell them apart.
PAUSE_SECONDS = 0.02


def another(x: torch.Tensor, name: str) -> torch.Tensor:
    """Other values at another address. A mask keeps its values."""
    if name.endswith("mask"):
        return x.clone()
    return x.flatten()[torch.randperm(x.numel(), device=x.device)].view_as(x)


def dynamo_seconds() -> float:
    """What Dynamo's own timers give for its frames, less the time in the backend."""
    timers = torch._dynamo.utils.compilation_time_metrics
    return sum(timers["_compile.compile_inner"]) - sum(timers["OutputGraph.call_user_compiler"])


class Server:
    def __init__(self, settings_text: str, workload: str, engine: str) -> None:
        self._settings = settings = device.set_up(settings_text)
        self._engine = engine
        self._synchronize = device.synchronizer(settings)
        dtype = getattr(torch, settings.dtype)
        with torch.device(settings.torch_device):
            model, inputs = build(workload)
        if settings.small:
            for layers in [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]:
                del layers[1:]
        self._model = model.to(dtype)
        self._run: Any = self._model
        inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
        self._inputs: list[Inputs] = [{n: another(x, n) for n, x in inputs.items()} for _ in range(INPUT_SETS)]
        self._turns = itertools.cycle(self._inputs)
        self._synchronize()

    def describe(self) -> dict[str, str]:
        return device.describe(self._settings)

    def compile(self) -> dict[str, float]:
        start = time.perf_counter()
        if self._engine != "eager":
            self._run = torch.compile(self._model, **self._settings.compile_arguments(self._engine))
        self._latency()
        result = {"first_call_seconds": time.perf_counter() - start}
        if self._engine != "eager":
            result["compile_seconds"] = result["first_call_seconds"] - dynamo_seconds()
        # Graphs are captured in these.
        result["next_calls_seconds"] = sum(self._latency() for _ in range(2 * INPUT_SETS))
        return result

    def prepare(self) -> dict[str, Any]:
        """Eager's answers, in the model's dtype and in a wider one."""
        wide = copy.deepcopy(self._model).to(torch.float64 if self._settings.dtype == "float32" else torch.float32)
        self._references = [wide(**{n: device.widened(x) for n, x in each.items()}).to_tuple() for each in self._inputs]
        self._eager_errors = self._errors(self._model)
        return {}

    def measure(self) -> dict[str, float]:
        count = max(2, round(ROUND_SECONDS / min(self._latency() for _ in range(3))))
        latency = statistics.median(self._latency() for _ in range(count))
        start = time.perf_counter()
        for _ in range(count):
            self._run(**next(self._turns))
        self._synchronize()
        return {"latency_rounds": latency, "back_to_back_rounds": (time.perf_counter() - start) / count}

    def check(self) -> dict[str, Any]:
        errors = self._errors(self._run)
        result: dict[str, Any] = {"error": max(errors), "eager_error": max(self._eager_errors)}
        if not all(map(device.is_accurate, errors, self._eager_errors)):
            result["failure"] = f"its outputs' errors are {errors}, where eager's are {self._eager_errors}"
        if fusee := sys.modules.get("fusee"):
            result["counters"] = fusee.counters()
        if skips := torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]:
            result["note"] = f"Inductor left {skips} graphs uncaptured"
        return result

    def profile(self) -> dict[str, Any]:
        """The kernels of the median call, in order. They overlap, so each gets the time since the last one's end."""
        with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profiler:
            for _ in range(PROFILED_CALLS):
                self._latency()
                time.sleep(PAUSE_SECONDS)
        kernels = [event for event in profiler.events() or [] if event.device_type == DeviceType.CUDA]
        calls: list[list[tuple[str, float]]] = []
        last_end = -float("inf")
        for kernel in sorted(kernels, key=lambda event: event.time_range.end):
            if kernel.time_range.start - last_end > PAUSE_SECONDS / 2 * 1e6:
                calls.append([])
                last_end = kernel.time_range.start
            calls[-1].append((kernel.name, (kernel.time_range.end - last_end) * 1e-6))
            last_end = kernel.time_range.end
        calls.sort(key=lambda call: sum(seconds for _, seconds in call))
        return {"kernels": calls[len(calls) // 2] if calls else []}

    def _errors(self, run: Any) -> list[float]:
        """For each output, over all sets of inputs."""
        rows = [
            [device.error_of(*pair) for pair in zip(run(**inputs).to_tuple(), references, strict=True)]
            for inputs, references in zip(self._inputs, self._references, strict=True)
        ]
        return torch.tensor(rows).amax(0).tolist()

    def _latency(self) -> float:
        inputs = next(self._turns)
        start = time.perf_counter()
        self._run(**inputs)
        self._synchronize()
        return time.perf_counter() - start


if __name__ == "__main__":
    serve(lambda: Server(*sys.argv[1:]))
