"""What one trace becomes: compiled pieces and the steps that run them. It is plain data, for the cache."""

import bisect
import operator
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fusee import _native
from fusee._core.options import Options
from fusee._direct.outcome import HELD, repeat_changes
from fusee._direct.piece import Formula, Piece, Ref
from fusee._direct.snapshot import Snapshot
from fusee._direct.transcript import Listing
from fusee._direct.trees import Kind, Path, Tree
from fusee._execute.compiled_program import CompiledProgram


@dataclass
class CompiledPiece:
    """A piece, and its builds by the size of the batch, or None for any size. One without builds runs in PyTorch."""

    # Pickled if it came from the cache, where reading it would take longer than all else. Few calls need it.
    piece: Piece | bytes
    builds: dict[int | None, CompiledProgram] = field(default_factory=dict)
    # What it leaves to PyTorch for lack of a kernel.
    problem: str | None = None

    def unpacked(self) -> Piece:
        if isinstance(self.piece, bytes):
            self.piece = pickle.loads(self.piece)
        assert isinstance(self.piece, Piece)
        return self.piece


@dataclass
class Step:
    built: int
    inputs: list[int]
    # For a step that runs in PyTorch: the dtype, and the sizes and strides, that later pieces expect of each result.
    layouts: list[tuple[torch.dtype, Formula]] | None
    # The values that no later step reads.
    expiring: list[int] = field(default_factory=list)


@dataclass
class Plan:
    arguments: Tree
    # As `_native.Matcher` takes them.
    places: list[int]
    expected: list[Any]
    margins: list[Any]
    batch: Formula | int
    # The number of an argument's leaf, and its dimension, wherever that is the batch.
    batch_dims: list[tuple[int, int]]
    # The paths of the weights in a snapshot.
    weights: list[str]
    # As `_native.Matcher` takes them.
    takes_held: bool
    read_attributes: frozenset[str]
    # Whether the code has an `except` clause, and a call that fails may be made again.
    may_catch: bool
    # What a witness has to do.
    listing: Listing
    # The dimensions that are dynamic because they were seen to vary.
    varying: dict[Path, frozenset[int]]
    pieces: list[CompiledPiece]
    steps: list[Step]
    # As `Outcome` has them.
    results: Tree
    changed: list[Path]
    outputs: list[Ref | Formula | int]

    def matcher(self) -> Any:
        facts = self.arguments, self.places, self.expected, self.margins, self.read_attributes, self.takes_held
        return _native.Matcher(*facts)


class LoadedPiece:
    def __init__(self, built: CompiledPiece, options: Options) -> None:
        self._built = built
        self._options = options
        self.variants = {size: build.load(options) for size, build in built.builds.items()}
        self._others: Any = None

    def run(self, arguments: tuple[Any, ...], batch: int, capture: int) -> Sequence[Any]:
        variant = self.variants.get(batch) or self.variants[None]
        outputs = variant.run(arguments, capture)
        if outputs is None and variant is not self.variants[None]:
            outputs = self.variants[None].run(arguments, _native.NO_CAPTURE)
        if outputs is not None:
            return outputs
        if self._others is None:
            from fusee._direct.piece_trace import PieceVariants

            self._others = PieceVariants(self._built.unpacked(), self._options)
        return self._others.run(arguments)


