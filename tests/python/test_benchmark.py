"""`fusee.benchmark` and `fusee bench`. Where a time matters, the clock is a made-up one."""

import gc
import json
import time

import numpy as np
import pytest
import torch
from agreement import not_on_cuda, whole_build
from shipping import command, saved
from torch import nn
from torch.export import Dim

import fusee

pytestmark = whole_build
BRIEF = {"seconds": 0.01}


class Clock:
    def __init__(self):
        self.now = self.queued = 0.0

    def spend(self, seconds):
        self.now += seconds

    def enqueue(self, seconds):
        self.queued += seconds

    def drain(self):
        self.now, self.queued = self.now + self.queued, 0.0


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


def medians(result):
    return {entry["name"]: entry["seconds"]["median"] for entry in result["contestants"]}


def test_a_sweep_has_a_winner_at_each_size_or_says_that_there_is_none(clock):
    functions = {"linear": lambda n: clock.spend(n * 1e-5), "square": lambda n: clock.spend(n * n * 1e-6)}
    timings = fusee.benchmark(functions, sizes=[1, 10, 100], **BRIEF)
    results = timings.to_dict()["results"]
    assert [(result["size"], result["winner"]) for result in results] == [
        ("1", "square"),
        ("10", None),
        ("100", "linear"),
    ]
    assert medians(results[2]) == pytest.approx({"linear": 1e-3, "square": 1e-2})
    assert results[0]["contestants"][1]["calls_per_sample"] >= 500 and len(results[0]["contestants"][1]["samples"]) >= 6
    assert "no clear winner" in str(timings) and "10.0 ms" in str(timings) and "winner: linear" in str(timings)


def test_a_first_call_that_compiles_is_left_out_and_a_device_is_waited_for(clock):
    first = [5.0]

    def launch(seconds, *, times):
        clock.enqueue(first.pop() if first else seconds * times)

    timings = fusee.benchmark(launch, args=(1e-3,), kwargs={"times": 2}, synchronize=clock.drain, **BRIEF)
    (entry,) = timings.to_dict()["results"][0]["contestants"]
    assert entry["name"] == "launch" and entry["samples"] == pytest.approx([2e-3] * len(entry["samples"]))


def test_inputs_are_made_once_for_each_size_and_namesakes_are_told_apart():
    made = []

    def inputs(size):
        made.append(size)
        return np.ones(size), 2

    timings = fusee.benchmark([lambda x, k: x * k, lambda x, k: x + k], sizes=[(2, 3), (4, 5)], inputs=inputs, **BRIEF)
    assert made == [(2, 3), (4, 5)]
    assert list(medians(timings.to_dict()["results"][1])) == ["<lambda> #1", "<lambda> #2"]


@pytest.mark.parametrize("sizes", [None, [1, 2]])
def test_it_saves_json_and_plots(sizes, tmp_path):
    timings = fusee.benchmark({"$a_\\x$": lambda *_: 1, "größer": lambda *_: 2}, sizes=sizes, **BRIEF)
    timings.save(tmp_path / "a.json")
    stored = json.loads((tmp_path / "a.json").read_text())
    assert stored == timings.to_dict() and stored["version"] == 1 and stored["hardware"]["processor"]
    pytest.importorskip("matplotlib")
    timings.save(tmp_path / "a.svg")
    assert "größer" in (tmp_path / "a.svg").read_text()
    with pytest.raises(ValueError, match="must end in .json, .png"):
        timings.save(tmp_path / "a.txt")


def test_errors():
    with pytest.raises(ZeroDivisionError):
        fusee.benchmark(lambda: 1 / 0)
    assert gc.isenabled()
    for functions in ([], 3, {"a": None}):
        with pytest.raises(TypeError, match="takes a function"):
            fusee.benchmark(functions)
    with pytest.raises(TypeError, match="'args' as a tuple"):
        fusee.benchmark(torch.relu, args=torch.ones(3))
    with pytest.raises(ValueError, match="above 0"):
        fusee.benchmark(int, seconds=float("nan"))
    with pytest.raises(ValueError, match="no size"):
        fusee.benchmark(int, sizes=[])


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    model = nn.Sequential(nn.Embedding(10, 16), nn.Linear(16, 8), nn.Softmax(-1))
    sizes = ({0: Dim("batch", max=8), 1: Dim("length", min=2, max=64)},)
    saved(folder / "model.pt2", model, (torch.ones(2, 5, dtype=torch.long),), None, sizes)
    command("build", folder / "model.pt2", "--target", "native,opencl")
    return folder / "model.fusee"


@not_on_cuda("exports CPU tensors")
def test_the_command_compares_targets_over_sizes_and_traces_each_kernel(shipped, tmp_path):
    words = ["bench", shipped, "--target", "cpu,opencl", "--size", "2x4,8x64", "--seconds", "0.05"]
    report = json.loads(command(*words, "--json", "--trace", tmp_path / "trace.json"))
    assert [result["size"] for result in report["results"]] == ["2x4", "8x64"] and report["hardware"]["device"]
    assert all(len(entry["samples"]) >= 6 for result in report["results"] for entry in result["contestants"])
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = [event["tid"] for event in events if event["ph"] == "M"]
    assert len(tracks) == 4
    for track in tracks:
        steps = [event for event in events if event["tid"] == track and event["ph"] == "X"]
        assert any("matmul" in step["name"] and step["dur"] > 0 for step in steps)
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in zip(steps, steps[1:], strict=False))


@not_on_cuda("exports CPU tensors")
def test_the_command_takes_inputs_from_files_and_refuses_wrong_ones(shipped, tmp_path):
    np.save(tmp_path / "good.npy", np.full((3, 7), 9))
    np.save(tmp_path / "bad.npy", np.full((3, 7), 10))
    assert "95% interval" in command("bench", shipped, "-i", tmp_path / "good.npy", "--seconds", "0.01")
    assert "out of range" in command("bench", shipped, "-i", tmp_path / "bad.npy", status=1)
    for size in ("4", "4x", "ax4", "4x4x4", "4x99999999999999999999"):
        assert "a number for each of input.shape[0], input.shape[1]" in command(
            "bench", shipped, "--size", size, status=5
        )
    assert "input.shape[1] must be from 0 to 64" in command("bench", shipped, "--size", "2x65", status=5)
    assert "would replace" in command("bench", shipped, "--trace", shipped, status=5)
    assert "--seconds" in command("bench", shipped, "--seconds", "0", status=2)
