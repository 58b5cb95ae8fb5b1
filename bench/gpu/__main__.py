"""Times Fusee on a GPU beside eager and Inductor, and checks every answer. Results are printed as they come."""

import argparse
import json
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from bench.gpu import report
from bench.gpu.crew import Crew, Json, Member
from bench.gpu.settings import DEFAULT_ENGINES, ENGINES, KERNEL_PARTS, Settings
from bench.workloads import BASIC


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    add = parser.add_argument
    parts = ["models", *KERNEL_PARTS]
    add("--parts", nargs="+", choices=parts, default=parts, help="default: all")
    add("--workloads", nargs="+", choices=BASIC, default=BASIC, help="default: all")
    add("--engines", nargs="+", choices=ENGINES, default=DEFAULT_ENGINES, help="for the models (default: %(default)s)")
    add("--profile", nargs="*", choices=ENGINES, help="time each kernel of these engines' models (default: fusee)")
    add("--json", type=Path, metavar="FILE", help="also write the report here")
    add("--rounds", type=int, default=7, help="per engine and case (default: %(default)s)")
    add("--jobs", type=int, default=max(1, (os.cpu_count() or 1) // 2), help="compiles at once (default: %(default)s)")
    add("--patience", type=float, default=240, help="seconds until a process counts as hung (default: %(default)s)")
    add("--device", choices=["cuda", "opencl", "cpu"], default="cuda", help="Fusee's; without CUDA, peers use the CPU")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16", help="of the models")
    add("--small", action="store_true", help="one layer and small tensors, to try the benchmark itself")
    arguments = parser.parse_args()
    if arguments.rounds < 2 or arguments.jobs < 1:
        parser.error("--rounds must be at least 2, and --jobs at least 1")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    if arguments.profile == []:
        arguments.profile = ["fusee"]
    if arguments.profile and arguments.device != "cuda":
        parser.error("--profile needs CUDA")
    return arguments


def race(members: dict[str, Member], rounds: int) -> None:
    """One workload's engines take turns, and each round starts with another."""
    order = list(members.values())
    for number in range(rounds):
        for member in order[number % len(order) :] + order[: number % len(order)]:
            for name, seconds in (member.ask("measure") or {}).items():
                member.result.setdefault(name, []).append(seconds)
    # Checked last, to catch an engine that is right only at first.
    for member in order:
        member.update("check")


def run(arguments: argparse.Namespace, crew: Crew, document: Json) -> None:
    workloads = arguments.workloads if "models" in arguments.parts else []
    models = {w: {e: crew.hire("model_worker", w, e) for e in dict.fromkeys(arguments.engines)} for w in workloads}
    parts = {part: crew.hire("kernel_worker", part) for part in KERNEL_PARTS if part in arguments.parts}
    crew.update("describe", crew.members, jobs=len(crew.members))
    print(report.heading(crew.members))

    # An engine at a time, so that each compiles beside the same workloads, and none pays for another's compiler.
    for engine in dict.fromkeys(arguments.engines if models else []):
        crew.update("compile", [members[engine] for members in models.values()], arguments.jobs)
        print(report.compile_times(engine, {name: members[engine].result for name, members in models.items()}))
    crew.update("prepare", crew.members, arguments.jobs * 2)

    for name, members in models.items():
        race(members, arguments.rounds)
        document["workloads"][name] = report.summarize({engine: member.result for engine, member in members.items()})
        print(report.workload_table(name, document["workloads"][name]))
    for part, member in parts.items():
        member.update("measure", rounds=arguments.rounds)
        document["kernels"][part] = member.result
        print(report.kernel_table(part, member.result))
    # The profiler comes last: it slows down every later launch of its process.
    for name, members in models.items():
        for engine in filter(members.__contains__, arguments.profile or []):
            if members[engine].update("profile"):
                print(report.profile_table(f"{name}, {engine}", members[engine].result["kernels"]))
    if models:
        document["geometric_means"] = report.geometric_means(document["workloads"])
        print(report.summary(document["workloads"], document["geometric_means"]))


def main() -> int:
    arguments = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    document: dict[str, Any] = {"workloads": {}, "kernels": {}}
    start = time.perf_counter()
    with ExitStack() as cleanup:
        crew = Crew(Settings(arguments.device, arguments.dtype, arguments.small), arguments.patience, cleanup)
        try:
            run(arguments, crew, document)
        finally:
            if arguments.json:
                arguments.json.write_text(json.dumps(document, indent=1) + "\n")
    failed = [member.name for member in crew.members if member.result.get("failure")]
    print(f"\n{time.perf_counter() - start:.0f} s in all." + f" FAILED: {', '.join(failed)}" * bool(failed))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
