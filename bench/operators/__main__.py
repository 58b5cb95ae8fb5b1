"""Times operators and common fusions beside eager, and lists them worst first."""

import argparse
import itertools
import os
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

import fusee
from bench import machine
from bench.answers import TOLERANCE
from bench.operators.cases import CASES, Case
from bench.operators.operands import Operands, strided
from bench.rounds import alternate

SIZES = ("small", "large")
LAYOUTS = ("contiguous", "strided")
SAMPLE_SECONDS = 0.002
#: A case is a cliff if eager takes longer than this, and Fusee has less than this share of its speed.
CLIFF_SECONDS, CLIFF_SPEED = 100e-6, 0.9
#: Of the largest value of a result.
TOLERANCES = {torch.float64: 1e-10, torch.float32: TOLERANCE, torch.float16: 2e-3, torch.bfloat16: 2e-2}


class Timing(NamedTuple):
    speed: float
    label: str
    eager_seconds: float
    fusee_seconds: float

    @property
    def is_cliff(self) -> bool:
        return self.eager_seconds > CLIFF_SECONDS and self.speed < CLIFF_SPEED


def check(actual: Any, expected: Any) -> None:
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        tolerance = TOLERANCES.get(theirs.dtype.to_real(), 0)
        largest = float(theirs.nan_to_num(0, 0, 0).abs().max()) if tolerance else 0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * largest, equal_nan=True)


def seconds_per_call(function: Callable[..., Any], operands: Sequence[torch.Tensor], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function(*operands)
    return (time.perf_counter() - start) / calls


def compile_for(function: Callable[..., Any], operands: Sequence[torch.Tensor]) -> Callable[..., Any]:
    """With `fusee.compile`, or under Dynamo if that refuses, as it does sizes that depend on data. Never in eager."""

    def call(*arguments: torch.Tensor) -> Any:
        return function(*arguments)

    try:
        compiled: Callable[..., Any] = fusee.compile(call, fallback=False)
        compiled(*operands)
    except RuntimeError:
        torch.compiler.reset()
        compiled = torch.compile(call, backend="fusee", fullgraph=True, options={"fallback": False})
    return compiled


def measure(label: str, case: Case, size: str, layout: str, rounds: int) -> Timing:
    torch.manual_seed(0)
    operands = [make(Operands(size == "large")) for make in case.makers]
    if layout == "strided":
        operands[0] = strided(operands[0])
    compiled = compile_for(case.function, operands)
    check(compiled(*operands), case.function(*operands))
    contestants = {"eager": case.function, "fusee": compiled}
    timers = {name: partial(seconds_per_call, function, operands) for name, function in contestants.items()}
    samples = alternate(dict(timers), rounds, SAMPLE_SECONDS)
    eager, ours = (statistics.median(samples[name]) for name in contestants)
    return Timing(eager / ours, label, eager, ours)


def report(timings: list[Timing], threads: int) -> None:
    print(f"{machine.processor_name()}, {threads} threads.\n{'':<48}{'eager, us':>11}{'Fusee, us':>11}{'speed':>8}")
    for each in sorted(timings):
        times = f"{each.eager_seconds * 1e6:>11.1f}{each.fusee_seconds * 1e6:>11.1f}"
        print(f"{each.label:<48}{times}{each.speed:>8.2f}{'  cliff' if each.is_cliff else ''}")
    mean = statistics.geometric_mean(each.speed for each in timings)
    long = [each for each in timings if each.eager_seconds > CLIFF_SECONDS]
    print(f"\nGeometric mean of {len(timings)} cases: {mean:.2f} times eager's speed.")
    print(
        f"Of the {len(long)} that take eager over {CLIFF_SECONDS * 1e6:.0f} us, "
        f"{sum(each.is_cliff for each in long)} are below {CLIFF_SPEED}."
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.operators", description=__doc__)
    parser.add_argument("names", nargs="*", help="regular expressions that match whole names; default: all")
    parser.add_argument("--list", action="store_true", help="only print the names")
    parser.add_argument("--size", choices=SIZES, help="default: both")
    parser.add_argument("--layout", choices=LAYOUTS, help="of the first operand; default: both")
    parser.add_argument("--threads", type=int, help="default: one per core")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    options = parser.parse_args()
    names = [name for name in CASES if any(re.fullmatch(pattern, name) for pattern in options.names or [".*"])]
    if not names:
        parser.error("no operator has such a name; --list prints them")
    if options.list:
        return print("\n".join(names))
    # From the cache, a large case would get the program that was scheduled for the small one.
    os.environ["FUSEE_CACHE_BYTES"] = "0"
    warnings.filterwarnings("ignore", ".*searchsorted.*non-contiguous")
    threads = machine.pin(options.threads)
    torch.set_num_threads(threads)
    sizes, layouts = [options.size] if options.size else SIZES, [options.layout] if options.layout else LAYOUTS
    timings, failures = [], []
    for name, size, layout in itertools.product(names, sizes, layouts):
        label = f"{name}, {size}, {layout}"
        try:
            timings.append(measure(label, CASES[name], size, layout, max(options.rounds, 1)))
        except (AssertionError, RuntimeError) as error:
            failures.append(f"{label} failed: {' '.join(str(error).split())}")
    if timings:
        report(timings, threads)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
