"""`fusee.load`: what it takes, where it runs, and the files of earlier releases."""

import concurrent.futures
import contextlib
import pathlib
import platform
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from agreement import INSTRUCTION_SETS, cpu_only
from shipping import CHECKOUT, agree, assert_same, inspected, shipped
from test_import import ROWS, Running
from torch import nn
from torch._higher_order_ops import scan

import fusee

pytestmark = cpu_only
FORMATS = CHECKOUT / "tests" / "python" / "formats"


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    model, path = nn.Sequential(nn.Linear(8, 32), nn.Tanh()), tmp_path_factory.mktemp("layers") / "a model's é.fusee"
    fusee.export(model, (torch.randn(3, 8),), None, path, ROWS, target=["cpu", "opencl"], fallback=False)
    return model.requires_grad_(False), path


def test_arrays_may_lie_any_way(layers):
    model, path = layers
    loaded, x = fusee.load(path), np.random.default_rng(0).random((6, 8), np.float32)
    records = np.zeros(x.shape, [("flag", "u1"), ("value", "f4")])
    records["value"] = x
    for array in (x, np.asfortranarray(x), x[::-2], x.astype(">f4"), np.broadcast_to(x[0], (3, 8)), records["value"]):
        result = loaded(array)
        assert isinstance(result, np.ndarray)
        assert_same(result, model(torch.tensor(array.tolist())))
    assert_same(loaded(input=torch.tensor(x, requires_grad=True).T.contiguous().T), model(torch.tensor(x)))
    with pytest.raises(ValueError, match=r"'input' is f64\[6, 8\], but the model takes f32"):
        loaded(x.astype(float))
    with pytest.raises(TypeError, match="must be a tensor or a NumPy array, not a list"):
        loaded(x.tolist())


def test_an_unusual_tensor_after_a_usual_one(layers):
    model, path = layers
    loaded, x = fusee.load(path), torch.randn(3, 8)
    assert_same(loaded(x), model(x))
    assert_same(loaded(torch._neg_view(x)), model(-x))
    for other in (x.to_sparse(), x.to("meta")):
        with pytest.raises(ValueError, match="must be a dense tensor on the CPU"):
            loaded(other)
    with pytest.raises(ValueError, match="'input' is missing"):
        loaded()


def test_it_does_not_import_pytorch(layers):
    model, path = layers
    code = "import fusee, numpy, sys; y = fusee.load(sys.argv[1])(numpy.ones((2, 8), 'f'))\n"
    code += "print(y.sum(), 'torch' in sys.modules)"
    total, has_torch = subprocess.check_output([sys.executable, "-c", code, path], text=True).split()
    assert (float(total), has_torch) == (pytest.approx(model(torch.ones(2, 8)).sum().item(), abs=1e-4), "False")


def test_the_best_target_that_fits_is_taken(layers, monkeypatch):
    model, path = layers
    for name in INSTRUCTION_SETS:
        monkeypatch.setenv("FUSEE_CPU", name)
        assert fusee.load(path, target="cpu").target == name
        agree(model, fusee.load(path), torch.randn(70, 8))
    agree(model, fusee.load(path, target="opencl"), torch.randn(70, 8))
    with pytest.raises(RuntimeError, match="no code for 'sm_90', only for"):
        fusee.load(path, target="sm_90")


def test_a_processor_that_no_target_fits_is_told_so(tmp_path):
    other = "x86" if platform.machine() == "aarch64" else "NEON"
    with pytest.raises(RuntimeError, match="but this processor runs .* Build it again with --target"):
        shipped(tmp_path, torch.nn.ReLU(), (torch.randn(3),), target=other)


def test_cuda_is_compiled_without_a_gpu_and_passed_over_where_there_is_none(tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 32), nn.Softmax(-1)), torch.randn(3, 8)
    loaded = shipped(tmp_path, model, (x,), None, ROWS, target="sm_80,sm_90,native")
    assert [target["kernels"] > 0 for target in inspected(tmp_path / "model.fusee")["targets"]] == [True] * 3
    assert loaded.target.startswith("sm_") == torch.cuda.is_available()
    agree(model, loaded, torch.randn(9, 8))


def test_state_lasts_on_a_gpu(tmp_path):
    model = Running()
    loaded = shipped(tmp_path, model, (torch.randn(5, 3), torch.zeros(2, 3)), target="opencl")
    for _ in range(5):
        agree(model, loaded, torch.randn(5, 3), torch.randn(2, 3))


def test_threads_share_a_model(layers):
    model, path = layers
    loaded = fusee.load(path, threads=2)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda rows: agree(model, loaded, torch.randn(rows, 8)), range(1, 100)))


@pytest.mark.parametrize("share", [False, True])
def test_a_loaded_model_outlives_the_replacing_of_its_file(tmp_path, share):
    first, second, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(2, 4)
    shipped(tmp_path, first, (x,))
    old, new = fusee.load(tmp_path / "model.fusee", share=share), shipped(tmp_path, second, (x,))
    agree(first, old, x)
    agree(second, new, x)


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_writing_over_a_loaded_file_changes_nothing(tmp_path, target):
    path, x = shutil.copyfile(FORMATS / "version-1.fusee", tmp_path / "live.fusee"), torch.randn(2, 4)
    loaded = fusee.load(path, target=target)
    for contents in (bytes(path.stat().st_size), b""):
        path.write_bytes(contents)
        loaded.reset()
        assert_same(loaded(x)["y"], x @ torch.arange(12.0).view(4, 3) + 11)


