"""Tells the user what will not be compiled, or refuses it."""

import warnings

from fusee import _native
from fusee._core.listener import listener
from fusee._core.options import Options


class NeedsGradients(_native.Unsupported):
    def __init__(self) -> None:
        super().__init__("it needs gradients, and Fusee compiles only inference: call the model under torch.no_grad()")


def fall_back(problem: str, options: Options, where: str = "in PyTorch") -> None:
    if not options.fallback:
        raise RuntimeError(f"fusee: {problem}. With the option 'fallback' on, it would run {where}.") from None
    if listening := listener.get():
        return listening.fell_back(problem)
    warnings.warn(f"fusee: {problem}. It runs {where} instead.", UserWarning, stacklevel=1)
