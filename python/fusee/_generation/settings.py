"""A call's generation settings, merged as transformers merges them, for `src/generate/settings.h`."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import EosTokenCriteria, GenerationConfig, MaxLengthCriteria, RepetitionPenaltyLogitsProcessor

from fusee import _native
from fusee._generation.named_settings import SEEDS, named

# Each of these is a token or several.
_TOKENS = [f"{kind}_token_id" for kind in ("eos", "pad", "bos", "decoder_start", "forced_bos", "forced_eos")]
_TOKENS += ["suppress_tokens", "begin_suppress_tokens"]
# With the values at which they do nothing. None stands for those.
_HONOURED: dict[str, Any] = {
    **dict.fromkeys(("max_new_tokens", "max_length", "min_new_tokens", *_TOKENS)),
    "min_length": 0,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "stop_strings"), ()),
    **dict.fromkeys(("num_beams", "num_return_sequences", "length_penalty"), 1),
    **dict.fromkeys(("early_stopping", "renormalize_logits", "return_dict_in_generate"), False),
    **dict.fromkeys(("output_scores", "output_logits"), False),
    "prompt_lookup_num_tokens": None,
    # These two change tokens only under long RoPE, which `Architecture.check_length` sees to.
    "use_cache": False,
    "prefill_chunk_size": None,
}
_ONLY_IN_PYTHON = {
    *("bos_token_id", "decoder_start_token_id", "stop_strings", "renormalize_logits", "return_dict_in_generate"),
    *("output_scores", "output_logits", "use_cache", "prefill_chunk_size"),
}
# transformers' defaults, where they do something.
_DEFAULTS = {"top_k": 50, "use_cache": True}
# These change no token, or only along with a refused setting: groups of beams, or a quantised cache.
_WITHOUT_EFFECT = {
    *("cache_config", "max_cache_len", "continuous_batching_config", "compile_config", "disable_compile"),
    *("transformers_version", "low_memory", "diversity_penalty", "num_assistant_tokens"),
    *("num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind"),
    *("max_matching_ngram_size",),
}
_ONLY_FOR_RESULT_DICTS = {"output_attentions", "output_hidden_states"}
_ONLY_FOR_SAMPLING = {"typical_p", "top_h", "epsilon_cutoff", "eta_cutoff"}
# Any other setting is refused, unless it is None or has one of these values. So is one that transformers adds later.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("num_beam_groups", "typical_p", "guidance_scale"), (1,)),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), (0,)),
    **dict.fromkeys(("remove_invalid_values", "token_healing", *_ONLY_FOR_RESULT_DICTS), (False,)),
    **dict.fromkeys(("is_assistant", "use_mtp"), (False,)),
    "encoder_repetition_penalty": (1,),
    "cache_implementation": (
        *("dynamic", "static", "offloaded", "offloaded_static", "sliding_window"),
        *("hybrid", "hybrid_chunked", "offloaded_hybrid", "offloaded_hybrid_chunked"),
    ),
}
_NAMES = {name for name in vars(GenerationConfig()) if not name.startswith("_")}


@dataclass
class Settings:
    """`values` has an entry for each honoured setting."""

    values: dict[str, Any]

    @staticmethod
    def of(models_config: Any, passed_config: Any, keywords: dict[str, Any]) -> "Settings":
        """A keyword overrides the passed config, which overrides the model's. Only a keyword overrides with None."""
        if passed_config is not None and not isinstance(passed_config, GenerationConfig):
            raise TypeError(
                f"fusee.generate: generation_config must be a GenerationConfig, not a {type(passed_config).__name__}."
            )
        configs = [vars(config) for config in (models_config, passed_config) if config is not None]
        for name in keywords:
            if name not in _NAMES and not any(name in config for config in configs):
                raise TypeError(f"fusee.generate has no option or setting {name!r}.")
        merged = {
            name: value for config in (_DEFAULTS, *configs) for name, value in config.items() if value is not None
        }
        # A checkpoint may have entries of its own, which transformers does not read.
        merged = {name: value for name, value in (merged | keywords).items() if value is not None and name in _NAMES}
        ignored = _WITHOUT_EFFECT if merged.get("do_sample") else _WITHOUT_EFFECT | _ONLY_FOR_SAMPLING
        ignored = ignored if merged.get("return_dict_in_generate") else ignored | _ONLY_FOR_RESULT_DICTS
        for name, value in merged.items():
            if name not in _HONOURED and name not in ignored and value not in _NEUTRAL.get(name, ()):
                way_out = "leave it out" if name in keywords else f"pass {name}=None to do without it"
                raise ValueError(f"fusee.generate cannot honour {name}={value!r}. Use model.generate, or {way_out}.")
        # transformers takes 0 half for True and half for False.
        if not isinstance(merged.get("use_cache", True), bool):
            raise ValueError(f"fusee.generate: use_cache cannot be {merged['use_cache']!r}.")
        for name in _TOKENS:
            merged[name] = torch.as_tensor(merged.get(name, []), device="cpu").flatten().tolist()
        return Settings({name: merged.get(name, off) for name, off in _HONOURED.items()})

    @property
    def has_beams(self) -> bool:
        return self.values["num_beams"] != 1

    def is_set(self, name: str) -> bool:
        return bool(self.values[name]) and self.values[name] != _HONOURED[name]

    def returns(self, name: str) -> bool:
        return bool(self.values["return_dict_in_generate"] and self.values[name])

    def for_engine(self) -> dict[str, Any]:
        """Without those that Python sees to."""
        return {name: value for name, value in self.values.items() if name not in _ONLY_IN_PYTHON}

    def inferred_mask(self, prompts: torch.Tensor) -> torch.Tensor:
        """As in transformers, padding is inferred only if it cannot be taken for the end of a sequence."""
        padding = self.values["pad_token_id"]
        if padding and padding[0] not in self.values["eos_token_id"]:
            return prompts != padding[0]
        return torch.ones_like(prompts, dtype=torch.bool)

    def seed(self, given: int | None) -> int | None:
        """None if nothing is drawn."""
        if not self.values["do_sample"]:
            return None
        if given is not None and not hasattr(given, "__index__"):
            raise ValueError(f"fusee: seed cannot be {given!r}.")
        return int(torch.randint(SEEDS, (), device="cpu")) if given is None else given % SEEDS

    def job(
        self,
        prompts: torch.Tensor,
        mask: torch.Tensor,
        most_positions: Any,
        criteria: Any,
        placeholders: int,
        **own: Any,
    ) -> _native.Job:
        stopping = _native.StoppingCriteria(
            max_length=min(
                (each.max_length + placeholders for each in criteria if type(each) is MaxLengthCriteria), default=None
            ),
            replace_eos=any(type(each) is EosTokenCriteria for each in criteria),
            have_eos=any(hasattr(each, "eos_token_id") for each in criteria),
        )
        job = _native.Job(
            named(self.for_engine() | own), stopping, prompts.tolist(), mask.tolist(), most_positions or 0
        )
        if _penalty_skips_padding():
            job.skip_padding_in_penalty(placeholders)
        return job


def _penalty_skips_padding() -> bool:
    """In older versions of transformers the processor takes one length for all rows, and `generate` passes none."""
    return "Tensor" in str(RepetitionPenaltyLogitsProcessor.__init__.__annotations__.get("prompt_ignore_length"))
