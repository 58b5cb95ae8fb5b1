"""`fusee.generate`: a compiled step for the prompt, another for one token, and a native loop over the second."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import GenerationMixin

from fusee import _native
from fusee._core.calibration import Calibration
from fusee._core.internals import tree_leaves, uncompiled
from fusee._core.options import OPTION_NAMES, Options, parse_options
from fusee._direct.arguments import DynamicDims
from fusee._direct.compiled_function import CompiledFunction, as_call
from fusee._direct.compiled_module import CompiledModule, Kept, traced_in
from fusee._execute.calibrating import calibrate
from fusee._generation.architecture import Architecture, base_model
from fusee._generation.decoding_step import CACHE_DIMS, TABLE_DIMS, OtherHeads, Step, WithoutCache, cache_shapes
from fusee._generation.sampled_calibration import BATCH, MOST_STEPS, Stepper, can_sample, sampled_calibration
from fusee._generation.settings import Settings

# A prompt goes through in parts of about this many tokens, which bounds the memory for activations.
_TOKENS_AT_ONCE = 512
# A cache's size is a multiple of this, so that it is never a special case.
_SLOTS_AT_ONCE = 64


@dataclass
class _Job:
    """One call of `fusee.generate`. `decoder` holds the tokens, and `mask` is the prompts'."""

    architecture: Architecture
    decoder: _native.Decoder
    mask: torch.Tensor
    seed: int | None
    observe: Callable[[list[int]], list[int]] | None


