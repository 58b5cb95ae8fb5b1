"""Memory for temporaries goes back to the system, unless calls go on needing it."""

import concurrent.futures
import pathlib
import re
import resource
import subprocess
import sys
import threading
import time

import pytest
import torch
from agreement import compiled, cpu_only, needs_fusee, traced, whole_build
from shipping import COMMAND, saved, shipped

import fusee

pytestmark = [cpu_only, needs_fusee, pytest.mark.usefixtures("no_grad")]
MEGABYTE = 1 << 20
SMALL, LARGE = torch.randn(9, 8), torch.randn(5000, 8)
LARGE_ARENA = 4 * len(LARGE) ** 2


def pairs(x):
    """Its only large tensor is a temporary."""
    return (x @ x.t()).amax(1)


def resident():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def assert_falls_to(limit):
    deadline = time.monotonic() + 30
    while resident() > limit:
        assert time.monotonic() < deadline, f"{(resident() - limit) // MEGABYTE} MB too many stay"
        time.sleep(0.05)


@pytest.fixture(params=["torch.compile", "fusee.compile", pytest.param("fusee.load", marks=whole_build)])
def run(request, tmp_path):
    if request.param == "fusee.load":
        run = shipped(tmp_path, pairs, (SMALL,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    elif request.param == "fusee.compile":
        run = traced(pairs, {"x": 0})
    else:
        run = compiled(pairs, dynamic=True, fullgraph=False)
    run(SMALL)
    return run


def test_a_small_call_releases_what_one_large_call_took(run):
    before = resident()
    run(LARGE)
    run(SMALL)
    assert resident() < before + LARGE_ARENA / 2


def test_memory_of_finished_threads_goes_back_without_a_further_call(run):
    before, together = resident(), threading.Barrier(4)

    def call(_):
        together.wait()
        with torch.no_grad():
            run(LARGE)

    with concurrent.futures.ThreadPoolExecutor(together.parties) as pool:
        list(pool.map(call, range(together.parties)))
    assert_falls_to(before + LARGE_ARENA / 2)


def test_calls_that_alternate_between_sizes_keep_their_memory(run):
    def fresh_pages_in_a_round():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for x in (LARGE, SMALL, SMALL, SMALL):
            run(x)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    huge_pages = LARGE_ARENA // (2 * MEGABYTE)
    faults = [fresh_pages_in_a_round() for _ in range(6)]
    assert faults[0] >= huge_pages and min(faults[2:]) < huge_pages / 2, faults


def peak():
    return int(re.search(r"VmHWM:\s+(\d+)", pathlib.Path("/proc/self/status").read_text())[1]) << 10


@pytest.mark.parametrize("way", ["fusee.compile", pytest.param("fusee build", marks=whole_build)])
def test_packing_takes_little_memory_beside_its_result(way, tmp_path):
    def pack(outputs):
        """The rise of the peak. No whole number of panels holds the outputs."""
        model, x = torch.nn.Linear(1024, outputs + 1, bias=False), torch.randn(2, 1024)
        archive = saved(tmp_path / "model.pt2", model, (x,)) if way == "fusee build" else None
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        before = peak()
        if archive:
            measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=s.DEVNULL)"
            code = f"{measure}; print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
            words = [sys.executable, "-c", code, COMMAND, "build", archive, "--quantize=int4", "--target=native"]
            rise = int(subprocess.check_output(words)) << 10
            got = fusee.load(tmp_path / "model.fusee")(x)
        else:
            got = traced(model, quantize="int4")(x)
            rise = peak() - before
        assert (got - model(x)).abs().max() < 0.2
        return rise

    # The first call also loads the compiler.
    small, large = pack(8192), pack(32768)
    # The weights take 128 MB, and a fifth of that once they are packed.
    assert large - (small if way == "fusee build" else 0) < 80 * MEGABYTE
