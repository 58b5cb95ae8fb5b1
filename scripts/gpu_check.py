"""Unpacks or builds Fusee, then tests and times it on an NVIDIA GPU. It installs and downloads nothing."""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from importlib.util import find_spec

import gpu_site

START = time.monotonic()
#: What the tests leave for the benchmark, and what a step gets to wind up in once it is interrupted.
BENCHMARK_SECONDS = 200
GRACE_SECONDS = 10

FIRST_CALL = """
import torch
from fusee import _native

print("PyTorch", torch.__version__, "on", _native.open_device("cuda", 0).name)
x = torch.randn(1000, device="cuda")
run = torch.compile(lambda x: x * 2 + 1, backend="fusee", options={"fallback": False})
torch.testing.assert_close(run(x), x * 2 + 1)
"""


def say(text: str) -> None:
    print(f"==> [{time.monotonic() - START:3.0f} s] {text}", flush=True)


def run(title: str, arguments: list[str], deadline: float, **variables: str) -> bool:
    """Runs Python with Fusee on its path, until `deadline` seconds after the start at most."""
    say(title)
    path = os.pathsep.join(filter(None, [str(gpu_site.SITE), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"} | variables
    environment["PATH"] = os.pathsep.join([str(gpu_site.SITE / "bin"), os.environ["PATH"]])
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=gpu_site.CHECKOUT, env=environment, start_new_session=True
    )
    try:
        return process.wait(max(deadline - GRACE_SECONDS - (time.monotonic() - START), 0)) == 0
    except subprocess.TimeoutExpired:
        say(f"{title}: out of time")
        return False
    finally:
        if process.poll() is None:
            # Interrupted, pytest and the benchmark still report what they have.
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--seconds", type=int, default=590, help="for all of it (default: %(default)s)")
    parser.add_argument("--tests", default="", metavar="ARGS", help="more arguments for pytest")
    parser.add_argument("--bench", default="", metavar="ARGS", help="more arguments for python -m bench.gpu")
    arguments = parser.parse_args()
    for package in ("torch", "transformers", "pytest"):
        gpu_site.package_folder(package)

    if obstacle := gpu_site.unpack():
        say(f"Building without the CPU backend, since {obstacle}")
        gpu_site.build_for_gpus_only()
    else:
        say(f"Unpacked {gpu_site.BUNDLE.name}")
    gpu_site.add_python_files()

    if not run("A first kernel", ["-c", FIRST_CALL], arguments.seconds):
        say("FAILED: Fusee cannot run on CUDA here")
        return 1
    tests = ["-m", "pytest", "-m", "not slow", "-q", "--tb=short", "-p", "no:cacheprovider"]
    if find_spec("xdist"):
        tests += ["-n", os.environ.get("JOBS", "auto"), "--dist", "worksteal"]
    if obstacle:
        tests += ["-k", "not fold_constants"]  # Folding runs kernels on the CPU.
    tests += shlex.split(arguments.tests)
    benchmark = ["-m", "bench.gpu", "--json", "build/gpu-check.json", *shlex.split(arguments.bench)]
    passed = {
        "tests": run("The tests", tests, arguments.seconds - BENCHMARK_SECONDS, DEVICE="cuda", OMP_NUM_THREADS="1"),
        "benchmark": run("The benchmark", benchmark, arguments.seconds),
    }
    say(", ".join(f"{step} {'passed' if is_good else 'FAILED'}" for step, is_good in passed.items()))
    return int(not all(passed.values()))


if __name__ == "__main__":
    sys.exit(main())