class Generator:
    """The compiled steps of one model under one set of options."""

    def __init__(self, model: Any, options: Options) -> None:
        self._step, self._options = Step(model), options
        self._shapes = cache_shapes(model)
        self._traced: dict[tuple[bool, bool], CompiledFunction] = {}

    def run(self, job: _Job) -> None:
        job.architecture.prepare_rope()
        while True:
            try:
                if self._options.awaits_calibration:
                    self._calibrate(job.architecture)
                return self._run(job)
            except OtherHeads as found:
                self._shapes[found.layer :] = [(found.heads, size) for _, size in self._shapes[found.layer :]]

    def _calibrate(self, architecture: Architecture) -> None:
        model, options = self._step.model, self._options
        if options.calibration.examples:
            whole = WithoutCache(model)
            return calibrate(
                whole, options, lambda exact: CompiledFunction(whole, DynamicDims(model.forward, None), exact)
            )
        steps = min(MOST_STEPS, getattr(model.config, "max_position_embeddings", None) or MOST_STEPS)

        def start(exact: Options) -> Stepper:
            traced = self._new_traced((True, False), exact)
            state = self._empty_state(torch.ones(BATCH, 1, dtype=torch.bool, device="cpu"), steps, architecture)

            def step(tokens: torch.Tensor) -> torch.Tensor:
                call = as_call((tokens, *state), {})
                loaded, flat = traced.prepare(call)
                return loaded.run(flat, call)

            return step

        options.calibration.settle(lambda: sampled_calibration(model, options, steps, start))

    def _run(self, job: _Job) -> None:
        decoder, state = job.decoder, self._empty_state(job.mask, job.decoder.longest, job.architecture)
        following = torch.zeros(len(job.mask), 1, dtype=torch.int64, device="cpu")

        def bind_step() -> tuple[Any, int]:
            loaded, flat = self._traced_for(*following.shape).prepare(as_call((following, *state), {}))
            bound = loaded.variant.bind(flat)
            if bound is None:
                raise _native.Unsupported("its step is not one program")
            state[0].fill_(len(decoder.sequences[0]) - 1)
            return bound[0], bound[1][0].data_ptr()

        def decode(logits: torch.Tensor, pause: int | None) -> bool:
            addresses = logits.data_ptr(), logits.shape[1], following.data_ptr()
            return decoder.decode(bind_step, *addresses, job.observe, pause or 0)

        loaded, logits = self._prefill(torch.tensor(decoder.sequences, device="cpu"), state, job.architecture)
        if job.seed is not None:
            # Ranks that share a model have to draw the same tokens.
            decoder.seed(getattr(loaded.variant, "first_ranks", int)(job.seed))
        if decode(logits, job.architecture.rereads_at):
            tokens = torch.tensor(decoder.sequences, device="cpu")
            # The padding of a sequence that has ended may lie outside the vocabulary.
            tokens[:, job.mask.shape[1] :].clamp_(0, logits.shape[1] - 1)
            decode(self._prefill(tokens, state, job.architecture)[1], None)

    def _empty_state(self, mask: torch.Tensor, longest: int, architecture: Architecture) -> tuple[Any, ...]:
        """The arguments of `Step.forward` that follow the tokens."""
        (batch, length), model = mask.shape, self._step.model
        capacity = -(-longest // _SLOTS_AT_ONCE) * _SLOTS_AT_ONCE
        capacity = min(capacity, architecture.most_slots or capacity)
        mask = mask.to(model.device)
        # As in transformers, padding is at position 0, and the reply counts on from the prompt's last position.
        positions = (mask.cumsum(1) - 1) * mask
        reply = positions[:, -1:] + torch.arange(1, capacity - length + 1, device=mask.device)
        mask = torch.nn.functional.pad(mask, (0, capacity - length), value=True)
        # As in llama.cpp, quantised weights go with keys and values in half precision.
        dtype = torch.float16 if self._options.quantize and model.dtype == torch.float32 else model.dtype
        keys, values = (
            [torch.zeros(batch, heads, capacity, size, dtype=dtype, device=mask.device) for heads, size in self._shapes]
            for _ in range(2)
        )
        return positions.new_zeros(()), mask, torch.cat([positions, reply], 1), keys, values

    def _prefill(
        self, tokens: torch.Tensor, state: tuple[Any, ...], architecture: Architecture
    ) -> tuple[Any, torch.Tensor]:
        """Fills the cache from its start. Returns the plan that ran last, and the last token's logits."""
        filled, mask, positions, *caches = state
        (batch, length), size = tokens.shape, max(_TOKENS_AT_ONCE // len(tokens), _SLOTS_AT_ONCE)
        for start in range(0, length, size):
            end, table = min(start + size, length), positions
            if end < length and length > (architecture.rope_limit or length):
                # Long RoPE picks its frequencies by the highest position that it sees, so each part gets one more
                # token, at the highest of all. No other token attends to it, and the next part overwrites its slot.
                table = positions.clone()
                table[:, end] = positions[:, :length].max()
                end += 1
            part = tokens[:, start:end].clone(memory_format=torch.contiguous_format)
            call = as_call((part, filled, mask, table, *caches), {})
            loaded, flat = self._traced_for(batch, end - start).prepare(call)
            filled.fill_(start)
            logits = loaded.run(flat, call)
        return loaded, logits

    def _traced_for(self, batch: int, length: int) -> CompiledFunction:
        """One sequence, and one token, get kernels of their own."""
        key = batch > 1, length > 1
        if key not in self._traced:
            self._traced[key] = self._new_traced(key, self._options)
        return self._traced[key]

    def _new_traced(self, varying: tuple[bool, bool], options: Options) -> CompiledFunction:
        """`varying` tells whether the batch and the number of tokens do."""
        everything = {"tokens": {0: "batch", 1: "length"}, "filled": {}, "mask": TABLE_DIMS, "positions": TABLE_DIMS}
        everything |= {"keys": CACHE_DIMS, "values": CACHE_DIMS}
        fixed = [name for name, varies in zip(("batch", "length"), varying, strict=True) if not varies]
        dims = {
            name: {dim: size for dim, size in sizes.items() if size not in fixed} for name, sizes in everything.items()
        }
        return CompiledFunction(self._step, DynamicDims(self._step.forward, dims), options, serves_one=False)


def generate(
    model: Any,
    input_ids: Any,
    attention_mask: torch.Tensor | None,
    generation_config: Any,
    seed: int | None,
    streamer: Any,
    stopping_criteria: Sequence[Callable[..., Any]] | None,
    keywords: dict[str, Any],
) -> torch.Tensor:
    traced = traced_in(model)
    given = traced.options.for_dynamo() if traced else {}
    given |= {name: value for name, value in keywords.items() if name in OPTION_NAMES}
    options = parse_options(None, given)
    model = model.module if isinstance(model, CompiledModule) else model
    model = uncompiled(model)
    if options.needs_pieces:
        raise ValueError("fusee.generate runs each step as one program, and takes no options for pieces or sizes.")
    if not isinstance(base_model(model), GenerationMixin):
        raise TypeError(f"fusee.generate takes one of transformers' causal models, not a {type(model).__name__}.")
    others = {name: value for name, value in keywords.items() if name not in OPTION_NAMES}
    settings, criteria = Settings.of(model.generation_config, generation_config, others), stopping_criteria or ()
    prompts, mask = _checked_prompts(input_ids, attention_mask, settings)
    decoder = settings.decoder(prompts, mask, getattr(model.config, "max_position_embeddings", None), criteria)
    observer = _Observer(prompts, streamer, criteria) if streamer is not None or criteria else None
    try:
        architecture = Architecture(model)
        architecture.check_call(mask, decoder.longest, settings.values)
        kept, key = Kept.by(model), _key_of(options)
        if key not in kept:
            own = options.for_another_model()
            if own.calibration is None and can_sample(model, own):
                own = replace(own, calibration=Calibration([]))
            kept.setdefault(key, Generator(model, own.naming_weights_of(model)))
        if streamer is not None:
            streamer.put(prompts)
        with torch.no_grad():
            kept[key].run(_Job(architecture, decoder, mask, settings.seed(seed), observer))
    except _native.Unsupported as reason:
        raise RuntimeError(f"fusee.generate cannot compile this model: {reason}. Use model.generate.") from reason
    finally:
        if streamer is not None:
            streamer.end()
    return torch.tensor(decoder.sequences, device=input_ids.device)


def _key_of(options: Options) -> tuple[Any, ...]:
    """Calibrations are told apart by their tensors, which the generator keeps alive."""
    leaves = tree_leaves(options.calibration.examples) if options.calibration else []
    return repr(replace(options, calibration=None)), *(
        id(x) if isinstance(x, torch.Tensor) else repr(x) for x in leaves
    )


def _checked_prompts(
    input_ids: Any, mask: torch.Tensor | None, settings: Settings
) -> tuple[torch.Tensor, torch.Tensor]:
    is_tensor = isinstance(input_ids, torch.Tensor)
    if not is_tensor or input_ids.dim() != 2 or input_ids.is_floating_point() or 0 in input_ids.shape:
        found = f"{input_ids.dtype}{list(input_ids.shape)}" if is_tensor else f"a {type(input_ids).__name__}"
        raise ValueError(
            f"fusee.generate: input_ids must be integers [batch, tokens] with a token or more, not {found}."
        )
    prompts = input_ids.to("cpu", torch.int64)
    if mask is None:
        return prompts, settings.inferred_mask(prompts)
    if mask.shape != prompts.shape:
        raise ValueError(
            f"fusee.generate: attention_mask is {list(mask.shape)}, but input_ids is {list(prompts.shape)}."
        )
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError("fusee.generate: attention_mask must hold only zeros and ones.")
    return prompts, mask.to("cpu", torch.bool)


class _Observer:
    """Serves transformers' protocols for streamers and stopping criteria."""

    def __init__(self, prompts: torch.Tensor, streamer: Any, criteria: Sequence[Callable[..., Any]]) -> None:
        self._sequences, self._streamer, self._criteria = prompts, streamer, criteria

    def __call__(self, tokens: list[int]) -> list[int]:
        column = torch.tensor(tokens, device="cpu")
        if self._streamer is not None:
            self._streamer.put(column)
        if not self._criteria:
            return []
        self._sequences = torch.cat([self._sequences, column[:, None]], dim=1)
        ends = torch.zeros_like(column, dtype=torch.bool)
        for criterion in self._criteria:
            ends |= torch.as_tensor(criterion(self._sequences, None), device="cpu")
        return ends.nonzero().flatten().tolist()
