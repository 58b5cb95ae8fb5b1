"""Makes a plan: traces a call, cuts it into pieces, and compiles each kind of piece once."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental import _config as symbolic_config

from fusee import _native
from fusee._argument_symbols import ArgumentSymbols
from fusee._arguments import Arguments, Ones
from fusee._dtensors import is_dtensor, refuse_split_heads
from fusee._dynamo_graph import NeedsGradients
from fusee._options import Options
from fusee._piece import Ref
from fusee._piece_trace import PieceGraph, PieceTrace
from fusee._plan import Built, Plan, Step
from fusee._reading import Reading
from fusee._snapshot import Snapshot, first_difference
from fusee._splitting import Cut, Splitter, Weight
from fusee._symbols import NeedsExample
from fusee._tracer import Tracer
from fusee._trees import Kind, Path, Tree, follow, tree_of


class Planner:
    """`plan` is the result. `unfound` are the weights that the snapshot does not lead to, under new names."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments, options: Options, ones: Ones) -> None:
        self._function, self._arguments, self._options = function, arguments, options
        self._symbols = symbols = ArgumentSymbols(arguments.leaves, ones)
        self._tracer = Tracer(symbols.mode)
        self._snapshot = Snapshot(function)
        self._reading = Reading()
        self._outputs: list[Any] = []
        self.unfound: dict[str, torch.Tensor] = {}
        with symbolic_config.patch(backed_size_oblivious=ones is not Ones.APART):  # type: ignore[attr-defined]
            start = time.perf_counter()
            results = self._trace()
            _native.log(f"traced {len(self._tracer.calls)} calls in {1000 * (time.perf_counter() - start):.1f} ms")
            self.plan = self._assemble(results)

    def _trace(self) -> Tree:
        call = self._arguments.tree.build(iter(self._symbols.examples))
        before = self._leaves_of(call)
        try:
            with self._tracer.tracing(), self._reading.following(self._snapshot):
                result = self._function(*call[0], **call[1])
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise _native.Unsupported(f"{error.func.name()} gives a number or a size that depends on data") from error
        except _native.Unsupported:
            raise
        except RuntimeError as error:
            refuse_split_heads(getattr(self._function, "__self__", self._function), error)
            raise
        finally:
            change = self._undo_changes()
        if change or self._leaves_of(call) != before:
            raise _native.Unsupported(
                f"it has an effect in Python, which later calls would lack: {change or 'it changes an argument'}"
            )
        containers = {id(follow(call, path)): path for path, node in before[0].walk() if node.kind >= Kind.SEQUENCE}

        def as_leaf(_: Path, value: Any) -> Tree | None:
            if id(value) in containers and not isinstance(value, tuple):
                return Tree(Kind.ARGUMENT, type(value), containers[id(value)])
            if not isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
                return None
            if is_dtensor(value):
                raise _native.Unsupported("it returns a DTensor")
            self._outputs.append(self._tracer.faked(value))
            return Tree(Kind.TENSOR if isinstance(value, torch.Tensor) else Kind.NUMBER, object)

        results = tree_of(result, as_leaf)
        if any(getattr(x, "grad_fn", None) is not None for x in [*self._outputs, *self._symbols.examples]):
            raise NeedsGradients
        return results

    @staticmethod
    def _leaves_of(call: Any) -> tuple[Tree, ...]:
        def as_leaf(_: Path, value: Any) -> Tree | None:
            return Tree(Kind.TENSOR, object, id(value)) if isinstance(value, torch.Tensor | torch.SymInt) else None

        return (tree_of(call, as_leaf),)

    def _undo_changes(self) -> str | None:
        for memo, misses in self._snapshot.memos:
            if memo.cache_info().misses != misses:  # It may hold a fake now.
                memo.cache_clear()
        if self._snapshot.is_unchanged():
            return None
        after = Snapshot(self._function)
        self._reading.extend(after)
        self._snapshot.restore()
        replaced = (path for path, x in self._snapshot.tensors.items() if after.tensors.get(path) is not x)
        return first_difference(self._snapshot.description, after.description) or next(
            (f"{path} is replaced" for path in replaced), None
        )

    def _assemble(self, results: Tree) -> Plan:
        symbols, options = self._symbols, self._options
        tensors = [x for x in symbols.examples if isinstance(x, torch.Tensor)]
        weights = list(self._tracer.weights.values())
        paths = [self._path_of(real) for real, _ in weights]
        named = [
            Weight(path.removeprefix("model."), isinstance(real, torch.nn.Parameter), fake)
            for path, (real, fake) in zip(paths, weights, strict=True)
        ]
        splitter = Splitter(symbols, tensors, named)
        cuts = splitter.split(self._tracer.calls, self._outputs, options.splitting_ops)
        if unknown := [number for number in options.eager_pieces if number >= len(cuts)]:
            raise ValueError(f"fusee: 'eager_pieces' names {unknown}, but the pieces are 0 to {len(cuts) - 1}.")
        pieces: list[Built] = []
        numbers: dict[tuple[str, bool], int] = {}
        steps = []
        for position, cut in enumerate(cuts):
            is_eager = cut.is_splitting or position in options.eager_pieces
            number = numbers.setdefault((cut.key, is_eager), len(pieces))
            if number == len(pieces):
                pieces.append(Built(cut.piece) if is_eager else self._build(position, cut))
            steps.append(
                Step(number, cut.inputs, None if pieces[number].builds else [*map(splitter.layout_of, cut.results)])
            )
        outputs = [splitter.place_of(output) for output in self._outputs]
        last_readers = {slot: step for step in steps for slot in step.inputs}
        for slot, step in last_readers.items():
            if slot >= len(symbols.sizes) + len(tensors) + len(weights) and Ref(slot) not in outputs:
                step.expiring.append(slot)
        batch = symbols.formula(symbols.batch) if isinstance(symbols.batch, torch.SymInt) else symbols.batch or 1
        return Plan(
            arguments=self._arguments.tree,
            places=symbols.places,
            expected=symbols.expected,
            margins=symbols.margins(),
            batch=batch,
            batch_dims=symbols.batch_dims(),
            weights=paths,
            description=self._snapshot.description,
            reading=self._reading,
            pieces=pieces,
            steps=steps,
            results=results,
            outputs=outputs,
        )

    def _path_of(self, weight: torch.Tensor) -> str:
        path = self._snapshot.paths.get(id(weight), f"tensor {len(self.unfound)} of unknown origin")
        if id(weight) not in self._snapshot.paths:
            self.unfound[path] = weight
        return path

    def _build(self, position: int, cut: Cut) -> Built:
        start = time.perf_counter()
        try:
            trace = PieceTrace(PieceGraph(cut.piece), cut.examples, self._symbols.mode, options=self._options)
            _native.log(f"piece {position}: recorded in {1000 * (time.perf_counter() - start):.1f} ms")
            built = Built(cut.piece, {None: self._compile(trace, position, None)})
        except NeedsExample:
            return Built(cut.piece, problem="cannot compile a piece that addresses its arguments' storage")
        except _native.Unsupported as reason:
            return Built(cut.piece, problem=f"cannot compile this graph: {reason}")
        if trace.missing:
            built.problem = f"cannot compile {'; '.join(trace.missing.values())}"
        batch = self._symbols.batch
        if isinstance(batch, torch.SymInt) and batch.node.expr.is_Symbol:
            for size in self._options.compile_sizes:
                try:
                    built.builds[size] = self._compile(trace, position, size)
                except _native.Unsupported as reason:
                    _native.log(f"piece {position}: no build for the size {size}: {reason}")
        return built

    def _compile(self, trace: PieceTrace, position: int, size: int | None) -> Any:
        start = time.perf_counter()
        build = trace.build({} if size is None else {self._symbols.batch.node.expr: size})
        _native.count("pieces_compiled", 1)
        sizes = "any size" if size is None else f"the size {size}"
        _native.log(f"piece {position}: built for {sizes} in {1000 * (time.perf_counter() - start):.1f} ms")
        return build
