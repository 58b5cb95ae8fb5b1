"""Compares `fusee.compile` with `torch.compile`: cold and warm starts, and the overhead of a call."""

import contextlib
import statistics
import tempfile
from typing import Any

from bench.files import CACHE
from bench.process import Worker

OURS = "fusee.compile"
# The backends of `torch.compile`.
PEERS = ("inductor", "fusee")
WARM_STARTS = 3
# Dynamo alone, which captures a graph and compiles nothing.
DYNAMO = "eager"


def run(threads: int, rounds: int) -> dict[str, Any]:
    report: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def worker(engine: str, cache: str = "fusee") -> contextlib.closing[Worker]:
            caches = {
                "FUSEE_CACHE_DIR": f"{folder}/{cache}",
                "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
                "FUSEE_CACHE_BYTES": "",
                # Without Python's own cache, Inductor's imports would take seconds longer than they do for users.
                "PYTHONDONTWRITEBYTECODE": "",
                "PYTHONPYCACHEPREFIX": f"{folder}/python",
            }
            log = CACHE / "language" / f"start-{engine}.log"
            return contextlib.closing(Worker("bench.language.start_worker", [engine, str(threads)], caches, log))

        def start(engine: str) -> dict[str, float]:
            with worker(engine) as fresh:
                return fresh.ask("start")

        cold, *warm = [{engine: start(engine) for engine in (OURS, "inductor")} for _ in range(1 + WARM_STARTS)]
        print(f"\n{'SmolLM2, seconds to start':<30}{'cold':>8}{'warm':>8}")
        for engine in cold:
            seconds = statistics.median(run[engine]["seconds"] for run in warm)
            report[engine] = {"cold": cold[engine]["seconds"], "warm": seconds}
            print(f"  {engine:<28}{cold[engine]['seconds']:>8.2f}{seconds:>8.2f}")
        report["warm ratio"] = statistics.median(run["inductor"]["seconds"] / run[OURS]["seconds"] for run in warm)
        report["warm kernels"] = max(run[OURS]["kernels"] for run in warm)
        print(f"  warm: 1/{report['warm ratio']:.0f} of Inductor's, with {report['warm kernels']} kernels compiled")

        def first_call(engine: str, name: str, number: int) -> float:
            with worker(engine, f"{name}-{number}") as fresh:
                return fresh.ask("first_call", name=name)

        print(f"\n{'Dynamic sizes, seconds to start':<32}{OURS:>15}{'Dynamo alone':>15}{'ratio':>8}")
        for name in ("bert", "smollm2"):
            pairs = [[first_call(engine, name, number) for engine in (OURS, DYNAMO)] for number in range(rounds)]
            ours, theirs = map(statistics.median, zip(*pairs, strict=True))
            report[f"dynamic {name}"] = {OURS: ours, "Dynamo": theirs}
            print(f"  {name:<30}{ours:>15.2f}{theirs:>15.2f}{ours / theirs:>8.2f}", flush=True)

        workers = {engine: stack.enter_context(worker(engine)) for engine in (OURS, *PEERS)}
        print(f"\n{'microseconds a call':<22}{OURS:>15}" + "".join(f"{f'backend={peer}':>24}" for peer in PEERS))
        for layers in (1, 50):
            runs = [
                {engine: each.ask("call", layers=layers) for engine, each in workers.items()} for _ in range(rounds)
            ]
            times = {engine: statistics.median(run[engine] for run in runs) for engine in workers}
            shares = {peer: statistics.median(run[OURS] / run[peer] for run in runs) for peer in PEERS}
            report[f"{layers} layers"] = {"microseconds": times, "shares": shares}
            peers = "".join(f"{times[peer]:>16.1f} ({shares[peer]:.2f}x)" for peer in PEERS)
            print(f"  {f'{2 * layers} weights':<20}{times[OURS]:>15.1f}{peers}", flush=True)
    return report
