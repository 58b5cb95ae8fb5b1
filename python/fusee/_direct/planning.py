"""Makes a plan: traces a call, cuts it into pieces, and compiles each kind of piece once."""

import time
from typing import Any

import torch

from fusee import _native
from fusee._core.internals import symbolic_config
from fusee._core.options import Options
from fusee._direct.argument_symbols import ArgumentSymbols
from fusee._direct.arguments import Arguments, Ones
from fusee._direct.effects import Abandon
from fusee._direct.fake_tracer import FakeTracer, summary_of
from fusee._direct.outcome import Outcome
from fusee._direct.piece import Ref
from fusee._direct.piece_trace import PieceGraph, PieceTrace
from fusee._direct.plan import CompiledPiece, Plan, Step
from fusee._direct.rehearsal import Rehearsal
from fusee._direct.splitting import Cut, Splitter, Weight
from fusee._direct.transcript import Listing, Transcript, first_mismatch
from fusee._direct.witness import Witness
from fusee._record.symbols import NeedsExample


class Planner:
    """`plan` is the result. `unfound` are the weights that the snapshot does not lead to, under new names.

    Raises Abandon unless the trace does what the witness did.
    """

    def __init__(self, witness: Witness, arguments: Arguments, options: Options, ones: Ones) -> None:
        self._witness, self._arguments, self._options = witness, arguments, options
        self._symbols = symbols = ArgumentSymbols(arguments.leaves, ones)
        self._tracer = FakeTracer(symbols.mode, symbols.sizes)
        self.unfound: dict[str, torch.Tensor] = {}
        with symbolic_config.patch(backed_size_oblivious=ones is not Ones.APART):
            start = time.perf_counter()
            outcome, listing = self._trace()
            _native.log(f"traced {len(self._tracer.calls)} calls in {1000 * (time.perf_counter() - start):.1f} ms")
            if mismatch := first_mismatch(listing, witness.listing, symbols.values):
                raise Abandon(f"its trace does not do what eager does: {mismatch}", is_about_sizes=True)
            self.plan = self._assemble(outcome, listing)

    def _trace(self) -> tuple[Outcome, Listing]:
        symbols, witness = self._symbols, self._witness
        call = self._arguments.tree.build(iter(symbols.examples))
        outcome, rehearsal = Outcome(call, self._arguments.tree), Rehearsal(witness, bool(symbols.sizes))
        # The model may hold an argument too.
        transcript = Transcript(symbols.examples, [leaf.value for leaf in self._arguments.leaves])
        try:
            with self._tracer.tracing(rehearsal, transcript):
                result = witness.roots["model"](*call[0], **call[1])
            outcome.finish(result, witness.snapshot.paths)
        except Abandon as stop:
            raise rehearsal.stop or stop from stop.__cause__
        except Exception as error:
            raise rehearsal.abandon(f"it cannot be traced: {summary_of(error)}") from error
        return outcome, transcript.finish(outcome, witness.snapshot.paths, symbols.formula)

    def _assemble(self, outcome: Outcome, listing: Listing) -> Plan:
        symbols, options = self._symbols, self._options
        tensors = [x for x in symbols.examples if isinstance(x, torch.Tensor)]
        results = [*map(self._tracer.faked, outcome.leaves)]
        weights = list(self._tracer.weights.values())
        paths = [self._path_of(real) for real, _ in weights]
        named = [self._named(path, real, fake) for path, (real, fake) in zip(paths, weights, strict=True)]
        splitter = Splitter(symbols, tensors, named)
        cuts = splitter.split(self._tracer.calls, results, options.splitting_ops)
        if unknown := [number for number in options.eager_pieces if number >= len(cuts)]:
            raise ValueError(f"fusee: 'eager_pieces' names {unknown}, but the pieces are 0 to {len(cuts) - 1}.")
        pieces: list[CompiledPiece] = []
        numbers: dict[tuple[str, bool], int] = {}
        steps = []
        for position, cut in enumerate(cuts):
            is_eager = cut.is_splitting or position in options.eager_pieces
            number = numbers.setdefault((cut.key, is_eager), len(pieces))
            if number == len(pieces):
                pieces.append(CompiledPiece(cut.piece) if is_eager else self._build(position, cut))
            steps.append(
                Step(number, cut.inputs, None if pieces[number].builds else [*map(splitter.layout_of, cut.results)])
            )
        outputs = [splitter.place_of(output) for output in results]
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
            takes_held=self._witness.takes_held,
            read_attributes=self._witness.read_attributes,
            may_catch=self._witness.may_catch,
            listing=listing,
            varying=self._arguments.varying,
            pieces=pieces,
            steps=steps,
            results=outcome.tree,
            changed=outcome.changed,
            outputs=outputs,
        )

    def _named(self, path: str, real: torch.Tensor, fake: torch.Tensor) -> Weight:
        snapshot = self._witness.snapshot
        if id(real) in snapshot.wrappers:
            real = snapshot.wrappers[id(real)]
            path = snapshot.paths[id(real)]
        return Weight(path.removeprefix("model."), isinstance(real, torch.nn.Parameter), fake)

    def _path_of(self, weight: torch.Tensor) -> str:
        path = self._witness.snapshot.paths.get(id(weight), f"tensor {len(self.unfound)} of unknown origin")
        if id(weight) not in self._witness.snapshot.paths:
            self.unfound[path] = weight
        return path

    def _build(self, position: int, cut: Cut) -> CompiledPiece:
        start = time.perf_counter()
        try:
            trace = PieceTrace(PieceGraph(cut.piece), cut.examples, self._symbols.mode, options=self._options)
            _native.log(f"piece {position}: recorded in {1000 * (time.perf_counter() - start):.1f} ms")
            built = CompiledPiece(cut.piece, {None: self._compile(trace, position, None)})
        except NeedsExample:
            return CompiledPiece(cut.piece, problem="cannot compile a piece that addresses its arguments' storage")
        except _native.Unsupported as reason:
            return CompiledPiece(cut.piece, problem=f"cannot compile this graph: {reason}")
        except RuntimeError as error:
            if not self._symbols.sizes:
                raise
            raise Abandon(
                f"it cannot be compiled for sizes that vary: {summary_of(error)}", is_about_sizes=True
            ) from error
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
