"""Records the calls that a program leaves to PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.types import py_sym_types

from fusee import _native
from fusee._aten.operators import Description
from fusee._core.dtypes import checked_dtype
from fusee._core.internals import tree_leaves
from fusee._execute.call_outs import CallOut, Place, Slot
from fusee._record.data_dependent import DataNumbers
from fusee._record.symbols import Symbols
from fusee._record.values import Values, is_expanded

_SCALAR_TYPES = {torch.SymInt: _native.DType.i64, torch.SymFloat: _native.DType.f64, torch.SymBool: _native.DType.bool}


class _Operands:
    """A call's tensors and integers. Tensors that share one of the `shared` roots are passed as views of it."""

    def __init__(self, values: Values, symbols: Symbols, shared: list[torch.Tensor]) -> None:
        self._values, self._symbols, self._shared = values, symbols, shared
        self.tensors: dict[int, torch.Tensor] = {}
        self.integers: list[Any] = []

    def slotted(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            root = self._values.root(value)
            if value is not root.fake and any(root.fake is each for each in self._shared):
                if value.dtype != root.fake.dtype:
                    raise _native.Unsupported("it writes a tensor that another argument views as another dtype")
                geometry = value.shape, value.stride(), value.storage_offset() - root.fake.storage_offset()
                return Slot(self.slotted(root.fake).index, view=self.slotted(geometry))
            self.tensors.setdefault(id(value), value)
            return Slot(list(self.tensors).index(id(value)))
        if isinstance(value, torch.SymInt):
            self.integers.append(self._symbols.integer(value))
            return Slot(len(self.integers) - 1, is_integer=True)
        if isinstance(value, list | tuple):
            return [self.slotted(item) for item in value]
        return self._symbols.fix(value) if isinstance(value, py_sym_types) else value


class CallOuts:
    def __init__(self, recording: _native.Recording, symbols: Symbols, values: Values, numbers: DataNumbers) -> None:
        self._recording, self._symbols, self._values, self._numbers = recording, symbols, values, numbers
        self._calls: list[tuple[CallOut, list[Any]]] = []
        # Whether the call that is being added is that of a splitting operator.
        self.cuts = False

    def finish(self) -> list[CallOut]:
        """Fake kernels are careless about results that only gradients need, so those that nothing read are dropped."""
        for call, returned in self._calls:
            call.returned = [
                place if place and (place.is_number or self._values.was_read(returned[place.leaf])) else None
                for place in call.returned
            ]
        return [call for call, _ in self._calls]

    def add_effect(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """For a function that takes no tensor and gives nothing."""
        self._add(function.__name__, CallOut(function, [*args], {**kwargs}), [], [], [], [])

    def add(
        self, func: Any, about: Description, args: Any, kwargs: Any, result: Any, written: list[torch.Tensor]
    ) -> None:
        values = self._values
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        # A user's operator sees its own writes in all its arguments.
        shared = [
            values.root(target).fake
            for target in written
            if about.is_custom and any(x is not target and values.root(x) is values.root(target) for x in given)
        ]
        if self.cuts:
            # It gets the arguments themselves, or views of them, and so writes a KV cache where it lies.
            roots = [values.root(x) for x in given]
            retyped = {id(root) for x, root in zip(given, roots, strict=True) if _is_retyped(x, root.fake)}
            own = {id(root): root for root in roots if root.position is not None and id(root) not in retyped}
            shared += [root.fake for root in own.values()]
            self._recording.write_back(values.storages(), [values[x] for x in written if id(values.root(x)) in own])
            written = [x for x in written if id(values.root(x)) not in own]
        operands = _Operands(values, self._symbols, shared)
        call = CallOut(
            about.stand_in or func, operands.slotted(args), {k: operands.slotted(x) for k, x in kwargs.items()}
        )
        tensors = [*operands.tensors.values()]
        call.positions = [*map(values.unchanged_argument, tensors)]
        call.on_host = [fake.device.type == "cpu" for fake in tensors]
        call.written = [*dict.fromkeys(operands.slotted(target).index for target in written)]
        call.is_custom, call.is_fallback = about.is_custom, not about.belongs_in_pytorch

        returned = tree_leaves(result)
        fresh = [Place(i) for i, x in enumerate(returned) if torch.is_tensor(x) and not any(x is y for y in given)]
        numbers = [
            Place(leaf, dim, is_number=True)
            for leaf, x in enumerate(returned)
            for dim, number in (enumerate(x.shape) if isinstance(x, torch.Tensor) else [(None, x)])
            if self._symbols.unknown_in(number)
        ]
        # Results get their memory before the call, so sizes from data take a call of their own, which keeps the rest.
        call.returned, call.keeps_results = numbers or fresh, bool(numbers)
        self._add(about.name, call, tensors, operands.integers, returned, [tensors[i] for i in call.written])
        if numbers:
            self._add(about.name, CallOut(None, returned=fresh), [], [], returned, [])

    def _add(
        self, name: str, call: CallOut, tensors: list[Any], integers: list[Any], returned: list[Any], written: list[Any]
    ) -> None:
        values, recording = self._values, self._recording
        results = [place.of(returned) for place in call.returned if place]
        # A result whose elements share addresses is stored without the repeats.
        kept = [_without_repeats(x) if isinstance(x, torch.Tensor) else x for x in results]
        types = [
            (checked_dtype(x), values.sizes(x), values.strides(x) if values[x].is_invertible else None) for x in written
        ]
        types += [
            (checked_dtype(x), values.sizes(x), values.strides(x))
            if torch.is_tensor(x)
            else (_SCALAR_TYPES[type(x)], [], [])
            for x in kept
        ]
        call.is_complex = [torch.is_tensor(x) and x.is_complex() for x in (*tensors, *written, *kept)]
        stored = [(values[fake], values.strides(fake)) for fake in tensors]
        made = recording.call_out(len(self._calls), name, stored, integers, types)
        if self.cuts:
            recording.cut_around_call_out()
        self._calls.append((call, returned))
        for target, value in zip(written, made, strict=False):
            recording.write(values[target], value)
        for place, result, own, value in zip(call.returned, results, kept, made[len(written) :], strict=True):
            if place and place.dim is not None:
                self._numbers.bind(result, _native.Number(recording.read_size(value)))
            elif not isinstance(result, torch.Tensor):
                self._numbers.bind(result, _native.number_in(recording, value))
            else:
                values.bind(own, value)
            if own is not result:
                expand = _native.find_operator("aten::expand")
                values.bind(result, recording.call(expand, [value, values.sizes(result)], {})[0])


def _is_retyped(view: torch.Tensor, base: torch.Tensor) -> bool:
    return view.dtype != base.dtype or view.is_conj() != base.is_conj() or view.is_neg()


def _without_repeats(fake: torch.Tensor) -> torch.Tensor:
    if not is_expanded(fake):
        return fake
    sizes = [
        1 if type(stride) is int and stride == 0 else size
        for size, stride in zip(fake.shape, fake.stride(), strict=True)
    ]
    return fake.new_empty_strided(sizes, fake.stride())
