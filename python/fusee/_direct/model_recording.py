"""Runs a model's Python code on fake tensors under the recorder, without Dynamo."""

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fusee import _native
from fusee._aten.attention import whole_attention
from fusee._aten.dropout import dropout
from fusee._aten.equivalents import KEPT_WHOLE, call_whole
from fusee._aten.fake_results import unbounded_meta
from fusee._aten.oblivious_fakes import as_rows, batch_norm_of_selection, equate_attention_sizes
from fusee._aten.operators import describe
from fusee._aten.torchao import is_torchao_tensor
from fusee._core import internals
from fusee._core.dtensors import is_dtensor, is_for_dtensor
from fusee._core.frozen import ReleasedWeight
from fusee._core.internals import FakeTensor, FakeTensorMode
from fusee._core.options import Options
from fusee._core.weight_names import WeightLabel
from fusee._direct.bodies import with_flat_results
from fusee._direct.effects import Abandon
from fusee._direct.following import tracing_calls
from fusee._direct.formula import Formula
from fusee._direct.possible_views import PossibleViews
from fusee._direct.rehearsal import Rehearsal, about_data
from fusee._direct.trees import Tree
from fusee._direct.witness import TRACING, Followed, as_compiling
from fusee._distributed.functional import functional_form
from fusee._native import Outcome, Snapshot, Transcript, map_operands
from fusee._record.bodies import record_with_bodies
from fusee._record.compiled_graph import Variants
from fusee._record.graph_recording import ABOUT_DATA, GraphRecording
from fusee._record.splitting import SplittingRecorder

aten = torch.ops.aten

_NOT_THE_USERS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_WITHOUT_WEIGHTS = (torch.ops.prim.device.default, aten.lift_fresh.default, aten.lift_fresh_copy.default)
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter, ReleasedWeight)
# Each takes milliseconds to trace, and `tolist` reads one for each element.
_MOST_READS = 1024
# Later versions rewrite each function's bytecode at each switch.
_SWITCHES_TRACING_QUICKLY = sys.version_info < (3, 12)


@dataclass
class ModelCall:
    """Takes the place of Dynamo's graph. Its arguments are the sizes, the call's tensors, and then the weights."""

    followed: Followed
    tree: Tree
    # Gives the tree's leaves.
    leaves: Formula
    first_weight: int
    argument_count: int
    # The arguments with symbols for their sizes, for a symbolic recording.
    symbolic: Sequence[Any] = ()
    snapshot: Snapshot = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        self.inputs = range(self.argument_count)
        self.floats: dict[Any, int] = {}

    def examples(self, arguments: Sequence[Any]) -> list[Any]:
        return list(self.symbolic)

    def weights(self, arguments: Sequence[Any]) -> dict[int, WeightLabel]:
        """A name is as in `named_parameters`, if the compiled object is a module that has the weight."""
        paths, labels = self.snapshot.paths, {}
        for position in range(self.first_weight, len(arguments)):
            weight = self.snapshot.wrappers.get(id(arguments[position]), arguments[position])
            name = paths.get(id(weight), "a tensor of unknown origin").removeprefix("model.")
            labels[position] = WeightLabel(isinstance(weight, torch.nn.Parameter), (name,))
        return labels


