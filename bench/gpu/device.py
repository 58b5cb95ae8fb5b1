"""What both kinds of process need of the device: its description, its clock, and the measure of an error."""

import json
import time
from collections.abc import Callable

import torch

from bench.gpu.settings import Settings

#: fp32 sums in another order than eager's may be several times further off, and still be as good as fp32 allows.
ROUNDING_NOISE = 1e-5


def set_up(settings_text: str) -> Settings:
    settings = Settings(**json.loads(settings_text))
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no CUDA device here. --device chooses another kind.")
    torch.set_grad_enabled(False)
    # Otherwise the fp32 convolutions that serve as the reference would have 10 bits.
    torch.backends.cudnn.allow_tf32 = False
    return settings


def describe(settings: Settings) -> dict[str, str]:
    name = torch.cuda.get_device_name() if settings.device == "cuda" else settings.device
    return {"device": name, "torch": torch.__version__, "dtype": settings.dtype}


def synchronizer(settings: Settings) -> Callable[[], None]:
    return torch.cuda.synchronize if settings.device == "cuda" else lambda: None


def nominal_bytes_per_second() -> float:
    card = torch.cuda.get_device_properties()
    return card.memory_clock_rate * 1e3 * 2 * card.memory_bus_width / 8


def device_seconds(call: Callable[[], object], count: int, settings: Settings) -> float:
    """The device's time per call. It is kept waiting until all calls are queued, so that Python's time is left out."""
    if settings.device != "cuda":
        start_time = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start_time) / count
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(400_000 * (count + 2))  # Cycles: about 0.2 ms for each call.
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e-3 / count


def error_of(actual: torch.Tensor, reference: torch.Tensor) -> float:
    """The norm of the difference, as a share of the reference's."""
    if actual.shape != reference.shape:
        raise ValueError(f"got sizes {tuple(actual.shape)}; eager gives {tuple(reference.shape)}")
    return float((actual.to(reference.dtype) - reference).norm() / reference.norm())


def is_accurate(error: float, eager_error: float) -> bool:
    return error <= max(2 * eager_error, ROUNDING_NOISE)


def widened(x: torch.Tensor) -> torch.Tensor:
    """In the precision of the reference."""
    if not x.is_floating_point():
        return x
    return x.double() if x.dtype == torch.float32 else x.float()
