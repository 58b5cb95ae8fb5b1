"""Remembers what operators gave on fake tensors.

A model's layers repeat the same calls. Fake mode has a cache too, but building its keys takes most of a recording.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.types import py_sym_types

from fusee._aten.attention import WHOLE_ATTENTION
from fusee._aten.eager_strides import with_eager_strides
from fusee._aten.oblivious_fakes import OBLIVIOUS_FAKES
from fusee._core import internals
from fusee._core.internals import FakeTensor, FakeTensorMode, OpOverload, schema_of

_META = torch.device("meta")


@dataclass
class Geometry:
    sizes: torch.Size
    strides: tuple[Any, ...]
    offset: Any
    dtype: torch.dtype
    device: torch.device
    # Working out a symbolic storage size is slow, so such results share one. PyTorch checks no overlaps among them.
    shared: torch.Tensor | None = None


class FakeResults:
    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._known: dict[Hashable, Geometry | list[Geometry]] = {}

    @staticmethod
    def shared_by(mode: FakeTensorMode) -> "FakeResults":
        """The recordings of a trace's pieces then find what the trace has worked out."""
        return mode.__dict__.setdefault("_fusee_results", FakeResults(mode))

    def call(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], gives_view: bool) -> Any:
        """For an operator that writes nothing, and whose results' sizes do not depend on data."""
        key = op, _key(args), tuple(kwargs), _key(kwargs.values())
        known = self._known.get(key)
        # Placing a view in its storage would ask whether it is empty.
        if known is None or (gives_view and internals.symbolic_config.backed_size_oblivious):
            run = OBLIVIOUS_FAKES.get(op, op) if internals.symbolic_config.backed_size_oblivious else op
            # Only its parts show which of its kernels eager picks for attention, and so the result's strides.
            run = op.decompose if op is WHOLE_ATTENTION else run
            result = with_eager_strides(op, args, run(*args, **kwargs))
            fakes: Any = [result] if isinstance(result, torch.Tensor) else result
            if all(fake.constant is None and fake.layout == torch.strided for fake in fakes):
                geometries = [
                    Geometry(fake.shape, fake.stride(), fake.storage_offset(), fake.dtype, fake.device)
                    for fake in fakes
                ]
                self._known[key] = geometries if fakes is result else geometries[0]
            return result

        storage = args[0].untyped_storage() if gives_view else None
        with internals.without_dispatch_modes(), internals.without_python_dispatcher():
            if isinstance(known, Geometry):
                return self._make(known, storage)
            fakes = [self._make(geometry, storage) for geometry in known]
        return tuple(fakes) if len(schema_of(op).returns) > 1 else fakes

    def _make(self, geometry: Geometry, storage: torch.UntypedStorage | None) -> FakeTensor:
        meta = geometry.shared
        if meta is None:
            if storage is None:
                meta = torch.empty_strided(geometry.sizes, geometry.strides, dtype=geometry.dtype, device=_META)
            else:
                meta = torch.empty(0, dtype=geometry.dtype, device=_META)
                meta.set_(storage, geometry.offset, geometry.sizes, geometry.strides)
            if internals.has_symbolic_sizes(meta):
                geometry.shared = meta
        return FakeTensor(self._mode, meta, geometry.device)


def _key(values: Any) -> tuple[Any, ...]:
    return tuple([value if type(value) is int else _key_of_one(value) for value in values])


def _key_of_one(value: Any) -> tuple[Any, ...]:
    if isinstance(value, FakeTensor):
        # Fake mode computes with small constants, so their results depend on more than their geometry.
        constant = None if value.constant is None else object()
        return value.dtype, value.fake_device, constant, _key((*value.shape, *value.stride(), value.storage_offset()))
    if isinstance(value, list | tuple):
        return _key(value)
    # With the type, since 1, 1.0 and True are equal but promote differently.
    return type(value), value.node.expr if isinstance(value, py_sym_types) else value
