"""Loads a workload into PyTorch, Fusee, ONNX Runtime or OpenVINO. Each process imports only its own runtime."""

import ctypes
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench.engines import Engine
from bench.files import CACHE, WorkloadFiles

C_CALLS = CACHE / "calls.so"

#: It returns the outputs in the runtime's own form; `arrays` converts them, outside the timed part.
Call = Callable[[], Any]
#: The part of loading that counts towards the first call.
Compile = Callable[[], Call]


def disable_telemetry() -> None:
    """Both exported runtimes report their use over the network unless this is called before their import."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then uses a stub.


def load(files: WorkloadFiles, engine: Engine, threads: int) -> Compile:
    disable_telemetry()
    loaders = {
        "torch": _load_torch,
        "fusee": _load_fusee,
        "fusee-c": _load_fusee_in_c,
        "onnxruntime": _load_onnxruntime,
        "openvino": _load_openvino,
    }
    return loaders[engine.runtime](files, engine, threads)


def arrays(outputs: Any, engine: Engine) -> list[np.ndarray]:
    if engine.runtime == "torch":
        import torch

        from bench.workloads import tensors_in

        # NumPy has no bf16.
        return [(x.float() if x.dtype == torch.bfloat16 else x).numpy() for x in tensors_in(outputs)]
    return list(outputs.to_tuple() if engine.runtime == "openvino" else outputs)


def _load_torch(files: WorkloadFiles, engine: Engine, threads: int) -> Compile:
    import torch
    import torch._dynamo
    import torch._inductor.config

    import fusee
    from bench.products import built

    model, inputs = built(files.name)
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    # Autocast is PyTorch's own way to bf16.
    torch.set_autocast_enabled("cpu", engine.precision == "bf16" and engine.fusee_options is None)
    # Dynamo reads this too, to hand the weights over as constants: an Inductor option would come too late.
    torch._inductor.config.freezing = engine.inductor_freezing
    # Otherwise a recurrent layer is a graph break, and eager's time would pass for the compiler's.
    torch._dynamo.config.allow_rnn = True

    def compile() -> Call:
        if engine.fusee_options is not None:
            varying = dict.fromkeys(inputs, ()) if engine.fixed_sizes else None
            run = fusee.compile(model, varying, **engine.fusee_options)
        else:
            run = model if engine.compile is None else torch.compile(model, **engine.compile)
        return lambda: run(**inputs)

    return compile


def _load_fusee(files: WorkloadFiles, engine: Engine, threads: int) -> Compile:
    import fusee

    inputs = list(np.load(files.inputs).values())

    def compile() -> Call:
        model = fusee.load(files.shipped, threads=threads)
        return lambda: model(*inputs)

    return compile


class CallFromC:
    """A file's call through the C interface. `timed_call` reads the clock in C, so Python has no part in its time."""

    def __init__(self, files: WorkloadFiles, threads: int) -> None:
        self._reference = files.outputs
        self._inputs = list(np.load(files.inputs).values())
        self._library = ctypes.CDLL(str(C_CALLS))
        self._library.output.restype = ctypes.c_void_p
        self.timed_call = self._library.timed_call
        self.timed_call.restype = ctypes.c_double
        addresses = (ctypes.c_void_p * len(self._inputs))(*(array.ctypes.data for array in self._inputs))
        self._count = self._library.load(bytes(files.shipped), threads, addresses)

    def __call__(self) -> Any:
        self.timed_call()
        return self._outputs()

    def _outputs(self) -> Iterator[np.ndarray]:
        size = ctypes.c_size_t()
        for index, like in zip(range(self._count), np.load(self._reference).values(), strict=True):
            address = self._library.output(index, ctypes.byref(size))
            yield np.frombuffer(ctypes.string_at(address, size.value), like.dtype).reshape(like.shape)


def _load_fusee_in_c(files: WorkloadFiles, engine: Engine, threads: int) -> Compile:
    return lambda: CallFromC(files, threads)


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
        # An exporter may drop an input that the model does not read.
        feed = {argument.name: inputs[argument.name] for argument in session.get_inputs()}
        return lambda: session.run(None, feed)

    return compile


def openvino_model(folder: Path, threads: int, float_type: str = "f32", streams: int = 1) -> Any:
    import openvino as ov

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": float_type,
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
        request = openvino_model(files.folder / str(engine.product), threads, engine.float_type).create_infer_request()
        return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)

    return compile
