"""Arithmetic on a trace's sizes as plain data, which the cache can hold."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

_FUNCTIONS = {"math": math, "torch": torch, "max": torch.sym_max, "min": torch.sym_min}


@dataclass(frozen=True)
class Formula:
    """A Python expression in `s`, the list of a call's values: its sizes, its tensors and the weights."""

    text: str

    def of(self, values: Sequence[Any]) -> Any:
        return _function_for(self.text)(values)


# For a number that depends on data.
FROM_DATA = Formula("None")


@functools.lru_cache(maxsize=4096)
def _function_for(text: str) -> Callable[[Sequence[Any]], Any]:
    return eval(f"lambda s: {text}", dict(_FUNCTIONS))
