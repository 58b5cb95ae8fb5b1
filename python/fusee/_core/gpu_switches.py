"""PyTorch's global switches that change what is compiled for a GPU."""

import torch

# The public names for these take five times as long to read.
_is_deterministic = torch._C._get_deterministic_algorithms
_fp32_precision = torch._C._get_fp32_precision_getter


def gpu_switches() -> tuple[bool, bool]:
    """Whether algorithms must be deterministic, and whether matmuls may use TF32. It is quick enough for every call."""
    # `allow_tf32` and `set_float32_matmul_precision` set this too, but reading them raises once it was set directly.
    return _is_deterministic(), _fp32_precision("cuda", "matmul") == "tf32"
