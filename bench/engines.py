"""The table of engines: how each one is set up. It imports none of them."""

from dataclasses import dataclass, field
from typing import Any, Literal

Precision = Literal["f32", "bf16", "int8"]


@dataclass(frozen=True)
class Engine:
    runtime: Literal["torch", "fusee", "fusee-c", "onnxruntime", "openvino"] = "torch"
    #: Arguments of `torch.compile`; None runs the model as it is.
    compile: dict[str, Any] | None = None
    #: Options of `fusee.compile`, which then takes its place.
    fusee_options: dict[str, Any] | None = None
    #: Tells `fusee.compile` that no size varies. By default the batch may.
    fixed_sizes: bool = False
    #: Sets Inductor's `freezing`.
    inductor_freezing: bool = False
    #: Flags of `fusee build`, for an engine that runs a file.
    build_flags: tuple[str, ...] | None = None
    #: Engines are compared within one precision.
    precision: Precision = "f32"
    #: OpenVINO's type for all that is not quantised. Left alone, it takes bf16 or fp16 where the processor has them.
    float_type: Literal["f32", "bf16"] = "f32"
    #: What `bench.prepare` must have made for it.
    product: str | None = None
    #: The engine whose first call is Dynamo's own share of this one's.
    baseline: str | None = None
    environment: dict[str, str] = field(default_factory=dict)


_NO_COMPILER = {"PATH": "/nonexistent", "CC": "", "CXX": ""}


def _fusee_compile(precision: Precision = "f32", fixed_sizes: bool = False, **options: Any) -> Engine:
    options |= {"fallback": False, "quantize": None if precision == "f32" else precision}
    return Engine(fusee_options=options, fixed_sizes=fixed_sizes, precision=precision, environment=_NO_COMPILER)


def _fusee_backend(freeze: bool = False, dynamic: bool | None = None) -> Engine:
    arguments = {"backend": "fusee", "dynamic": dynamic, "options": {"fallback": False, "freeze": freeze}}
    return Engine(compile=arguments, baseline="dynamo-dynamic" if dynamic else "dynamo", environment=_NO_COMPILER)


_TUNED: dict[str, Any] = {"fixed_sizes": True, "freeze": True, "mode": "max-autotune"}
_INDUCTOR = {"backend": "inductor"}

ENGINES = {
    "fusee-frozen": _fusee_compile(freeze=True),
    "fusee-file": Engine(runtime="fusee", product="pt2", build_flags=("--freeze",)),
    "fusee-c": Engine(runtime="fusee-c", product="pt2", build_flags=("--freeze",)),
    "fusee-dynamo": _fusee_backend(freeze=True),
    "fusee-live": _fusee_compile(),
    "fusee-fixed": _fusee_compile(fixed_sizes=True, freeze=True),
    "fusee-tuned": _fusee_compile(**_TUNED),
    "fusee": _fusee_backend(),
    "fusee-dynamic": _fusee_backend(dynamic=True),
    "fusee-file-live": Engine(runtime="fusee", product="pt2", build_flags=()),
    "eager": Engine(),
    "inductor": Engine(compile=_INDUCTOR, baseline="dynamo"),
    "inductor-max": Engine(compile=_INDUCTOR | {"mode": "max-autotune"}, baseline="dynamo", inductor_freezing=True),
    "onnxruntime": Engine(runtime="onnxruntime", product="onnxruntime"),
    "openvino": Engine(runtime="openvino", product="openvino"),
    "fusee-bf16": _fusee_compile("bf16", **_TUNED),
    "inductor-bf16": Engine(compile=_INDUCTOR, precision="bf16", inductor_freezing=True),
    "openvino-bf16": Engine(runtime="openvino", precision="bf16", float_type="bf16", product="openvino"),
    "fusee-int8": _fusee_compile("int8"),
    "fusee-int8-file": Engine(runtime="fusee", precision="int8", product="pt2", build_flags=("--quantize", "int8")),
    "onnxruntime-int8": Engine(runtime="onnxruntime", precision="int8", product="onnxruntime-int8"),
    "openvino-int8": Engine(runtime="openvino", precision="int8", product="openvino-int8"),
    "openvino-int8-bf16": Engine(runtime="openvino", precision="int8", float_type="bf16", product="openvino-int8"),
    "dynamo": Engine(compile={"backend": "eager"}),
    "dynamo-dynamic": Engine(compile={"backend": "eager", "dynamic": True}),
}

#: What Fusee's narrower numbers have to beat.
FULL_PRECISION = "fusee-frozen"
#: For each precision, the engines that run unless others are named.
OWN = {
    "f32": ["fusee-frozen", "fusee-file", "fusee-c", "fusee-dynamo", "fusee-live"],
    "bf16": ["fusee-bf16"],
    "int8": ["fusee-int8", "fusee-int8-file", FULL_PRECISION],
}
PEERS = {
    "f32": ["onnxruntime", "openvino"],
    "bf16": ["inductor-bf16", "openvino-bf16"],
    "int8": ["onnxruntime-int8", "openvino-int8", "openvino-int8-bf16"],
}


def is_fusee(engine: str) -> bool:
    return engine.startswith("fusee")
