"""A seeded slice of `make conformance`, and that the sweep notices what it is there to notice."""

import os
import pathlib
import re
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from agreement import cpu_only, needs_fusee, not_in_2_11, whole_build

from conformance.comparison import difference
from conformance.samples import Case, Sample
from conformance.verdicts import Settings, Verdict, judge
from conformance.workers import sweep

pytestmark = [cpu_only, needs_fusee]


def totals_of(*arguments):
    """For each verdict, its count in fp32, bf16 and int64. In a process of its own, as OpInfo changes global state."""
    command = [sys.executable, "-m", "conformance", *arguments]
    done = subprocess.run(command, cwd=pathlib.Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = re.findall(r"^\| ([a-z ]+) \| (\d+) \| (\d+) \| (\d+) \|", done.stdout, re.MULTILINE)
    return {kind: [int(count) for count in counts] for kind, *counts in rows}


def test_a_slice():
    totals = totals_of("--slice", "90", "--samples", "4")
    assert totals["wrong"] == [0, 0, 0] and sum(totals["all"]) == 90
    assert sum(totals["native"]) >= 60


@whole_build
def test_a_slice_from_files():
    """It is wrong for a file to refuse what is native under torch.compile."""
    totals = totals_of("--exported", "--slice", "60", "--samples", "3")
    assert totals["wrong"] == [0, 0, 0] and sum(totals["native"]) >= 45


@pytest.mark.slow
@not_in_2_11("some results have other strides than eager's: see docs/operators.md")
def test_every_entry_with_other_samples():
    totals = totals_of("--seed", "1")
    assert totals["wrong"] == [0, 0, 0] and totals["native"][0] >= 560


def entry(function, name="entry", is_pointwise=False):
    samples = [Sample(number, (torch.rand(3, 3) + torch.eye(3),), {}) for number in range(2)]
    return SimpleNamespace(name=name, function=function, is_pointwise=is_pointwise, samples=lambda *_: samples)


@pytest.mark.parametrize(
    "function, kind",
    [
        (torch.exp, "native"),
        (torch.linalg.svdvals, "fallback"),
        (torch.rand_like, "called out"),
        (lambda x: torch.equal(x, x), "untraced"),
        (lambda x: x, "no graph"),
        (lambda x: x[7], "no graph"),
    ],
)
def test_verdicts(function, kind):
    assert judge(entry(function), Settings()).kind == kind


@pytest.mark.parametrize(
    "spoil",
    [lambda x: x + 1e-3, torch.Tensor.double, torch.Tensor.flatten, lambda x: x.t().contiguous().t(), lambda x: x[7]],
)
def test_a_spoilt_result_is_wrong(monkeypatch, spoil):
    def spoilt(function, backend, **options):
        return function if backend == "eager" else lambda: [spoil(result) for result in function()]

    monkeypatch.setattr(torch, "compile", spoilt)
    assert judge(entry(torch.exp), Settings()).kind == "wrong"


def test_errors_count_against_fp64():
    exact = torch.tensor([1000, 1], dtype=torch.float64)
    eager = torch.tensor([1000, 1.01])

    def passes(ours, **about):
        return difference(entry(None, **about), None, torch.tensor(ours), eager, lambda: exact) is None

    assert passes([1000, 1.0]) and passes([1000, 0.985])
    assert not passes([1000, 0.97]) and not passes([1000, float("nan")])
    assert passes([1000.015, 1]) and not passes([1000.015, 1], is_pointwise=True)


def test_only_equal_elements_may_stand_in_for_each_other():
    sample = Sample(0, (torch.tensor([5, 5, 5, 1]), 2), {})

    def passes(positions):
        ours, eagers = ([(torch.tensor([5, 5]), torch.tensor(places))] for places in (positions, [0, 1]))
        return difference(entry(None, "topk"), sample, ours, eagers, None) is None

    assert passes([2, 0]) and not passes([0, 0]) and not passes([0, 3]) and not passes([0, 4])


def test_a_crash_or_a_hang_ends_only_its_own_case():
    def fragile(case):
        if case.name == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if case.name == "hang":
            time.sleep(600)
        return Verdict("native")

    def kinds(names, **options):
        return [verdict.kind for _, verdict in sweep([Case(name, "fp32") for name in names], fragile, 1, **options)]

    assert kinds(["fine", "crash", "fine"]) == ["native", "wrong", "native"]
    assert kinds(["hang"], patience=0.1) == ["wrong"]
