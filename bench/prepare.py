"""Makes a workload's products: eager's answers, and the model in the form that each exported runtime reads."""

import functools
import json
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from bench import quantize
from bench.answers import TOLERANCE, compare
from bench.engines import Engine
from bench.files import WorkloadFiles
from bench.runtimes import arrays, disable_telemetry, load
from bench.workloads import Inputs, tensors_in


class Positional(torch.nn.Module):
    """The model with tensors in and out, as exporters want it. Every output stays, so that all do the same work."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tensors_in(self.model(**dict(zip(self.names, inputs, strict=True))))


def count_flops(model: torch.nn.Module, inputs: Inputs) -> int:
    """Matmuls, convolutions and attention, whose masked scores count too."""
    # The counter knows neither the CPU's fused attention nor oneDNN's recurrent layers, so have those spelled out.
    is_recurrent = any(isinstance(layer, torch.nn.RNNBase) for layer in model.modules())
    onednn = torch.backends.mkldnn.flags(enabled=not is_recurrent, allow_tf32=None)
    with torch.no_grad(), onednn, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.requires_grad_(False)(**inputs)
    return counter.get_total_flops()


def count_weight_bytes(model: torch.nn.Module) -> int:
    """Embedding tables are left out, as a call reads only a few rows, unless a matmul shares them."""
    layers = [layer for layer in model.modules() if not isinstance(layer, torch.nn.Embedding)]
    return sum(weight.nbytes for weight in {weight for layer in layers for weight in layer.parameters(recurse=False)})


class Preparer:
    """Writes one workload's products, which share a single `torch.export`."""

    def __init__(self, files: WorkloadFiles, model: torch.nn.Module, inputs: Inputs) -> None:
        disable_telemetry()
        torch.set_grad_enabled(False)
        self._files = files
        self._model = Positional(model, list(inputs)).eval()
        self._inputs = inputs
        self._examples = tuple(inputs.values())
        self._exported = functools.cache(self._export)

    def write(self, product: str) -> None:
        """Tries the runtime's routes, best first, and keeps the first model that gives eager's answers."""
        runtime, _, variant = product.partition("-")
        routes: dict[str, list[Callable[[Path, str], None]]] = {
            "reference": [self._reference],
            "pt2": [self._pt2],
            "onnxruntime": [self._fused_onnx, self._plain_onnx],
            "openvino": [self._exported_openvino, self._openvino_from_onnx],
        }
        if variant == "int8":
            routes[runtime] = [self._quantized]
        for route in routes[runtime]:
            # Renamed when complete, so that an interrupted run leaves nothing that passes for a model.
            with tempfile.TemporaryDirectory(dir=self._files.folder) as scratch:
                folder = Path(scratch) / product
                folder.mkdir()
                try:
                    route(folder, variant)
                    if runtime in ("onnxruntime", "openvino") and variant != "int8":
                        self._verify(runtime, folder)
                except Exception:
                    if route == routes[runtime][-1]:
                        raise
                    traceback.print_exc()
                    continue
                (folder / "route").write_text(route.__name__.strip("_"))
                folder.rename(self._files.folder / product)
                return

    def _verify(self, runtime: Any, folder: Path) -> None:
        engine = Engine(runtime=runtime, product=str(folder))
        call = load(self._files, engine, threads=1)()
        difference = compare(arrays(call(), engine), self._files.outputs).difference
        if not difference <= TOLERANCE:
            raise ValueError(f"{runtime} differs from eager by {difference:.1e} of the largest value")

    def _reference(self, folder: Path, variant: str) -> None:
        outputs = self._model(*self._examples)
        if not outputs or not all(output.isfinite().all() for output in outputs):
            raise ValueError("eager gives no finite answer with these weights")
        np.savez(folder / "inputs.npz", allow_pickle=False, **{name: x.numpy() for name, x in self._inputs.items()})
        np.savez(folder / "outputs.npz", *(output.contiguous().numpy() for output in outputs))
        cost = {"flops": count_flops(self._model.model, self._inputs), "weight_bytes": count_weight_bytes(self._model)}
        (folder / "cost.json").write_text(json.dumps(cost))

    def _export(self, is_dynamic: bool) -> torch.export.ExportedProgram:
        """With fixed shapes, which favours the peers, unless it is for any number of tokens."""
        length = {1: torch.export.Dim("length", min=2, max=512)}
        dynamic_shapes = {"inputs": (length,) * len(self._examples)} if is_dynamic else None
        return torch.export.export(self._model, self._examples, dynamic_shapes=dynamic_shapes)

    def _pt2(self, folder: Path, variant: str) -> None:
        torch.export.save(self._exported(variant == "dynamic"), folder / "model.pt2")

    def _onnx_program(self, variant: str) -> Any:
        exported = self._exported(variant == "dynamic")
        return torch.onnx.export(exported, input_names=list(self._inputs), opset_version=20, verbose=False)

    def _fused_onnx(self, folder: Path, variant: str) -> None:
        """ONNX Runtime does not find attention in this exporter's graphs by itself; this puts in its operators."""
        from onnxscript.rewriter.ort_fusions import optimize_for_ort

        program = self._onnx_program(variant)
        program.model, fusions = optimize_for_ort(program.model)
        print(fusions)
        program.save(folder / "model.onnx", external_data=True)

    def _plain_onnx(self, folder: Path, variant: str) -> None:
        self._onnx_program(variant).save(folder / "model.onnx", external_data=True)

    def _exported_openvino(self, folder: Path, variant: str) -> None:
        """Straight from PyTorch, not by way of ONNX: attention then stays one operator."""
        self._save_openvino(folder, variant, self._exported(variant == "dynamic"))

    def _openvino_from_onnx(self, folder: Path, variant: str) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            self._onnx_program(variant).save(Path(scratch, "model.onnx"), external_data=True)
            self._save_openvino(folder, variant, Path(scratch, "model.onnx"))

    def _save_openvino(self, folder: Path, variant: str, source: Any) -> None:
        import openvino as ov

        shapes = [[1, -1] if variant == "dynamic" else list(example.shape) for example in self._examples]
        converted = ov.convert_model(source, input=shapes)
        ov.save_model(converted, folder / "model.xml", compress_to_fp16=False)

    def _quantized(self, folder: Path, variant: str) -> None:
        """From the runtime's fp32 model, which has been checked against eager."""
        runtime = folder.name.removesuffix(f"-{variant}")
        if not (source := self._files.folder / runtime).exists():
            self.write(runtime)
        quantizer = quantize.for_openvino if runtime == "openvino" else quantize.for_onnxruntime
        quantizer(source, folder, quantize.calibration_feeds(dict(np.load(self._files.inputs))))
