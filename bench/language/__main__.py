"""Times generation beside llama.cpp and CTranslate2, warm starts and overhead beside Inductor, and each fusion."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from bench import machine
from bench.arguments import parse_checked
from bench.files import CACHE
from bench.language import fusions, generation, start, translation
from bench.process import ProcessError

PARTS = ("generation", "translation", "start", "fusions")
FORMATS = ("fp32", "bf16", "int8", "int4")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.language", description=__doc__)
    add = parser.add_argument
    add("--part", action="append", choices=PARTS, help="repeatable (default: all)")
    add("--model", action="append", choices=[*generation.CASES, *translation.CASES], help="repeatable (default: all)")
    add("--format", action="append", choices=FORMATS, help="repeatable (default: all)")
    add("--threads", type=int, help="default: one per core")
    add("--rounds", type=int, default=5, help="per engine and case (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write the report here")
    arguments = parse_checked(parser)
    try:
        threads = machine.pin(arguments.threads)
    except ValueError as error:
        parser.error(str(error))

    (CACHE / "language").mkdir(parents=True, exist_ok=True)
    report: dict[str, Any] = {"processor": machine.processor_name(), "threads": threads}
    print(f"{report['processor']}, {threads} threads")
    parts = arguments.part or PARTS
    for name, part in (("generation", generation), ("translation", translation)):
        if name in parts:
            names = [model for model in part.CASES if model in (arguments.model or part.CASES)]
            forms = [form for form in part.FORMATS if form in (arguments.format or FORMATS)]
            report[name] = part.run(names, forms, threads, arguments.rounds)
    if "start" in parts:
        report["start"] = start.run(threads, arguments.rounds)
    if "fusions" in parts:
        report["fusions"] = fusions.run(threads, arguments.rounds)
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    try:
        main()
    except ProcessError as error:
        sys.exit(f"bench: an engine failed: {error}")
