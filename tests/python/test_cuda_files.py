"""Files for CUDA in processes without PyTorch: where NVIDIA's libraries are found, and which target is taken."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import test_cuda_driver
import torch
from agreement import cpu_only
from shipping import COMMAND, assert_same, saved
from test_cuda_driver import MOCK, WHEELS, build
from torch import nn

import fusee

pytestmark = [cpu_only, *test_cuda_driver.pytestmark]
SETTINGS = ("PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "HOME", "LD_LIBRARY_PATH")
# LD_LIBRARY_PATH comes before the wheel.
UNUSABLE_CUBLASLT = {"LD_LIBRARY_PATH": "driver:unusable", "PYTHONPATH": "site"}
OLD_DRIVER = {"MOCK_DRIVER_VERSION": "11080"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has the mock driver, a wheel of the mock cuBLASLt, an unusable cuBLASLt, a copy of the command, and two files."""
    folder = tmp_path_factory.mktemp("cuda [files]")
    name = next(WHEELS.glob("*/lib/libcublasLt.so.*")).name
    wheel = folder / "site" / "nvidia" / "cublas" / "lib"
    for made in (wheel, folder / "driver", folder / "unusable", folder / "bin"):
        made.mkdir(parents=True)
    build("-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", MOCK / "driver.cpp", "-o", folder / "driver/libcuda.so.1")
    build("-shared", "-fPIC", f"-Wl,-soname,{name}", MOCK / "cublaslt.cpp", "-o", wheel / name)
    build("-shared", "-xc++", os.devnull, "-o", folder / "unusable" / name)
    shutil.copy(COMMAND, folder / "bin")
    model, x = nn.Linear(64, 32).requires_grad_(False), torch.randn(16, 64)
    saved(folder / "model.pt2", model, (x,))
    np.savez(folder / "x.npz", x)
    np.save(folder / "want.npy", model(x))
    for kind in ("generated", "cublaslt"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FUSEE_MATMUL", kind)
            fusee.export(model, (x,), None, folder / f"{kind}.fusee", target="sm_90,native")
    return folder


def outcome(folder, *words, **settings):
    inherited = {name: value for name, value in os.environ.items() if name not in SETTINGS}
    environment = inherited | {"LD_LIBRARY_PATH": "driver"} | settings
    return subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, timeout=200)


def copies_loaded(library, folder, *words, **settings):
    done = outcome(folder, *words, LD_DEBUG="files", **settings)
    assert done.returncode == 0
    return [(folder / path).resolve() for path in re.findall(rf"calling init: (.*/lib{library}\.so.*)", done.stderr)]


def run(folder, file, *words, **settings):
    words = ["bin/fusee", "run", file, "-i", "x.npz", "-o", "y.npy", "--json", *words]
    return json.loads(outcome(folder, *words, **settings).stdout)


def test_the_command_finds_nvrtc_in_wheels(folder, tmp_path):
    words, wanted = ["build", "model.pt2", "--target", "sm_90"], [next(WHEELS.glob("*/lib/libnvrtc.so.*")).resolve()]
    assert copies_loaded("nvrtc", folder, COMMAND, *words) == wanted
    site = tmp_path / "lib" / "python3.12" / "site-packages"
    site.mkdir(parents=True)
    (site / "others.pth").write_text(f"# A comment\nimport os\n{WHEELS.parent}\n")
    assert copies_loaded("nvrtc", folder, "bin/fusee", *words, VIRTUAL_ENV=tmp_path) == wanted


def test_cublaslt_is_found_in_wheels(folder):
    assert run(folder, "cublaslt.fusee", PYTHONPATH="site")["target"] == "sm_90"
    assert_same(np.load(folder / "y.npy"), torch.tensor(np.load(folder / "want.npy")))
    code = "import sys; sys.path.insert(0, 'site'); import fusee\n"
    code += "assert fusee.load('cublaslt.fusee').target == 'sm_90' and 'torch' not in sys.modules"
    assert copies_loaded("cublasLt", folder, sys.executable, "-c", code) == [*folder.glob("site/nvidia/*/lib/*")]


def test_a_file_that_does_not_use_cublaslt_does_not_need_it(folder):
    assert run(folder, "generated.fusee", **UNUSABLE_CUBLASLT)["target"] == "sm_90"


@pytest.mark.parametrize(
    ("file", "settings", "reason"),
    [
        ("cublaslt.fusee", UNUSABLE_CUBLASLT, "it has no cublasLt"),
        ("generated.fusee", OLD_DRIVER, "The driver is for CUDA 11.8"),
    ],
)
def test_the_cpu_serves_where_cuda_cannot(folder, file, settings, reason):
    assert not run(folder, file, **settings)["target"].startswith("sm_")
    assert_same(np.load(folder / "y.npy"), torch.tensor(np.load(folder / "want.npy")))
    refusal = run(folder, file, "--target", "cuda", **settings)
    assert refusal["status"] == 4 and reason in refusal["error"]


@pytest.mark.skipif(not list(WHEELS.glob("*/lib/libcublasLt.so.13")), reason="needs the wheels of CUDA 13")
def test_a_cublaslt_that_is_later_than_the_driver_is_not_taken(folder):
    words = ["bin/fusee", "run", "cublaslt.fusee", "-i", "x.npz"]
    loaded = copies_loaded("cublasLt", folder, *words, PYTHONPATH="site", MOCK_DRIVER_VERSION="12040")
    assert not any(".so.13" in path.name for path in loaded)
