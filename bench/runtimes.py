"""Loads a workload into PyTorch, Fusee, ONNX Runtime or OpenVINO. Each process imports only its own runtime."""

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench.engines import Engine
from bench.files import WorkloadFiles

Call = Callable[[], Sequence[Any]]
#: The part of loading that counts towards the first call.
Compile = Callable[[], Call]


def disable_telemetry() -> None:
    """Both exported runtimes report their use over the network unless this is called before their import."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then uses a stub.


def load(files: WorkloadFiles, engine: Engine, threads: int) -> Compile:
    disable_telemetry()
    loaders = {"torch": _load_torch, "fusee": _load_fusee, "onnxruntime": _load_onnxruntime, "openvino": _load_openvino}
    return loaders[engine.runtime](files, engine, threads)


def _load_torch(files: WorkloadFiles, engine: Engine, threads: int) -> Compile:
    import torch
    import torch._dynamo

    import fusee
    from bench.workloads import build

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    # Autocast is PyTorch's own way to bf16.
    torch.set_autocast_enabled("cpu", engine.precision == "bf16" and engine.fusee_options is None)
    model, inputs = build(files.name)

    def compile() -> Call:
        if engine.fusee_options is not None:
            run = fusee.compile(model, dict.fromkeys(inputs, ()), **engine.fusee_options)
        else:
            run = model if engine.compile is None else torch.compile(model, **engine.compile)
        return lambda: run(**inputs).to_tuple()

    return compile


def _load_fusee(files: WorkloadFiles, engine: Engine, threads: int) -> Compile:
    import fusee

    inputs = list(np.load(files.inputs).values())

    def compile() -> Call:
        model = fusee.load(files.shipped, threads=threads)
        return lambda: model(*inputs)

    return compile


def onnxruntime_session(folder: Path, threads: int) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "1")
    return ort.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])


def _load_onnxruntime(files: WorkloadFiles, engine: Engine, threads: int) -> Compile:
    importlib.import_module("onnxruntime")
    inputs = dict(np.load(files.inputs))

    def compile() -> Call:
        session = onnxruntime_session(files.folder / str(engine.product), threads)
        return lambda: session.run(None, inputs)

    return compile


def openvino_model(folder: Path, threads: int, precision: str = "f32", streams: int = 1) -> Any:
    import openvino as ov

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        # Left alone, it computes in bf16 or fp16 where the processor can.
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": streams,
        # The driver has already chosen the processors: use all of them.
        "ENABLE_HYPER_THREADING": True,
    }
    return ov.Core().compile_model(folder / "model.xml", "CPU", settings)


def _load_openvino(files: WorkloadFiles, engine: Engine, threads: int) -> Compile:
    importlib.import_module("openvino")
    inputs = list(np.load(files.inputs).values())

    def compile() -> Call:
        request = openvino_model(files.folder / str(engine.product), threads, engine.precision).create_infer_request()
        return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()

    return compile
