"""The `fusee` command, on good files and bad ones."""

import copy
import json
import os
import random
import resource
import subprocess
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from agreement import cpu_only
from shipping import COMMAND, assert_same, command, inspected, saved
from test_import import Running
from torch import nn
from torch.export import Dim

pytestmark = cpu_only
FAILED, MISUSE, BAD_FILE, UNSUPPORTED, BAD_INPUT = range(1, 6)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x, keep):
        y = self.layer(x).transpose(0, 1).softmax(-1)
        return {"y": y * keep, "best": y.argmax(0)}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, model, rows = tmp_path_factory.mktemp("gated"), Gated().requires_grad_(False), Dim("rows", max=50)
    saved(folder / "gated.pt2", model, tuple(inputs(5).values()), None, ({0: rows}, {0: rows}))
    command("build", folder / "gated.pt2")
    return model, folder / "gated.pt2", folder / "gated.fusee"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def inputs(rows):
    return {"x": torch.randn(rows, 4), "keep": torch.rand(rows) > 0.3}


def rewritten(archive, change, compression=zipfile.ZIP_STORED):
    """A copy of the archive, after `change` has had its graph's JSON."""
    with zipfile.ZipFile(archive) as old, zipfile.ZipFile("changed.pt2", "w", compression) as new:
        for name in old.namelist():
            contents = old.read(name)
            if name.endswith("models/model.json"):
                program = json.loads(contents)
                contents = change(program) or json.dumps(program)
            new.writestr(name, contents)
    return "changed.pt2"


def test_tensors_come_and_go_in_each_format(built):
    model, _, file = built
    given = inputs(7)
    want = model(**given)
    x, keep = given["x"].numpy(), given["keep"].numpy()
    safetensors.torch.save_file(given, "in.safetensors", metadata={"format": "pt"})
    np.savez("plain.npz", x=x, keep=keep)
    np.savez_compressed("odd.npz", keep=keep, x=np.asfortranarray(x.astype(">f4")))
    np.savez("positional.npz", x, keep)
    np.save("a=b.npy", np.asfortranarray(x))
    with open("keep.npy", "wb") as out:
        np.lib.format.write_array(out, keep, version=(3, 0))
    for files in (["in.safetensors"], ["plain.npz"], ["odd.npz"], ["positional.npz"], ["x=a=b.npy", "keep.npy"]):
        words = [word for name in files for word in ("--input", name)]
        command("run", file, *words, "--output", "out.safetensors")
        command("run", *words, file, "-o", "out.npz", "--threads", 1, "--share")
        for got in (safetensors.torch.load_file("out.safetensors"), np.load("out.npz")):
            assert_same([got["y"], got["best"]], want)
    report = json.loads(command("run", file, "-i", "plain.npz", "--json"))
    assert report["outputs"][0] == {"name": "y", "dtype": "f32", "shape": [3, 7]}


