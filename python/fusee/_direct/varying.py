"""Learns from the calls which sizes vary, and lists the ways to trace a call, from the most general to the safest."""

from collections.abc import Iterator

import torch

from fusee._direct.arguments import Arguments, Call, DynamicDims, Ones, Varying
from fusee._direct.trees import Path


class VaryingSizes:
    """Without `serves_one`, its caller promises that no dynamic size is ever 1, which makes for a quicker trace."""

    def __init__(self, dynamic_dims: DynamicDims, serves_one: bool) -> None:
        self._dims, self._serves_one = dynamic_dims, serves_one
        # These go by the kind of call: its description, with each size left open that may vary.
        self._first_sizes: dict[str, list[list[int]]] = {}
        self._varying: dict[str, dict[Path, frozenset[int]]] = {}
        self._tried_stand_ins: set[str] = set()
        self._failed: set[tuple[str, Ones]] = set()

    def opened(self, call: Call) -> Arguments:
        """With each size left open that may turn out to vary."""
        return Arguments(call, self._dims.with_varying(Varying.ALL))

    def note(self, opened: Arguments, known: dict[Path, frozenset[int]] | None = None) -> None:
        """Of a call that no plan held for. `known` is what an earlier process had learnt."""
        kind = repr(opened.description)
        varying = self._varying.setdefault(kind, {})
        firsts = self._first_sizes.setdefault(kind, [leaf.sizes for leaf in opened.leaves])
        for leaf, first in zip(opened.leaves, firsts, strict=True):
            dims = {dim for dim, size in enumerate(leaf.sizes) if size != first[dim]}
            dims -= {0} if isinstance(leaf.value, torch.Tensor) else set()
            if self._dims.of(leaf.path) is None and (dims := dims.union((known or {}).get(leaf.path, ()))):
                varying[leaf.path] = varying.get(leaf.path, frozenset()) | dims
        # Where one length varies, so will those of the other tokens and masks, and both sides of an image.
        for leaf in opened.leaves if varying else ():
            if isinstance(leaf.value, torch.Tensor) and self._dims.of(leaf.path) is None:
                if not leaf.value.is_floating_point() and leaf.value.dim() == 2:
                    varying[leaf.path] = frozenset({1})
                elif leaf.value.dim() == 4 and 3 in varying.get(leaf.path, ()):
                    varying[leaf.path] |= {2}

    def ways(self, call: Call, opened: Arguments) -> Iterator[tuple[Arguments, Ones]]:
        """Each one that is passed over has failed, and is not offered again. The last has no dynamic size."""
        seen = []
        for varying in (self._varying[repr(opened.description)], {}):
            arguments = Arguments(call, self._dims.with_varying(varying))
            if (key := repr(arguments.description)) in seen or not any(leaf.dynamic for leaf in arguments.leaves):
                continue
            seen.append(key)
            has_ones = any(leaf.sizes[dim] == 1 for leaf in arguments.leaves for dim in leaf.dynamic)
            if self._serves_one and has_ones and key not in self._tried_stand_ins:
                self._tried_stand_ins.add(key)
                yield arguments, Ones.STAND_IN
            self._tried_stand_ins.add(key)
            for ones in (Ones.FIXED, Ones.APART) if self._serves_one else (Ones.APART,):
                if (key, ones) not in self._failed:
                    yield arguments, ones
                    self._failed.add((key, ones))
        yield Arguments(call, self._dims.with_varying(Varying.NONE)), Ones.APART
