"""Pairs each fake tensor of a recording with its value in the graph."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from fusee import _native
from fusee._core.dtypes import checked_dtype
from fusee._record.symbols import Integer, Symbols, example_of


@dataclass
class Root:
    """The tensor that a storage was made for."""

    value: _native.Tensor
    fake: torch.Tensor
    # Its position among the call's arguments, if it is one.
    position: int | None = None
    # False for an argument: what else its storage holds is unknown.
    is_whole_storage: bool = True


class Values:
    def __init__(self, recording: _native.Recording, symbols: Symbols) -> None:
        self._recording = recording
        self._symbols = symbols
        # By `id`, which is safe because the entry keeps its fake alive.
        self._pairs: dict[int, tuple[torch.Tensor, _native.Tensor]] = {}
        self._roots: dict[int, Root] = {}
        self._read: set[int] = set()
        self.inputs: list[Root] = []
        self.devices: set[torch.device] = set()

    def add_input(self, fake: torch.Tensor, position: int, is_whole_storage: bool = False) -> None:
        value = self._recording.add_input(checked_dtype(fake), self.sizes(fake), self.strides(fake))
        if fake.is_conj():
            (value,) = self._recording.call(_native.find_operator("aten::_conj"), [value], {})
        self._roots[value.storage] = root = Root(value, fake, position, is_whole_storage)
        self.inputs.append(root)
        self.bind(fake, value)

    def bind(self, fake: torch.Tensor, value: _native.Tensor) -> None:
        self._pairs[id(fake)] = fake, value
        self.devices.add(fake.device)
        if value.storage not in self._roots:
            self._roots[value.storage] = Root(value, fake)

    def __getitem__(self, fake: torch.Tensor) -> _native.Tensor:
        if id(fake) not in self._pairs:
            raise _native.Unsupported("a tensor is neither an input of the graph nor a result that has a kernel")
        self._read.add(id(fake))
        return self._pairs[id(fake)][1]

    def peek(self, fake: Any) -> _native.Tensor | None:
        """Its value if it has one, which does not count as reading it."""
        pair = self._pairs.get(id(fake))
        return pair[1] if pair else None

    def was_read(self, fake: torch.Tensor) -> bool:
        return id(fake) in self._read

    def root(self, fake: torch.Tensor) -> Root:
        return self._roots[self[fake].storage]

    def storages(self) -> list[_native.Tensor]:
        """A tensor in each."""
        return [root.value for root in self._roots.values()]

    def unchanged_argument(self, fake: torch.Tensor) -> int | None:
        """The position of the argument that `fake` is, if it is one and no write to it is pending."""
        for index, root in enumerate(self.inputs):
            if root.fake is fake and not self._recording.has_pending_writes(index):
                return root.position
        return None

    def overlap_in_part(self, a: torch.Tensor, b: torch.Tensor) -> bool:
        """Whether eager would refuse to write one while it reads the other. It looks only at dense tensors."""
        if a is b or self[a].storage != self[b].storage:
            return False
        first, second = _dense_range(a), _dense_range(b)
        if not first or not second:
            return False
        if first == second:
            return [*map(example_of, a.stride())] != [*map(example_of, b.stride())]
        return first.start < second.stop and second.start < first.stop

    def integers(self, numbers: Iterable[Any]) -> list[Integer]:
        return self._symbols.integers(numbers)

    def sizes(self, fake: torch.Tensor) -> list[Integer]:
        return self._symbols.integers(fake.shape)

    def strides(self, fake: torch.Tensor) -> list[Integer]:
        return self._symbols.integers(fake.stride())

    def offset(self, fake: torch.Tensor, root: Root) -> Integer:
        """How many elements after its root's first one a tensor starts."""
        start = root.fake.storage_offset()
        if fake.element_size() != root.fake.element_size():
            start = start * root.fake.element_size() // fake.element_size()
        return self._symbols.integer(fake.storage_offset() - start)


def example_sizes(fake: torch.Tensor) -> list[Any]:
    return [example_of(size) for size in fake.shape]


def has_sizes_of(value: _native.Tensor, fake: torch.Tensor) -> bool:
    """In the example. PyTorch has none for a size that depends on data."""
    own, theirs = value.example_sizes, example_sizes(fake)
    return own == theirs or (None in theirs and len(own) == len(theirs))


def is_expanded(fake: torch.Tensor) -> bool:
    sizes = example_sizes(fake)
    return 0 not in sizes and any(
        size != 1 and example_of(stride) == 0 for size, stride in zip(sizes, fake.stride(), strict=True)
    )


def _dense_range(fake: torch.Tensor) -> range | None:
    """The positions of a tensor's bytes in its storage, if there are no gaps or repeats among them."""
    if None in map(example_of, (*fake.shape, *fake.stride(), fake.storage_offset())):
        return None
    count = 1
    for stride, size in sorted(zip(map(example_of, fake.stride()), example_sizes(fake), strict=True)):
        if size != 1 and stride != count:
            return None
        count *= size
    start = example_of(fake.storage_offset())
    return range(start * fake.element_size(), (start + count) * fake.element_size())