def test_safetensors_are_written_aligned():
    dtypes = [torch.bool, torch.half, torch.double, torch.int8, torch.float, torch.long]
    fn, x = lambda x: {str(dtype)[6:]: x.to(dtype) + True for dtype in dtypes}, torch.arange(3.0)
    command("build", saved("mixed.pt2", fn, (x,)), "--target", "native")
    np.save("x.npy", x)
    command("run", "mixed.fusee", "-i", "x.npy", "-o", "out.safetensors")
    with open("out.safetensors", "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    got = safetensors.torch.load_file("out.safetensors")
    for name, want in fn(x).items():
        assert (start + header[name]["data_offsets"][0]) % want.itemsize == 0
        assert_same(got[name], want)


def test_one_tensor_needs_no_name():
    saved("sum.pt2", lambda x: x.sum(), (torch.ones(2, 3, dtype=torch.half),))
    command("build", "sum.pt2", "--target", "native")
    np.save("in.npy", np.ones((2, 3), np.half))
    command("run", "sum.fusee", "-i", "in.npy", "-o", "out.npy")
    assert repr(np.load("out.npy")) == repr(np.array(6, np.half))


def test_state_lasts_from_run_to_run():
    model = Running().requires_grad_(False)
    saved("running.pt2", copy.deepcopy(model), (torch.randn(5, 3), torch.zeros(2, 3)))
    command("build", "running.pt2", "--target", "native")
    for _ in range(3):
        given = {"x": torch.randn(5, 3), "seen": torch.randn(2, 3)}
        safetensors.torch.save_file(given, "in.safetensors")
        command("run", "running.fusee", "-i", "in.safetensors", "-o", "out.npz", "--state", "state.safetensors")
        assert_same(dict(np.load("out.npz")), (model(**given), given["seen"]))
    assert "not this model's state" in command(
        "run", "running.fusee", "-i", "in.safetensors", "--state", "in.safetensors", status=BAD_INPUT
    )


def test_inspect_shows_inputs_ranges_targets_kernels_and_memory(built):
    *_, file = built
    report, text = inspected(file), command("inspect", file, "--kernels")
    assert report["inputs"][1] == {"name": "keep", "dtype": "bool", "shape": ["x.shape[0]"], "written": False}
    assert report["ranges"] == [{"name": "x.shape[0]", "min": 0, "max": 50, "example": 5}]
    assert [target["name"] for target in report["targets"]] in (["avx512", "avx2"], ["neon"])
    assert all(
        target["kernels"] and target["arena_bytes"] and target["weight_bytes"] == 60 for target in report["targets"]
    )
    assert "x: f32[x.shape[0], 4]" in text and "from 0 to 50" in text and "aten::softmax" in text


def test_cache_shows_and_clears_only_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FUSEE_CACHE_BYTES", "1000")
    (tmp_path / "a.fusee-entry").write_text("12345")
    (tmp_path / "notes.txt").write_text("mine")
    assert json.loads(command("cache", "--json")) == {
        "directory": str(tmp_path),
        "entries": 1,
        "bytes": 5,
        "limit": 1000,
    }
    assert "Removed 1 " in command("cache", "clear")
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_help_and_wrong_command_lines():
    assert all(word in command("--help") for word in ("build", "run", "inspect", "cache", "Exit codes"))
    assert "--quantize" in command("build", "--help")
    for words in ([], ["compile"], ["build"], ["run", "a", "--threads", "0"], ["cache", "burn"]):
        assert "See --help" in command(*words, status=MISUSE)
    failed = subprocess.run([COMMAND, "inspect", b"\xff.fusee", "--json"], capture_output=True)
    assert json.loads(failed.stdout)["status"] == failed.returncode == BAD_FILE


def test_other_kinds_of_file_are_recognised(built):
    model, archive, file = built
    torch.save(model.state_dict(), "checkpoint")
    torch.save(model.state_dict(), "old", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(model.state_dict(), "weights")
    for name, contents in [("onnx", b"\x08\x0a\x12\x07pytorch"), ("empty", b""), ("cut", archive.read_bytes()[:-500])]:
        with open(name, "wb") as out:
            out.write(contents)
    for path, message in [
        ("checkpoint", "is a torch.save checkpoint, not a .pt2 archive"),
        ("old", "is a torch.save checkpoint"),
        ("onnx", "is an ONNX model"),
        ("weights", "is a safetensors file"),
        ("empty", "is empty"),
        ("cut", "cut off"),
        (file, "compiled already"),
        ("nothing", "No such file"),
        (".", "a folder"),
    ]:
        assert message in command("build", path, "-o", "out.fusee", status=BAD_FILE)
    assert "Compile it first" in command("run", archive, status=BAD_FILE)
    assert "not a file of tensors" in command("run", file, "-i", "checkpoint", status=BAD_FILE)


def test_archives_may_be_compressed_but_neither_newer_nor_damaged(built):
    _, archive, file = built
    command("build", rewritten(archive, lambda _: None, zipfile.ZIP_DEFLATED))
    assert open("changed.fusee", "rb").read() == file.read_bytes()
    newer = rewritten(archive, lambda program: program["schema_version"].update(major=99))
    assert "version 99 of the schema" in command("build", newer, status=UNSUPPORTED)
    assert "damaged" in command("build", rewritten(archive, lambda _: "[" * 1_000_000), status=BAD_FILE)
    whole = archive.read_bytes()
    weight = built[0].layer.weight.numpy().tobytes()
    with open("flipped.pt2", "wb") as out:
        out.write(whole.replace(weight, weight[::-1]))
    assert "CRC" in command("build", "flipped.pt2", status=BAD_FILE)


def test_no_change_to_a_graph_crashes_the_build(built):
    def places(node):
        for key, part in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
            if key != "metadata":
                yield node, key
                yield from places(part)

    def change(program):
        found = list(places(program["graph_module"]))
        (node, key), (other, other_key) = chance.choice(found), chance.choice(found)
        node[key] = chance.choice([-7, 0, 3, 2**40, 2**63, None, [], copy.deepcopy(other[other_key])])

    chance, statuses = random.Random(0), set()
    for _ in range(150):
        words = [COMMAND, "build", rewritten(built[1], change), "--target", "native"]
        statuses.add(subprocess.run(words, capture_output=True, timeout=60).returncode)
    assert statuses == {0, BAD_FILE, UNSUPPORTED}


def test_wrong_inputs_are_named(built):
    *_, file = built
    x, keep = np.ones((3, 4), "f"), np.ones(3, bool)
    for arrays, status, message in [
        ({"x": x}, BAD_INPUT, "input 'keep' is missing. The model takes x, keep"),
        ({"x": x, "kept": keep}, BAD_INPUT, "no input 'kept'"),
        ({"x": x.astype(float), "keep": keep}, BAD_INPUT, "'x' is f64[3, 4], but the model takes f32"),
        ({"x": np.ones((51, 4), "f"), "keep": np.ones(51, bool)}, BAD_INPUT, "at most 50. Export it again"),
        ({"x": x, "keep": np.array([{}, 1])}, BAD_FILE, "pickled objects"),
        ({"x": x.astype("M8[s]"), "keep": keep}, BAD_FILE, "dtype <M8[s]"),
    ]:
        np.savez("in.npz", **arrays)
        assert message in command("run", file, "-i", "in.npz", "-o", "out.npz", status=status)
    np.savez("in.npz", x=x, keep=keep)
    for output, message in [
        ("out.npy", "can hold one tensor"),
        ("out.txt", "must end in"),
        ("in.npz", "would replace"),
    ]:
        assert message in command("run", file, "-i", "in.npz", "-o", output, status=BAD_INPUT)
    assert os.listdir() == ["in.npz"]


def test_a_failed_build_leaves_the_output_whole(built):
    _, archive, _ = built
    with open("out.fusee", "w") as out:
        out.write("before")
    full = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    assert "cannot write out.fusee" in command("build", archive, "-o", "out.fusee", status=FAILED, preexec_fn=full)
    saved("inverse.pt2", lambda x: x.pinverse(), (torch.eye(2),))
    assert "would need PyTorch" in command("build", "inverse.pt2", "-o", "out.fusee", status=UNSUPPORTED)
    assert "the archive itself" in command("build", "inverse.pt2", "-o", "./inverse.pt2", status=BAD_INPUT)
    assert (sorted(os.listdir()), open("out.fusee").read()) == (["inverse.pt2", "out.fusee"], "before")
