"""Runs a model's Python code once on fake tensors, without Dynamo, and lists the ATen calls that it makes."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fusee import _native
from fusee._aten.attention import whole_attention
from fusee._aten.dropout import dropout
from fusee._aten.equivalents import EQUIVALENTS, KEPT_WHOLE, call_whole
from fusee._aten.fake_results import FakeResults, unbounded_meta
from fusee._aten.oblivious_fakes import as_rows
from fusee._aten.operators import describe
from fusee._aten.torchao import is_for_torchao, is_torchao_tensor
from fusee._core import internals
from fusee._core.dtensors import is_dtensor, is_for_dtensor, seeing_only_shards
from fusee._core.frozen import ReleasedWeight
from fusee._core.internals import FakeTensor, FakeTensorMode, OpOverload, schema_of
from fusee._direct.piece import OperatorCall, map_operands
from fusee._direct.rehearsal import Rehearsal
from fusee._direct.transcript import Transcript
from fusee._direct.witness import as_compiling
from fusee._distributed.functional import functional_form
from fusee._record.collectives import refuse_unless_functional

aten = torch.ops.aten

_NOT_THE_USERS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_TAKING_CONSTANTS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter, ReleasedWeight)


def fake_tensor(mode: FakeTensorMode, real: torch.Tensor, sizes: Sequence[Any], strides: Sequence[Any]) -> torch.Tensor:
    with internals.without_dispatch_modes(), internals.without_torch_function(), torch.inference_mode(False):
        meta = unbounded_meta(sizes, strides, 0, real.dtype)
        return FakeTensor(mode, meta, real.device).requires_grad_(real.requires_grad)


class FakeTracer(internals.DispatchMode):
    """The model keeps its real tensors. Each gets a fake when the code first uses it."""

    def __init__(self, mode: FakeTensorMode, sizes: Sequence[Any]) -> None:
        super().__init__()
        self._mode = mode
        self._fake_results = FakeResults.shared_by(mode, sizes)
        # With fakes for operands, and the result of each.
        self.calls: list[tuple[OperatorCall, Any]] = []
        # A real tensor and its fake, by the `id` of the real one.
        self.weights: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @contextlib.contextmanager
    def tracing(self, rehearsal: Rehearsal, transcript: Transcript) -> Iterator[None]:
        grad_mode, functions = torch.is_grad_enabled(), _Functions(self, rehearsal, transcript)
        with torch.inference_mode(False), torch.set_grad_enabled(grad_mode), as_compiling():
            with (
                self._mode,
                internals.enable_python_dispatcher(),
                seeing_only_shards(self),
                functions,
                rehearsal.running(),
            ):
                yield

    def faked(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or isinstance(value, FakeTensor):
            return value
        if is_dtensor(value) or is_torchao_tensor(value):
            return value
        if id(value) not in self.weights:
            with internals.without_dispatch_modes(), internals.without_torch_function():
                if type(value) not in _PLAIN_TENSORS or value.layout != torch.strided or value.is_neg():
                    raise _native.Unsupported(f"it uses a {type(value).__name__} that is not a plain tensor")
                self.weights[id(value)] = value, fake_tensor(self._mode, value, value.shape, value.stride())
        return self.weights[id(value)][1]

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if is_for_dtensor(types) or is_for_torchao(types):
            return NotImplemented
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        if not isinstance(func, OpOverload):
            raise _native.Unsupported(f"{func} at {users_line()} has a body of its own")
        if func in _TAKING_CONSTANTS and not isinstance(args[0], FakeTensor):
            return self._note(aten.lift_fresh_copy.default, args, {}, func(*args))
        args, kwargs = map_operands(self.faked, (tuple(args), kwargs or {}))
        about = describe(func)
        if about.is_custom:
            refuse_unless_functional(func)
        if about.is_query:
            return func(*args, **kwargs)
        if func in EQUIVALENTS or (about.native is None and about.decomposes):
            with self:
                result = EQUIVALENTS.get(func, func.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if about.native is None or about.written or torch.Tag.dynamic_output_shape in func.tags:
            result = (
                args[0]
                if func is aten.copy_.default and internals.has_symbolic_sizes(args[0])
                else func(*args, **kwargs)
            )
        else:
            result = self._fake_results.call(func, args, kwargs, about.gives_view)
        if about.is_custom and any(
            kind in str(x.type) for x in schema_of(func).returns for kind in ("int", "float", "bool")
        ):
            raise _native.Unsupported(f"{about.name} at {users_line()} gives a number")
        return self._note(func, args, kwargs, result)

    def _note(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        self.calls.append((OperatorCall(func, tuple(args), kwargs, users_line()), result))
        return result


class _Functions(TorchFunctionMode):
    def __init__(self, tracer: FakeTracer, rehearsal: Rehearsal, transcript: Transcript) -> None:
        super().__init__()
        self._tracer, self._rehearsal, self._transcript = tracer, rehearsal, transcript

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        rehearsal = self._rehearsal
        if rehearsal.stop:
            raise rehearsal.stop
        try:
            return self._transcript.call(func, args, kwargs or {}, lambda: self._call(func, args, kwargs))
        except (internals.DataDependentOutputException, internals.DynamicOutputShapeException) as error:
            reason = f"{error.func.name()} gives a number or a size that depends on data"
            raise rehearsal.abandon(reason, is_about_sizes=False) from error
        except _native.Unsupported as error:
            raise rehearsal.abandon(str(error), is_about_sizes=False) from error
        except Exception as error:
            if rehearsal.passes_errors:
                raise
            raise rehearsal.abandon(f"it cannot be traced at {users_line()}: {summary_of(error)}") from error

    def _call(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        # `x.new(size)` tells a `Size` from the tuple that this would make of it.
        fakes: Any = tuple(x if type(x) is torch.Size else map_operands(self._tracer.faked, x) for x in args)
        kwargs = map_operands(self._tracer.faked, kwargs or {})
        if getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
            functional_form(func, fakes, kwargs)()
            return None
        if is_for_dtensor(map(type, fakes)):
            return func(*fakes, **kwargs)
        if func in KEPT_WHOLE:
            return call_whole(func, *fakes, **kwargs)
        if func is F.linear and fakes:
            return func(as_rows(fakes[0]), *fakes[1:], **kwargs)
        if func is F.scaled_dot_product_attention:
            return whole_attention(*fakes, **kwargs)
        result = (dropout if func is F.dropout or func is torch.dropout else func)(*fakes, **kwargs)
        # `self.total += x` assigns what the operator returns.
        return args[0] if args and result is fakes[0] else result


def users_line() -> str:
    frame: Any = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def summary_of(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
