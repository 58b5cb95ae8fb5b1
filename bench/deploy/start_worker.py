"""What start.c does, for an engine that is called from Python. It first prints the clock before the engine's import."""

import sys
import time

from bench.engines import ENGINES
from bench.files import WorkloadFiles
from bench.runtimes import load


def main(workload: str, engine: str, threads: str) -> None:
    files = WorkloadFiles(workload)
    _ = files.folder  # Working out its name is no part of the engine's start.
    before = time.monotonic()
    call = load(files, ENGINES[engine], int(threads))()
    call()
    first = time.monotonic()
    call()
    second = time.monotonic()
    call()
    print(before, first, time.monotonic() - second)


if __name__ == "__main__":
    main(*sys.argv[1:])