class LoadedPlan:
    def __init__(self, plan: Plan, options: Options) -> None:
        self.plan = plan
        self.matcher = plan.matcher()
        self.match = self.matcher.match
        self.pieces = [LoadedPiece(built, options) for built in plan.pieces]
        references = [node.facts for _, node in plan.results.walk() if node.kind is Kind.ARGUMENT]
        # The model's own objects among the results, by their paths.
        self._returned: dict[str, Any] = {path[1]: None for path in references if path[0] == HELD}
        self._capture_sizes = options.capture_sizes
        self._getters = [_getter(step.inputs) for step in plan.steps]
        self.returns_tensor = plan.results.kind is Kind.TENSOR
        first = plan.steps[0] if len(plan.steps) == 1 and plan.steps[0].layouts is None else None
        count = len(first.inputs) if first else 0
        returns_results = plan.outputs == [Ref(count + i) for i in range(len(plan.outputs))]
        # The one build, if a call is no more than a call of that.
        self.whole = self.pieces[0].variants[None] if first and returns_results else None
        self._is_direct = self.whole and len(self.pieces[0].variants) == 1 and not options.capture_sizes
        # The runner, if it alone can give a call's outputs.
        self.runner = self.whole.runner if self.whole and self._is_direct and self.whole.runs_alone else None

    def find_returned(self, snapshot: Snapshot) -> None:
        for value in snapshot.objects if self._returned else ():
            if (path := snapshot.paths[id(value)]) in self._returned:
                self._returned[path] = value

    def pack(self, flat: tuple[Any, ...]) -> None:
        """Does now what the first call would do with frozen weights."""
        for step in self.plan.steps:
            arguments = tuple(flat[slot] if slot < len(flat) else None for slot in step.inputs)
            for variant in self.pieces[step.built].variants.values():
                variant.warm_up(arguments)

    def run(self, flat: tuple[Any, ...], call: Any) -> Any:
        outputs = self.whole.run(flat) if self._is_direct else None  # type: ignore[union-attr]
        return self.result_from(self._run_steps(flat) if outputs is None else outputs, call)

    def result_from(self, outputs: Sequence[Any], call: Any) -> Any:
        if self.returns_tensor:
            return outputs[0]
        result = self.plan.results.build(iter(outputs), (*call, self._returned))
        if self.plan.changed:
            result, *contents = result
            repeat_changes(call, self.plan.changed, contents)
        return result

    def _run_steps(self, flat: tuple[Any, ...]) -> list[Any]:
        plan, values = self.plan, list(flat)
        batch = plan.batch.of(flat) if isinstance(plan.batch, Formula) else plan.batch
        captures = self._captures(batch)
        for step, inputs, capture in zip(plan.steps, self._getters, captures, strict=False):
            if step.layouts is None:
                values += self.pieces[step.built].run(inputs(values), batch, capture)
            else:
                values += _run_in_pytorch(plan.pieces[step.built], inputs(values), step.layouts)
            for slot in step.expiring:
                values[slot] = None
        return [values[x.index] if type(x) is Ref else x.of(flat) if type(x) is Formula else x for x in plan.outputs]

    def _captures(self, batch: int) -> Sequence[int]:
        """Each step has a capture of its own for each size, since it has its own weights."""
        count, sizes = len(self.plan.steps), self._capture_sizes
        number = bisect.bisect_left(sizes, batch)
        if number < len(sizes):
            return range(number * count, (number + 1) * count)
        return [_native.NO_CAPTURE if sizes else _native.CAPTURE_BY_SIZES] * count


def _getter(slots: list[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    return operator.itemgetter(*slots) if len(slots) > 1 else lambda values: tuple(values[slot] for slot in slots)


def _run_in_pytorch(
    built: CompiledPiece, arguments: tuple[Any, ...], layouts: list[tuple[torch.dtype, Formula]]
) -> list[Any]:
    piece = built.unpacked()
    if built.problem:
        _native.count("fallback_calls", 1)
    results = piece.run_eagerly(arguments)
    for number, (dtype, layout) in enumerate(layouts):
        tensor, (sizes, strides) = results[number], layout.of(arguments)
        if tensor.dtype != dtype or tensor.shape != sizes:
            raise RuntimeError(
                f"fusee: {piece.calls[-1].operator.name()} gave a {tensor.dtype} tensor of shape {list(tensor.shape)}, "
                f"but its fake kernel promised a {dtype} tensor of shape {list(sizes)}."
            )
        actual = tensor.stride()
        if actual != strides and any(size > 1 and a != b for size, a, b in zip(sizes, actual, strides, strict=True)):
            results[number] = torch.empty_strided(sizes, strides, dtype=dtype, device=tensor.device).copy_(tensor)
    return results
