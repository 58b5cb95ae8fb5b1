"""The callable behind `fusee.compile`: it finds the plan that holds for a call, or makes one."""

import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

from fusee import _native
from fusee._core.context import INTERCEPTED, current_context
from fusee._core.falling_back import NeedsGradients, fall_back
from fusee._core.options import Options
from fusee._core.weight_names import refuse_unmatched
from fusee._direct.arguments import Arguments, Call, DynamicDims
from fusee._direct.binding import Binding
from fusee._direct.effects import Abandon
from fusee._direct.following import collector_paused
from fusee._direct.plan import LoadedPlan, Plan
from fusee._direct.plan_cache import PlanCache
from fusee._direct.under_dynamo import UnderDynamo, is_beyond_dynamo
from fusee._direct.varying import VaryingSizes
from fusee._direct.witness import TRACING, ChangedInDryRun, Witness, roots_of
from fusee._execute.calibrating import calibrate
from fusee._native import first_difference, first_mismatch

# An argument that is new at every call must not keep adding more.
_MOST_TRACES = 64
# How many runs in a row may set a lazy model up, before that counts as what it does at each call.
_MOST_SETTING_UP = 2
# How often a call that waits for `TRACING` checks whether the model being witnessed may be waiting for this call.
_PATIENCE_SECONDS = 0.05

_is_compiling = torch.compiler.is_compiling
_try_binding = _native.try_binding

# A plan, and a call's values as that takes them.
Found = tuple[LoadedPlan, tuple[Any, ...]]


def as_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    return args, kwargs, current_context()