def fake_tensor(mode: FakeTensorMode, real: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
    with internals.without_dispatch_modes(), internals.without_torch_function():
        if type(real) not in _PLAIN_TENSORS or real.layout != torch.strided or real.is_neg() or real.is_conj():
            raise _native.Unsupported(f"it uses a {type(real).__name__} that is not a plain tensor")
        meta = unbounded_meta(example.shape, example.stride(), 0, real.dtype)
        # Under `vmap`, `requires_grad_` is refused.
        return FakeTensor(mode, torch.nn.Parameter(meta, real.requires_grad), real.device)


class _ModelRecorder(SplittingRecorder):
    # Gives a real tensor's fake. A tensor subclass reveals the real tensors in it only below the function mode.
    faked: Any = None
    _reads = 0

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.possible_views = PossibleViews(self.values)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        # A fake's `tolist` calls operators from above the function mode, which must not see the recorder's own calls.
        if isinstance(internals.current_function_mode(), _Functions):
            with internals.without_torch_function():
                return self._dispatch(func, types, args, kwargs)
        return self._dispatch(func, types, args, kwargs)

    def _dispatch(self, func: Any, types: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if func not in _WITHOUT_WEIGHTS:
            args, kwargs = map_operands(self.faked, (tuple(args), kwargs or {}))
            self.possible_views.note_reads([args, *kwargs.values()])
            if (about := describe(func)).written and not about.changes_view:
                self.possible_views.note_writes(about.written_tensors(args, kwargs))
        if func is internals.READ_ITEM and getattr(args[0], "constant", None) is None:
            # `flag is True` would be answered without asking the symbol.
            if args[0].dtype is torch.bool:
                raise internals.DataDependentOutputException(func)
            self._reads += 1
            if self._reads > _MOST_READS:
                raise _native.Unsupported(f"it reads more than {_MOST_READS} numbers from tensors")
        # No code of the model's runs below here, and all code runs at half its speed while it is traced.
        with tracing_calls(None) if _SWITCHES_TRACING_QUICKLY else contextlib.nullcontext():
            return super().__torch_dispatch__(func, types, args, kwargs)


class ModelRecording(GraphRecording):
    """The model keeps its real tensors. Each becomes a further argument when the code first uses it.

    Raises Abandon if the code does anything that its witness did not.
    """

    _graph: Any
    _recorder: _ModelRecorder
    _recorder_type = _ModelRecorder

    def _record_keeping_modes(self) -> None:
        grad_mode = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad_mode):
            super()._record_keeping_modes()

    def _add_inputs(self) -> list[Any]:
        self._arguments = self.arguments = [*self._arguments[: self._graph.argument_count + len(self._groups)]]
        self._recorder.faked = self._faked
        self._fakes = super()._add_inputs()
        return self._fakes

    def _fake_like(self, real: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
        return fake_tensor(self._mode, real, example)

    def _faked(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or isinstance(value, FakeTensor):
            return value
        if id(value) not in self._weights:
            if is_dtensor(value) or is_torchao_tensor(value) or internals.is_batched(value):
                return value
            if not self._is_symbolic:
                raise _native.Unsupported("it uses a tensor that its first trace did not")
            self._weights[id(value)] = fake = self._fake_like(value, value)
            with internals.without_torch_function():
                self._recorder.values.add_input(fake, len(self.arguments))
            self.arguments.append(value)
            self._fakes.append(fake)
        return self._weights[id(value)]

    def _interpret(self, known: dict[Any, Any]) -> Sequence[Any]:
        model = self._graph
        self._weights = {id(self.arguments[i]): known[i] for i in model.inputs[model.first_weight :]}
        leaves = model.leaves.of(self._fakes)
        call = model.tree.build(iter(leaves))
        self.outcome = outcome = Outcome(call, model.tree)
        # The model may hold an argument too.
        self.transcript = Transcript(leaves, model.leaves.of(self.arguments))
        rehearsal = Rehearsal(model.followed, model.snapshot, self._mode.shape_env)
        try:
            with as_compiling(), _Functions(self._recorder, rehearsal, self.transcript), rehearsal.running():
                result = model.followed.roots["model"](*call[0], **call[1])
            outcome.finish(result, model.snapshot.paths)
            self._recorder.possible_views.note_reads([outcome.leaves, self._fakes])
        except Abandon as stop:
            raise rehearsal.stop or stop from stop.__cause__
        except ABOUT_DATA as error:
            raise Abandon(about_data(_raising_line(error))) from error
        except Exception as error:
            raise rehearsal.abandon(f"it cannot be traced: {summary_of(error)}") from error
        self._recorder.check_assumptions()
        return [self._faked(x) for x in outcome.leaves if is_computed(x)]


class ModelVariants(Variants):
    """Serves the calls that a plan's own program refuses, as when its arguments overlap, by tracing at their sizes."""

    _graph: Any
    _trace_type = ModelRecording

    def __init__(self, model: ModelCall, general: Any, may_start_over: bool, options: Options) -> None:
        super().__init__(model, options)  # type: ignore[arg-type]
        self._general, self._may_start_over = general, may_start_over

    def _compile(self, *args: Any, **kwargs: Any) -> Any:
        model = self._graph
        with TRACING:
            self._graph = replace(model, snapshot=model.followed.snapshot())
            try:
                return super()._compile(*args, **kwargs)
            except Abandon as stop:
                cause = stop.__cause__
                raise cause if isinstance(cause, _native.NeedsExample) else _native.Unsupported(stop.reason) from None
            finally:
                self._graph = model


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: _ModelRecorder, rehearsal: Rehearsal, transcript: Transcript) -> None:
        super().__init__()
        self._recorder, self._rehearsal, self._transcript = recorder, rehearsal, transcript
        self.is_listing = True

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        rehearsal, recorder = self._rehearsal, self._recorder
        if rehearsal.stop:
            raise rehearsal.stop
        recorder.origin = recorder.line = line = _users_line()
        try:
            run = functools.partial(self._call, func, args, kwargs or {})
            result = self._transcript.call(func, args, kwargs or {}, run) if self.is_listing else run()
            recorder.check_assumptions()
        except ABOUT_DATA as error:
            raise rehearsal.abandon(about_data(line), is_about_sizes=False) from error
        except _native.NeedsExample as error:
            raise rehearsal.abandon(f"{recorder.origin} addresses an argument's storage", False) from error
        except _native.Unsupported as error:
            raise rehearsal.abandon(f"{recorder.origin}: {error}", is_about_sizes=False) from error
        except Exception as error:
            if rehearsal.passes_errors:
                raise
            raise rehearsal.abandon(f"it cannot be traced at {line}: {summary_of(error)}") from error
        return result

    def _call(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        faked = self._recorder.faked
        # `x.new(size)` tells a `Size` from the tuple that this would make of it.
        fakes: Any = tuple(x if type(x) is torch.Size else map_operands(faked, x) for x in args)
        kwargs = map_operands(faked, kwargs)
        if isinstance(func, internals.HigherOrderOperator):
            record = functools.partial(record_with_bodies, self._recorder, func.name(), kwargs=kwargs)
            return with_flat_results(record, fakes, self, faked)
        if getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
            functional_form(func, fakes, kwargs)()
            return None
        if is_for_dtensor(map(type, fakes)):
            return func(*fakes, **kwargs)
        if func in KEPT_WHOLE:
            return call_whole(func, *fakes, **kwargs)
        if func is F.linear and fakes:
            return func(as_rows(fakes[0]), *fakes[1:], **kwargs)
        if func is F.batch_norm and (result := batch_norm_of_selection(*fakes, **kwargs)) is not None:
            return result
        if func is F.scaled_dot_product_attention:
            equate_attention_sizes(*fakes, **kwargs)
            return whole_attention(*fakes, **kwargs)
        result = (dropout if func is F.dropout or func is torch.dropout else func)(*fakes, **kwargs)
        if not self._recorder.note_possible_view(func, fakes, kwargs, result):
            self._recorder.possible_views.note_call(func, fakes, result)
        # `self.total += x` assigns what the operator returns.
        return args[0] if args and result is fakes[0] else result


def is_computed(leaf: Any) -> bool:
    """Whether the program gives this leaf of the result. A formula gives those that follow from the sizes."""
    return isinstance(leaf, torch.Tensor) or _native.example_of(leaf) is None


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _users_line() -> str:
    frame: Any = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _raising_line(error: Exception) -> str:
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(_NOT_THE_USERS)]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "an unknown line"
