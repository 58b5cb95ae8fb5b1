"""The public surface: the entry point, options, counters, the environment and operator schemas."""

import os
import subprocess
import sys

import pytest
import torch
from agreement import BACKEND, INSTRUCTION_SETS, OPERATOR_BOUND, PASSES, agree, counting, needs_fusee

if BACKEND == "fusee":
    import fusee

pytestmark = needs_fusee

FRESH_PROCESS = """
import sys
import torch

assert "fusee" not in sys.modules
x = torch.randn(9, 9)
torch.testing.assert_close(torch.compile(lambda x: (x @ x).relu(), backend="fusee")(x), (x @ x).relu())
counters = sys.modules["fusee"].counters()
assert counters["graphs"] == 1 and counters["kernel_launches"] > 0, counters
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


def test_the_backend_needs_no_import_and_no_compiler(tmp_path):
    environment = os.environ | {"PATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", FRESH_PROCESS], env=environment, cwd=tmp_path, check=True)


def test_the_default_mode_by_either_name():
    with counting() as grown:
        call(mode="default")
        call(options={"mode": "default"})
    assert grown["graphs"] == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"options": {"falback": False}}, ["falback", "fallback", "mode", "passes"]),
        ({"mode": "turbo"}, ["turbo", "default"]),
        ({"options": {"mode": "turbo"}}, ["turbo", "default"]),
        ({"options": {"passes": {"unroll": False}}}, ["unroll", *PASSES]),
        ({"options": {"passes": ["reinplace"]}}, ["passes"]),
        ({"options": {"fallback": "no"}}, ["fallback"]),
    ],
    ids=["option", "mode", "mode_as_option", "pass", "passes_as_list", "fallback_as_text"],
)
def test_a_bad_option_is_named_beside_the_valid_ones(arguments, words):
    message = refusal(**arguments)
    assert not [word for word in words if word not in message], message


def test_an_unknown_instruction_set_lists_the_valid_ones(monkeypatch):
    monkeypatch.setenv("FUSEE_CPU", "mmx")
    message = refusal()
    assert not [word for word in ("mmx", *INSTRUCTION_SETS) if word not in message], message


def test_counters_are_a_snapshot_with_every_key():
    before = fusee.counters()
    totals = ["graphs", "kernels_compiled", "kernel_launches", "fallback_calls", "compile_seconds", "arena_bytes"]
    assert set(before) >= {*totals, *(f"rewrites.{name}" for name in PASSES)}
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
