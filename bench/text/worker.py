"""One engine that answers a job's requests, either as they come or sorted by length and cut into smaller batches."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fusee
from bench.answers import Agreement, compare
from bench.architectures import Inputs
from bench.engines import Engine
from bench.files import WorkloadFiles
from bench.runtimes import disable_telemetry, onnxruntime_session, openvino_model
from bench.text.jobs import Job


@dataclass(frozen=True)
class LoadedJob:
    job: Job
    files: WorkloadFiles
    model: torch.nn.Module
    requests: list[Inputs]
    #: Eager's answers, an array for each request.
    reference: Path


def split(request: Inputs, size: int | None) -> list[tuple[list[int], Inputs]]:
    """Batches of `size` texts of similar length, each with its rows in the request. None leaves the request whole."""
    lengths = request["attention_mask"].sum(1)
    groups = lengths.argsort(stable=True).split(size) if size else [torch.arange(len(lengths))]
    return [(rows.tolist(), {name: x[rows, : lengths[rows].max()] for name, x in request.items()}) for rows in groups]


def answer(job: Job, run: Callable[[Inputs], Any], request: Inputs, size: int | None = None) -> np.ndarray:
    """The answers for a request's texts, joined in its order. A tagger's leave out the padding."""
    answers = {}
    for rows, batch in split(request, size):
        for row, output, mask in zip(rows, np.asarray(run(batch)).copy(), batch["attention_mask"].numpy(), strict=True):
            answers[row] = output[mask == 1] if job.answers_each_token else output
    return np.concatenate([answers[row] for row in sorted(answers)])


def load(loaded: LoadedJob, engine: Engine, threads: int) -> Callable[[dict[str, Any]], Any]:
    """The function takes a batch of tensors for Fusee, and of arrays for a peer."""
    if engine.fusee_options is not None:
        torch.set_num_threads(threads)
        varying = dict.fromkeys(loaded.requests[0], {0: "batch", 1: "length"})
        options = engine.fusee_options | {"skip_padding": loaded.job.answers_each_token, "cache": False}
        compiled = fusee.compile(loaded.model, varying, **options)
        return lambda batch: compiled(**batch)
    disable_telemetry()
    folder = loaded.files.folder / str(engine.product)
    if engine.runtime == "onnxruntime":
        session = onnxruntime_session(folder, threads)
        return lambda batch: session.run(None, batch)[0]
    request = openvino_model(folder, threads, engine.float_type).create_infer_request()
    return lambda batch: request.infer(list(batch.values()), share_inputs=True, share_outputs=True)[0]


class Server:
    def __init__(self, loaded: LoadedJob, engine: Engine, threads: int) -> None:
        self._loaded = loaded
        self._is_peer = engine.fusee_options is None
        self._run = load(loaded, engine, threads)
        self._batches = functools.cache(self._split_all)

    def start(self) -> None:
        """Compiles, while the other engines are stopped."""
        self._run(self._batches(None)[0])

    def measure(self, size: int | None) -> float:
        """The time for all requests. Sorting and cutting are left out of it, which favours the peers."""
        batches = self._batches(size)
        start = time.perf_counter()
        for batch in batches:
            self._run(batch)
        return time.perf_counter() - start

    def check(self, size: int | None) -> Agreement:
        def run(batch: Inputs) -> Any:
            return self._run(self._converted(batch))

        answers = [answer(self._loaded.job, run, request, size) for request in self._loaded.requests]
        return compare(answers, self._loaded.reference)

    def skipped_share(self) -> float:
        counters = fusee.counters()
        return counters["tokens_skipped"] / max(counters["tokens"], 1)

    def _split_all(self, size: int | None) -> list[dict[str, Any]]:
        return [self._converted(batch) for request in self._loaded.requests for _, batch in split(request, size)]

    def _converted(self, batch: Inputs) -> dict[str, Any]:
        return {name: x.numpy() for name, x in batch.items()} if self._is_peer else batch
