"""Runs a call for real, and notes what it reads, calls and changes. No trace is used unless it does the same."""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fusee import _native
from fusee._aten.padded_encoder import with_eager_padding
from fusee._aten.torchao import is_for_torchao
from fusee._core import internals
from fusee._core.context import current_context
from fusee._core.dtensors import refuse_split_heads, seeing_only_shards
from fusee._core.gpu_switches import gpu_switches
from fusee._core.internals.names import COLLECTIVE_MODULES
from fusee._core.locks import new_lock
from fusee._core.patching import patched
from fusee._direct.arguments import Arguments, Call
from fusee._direct.bodies import WITH_BODIES, with_flat_results, witness_bodies
from fusee._direct.bytecode import has_except_clause
from fusee._direct.effects import Abandon, Effects
from fusee._direct.following import Follower, tracing_calls
from fusee._direct.purity import is_library
from fusee._direct.reading import Reading
from fusee._direct.snapshot import Setting
from fusee._direct.trees import Kind
from fusee._direct.watch import Change
from fusee._distributed.functional import functional_form
from fusee._native import Outcome, Snapshot, Transcript, kind_of, tensors_in

_COLLECTIVES = ("torch.distributed.distributed_c10d", *COLLECTIVE_MODULES)
# Held by a witness and by a trace, which change settings of PyTorch's that all threads share.
TRACING = new_lock()


def _dropping(position: int, name: str, switch: str | None = None, default: bool = True) -> Callable[..., bool]:
    """Tells from a function's arguments whether it drops anything. The switch for training follows the share."""

    def is_live(*args: Any, **kwargs: Any) -> bool:
        share = args[position] if position < len(args) else kwargs.get(name, 0)
        return bool(share and (not switch or (args[position + 1 :] or [kwargs.get(switch, default)])[0]))

    return is_live


_DROPPING: dict[Any, Callable[..., bool]] = {
    **dict.fromkeys((F.dropout, F.dropout1d, F.dropout2d, F.dropout3d), _dropping(1, "p", "training")),
    **dict.fromkeys((F.alpha_dropout, F.feature_alpha_dropout), _dropping(1, "p", "training", default=False)),
    torch.dropout: _dropping(1, "p", "train"),
    F.scaled_dot_product_attention: _dropping(4, "dropout_p"),
    F.multi_head_attention_forward: lambda *args, training=True, **_: bool(training and args[10]),
}


def roots_of(function: Callable[..., Any], arguments: Arguments, device: str | None) -> dict[str, Any]:
    """Where a snapshot starts. The code of the arguments' classes is state like the model's."""
    nodes = [node for _, node in arguments.tree.walk()]
    kinds = [
        x.facts if x.kind is Kind.CONSTANT and (callable(x.facts) or isinstance(x.facts, enum.Enum)) else x.type
        for x in nodes
    ]
    may_use_cuda = torch.cuda.is_initialized() or str(device).startswith("cuda")
    return {
        "model": function,
        "PyTorch's forward hooks": internals.GLOBAL_FORWARD_HOOKS,
        "PyTorch's forward pre-hooks": internals.GLOBAL_FORWARD_PRE_HOOKS,
        "PyTorch's switches for determinism and TF32": Setting(lambda: str(gpu_switches())) if may_use_cuda else None,
        "the arguments' classes": tuple(
            x for x in dict.fromkeys(kinds) if not is_library(getattr(x, "__module__", ""))
        ),
    }


@contextlib.contextmanager
def as_compiling() -> Iterator[None]:
    """Libraries ask `torch.compiler.is_compiling` before they look at a tensor's values."""
    with internals.compiling_flag_set(), internals.bodies_left_uncompiled(), with_eager_padding():
        yield


class ChangedInDryRun(RuntimeError):
    def __str__(self) -> str:
        return (
            f"fusee: the model has changed {self.args[0]} in a run that computes no results, so its state may be wrong "
            "now. Such a run is made by `warm_up`, and for a model with collectives or released weights. If the model "
            "only sets itself up at its first call, make that call before. If it changes its state at each call, use "
            "torch.compile."
        )


class Followed(NamedTuple):
    """What a trace needs to know of its witness."""

    roots: dict[str, Any]
    reading: Reading
    # The lines that have run, by the `id` of their code.
    lines: dict[int, set[int]]
    # Whether the model has caught an operator's error.
    has_raised: bool

    def snapshot(self) -> Snapshot:
        """Of the model as it is now."""
        return Snapshot(self.roots, self.reading)


