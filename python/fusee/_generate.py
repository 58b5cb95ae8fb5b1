"""`fusee.generate`: a compiled step for the prompt, another for one token, and a native loop over the second."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusee import _native
from fusee._arguments import DynamicDims
from fusee._compiled_module import CompiledModule, Kept, traced_in
from fusee._decoding_step import CACHE_DIMS, TABLE_DIMS, OtherHeads, Step, cache_shapes
from fusee._generation_settings import Settings
from fusee._options import OPTION_NAMES, Options, parse_options
from fusee._traced import Traced, as_call

# A prompt goes through in parts of about this many tokens, which bounds the memory for activations.
_TOKENS_AT_ONCE = 512
# A cache's size is a multiple of this, so that it is never a special case.
_SLOTS_AT_ONCE = 64


class Generator:
    """The compiled steps of one model under one set of options."""

    def __init__(self, model: Any, options: Options) -> None:
        self._step, self._options = Step(model), options
        self._shapes = cache_shapes(model)
        self._traced: dict[tuple[bool, bool], Traced] = {}

    def run(
        self, decoder: _native.Decoder, seed: int | None, prompts: torch.Tensor, mask: torch.Tensor, observe: Any
    ) -> None:
        while True:
            try:
                return self._run(decoder, seed, prompts, mask, observe)
            except OtherHeads as found:
                self._shapes[found.layer :] = [(found.heads, size) for _, size in self._shapes[found.layer :]]

    def _run(
        self, decoder: _native.Decoder, seed: int | None, prompts: torch.Tensor, mask: torch.Tensor, observe: Any
    ) -> None:
        (batch, length), model = prompts.shape, self._step.model
        capacity = -(-decoder.longest // _SLOTS_AT_ONCE) * _SLOTS_AT_ONCE
        mask = torch.nn.functional.pad(mask.to(model.device, torch.bool), (0, capacity - length), value=True)
        # As in llama.cpp, quantised weights go with keys and values in half precision.
        dtype = torch.float16 if self._options.quantize and model.dtype == torch.float32 else model.dtype
        keys, values = (
            [torch.zeros(batch, heads, capacity, size, dtype=dtype, device=mask.device) for heads, size in self._shapes]
            for _ in range(2)
        )
        state = (mask.new_zeros((), dtype=torch.int64), mask, (mask.cumsum(1) - 1).clamp(min=0), keys, values)
        for part in prompts.split(max(_TOKENS_AT_ONCE // batch, _SLOTS_AT_ONCE), dim=1):
            part = part.clone(memory_format=torch.contiguous_format)
            call = as_call((part, *state), {})
            loaded, flat = self._traced_for(*part.shape).prepare(call)
            logits = loaded.run(flat, call)
        if seed is not None:
            # Ranks that share a model have to draw the same tokens.
            decoder.seed(getattr(loaded.whole, "first_ranks", int)(seed))
        following = prompts.new_zeros(batch, 1)

        def bind_step() -> tuple[Any, int]:
            loaded, flat = self._traced_for(batch, 1).prepare(as_call((following, *state), {}))
            bound = loaded.whole.bind(flat) if loaded.whole else None
            if bound is None:
                raise _native.Unsupported("its step is not one program")
            return bound[0], bound[1][0].data_ptr()

        decoder.decode(bind_step, logits.data_ptr(), logits.shape[1], following.data_ptr(), observe)

    def _traced_for(self, batch: int, length: int) -> Traced:
        """One sequence, and one token, get kernels of their own."""
        key = batch > 1, length > 1
        if key not in self._traced:
            everything = {
                "tokens": {0: "batch", 1: "length"},
                "filled": {},
                "mask": TABLE_DIMS,
                "positions": TABLE_DIMS,
            }
            everything |= {"keys": CACHE_DIMS, "values": CACHE_DIMS}
            fixed = [name for name, varies in zip(("batch", "length"), key, strict=True) if not varies]
            dims = {
                name: {dim: size for dim, size in sizes.items() if size not in fixed}
                for name, sizes in everything.items()
            }
            self._traced[key] = Traced(
                self._step, DynamicDims(self._step.forward, dims), self._options, serves_one=False
            )
        return self._traced[key]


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
    if options.needs_pieces:
        raise ValueError("fusee.generate runs each step as one program, and takes no options for pieces or sizes.")
    if not callable(getattr(model, "can_generate", None)) or not model.can_generate():
        raise TypeError(f"fusee.generate takes one of transformers' causal models, not a {type(model).__name__}.")
    others = {name: value for name, value in keywords.items() if name not in OPTION_NAMES}
    settings = Settings.of(generation_config or model.generation_config, others)
    prompts, mask = _checked_prompts(input_ids, attention_mask, settings)
    decoder = settings.decoder(prompts)
    observer = _Observer(prompts, streamer, stopping_criteria or ())
    try:
        kept, key = Kept.by(model), repr(options)
        if key not in kept:
            kept.setdefault(key, Generator(model, options))
        if streamer is not None:
            streamer.put(prompts)
        with torch.no_grad():
            observe = observer if streamer is not None or stopping_criteria else None
            kept[key].run(decoder, settings.seed(seed), prompts, mask, observe)
    except _native.Unsupported as reason:
        raise RuntimeError(f"fusee.generate cannot compile this model: {reason}. Use model.generate.") from reason
    finally:
        if streamer is not None:
            streamer.end()
    return torch.tensor(decoder.sequences, device=input_ids.device)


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
        # As in transformers, padding is inferred only if it cannot be taken for the end of a sequence.
        padding, stops = settings.values["pad_token_id"], torch.as_tensor(settings.values["eos_token_id"], device="cpu")
        is_inferred = padding is not None and not (stops == padding).any()
        return prompts, prompts != padding if is_inferred else torch.ones_like(prompts)
    if mask.shape != prompts.shape:
        raise ValueError(
            f"fusee.generate: attention_mask is {list(mask.shape)}, but input_ids is {list(prompts.shape)}."
        )
    return prompts, mask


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
