"""The cache and the results of tuning hold or choose code that gets run, so others must not be able to write there."""

import os
import stat

import pytest
import torch
from agreement import compiled, cpu_only, traced, whole_build
from shipping import command, saved
from torch import nn

pytestmark = [cpu_only, whole_build, pytest.mark.usefixtures("no_grad")]
TUNING = {"mode": "max-autotune", "tuning_seconds": 0.1}


def tune_by_command(model, x, folder):
    command(
        "tune", saved(folder / "m.pt2", model, (x,)), "-o", folder / "m.fusee", "--target", "native", "--seconds", 0.1
    )


WAYS = {
    "torch.compile": lambda model, x, _: compiled(model)(x),
    "fusee.compile": lambda model, x, _: traced(model)(x),
    "max-autotune": lambda model, x, _: compiled(model, options=TUNING)(x),
    "fusee tune": tune_by_command,
}


@pytest.fixture(autouse=True)
def open_umask(monkeypatch):
    monkeypatch.delenv("FUSEE_CACHE_BYTES")
    monkeypatch.delenv("FUSEE_TUNING_DIR")
    before = os.umask(0)
    yield
    os.umask(before)


@pytest.mark.parametrize("way", WAYS)
def test_every_new_folder_is_private(way, tmp_path, monkeypatch):
    (tmp_path / "shared").mkdir(0o755)
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path / "shared" / "parent" / "cache"))
    WAYS[way](nn.Linear(64, 64), torch.randn(50, 64), tmp_path)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*") if path.is_dir()}
    made = ["parent", "cache", *(["tuning"] if "tune" in way else [])]
    assert modes == {"shared": 0o755} | dict.fromkeys(made, 0o700)