def test_only_a_shared_model_holds_on_to_its_file(layers, tmp_path):
    path = shutil.copyfile(layers[1], tmp_path / "held.fusee")
    for share in (False, True):
        loaded = fusee.load(path, share=share)
        agree(layers[0], loaded, torch.randn(5, 8))
        assert (str(path) in pathlib.Path("/proc/self/maps").read_text()) == share
        assert path not in [link.resolve() for link in pathlib.Path("/proc/self/fd").iterdir()]
    with pytest.raises(ValueError, match="'share' must be True or False"):
        fusee.load(path, share="no")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Weights of several chunks each, and of sizes that are multiples of nothing."""
    model = nn.Sequential(nn.Linear(1001, 2503), nn.Linear(2503, 1003), nn.Linear(1003, 7)).requires_grad_(False)
    folder = tmp_path_factory.mktemp("large")
    shipped(folder, model, (torch.randn(2, 1001),))
    return model, folder / "model.fusee"


@pytest.mark.parametrize("share", [False, True])
def test_large_weights_are_read_and_checked_whole(large, tmp_path, share):
    model, path = large
    agree(model, fusee.load(path, share=share), torch.randn(2, 1001))
    for position in (100_000, 9_000_000, 19_000_000):
        whole = bytearray(path.read_bytes())
        whole[position] ^= 1
        (tmp_path / "damaged.fusee").write_bytes(whole)
        with pytest.raises(ValueError, match="damaged: the part at byte .* has a wrong checksum"):
            fusee.load(tmp_path / "damaged.fusee", share=share)


@pytest.mark.parametrize("share", [False, True])
def test_a_file_that_is_written_during_the_load_is_refused(large, tmp_path, share):
    model, path = large
    live, x = shutil.copyfile(path, tmp_path / "live.fusee"), torch.randn(2, 1001)
    code = "import shutil, sys, time\nwhile True: shutil.copyfile(*sys.argv[1:]); time.sleep(0.003)"
    deadline, message = time.monotonic() + 60, ""
    with subprocess.Popen([sys.executable, "-c", code, path, live]) as writer, contextlib.ExitStack() as stack:
        stack.callback(writer.kill)
        while "was written while it was being loaded" not in message:
            assert time.monotonic() < deadline
            try:
                loaded = fusee.load(live, share=share)
            except ValueError as error:
                message = str(error)
            else:
                if not share:
                    agree(model, loaded, x)


def test_any_damage_is_noticed_or_harmless(layers, tmp_path):
    model, path = layers
    whole, damaged, x = path.read_bytes(), tmp_path / "damaged.fusee", torch.randn(2, 8)
    refused = 0
    for position in [*range(64), *range(64, len(whole), 211)]:
        damaged.write_bytes(whole[:position])
        with pytest.raises(ValueError, match="damaged|not a .fusee file"):
            fusee.load(damaged)
        damaged.write_bytes(whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :])
        try:
            assert torch.equal(fusee.load(damaged)(x), fusee.load(path)(x))  # Padding, or another target's code.
        except ValueError:
            refused += 1
    assert refused > 80


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_version_1_is_read(target):
    """It was built from `x @ weight + count`, where each call first adds 1 to the buffer, which starts at 10."""
    loaded = fusee.load(FORMATS / "version-1.fusee", target=target)
    weight = torch.arange(12.0).view(4, 3)
    for call, rows in enumerate((1, 2, 7), 1):
        x = torch.randn(rows, 4)
        assert_same(loaded(x)["y"], x @ weight + 10 + call)
    with pytest.raises(ValueError, match="at most 64"):
        loaded(torch.randn(65, 4))


def model_of_version_2(x):
    """It reads a number, checks it, branches and loops."""
    rows = x[x.sum(1) > 0]
    flipped = torch.cond(x.sum() > 0, lambda: x + 1, lambda: -x)
    last, halved = scan(lambda carried, row: (carried / 2 + row, carried / 2), torch.zeros(4), flipped)
    return rows, last, halved, x.select(0, x[0, 0].long().item())


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_version_2_is_read(target):
    loaded = fusee.load(FORMATS / "version-2.fusee", target=target)
    for rows, shift in [(2, 1.0), (7, 0.0), (5, -4.0)]:
        x = torch.randn(rows, 4) + shift
        x[0, 0] = rows - 1
        assert_same(loaded(x), model_of_version_2(x))
    with pytest.raises(ValueError, match="cannot take|assertion"):
        loaded(torch.full((3, 4), 3.0))


@pytest.mark.parametrize("form", ["int8", "int4"])
@pytest.mark.parametrize("target", ["avx2", "avx512vnni", "neondot"])
def test_quantised_files_of_version_1_give_their_answers(form, target):
    """Each has two linear layers. The answers are those of the Fusee that built it."""
    if target not in fusee._native.instruction_sets():
        pytest.skip(f"needs {target}")
    loaded = fusee.load(FORMATS / f"version-1-{form}.fusee", target=target)
    answers = np.load(FORMATS / "version-1-answers.npz")
    # Only AVX2 rounds its activations differently.
    want = torch.from_numpy(answers[f"{form} {'avx2' if target == 'avx2' else 'avx512vnni'}"])
    for rows in (1, 9):
        assert_same(loaded(answers["x"][:rows]), want[:rows])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "sse2"}, "no target 'sse2'. The targets are x86"),
        ({"quantize": "int3"}, "cannot quantize to 'int3'"),
        ({"splitting_ops": ["aten::relu"]}, "no option about pieces"),
        ({"speed": 11}, "no option 'speed'"),
    ],
)
def test_wrong_options_are_named(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        shipped(tmp_path, nn.ReLU(), (torch.randn(3),), **options)
