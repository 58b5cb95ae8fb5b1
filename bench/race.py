"""Runs one workload on several engines, in alternating rounds."""

import json
import shutil
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from bench import products
from bench.answers import LEAST_COSINE, TOLERANCE
from bench.engines import ENGINES, is_fusee
from bench.files import CACHE, WorkloadFiles
from bench.process import ProcessError, Worker, in_child
from bench.rounds import alternate
from bench.runtimes import C_CALLS
from bench.worker import Server

ROUND_SECONDS = 0.04


@dataclass(frozen=True)
class Settings:
    engines: list[str]
    threads: int
    rounds: int
    keep_inductor_cache: bool
    baselines: bool


@dataclass
class Result:
    """One engine on one workload. A baseline engine has only a first call and a peak."""

    first_call_seconds: float = 0
    #: What `fusee build` took, for an engine that runs a file.
    build_seconds: float | None = None
    peak_bytes: int = 0
    counters: dict[str, Any] | None = None
    #: The median call of each round.
    round_seconds: list[float] = field(default_factory=list)
    difference: float | None = None
    error: float | None = None
    cosine: float | None = None
    failure: str | None = None


@dataclass
class Race:
    workload: str
    flops: int
    weight_bytes: int
    results: dict[str, Result]


def run(workload: str, settings: Settings) -> Race:
    """Raises `ProductError` if eager cannot run the workload."""
    return in_child(_run, WorkloadFiles(workload), settings)


def products_for(engines: list[str]) -> list[str]:
    return ["reference", *dict.fromkeys(product for name in engines if (product := ENGINES[name].product))]


def _run(files: WorkloadFiles, settings: Settings) -> Race:
    failures = products.make(files, products_for(settings.engines))
    cost = json.loads(files.cost.read_text())
    baselines = [ENGINES[name].baseline for name in settings.engines if settings.baselines]
    results = {name: Result() for name in [*settings.engines, *baselines] if name}
    shipped_with, build_seconds = None, None
    with ExitStack() as cleanup:
        cleanup.callback(files.shipped.unlink, missing_ok=True)
        workers = {}
        for name, result in results.items():
            engine = ENGINES[name]
            if engine.product in failures:
                result.failure = failures[engine.product]
                continue
            try:
                if engine.build_flags is not None and engine.build_flags != shipped_with:
                    start = time.perf_counter()
                    products.ship(files, "pt2", *engine.build_flags)
                    shipped_with, build_seconds = engine.build_flags, time.perf_counter() - start
                worker = _launch(files, name, settings, cleanup)
                results[name] = Result(**worker.ask("start"))
            except ProcessError as error:
                result.failure = str(error)
                continue
            if engine.build_flags is not None:
                results[name].build_seconds = build_seconds
            if name in settings.engines:
                workers[name] = worker
            else:
                worker.close()
        if workers:
            _time_and_check(workers, results, settings.rounds)
    return Race(files.name, cost["flops"], cost["weight_bytes"], results)


def _time_and_check(workers: dict[str, Worker], results: dict[str, Result], rounds: int) -> None:
    def ask(name: str, request: str, **arguments: Any) -> Any:
        try:
            return None if results[name].failure else workers[name].ask(request, **arguments)
        except ProcessError as error:
            results[name].failure = str(error)

    def measure(name: str, calls: int) -> float:
        return ask(name, "measure", calls=calls) or ROUND_SECONDS

    for name, samples in alternate({name: partial(measure, name) for name in workers}, rounds, ROUND_SECONDS).items():
        # Checked last, to catch an engine that is right only at first.
        if not (checked := ask(name, "check")):
            continue
        result = results[name]
        result.round_seconds = samples
        result.difference, result.error, result.cosine = difference, _, cosine = checked
        if ENGINES[name].precision == "f32" and not difference <= TOLERANCE:
            result.failure = f"differs from eager by {difference:.1e} of the largest value"
        elif is_fusee(name) and not cosine >= LEAST_COSINE:
            result.failure = f"has a cosine of {cosine:.3f} to eager"


def _launch(files: WorkloadFiles, engine: str, settings: Settings, cleanup: ExitStack) -> Worker:
    if ENGINES[engine].runtime == "fusee-c":
        products.compile_c("bench/calls.c", C_CALLS, "-shared", "-fPIC")
    # Inductor keeps precompiled headers under TMPDIR, whatever its cache folder is.
    if engine.startswith("inductor") and settings.keep_inductor_cache:
        scratch = str(CACHE / "inductor")
        (CACHE / "inductor").mkdir(exist_ok=True)
    else:
        scratch = tempfile.mkdtemp(prefix="fusee-bench-")
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
    environment = {
        "OMP_NUM_THREADS": str(settings.threads),
        "TMPDIR": scratch,
        "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/cache",
        "FUSEE_CACHE_DIR": f"{scratch}/cache",
        "FUSEE_TUNING_DIR": f"{scratch}/tuning",
    } | ENGINES[engine].environment
    # The other runtimes start afresh, so that their peak memory has nothing of PyTorch's.
    program = Server if ENGINES[engine].runtime == "torch" else "bench.worker"
    worker = Worker(program, [files.name, engine, str(settings.threads)], environment, files.log(engine))
    cleanup.callback(worker.close)
    return worker
