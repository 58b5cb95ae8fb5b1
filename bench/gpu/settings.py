"""What the driver and its processes agree on. It does not import PyTorch."""

from dataclasses import dataclass
from typing import Any

ENGINES = ["fusee", "fusee-no-capture", "inductor", "eager"]
DEFAULT_ENGINES = ["fusee", "inductor", "eager"]
KERNEL_PARTS = ["bandwidth", "matmul", "attention", "offsets"]


@dataclass(frozen=True)
class Settings:
    device: str
    dtype: str
    small: bool

    @property
    def torch_device(self) -> str:
        return "cuda" if self.device == "cuda" else "cpu"

    def compile_arguments(self, engine: str) -> dict[str, Any]:
        if engine == "inductor":
            return {"backend": "inductor", "mode": "reduce-overhead"}
        mode = "reduce-overhead" if engine == "fusee" else "default"
        options = {"fallback": False, "mode": mode} | ({"device": "opencl"} if self.device == "opencl" else {})
        return {"backend": "fusee", "options": options}
