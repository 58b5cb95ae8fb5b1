"""Calls MiniLM with requests of mixed lengths from 1 and from 4 threads, beside ONNX Runtime and OpenVINO."""

import statistics
import sys
from contextlib import ExitStack
from functools import partial

import numpy as np

from bench import products
from bench.answers import TOLERANCE
from bench.process import Worker
from bench.rounds import alternate
from bench.serving.calls_worker import FILES, LONGEST, REQUESTS, SHORTEST

ENGINES = ("fusee", "onnxruntime", "openvino")


def measure(callers: int, cores: int, rounds: int) -> None:
    latencies: dict[str, list[list[float]]] = {name: [] for name in ENGINES}
    with ExitStack() as cleanup:
        workers, embeddings = {}, {}
        for name in ENGINES:
            arguments = [name, str(callers), str(cores)]
            workers[name] = Worker("bench.serving.calls_worker", arguments, {}, FILES.log(f"serving-{name}"))
            cleanup.callback(workers[name].close)
            embeddings[name] = np.array(workers[name].ask("embeddings"))
            if not np.allclose(embeddings[name], embeddings["fusee"], atol=TOLERANCE):
                sys.exit(f"bench: Fusee's embeddings differ from those of {name}")

        def serve_all(name: str, _: int) -> float:
            seconds, each = workers[name].ask("serve_all")
            latencies[name].append(each)
            return float(seconds)

        totals = alternate({name: partial(serve_all, name) for name in ENGINES}, rounds, 0)
    for name, seconds in totals.items():
        p50, p99 = np.percentile(latencies[name][-rounds:], [50, 99]) * 1e3
        print(f"{callers:>7}  {name:<12}{REQUESTS / statistics.median(seconds):>12.0f}{p50:>10.1f}{p99:>10.1f}")


def run(cores: int, rounds: int) -> None:
    products.require(FILES, [f"{product}-dynamic" for product in ("pt2", "onnxruntime", "openvino")])
    products.ship(FILES, "pt2-dynamic", "--freeze")
    print(f"\nMiniLM without HTTP, {REQUESTS} requests of {SHORTEST} to {LONGEST} tokens")
    print(f"callers  {'':<12}{'requests/s':>12}{'p50 ms':>10}{'p99 ms':>10}")
    for callers in (1, 4):
        measure(callers, cores, rounds)
