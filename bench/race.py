"""Runs one workload on several engines, in alternating rounds."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from bench.engines import ENGINES
from bench.files import CACHE, CHECKOUT, WorkloadFiles
from bench.process import ProcessError, Worker
from fusee import _native

TOLERANCE = 1e-4
LEAST_COSINE = 0.99
ROUND_SECONDS = 0.15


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
    peak_bytes: int = 0
    counters: dict[str, Any] | None = None
    #: The median call of each round.
    round_seconds: list[float] = field(default_factory=list)
    difference: float | None = None
    cosine: float | None = None
    failure: str | None = None


@dataclass
class Race:
    workload: str
    flops: int
    weight_bytes: int
    results: dict[str, Result]


def run(workload: str, settings: Settings) -> Race:
    files = WorkloadFiles(workload)
    prepare(files, "reference")
    cost = json.loads(files.cost.read_text())
    tolerance = max(TOLERANCE, 2 * cost["eager_error"])
    baselines = {ENGINES[name].baseline for name in settings.engines} if settings.baselines else set()
    results = {name: Result() for name in ENGINES if name in settings.engines or name in baselines}
    with ExitStack() as cleanup:
        workers = {}
        for name, result in results.items():
            try:
                worker = _launch(files, name, settings, cleanup)
                results[name] = Result(**worker.ask("start"))
            except ProcessError as error:
                result.failure = str(error)
                continue
            if name in settings.engines:
                workers[name] = worker
            else:
                worker.close()
        _say(f"{workload}: {settings.rounds} rounds")
        _time_and_check(workers, results, settings.rounds, tolerance)
    return Race(workload, cost["flops"], cost["weight_bytes"], results)


def alternate(workers: dict[str, Callable[[int], float]], rounds: int, seconds: float) -> dict[str, list[float]]:
    """Fusee's own race. A worker gives the time of a call from so many; the result has that of each round."""
    timers = [(name, lambda calls, measure=measure: measure(calls) * calls) for name, measure in workers.items()]
    heat = _native.race("", timers, 0, fewest_rounds=rounds, sample_seconds=seconds)
    (result,) = json.loads(_native.heats_as_json([heat], ""))["results"]
    return {entry["name"]: entry["samples"] for entry in result["contestants"]}


def _time_and_check(workers: dict[str, Worker], results: dict[str, Result], rounds: int, tolerance: float) -> None:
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
        result.difference, result.cosine = difference, cosine = checked
        if ENGINES[name].precision == "f32" and not difference <= tolerance:
            result.failure = f"differs from eager by {difference:.1e} of the largest value"
        elif name.startswith("fusee") and not cosine >= LEAST_COSINE:
            result.failure = f"has a cosine of {cosine:.3f} to eager"


def _launch(files: WorkloadFiles, engine: str, settings: Settings, cleanup: ExitStack) -> Worker:
    if product := ENGINES[engine].product:
        prepare(files, product)
    if ENGINES[engine].runtime == "fusee":
        ship(files, "pt2")
    _say(f"{files.name}: starting {engine}")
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
    worker = Worker("bench.worker", [files.name, engine, str(settings.threads)], environment, files.log(engine))
    cleanup.callback(worker.close)
    return worker


def ship(files: WorkloadFiles, product: str, *options: str) -> None:
    command, archive = Path(sys.executable).with_name("fusee"), files.folder / product / "model.pt2"
    subprocess.check_call([command, "build", archive, *options, "--quiet", "-o", files.shipped], stdout=sys.stderr)


def prepare(files: WorkloadFiles, product: str) -> None:
    if (files.folder / product).exists():
        return
    _say(f"{files.name}: preparing for {product} (once)")
    files.folder.mkdir(parents=True, exist_ok=True)
    log = files.log(f"prepare-{product}")
    with log.open("w") as output:
        command = [sys.executable, "-m", "bench.prepare", files.name, product]
        status = subprocess.call(command, cwd=CHECKOUT, stdout=output, stderr=output)
    if status != 0:
        raise ProcessError(status, log)


def _say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
