"""`mode="max-autotune"` and `fusee tune`, and the results that they store."""

import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from agreement import DEVICE, OPERATOR_BOUND, agree, compiled, counting, cpu_only, traced, whole_build
from shipping import COMMAND, QUICK, command, saved
from test_interrupts import handling
from torch import nn

import fusee

pytestmark = [whole_build, pytest.mark.usefixtures("no_grad")]
BRIEF = {"mode": "max-autotune", "tuning_seconds": 0.5}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEE_TUNING_DIR", str(tmp_path / "tuning"))
    return tmp_path / "tuning"


def layers(count=2):
    widths = [64 + 32 * number for number in range(count + 1)]
    return nn.Sequential(*(nn.Linear(a, b) for a, b in zip(widths, widths[1:], strict=False))), torch.randn(50, 64)


def run(model, x, compile=compiled, **options):
    """Gives the counters."""
    with counting() as counted:
        call = compiled(model, options=options) if compile is compiled else compile(model, **options)
        agree(model, x, run=call, within=OPERATOR_BOUND)
    return counted


def results(folder):
    (file,) = folder.glob("*.v1.json")
    return file, json.loads(file.read_text())


def impose(folder, choices):
    """As if these had won everywhere, which a test cannot leave to the clock."""
    file, stored = results(folder)
    for result in stored["kernels"].values():
        result["choices"] = choices
    file.write_text(json.dumps(stored))


OTHER_CHOICES = {"prefetch": "off", "tile": "64x64 by 1"}


@pytest.mark.parametrize("compile", [compiled, traced])
def test_only_a_first_compile_or_more_time_makes_trials(compile, folder, capfd):
    model, x = layers()
    assert run(model, x, compile)["tuning_trials"] == 0 and not folder.exists()
    counted = run(model, x, compile, **BRIEF)
    assert counted["tuning_trials"] >= 2 and counted["tuning_failures"] == 0
    assert "fusee: tuning 1 of" in capfd.readouterr().err
    assert run(model, x, compile, **BRIEF)["tuning_trials"] == 0 and capfd.readouterr().err == ""
    assert run(model, x, compile, mode="max-autotune", tuning_seconds=0.6)["tuning_trials"] >= 2


def test_the_mode_reaches_the_backend_from_torch_compile_and_leaves_the_tensors_alone():
    def step(total, x, weight):
        total += x @ weight

    arguments = torch.zeros(40, 48), torch.randn(40, 32), torch.randn(32, 48)
    with counting() as counted:
        torch._dynamo.reset()
        agree(step, *arguments, run=torch.compile(step, backend="fusee", mode="max-autotune"), within=OPERATOR_BOUND)
    assert counted["tuning_trials"] >= 2 and counted["tuning_failures"] == 0


@pytest.mark.parametrize("compile", [compiled, traced])
def test_results_that_are_copied_in_reach_the_default_mode_past_the_cache(compile, folder, tmp_path, monkeypatch):
    model, x = layers()
    run(model, x, compile, **BRIEF)
    impose(folder, OTHER_CHOICES)
    monkeypatch.setenv("FUSEE_CACHE_BYTES", str(1 << 30))
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path / "elsewhere"))
    monkeypatch.delenv("FUSEE_TUNING_DIR")
    assert run(model, x, compile)["tuned_choices"] == 0
    shutil.copytree(folder, tmp_path / "elsewhere" / "tuning")
    counted = run(model, x, compile)
    assert counted["tuned_choices"] >= 1 and counted["tuning_trials"] == 0
    assert run(model, x, compile)["kernels_compiled"] == 0


def test_choices_that_nothing_offers_are_ignored(folder):
    model, x = layers()
    run(model, x, **BRIEF)
    impose(folder, {"rows": "0", "columns": "-16", "depth": "1e99", "tile": "", "unheard of": "1"})
    assert run(model, x)["tuned_choices"] == 0


