"""Serves transformers' protocols for the caller's own code, and records the scores that a result is to have."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers as hf

from fusee._generation.settings import Settings

# In transformers, a caller's processor of one of these classes silently takes the place of the setting's.
_SETTINGS_OF = {
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "RepetitionPenaltyLogitsProcessor": "repetition_penalty",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
    "NoBadWordsLogitsProcessor": "bad_words_ids",
    "MinLengthLogitsProcessor": "min_length",
    "ForcedBOSTokenLogitsProcessor": "forced_bos_token_id",
    "ForcedEOSTokenLogitsProcessor": "forced_eos_token_id",
    "SuppressTokensLogitsProcessor": "suppress_tokens",
    "SuppressTokensAtBeginLogitsProcessor": "begin_suppress_tokens",
}


class Hooks:
    """Its attributes are those of `Hooks` in `src/generate/search.h`. The caller's code gets tensors on `device`."""

    def __init__(
        self,
        settings: Settings,
        device: Any,
        placeholders: int,
        streamer: Any = None,
        criteria: Sequence[Callable[..., Any]] = (),
        processors: Sequence[Callable[..., Any]] = (),
        allowed: Callable[..., Any] | None = None,
    ) -> None:
        for name in (_SETTINGS_OF.get(type(each).__name__) for each in processors):
            if name and settings.is_set(name):
                raise ValueError(
                    f"fusee.generate: both {name} and a logits_processor for it are given. Pass {name}=None."
                )
        if streamer is not None and settings.has_beams:
            raise ValueError("fusee.generate: a streamer cannot follow beams, whose tokens may still change.")
        self.device, self._streamer, self._criteria, self._allowed = device, streamer, criteria, allowed
        # So many tokens at the start of each sequence only stand for embeddings.
        self.placeholders = placeholders
        normalization = [hf.LogitNormalization()] if settings.values["renormalize_logits"] else []
        self._processors = [*processors, *(normalization if settings.has_beams else [])]
        # The engine samples without these, but the scores in a result show them.
        self._warpers = [*_warpers(settings.values), *normalization]
        self.scores: list[torch.Tensor] | None = [] if settings.returns("output_scores") else None
        self.logits: list[torch.Tensor] | None = [] if settings.returns("output_logits") else None

    @property
    def see_logits(self) -> Any:
        return None if self.logits is None else self._see_logits

    @property
    def process_scores(self) -> Any:
        return self._process_scores if self._processors or self.scores is not None else None

    @property
    def allowed_tokens(self) -> Any:
        return self._allowed and self._allowed_tokens

    @property
    def see_tokens(self) -> Any:
        return None if self._streamer is None else lambda column: self._streamer.put(torch.tensor(column, device="cpu"))

    @property
    def ends(self) -> Any:
        return self._ends if self._criteria else None

    def _matrix(self, rows: int, memory: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.frombuffer(memory, dtype=dtype).view(rows, -1).to(self.device, copy=True)

    def _sequences(self, rows: int, tokens: bytearray) -> torch.Tensor:
        return self._matrix(rows, tokens, torch.int64)[:, self.placeholders :]

    def _see_logits(self, rows: int, _: bytearray, memory: memoryview) -> None:
        assert self.logits is not None
        self.logits.append(self._matrix(rows, memory, torch.float32))

    @torch.no_grad()
    def _process_scores(self, rows: int, tokens: bytearray, memory: memoryview) -> None:
        sequences, scores = self._sequences(rows, tokens), self._matrix(rows, memory, torch.float32)
        shape = scores.shape
        for processor in self._processors:
            scores = processor(sequences, scores)
            if not isinstance(scores, torch.Tensor) or scores.shape != shape:
                raise ValueError(
                    f"fusee.generate: the logits_processor {processor!r} did not give {list(shape)} scores."
                )
        torch.frombuffer(memory, dtype=torch.float32).view(shape).copy_(scores)
        if self.scores is not None:
            self.scores.append(hf.LogitsProcessorList(self._warpers)(sequences, scores))

    def _allowed_tokens(self, prompt: int, sequence: list[int]) -> list[int]:
        assert self._allowed
        tokens = torch.tensor(sequence, device=self.device)[self.placeholders :]
        allowed = torch.as_tensor(self._allowed(prompt, tokens), device="cpu")
        return (allowed.nonzero() if allowed.dtype == torch.bool else allowed).flatten().tolist()

    def _ends(self, rows: int, tokens: bytearray) -> list[bool]:
        sequences, ends = self._sequences(rows, tokens), torch.zeros(rows, dtype=torch.bool, device="cpu")
        for criterion in self._criteria:
            ends |= torch.as_tensor(criterion(sequences, self.scores and tuple(self.scores)), device="cpu")
        return ends.tolist()


def _warpers(values: dict[str, Any]) -> list[Any]:
    if not values["do_sample"] or not values["output_scores"]:
        return []
    kinds = {"temperature": hf.TemperatureLogitsWarper, "top_k": hf.TopKLogitsWarper}
    kinds |= {"top_p": hf.TopPLogitsWarper, "min_p": hf.MinPLogitsWarper}
    return [
        kind(values[name] if name == "top_k" else float(values[name])) for name, kind in kinds.items() if values[name]
    ]
