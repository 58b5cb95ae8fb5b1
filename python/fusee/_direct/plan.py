"""What one trace becomes: a program, the calls that it holds for, and how its outputs give the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusee import _native
from fusee._core.options import Options
from fusee._direct.formula import FROM_DATA, Formula
from fusee._direct.trees import Kind, Path, Tree
from fusee._direct.witness import Followed
from fusee._execute.compiled_program import CompiledProgram
from fusee._native import Snapshot


@dataclass
class Plan:
    """Plain data, for the cache. The program takes a call's values: its sizes, its tensors, and then the weights."""

    arguments: Tree
    # Gives the leaves of `arguments`.
    leaves: Formula
    # As `_native.Matcher` takes them.
    places: list[int]
    expected: list[Any]
    margins: list[Any]
    takes_held: bool
    read_attributes: frozenset[str]
    # The number of an argument's leaf, and its dimension, wherever that is the batch.
    batch_dims: list[tuple[int, int]]
    # The paths of the weights in a snapshot.
    weights: list[str]
    # Whether the code has an `except` clause, and a call that fails may be made again.
    may_catch: bool
    # What a witness has to do, as `_native.Transcript` gives it.
    listing: tuple[Any, ...]
    # The dimensions that are dynamic because they were seen to vary.
    varying: dict[Path, frozenset[int]]
    build: CompiledProgram
    # The operators that it leaves to PyTorch for lack of a kernel.
    problem: str | None
    # As `Outcome` has them.
    results: Tree
    changed: list[Path]
    # For each leaf of `results`, where FROM_DATA is the program's next output. None if the program gives them all.
    outputs: list[Formula] | None

    def matcher(self) -> Any:
        facts = self.arguments, self.places, self.expected, self.margins, self.read_attributes, self.takes_held
        return _native.Matcher(*facts)


class LoadedPlan:
    def __init__(self, plan: Plan, followed: Followed, options: Options) -> None:
        self.plan, self.followed, self._options = plan, followed, options
        self.matcher = plan.matcher()
        self.match = self.matcher.match
        self.variant: Any = plan.build.load(options)
        self._others: Any = None
        references = [node.facts for _, node in plan.results.walk() if node.kind is Kind.ARGUMENT]
        # The model's own objects among the results, by their paths.
        self._returned: dict[str, Any] = {path[1]: None for path in references if path[0] == _native.HELD_OBJECTS}
        self.returns_tensor = plan.results.kind is Kind.TENSOR
        self._may_start_over = plan.build.may_start_over
        # The runner, if it alone can give a call's outputs.
        is_plain = self.variant.runs_alone and not plan.build.program.reads_numbers and plan.outputs is None
        self.runner = self.variant.runner if is_plain else None
        plan.build = None  # type: ignore[assignment]  # The runner has the program now.

    def find_returned(self, snapshot: Snapshot) -> None:
        for value in snapshot.objects if self._returned else ():
            if (path := snapshot.paths[id(value)]) in self._returned:
                self._returned[path] = value

    def run(self, flat: tuple[Any, ...], call: Any) -> Any:
        try:
            outputs = None if self._may_start_over else self.variant.run(flat)
        except _native.CheckFailed:
            outputs = None
        if outputs is None and (outputs := self._run_others(flat)) is None:
            _native.count("fallback_calls", 1)
            return self.followed.roots["model"](*call[0], **call[1])
        if self.plan.outputs is not None:
            computed = iter(outputs)
            outputs = [next(computed) if x == FROM_DATA else x.of(flat) for x in self.plan.outputs]
        return self.result_from(outputs, call)

    def result_from(self, outputs: Sequence[Any], call: Any) -> Any:
        if self.returns_tensor:
            return outputs[0]
        result = _native.build_tree(self.plan.results, outputs, (*call, self._returned))
        if self.plan.changed:
            result, *contents = result
            _native.repeat_changes(call, self.plan.changed, contents)
        return result

    def _run_others(self, flat: tuple[Any, ...]) -> Sequence[Any] | None:
        if self._others is None:
            from fusee._direct.model_recording import ModelCall, ModelVariants

            plan = self.plan
            model = ModelCall(self.followed, plan.arguments, plan.leaves, len(flat) - len(plan.weights), len(flat))
            self._others = ModelVariants(model, self.variant, self._may_start_over, self._options)
        return self._others.run_compiled(flat)