@pytest.mark.parametrize(
    "damage", [b"", b'{"version": 1, "kernels": {"a', b"[" * 100000, b'{"version": 1, "kernels": 3}'], ids=len
)
def test_a_damaged_file_is_named_and_put_aside(damage, folder, capfd):
    model, x = layers(1)
    run(model, x, **BRIEF)
    file, _ = results(folder)
    file.write_bytes(damage)
    run(model, x)
    assert f"{file} are not used" in capfd.readouterr().err
    assert run(model, x, **BRIEF)["tuning_trials"] >= 2
    assert results(folder)[1]["kernels"] and file.with_suffix(".json.damaged").read_bytes() == damage


@cpu_only
def test_a_file_of_version_1_is_read_and_kept_whole(folder):
    """Its one kernel is this function's, so a change to how kernels are keyed shows here."""
    product, arguments = (lambda a, b: a @ b), (torch.randn(96, 80), torch.randn(80, 112))
    model, x = layers(1)
    run(model, x, **BRIEF)
    file, _ = results(folder)
    shutil.copy(pathlib.Path(__file__).parent / "formats" / "version-1.tuning.json", file)
    old = results(folder)[1]["kernels"]
    with counting() as counted:
        agree(product, *arguments, within=OPERATOR_BOUND)
    assert counted["tuned_choices"] == 1
    run(model, x, **BRIEF)
    new = results(folder)[1]["kernels"]
    assert len(new) > len(old) and all(new[key] == result for key, result in old.items())


def test_a_folder_that_cannot_be_written_costs_only_the_keeping(folder, capfd):
    folder.write_text("a file")
    assert run(*layers(), **BRIEF)["tuning_trials"] >= 2
    assert capfd.readouterr().err.count("will not be kept") == 1


def test_without_a_worker_it_warns_and_compiles(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/nonexistent")
    with pytest.warns(UserWarning, match="no worker starts: cannot run /nonexistent"):
        run(*layers(), **BRIEF)


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "10", True, 1e9])
def test_a_wrong_budget(seconds):
    with pytest.raises(ValueError, match="'tuning_seconds' must be above 0"):
        traced(nn.ReLU(), tuning_seconds=seconds)


def test_ctrl_c_keeps_what_was_found_and_ends_the_worker(folder, monkeypatch):
    monkeypatch.setattr("fusee._execute.tuning._show", lambda line: os.kill(os.getpid(), signal.SIGINT))
    # A shell's background job starts with this signal ignored.
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        run(*layers(3), traced, mode="max-autotune", tuning_seconds=3)
    assert len(results(folder)[1]["kernels"]) == 1
    assert not any(b"serve_trials" in line and f"\nPPid:\t{os.getpid()}\n" in status for line, status in processes())


def processes():
    for folder in pathlib.Path("/proc").glob("[0-9]*"):
        try:
            yield (folder / "cmdline").read_bytes(), (folder / "status").read_text()
        except OSError:
            continue


@pytest.mark.skipif(DEVICE == "cuda", reason="exports CPU tensors")
def test_the_command_tunes_and_later_builds_use_that(folder, tmp_path):
    model, x = layers()
    archive, target = tmp_path / "model.pt2", ["--target", "opencl" if DEVICE == "opencl" else "native"]
    saved(archive, model, (x,))
    words = [COMMAND, "tune", archive, "--seconds", "0.5", *target]
    assert "tuning 1 of" in subprocess.run(words, capture_output=True, text=True, check=True).stderr
    assert "tuning" not in subprocess.run(words, capture_output=True, text=True, check=True).stderr
    files = []
    for choices in ({}, OTHER_CHOICES):
        impose(folder, choices)
        command("build", archive, *target)
        torch.testing.assert_close(fusee.load(tmp_path / "model.fusee")(x), model(x))
        files.append((tmp_path / "model.fusee").read_bytes())
    assert files[0] != files[1]


@cpu_only
def test_export_tunes(tmp_path):
    model, x = layers()
    with counting() as counted:
        fusee.export(model, (x,), None, tmp_path / "model.fusee", freeze=True, **QUICK, **BRIEF)
    assert counted["tuning_trials"] >= 2
    torch.testing.assert_close(fusee.load(tmp_path / "model.fusee")(x), model(x))
