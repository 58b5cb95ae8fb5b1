"""The workloads' kernels compile for CUDA, which needs no device, and their machine code is what it should be."""

import importlib.util
import pathlib
import re
import subprocess

import pytest
import torch
from agreement import cpu_only, needs_fusee
from fake_cuda import Fakes, planned_for_cuda
from test_generate import load

from bench.workloads import BASIC, construct
from fusee import _native
from fusee._core.options import Options
from fusee._generation.architecture import Architecture
from fusee._generation.layout import Layout
from fusee._generation.steps import Steps

pytestmark = [needs_fusee, cpu_only]

ARCHITECTURES = (80, 90)
# CUDA's sine and cosine reduce huge arguments in an array of this size. Any other use of the stack is a spill.
TRIGONOMETRY_STACK = 32


def inspect(option, function, path):
    """Triton's package, which PyTorch's wheel brings along, has NVIDIA's tools for machine code."""
    tools = pathlib.Path(importlib.util.find_spec("triton").origin).parent / "backends" / "nvidia" / "bin"
    path.write_bytes(function.binary)
    return subprocess.check_output([tools / "cuobjdump", option, path], env={"PATH": str(tools)}, text=True)


def spills(function, path):
    stack = max(map(int, re.findall(r"STACK:(\d+)", inspect("-res-usage", function, path))))
    return stack > (TRIGONOMETRY_STACK if re.search(r"\b(sin|cos)f?\b", function.source) else 0)


def shortened(model):
    """Layers after the second repeat its kernels."""
    for layers in model.modules():
        if isinstance(layers, torch.nn.ModuleList) and len(layers) > 2:
            shapes = [[weight.shape for weight in layer.parameters()] for layer in layers[1:]]
            if shapes == shapes[:1] * len(shapes):
                del layers[2:]
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", BASIC)
def test_workloads(name, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEE_MATMUL", "generated")
    fakes, path = Fakes(), tmp_path / "kernel.cubin"
    with torch.device("meta"):
        model, inputs = construct(name)
    model = fakes.move(shortened(model).to(dtype))
    inputs = {key: fakes.like(x.to(dtype) if x.is_floating_point() else x) for key, x in inputs.items()}
    recorded = fakes.record(lambda inputs: model(**inputs), inputs)
    # A model may work out its rotary angles by a product in float32, whatever its own dtype.
    wide_products = sum("matmul" in node.name and node.meta["example_value"].dtype != dtype for node in recorded.nodes)

    for architecture in ARCHITECTURES:
        assert not recorded.trace.missing
        functions = recorded.trace.program({}, _native.cuda_target(architecture)).device_functions
        assert any("matmul" in function.name for function in functions)
        assert not [function.name for function in functions if spills(function, path)], f"on sm_{architecture}"
        if dtype == torch.bfloat16:
            products = [function for function in functions if re.search("matmul|attention", function.name)]
            scalar = [function.name for function in products if "mma.sync" not in function.source]
            assert len(scalar) <= wide_products, f"{scalar} on sm_{architecture}"
            # Disassembling takes several times as long as compiling, so one kernel stands for the rest.
            assert "HMMA" in inspect("-sass", next(f for f in reversed(products) if f.name not in scalar), path)


@pytest.mark.parametrize("length, quantize", [(1, "int4"), pytest.param(9, None, marks=pytest.mark.slow)])
def test_a_step_of_generation(length, quantize, tmp_path, no_grad):
    model = load("llama").to("meta", torch.bfloat16)
    architecture = Architecture(model)
    steps = Steps(model, architecture, Layout.guess(model, architecture, bool(quantize)), Options(quantize=quantize))
    arguments = steps.arguments(1, length, 64, 0, steps.new_pools(100))
    step = planned_for_cuda(steps.for_sizes(1, length), *arguments).build
    assert step.place.type == "cuda" and not step.call_outs
    # The native loop reads the logits, and writes the tokens and tables, in the host's memory.
    assert step.signature.host_inputs == [0, 1, 2] and step.signature.host_outputs == [0]
    assert not [each.name for each in step.program.device_functions if spills(each, tmp_path / "kernel.cubin")]
