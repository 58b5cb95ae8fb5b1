"""PyTorch's global switches that change what is compiled for a GPU."""

from fusee._core.internals import fp32_precision, is_deterministic


def gpu_switches() -> tuple[bool, bool]:
    """Whether algorithms must be deterministic, and whether matmuls may use TF32. It is quick enough for every call."""
    # `allow_tf32` and `set_float32_matmul_precision` set this too, but reading them raises once it was set directly.
    return is_deterministic(), fp32_precision("cuda", "matmul") == "tf32"
