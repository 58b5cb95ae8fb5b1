"""From a call's prompts and keywords to a job for the engine."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf

from fusee import _native
from fusee._generation.architecture import Architecture
from fusee._generation.hooks import Hooks
from fusee._generation.session import Session
from fusee._generation.settings import Settings

# The keywords that are no part of a GenerationConfig.
_EXTRAS = (
    "logits_processor",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "tokenizer",
    "seed",
    "inputs_embeds",
)
_EXTRAS_OF_ENCODERS = ("decoder_input_ids", "decoder_attention_mask")
# Stands for an embedding that has no token. No constraint matches it, and users never see it.
_PLACEHOLDER = -1


@dataclass
class Job:
    native: _native.Job
    settings: Settings
    hooks: Hooks
    # With an encoder, the prompts are the decoder's, and the sources are the encoder's input and mask.
    prompts: torch.Tensor
    sources: tuple[torch.Tensor, torch.Tensor] | None
    seed: int | None
    # What a causal model reads in place of the prompts.
    embeddings: torch.Tensor | None

    @staticmethod
    def of(model: Any, architecture: Architecture, input_ids: Any, mask: Any, keywords: dict[str, Any]) -> "Job":
        keywords = dict(keywords)
        names = (*_EXTRAS, *(_EXTRAS_OF_ENCODERS if architecture.has_encoder else ()))
        extras = {name: keywords.pop(name, None) for name in names}
        own = {name: keywords.pop(name, None) for name in ("share_prefixes", "log_probabilities")}
        settings = Settings.of(model.generation_config, keywords.pop("generation_config", None), keywords)
        embeddings, placeholders = extras["inputs_embeds"], 0
        if embeddings is not None:
            embeddings = _checked_embeddings(embeddings, input_ids, architecture, settings)
            if input_ids is None:
                input_ids = torch.full(embeddings.shape[:2], _PLACEHOLDER, device=embeddings.device)
                placeholders = 0 if architecture.has_encoder else embeddings.shape[1]
        if architecture.audio_positions:
            prompts = input_ids
            mask = torch.ones(len(prompts), architecture.audio_positions, dtype=torch.bool, device="cpu")
        else:
            # transformers infers no mask for an encoder.
            prompts, mask = _checked(input_ids, mask, None if architecture.has_encoder else settings)
        sources = None
        if architecture.has_encoder:
            if not mask.any(1).all():
                raise ValueError("fusee.generate: a prompt is all padding.")
            if embeddings is None and not architecture.audio_positions:
                _check_range(prompts, architecture.source_vocabulary)
            sources, embeddings = (prompts if embeddings is None else embeddings, mask), None
            prompts, mask = _decoder_prompts(len(prompts), architecture, settings, extras)
        for name in ("stopping_criteria", "logits_processor"):
            if not isinstance(extras[name] or (), Iterable):
                raise TypeError(f"fusee.generate: {name} must be a list, not a {type(extras[name]).__name__}.")
        criteria = [*(extras["stopping_criteria"] or ()), *_stop_strings(settings, extras["tokenizer"])]
        native = settings.job(
            prompts, mask, getattr(model.config, "max_position_embeddings", None), criteria, placeholders, **own
        )
        native.shares_prefixes &= not architecture.has_encoder
        processors, allowed = extras["logits_processor"] or (), extras["prefix_allowed_tokens_fn"]
        hooks = Hooks(settings, input_ids.device, placeholders, extras["streamer"], criteria, processors, allowed)
        native.set_hooks(hooks)
        architecture.check_prompts(mask)
        return Job(native, settings, hooks, prompts, sources, settings.seed(extras["seed"]), embeddings)

    def submit_to(self, session: Session) -> _native.EngineRequest:
        if self.seed is not None:
            self.native.set_seed(session.steps.first_ranks(self.seed))
        if self.sources:
            session.add_sources(self.native, *self.sources)
        if self.embeddings is not None:
            session.add_embeddings(self.native, self.embeddings)
        return session.engine.submit(self.native)


def _checked(ids: Any, mask: Any, settings: Settings | None, name: str = "input_ids") -> tuple[Any, Any]:
    """Without a mask, the settings may say which tokens are padding."""
    is_tensor = isinstance(ids, torch.Tensor)
    if not is_tensor or ids.dim() != 2 or ids.is_floating_point() or 0 in ids.shape:
        found = f"{ids.dtype}{list(ids.shape)}" if is_tensor else f"a {type(ids).__name__}"
        raise ValueError(f"fusee.generate: {name} must be integers [batch, tokens] with a token or more, not {found}.")
    prompts = ids.to("cpu", torch.int64)
    if mask is None:
        return prompts, settings.inferred_mask(prompts) if settings else torch.ones_like(prompts, dtype=torch.bool)
    if mask.shape != prompts.shape:
        raise ValueError(f"fusee.generate: attention_mask is {list(mask.shape)}, but {name} is {list(prompts.shape)}.")
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError("fusee.generate: attention_mask must hold only zeros and ones.")
    return prompts, mask.to("cpu", torch.bool)


def _check_range(tokens: torch.Tensor, vocabulary: int | None) -> None:
    for token in map(int, tokens.aminmax()):
        if vocabulary is not None and not 0 <= token < vocabulary:
            raise IndexError(
                f"fusee: index out of range: the prompt has the token {token}, but the vocabulary has {vocabulary}."
            )


def _checked_embeddings(embeddings: Any, ids: Any, architecture: Architecture, settings: Settings) -> torch.Tensor:
    width, dtype = architecture.embedding_type()
    is_tensor = isinstance(embeddings, torch.Tensor)
    if not is_tensor or embeddings.shape[2:] != (width,) or embeddings.dtype != dtype or 0 in embeddings.shape:
        found = f"{embeddings.dtype}{list(embeddings.shape)}" if is_tensor else f"a {type(embeddings).__name__}"
        raise ValueError(f"fusee.generate: inputs_embeds must be {dtype}[batch, tokens, {width}], not {found}.")
    if ids is not None and (architecture.has_encoder or getattr(ids, "shape", None) != embeddings.shape[:2]):
        raise ValueError("fusee.generate: beside inputs_embeds, only a causal model takes input_ids, of their sizes.")
    if ids is None and not architecture.has_encoder and settings.is_set("forced_bos_token_id"):
        raise ValueError("fusee.generate cannot honour forced_bos_token_id with inputs_embeds alone. Pass it as None.")
    return embeddings.detach()


def _decoder_prompts(
    batch: int, architecture: Architecture, settings: Settings, extras: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """As in transformers, the start token is put in front, unless some prompt has it, or Whisper made the prompts."""
    first = settings.values["decoder_start_token_id"] or settings.values["bos_token_id"]
    if len(first) not in (1, batch):
        raise ValueError("fusee.generate: decoder_start_token_id must be one token, or one for each prompt.")
    start = torch.tensor(first, device="cpu").expand(batch)[:, None]
    shown = torch.ones_like(start, dtype=torch.bool)
    if extras["decoder_input_ids"] is None:
        return start, shown
    prompts, mask = _checked(extras["decoder_input_ids"], extras["decoder_attention_mask"], None, "decoder_input_ids")
    if len(prompts) != batch:
        raise ValueError(f"fusee.generate: there are {len(prompts)} decoder_input_ids for {batch} input_ids.")
    if architecture.audio_positions or (prompts[:, :1] == start).any():
        return prompts, mask
    return torch.cat([start, prompts], 1), torch.cat([shown, mask], 1)


def _stop_strings(settings: Settings, tokenizer: Any) -> list[Any]:
    if not settings.values["stop_strings"]:
        return []
    if tokenizer is None or not isinstance(settings.values["stop_strings"], str | list | tuple):
        raise ValueError("fusee.generate: stop_strings must be strings, and need the tokenizer. Pass tokenizer=.")
    return [hf.StopStringCriteria(tokenizer, settings.values["stop_strings"])]
