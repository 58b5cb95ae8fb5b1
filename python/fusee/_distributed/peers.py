"""How the ranks of a group agree on what they are about to send. They use its store, which a mismatch cannot harm."""

import itertools
import json
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from fusee import _native
from fusee._core.internals import without_autocast
from fusee._core.internals.distributed import group_named, store_of, timeout_of
from fusee._distributed.link import measure_link

# As in src/compile/agreement.h.
Offers = list[tuple[str, list[str]]]

_known: weakref.WeakKeyDictionary[Any, "Peers"] = weakref.WeakKeyDictionary()


class Peers:
    def __init__(self, group: Any) -> None:
        self.group = weakref.ref(group)
        self.links: dict[str, _native.Link] = {}
        self._rounds = itertools.count()
        # Ranks that send the same have the same history here, whatever each of them compiles, and when.
        self._agreed: dict[int, str] = {}

    @staticmethod
    def of(name: str, rank: int, ranks: int) -> "Peers":
        group = group_named(name)
        if (group.rank(), group.size()) != (rank, ranks):
            raise RuntimeError(
                f"fusee: this was compiled for rank {rank} of {ranks}, but the process group {name!r} now makes it "
                f"rank {group.rank()} of {group.size()}. Compile it again."
            )
        return _known.get(group) or _known.setdefault(group, Peers(group))

    def choose(self, offers: Offers, device: torch.device, predict: Callable[[str, _native.Link], float]) -> str:
        """The strategy that all ranks offer alike, and that the slowest expects to be quickest."""
        key = hash(json.dumps(offers))
        if key not in self._agreed:
            names = _native.common_strategies(self.exchange(offers, device))
            self._agreed[key] = names[0] if len(names) == 1 else self._quickest(names, device, predict)
        return self._agreed[key]

    def _quickest(self, names: list[str], device: torch.device, predict: Callable[[str, _native.Link], float]) -> str:
        if device.type not in self.links:
            with torch.no_grad(), without_autocast():
                self.links[device.type] = measure_link(self.group(), device)
        predictions = self.exchange([predict(name, self.links[device.type]) for name in names], device)
        return _native.quickest_strategy(names, predictions)

    def exchange(self, message: Any, device: torch.device) -> list[Any]:
        group: Any = self.group()
        if dist.get_backend(group) == "fake":  # It has no other ranks.
            return [message] * group.size()
        store, prefix = store_of(group), f"fusee/{next(self._rounds)}/"
        keys = [f"{prefix}{rank}" for rank in range(group.size())]
        timeout = timeout_of(group, device)
        try:
            store.set(keys[group.rank()], json.dumps(message))
            store.wait(keys, timeout)
            messages = [json.loads(text) for text in store.multi_get(keys)]
        except RuntimeError as error:
            raise RuntimeError(
                f"fusee: not all ranks of the process group {group.group_name!r} came to this compiled program within "
                f"{timeout.total_seconds():g} s. One has died, or runs something else, or with other sizes. ({error})"
            ) from error
        # A later group may get the same name, and with it the same keys.
        if store.add(prefix + "read", 1) == group.size():
            for key in (*keys, prefix + "read"):
                store.delete_key(key)
        return messages
