"""Gives an operator's results on fake tensors, and runs PyTorch's slow symbolic kernels as seldom as it can.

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
from fusee._aten.prime_sizes import NoProduct, PrimeSizes
from fusee._core import internals
from fusee._core.internals import FakeTensor, FakeTensorMode, OpOverload, schema_of
from fusee._core.patching import patched

_META = torch.device("meta")
_ANY_EXTENT = 1 << 58


@dataclass
class Geometry:
    sizes: Sequence[Any]
    strides: Sequence[Any]
    offset: Any
    dtype: torch.dtype
    device: torch.device
    # Symbolic results are slow to make, so equal ones share a storage. PyTorch checks no overlaps among them.
    shared: torch.Tensor | None = None

    @staticmethod
    def of(tensor: torch.Tensor) -> "Geometry":
        return Geometry(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device)


class FakeResults:
    """`symbols` are given for a fake mode of Fusee's own. In that, no code may ask about a tensor's storage."""

    def __init__(self, mode: FakeTensorMode, symbols: Sequence[Any] = ()) -> None:
        self._mode = mode
        self._primes = PrimeSizes(symbols) if symbols else None
        self._known: dict[Hashable, Geometry | list[Geometry]] = {}

    @staticmethod
    def shared_by(mode: FakeTensorMode, symbols: Sequence[Any]) -> "FakeResults":
        """Each recording in that mode then finds what earlier ones have worked out."""
        return mode.__dict__.setdefault("_fusee_results", FakeResults(mode, symbols))

    def call(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], gives_view: bool) -> Any:
        """For an operator that writes nothing, and whose results' sizes do not depend on data."""
        key = op, _key(args), tuple(kwargs), _key(kwargs.values())
        known = self._known.get(key)
        if known is None and self._primes and (known := self._from_primes(self._primes, op, args, kwargs, gives_view)):
            self._known[key] = known
        if known is None:
            run = OBLIVIOUS_FAKES.get(op, op) if internals.symbolic_config.backed_size_oblivious else op
            result = _run_kernel(op, run, args, kwargs)
            fakes: Any = [result] if isinstance(result, torch.Tensor) else result
            if all(fake.constant is None and _is_plain(fake) for fake in fakes):
                self._known[key] = [*map(Geometry.of, fakes)] if fakes is result else Geometry.of(result)
            return result

        storage = args[0].untyped_storage() if gives_view and not self._primes else None
        with internals.without_dispatch_modes(), internals.without_python_dispatcher():
            if isinstance(known, Geometry):
                return self._make(known, storage)
            fakes = [self._make(geometry, storage) for geometry in known]
        return tuple(fakes) if len(schema_of(op).returns) > 1 else fakes

    def _from_primes(
        self, primes: PrimeSizes, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], gives_view: bool
    ) -> Geometry | list[Geometry] | None:
        """None if the symbolic kernel has to run: it alone can add a guard, or word an error."""
        symbolic = []

        def concrete(value: Any) -> Any:
            if isinstance(value, FakeTensor):
                if not _is_plain(value):
                    raise NoProduct
                symbolic.append(internals.has_symbolic_sizes(value))
                sizes, strides = [*map(primes.integer, value.shape)], primes.strides(value.stride())
                return FakeTensor(self._mode, unbounded_meta(sizes, strides, 0, value.dtype), value.fake_device)
            if isinstance(value, list | tuple):
                return [concrete(item) for item in value]
            symbolic.append(type(value) is torch.SymInt)
            return primes.integer(value) if type(value) in (int, *py_sym_types) else value

        def factored(fake: Any) -> Geometry:
            sizes, strides = [*map(primes.size, fake.shape)], [*map(primes.size, fake.stride())]
            offset = args[0].storage_offset() + primes.size(fake.storage_offset()) if gives_view else 0
            return Geometry(sizes, strides, offset, fake.dtype, fake.fake_device)

        if not primes.is_exact_for(op, args, kwargs):
            return None
        try:
            with internals.without_dispatch_modes(), internals.without_python_dispatcher():
                operands = concrete(args), {name: concrete(value) for name, value in kwargs.items()}
            if not any(symbolic):
                return None
            with patched(internals.fake_tensor_log, "disabled", True), patched(self._mode, "cache_enabled", False):
                result = _run_kernel(op, op, *operands)
        except (NoProduct, RuntimeError, IndexError, ValueError, AssertionError):
            return None
        return factored(result) if isinstance(result, torch.Tensor) else [*map(factored, result)]

    def _make(self, geometry: Geometry, storage: torch.UntypedStorage | None) -> FakeTensor:
        meta = geometry.shared
        if meta is None:
            if self._primes:
                meta = unbounded_meta(geometry.sizes, geometry.strides, geometry.offset, geometry.dtype)
            elif storage is None:
                meta = torch.empty_strided(geometry.sizes, geometry.strides, dtype=geometry.dtype, device=_META)
            else:
                meta = torch.empty(0, dtype=geometry.dtype, device=_META)
                meta.set_(storage, geometry.offset, geometry.sizes, geometry.strides)
            if internals.has_symbolic_sizes(meta):
                geometry.shared = meta
        return FakeTensor(self._mode, meta, geometry.device)


def unbounded_meta(sizes: Sequence[Any], strides: Sequence[Any], offset: Any, dtype: torch.dtype) -> torch.Tensor:
    """In a storage that is large enough for anything, since working out a symbolic extent is slow and adds guards."""
    return torch.empty(_ANY_EXTENT, dtype=dtype, device=_META).as_strided(sizes, strides, offset)


def _is_plain(fake: torch.Tensor) -> bool:
    """Whether a `Geometry` describes it."""
    return fake.layout == torch.strided and not fake.is_conj() and not fake.is_neg()


def _run_kernel(op: OpOverload, kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # `istft` calls it, and PyTorch's fake kernel takes seconds, with a step for each sample of a window.
    if op is torch.ops.aten.unfold_backward.default:
        return args[0].new_empty(args[1])
    # Only attention's parts show which of its kernels eager picks, and so the result's strides.
    return with_eager_strides(op, args, (op.decompose if op is WHOLE_ATTENTION else kernel)(*args, **kwargs))


def _key(values: Any) -> tuple[Any, ...]:
    return tuple([value if type(value) is int else _key_of_one(value) for value in values])


def _key_of_one(value: Any) -> tuple[Any, ...]:
    if isinstance(value, FakeTensor):
        # Fake mode computes with small constants, so their results depend on more than their geometry.
        unique = None if value.constant is None and _is_plain(value) else object()
        return value.dtype, value.fake_device, unique, _key((*value.shape, *value.stride(), value.storage_offset()))
    if isinstance(value, list | tuple):
        return _key(value)
    # With the type, since 1, 1.0 and True are equal but promote differently.
    return type(value), value.node.expr if isinstance(value, py_sym_types) else value