class Witness:
    """One run. If it `is_dry`, as `Effects` explains, `result` means nothing, and the arguments stay as they are.

    If it has neither a `refusal` nor `setting_up`, a trace can be checked against `listing`, and holds for `snapshot`.
    """

    # Their callers take a lock, so there is one at most.
    running: "Witness | None" = None

    def __init__(
        self, roots: dict[str, Any], call: Call, arguments: Arguments, is_dry: bool, has_settled: bool = False
    ) -> None:
        """If the model `has_settled` before, any change may be a rare one, as when it grows a table."""
        self.roots, self._has_settled = roots, has_settled
        self.refusal: str | None = None
        self.needs_gradients = False
        self.result: Any = None
        self._stack = contextlib.ExitStack()
        self._follower = follower = Follower(roots, self._leave)
        self.reading, self.objects = follower.reading, follower.snapshot.objects
        is_dry = is_dry or follower.snapshot.has_partial_weights
        leaves = [leaf.value for leaf in arguments.leaves]
        self._effects = Effects(is_dry, leaves, follower.unfollowed)
        self._functions = functions = _Functions(Transcript(leaves), follower, self._effects)
        call = arguments.rebuilt() if is_dry else call
        outcome, layouts = Outcome(call, arguments.tree), _layouts(leaves)
        generators = {x: x.get_state() for x in (torch.default_generator, *torch.cuda.default_generators)}

        Witness.running = self
        try:
            self._run(roots["model"], call)
        finally:
            Witness.running = None

        self.is_dry = self._effects.is_dry
        self.has_live_dropout, self.has_raised = functions.has_live_dropout, functions.transcript.has_raised
        self.followed = Followed(roots, self.reading, follower.lines, self.has_raised)
        # What it changed, if it only set the model up, as a lazy one's first run does. Later runs will differ from it.
        self.setting_up = self._judge_changes()
        drawn = [x for x, old in generators.items() if self._effects.has_drawn and not torch.equal(old, x.get_state())]
        for generator in drawn if self.is_dry and not self.setting_up else ():
            generator.set_state(generators[generator])
        if current_context() != call[2] or _layouts(leaves) != layouts:
            self._refuse("it changes one of PyTorch's settings, or the sizes of an argument")
        self._refuse(
            follower.refusal or functions.transcript.refusal or self._effects.refusal or follower.snapshot.refusal
        )
        if not self.setting_up and not self.refusal:
            self._conclude(outcome, arguments)
        if self.is_dry and not is_dry and outcome.changed:
            raise ChangedInDryRun("an argument")
        has_effects = self._effects.has_any or drawn or outcome.changed
        own = (code for code in self.reading.codes if code.co_filename in self.reading.files)
        self.may_catch = not has_effects and any(map(has_except_clause, own))
        # Whether compiled code may still answer this call.
        self.is_repeatable = self.is_dry or not has_effects

    @property
    def may_block(self) -> bool:
        """For other threads: whether the run has met something unknown, such as a lock, and so may wait for them."""
        return bool(self._follower.refusal or self._follower.snapshot.refusal)

    def _refuse(self, reason: str | None) -> None:
        self.refusal = self.refusal or reason

    def _run(self, function: Callable[..., Any], call: Call) -> None:
        effects = seeing_only_shards(self._effects)
        try:
            with self._stack as stack:
                for context in (as_compiling(), effects, self._functions, tracing_calls(self._follower.on_call)):
                    stack.enter_context(context)
                self.result = function(*call[0], **call[1])
        except Abandon as stop:
            self._refuse(stop.reason)
        except RuntimeError as error:
            refuse_split_heads(getattr(function, "__self__", function), error)
            raise

    def _leave(self) -> None:
        """The rest of the call runs as if Fusee were not there."""
        if self._effects.is_dry:
            raise Abandon(str(self._follower.refusal))
        if internals.current_function_mode() is self._functions and internals.current_dispatch_mode() is self._effects:
            self._stack.close()

    def _judge_changes(self) -> str | None:
        before = self._follower.snapshot
        changes = before.watch.changes()
        if not changes:
            return "it fills a cache" if self._functions.has_filled_cache else None
        may_settle = self._has_settled or before.has_lazy_weights or any(x.is_initialisation for x in changes)
        lasting = [] if may_settle else changes
        first = changes[0]
        if self.is_dry and (self._effects.has_any or lasting):
            kept = [x for x in Snapshot(self.roots, self.reading).tensors.values() if id(x) not in before.paths]
            if lasting or not self._effects.make_real(kept):
                raise ChangedInDryRun(first.path)
        self._refuse(first.as_reason() if lasting else None)
        return None if lasting else first.as_reason()

    def _conclude(self, outcome: Outcome, arguments: Arguments) -> None:
        before, leaves = self._follower.snapshot, [leaf.value for leaf in arguments.leaves]
        self.snapshot = after = Snapshot(self.roots, self.reading)
        self._refuse(after.refusal)
        for path, tensor in after.tensors.items():
            if (
                before.description.get(before.paths.get(id(tensor), ""), after.description[path])
                != after.description[path]
            ):
                self._refuse(Change(f"the layout of {path}", tensor, tensor).as_reason())
        try:
            outcome.finish(self.result, after.paths)
        except _native.Unsupported as reason:
            return self._refuse(str(reason))
        self.takes_held = any(id(x) in after.paths for x in [*leaves, *outcome.containers])
        for tensor in tensors_in(outcome.leaves):
            if vars(tensor) and id(tensor) not in after.paths and not any(tensor is x for x in leaves):
                self._refuse(f"it gives a result the attribute {min(vars(tensor))}")
        self.read_attributes = frozenset(self.reading.attributes)
        for leaf in arguments.leaves:
            own = getattr(leaf.value, "__dict__", {}).keys()
            if read := own if kind_of(leaf.value) in self.reading.reflected else own & self.read_attributes:
                self._refuse(f"it may read {leaf.name}.{min(read)}, and a tensor's own attributes are not watched")
        for place, owner, name in arguments.unread():
            if self.reading.may_read(kind_of(owner), name):
                self._refuse(f"it may read {place}, whose state Python cannot see")
        self.needs_gradients = any(x.grad_fn is not None for x in tensors_in([*outcome.leaves, *leaves]))
        self.listing = self._functions.transcript.finish(outcome, after.paths)


