"""The cache on disk: what its keys cover, and that nothing done to its folder gives a wrong answer."""

import json
import os
import pathlib
import random
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from agreement import MODEL_BOUND, agree, compiled, counting, cpu_only, traced, whole_build

import fusee
from fusee import _native
from fusee._direct.reading import Reading
from fusee._native import Snapshot

pytestmark = [whole_build, pytest.mark.usefixtures("no_grad")]
HERE = pathlib.Path(__file__).parent


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path / "a cache's földer"))
    monkeypatch.delenv("FUSEE_CACHE_BYTES")
    return tmp_path / "a cache's földer"


class Model(torch.nn.Module):
    def __init__(self, gain=2.0):
        super().__init__()
        self.linear, self.gain, self.table = torch.nn.Linear(32, 32), gain, torch.randn(32)

    def forward(self, x):
        return F.silu(self.linear(x)) * self.gain + self.table


def start(compiler, model=None, within=MODEL_BOUND, **options):
    """A new model's first call."""
    model = model or Model()
    with counting() as grown:
        run = traced(model, **options) if compiler is traced else compiled(model, options=options)
        agree(model, torch.randn(3, 32), run=run, within=within)
    return grown


@pytest.mark.parametrize("compiler", [compiled, traced])
@pytest.mark.parametrize("options", [{}, {"quantize": "bf16"}], ids=["plain", "quantized"])
def test_fine_tunes_share_code_but_not_weights(compiler, options):
    assert start(compiler, within=5e-3, **options)["kernels_compiled"] > 0
    warm = start(compiler, within=5e-3, **options)
    assert warm["kernels_compiled"] == warm["cache_misses"] == 0 and warm["cache_hits"] > 0


def test_constants_are_part_of_the_key(log):
    def scaled(numbers):
        return lambda x: x * torch.tensor(numbers * 8)

    for compiler in (compiled, traced):
        for last in (4.0, 4.0000005):
            start(compiler, scaled([1.0, 2.0, 3.0, last]), within=0)


def test_what_the_keys_cover(log, monkeypatch):
    start(traced)
    log()
    assert start(traced, Model(gain=3.0))["kernels_compiled"] > 0
    assert "cache miss for the trace: the nearest entry differs in the model's configuration" in log()
    start(traced, passes={"choose_layouts": False})
    assert log().count("the nearest entry differs in the options") == 2
    monkeypatch.setattr("fusee._direct.plan_cache.HOST_VERSION", "3.0")
    monkeypatch.setattr("fusee._execute.compiled_program.HOST_VERSION", "3.0")
    start(traced)
    assert log().count("the nearest entry differs in PyTorch's version") == 2


@cpu_only
def test_the_device_and_autocast_are_part_of_the_key(log):
    start(traced)
    start(traced, device="opencl")
    assert "differs in the options, the device" in log()
    for compiler in (compiled, traced):
        start(compiler)
        with torch.autocast("cpu"):
            assert start(compiler, within=2e-2)["cache_misses"] > 0


@pytest.mark.parametrize("compiler", [compiled, traced])
def test_a_users_pass_is_part_of_the_key(compiler):
    fn, x = lambda x: x.sin(), torch.randn(5)
    for function in (None, torch.cos, torch.tanh, None):
        with fusee.Library("test_cache") as library:
            if function:
                library.pattern("test_cache", fn, lambda x, function=function: function(x), [x])
            torch.testing.assert_close(compiler(fn)(x), (function or torch.sin)(x))


def test_it_can_be_turned_off(folder, monkeypatch):
    for compiler in (compiled, traced):
        start(compiler, cache=False)
    monkeypatch.setenv("FUSEE_CACHE_BYTES", "0")
    start(traced)
    assert not folder.exists()


def test_the_least_recently_used_make_room(folder, monkeypatch):
    monkeypatch.setenv("FUSEE_CACHE_BYTES", "35000")
    keys = [[("subject", str(number))] for number in range(4)]
    for key in keys[:3]:
        _native.store_in_cache(key, bytes(10000))
        for file in folder.iterdir():
            os.utime(file, (0, file.stat().st_mtime - 10))
    (folder / "notes.txt").write_bytes(bytes(50000))
    _native.load_from_cache(keys[0])
    _native.store_in_cache(keys[3], bytes(10000))
    assert [_native.load_from_cache(key) is not None for key in keys] == [True, False, True, True]
    assert (folder / "notes.txt").exists()


def flip_a_bit(data):
    place = random.randrange(len(data))
    return data[:place] + bytes([data[place] ^ 1 << random.randrange(8)]) + data[place + 1 :]


def test_damaged_entries_miss_and_are_replaced(folder, log):
    random.seed(0)
    start(traced)
    of_version_1 = (HERE / "formats" / "version-1.fusee-entry").read_bytes()
    for damage in (lambda data: data[: len(data) // 2], lambda _: b"", flip_a_bit, lambda _: of_version_1):
        for entry in folder.iterdir():
            entry.write_bytes(damage(entry.read_bytes()))
        log()
        assert start(traced)["cache_hits"] == 0 and log().count("is damaged") == 2
        assert start(traced)["kernels_compiled"] == 0


def test_every_bit_and_every_length_is_checked(folder):
    key = [("subject", "text")]
    _native.store_in_cache(key, b"contents")
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    for place in range(len(whole)):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :]):
            entry.write_bytes(damaged)
            assert _native.load_from_cache(key) is None
    entry.write_bytes(whole)
    assert _native.load_from_cache(key) == b"contents"


def test_a_file_in_place_of_the_folder(folder, log):
    folder.write_text("mine")
    start(traced)
    assert "is not cached" in log() and folder.read_text() == "mine"


@cpu_only
def test_other_processes(tmp_path):
    shutil.copy(HERE / "cache_processes.py", tmp_path)
    command = [sys.executable, "-B", "cache_processes.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "racing": ["right"] * 8,
        "after the race": "right, warm",
        "a killed writer": ["SIGXFSZ", "an unfinished file", "right, cold", "right, warm"],
        "a full disk": ["right, cold", "no files", "right, cold"],
        "a read-only folder": ["right, cold", "no files", "right, warm"],
        "an edited source": ["right, cold", "right, warm", "right, cold", "right, cold"],
    }


def test_a_generation_config_is_described_alike_in_every_process():
    """transformers keeps a salted hash in it, which would make every start cold."""
    hf = pytest.importorskip("transformers")
    descriptions = []
    for salted in (1, 2):
        config = hf.GenerationConfig.from_model_config(hf.LlamaConfig())
        assert isinstance(config._original_object_hash, int)
        config._original_object_hash = salted
        descriptions.append(Snapshot({"config": config}, Reading(reflects_on_all=True)).description)
    assert descriptions[0] == descriptions[1]
