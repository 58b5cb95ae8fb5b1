"""Sorts each of PyTorch's OpInfo entries by what Fusee makes of its samples. Fails if any is wrong."""

import argparse
import fnmatch
import functools
import json
import logging
import os
import random
import sys
from dataclasses import astuple, replace
from pathlib import Path

from conformance.exported import judge_exported
from conformance.page import page, totals
from conformance.samples import DTYPES, Case, all_cases
from conformance.verdicts import KINDS, Settings, Verdict, judge
from conformance.workers import sweep

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "build" / "conformance.jsonl"
PAGE = ROOT / "docs" / "coverage.md"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    parser.add_argument("names", nargs="*", help="entries, with wildcards: 'linalg.*'")
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument(
        "--last", action="append", choices=[*KINDS, "none"], help="only entries whose last verdict was this"
    )
    parser.add_argument("--slice", type=int, metavar="N", help="only N of those, which the seed chooses")
    parser.add_argument("--samples", type=int, default=Settings.samples, help="the most for each entry and dtype")
    parser.add_argument("--seed", type=int, default=Settings.seed, help="chooses the samples and their values")
    parser.add_argument("--dynamic", action="store_true", help="compile with symbolic sizes")
    parser.add_argument("--exported", action="store_true", help="through a .fusee file; a fallback is then a refusal")
    parser.add_argument("--extremes", action="store_true", help="put NaN, infinities and zeros into the samples")
    parser.add_argument("--device", help="Fusee's option of this name")
    parser.add_argument("--jobs", type=int, default=int(os.environ.get("JOBS", len(os.sched_getaffinity(0)))))
    parser.add_argument("--page", action="store_true", help="write the page from each entry's last verdict")
    arguments = parser.parse_args()
    if min(arguments.samples, arguments.jobs) < 1 or (arguments.slice is not None and arguments.slice < 1):
        parser.error("--samples, --slice and --jobs must be at least 1")
    for pattern in arguments.names:
        if not fnmatch.filter((case.name for case in all_cases()), pattern):
            parser.error(f"no entry is named {pattern!r}")
    return arguments


def last_verdicts(settings: Settings) -> dict[Case, Verdict]:
    """Those that were reached with these settings."""
    rows = map(json.loads, RESULTS.read_text().splitlines() if RESULTS.exists() else [])
    return {Case(*case): Verdict(*verdict) for used, case, verdict in rows if Settings(*used) == settings}


def run(cases: list[Case], settings: Settings, jobs: int) -> dict[Case, Verdict]:
    """Stores and prints the verdicts as they come."""
    verdicts: dict[Case, Verdict] = {}
    judge_one = functools.partial(judge_exported if settings.exported else judge, settings=settings)
    RESULTS.parent.mkdir(exist_ok=True)
    with RESULTS.open("a") as results:
        for case, verdict in sweep(cases, judge_one, jobs):
            verdicts[case] = verdict
            print(json.dumps([astuple(settings), astuple(case), astuple(verdict)]), file=results, flush=True)
            if verdict.kind != "native":
                progress = f"[{len(verdicts)}/{len(cases)}]"
                print(f"{progress} {verdict.kind}: {case.name} {case.dtype} {verdict.reason}", flush=True)
    print(f"\n{totals(verdicts)}")
    return verdicts


def main() -> int:
    arguments = parse_arguments()
    logging.disable(logging.ERROR)  # Fake tensors log each error that they raise.
    settings = Settings(
        arguments.samples, arguments.seed, arguments.dynamic, arguments.device, arguments.exported, arguments.extremes
    )
    known, every = last_verdicts(settings), all_cases()
    chosen = [
        case
        for case in every
        if any(fnmatch.fnmatch(case.name, pattern) for pattern in arguments.names or ["*"])
        and case.dtype in (arguments.dtype or DTYPES)
        and (not arguments.last or known.get(case, Verdict("none")).kind in arguments.last)
    ]
    if arguments.slice:
        chosen = random.Random(settings.seed).sample(chosen, min(arguments.slice, len(chosen)))

    judged = run(chosen, settings, arguments.jobs)
    is_whole = chosen == every and settings == Settings()
    known |= judged
    native = [case for case in every if case.dtype == "fp32" and known.get(case, Verdict("none")).kind == "native"]
    in_files = replace(settings, exported=True)
    judged_in_files = run(native, in_files, arguments.jobs) if is_whole else {}
    if arguments.page or is_whole:
        from_files = last_verdicts(in_files)
        PAGE.write_text(
            page(
                {case: known[case] for case in every if case in known},
                {case: from_files[case] for case in native if case in from_files},
                settings,
            )
        )
        print(f"\nWrote {PAGE.relative_to(ROOT)}")
    return int(any(verdict.kind == "wrong" for verdict in [*judged.values(), *judged_in_files.values()]))


if __name__ == "__main__":
    sys.exit(main())