class _Functions(TorchFunctionMode):
    def __init__(self, transcript: Transcript, follower: Follower, effects: Effects) -> None:
        super().__init__()
        self.transcript, self._follower, self._effects = transcript, follower, effects
        self.is_listing = True
        self.has_live_dropout = False
        self.has_filled_cache = False

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, internals.HigherOrderOperator) and func.name() in WITH_BODIES:
            return with_flat_results(functools.partial(self._run_bodies, func.name()), args, self, lambda x: x)
        run = functools.partial(func, *args, **kwargs)
        if (
            self._effects.is_dry
            and _native.reads_values(getattr(func, "__name__", ""))
            and self._effects.is_placeholder(args)
        ):
            raise Abandon(f"a tensor's {func.__name__} gives a number that depends on data")
        self.has_filled_cache |= self._follower.is_filling_cache
        if func in _DROPPING:
            self.has_live_dropout |= _DROPPING[func](*args, **kwargs)
        elif getattr(func, "__module__", None) in _COLLECTIVES and self._hold_back():
            run = functools.partial(self._pass_over, func, args, kwargs) if func.__module__ == _COLLECTIVES[0] else run
        # The snapshot has torchao's version, and all attributes of its objects.
        with self._follower.unfollowed() if is_for_torchao(types) else contextlib.nullcontext():
            return self.transcript.call(func, args, kwargs, run) if self.is_listing else run()

    def _run_bodies(self, name: str, args: list[Any]) -> list[Any]:
        transcript, effects = self.transcript, self._effects

        def survey(body: Any, *operands: Any) -> list[Any]:
            try:
                with patched(effects, "is_surveying", True):
                    return body(*operands)
            except (Exception, Abandon) as error:
                transcript.refusal = transcript.refusal or f"a body of {name} fails without its data: {error}"
                return []

        results = witness_bodies(name, args, survey, effects.is_dry or effects.is_surveying)
        results = [x.clone() if isinstance(x, torch.Tensor) else x for x in results]
        if effects.is_dry:
            effects.note_held_back(tensors_in(results))
        return results

    def _pass_over(self, collective: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        try:
            functional_form(collective, args, kwargs)
        except _native.Unsupported as reason:
            raise Abandon(str(reason)) from None
        self._effects.note_held_back(tensors_in([*args, *kwargs.values()]))

    def _hold_back(self) -> bool:
        """The other ranks may be running compiled code, whose collectives differ from eager's."""
        effects = self._effects
        effects.is_dry = effects.is_dry or not (effects.has_any or self._follower.snapshot.watch.changes())
        return effects.is_dry


def _layouts(leaves: list[Any]) -> list[Any]:
    return [(x.shape, x.stride(), x.requires_grad) for x in tensors_in(leaves)]
