"""Times embedding, reranking, classifying and tagging on real checkpoints and text, beside ONNX Runtime and OpenVINO.

Fusee takes each request as one padded batch. The peers run twice: on the same batches, and at their best, with each
request sorted by length and cut into batches of the size that is fastest for them. Tokenising is not timed.
The checkpoints are downloaded. Their exports are kept in build/bench, or where FUSEE_BENCH_CACHE says.
"""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from operator import truediv
from pathlib import Path

import numpy as np
import torch
import transformers as hf

from bench import machine, products
from bench.answers import LEAST_COSINE, TOLERANCE, USABLE_COSINE
from bench.arguments import parse_checked
from bench.engines import ENGINES, OWN, PEERS, is_fusee
from bench.files import WorkloadFiles, completed
from bench.process import ProcessError, Worker
from bench.quality.tasks import cache_path
from bench.rounds import alternate
from bench.text.jobs import DEFAULT_JOBS, JOBS
from bench.text.prepare import TextPreparer
from bench.text.worker import LoadedJob, Server, answer

PRECISIONS = ("f32", "int8")
BATCH_SIZES = (1, 2, 4, 8, 16)
#: The most passes that each of them gets before one is chosen.
TRIAL_PASSES = 3


@dataclass(frozen=True)
class Timing:
    engine: str
    #: Of the sorted batches; None for the requests as they come.
    batch_size: int | None
    round_seconds: list[float]
    #: The median of the rounds' ratios.
    time_over_fusee: float
    #: As in `bench.answers.Agreement`.
    difference: float
    error: float
    cosine: float

    @property
    def is_right(self) -> bool:
        if ENGINES[self.engine].precision == "f32":
            return self.difference <= TOLERANCE
        return self.cosine >= (LEAST_COSINE if is_fusee(self.engine) else USABLE_COSINE)

    @property
    def label(self) -> str:
        return f"{self.engine} by {self.batch_size}" if self.batch_size else self.engine

    @property
    def milliseconds(self) -> float:
        return statistics.median(self.round_seconds) * 1e3


@dataclass(frozen=True)
class Result:
    job: str
    precision: str
    #: Shares of all tokens: the padding, and what Fusee did not compute.
    padding: float
    skipped: float
    fusee: Timing
    peers: list[Timing]

    def fastest_peer(self, may_sort: bool) -> Timing | None:
        usable = [peer for peer in self.peers if peer.is_right and (may_sort or peer.batch_size is None)]
        return min(usable, key=lambda peer: peer.time_over_fusee, default=None)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.text", description=__doc__)
    add = parser.add_argument
    add("--job", action="extend", nargs="+", choices=list(JOBS), help=f"default: {' '.join(DEFAULT_JOBS)}")
    add("--precision", action="extend", nargs="+", choices=PRECISIONS, help="default: both")
    add("--rounds", type=int, default=7, help="default: %(default)s")
    add("--prepare", action="store_true", help="only export the models")
    add("--json", type=Path, metavar="FILE", help="also write the report here")
    return parse_checked(parser)


def prepare(name: str, precisions: list[str]) -> LoadedJob:
    job, files = JOBS[name], WorkloadFiles(f"text-{name}")
    model, (requests, calibration) = job.load(), job.requests()
    wanted = [str(ENGINES[peer].product) for precision in precisions for peer in PEERS[precision]]
    preparer = partial(TextPreparer, calibration)
    for failure in products.make_from(files, wanted, model, calibration[0], preparer).values():
        raise products.ProductError(failure)
    if not (reference := cache_path(files.name, requests).with_suffix(".npz")).exists():
        with completed(reference) as part:
            np.savez(part, *(answer(job, lambda batch: model(**batch), request) for request in requests))
    return LoadedJob(job, files, model, requests, reference)


def timer(worker: Worker, size: int | None) -> Callable[[int], float]:
    return lambda _: worker.ask("measure", size=size)


