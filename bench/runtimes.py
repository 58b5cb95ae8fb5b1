"""Loads a workload into PyTorch, Fusee, ONNX Runtime or OpenVINO. Each process imports only its own runtime."""

import os
import sys
from collections.abc import Callable, Sequence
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
    if engine.runtime == "torch":
        return _load_torch(files, engine.compile, threads)
    loaders = {"fusee": _load_fusee, "onnxruntime": _load_onnxruntime, "openvino": _load_openvino}
    return loaders[engine.runtime](files, threads)


def _load_torch(files: WorkloadFiles, compile_arguments: dict[str, Any] | None, threads: int) -> Compile:
    import torch
    import torch._dynamo

    from bench.workloads import build

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    model, inputs = build(files.name)

    def compile() -> Call:
        run = model if compile_arguments is None else torch.compile(model, **compile_arguments)
        return lambda: run(**inputs).to_tuple()

    return compile


def _load_fusee(files: WorkloadFiles, threads: int) -> Compile:
    import fusee

    inputs = list(np.load(files.inputs).values())

    def compile() -> Call:
        model = fusee.load(files.shipped, threads=threads)
        return lambda: model(*inputs)

    return compile


def _load_onnxruntime(files: WorkloadFiles, threads: int) -> Compile:
    import onnxruntime as ort

    inputs = dict(np.load(files.inputs))
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "1")

    def compile() -> Call:
        path = files.folder / "onnxruntime" / "model.onnx"
        session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return lambda: session.run(None, inputs)

    return compile


def _load_openvino(files: WorkloadFiles, threads: int) -> Compile:
    import openvino as ov

    inputs = list(np.load(files.inputs).values())
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        # Left alone, it computes in bf16 or fp16 where the processor can.
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": 1,
        # The driver has already chosen the processors: use all of them.
        "ENABLE_HYPER_THREADING": True,
    }

    def compile() -> Call:
        model = ov.Core().compile_model(files.folder / "openvino" / "model.xml", "CPU", settings)
        request = model.create_infer_request()
        return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()

    return compile
