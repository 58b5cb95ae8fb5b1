"""Cuts a trace's calls into pieces at the splitting operators."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.types import py_sym_types

from fusee import _native
from fusee._core.internals import FakeTensor, schema_of
from fusee._core.weight_names import WeightLabel
from fusee._direct.argument_symbols import ArgumentSymbols
from fusee._direct.piece import Formula, OperatorCall, Piece, Ref, map_operands, tensors_in


@dataclass
class Weight:
    """A tensor that the model holds."""

    # As in `named_parameters`, if the compiled object is a module that has it. Otherwise the way that leads to it.
    name: str
    is_parameter: bool
    fake: torch.Tensor


@dataclass
class Cut:
    """One piece, and its place among the values of a call: the sizes, the arguments, the weights, and then results."""

    piece: Piece
    examples: list[Any]
    inputs: list[int]
    results: list[torch.Tensor]
    is_splitting: bool
    # Equal for pieces that can share their code.
    key: str


class Splitter:
    def __init__(self, symbols: ArgumentSymbols, arguments: list[torch.Tensor], weights: list[Weight]) -> None:
        self._symbols = symbols
        self._values = [*symbols.sizes, *arguments, *(weight.fake for weight in weights)]
        self._weights = {
            slot: WeightLabel(weight.is_parameter, (weight.name,))
            for slot, weight in enumerate(weights, len(self._values) - len(weights))
        }
        self._slots = {id(value): slot for slot, value in enumerate(self._values)}

    def split(
        self, calls: Sequence[tuple[OperatorCall, Any]], outputs: Sequence[Any], names: Collection[str]
    ) -> list[Cut]:
        def splits(call: OperatorCall) -> bool:
            return call.operator.name() in names or schema_of(call.operator).name in names

        runs: list[tuple[bool, list[tuple[OperatorCall, Any]]]] = []
        for is_splitting, group in itertools.groupby(calls, lambda pair: bool(names) and splits(pair[0])):
            run = list(group)
            runs += [(True, [pair]) for pair in run] if is_splitting else [(False, run)]
        last_reader = {
            id(x): number for number, (_, run) in enumerate(runs) for call, _ in run for x in _operands(call)
        }
        last_reader |= dict.fromkeys(map(id, outputs), len(runs))
        is_whole = len(runs) == 1 and not runs[0][0]
        cuts = [
            self._cut(run, is_splitting, is_whole, {key for key, reader in last_reader.items() if reader > number})
            for number, (is_splitting, run) in enumerate(runs)
        ]
        _join_labels(cuts)
        return cuts

    def place_of(self, value: Any) -> Any:
        """For a result of the whole trace."""
        return Ref(self._slot_of(value)) if isinstance(value, torch.Tensor) else self._symbols.formula(value)

    def layout_of(self, tensor: torch.Tensor) -> tuple[torch.dtype, Formula]:
        """The formula gives its sizes and its strides."""

        def text(numbers: Sequence[Any]) -> str:
            formulas = (x if isinstance(x, int) else self._symbols.formula(x) for x in numbers)
            return f"({''.join(f'{x.text if isinstance(x, Formula) else x},' for x in formulas)})"

        return tensor.dtype, Formula(f"({text(tensor.shape)}, {text(tensor.stride())})")

    def _slot_of(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._slots:
            raise _native.Unsupported("it uses a tensor that no traced operator gave")
        return self._slots[id(tensor)]

    def _cut(self, run: list[tuple[OperatorCall, Any]], is_splitting: bool, takes_all: bool, needed: set[int]) -> Cut:
        made = {id(x) for _, result in run for x in tensors_in(result) if id(x) not in self._slots}
        read = [self._slot_of(x) for call, _ in run for x in _operands(call) if id(x) not in made]
        inputs = list(
            range(len(self._values)) if takes_all else dict.fromkeys([*range(len(self._symbols.sizes)), *read])
        )
        examples = [self._values[slot] for slot in inputs]
        local = list(examples)
        places = {id(value): place for place, value in enumerate(examples)}

        def named(operand: Any) -> Any:
            if isinstance(operand, py_sym_types):
                return self._symbols.formula(operand)
            return Ref(places[id(operand)]) if isinstance(operand, FakeTensor) else operand

        calls = []
        for call, result in run:
            calls.append(call._replace(args=map_operands(named, call.args), kwargs=map_operands(named, call.kwargs)))
            for tensor in tensors_in(result):
                places.setdefault(id(tensor), len(local))
                local.append(tensor)
        outputs = [place for key, place in places.items() if key in made and key in needed]
        results = [local[place] for place in outputs]
        for tensor in results:
            self._slots[id(tensor)] = len(self._values)
            self._values.append(tensor)
        weights = {place: self._weights[slot] for place, slot in enumerate(inputs) if slot in self._weights}
        piece = Piece(len(inputs), calls, outputs, weights)
        return Cut(piece, examples, inputs, results, is_splitting, "" if takes_all else self._key(piece, examples))

    def _key(self, piece: Piece, examples: list[Any]) -> str:
        def exact(operand: Any) -> Any:
            return (operand.dtype, operand.device, operand.tolist()) if isinstance(operand, torch.Tensor) else operand

        layouts = [(self.layout_of(x), x.device) for x in examples if isinstance(x, torch.Tensor)]
        calls = [(call.operator.name(), map_operands(exact, (call.args, call.kwargs))) for call in piece.calls]
        kinds = {place: label.is_parameter for place, label in piece.weights.items()}
        return repr((layouts, calls, piece.outputs, kinds))


def _join_labels(cuts: Sequence[Cut]) -> None:
    """Pieces that share their code must keep a weight exact if `keep_exact` names it in any of them."""
    shared: dict[str, dict[int, WeightLabel]] = {}
    for cut in cuts:
        labels = shared.setdefault(cut.key, {})
        labels.update({place: labels.get(place, own).joined(own) for place, own in cut.piece.weights.items()})
        cut.piece.weights = labels


def _operands(call: OperatorCall) -> list[torch.Tensor]:
    """Not the constants, which are real."""
    return [x for x in tensors_in([*call.args, *call.kwargs.values()]) if isinstance(x, FakeTensor)]
