"""Seeded operands in two sizes and two layouts."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Operands:
    is_large: bool

    def pick(self, small: T, large: T) -> T:
        return large if self.is_large else small

    @property
    def rows(self) -> int:
        return self.pick(16, 1024)

    @property
    def columns(self) -> int:
        return self.pick(96, 768)

    @property
    def length(self) -> int:
        return self.pick(1000, 200_000)

    @property
    def channels(self) -> int:
        return self.pick(8, 64)

    def matrix(self) -> Tensor:
        return torch.randn(self.rows, self.columns)

    def fractions(self) -> Tensor:
        return torch.rand(self.rows, self.columns) * 0.98 + 0.01

    def integers(self, below: int = 1000) -> Tensor:
        return torch.randint(below, (self.rows, self.columns))

    def mask(self) -> Tensor:
        return self.matrix() > 0

    def row(self) -> Tensor:
        return torch.randn(self.columns)

    def vector(self) -> Tensor:
        return torch.randn(self.length)

    def ids(self, below: int, count: int | None = None) -> Tensor:
        return torch.randint(below, (count or self.length,))

    def logits(self) -> Tensor:
        return torch.randn(self.pick((2, 1000), (8, 50_257)))

    def signals(self) -> Tensor:
        return torch.randn(self.pick(1, 4), self.channels, self.pick(100, 2000))

    def images(self) -> Tensor:
        return torch.randn(self.pick(1, 4), self.channels, *self.pick((14, 14), (56, 56)))

    def photo(self) -> Tensor:
        return torch.rand(1, 3, *self.pick((30, 40), (480, 640)))

    def volumes(self) -> Tensor:
        return torch.randn(1, self.channels // 2, *self.pick((4, 8, 8), (16, 32, 32)))

    def per_channel(self) -> Tensor:
        return torch.rand(self.channels) + 0.5

    def filters(self, *kernel: int, groups: int = 1) -> Tensor:
        return torch.randn(self.channels, self.channels // groups, *kernel) / 8

    def heads(self, tokens: int | None = None) -> Tensor:
        return torch.randn(1, self.pick(2, 12), tokens or self.pick(16, 256), 64)


def strided(x: Tensor) -> Tensor:
    """The same values: a vector at every second place, images channels-last, and the rest transposed with gaps."""
    if x.dim() > 3:
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    if x.dim() == 1:
        return x.repeat_interleave(2)[::2]
    return x.new_empty(*x.shape[:-2], x.shape[-1], x.shape[-2] + 3)[..., : x.shape[-2]].mT.copy_(x)
