"""Times each way into Fusee beside ONNX Runtime and OpenVINO, and checks every engine's answers against eager's.

It runs the fixed set, unless workloads or a sample are asked for. The exported models and eager's answers are kept in
build/bench, or in the folder that FUSEE_BENCH_CACHE names.
"""

import argparse
import importlib
import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

# Some configurations of transformers would fetch a backbone. It reads this when it is imported.
os.environ["HF_HUB_OFFLINE"] = "1"

import torch

from bench import ceilings, machine, products, race, report, sample
from bench.engines import ENGINES, OWN, PEERS, is_fusee
from bench.files import PACKAGES, WorkloadFiles
from bench.runtimes import disable_telemetry
from bench.workloads import FIXED, NAMED, construct


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    many: dict[str, Any] = {"action": "extend", "nargs": "+", "metavar": "NAME"}
    add("--workload", **many, help=f"timm/NAME[:BATCH[xSIZE]], hf/MODEL_TYPE[:BATCH[xSIZE]], {', '.join(NAMED)}")
    add("--sample", type=int, metavar="N", help=f"draw N from timm and transformers, each of {sample.BUDGET}")
    add("--seed", type=int, default=0, help="of the sample (default: %(default)s)")
    add("--wide", action="store_true", help="the fixed set and a sample, of ten unless --sample says otherwise")
    add("--engine", **many, choices=ENGINES, help=f"in place of {', '.join(OWN['f32'])}; any of %(choices)s")
    add("--peer", **many, choices=ENGINES, help=f"in place of {', '.join(PEERS['f32'])}")
    add("--precision", choices=list(PEERS), default="f32", help="picks the default engines (default: %(default)s)")
    add("--plot", type=Path, metavar="FILE", help="also draw the speeds, as .svg or .png")
    add("--json", type=Path, metavar="FILE", help="also write the report here, after each workload")
    add("--resume", action="store_true", help="keep the results that the --json file has, and run the rest")
    add("--seconds", type=float, default=float("inf"), help="start no workload after this long")
    add("--prepare", action="store_true", help="only fill the cache of exported models")
    add("--threads", type=int, help="default: one per core")
    add("--rounds", type=int, default=7, help="per engine and workload (default: %(default)s)")
    add("--keep-inductor-cache", action="store_true", help="quick reruns, but Inductor's compile is no longer cold")
    add("--no-baseline", action="store_true", help="skip Dynamo alone, and so torch.compile's own time and memory")
    add("--no-fusee", action="store_true", help="run only the peers")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    if arguments.sample is not None and arguments.sample < 1:
        parser.error("--sample must be at least 1")
    if arguments.resume and not arguments.json:
        parser.error("--resume needs --json")
    if arguments.plot and arguments.no_fusee:
        parser.error("--plot draws Fusee's speeds, so it cannot go with --no-fusee")
    for file in (arguments.json, arguments.plot):
        if file and not file.parent.is_dir():
            parser.error(f"there is no folder {file.parent}")
    try:
        arguments.threads = machine.pin(arguments.threads)
        for name in arguments.workload or []:
            check_workload(name)
    except ValueError as error:
        parser.error(str(error))
    return arguments


def check_workload(name: str) -> None:
    """The default configuration of a language model can have billions of parameters, and each engine takes a copy."""
    if name in NAMED:
        return
    try:
        with torch.device("meta"):
            model, _ = construct(name)
    except Exception as error:
        raise ValueError(f"cannot build {name}: {error}") from error
    needed = sum(parameter.nbytes for parameter in model.parameters())
    if 4 * needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise ValueError(f"{name} has {needed / 1e9:.0f} GB of weights, and four copies would not fit in memory")


