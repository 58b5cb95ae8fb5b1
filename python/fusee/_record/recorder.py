"""Hands each operator call that a graph makes on fake tensors to the dispatcher."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch.types import py_sym_types

from fusee import _native
from fusee._aten.attention import CUDA_ATTENTION, WHOLE_ATTENTION
from fusee._aten.eager_strides import with_sizes_from_data
from fusee._aten.equivalents import EQUIVALENTS
from fusee._aten.factorizations import MOST_ROWS, is_faster_in_pytorch
from fusee._aten.fake_results import FakeResults
from fusee._aten.interpolation import LAYOUT_DEPENDENT, for_layout
from fusee._aten.oblivious_fakes import is_from_data
from fusee._aten.operators import Description, describe
from fusee._aten.torchao import is_for_torchao
from fusee._core import internals
from fusee._core.dtensors import is_for_dtensor
from fusee._core.internals import FakeTensor, FakeTensorMode, OpOverload, tree_leaves
from fusee._core.options import Options
from fusee._core.patching import patched
from fusee._record.collectives import WAITS, record_collective, refuse_unless_functional
from fusee._record.data_dependent import DataNumbers, RecordAgain
from fusee._record.folded_floats import folded_floats

aten = torch.ops.aten

_DEVICE = torch.ops.prim.device.default
_META = torch.device("meta")
_AS_STRIDED = (aten.as_strided.default, aten.as_strided_.default)
_TAKING_CONSTANTS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)
_SQUEEZES = (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
_VIEWING_IF_POSSIBLE = frozenset({"reshape", "reshape_as", "flatten", "ravel", "contiguous"})
_MOVING = (aten._to_copy.default, aten.copy_.default)


class Recorder(internals.DispatchMode):
    # `Extensions`, once a `fusee.Library` has been made. Until then, recordings do without it.
    extensions_type: ClassVar[Any] = None

    def __init__(
        self,
        fake_mode: FakeTensorMode,
        options: Options,
        guesser: _native.Guesser | None = None,
        plans_collectives: bool = True,
    ) -> None:
        super().__init__()
        self._mode, self._guesser, self._plans_collectives = fake_mode, guesser or _native.Guesser(), plans_collectives
        self._fake_results = vars(fake_mode).get("_fusee_results") or FakeResults(fake_mode)
        self.recording = _native.Recording(_native.native_dtype(torch.get_default_dtype()), self._guesser)
        self.symbols = _native.Symbols(self.recording, folded_floats)
        self.values = _native.Values(self.symbols)
        self.numbers = DataNumbers(fake_mode, self.recording, self.values)
        self.call_outs = _native.CallOuts(self.values)
        # Whether the call that is being recorded is that of a splitting operator.
        self._cuts = False
        self.line = "the graph's inputs"
        self.origin = self.line
        # For each operator that had to be left to PyTorch: where that first happened, and why.
        self.missing: dict[str, str] = {}
        # The first place where eager computes on the CPU with an input that is more than one number.
        self.host_work: str | None = None
        self.may_call_out = True
        self._may_fall_back = options.fallback
        self.has_collectives = False
        self._extensions = self.extensions_type and self.extensions_type(self, options)

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if is_for_dtensor(types) or is_for_torchao(types):
            return NotImplemented
        if func is _DEVICE:
            return args[0].device
        if self._extensions:
            return self._extensions.dispatch(func, args, kwargs or {})
        return self.dispatch(func, describe(func), args, kwargs or {})

    def dispatch(self, func: OpOverload, about: Description, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is internals.READ_ITEM:
            self.set_origin(f"item at {self.line}")
            return self.numbers.item(args[0])
        if func is internals.ASSERT_SCALAR:
            self.set_origin(self.line)
            self._revising(self.numbers.assert_that, *args, **kwargs)
            return internals.assume(args[0])
        if func in EQUIVALENTS:
            with self:
                result = EQUIVALENTS[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if about.is_custom:
            refuse_unless_functional(func)
        # Only an argument can still be on its way.
        if about.name in WAITS and all(self.values.root(x).position is None for x in tree_leaves(args)):
            return args[0]
        if about.is_query:
            return self._answer(func, args, kwargs)
        if about.native is None and about.decomposes:
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return self.record(func, about, args, kwargs)

    def record(self, func: OpOverload, about: Description, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """As one operator of ours, or else as a call-out."""
        self.set_origin(f"{about.name} at {self.line}")
        if func in _TAKING_CONSTANTS and not isinstance(args[0], FakeTensor):
            return self._add_constant(func, args[0])
        # Such a result has no values. Code makes one to ask for its strides.
        if (kwargs.get("device") or (args and getattr(args[0], "fake_device", None))) == _META:
            return func(*args, **kwargs)
        if about.changes_view:
            _native.prepare_change_of_view(self.values, args[0])
        if func in LAYOUT_DEPENDENT:
            about = for_layout(about, *args)
        if func in _AS_STRIDED:
            return _native.record_as_strided(self.values, about, args[0], lambda: func(*args, **kwargs))

        if func is aten.copy_.default and internals.has_symbolic_sizes(args[0]):
            result = args[0]  # The fake kernel would only ask whether sizes are 0 or 1.
        elif func in _SQUEEZES and self.recording.reads_numbers and args[0].dim():
            result = self._squeezed(*args, **kwargs)
        elif about.native is None or about.written:
            result = func(*args, **kwargs)
        elif torch.Tag.dynamic_output_shape in func.tags:
            result = with_sizes_from_data(func, args, kwargs)
        elif about.gives_view and self.recording.reads_numbers:
            with self.numbers.making_symbols():  # The sign of an index from data decides a view's offset.
                result = self._fake_results.call(func, args, kwargs, gives_view=True)
        else:
            result = self._fake_results.call(func, args, kwargs, about.gives_view)
        self.check_assumptions()
        written = about.written_tensors(args, kwargs) if about.written and not about.changes_view else []
        _native.check_writes(self.values, about, args, written)
        self._note_device(func, about, args, result)
        if (
            about.is_custom
            and self.may_call_out
            and self._plans_collectives
            and record_collective(self.recording, self.values, func, args, kwargs, result)
        ):
            self.has_collectives = True
            return result
        try:
            may_choose = about.name in MOST_ROWS and self._may_fall_back and self.may_call_out
            if may_choose and is_faster_in_pytorch(about.name, args[0]):
                raise _native.Unsupported("PyTorch is faster for matrices of this size")
            if func in CUDA_ATTENTION:
                self._record(describe(WHOLE_ATTENTION), *CUDA_ATTENTION[func](*args, **kwargs), result[0], [])
            else:
                self._revising(self._record, about, args, kwargs, result, written)
        except _native.Unsupported as reason:
            if about.gives_view or about.changes_view or not self.may_call_out:
                raise
            self.call_outs.add(func, about, args, kwargs, result, written, self._cuts)
            if not about.belongs_in_pytorch:
                self.missing.setdefault(about.name, f"{self.origin} ({reason})")
        return result

    def note_possible_view(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> bool:
        """After any function of PyTorch's, or a method by its name. Returns whether data decide if it has copied."""
        name = getattr(function, "__name__", function)
        if not self.recording.reads_numbers or name not in _VIEWING_IF_POSSIBLE:
            return False
        x = args[0] if args else kwargs.get("input")
        if x is None or self.values.peek(x) is None or self.values.peek(result) is None:
            return False
        self.values.rely_on_strides(x)
        is_copy = self.values.root(x).fake is not self.values.root(result).fake
        is_up_to_data = is_copy and any(map(is_from_data, (*x.shape, *x.stride())))
        if is_up_to_data:
            self.values.note_possible_view(x, result, name)
        return is_up_to_data

    @contextlib.contextmanager
    def without_call_outs(self) -> Iterator[None]:
        """Records what may turn out to be unneeded. A call-out would run all the same, so it raises Unsupported."""
        self.may_call_out = False
        try:
            with self:
                yield
        finally:
            self.may_call_out = True

    def set_origin(self, origin: str) -> None:
        self.origin = origin
        self.recording.set_origin(origin)

    def check_assumptions(self) -> None:
        self._revising(self.numbers.check_assumptions)

    @contextlib.contextmanager
    def in_body(self) -> Iterator[None]:
        """For a branch or a loop. What that reads and checks does not hold after it."""
        known = self.symbols.known()
        self.numbers.forget_constants()
        with patched(self, "_fake_results", FakeResults(self._mode)):
            yield
            self.check_assumptions()
        self.numbers.forget_constants()
        self.symbols.forget_all_but(known)

    def revise_guesses(self) -> None:
        """After a failure. Raises RecordAgain if the guesses at numbers from data may be to blame."""
        if self._guesser.revise(self.recording):
            raise RecordAgain from None

    def _revising(self, function: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            function(*args, **kwargs)
        except (RuntimeError, IndexError):
            self.revise_guesses()
            raise

    def _note_device(self, func: OpOverload, about: Description, args: Sequence[Any], result: Any) -> None:
        first = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(first, torch.Tensor):
            return
        on_cuda = first.device.type == "cuda"
        self.recording.follow_cuda(on_cuda)
        if on_cuda or self.host_work or about.gives_view or func in _MOVING:
            return
        for operand in tree_leaves(args):
            if isinstance(operand, torch.Tensor) and operand.dim() and self.values.root(operand).position is not None:
                self.host_work = self.origin

    def _squeezed(self, x: torch.Tensor, dim: int | Sequence[int] | None = None) -> torch.Tensor:
        """PyTorch's fake kernel takes it that no count from data is 1."""
        dims = {d % x.dim() for d in (range(x.dim()) if dim is None else [dim] if isinstance(dim, int) else dim)}
        index = tuple(0 if d in dims and self.values.assume_size_is_one(x, d) else slice(None) for d in range(x.dim()))
        return x[index]

    def _answer(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if isinstance(result, py_sym_types) and torch.Tag.data_dependent_output in func.tags:
            raise internals.DataDependentOutputException(func)
        return result

    def _add_constant(self, func: OpOverload, real: torch.Tensor) -> torch.Tensor:
        dtype = _native.checked_dtype(real)
        if not real.is_contiguous():
            raise _native.Unsupported("a constant is not contiguous")
        fake = func(real)
        with internals.without_dispatch_modes(), internals.without_python_dispatcher():
            real = real.cpu()
        self.values.bind(
            fake, self.recording.add_constant(dtype, list(real.shape), ctypes.string_at(real.data_ptr(), real.nbytes))
        )
        return fake

    def _record(
        self, about: Description, args: Sequence[Any], kwargs: dict[str, Any], result: Any, written: list[torch.Tensor]
    ) -> None:
        if written:
            _native.record_write(self.values, about, args, kwargs, written)
        else:
            _native.record_call(self.values, about, args, kwargs, result)
