"""The table of engines: how each one is set up. It imports none of them."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Engine:
    runtime: Literal["torch", "fusee", "onnxruntime", "openvino"] = "torch"
    #: Arguments of `torch.compile`; None runs the model as it is.
    compile: dict[str, Any] | None = None
    #: The engine whose first call is Dynamo's own share of this one's.
    baseline: str | None = None
    environment: dict[str, str] = field(default_factory=dict)


_FUSEE = {"backend": "fusee", "options": {"fallback": False}}
_NO_COMPILER = {"PATH": "/nonexistent", "CC": "", "CXX": ""}

ENGINES = {
    "fusee": Engine(compile=_FUSEE, baseline="dynamo", environment=_NO_COMPILER),
    "fusee-dynamic": Engine(compile=_FUSEE | {"dynamic": True}, baseline="dynamo-dynamic", environment=_NO_COMPILER),
    "fusee-file": Engine(runtime="fusee"),
    "eager": Engine(),
    "inductor": Engine(compile={"backend": "inductor"}, baseline="dynamo"),
    "inductor-max": Engine(
        compile={"backend": "inductor", "mode": "max-autotune"},
        baseline="dynamo",
        # Dynamo reads this too, to hand the weights over as constants: an Inductor option would come too late.
        environment={"TORCHINDUCTOR_FREEZING": "1"},
    ),
    "onnxruntime": Engine(runtime="onnxruntime"),
    "openvino": Engine(runtime="openvino"),
    "dynamo": Engine(compile={"backend": "eager"}),
    "dynamo-dynamic": Engine(compile={"backend": "eager", "dynamic": True}),
}

DEFAULT_PEERS = ["eager", "inductor", "inductor-max", "onnxruntime", "openvino"]
WIDE_PEERS = ["eager", "inductor"]
#: The peers that run an exported model. The faster of them is the one to beat.
EXPORTED = [name for name, engine in ENGINES.items() if engine.runtime not in ("torch", "fusee")]

# Spelled out because importing bench.workloads would load PyTorch in the driver too, which takes seconds.
WORKLOADS = ["minilm-1x16", "minilm-8x128", "bert-1x128", "resnet50-1", "vit-base-1", "smollm2-1x128"]
#: These have no part in the geometric mean.
WIDE_WORKLOADS = [
    "t5-small-1x128",
    "whisper-tiny-encoder",
    "mobilenetv2-1",
    "convnext-tiny-1",
    "unet-cifar-1",
    "bert-bf16-1x128",
]