def chosen_workloads(arguments: argparse.Namespace, wanted: list[str], skipped: dict[str, str]) -> Iterator[str]:
    def skip(name: str, reason: str) -> None:
        if name not in skipped:
            print(f"{name}: skipped, as {reason}", flush=True)
        skipped[name] = reason

    count = arguments.sample or (10 if arguments.wide else 0)
    fixed = FIXED if arguments.wide or not (arguments.workload or count) else []
    yield from dict.fromkeys(fixed + (arguments.workload or []))
    yield from islice(sample.draw(arguments.seed, wanted, skip), count)


def start_report(arguments: argparse.Namespace) -> report.Json:
    if arguments.resume and arguments.json.exists():
        document = json.loads(arguments.json.read_text())
        if (document["processor"], document["threads"]) != (machine.processor_name(), arguments.threads):
            sys.exit(f"bench: {arguments.json} is from another processor or number of threads")
        return document
    return {
        "processor": machine.processor_name(),
        "threads": arguments.threads,
        "versions": {package: version(package) for package in ("fusee", *PACKAGES)},
        "inductor_cache_kept": arguments.keep_inductor_cache,
        "ceilings": asdict(ceilings.measure(ceilings.build(), arguments.threads)),
        "workloads": {},
        "skipped": {},
    }


def prepare(arguments: argparse.Namespace, wanted: list[str], deadline: float) -> int:
    # Once for all workloads. A timed run must not do this, since it would add to the engines' peak memory.
    disable_telemetry()
    for exporter in ("onnxscript.rewriter.ort_fusions", "torch.onnx._internal.exporter._core", "openvino"):
        importlib.import_module(exporter)
    for name in chosen_workloads(arguments, wanted, {}):
        for product, failure in products.ensure(WorkloadFiles(name), wanted).items():
            print(f"{name}: {product} FAILED: {failure}", flush=True)
        if time.monotonic() > deadline:
            print(f"Out of time after {name}; run it again to go on.")
            break
    return 0


def measure(arguments: argparse.Namespace, settings: race.Settings, deadline: float) -> int:
    document = start_report(arguments)
    workloads, limits = document["workloads"], ceilings.Ceilings(**document["ceilings"])
    print(report.heading(document), flush=True)
    for name in chosen_workloads(arguments, race.products_for(settings.engines), document["skipped"]):
        if name in workloads:
            continue
        if time.monotonic() > deadline:
            print(f"\nOut of time before {name}; --resume goes on from there.")
            break
        workloads[name] = report.summarize(race.run(name, settings), limits)
        print(f"\n{report.table(name, workloads[name])}", flush=True)
        document["speedups"] = {title: report.totals(each) for title, each in report.by_set(workloads).items()}
        if arguments.json:
            arguments.json.write_text(json.dumps(document, indent=2) + "\n")
    print(f"\n{report.conclusion(document)}")
    if arguments.plot and report.ways(workloads):
        from bench.plot import plot

        plot(document, arguments.plot)
    return int(any(row["failure"] for w in workloads.values() for name, row in w["engines"].items() if is_fusee(name)))


def main() -> int:
    start = time.monotonic()
    # The workloads and the engines run in forks of this process, which inherit its imports but not OpenMP's pool.
    torch.set_num_threads(1)
    arguments = parse_arguments()
    for module in ("torch._dynamo", "transformers.modeling_utils", "transformers.generation.utils"):
        importlib.import_module(module)
    own = [] if arguments.no_fusee else arguments.engine or OWN[arguments.precision]
    settings = race.Settings(
        engines=list(dict.fromkeys(own + (arguments.peer or PEERS[arguments.precision]))),
        threads=arguments.threads,
        rounds=arguments.rounds,
        keep_inductor_cache=arguments.keep_inductor_cache,
        baselines=not arguments.no_baseline,
    )
    if arguments.prepare:
        return prepare(arguments, race.products_for(settings.engines), start + arguments.seconds)
    return measure(arguments, settings, start + arguments.seconds)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except products.ProductError as error:
        sys.exit(f"bench: eager cannot run the workload: {error}")
