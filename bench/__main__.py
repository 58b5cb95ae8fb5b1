"""Times Fusee beside its peers on the reference workloads, and checks every engine's answers against eager's."""

import argparse
import json
import sys
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path

from bench import ceilings, machine, race, report
from bench.engines import ENGINES, OWN, PEERS, WIDE_PEERS, WIDE_WORKLOADS, WORKLOADS
from bench.process import ProcessError

PACKAGES = {"fusee", "torch", "transformers", "diffusers", "onnxruntime", "openvino"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    peers = [name for name in ENGINES if name != "fusee"]
    add("--workload", action="append", choices=WORKLOADS + WIDE_WORKLOADS, help="repeatable (default: the first six)")
    add("--wide", action="store_true", help=f"the other six workloads, against {' and '.join(WIDE_PEERS)}")
    add("--peer", action="append", choices=peers, help=f"repeatable (default: {', '.join(PEERS['f32'])})")
    add("--precision", choices=list(PEERS), default="f32", help="picks the default engines (default: %(default)s)")
    add("--plot", type=Path, metavar="FILE", help="also draw the speeds, as .svg or .png")
    add("--json", type=Path, metavar="FILE", help="also write the report here")
    add("--threads", type=int, help="default: one per core")
    add("--rounds", type=int, default=15, help="per engine and workload (default: %(default)s)")
    add("--keep-inductor-cache", action="store_true", help="quick reruns, but Inductor's compile is no longer cold")
    add("--no-baseline", action="store_true", help="skip Dynamo alone, and so compile time and extra memory")
    add("--no-fusee", action="store_true", help="run only the peers")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    for file in (arguments.json, arguments.plot):
        if file and not file.parent.is_dir():
            parser.error(f"there is no folder {file.parent}")
    try:
        arguments.threads = machine.pin(arguments.threads)
    except ValueError as error:
        parser.error(str(error))
    return arguments


def main() -> int:
    arguments = parse_arguments()
    names = list(dict.fromkeys(arguments.workload or (WIDE_WORKLOADS if arguments.wide else WORKLOADS)))
    is_wide = arguments.precision == "f32" and set(names) & set(WIDE_WORKLOADS)
    own, peers = (["fusee"], WIDE_PEERS) if is_wide else (OWN[arguments.precision], PEERS[arguments.precision])
    settings = race.Settings(
        engines=([] if arguments.no_fusee else own) + (arguments.peer or peers),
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
    if arguments.plot:
        from bench.plot import plot

        plot(document, arguments.plot)
    return int(any(result.failure for each in races for result in each.results.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ProcessError as error:
        sys.exit(f"bench: could not compute eager's answers: {error}")
