"""Times a `.fusee` file's start-up beside ONNX Runtime's, and its calls beside those under `torch.compile`."""

import argparse
import contextlib
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench import machine, products, race
from bench.arguments import parse_checked
from bench.files import CACHE, CHECKOUT, WorkloadFiles
from bench.process import ProcessError
from bench.workloads import BASIC

PROGRAM = CACHE / "start"


@contextlib.contextmanager
def started(files: WorkloadFiles, threads: int, share: bool) -> Iterator[tuple[float, int]]:
    """The seconds from spawning the C program to its first result, less a steady call, and its process's id."""
    inputs = []
    for name, array in np.load(files.inputs).items():
        inputs.append(files.folder / f"{name}.raw")
        array.tofile(inputs[-1])
    words: list[str | Path] = [PROGRAM, files.shipped, str(threads), str(int(share)), *inputs]
    before = time.monotonic()
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        first, steady = map(float, process.stdout.readline().split())
        yield first - before - steady, process.pid


def start_in_python(files: WorkloadFiles, engine: str, threads: int) -> float:
    """Python's and NumPy's own start is left out, which favours the engine."""
    words = [sys.executable, "-m", "bench.deploy.start_worker", files.name, engine, str(threads)]
    before, first, steady = map(float, subprocess.check_output(words, cwd=CHECKOUT).split())
    return first - before - steady


def memory_of(process: int) -> dict[str, int]:
    """Pss counts a page that two processes share as half."""
    text = Path(f"/proc/{process}/smaps_rollup").read_text()
    return {name: int(kib) * 1024 for name, kib in re.findall(r"^(Rss|Pss): *(\d+)", text, re.MULTILINE)}


def measure(workload: str, threads: int, rounds: int) -> dict[str, Any]:
    files = WorkloadFiles(workload)
    steady = race.run(workload, race.Settings(["fusee", "fusee-file-live"], threads, 3 * rounds, False, False)).results
    if failures := [result.failure for result in steady.values() if result.failure]:
        sys.exit(f"bench: {workload}: {failures[0]}")
    products.require(files, ["onnxruntime"])
    products.ship(files, "pt2")
    starts = []
    for _ in range(1 + rounds):
        in_c = {}
        for name, share in (("c", False), ("c-shared", True)):
            with started(files, threads, share) as (seconds, _):
                in_c[name] = seconds
        starts.append(
            in_c | {name: start_in_python(files, name, threads) for name in ("fusee-file-live", "onnxruntime")}
        )
    del starts[0]  # It has warmed the page cache.
    with started(files, threads, share=False) as (_, alone):
        private = memory_of(alone)
    with started(files, threads, share=True) as (_, one), started(files, threads, share=True) as (_, other):
        memory = [memory_of(one), memory_of(other)]
    pairs = zip(steady["fusee"].round_seconds, steady["fusee-file-live"].round_seconds, strict=True)
    return {
        "start_seconds": {name: statistics.median(each[name] for each in starts) for name in starts[0]},
        "start_ratio": statistics.median(each["onnxruntime"] / each["c"] for each in starts),
        "steady_speedup": statistics.median(compiled / shipped for compiled, shipped in pairs),
        "bytes_of_one": private["Rss"],
        "bytes_of_two": sum(each["Pss"] for each in memory),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.deploy", description=__doc__)
    add = parser.add_argument
    add("--workload", action="append", choices=BASIC, help="repeatable (default: all)")
    add("--threads", type=int, help="default: one per core")
    add("--rounds", type=int, default=5, help="of starts; three times as many of calls (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write the report here")
    arguments = parse_checked(parser)
    try:
        threads = machine.pin(arguments.threads)
    except ValueError as error:
        parser.error(str(error))

    products.compile_c("bench/deploy/start.c", PROGRAM)
    report = {name: measure(name, threads, arguments.rounds) for name in arguments.workload or BASIC}
    print(f"\n{machine.processor_name()}, {threads} threads")
    titles = (
        "start, ms: C",
        "C, shared",
        "Python",
        "ONNX Runtime",
        "its ratio to C",
        "steady gain",
        "MB: one",
        "two, shared",
    )
    print(" " * 15 + "".join(f"{title:>16}" for title in titles))
    for name, found in report.items():
        starts = "".join(f"{1000 * seconds:>16.1f}" for seconds in found["start_seconds"].values())
        memory = f"{found['bytes_of_one'] / 1e6:>16.0f}{found['bytes_of_two'] / 1e6:>16.0f}"
        print(f"{name:<15}{starts}{found['start_ratio']:>16.1f}{found['steady_speedup']:>16.2f}{memory}")
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    try:
        main()
    except (ProcessError, products.ProductError) as error:
        sys.exit(f"bench: an engine failed: {error}")
