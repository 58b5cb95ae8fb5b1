"""Records a piece, for its trace's symbolic sizes or for one call's."""

from collections.abc import Sequence
from typing import Any

import torch

from fusee import _native
from fusee._core.dtypes import checked_dtype
from fusee._core.internals import FakeTensor, below_autograd, without_autocast
from fusee._core.options import Options
from fusee._core.weight_names import WeightLabel
from fusee._direct.piece import OperatorCall, Piece
from fusee._record.compiled_graph import Variants
from fusee._record.dynamo_graph import DynamoGraph
from fusee._record.graph_recording import GraphRecording


class PieceGraph(DynamoGraph):
    def __init__(self, piece: Piece) -> None:
        self.piece = piece
        self.argument_count = piece.argument_count
        self.inputs: Any = range(piece.argument_count)
        self.floats = {}

    def examples(self, arguments: Sequence[Any]) -> list[Any]:
        return list(arguments)

    def weights(self, arguments: Sequence[Any]) -> dict[int, WeightLabel]:
        return self.piece.weights


class PieceTrace(GraphRecording):
    _graph: PieceGraph

    def _fake_like(self, real: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
        checked_dtype(real)
        meta = torch.empty_strided(example.shape, example.stride(), dtype=real.dtype, device="meta")
        return FakeTensor(self._mode, meta, real.device)

    def _interpret(self, known: dict[Any, Any]) -> Sequence[Any]:
        def record(call: OperatorCall, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            return self._record_at(call.line, lambda: call.operator(*args, **kwargs))

        # The calls are as they reached the tracer, below both.
        with below_autograd(), without_autocast():
            return self._graph.piece.run(list(known.values()), record)


class PieceVariants(Variants):
    """Serves the calls that a piece's own builds refuse, as when its arguments overlap."""

    _trace_type = PieceTrace

    def __init__(self, piece: Piece, options: Options) -> None:
        super().__init__(PieceGraph(piece), options)
        self._piece = piece

    def run(self, arguments: tuple[Any, ...]) -> Sequence[Any]:
        if not self._runs_eagerly:
            try:
                return self._run_specialized(arguments)
            except _native.Unsupported as reason:
                self._give_up(reason)
        _native.count("fallback_calls", 1)
        return self._piece.run_eagerly(arguments)
