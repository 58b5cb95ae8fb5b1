"""A model's `generation_config`, with a call's own settings over it, as the native loop takes them."""

from dataclasses import dataclass
from typing import Any

import torch

from fusee import _native

# With transformers' defaults.
_HONOURED: dict[str, Any] = {
    "max_new_tokens": None,
    "max_length": None,
    "min_new_tokens": None,
    "min_length": 0,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "suppress_tokens": [],
    "eos_token_id": [],
    "pad_token_id": None,
}
# These change no token unless beams are searched, or another model assists.
_WITHOUT_EFFECT = {
    *("bos_token_id", "decoder_start_token_id", "use_cache", "cache_implementation", "cache_config", "max_cache_len"),
    *("compile_config", "disable_compile", "transformers_version", "prefill_chunk_size", "low_memory"),
    *("early_stopping", "length_penalty", "renormalize_logits", "num_assistant_tokens", "target_lookbehind"),
    *("num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_lookbehind"),
}
# Any other setting must be None, False, or this.
_NEUTRAL = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "guidance_scale"), 1),
    "encoder_repetition_penalty": 1,
}
_DEFAULT_NEW_TOKENS = 20


@dataclass
class Settings:
    values: dict[str, Any]

    @staticmethod
    def of(config: Any, given: dict[str, Any]) -> "Settings":
        known = {name: value for name, value in vars(config).items() if not name.startswith("_")}
        for name in given:
            if name not in known and name not in _HONOURED:
                raise TypeError(f"fusee.generate has no option or setting {name!r}.")
        merged = known | given
        for name, value in merged.items():
            is_handled = name in _HONOURED or name in _WITHOUT_EFFECT
            if not is_handled and value is not None and value != _NEUTRAL.get(name, 0) and value != []:
                way_out = "leave it out" if name in given else f"pass {name}=None to do without it"
                raise ValueError(f"fusee.generate cannot honour {name}={value!r}. Use model.generate, or {way_out}.")
        values = {name: default if merged.get(name) is None else merged[name] for name, default in _HONOURED.items()}
        # As in transformers, passing None turns it off.
        if "top_k" in given and given["top_k"] is None:
            values["top_k"] = 0
        if given.get("max_length") is not None and given.get("max_new_tokens") is None:
            values["max_new_tokens"] = None
        return Settings(values)

    def longest(self, prompt_length: int) -> int:
        new, total = self.values["max_new_tokens"], self.values["max_length"]
        if new is None:
            new = _DEFAULT_NEW_TOKENS if total is None else total - prompt_length
        if type(new) is not int or new < 1:
            raise ValueError(
                f"fusee.generate: max_new_tokens or max_length leaves {new!r} tokens to add to {prompt_length}."
            )
        return prompt_length + new

    def seed(self, given: int | None) -> int | None:
        """None if nothing is drawn."""
        if not self.values["do_sample"]:
            return None
        return int(torch.randint(2**62, (), device="cpu")) if given is None else given % 2**64

    def decoder(self, prompts: torch.Tensor) -> _native.Decoder:
        values, length = self.values, prompts.shape[1]
        samples = bool(values["do_sample"])
        checks = {
            "repetition_penalty": values["repetition_penalty"] > 0,
            "temperature": not samples or values["temperature"] > 0,
            "top_k": not samples or (type(values["top_k"]) is int and values["top_k"] >= 0),
            "top_p": not samples or 0 <= values["top_p"] <= 1,
            "min_p": not samples or 0 <= values["min_p"] <= 1,
        }
        for name, is_valid in checks.items():
            if not is_valid:
                raise ValueError(f"fusee.generate: {name} cannot be {values[name]!r}.")
        decoder = _native.Decoder()
        sampling = {name: values[name] for name in checks}
        decoder.sampling = _native.Sampling(**(sampling if samples else sampling | {"temperature": 0.0, "top_k": 0}))
        decoder.stop_tokens = stops = _as_list(values["eos_token_id"])
        decoder.suppressed_tokens = _as_list(values["suppress_tokens"])
        decoder.padding = [*_as_list(values["pad_token_id"]), *stops, 0][0]
        decoder.shortest = (
            values["min_length"] if values["min_new_tokens"] is None else length + values["min_new_tokens"]
        )
        decoder.longest = self.longest(length)
        decoder.sequences = prompts.tolist()
        return decoder


def _as_list(tokens: Any) -> list[int]:
    return [] if tokens is None else torch.as_tensor(tokens, dtype=torch.int64, device="cpu").flatten().tolist()