def fastest_size(worker: Worker, largest_request: int, rounds: int) -> int:
    """Each size's best pass counts, since its first may compile."""
    trials = [size for size in BATCH_SIZES if size < largest_request] * min(rounds + 1, TRIAL_PASSES)
    return min(trials, key=lambda size: worker.ask("measure", size=size))


def measure(name: str, loaded: LoadedJob, precision: str, threads: int, rounds: int) -> Result:
    own, peers = OWN[precision][0], PEERS[precision]
    with ExitStack() as cleanup:
        workers = {}
        runs: list[tuple[str, int | None]] = []
        for engine in (own, *peers):
            server = partial(Server, loaded, ENGINES[engine], threads)
            worker = workers[engine] = Worker(server, [], ENGINES[engine].environment, loaded.files.log(engine))
            cleanup.callback(worker.close)
            worker.ask("start")
            runs.append((engine, None))
            if engine != own:
                runs.append((engine, fastest_size(worker, max(loaded.job.sizes), rounds)))
        seconds = alternate({str(run): timer(workers[run[0]], run[1]) for run in runs}, rounds, 0)
        timings = []
        for engine, size in runs:
            samples = seconds[str((engine, size))]
            ratio = statistics.median(map(truediv, samples, seconds[str(runs[0])]))
            timings.append(Timing(engine, size, samples, ratio, *workers[engine].ask("check", size=size)))
        skipped = workers[own].ask("skipped_share")
    masks = torch.cat([request["attention_mask"].flatten() for request in loaded.requests])
    return Result(name, precision, (masks == 0).double().mean().item(), skipped, timings[0], timings[1:])


def details(result: Result) -> str:
    heading = f"{result.job} in {result.precision}"
    lines = [f"{heading:<30}{'ms':>8}{'/ fusee':>9}{'error':>9}{'cosine':>9}"]
    for each in (result.fusee, *result.peers):
        figures = f"{each.milliseconds:>8.0f}{each.time_over_fusee:>9.2f}{each.error:>9.1e}{each.cosine:>9.5f}"
        lines.append(f"  {each.label:<28}{figures}{'' if each.is_right else '  too far from eager'}")
    return "\n".join(lines)


def summary(results: list[Result]) -> str:
    lines = [
        "Fusee's speed-up over the fastest peer whose answers are usable. 'by N': sorted, in batches of N.",
        f"{'':<21}{'padding':>8}{'skipped':>8}{'ms':>7}  {'as they come':<27}at their best",
    ]
    for result in results:
        fastest = [result.fastest_peer(may_sort) for may_sort in (False, True)]
        ratios = "".join(f"{f'{x.time_over_fusee:.2f}x {x.label}' if x else 'none':<27}" for x in fastest)
        figures = f"{result.padding:>8.0%}{result.skipped:>8.0%}{result.fusee.milliseconds:>7.0f}"
        verdict = ratios.rstrip() if result.fusee.is_right else "FAILED: too far from eager"
        lines.append(f"{result.job:<16}{result.precision:<5}{figures}  {verdict}")
    return "\n".join(lines)


@torch.no_grad()
def main() -> int:
    arguments = parse_arguments()
    # The exporters and the engines run in forks of this process, and no thread pool survives a fork.
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    hf.logging.disable_progress_bar()
    threads, processor = machine.pin(None), machine.processor_name()
    precisions = arguments.precision or list(PRECISIONS)
    print(f"\nJobs on real text. {processor}, {threads} cores.", flush=True)
    results = []
    for name in arguments.job or DEFAULT_JOBS:
        loaded = prepare(name, precisions)
        for precision in () if arguments.prepare else precisions:
            results.append(measure(name, loaded, precision, threads, arguments.rounds))
            print(f"\n{details(results[-1])}", flush=True)
    if results:
        print(f"\n{summary(results)}")
    if arguments.json:
        report = {"processor": processor, "threads": threads, "results": [asdict(result) for result in results]}
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    return int(not all(result.fusee.is_right for result in results))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (ProcessError, products.ProductError) as error:
        sys.exit(f"bench: {error}")
