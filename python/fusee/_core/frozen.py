"""Frozen weights in the form that programs read: made once for each model, and never cached with the code."""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fusee import _native
from fusee._core import internals
from fusee._core.dtensors import is_dtensor, shard_of
from fusee._core.dtypes import TORCH_DTYPES
from fusee._core.locks import new_lock

Tensors = tuple[torch.Tensor, ...]


class Identity:
    """Stands for one weight, also after it is released."""

    def __init__(self) -> None:
        # Whether some program reads the weight itself.
        self.is_read = False
        # What was packed from it, once there is nothing else left of it.
        self.kept: dict[Any, Tensors] = {}


class ReleasedWeight(torch.Tensor):
    """Has a weight's dtype, sizes and strides, but no memory."""

    identity: Identity
    __torch_function__ = internals.no_torch_function

    def __new__(cls, weight: torch.Tensor) -> ReleasedWeight:
        made = internals.make_wrapper_subclass(
            cls,
            weight.shape,
            weight.stride(),
            dtype=weight.dtype,
            device=weight.device,
            requires_grad=weight.requires_grad,
        )
        made.identity = _identity_of(weight)
        setattr(made, internals.IS_PARAMETER, isinstance(weight, torch.nn.Parameter))
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ReleasedWeight({self.dtype}, {list(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(f"fusee: {func.name()} needs a weight that was released. Load the model again.")


_identities = WeakIdKeyDictionary()
_stores: weakref.WeakSet[PackedWeights] = weakref.WeakSet()


def _identity_of(weight: torch.Tensor) -> Identity:
    return weight.identity if isinstance(weight, ReleasedWeight) else _identities.setdefault(weight, Identity())


def _stamp(weights: Tensors) -> bytes:
    return _native.stamp(weights, range(len(weights)))


class PackedWeights:
    """What the programs of one compiled model share."""

    def __init__(self) -> None:
        self.lock = new_lock()
        # By a recipe and the identities of its weights: their stamp, and the results.
        self.entries: dict[tuple[Any, ...], tuple[bytes, Tensors]] = {}
        # Whatever holds on to weights or to entries, and has `forget_weights`.
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self.packers: weakref.WeakSet[Packer] = weakref.WeakSet()
        self._watches: dict[Identity, Any] = {}
        _stores.add(self)

    def watch(self, weight: torch.Tensor) -> None:
        """What was packed from a weight goes when the weight does."""
        identity, store = _identity_of(weight), weakref.ref(self)

        def drop(_: Any) -> None:
            if alive := store():
                alive._watches.pop(identity, None)
                alive.entries = {key: entry for key, entry in list(alive.entries.items()) if identity not in key}
                alive.reset_packers()

        self._watches[identity] = weakref.ref(weight, drop)

    def reset_packers(self) -> None:
        for packer in list(self.packers):
            packer.ready.clear()


class Packer:
    """Gives one program its packed weights. `frozen` are the positions of the weights that it reads as they are."""

    def __init__(
        self,
        program: _native.Program,
        positions: list[int],
        frozen: list[int],
        store: PackedWeights,
        compiling: _native.CompileOptions,
        device: _native.Device | None,
    ) -> None:
        self._packings = [(each.recipe, [positions[index] for index in each.sources]) for each in program.packings]
        self.sources = sorted({position for _, sources in self._packings for position in sources})
        self._frozen, self._store, self._compiling, self._device = frozen, store, compiling, device
        # By the stamp of the arguments at `sources`. The runner looks here too.
        self.ready: dict[bytes, Tensors] = {}
        store.packers.add(self)

    def __call__(self, arguments: Sequence[Any]) -> Tensors | None:
        """None if the weights are not laid out as they were traced."""
        stamp = _native.stamp(arguments, self.sources)
        packed = self.ready.get(stamp)
        if packed is None:
            with self._store.lock:
                packed = self._gather(arguments)
            if packed is not None:
                self.ready[stamp] = packed
        return packed

    def _gather(self, arguments: Sequence[Any]) -> Tensors | None:
        for position in self._frozen:
            if arguments[position] is not None:
                _identity_of(arguments[position]).is_read = True
        jobs = [(recipe, tuple(arguments[position] for position in sources)) for recipe, sources in self._packings]
        if any(weight is None for _, weights in jobs for weight in weights):
            return None
        keys = [(recipe, *map(_identity_of, weights)) for recipe, weights in jobs]
        found = [self._look_up(key, weights) for key, (_, weights) in zip(keys, jobs, strict=True)]
        missing = [number for number, packed in enumerate(found) if packed is None]
        with torch.inference_mode(False):
            unmade = [jobs[number] for number in missing]
            made = _native.pack(unmade, self._compiling, TORCH_DTYPES, self._device) if unmade else []
        if made is None:
            return None
        for number, packed in zip(missing, made, strict=True):
            if keys[number] in self._store.entries:
                self._store.reset_packers()
            self._store.entries[keys[number]] = _stamp(jobs[number][1]), packed
            for weight in jobs[number][1]:
                self._store.watch(weight)
            found[number] = packed
        return tuple(itertools.chain.from_iterable(found))  # type: ignore[arg-type]

    def _look_up(self, key: tuple[Any, ...], weights: Tensors) -> Tensors | None:
        if any(isinstance(weight, ReleasedWeight) for weight in weights):
            if key not in key[1].kept:
                raise RuntimeError(
                    "fusee: this call needs the weights in another form than they had when they were released. "
                    "Load the model again."
                )
            return key[1].kept[key]
        stamp, packed = self._store.entries.get(key, (b"", None))
        return packed if stamp == _stamp(weights) else None


def _release_from(table: dict[str, Any], unread: set[Identity], released: dict[Identity, Any]) -> None:
    """Tied weights stay tied."""
    for name, weight in table.items():
        if weight is not None and (identity := _identities.get(shard_of(weight))) in unread:
            stand_in = released.setdefault(identity, ReleasedWeight(shard_of(weight)))
            if is_dtensor(weight):
                setattr(weight, internals.LOCAL_TENSOR, stand_in)
            else:
                table[name] = stand_in


def release_weights(model: torch.nn.Module) -> int:
    holders = [vars(module)[table] for module in model.modules() for table in (internals.PARAMETERS, internals.BUFFERS)]
    shards = (shard_of(x) for table in holders for x in table.values() if x is not None)
    own = {_identities[x] for x in shards if x in _identities}
    needed = {identity for identity in own if identity.is_read}
    packed: set[Identity] = set()
    for store in list(_stores):
        for key, (_, results) in list(store.entries.items()):
            if own.issuperset(key[1:]):
                key[1].kept[key] = results
                packed.update(key[1:])
        for user in list(store.users):
            user.forget_weights()
    if not packed:
        raise ValueError("fusee: none of this model's weights is packed. Run it with `quantize` or `freeze` first.")
    released: dict[Identity, Any] = {}
    for table in holders:
        _release_from(table, packed - needed, released)
    # The C library would keep what was freed for the next allocation.
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return sum(weight.nbytes for weight in released.values())
