"""A compiled form of a graph before it is loaded: plain data, which the cache can hold."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from fusee import _native
from fusee._core.devices import open_device, warn_of_copies
from fusee._core.dtypes import E4M3_SATURATES, TORCH_DTYPES
from fusee._core.frozen import Packer
from fusee._core.listener import listener
from fusee._core.options import Options
from fusee._core.weight_names import WeightLabel
from fusee._execute.batch_sizes import ByBatchSize
from fusee._execute.tuning import tune, tuning_settings
from fusee._execute.variant import Variant

if TYPE_CHECKING:
    from fusee._execute.strategies import SharedVariant, Strategies, Transfers

    AnyVariant = Variant | SharedVariant | ByBatchSize

HOST_VERSION = str(torch.__version__)


@dataclass
class Recorded:
    """What compiling needs to know of a recording, besides its graph."""

    # Where the tensors are.
    place: torch.device
    # The inputs that belong to the model and are not written, by position.
    weights: dict[int, WeightLabel]
    # PyTorch's switches, which matter only to GPUs.
    is_deterministic: bool
    allows_tf32: bool

    @property
    def names(self) -> dict[int, list[str]]:
        """A method's weights are called as its module's are."""
        return {i: [name.removeprefix("__self__.") for name in label.names] for i, label in self.weights.items()}


@dataclass
class CompiledProgram:
    program: _native.Program
    signature: _native.Signature
    recorded: Recorded
    call_outs: list[_native.CallOut]
    outputs: _native.OutputSources
    # If it has collectives. `program` is that of the first.
    strategies: "Strategies | None" = None
    # Only for calibration, which compiles it in other ways.
    graph: _native.FinishedGraph | None = None
    # The position of the argument that is the batch's size, and the builds for `compile_sizes`.
    batch_position: int | None = None
    by_batch: dict[int, "CompiledProgram"] = field(default_factory=dict)
    piece_count: int = 0

    @property
    def place(self) -> torch.device:
        return self.recorded.place

    @property
    def may_start_over(self) -> bool:
        """Whether a check on data may end a call after it has run operators in PyTorch."""
        return bool(self.call_outs) and self.program.reads_numbers

    def load(self, options: Options) -> "AnyVariant":
        _native.count("pieces", self.piece_count)
        general = self._load_strategies(options)
        if not (self.by_batch or options.capture_sizes):
            return general
        by_batch = {size: build._load_strategies(options) for size, build in self.by_batch.items()}
        return ByBatchSize(general, by_batch, self.batch_position, options.capture_sizes)

    def _load_strategies(self, options: Options) -> "AnyVariant":
        if self.strategies is None:
            return self._load(self.program, options)
        from fusee._execute.strategies import SharedVariant, Transfers

        strategies = self.strategies

        def load(name: str) -> Variant:
            program = self.program
            if name != next(iter(strategies)):
                graph, device = strategies.graph_to_compile(name), open_device(options.device, self.place)
                program = compile_graph(
                    graph, self.recorded, options, options.passes, device.target if device else None
                )
            return self._load(program, options, Transfers(strategies[name]))

        return SharedVariant(strategies, load, self.signature.sizes, self.place)

    def _load(self, program: _native.Program, options: Options, transfers: "Transfers | None" = None) -> Variant:
        device = open_device(options.device, self.place)
        if device and self.place.type == "cpu" and self.recorded.weights:
            warn_of_copies(device, options.freezes)
        runner = _native.Runner(program, self.signature, TORCH_DTYPES, device, options.captures)
        packer = None
        if options.freezes:
            compiling = _native.CompileOptions(
                {}, device.target if device else None, host_version=HOST_VERSION if options.cache else None
            )
            inputs = self.signature.inputs
            frozen = [inputs[index] for index in self.signature.frozen if program.reads(index)]
            packer = Packer(program, inputs, frozen, options.packed_weights, compiling, device)
        variant = Variant(runner, self, packer, transfers)
        if options.is_observed:
            options.calibration.attach(variant, self)
        if listening := listener.get():
            listening.compiled(variant, device)
            for note in program.weight_notes:
                listening.chose_format(self.recorded.weights[note.input].names, note)
        return variant


def compile_options(
    recorded: Recorded, options: Options, passes: dict[str, bool], target: _native.DeviceTarget | None
) -> _native.CompileOptions:
    weights = recorded.weights if options.freezes else {}
    compiling = _native.CompileOptions(
        *(passes, target, E4M3_SATURATES, HOST_VERSION if options.cache else None),
        frozen=list(weights),
        format=options.quantize or "",
        non_parameters=[position for position, label in weights.items() if not label.is_parameter],
        kept_exact=[position for position, label in weights.items() if label.matches(options.keep_exact)],
        is_deterministic=recorded.is_deterministic,
        allows_tf32=recorded.allows_tf32,
        skips_padding=options.skip_padding,
    )
    if options.quantize and options.calibration and target is None:
        options.calibration.result.apply_to(compiling, recorded.names)
    return compiling


def compile_graph(
    graph: _native.FinishedGraph,
    recorded: Recorded,
    options: Options,
    passes: dict[str, bool],
    target: _native.DeviceTarget | None,
) -> _native.Program:
    compiling = compile_options(recorded, options, passes, target)
    if options.tunes:
        tune(graph, compiling, tuning_settings(options, open_device(options.device, recorded.place)))
    return _native.compile(graph, compiling)