class CompiledFunction:
    """Without `serves_one`, its caller promises that no dynamic size is ever 1, which makes for a quicker trace."""

    def __init__(
        self, function: Callable[..., Any], dynamic_dims: DynamicDims, options: Options, serves_one: bool = True
    ) -> None:
        self._serves_one = serves_one
        self.function = function
        self.options = options
        # Those of `keep_exact`, for a function: only a run shows which weights it can reach.
        self.unchecked_patterns: tuple[str, ...] = ()
        self._dynamic_dims = dynamic_dims
        self._sizes = VaryingSizes(dynamic_dims, serves_one)
        # Replaced as a whole, so that other threads can go through it meanwhile.
        self._bindings: tuple[Binding, ...] = ()
        self._runs_setting_up = 0
        self._warned: set[str] = set()
        # Whether calls in grad mode go to eager, and what serves the other calls that no trace can.
        self._needs_gradients = False
        self._untraced: Callable[..., Any] | None = None
        options.packed_weights.users.add(self)

    def __reduce__(self) -> Any:
        """A copy traces anew, for its own copy of the model."""
        return CompiledFunction, (self.function, self._dynamic_dims, self.options, self._serves_one)

    def for_function(self, function: Callable[..., Any]) -> "CompiledFunction":
        """Another function of the same model and the same arguments."""
        return CompiledFunction(function, self._dynamic_dims, self.options, self._serves_one)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return self.function(*args, **kwargs)
        return self.serve(args, kwargs)

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = args, kwargs, current_context()
        for binding in self._bindings:
            try:
                values = binding.for_calls and _try_binding(call, binding.for_calls)
                if type(values) is list:
                    return values[0] if binding.loaded.returns_tensor else binding.loaded.result_from(values, call)
                if type(values) is tuple:
                    return binding.loaded.run(values, call)
            except (IndexError, RuntimeError) as error:
                return self._let_model_catch(error, binding.loaded, call)
            if values is False:
                break
        if found := self.find(call):
            try:
                return found[0].run(found[1], call)
            except (IndexError, RuntimeError) as error:
                return self._let_model_catch(error, found[0], call)
        if other := self._other_for(call):
            return other(*args, **kwargs)
        self._calibrate()
        while not TRACING.acquire(timeout=_PATIENCE_SECONDS):
            if (running := Witness.running) and running.may_block:
                return self._run_eagerly(*args, **kwargs)
        try:
            # A trace makes enough objects to start a full collection, which takes as long as the trace itself.
            with collector_paused():
                answer = None if self.find(call) or self._other_for(call) else self._witness_call(call)
        finally:
            TRACING.release()
        return answer[0] if answer else self(*args, **kwargs)

    def prepare(self, call: Call) -> Found:
        """Makes no call: its witness is a dry run. Raises Unsupported if no plan can serve."""
        if found := self.find(call):
            return found
        self._calibrate()
        with TRACING, collector_paused():
            while not (found := self.find(call)):
                arguments = self._admit(call)
                self._add_plan(self._witness(call, arguments, is_dry=True), arguments)
            return found

    def warm_up(self, *args: Any, **kwargs: Any) -> None:
        self.options.serving.clear()
        call = as_call(args, kwargs)
        loaded, flat = self.prepare(call)
        loaded.variant.warm_up(flat)
        # The model's code may treat some sizes apart, as it often does 1. Others it may refuse.
        for size in sorted({1, *self.options.compile_sizes, *self.options.capture_sizes}):
            try:
                other, values = self.prepare(self._resized(call, loaded, size))
                other.variant.warm_up(values)
            except ChangedInDryRun:
                raise
            except (RuntimeError, IndexError, ValueError, AssertionError) as error:
                _native.log(f"no trace for the size {size}: {error}")
        self.options.serving.set()

    def forget_weights(self) -> None:
        self._bindings = tuple(old.without_weights() for old in self._bindings)

    def _calibrate(self) -> None:
        if self.options.awaits_calibration:
            calibrate(
                self.function, self.options, lambda exact: CompiledFunction(self.function, self._dynamic_dims, exact)
            )

    def _resized(self, call: Call, loaded: LoadedPlan, size: int) -> Call:
        """The same call with another batch: every dynamic size that has to change with the first one does."""
        arguments = Arguments(call, self._dynamic_dims.with_varying(loaded.plan.varying))
        leaves = [leaf.value for leaf in arguments.leaves]
        for number, dim in loaded.plan.batch_dims:
            old = leaves[number]
            # The witness computes with these, so an index has to stay one.
            rows = None if isinstance(old, int) else torch.arange(size, device=old.device) % old.shape[dim]
            leaves[number] = size if rows is None else old.index_select(dim, rows).contiguous()
        return arguments.tree.build(iter(leaves))

    def find(self, call: Call) -> Found | None:
        for old in self._bindings:
            if old.loaded.match(call, (), {}) is None:
                continue
            binding = old if old.is_current() else old.renewed()
            if binding is not old or not binding.problem:
                others = tuple(other for other in self._bindings if other is not old)
                self._bindings = (*others, binding) if binding.problem else (binding, *others)
            if not binding.problem and (flat := binding.loaded.match(call, binding.weights, binding.paths)) is not None:
                return binding.loaded, flat
        return None

    def _let_model_catch(self, error: Exception, loaded: LoadedPlan, call: Call) -> Any:
        """An error that depends on data may be one that the model's own code catches, as it then does in eager."""
        if not loaded.plan.may_catch:
            raise error
        try:
            result = self._run_eagerly(*call[0], **call[1])
        except (IndexError, RuntimeError):
            raise error from None
        self._warn_once(f"the model catches an operator's {type(error).__name__}, which compiled code cannot")
        return result

    def _other_for(self, call: Call) -> Callable[..., Any] | None:
        if call[2][-1] is INTERCEPTED:
            self._warn_once(f"cannot compile this call: {INTERCEPTED}")
            return self._run_eagerly
        return self._run_eagerly if self._untraced is None and self._needs_gradients and call[2][0] else self._untraced

    def _witness_call(self, call: Call) -> tuple[Any] | None:
        """Settles how such calls are served. Gives the result, unless the call is still to be made."""
        witness = None
        try:
            arguments = self._admit(call)
            witness = self._witness(call, arguments, is_dry=False)
            if self._add_plan(witness, arguments) and witness.is_repeatable:
                return None
        except _native.Unsupported as reason:
            self._give_up(reason, witness)
        if witness is None or witness.is_dry:
            return None
        _native.count("fallback_calls" if self._other_for(call) else "witness_calls", 1)
        return (witness.result,)

    def _admit(self, call: Call) -> Arguments:
        """Checks that this call may have another trace."""
        if call[2][-1] is INTERCEPTED:
            raise _native.Unsupported(INTERCEPTED)
        arguments = Arguments(call, self._dynamic_dims)
        if not self._bindings:
            self._dynamic_dims.refuse_unused(call)
            return arguments
        reason = self._why_none_holds(call)
        self.options.refuse_if_serving(reason)
        if len(self._bindings) >= _MOST_TRACES:
            raise _native.Unsupported(f"it has been traced {_MOST_TRACES} times, and now {reason}")
        _native.log(f"tracing again, since {reason}")
        return arguments

    def _why_none_holds(self, call: Call) -> str:
        for binding in self._bindings:
            if binding.loaded.match(call, (), {}) is not None:
                return binding.problem or "an argument is one of the model's own objects"
        pairs = [
            (old.arguments, Arguments(call, self._dynamic_dims.with_varying(old.loaded.plan.varying)))
            for old in self._bindings
        ]
        nearest, arguments = min(pairs, key=lambda pair: len(pair[0].items() ^ pair[1].description.items()))
        if difference := first_difference(nearest, arguments.description):
            return difference
        sizes = ", ".join(f"{leaf.name} {leaf.sizes}" for leaf in arguments.leaves if leaf.dynamic)
        return f"the model's code assumed of the sizes what does not hold for {sizes}"

    def _witness(self, call: Call, arguments: Arguments, is_dry: bool) -> Witness:
        start = time.perf_counter()
        witness = Witness(
            roots_of(self.function, arguments, self.options.device), call, arguments, is_dry, bool(self._bindings)
        )
        _native.log(f"witnessed the call in {1000 * (time.perf_counter() - start):.1f} ms")
        if witness.has_live_dropout and "dropout" not in self._warned:
            self._warned.add("dropout")
            message = "fusee: dropout is live, so the results are random. For inference, call `model.eval()` first."
            warnings.warn(message, UserWarning, stacklevel=1)
        return witness

    def _add_plan(self, witness: Witness, arguments: Arguments) -> bool:
        """Returns False if the model is still setting itself up, so that the next run has to be witnessed too."""
        self._runs_setting_up = self._runs_setting_up + 1 if witness.setting_up else 0
        if 0 < self._runs_setting_up <= _MOST_SETTING_UP:
            _native.log(f"no trace yet, since {witness.setting_up}")
            return False
        if witness.setting_up and witness.is_dry:
            raise ChangedInDryRun("its state again and again")
        if reason := witness.refusal or witness.setting_up:
            raise _native.Unsupported(reason)
        if witness.needs_gradients:
            raise NeedsGradients
        refuse_unmatched(self.unchecked_patterns, witness.snapshot.paths_of_weights())
        self.unchecked_patterns = ()
        start, call = time.perf_counter(), arguments.rebuilt()
        opened = self._sizes.opened(call)
        self._sizes.note(opened)
        cache = self._open_cache(witness, opened)
        if cache and (plan := _load(cache, witness, call)):
            self._sizes.note(opened, plan.varying)
            unfound: dict[str, torch.Tensor] = {}
            _native.log(f"loaded the trace in {1000 * (time.perf_counter() - start):.1f} ms")
        else:
            plan, unfound = self._trace(witness, call, opened)
            _native.count("graphs", 1)
            if unfound:
                _native.log("the trace is not cached: it reads a tensor that another process could not find")
            elif cache:
                cache.store(plan)
        if plan.problem:
            fall_back(plan.problem, self.options)
        described = Arguments(call, self._dynamic_dims.with_varying(plan.varying)).description
        loaded = LoadedPlan(plan, witness.followed, self.options)
        binding = Binding(loaded, described, witness.snapshot.description, unfound)
        self._bindings = (binding.renewed(witness.snapshot), *self._bindings)
        _native.count("compile_seconds", time.perf_counter() - start)
        return True

    def _open_cache(self, witness: Witness, opened: Arguments) -> PlanCache | None:
        if not self.options.cache or not _native.has_cache():
            return None
        extensions = sys.modules.get("fusee._record.extensions")
        if extensions and extensions.Extensions.in_force:
            _native.log("the trace is not cached: a fusee.Library may change it")
            return None
        return PlanCache(witness, opened, self._dynamic_dims, self.options)

    def _trace(self, witness: Witness, call: Call, opened: Arguments) -> tuple[Plan, dict[str, torch.Tensor]]:
        from fusee._direct.planning import make_plan

        known = {None, *(binding.loaded.plan.problem for binding in self._bindings)}
        stop = Abandon("", is_about_sizes=True)
        for arguments, ones in self._sizes.ways(call, opened):
            # What depends on data at one size does so at all, unless that data is itself made of a size.
            if not stop.is_about_sizes and any(leaf.dynamic for leaf in arguments.leaves):
                continue
            try:
                plan, unfound = make_plan(witness, arguments, self.options, ones)
                if plan.matcher().match(call, (), {}) is None:
                    raise Abandon("its trace does not hold for the very call that was traced", is_about_sizes=True)
                if arguments.varying and plan.problem not in known:
                    raise Abandon(str(plan.problem), is_about_sizes=True)
                return plan, unfound
            except Abandon as failure:
                stop = failure
                _native.log(f"a trace was abandoned, since {stop.reason}")
                if stop.has_effect:
                    break
        raise _native.Unsupported(stop.reason) from stop.__cause__

    def _give_up(self, reason: _native.Unsupported, witness: Witness | None) -> None:
        if isinstance(reason, NeedsGradients):
            fall_back(f"cannot compile this call: {reason}", self.options)
            self._needs_gradients = True
            return
        self.options.refuse_if_serving(str(reason))
        problem = f"cannot trace this call once for all: {reason}"
        if witness and is_beyond_dynamo(witness):
            fall_back(problem, self.options)
            self._untraced = self._run_eagerly
        else:
            fall_back(problem, self.options, "under torch.compile")
            self._untraced = UnderDynamo(self.function, self.options, witness)

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warned:
            fall_back(problem, self.options)
            self._warned.add(problem)

    def _run_eagerly(self, *args: Any, **kwargs: Any) -> Any:
        _native.count("fallback_calls", 1)
        return self.function(*args, **kwargs)


def _load(cache: PlanCache, witness: Witness, call: Call) -> Plan | None:
    for plan in cache.plans():
        flat = plan.matcher().match(call, (), witness.snapshot.paths)
        problem = (
            "it does not hold for these sizes" if flat is None else first_mismatch(plan.listing, witness.listing, flat)
        )
        if not problem:
            _native.count("cache_hits", 1)
            return plan
        _native.log(f"cache miss for the trace: {problem}")
    _native.count("cache_misses", 1)
    return None
