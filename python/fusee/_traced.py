"""The callable behind `fusee.compile`: it finds the plan that holds for a call, or makes one."""

import contextlib
import dataclasses
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards

from fusee import _native
from fusee._arguments import Arguments, Call, DynamicDims, Ones
from fusee._falling_back import fall_back
from fusee._options import Options
from fusee._plan import LoadedPlan, Plan
from fusee._plan_cache import PlanCache
from fusee._snapshot import Snapshot, first_difference

# An argument that is new at every call must not keep adding more.
_MOST_TRACES = 64
# Tracing changes settings of PyTorch's that all threads share.
_TRACING = threading.RLock()

_is_compiling = torch.compiler.is_compiling
_is_grad_enabled = torch.is_grad_enabled
_is_autocasting = torch._C._is_any_autocast_enabled
_default_dtype = torch.get_default_dtype
_is_profiling = torch._C._autograd._profiler_enabled
_is_unchanged = _native.is_unchanged


def _autocast_state() -> tuple[Any, ...]:
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda"))


def as_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    return args, kwargs, (_is_grad_enabled(), _is_autocasting() and _autocast_state(), _default_dtype())


@dataclasses.dataclass(frozen=True)
class Binding:
    """A plan, and the model as it was when last looked at. `problem` says why the plan does not hold for that."""

    loaded: LoadedPlan
    arguments: dict[str, str]
    unfound: dict[str, torch.Tensor]
    watched: tuple[Any, ...] = ([], [], [])
    weights: tuple[torch.Tensor, ...] = ()
    # Notices a change of dtype, sizes or strides in place, and a DTensor's new shard.
    has_layouts: Callable[..., bool] = lambda *_: False
    problem: str | None = None

    def renewed(self, function: Callable[..., Any]) -> "Binding":
        plan, snapshot = self.loaded.plan, Snapshot(function)
        plan.reading.extend(snapshot)
        tensors = snapshot.tensors | self.unfound
        weights = tuple(tensors[path] for path in plan.weights if path in tensors)
        guards = TensorGuards(*weights, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        problem = (
            None
            if plan.description == snapshot.description
            else first_difference(plan.description, snapshot.description)
        )
        watched = *snapshot.watched, bytearray(4 * sum(map(len, snapshot.watched)))
        shards = snapshot.shards

        def has_shards(*weights: torch.Tensor) -> bool:
            return all(whole._local_tensor is shard for whole, shard in shards) and guards.check(*weights)

        check = has_shards if shards else guards.check
        return dataclasses.replace(self, watched=watched, weights=weights, has_layouts=check, problem=problem)


class Traced:
    """Without `serves_one`, its caller promises that no dynamic size is ever 1, which makes for a quicker trace."""

    def __init__(
        self, function: Callable[..., Any], dynamic_dims: DynamicDims, options: Options, serves_one: bool = True
    ) -> None:
        self._serves_one = serves_one
        self.function = function
        self.options = options
        self._dynamic_dims = dynamic_dims
        # Replaced as a whole, so that other threads can go through it meanwhile.
        self._bindings: tuple[Binding, ...] = ()
        # What serves the calls that no trace can: those with grad mode on, and all.
        self._with_gradients: Callable[..., Any] | None = None
        self._untraced: Callable[..., Any] | None = None
        options.packed_weights.users.add(self)

    def __reduce__(self) -> Any:
        """A copy traces anew, for its own copy of the model."""
        return Traced, (self.function, self._dynamic_dims, self.options, self._serves_one)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return self.function(*args, **kwargs)
        call = args, kwargs, (_is_grad_enabled(), _is_autocasting() and _autocast_state(), _default_dtype())
        for binding in self._bindings:
            loaded = binding.loaded
            flat = loaded.match(call, binding.weights)
            if flat is not None and not binding.problem:
                if not (_is_unchanged(*binding.watched) and binding.has_layouts(*binding.weights)):
                    break
                if loaded.shortcut and not _is_profiling() and (results := loaded.shortcut(flat)):
                    return results[0]
                return loaded.run(flat, call)
        # Asking a compiled module for its truth would ask for its length.
        other: Any = self._with_gradients if self._untraced is None and _is_grad_enabled() else self._untraced
        try:
            found = self.prepare(call) if other is None else self._find(call)
        except _native.Unsupported as reason:
            found, other = None, self._give_up(reason)
        return found[0].run(found[1], call) if found else other(*args, **kwargs)

    def prepare(self, call: Call) -> tuple[LoadedPlan, tuple[Any, ...]]:
        """The plan for a call, and the call's values as that takes them."""
        if found := self._find(call):
            return found
        with _TRACING:
            return self._find(call) or self._add_plan(call)

    def warm_up(self, *args: Any, **kwargs: Any) -> None:
        self.options.serving.clear()
        call = as_call(args, kwargs)
        loaded, flat = self.prepare(call)
        loaded.pack(flat)
        # The model's code may treat some sizes apart, as it often does 1. Others it may refuse.
        for size in sorted({1, *self.options.compile_sizes, *self.options.capture_sizes}):
            try:
                other, values = self.prepare(self._resized(call, loaded, size))
                other.pack(values)
            except (RuntimeError, IndexError, ValueError, AssertionError) as error:
                _native.log(f"no trace for the size {size}: {error}")
        self.options.serving.set()

    def forget_weights(self) -> None:
        self._bindings = tuple(Binding(old.loaded, old.arguments, old.unfound) for old in self._bindings)

    def _resized(self, call: Call, loaded: LoadedPlan, size: int) -> Call:
        """The same call with another batch: every dynamic size that has to change with the first one does."""
        arguments = Arguments(call, self._dynamic_dims)
        leaves = [leaf.value for leaf in arguments.leaves]
        for number, dim in loaded.plan.batch_dims:
            old = leaves[number]
            leaves[number] = (
                size if isinstance(old, int) else old.new_empty([*old.shape[:dim], size, *old.shape[dim + 1 :]])
            )
        return arguments.tree.build(iter(leaves))

    def _find(self, call: Call) -> tuple[LoadedPlan, tuple[Any, ...]] | None:
        for old in self._bindings:
            if old.loaded.match(call, ()) is None:
                continue
            binding = old
            if not (_is_unchanged(*old.watched) and old.has_layouts(*old.weights)):
                binding = old.renewed(self.function)
            if binding is not old or not binding.problem:
                others = tuple(other for other in self._bindings if other is not old)
                self._bindings = (*others, binding) if binding.problem else (binding, *others)
            if not binding.problem:
                return binding.loaded, binding.loaded.match(call, binding.weights)
        return None

    def _why_none_holds(self, call: Call, arguments: Arguments) -> str:
        for binding in self._bindings:
            if binding.loaded.match(call, ()) is not None:
                return str(binding.problem)
        if all(binding.arguments != arguments.description for binding in self._bindings):
            known = (binding.arguments for binding in self._bindings)
            nearest = min(known, key=lambda old: len(old.items() ^ arguments.description.items()))
            return str(first_difference(nearest, arguments.description))
        sizes = ", ".join(f"{leaf.name} {leaf.sizes}" for leaf in arguments.leaves if leaf.dynamic)
        return f"the model's code assumed of the sizes what does not hold for {sizes}"

    def _add_plan(self, call: Call) -> tuple[LoadedPlan, tuple[Any, ...]]:
        start = time.perf_counter()
        arguments = Arguments(call, self._dynamic_dims)
        if self._bindings:
            reason = self._why_none_holds(call, arguments)
            self.options.refuse_if_serving(reason)
            if len(self._bindings) >= _MOST_TRACES:
                raise _native.Unsupported(f"it has been traced {_MOST_TRACES} times, and now {reason}")
            _native.log(f"tracing again, since {reason}")
        cache = self._open_cache(arguments)
        found = self._load(cache, call, arguments) if cache else None
        if found:
            _native.log(f"loaded the trace in {1000 * (time.perf_counter() - start):.1f} ms")
        is_first = all(binding.arguments != arguments.description for binding in self._bindings)
        if not found and is_first and self._serves_one and _has_stand_ins(arguments):
            # What fails only for the sizes that stand in for this call's is no fault. The rest fails again below.
            with contextlib.suppress(Exception):
                found = self._trace(cache, call, arguments, Ones.STAND_IN)
        if not found and self._serves_one:
            found = self._trace(cache, call, arguments, Ones.FIXED)
        found = found or self._trace(cache, call, arguments, Ones.APART)
        _native.count("compile_seconds", time.perf_counter() - start)
        if not found:
            raise _native.Unsupported("its trace does not hold for the very call that was traced")
        for built in found[0].plan.pieces:
            built.builds = dict.fromkeys(built.builds)  # type: ignore[assignment]  # The runners have the programs now.
        return found

    def _open_cache(self, arguments: Arguments) -> PlanCache | None:
        if not self.options.cache or not _native.has_cache():
            return None
        snapshot = Snapshot(self.function)
        extensions = sys.modules.get("fusee._extensions")
        if extensions and extensions.Extensions.in_force:
            _native.log("the trace is not cached: a fusee.Library may change it")
        elif not snapshot.is_described:
            _native.log("the trace is not cached: the model holds an object whose state Python cannot see")
        else:
            return PlanCache(snapshot, arguments, self._dynamic_dims, self.options)
        return None

    def _load(self, cache: PlanCache, call: Call, arguments: Arguments) -> tuple[LoadedPlan, tuple[Any, ...]] | None:
        for plan in cache.plans():
            if _native.Matcher(plan.arguments, plan.places, plan.expected, plan.margins).match(call, ()) is None:
                _native.log("cache miss for the trace: it does not hold for these sizes")
                continue
            binding = Binding(LoadedPlan(plan, self.options), arguments.description, {}).renewed(self.function)
            if not binding.problem:
                _native.count("cache_hits", 1)
                return self._adopt(binding, call)
            _native.log(f"cache miss for the trace: {binding.problem}")
        _native.count("cache_misses", 1)
        return None

    def _trace(
        self, cache: PlanCache | None, call: Call, arguments: Arguments, ones: Ones
    ) -> tuple[LoadedPlan, tuple[Any, ...]] | None:
        from fusee._planning import Planner

        planner = Planner(self.function, arguments, self.options, ones)
        plan: Plan = planner.plan
        _native.count("graphs", 1)
        if planner.unfound or plan.reading.unnamed:
            _native.log("the trace is not cached: it reads a tensor or a namespace that another process could not find")
        elif cache:
            cache.store(plan)
        binding = Binding(LoadedPlan(plan, self.options), arguments.description, planner.unfound)
        return self._adopt(binding.renewed(self.function), call)

    def _adopt(self, binding: Binding, call: Call) -> tuple[LoadedPlan, tuple[Any, ...]] | None:
        plan = binding.loaded.plan
        for built in plan.pieces:
            if built.problem:
                fall_back(built.problem, self.options)
        if binding.problem:
            raise _native.Unsupported(f"it has an effect in Python, which later calls would lack: {binding.problem}")
        _native.count("pieces", len(plan.steps))
        self._bindings = (binding, *self._bindings)
        flat = binding.loaded.match(call, binding.weights)
        return None if flat is None else (binding.loaded, flat)

    def _give_up(self, reason: Exception) -> Callable[..., Any]:
        from fusee._dynamo_graph import NeedsGradients

        if isinstance(reason, NeedsGradients):
            fall_back(f"cannot compile this call: {reason}", self.options)
            self._with_gradients = self._run_eagerly
            return self._run_eagerly
        self.options.refuse_if_serving(str(reason))
        fall_back(f"cannot trace this call once for all: {reason}", self.options, "under torch.compile")
        self._untraced = torch.compile(self.function, backend="fusee", options=self.options.for_dynamo())
        return self._untraced

    def _run_eagerly(self, *args: Any, **kwargs: Any) -> Any:
        _native.count("fallback_calls", 1)
        return self.function(*args, **kwargs)


def _has_stand_ins(arguments: Arguments) -> bool:
    return any(leaf.sizes[dim] == 1 for leaf in arguments.leaves for dim in leaf.dynamic)
