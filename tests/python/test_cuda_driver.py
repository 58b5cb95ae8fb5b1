"""The CUDA path without a GPU: declarations against NVIDIA's headers, and calls against a mock of the driver."""

import os
import pathlib
import shutil
import subprocess
import sys

import pytest
import torch
from agreement import needs_fusee

MOCK = pathlib.Path(__file__).parent / "mock_cuda"
WHEELS = pathlib.Path(torch.__file__).parents[1] / "nvidia"
HEADERS = [header.parent for name in ("cuda.h", "nvrtc.h") for header in WHEELS.glob(f"*/include/{name}")]

pytestmark = [
    needs_fusee,
    pytest.mark.skipif(not HEADERS or not shutil.which("c++"), reason="needs a C++ compiler and PyTorch's CUDA wheels"),
]


def succeeds(*command, **environment):
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr


def build(*arguments):
    succeeds("c++", "-std=c++20", f"-I{MOCK.parents[2] / 'src'}", *(f"-I{folder}" for folder in HEADERS), *arguments)


def test_declarations_agree_with_the_headers():
    build("-fsyntax-only", MOCK / "declarations.cpp")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is there")
def test_calls_of_the_driver(tmp_path):
    library = tmp_path / "libcuda.so.1"
    build("-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", MOCK / "driver.cpp", "-o", library)
    # Fusee takes the first library of that name, and PyTorch finds in the real one what the mock lacks.
    real, blas = next(WHEELS.glob("*/lib/libcublasLt.so.*")), tmp_path / "cublaslt.so"
    build("-shared", "-fPIC", f"-Wl,-soname,{real.name},--default-symver", MOCK / "cublaslt.cpp", "-o", blas)
    mocks = {"MOCK_CUDA": str(library), "MOCK_CUBLASLT": str(blas), "LD_PRELOAD": f"{blas}:{real}"}
    succeeds(sys.executable, "-m", "pytest", "-q", "--noconftest", *MOCK.glob("*scenarios.py"), **mocks)
