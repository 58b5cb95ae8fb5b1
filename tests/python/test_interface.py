"""The public surface: the entry point, options, counters, the environment and operator schemas."""

import os
import re
import subprocess
import sys

import pytest
import torch
from agreement import (
    BACKEND,
    INSTRUCTION_SETS,
    OPERATOR_BOUND,
    PASSES,
    agree,
    compiled,
    counting,
    cpu_only,
    needs_fusee,
)

if BACKEND == "fusee":
    import fusee

pytestmark = needs_fusee

FRESH_PROCESS = """
import sys
import torch


def libraries():
    return {line.split()[-1] for line in open("/proc/self/maps") if ".so" in line}


torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
before = libraries()
assert "fusee" not in sys.modules
x = torch.randn(9, 9)
torch.testing.assert_close(torch.compile(lambda x: (x @ x).relu(), backend="fusee")(x), (x @ x).relu())
counters = sys.modules["fusee"].counters()
assert counters["graphs"] == 1 and counters["kernel_launches"] > 0, counters
sys.modules["fusee"].synchronize()
print(*sorted(libraries() - before), sep="\\n")
"""


def product(x):
    return (x @ x).softmax(-1)


def call(**arguments):
    torch._dynamo.reset()
    run = torch.compile(product, backend="fusee", **arguments)
    agree(product, torch.randn(9, 9), run=run, within=OPERATOR_BOUND)


def refusal(**arguments):
    with pytest.raises((RuntimeError, ValueError, TypeError)) as raised:
        call(**arguments)
    return str(raised.value)


@cpu_only
def test_the_backend_needs_no_import_no_compiler_and_no_gpu_library(tmp_path):
    environment = os.environ | {"PATH": str(tmp_path)}
    loaded = subprocess.check_output([sys.executable, "-c", FRESH_PROCESS], env=environment, cwd=tmp_path, text=True)
    assert "_native" in loaded and not re.search("libcuda|nvrtc|cublas|opencl|pocl", loaded, re.IGNORECASE), loaded


def test_the_default_mode_by_either_name():
    with counting() as grown:
        call(mode="default")
        call(options={"mode": "default"})
    assert grown["graphs"] == 2


@pytest.mark.parametrize(
    ("mode", "capture", "replays"),
    [
        ("default", None, False),
        ("reduce-overhead", None, True),
        ("default", True, True),
        ("reduce-overhead", False, False),
    ],
)
def test_the_option_capture_overrides_the_mode(mode, capture, replays):
    run = compiled(product, options={"mode": mode, "capture": capture})
    with counting() as grown:
        for _ in range(4):
            agree(product, torch.randn(9, 9), run=run, within=OPERATOR_BOUND)
    assert (grown["captures"] > 0, grown["replays"] > 0) == (replays, replays)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"options": {"falback": False}}, ["falback", "fallback", "mode", "passes"]),
        ({"mode": "turbo"}, ["turbo", "default", "reduce-overhead"]),
        ({"options": {"mode": "turbo"}}, ["turbo", "default"]),
        ({"options": {"passes": {"unroll": False}}}, ["unroll", *PASSES]),
        ({"options": {"passes": ["reinplace"]}}, ["passes"]),
        ({"options": {"fallback": "no"}}, ["fallback"]),
        ({"options": {"capture": 1}}, ["capture", "True or False"]),
        ({"options": {"freeze": None}}, ["freeze", "True or False"]),
        ({"options": {"device": "tpu"}}, ["tpu", "cpu", "cuda", "opencl"]),
        ({"options": {"device": "opencl:-1"}}, ["opencl:-1", "opencl:1"]),
        ({"options": {"device": 0}}, ["no device 0", "cuda"]),
    ],
    ids=str,
)
def test_a_bad_option_is_named_beside_the_valid_ones(arguments, words):
    message = refusal(**arguments)
    assert not [word for word in words if word not in message], message


@cpu_only
def test_an_unknown_instruction_set_lists_the_valid_ones(monkeypatch):
    monkeypatch.setenv("FUSEE_CPU", "mmx")
    message = refusal()
    assert not [word for word in ("mmx", *INSTRUCTION_SETS) if word not in message], message


def test_counters_are_a_snapshot_with_every_key():
    before = fusee.counters()
    totals = ["graphs", "kernels_compiled", "kernel_launches", "fallback_calls", "compile_seconds", "arena_bytes"]
    assert set(before) >= {*totals, "captures", "replays", *(f"rewrites.{name}" for name in PASSES)}
    call()
    assert fusee.counters()["graphs"] == before["graphs"] + 1


def test_the_graph_is_dumped_after_each_pass(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEE_DUMP_DIR", str(tmp_path / "new"))
    call()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    for name in PASSES:
        dumps = [path.read_text() for path in files if name in path.name]
        assert dumps and all("matmul(" in text and "return" in text for text in dumps), name

    call()
    assert sum(path.is_file() for path in tmp_path.rglob("*")) == 2 * len(files)


def test_a_dump_directory_that_cannot_be_made_is_named(monkeypatch, tmp_path):
    (tmp_path / "taken").touch()
    monkeypatch.setenv("FUSEE_DUMP_DIR", str(tmp_path / "taken"))
    assert "taken" in refusal()


def test_logging_is_off_until_asked_for(monkeypatch, capfd):
    monkeypatch.delenv("FUSEE_LOG", raising=False)
    call()
    assert capfd.readouterr() == ("", "")
    monkeypatch.setenv("FUSEE_LOG", "1")
    call()
    assert "remove_noops" in capfd.readouterr().err


def test_schemas_equal_pytorchs():
    schemas = [torch._C.parse_schema(text) for text in fusee._native.schemas() if text.startswith("aten::")]
    known = {str(theirs) for ours in schemas for theirs in torch._C._jit_get_schemas_for_operator(ours.name)}
    assert [str(schema) for schema in schemas if str(schema) not in known] == []
    assert len({(schema.name, schema.overload_name) for schema in schemas}) == len(schemas) > 100
