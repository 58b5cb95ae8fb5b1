"""`mode="max-autotune"`: how the native tuner starts its worker, and shows its progress."""

from __future__ import annotations

import os
import sys
import warnings
from pathlib import Path

import torch

from fusee import _native
from fusee._core.options import Options

# The worker needs only the native module, and starts a hundred times as fast without PyTorch.
_WORKER = """
import ctypes, importlib.util, sys
for library in sys.argv[2:]:
    ctypes.CDLL(library)
spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
native.serve_trials()
"""


def _libraries_that_pytorch_found() -> set[bytes]:
    mapped = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_bytes().splitlines())
    return {path for path in mapped if b"/libcublasLt.so" in path}


def _show(line: str) -> None:
    print(f"fusee: {line}", file=sys.stderr, flush=True)


def tuning_settings(options: Options, device: _native.Device | None) -> _native.TuningSettings:
    python = [os.fsencode(word) for word in (sys.executable, "-I", "-S", "-c", _WORKER, _native.__file__)]
    libraries = _libraries_that_pytorch_found() if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
    return _native.TuningSettings(options.tuning_seconds, [*python, *libraries], torch.get_num_threads(), device, _show)


def tune(
    graph: _native.FinishedGraph,
    compiling: _native.CompileOptions,
    settings: _native.TuningSettings,
) -> None:
    """Gives `compiling` the schedules that it finds."""
    try:
        _native.tune(graph, compiling, settings)
    except _native.NoWorker as error:
        warnings.warn(str(error), UserWarning, stacklevel=1)
