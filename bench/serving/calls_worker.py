"""One engine that serves MiniLM to some callers: `python -m bench.serving.calls_worker ENGINE CALLERS CORES`."""

import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from bench.files import WorkloadFiles
from bench.process import serve
from bench.runtimes import disable_telemetry, onnxruntime_session, openvino_model

FILES = WorkloadFiles("minilm-1x16")
REQUESTS = 96
SHORTEST, LONGEST = 8, 128

Request = dict[str, np.ndarray]
Caller = Callable[[Request], Sequence[Any]]


def requests() -> list[Request]:
    """Each doubling of the length is as likely as the next."""
    chance = np.random.default_rng(0)
    lengths = chance.permutation(np.geomspace(SHORTEST, LONGEST, REQUESTS).round().astype(int))
    return [
        {"input_ids": chance.integers(1, 30000, (1, length)), "attention_mask": np.ones((1, length), np.int64)}
        for length in lengths
    ]


def load(engine: str, callers: int, cores: int) -> list[Caller]:
    """The callers share one copy of the model, and divide the cores among themselves."""
    threads = max(cores // callers, 1)
    if engine == "fusee":
        import fusee

        model = fusee.load(FILES.shipped, threads=threads)
        return [lambda request: model(*request.values())] * callers
    if engine == "onnxruntime":
        session = onnxruntime_session(FILES.folder / "onnxruntime-dynamic", threads)
        return [lambda request: session.run(None, request)] * callers
    compiled = openvino_model(FILES.folder / "openvino-dynamic", cores, streams=min(callers, cores))

    def caller(own: Any) -> Caller:
        return lambda request: own.infer(list(request.values()), share_inputs=True).to_tuple()

    return [caller(compiled.create_infer_request()) for _ in range(callers)]


class Server:
    def __init__(self, engine: str, callers: int, cores: int) -> None:
        disable_telemetry()
        self._callers = load(engine, callers, cores)
        self._requests = requests()
        self._pool = ThreadPoolExecutor(callers)

    def serve_all(self) -> tuple[float, list[float]]:
        """The whole time, and each request's. A caller sends its next as soon as it has an answer."""
        pending = iter(self._requests)

        def work(call: Caller) -> list[float]:
            latencies = []
            for request in pending:
                start = time.perf_counter()
                call(request)
                latencies.append(time.perf_counter() - start)
            return latencies

        start = time.perf_counter()
        latencies = [seconds for own in self._pool.map(work, self._callers) for seconds in own]
        return time.perf_counter() - start, latencies

    def embeddings(self) -> list[list[float]]:
        return [self._callers[0](request)[0].mean(axis=(0, 1)).tolist() for request in self._requests]


if __name__ == "__main__":
    serve(lambda: Server(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
