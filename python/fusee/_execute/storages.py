"""Arguments that a program must see as views of one buffer: they overlap, or it addresses their storage directly."""

import collections
from collections.abc import Collection, Sequence
from typing import Any

import torch

from fusee._core.internals import storage_address

# The positions of the arguments that lie in one storage.
Group = tuple[int, ...]


def group_by_storage(arguments: Sequence[Any], addressed: Collection[int], merges_shared: bool) -> list[Group]:
    sharers = collections.defaultdict(list)
    for position, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor):
            sharers[storage_address(argument.untyped_storage()), argument.dtype].append(position)
    return [
        tuple(group)
        for group in sharers.values()
        if (merges_shared and len(group) > 1) or any(position in addressed for position in group)
    ]


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
