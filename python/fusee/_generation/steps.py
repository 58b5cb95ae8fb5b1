"""The compiled steps of one model under one set of options."""

import itertools
from typing import Any

import torch

from fusee import _native
from fusee._core.options import Options
from fusee._direct.arguments import DynamicDims
from fusee._direct.compiled_function import CompiledFunction, as_call
from fusee._generation.architecture import Architecture
from fusee._generation.decoding_step import EncoderStep, Step
from fusee._generation.layout import POOLS, Layout, OtherShape, ReadsLength, slot_dim

Pools = dict[str, list[torch.Tensor]]
# The rows and the length of a step of each kind: a chunk of a prompt, one token, and a token for each of several rows.
PREFILL, SINGLE, BATCH = (1, 48), (1, 1), (8, 1)
_USUAL_SOURCES = 48
# The blank slot, the discarded one, and one more.
_FEWEST_SLOTS = 3


class Steps:
    def __init__(self, model: Any, architecture: Architecture, layout: Layout, options: Options) -> None:
        self.model, self.architecture, self.layout, self.options = model, architecture, layout, options
        self.pool_names = layout.pools
        self._variant: Any = None
        step = Step(model, architecture, layout)
        self._traced = {kind: self._trace(step, *kind) for kind in itertools.product((False, True), repeat=3)}
        if layout.has_encoder:
            encoder, length = EncoderStep(model), {} if architecture.audio_positions else {1: "length"}
            dims = {"source": length, "mask": length, "slots": length, "encoded": {1: "slots"}}
            self.encoder = CompiledFunction(encoder, DynamicDims(encoder.forward, dims), options, serves_one=False)

    @staticmethod
    def settled(model: Any, architecture: Architecture, layout: Layout, options: Options, sizes: Any) -> "Steps":
        """Compiles the step with these rows and length, and corrects the layout by what the model then does."""
        while True:
            steps = Steps(model, architecture, layout, options)
            try:
                steps.warm_up(*sizes)
                return steps
            except (OtherShape, ReadsLength) as finding:
                layout = layout.corrected(finding)

    def warm_up(self, rows: int, length: int) -> None:
        """Schedules follow the sizes that are traced."""
        length = min(length, self.traits().chunk)
        keys = min(-(-length // 64) * 64 + 64, self.architecture.most_keys or 2**62)
        arguments = self.arguments(rows, length, keys, _USUAL_SOURCES, self.new_pools(_FEWEST_SLOTS))
        loaded, flat = self.for_sizes(rows, length).prepare(as_call(arguments, {}))
        loaded.variant.warm_up(flat)
        self._variant = loaded.variant

    def first_ranks(self, seed: int) -> int:
        """Ranks that share a model have to draw the same tokens."""
        return getattr(self._variant, "first_ranks", int)(seed)

    def new_pools(self, slots: int) -> Pools:
        with torch.inference_mode(False):
            return {name: [x.zero_() for x in self.layout.tensors(name, slots, self.model.device)] for name in POOLS}

    def for_sizes(self, rows: int, length: int, is_embedded: bool = False) -> CompiledFunction:
        """One row, and one token, get kernels of their own."""
        return self._traced[rows > 1, length > 1, is_embedded]

    def arguments(self, rows: int, length: int, keys: int, sources: int, pools: Pools) -> tuple[Any, ...]:
        """For `Step.forward`. All that the engine writes is zero, which names valid tokens and slots."""
        planes = len(self.pool_names) - self.layout.has_encoder
        shapes = [(2,), (2 + planes, rows, length), (1 + planes, rows, keys), (rows, sources)]
        written: list[Any] = [torch.zeros(shape, dtype=torch.int64, device="cpu") for shape in shapes]
        return *written[:3], written[3] if self.layout.has_encoder else None, *(pools[name] for name in POOLS)

    def traits(self) -> _native.ModelTraits:
        architecture = self.architecture
        traits = _native.ModelTraits(
            vocabulary=architecture.vocabulary,
            context=architecture.context,
            pools=self.layout.pool_traits(architecture),
            rope=_native.RopeTraits(
                architecture.rope_limit or 0, architecture.has_dynamic_rope, architecture.rereads_at
            ),
            ignores_padding=self.layout.ignores_padding,
            ends_with_queries=architecture.ends_with_queries,
            most_keys=architecture.most_keys or 0,
        )
        traits.chunk = min(traits.chunk, architecture.longest_chunk or traits.chunk)
        return traits

    def _trace(self, step: Step, has_rows: bool, has_length: bool, is_embedded: bool) -> CompiledFunction:
        rows, length = ({1: "rows"} if has_rows else {}), ({2: "length"} if has_length else {})
        dims: dict[str, Any] = {"numbers": {}, "tokens": rows | length, "tables": rows | {2: "keys"}}
        dims |= {name: {slot_dim(name): f"{name}_slots"} for name in self.pool_names}
        if self.layout.has_encoder:
            dims["sources"] = ({0: "rows"} if has_rows else {}) | {1: "sources"}
        if is_embedded:
            dims["embeddings"] = {1: "length"} if has_length else {}
        return CompiledFunction(step, DynamicDims(step.forward, dims), self.options, serves_one=False)
