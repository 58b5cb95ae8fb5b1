"""`python -m bench.prepare WORKLOAD PRODUCT` makes eager's answers, or the model for an exported runtime."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from bench.files import WorkloadFiles
from bench.runtimes import disable_telemetry
from bench.workloads import Inputs, build


class Positional(torch.nn.Module):
    """The model with tensors in and out, as exporters want it. Every output stays, so that all do the same work."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.model(**dict(zip(self.names, inputs, strict=True))).to_tuple()


def count_flops(model: torch.nn.Module, inputs: Inputs) -> int:
    """Matmuls, convolutions and attention, whose masked scores count too."""
    # The counter does not know the CPU's fused attention, so have that spelled out.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(**inputs)
    return counter.get_total_flops()


def count_weight_bytes(model: torch.nn.Module) -> int:
    """Embedding tables are left out, as a call reads only a few rows, unless a matmul shares them."""
    layers = [layer for layer in model.modules() if not isinstance(layer, torch.nn.Embedding)]
    return sum(weight.nbytes for weight in {weight for layer in layers for weight in layer.parameters(recurse=False)})


def write_reference(model: torch.nn.Module, inputs: Inputs, folder: Path, variant: str) -> None:
    """The answers of a model in bf16 are those of its weights in fp32, and eager's own error sets the tolerance."""
    np.savez(folder / "inputs.npz", allow_pickle=False, **{name: value.numpy() for name, value in inputs.items()})
    eager = exact = model(**inputs).to_tuple()
    weight_bytes = count_weight_bytes(model)
    if eager[0].dtype != torch.float32:
        exact = model.float()(**inputs).to_tuple()
    np.savez(folder / "outputs.npz", *(output.numpy() for output in exact))
    error = max(((a - b).abs().max() / b.abs().max()).item() for a, b in zip(eager, exact, strict=True))
    cost = {"flops": count_flops(model, inputs), "weight_bytes": weight_bytes, "eager_error": error}
    (folder / "cost.json").write_text(json.dumps(cost))


def export(model: torch.nn.Module, inputs: Inputs, variant: str) -> torch.export.ExportedProgram:
    """With fixed shapes, which favours the peers, unless the variant is for any number of tokens."""
    length = {1: torch.export.Dim("length", min=2, max=512)}
    dynamic_shapes = {"inputs": (length,) * len(inputs)} if variant == "dynamic" else None
    wrapped = Positional(model, list(inputs)).eval()
    return torch.export.export(wrapped, tuple(inputs.values()), dynamic_shapes=dynamic_shapes)


def write_pt2(model: torch.nn.Module, inputs: Inputs, folder: Path, variant: str) -> None:
    torch.export.save(export(model, inputs, variant), folder / "model.pt2")


def write_onnx(model: torch.nn.Module, inputs: Inputs, folder: Path, variant: str) -> None:
    from onnxruntime.quantization import quantize_dynamic
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    exported = export(model, inputs, variant)
    program = torch.onnx.export(exported, input_names=list(inputs), opset_version=20, verbose=False)
    assert program is not None
    # ONNX Runtime does not find attention in this exporter's graphs by itself; this puts in its fused operators.
    program.model, fusions = optimize_for_ort(program.model)
    print(fusions)
    if variant != "int8":
        return program.save(folder / "model.onnx", external_data=True)
    # Its quantised convolutions need calibration, and are slower than fp32 without. 1 is ONNX's number for fp32.
    quantize_dynamic(
        program.model_proto,
        folder / "model.onnx",
        op_types_to_quantize=["MatMul", "Attention"],
        per_channel=True,
        extra_options={"DefaultTensorType": 1},
    )


def write_openvino(model: torch.nn.Module, inputs: Inputs, folder: Path, variant: str) -> None:
    import openvino as ov

    shapes = [[1, -1] if variant == "dynamic" else list(value.shape) for value in inputs.values()]
    # Straight from PyTorch, not by way of ONNX: attention then stays one operator.
    converted = ov.convert_model(export(model, inputs, variant), input=shapes)
    if variant == "int8":
        import nncf

        samples = nncf.Dataset([[value.numpy() for value in inputs.values()]])
        has_attention = any(node.get_type_name() == "ScaledDotProductAttention" for node in converted.get_ops())
        kind = nncf.ModelType.TRANSFORMER if has_attention else None
        converted = nncf.quantize(converted, samples, subset_size=1, model_type=kind)
    ov.save_model(converted, folder / "model.xml", compress_to_fp16=False)


def main(workload: str, product: str) -> None:
    disable_telemetry()
    writers = {"reference": write_reference, "pt2": write_pt2, "onnxruntime": write_onnx, "openvino": write_openvino}
    parent = WorkloadFiles(workload).folder
    # Renamed when complete, so that an interrupted run leaves nothing that passes for a model.
    with tempfile.TemporaryDirectory(dir=parent) as scratch, torch.no_grad():
        folder = Path(scratch) / product
        folder.mkdir()
        runtime, _, variant = product.partition("-")
        writers[runtime](*build(workload), folder, variant)
        folder.rename(parent / product)


if __name__ == "__main__":
    main(*sys.argv[1:])
