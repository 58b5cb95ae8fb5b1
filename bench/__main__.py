"""Times Fusee beside its peers on the reference workloads, and checks every engine's answers against eager's."""

import argparse
import json
import sys
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path

from bench import ceilings, machine, race, report
from bench.engines import DEFAULT_PEERS, ENGINES, WIDE_PEERS, WIDE_WORKLOADS, WORKLOADS
from bench.process import ProcessError

PACKAGES = {"fusee", "torch", "transformers", "diffusers", "onnxruntime", "openvino"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    peers = [name for name in ENGINES if name != "fusee"]
    add("--workload", action="append", choices=WORKLOADS + WIDE_WORKLOADS, help="repeatable (default: the first six)")
    add("--wide", action="store_true", help=f"the other six workloads, against {' and '.join(WIDE_PEERS)}")
    add("--peer", action="append", choices=peers, help=f"repeatable (default: {', '.join(DEFAULT_PEERS)})")
    add("--json", type=Path, metavar="FILE", help="also write the report here")
    add("--threads", type=int, help="default: one per core")
    add("--rounds", type=int, default=15, help="per engine and workload (default: %(default)s)")
    add("--keep-inductor-cache", action="store_true", help="quick reruns, but Inductor's compile is no longer cold")
    add("--no-baseline", action="store_true", help="skip Dynamo alone, and so compile time and extra memory")
    add("--no-fusee", action="store_true", help="run only the peers")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    try:
        arguments.threads = machine.pin(arguments.threads)
    except ValueError as error:
        parser.error(str(error))
    return arguments


def main() -> int:
    arguments = parse_arguments()
    names = list(dict.fromkeys(arguments.workload or (WIDE_WORKLOADS if arguments.wide else WORKLOADS)))
    default_peers = WIDE_PEERS if arguments.wide or set(names) & set(WIDE_WORKLOADS) else DEFAULT_PEERS
    settings = race.Settings(
        engines=([] if arguments.no_fusee else ["fusee"]) + (arguments.peer or default_peers),
        threads=arguments.threads,
        rounds=arguments.rounds,
        keep_inductor_cache=arguments.keep_inductor_cache,
        baselines=not arguments.no_baseline,
    )
    probe = ceilings.build()
    limits = ceilings.measure(probe, settings.threads)
    races = []
    for workload in names:
        races.append(race.run(workload, settings))
        limits = limits.best(ceilings.measure(probe, settings.threads))

    workloads = {each.workload: report.summarize(each, limits) for each in races}
    document = {
        "processor": machine.processor_name(),
        "threads": settings.threads,
        "versions": {package.name: package.version for package in distributions() if package.name in PACKAGES},
        "inductor_cache_kept": settings.keep_inductor_cache,
        "ceilings": asdict(limits),
        "workloads": workloads,
        "geometric_mean_speedups": report.geometric_means(
            {name: workloads[name] for name in names if name in WORKLOADS}
        ),
    }
    print(f"\n{report.render(document)}")
    if arguments.json:
        arguments.json.write_text(json.dumps(document, indent=2) + "\n")
    return int(any(result.failure for each in races for result in each.results.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ProcessError as error:
        sys.exit(f"bench: could not compute eager's answers: {error}")
