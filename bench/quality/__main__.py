"""Compares the answers of quantised checkpoints with their own in fp32. It times nothing.

The checkpoints are downloaded. Their answers in fp32 are kept in build/bench, or where FUSEE_BENCH_CACHE says.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import fusee
from bench.files import completed
from bench.quality.tasks import TASKS, Figures, Task, cache_path, language

CALIBRATIONS = ("without", "with")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.quality", description=__doc__)
    add = parser.add_argument
    many: dict[str, Any] = {"action": "extend", "nargs": "+"}
    add("--model", **many, choices=list(TASKS), help="default: all")
    add("--format", **many, choices=["bf16", "fp8", "int8", "int4"], help="default: int8, and for smollm2 int4 too")
    add("--calibration", **many, choices=CALIBRATIONS, help="default: both")
    add("--llama-cpp", type=Path, metavar="FOLDER", help="of llama.cpp's programs; also judges its 4-bit formats")
    add("--no-fusee", action="store_true", help="judge only those")
    add("--json", type=Path, metavar="FILE", help="also write the report here")
    arguments = parser.parse_args()
    if arguments.llama_cpp and not (arguments.llama_cpp / "llama-imatrix").is_file():
        parser.error(f"there is no llama-imatrix in {arguments.llama_cpp}")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"there is no folder {arguments.json.parent}")
    return arguments


def answers(task: Task, model: Callable[..., Any]) -> Iterator[torch.Tensor]:
    return (task.answer(model(**call), call) for call in task.calls)


def exact_answers(name: str, task: Task) -> list[torch.Tensor]:
    if not (path := cache_path(name, task.calls).with_suffix(".pt")).exists():
        with completed(path) as part:
            torch.save(list(answers(task, task.load().eval())), part)
    return torch.load(path, mmap=True)


def judge_fusee(task: Task, exact: list[torch.Tensor], **options: Any) -> Figures:
    model, packed_before = task.load().eval(), fusee.counters()["packed_bytes"]
    compiled = fusee.compile(model, task.dynamic_dims, fallback=False, **options)
    figures = task.judge(answers(task, compiled), exact)
    unpacked = sum(weight.nbytes for weight in model.parameters()) - fusee.release_weights(model)
    return figures | {"MB of weights": (unpacked + fusee.counters()["packed_bytes"] - packed_before) / 1e6}


def contestants(name: str, arguments: argparse.Namespace) -> Iterator[tuple[str, Figures]]:
    make, checkpoint = TASKS[name]
    task = make(checkpoint)
    exact = exact_answers(name, task)
    for form in () if arguments.no_fusee else arguments.format or task.formats:
        for calibration in arguments.calibration or CALIBRATIONS:
            options = {"calibration": task.calibration} if calibration == "with" else {}
            yield f"{form} {calibration} calibration", judge_fusee(task, exact, quantize=form, **options)
    if arguments.llama_cpp and make is language:
        from bench.quality.llama_formats import quantized_models

        for mixture, model, size in quantized_models(task, arguments.llama_cpp):
            yield f"llama.cpp {mixture}", task.judge(answers(task, model), exact) | {"MB of weights": size / 1e6}


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    hf.logging.disable_progress_bar()
    report: dict[str, dict[str, Figures]] = {}
    for name in arguments.model or TASKS:
        print(TASKS[name][1], flush=True)
        for label, figures in contestants(name, arguments):
            report.setdefault(name, {})[label] = figures
            print(f"  {label}: " + ", ".join(f"{key} {value:.5g}" for key, value in figures.items()), flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
