"""The table of engines: how each one is set up. It imports none of them."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Engine:
    runtime: Literal["torch", "fusee", "onnxruntime", "openvino"] = "torch"
    #: Arguments of `torch.compile`; None runs the model as it is.
    compile: dict[str, Any] | None = None
    #: Options of `fusee.compile`, which then takes its place.
    fusee_options: dict[str, Any] | None = None
    #: Engines are compared within one precision.
    precision: Literal["f32", "bf16", "int8"] = "f32"
    #: What `bench.prepare` must have made for it.
    product: str | None = None
    #: The engine whose first call is Dynamo's own share of this one's.
    baseline: str | None = None
    environment: dict[str, str] = field(default_factory=dict)


_FUSEE = {"backend": "fusee", "options": {"fallback": False}}
_NO_COMPILER = {"PATH": "/nonexistent", "CC": "", "CXX": ""}
# Dynamo reads this too, to hand the weights over as constants: an Inductor option would come too late.
_FREEZING = {"TORCHINDUCTOR_FREEZING": "1"}
_INDUCTOR_MAX = {"backend": "inductor", "mode": "max-autotune"}


def _frozen(precision: Literal["f32", "bf16", "int8"] = "f32", mode: str = "max-autotune") -> Engine:
    options = {"fallback": False, "freeze": True, "mode": mode, "quantize": None if precision == "f32" else precision}
    return Engine(fusee_options=options, precision=precision, environment=_NO_COMPILER)


ENGINES = {
    "fusee-tuned": _frozen(),
    "fusee-frozen": _frozen(mode="default"),
    "fusee": Engine(compile=_FUSEE, baseline="dynamo", environment=_NO_COMPILER),
    "fusee-dynamic": Engine(compile=_FUSEE | {"dynamic": True}, baseline="dynamo-dynamic", environment=_NO_COMPILER),
    "fusee-file": Engine(runtime="fusee", product="pt2"),
    "eager": Engine(),
    "inductor": Engine(compile={"backend": "inductor"}, baseline="dynamo"),
    "inductor-max": Engine(compile=_INDUCTOR_MAX, baseline="dynamo", environment=_FREEZING),
    "onnxruntime": Engine(runtime="onnxruntime", product="onnxruntime"),
    "openvino": Engine(runtime="openvino", product="openvino"),
    "fusee-bf16": _frozen("bf16"),
    "inductor-bf16": Engine(compile={"backend": "inductor"}, precision="bf16", environment=_FREEZING),
    "openvino-bf16": Engine(runtime="openvino", precision="bf16", product="openvino"),
    "fusee-int8": _frozen("int8"),
    "onnxruntime-int8": Engine(runtime="onnxruntime", precision="int8", product="onnxruntime-int8"),
    "openvino-int8": Engine(runtime="openvino", precision="int8", product="openvino-int8"),
    "dynamo": Engine(compile={"backend": "eager"}),
    "dynamo-dynamic": Engine(compile={"backend": "eager", "dynamic": True}),
}

#: For each precision, the engines that run unless others are named.
OWN = {"f32": ["fusee-tuned", "fusee-frozen", "fusee"], "bf16": ["fusee-bf16"], "int8": ["fusee-int8"]}
PEERS = {
    "f32": ["eager", "inductor", "inductor-max", "onnxruntime", "openvino"],
    "bf16": ["inductor-bf16", "openvino-bf16"],
    "int8": ["onnxruntime-int8", "openvino-int8"],
}
WIDE_PEERS = ["eager", "inductor"]

# Spelled out because importing bench.workloads would load PyTorch in the driver too, which takes seconds.
WORKLOADS = ["minilm-1x16", "minilm-8x128", "bert-1x128", "resnet50-1", "vit-base-1", "smollm2-1x128"]
#: These have no part in the geometric mean.
WIDE_WORKLOADS = [
    "t5-small-1x128",
    "whisper-tiny-encoder",
    "mobilenetv2-1",
    "convnext-tiny-1",
    "unet-cifar-1",
]
