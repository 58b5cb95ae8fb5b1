"""Races `fusee.generate` against llama.cpp, and compares their memory."""

import contextlib
import statistics
import subprocess
import time
from collections.abc import Iterator
from typing import Any

from bench import products
from bench.files import CACHE
from bench.language.models import CHECKPOINTS, FOLDER, TASKS, prompts
from bench.process import Worker

FORMATS = ("bf16", "int8", "int4")
# llama.cpp is run with and without flash attention, and the faster counts.
PEERS = ("llama.cpp", "llama.cpp-flash")
_CASES_OF_CHECKPOINTS = {
    "decode": ("decode", {"batch": 1, "context": 16, "steps": 64}),
    "prompt of 128": ("prompt", {"length": 128}),
    "decode at 2048": ("decode", {"batch": 1, "context": 2048, "steps": 32}),
    "decode, batch 8": ("decode", {"batch": 8, "context": 16, "steps": 32}),
    "20 more after 2000": ("later_turn", {"context": 2000, "added": 20}),
    "16 requests that arrive": ("serve", {"count": 16}),
}
CASES: dict[str, dict[str, tuple[str, dict[str, int]]]] = {
    **dict.fromkeys(CHECKPOINTS, _CASES_OF_CHECKPOINTS),
    "llama-1b": {"decode": ("decode", {"batch": 1, "context": 16, "steps": 8})},
}


@contextlib.contextmanager
def started(engine: str, model: str, form: str, threads: int) -> Iterator[Worker]:
    log = CACHE / "language" / f"{engine}-{model}-{form}.log"
    worker = Worker("bench.language.generation_worker", [engine, model, form, str(threads)], {}, log)
    try:
        yield worker
    finally:
        worker.close()


def speculation_gain(worker: Worker, task: str, rounds: int) -> float:
    runs = [[worker.ask("reply", task=task, speculates=on) for on in (True, False)] for _ in range(3 * rounds + 1)][1:]
    return statistics.median(guessing / plain for guessing, plain in runs)


def from_c(worker: Worker, threads: int, rounds: int) -> dict[str, float]:
    """A C program over an exported file, beside the worker's own decoding. Its first token counts from its spawn."""
    program, file, sizes = FOLDER / "decode", FOLDER / "exported.fusee", _CASES_OF_CHECKPOINTS["decode"][1]
    products.compile_c("bench/language/decode.c", program)
    worker.ask("export", path=str(file))
    words = [program, file, threads, sizes["steps"], *prompts(1, sizes["context"])[0].tolist()]
    runs = []
    for _ in range(3 * rounds):
        spawned = time.monotonic()
        first, rate, kibibytes = map(float, subprocess.check_output([*map(str, words)]).split())
        in_python = worker.ask("decode", **sizes)
        runs.append({"ratio": rate / in_python, "first": first - spawned, "megabytes": kibibytes * 1024 / 1e6})
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def race(model: str, form: str, threads: int, rounds: int) -> dict[str, Any]:
    report: dict[str, Any] = {engine: {} for engine in ("fusee", *PEERS)}
    with contextlib.ExitStack() as stack:
        workers = {}
        for engine in report:
            workers[engine] = stack.enter_context(started(engine, model, form, threads))
            report[engine] |= workers[engine].ask("memory")
        speeds = {}
        for case, (request, arguments) in CASES[model].items():
            runs = [
                {name: worker.ask(request, **arguments) for name, worker in workers.items()} for _ in range(rounds + 1)
            ][1:]
            peer = max(PEERS, key=lambda name: statistics.median(run[name] for run in runs))
            speeds[case] = {
                "fusee": statistics.median(run["fusee"] for run in runs),
                "llama.cpp": statistics.median(run[peer] for run in runs),
                "ratio": statistics.median(run["fusee"] / run[peer] for run in runs),
            }
        gains = {task: speculation_gain(workers["fusee"], task, rounds) for task in TASKS if model in CHECKPOINTS}
        in_c = from_c(workers["fusee"], threads, rounds) if model in CHECKPOINTS else None
    return {"speeds": speeds, "speculation": gains, "c": in_c, "fusee": report["fusee"], "llama.cpp": report[PEERS[0]]}


def run(names: list[str], forms: list[str], threads: int, rounds: int) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for model in names:
        for form in forms:
            results[f"{model} {form}"] = result = race(model, form, threads, rounds)
            print(f"\n{model} {form}, tokens/s{'Fusee':>14}{'llama.cpp':>11}{'ratio':>8}")
            for case, speed in result["speeds"].items():
                print(f"  {case:<26}{speed['fusee']:>9.1f}{speed['llama.cpp']:>11.1f}{speed['ratio']:>8.2f}")
            for task, gain in result["speculation"].items():
                print(f"  {task + ', speculation on / off':<46}{gain:>8.2f}")
            if in_c := result["c"]:
                print(f"  {'decode, C / Python':<46}{in_c['ratio']:>8.2f}")
                print(f"  in C: the first token after {in_c['first']:.2f} s, and a peak of {in_c['megabytes']:.0f} MB")
            ours, theirs = result["fusee"], result["llama.cpp"]
            print(f"  {'bits per weight':<26}{ours['bits']:>9.3f}{theirs['bits']:>11.3f}")
            print(f"  resident: {ours['before']:.0f} MB, and {ours['after']:.0f} MB after release_weights", flush=True)
    return results
