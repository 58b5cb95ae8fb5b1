"""Races `fusee.generate` against CTranslate2 on encoder-decoders."""

import contextlib
import statistics
from typing import Any

from bench.language.models import FOLDER
from bench.process import Worker

FORMATS = ("fp32", "int8")
# By itself, CTranslate2 takes MKL only on Intel's processors. The fastest of these counts for each case.
_WITH_MKL = {"CT2_USE_MKL": "1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"}
PEERS = {"ctranslate2": {}, "ctranslate2-mkl": _WITH_MKL, "ctranslate2-replicas": {}}
# The encoder's input, the batch, the beams and the new tokens.
CASES: dict[str, dict[str, tuple[str, int, int, int]]] = {
    "t5-small": {
        "a sentence": ("sentence", 1, 1, 32),
        "a sentence, 4 beams": ("sentence", 1, 4, 32),
        "a summary": ("passage", 1, 1, 48),
        "a summary, 4 beams": ("passage", 1, 4, 48),
        "8 sentences": ("sentence", 8, 1, 32),
        "8 sentences, 4 beams": ("sentence", 8, 4, 32),
    },
    "whisper-tiny": {
        "30 s": ("audio", 1, 1, 96),
        "30 s, 5 beams": ("audio", 1, 5, 96),
        "4 clips": ("audio", 4, 1, 96),
    },
}


def race(model: str, form: str, threads: int, rounds: int) -> dict[str, Any]:
    times = {}
    with contextlib.ExitStack() as stack:
        workers = {}
        for engine, environment in {"fusee": {}, **PEERS}.items():
            arguments, log = [engine, model, form, str(threads)], FOLDER / f"{engine}-{model}-{form}.log"
            workers[engine] = Worker("bench.language.translation_worker", arguments, environment, log)
            stack.callback(workers[engine].close)
            # The first to start converts the model for the others.
            workers[engine].ask("milliseconds", **_request(next(iter(CASES[model].values()))))
        for case, sizes in CASES[model].items():
            runs = [
                {name: worker.ask("milliseconds", **_request(sizes)) for name, worker in workers.items()}
                for _ in range(rounds + 1)
            ][1:]
            peer = min(PEERS, key=lambda name: statistics.median(run[name] for run in runs))
            times[case] = {
                "fusee": statistics.median(run["fusee"] for run in runs),
                "peer": statistics.median(run[peer] for run in runs),
                "ratio": statistics.median(run[peer] / run["fusee"] for run in runs),
                "fastest_peer": peer,
            }
    return times


def _request(sizes: tuple[str, int, int, int]) -> dict[str, Any]:
    return dict(zip(("source", "batch", "beams", "tokens"), sizes, strict=True))


def run(names: list[str], forms: list[str], threads: int, rounds: int) -> dict[str, Any]:
    results = {}
    for model in names:
        for form in forms:
            results[f"{model} {form}"] = times = race(model, form, threads, rounds)
            print(f"\n{f'{model} {form}, ms':<28}{'Fusee':>9}{'peer':>9}{'ratio':>8}")
            for case, x in times.items():
                print(
                    f"  {case:<26}{x['fusee']:>9.1f}{x['peer']:>9.1f}{x['ratio']:>8.2f}  {x['fastest_peer']}",
                    flush=True,
                )
    return results
