"""The entries of PyTorch's OpInfo database, and a seeded choice of each one's samples."""

import copy
import functools
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int64": torch.int64}
# A few entries have tens of thousands of samples, which take long even to make.
_MOST_CONSIDERED = 400
_EXTREMES = (torch.nan, torch.inf, -torch.inf, 0.0, -0.0)


@functools.cache
def _entries() -> dict[str, Any]:
    """Imported late, since that takes seconds and changes PyTorch's global settings."""
    from torch.testing._internal import common_methods_invocations as database

    # Random entries seed themselves in a way that Dynamo cannot trace. The sweep seeds each call instead.
    database.wrapper_set_seed = _call_unseeded
    return {entry.full_name: entry for entry in database.op_db}


def _call_unseeded(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


@dataclass(frozen=True)
class Sample:
    number: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copy(self) -> "Sample":
        """With the same strides, offsets and sharing."""
        arguments = self.args, self.kwargs
        # PyTorch cannot deep-copy every sparse layout.
        if any(isinstance(leaf, torch.Tensor) and leaf.layout != torch.strided for leaf in tree_leaves(arguments)):
            return Sample(self.number, *tree_map_only(torch.Tensor, torch.clone, arguments))
        return Sample(self.number, *copy.deepcopy(arguments))

    def with_extremes(self, chance: random.Random) -> "Sample":
        """A few elements of one of its tensors in floating point become NaN, infinite, or zero of either sign."""
        own = self.copy()
        tensors = [leaf for leaf in tree_leaves((own.args, own.kwargs)) if isinstance(leaf, torch.Tensor)]
        if tensors := [x for x in tensors if x.is_floating_point() and x.layout == torch.strided and x.numel()]:
            chosen = chance.choice(tensors)
            for _ in range(min(1 + chosen.numel() // 8, 4)):
                chosen[tuple(map(chance.randrange, chosen.shape))] = chance.choice(_EXTREMES)
        return own

    def in_double(self) -> "Sample":
        def widened(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return torch.float64 if value.is_floating_point else value
            return value.double() if value.is_floating_point() else value

        own = self.copy()
        return Sample(self.number, *tree_map_only((torch.Tensor, torch.dtype), widened, (own.args, own.kwargs)))


@dataclass(frozen=True)
class Case:
    """One entry in one dtype."""

    name: str
    dtype: str

    @property
    def function(self) -> Callable[..., Any]:
        return _entries()[self.name].op

    @property
    def is_pointwise(self) -> bool:
        return type(_entries()[self.name]).__name__ in ("UnaryUfuncInfo", "BinaryUfuncInfo")

    def samples(self, most: int, seed: int, extremes: bool = False) -> list[Sample]:
        torch.manual_seed(seed)
        made = _entries()[self.name].sample_inputs("cpu", DTYPES[self.dtype], set_seed=False)
        every = [
            Sample(number, (sample.input, *sample.args), dict(sample.kwargs))
            for number, sample in enumerate(itertools.islice(made, _MOST_CONSIDERED))
        ]
        # Each dtype gets another choice, so that together they see more.
        chance = random.Random(f"{self} {seed}")
        chosen = sorted(chance.sample(every, min(most, len(every))), key=lambda sample: sample.number)
        return [sample.with_extremes(chance) for sample in chosen] if extremes else chosen


def all_cases() -> list[Case]:
    """Those that PyTorch says it has on the CPU."""
    return [
        Case(name, label)
        for label, dtype in DTYPES.items()
        for name, entry in sorted(_entries().items())
        if dtype in entry.supported_dtypes("cpu")
    ]
