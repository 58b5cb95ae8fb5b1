"""Whisper's own `generate` finds the language, cuts long audio into segments and reads the timestamps. It stays in
charge, and only its calls of transformers' plain loop go to the engine."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

# Takes the features of one segment for each row, and the keywords of `model.generate`.
Decode = Callable[[torch.Tensor, dict[str, Any]], Any]

# They need the attention's weights, or come past the engine's own encoder.
_REFUSED = ("return_token_timestamps", "encoder_outputs", "assistant_model")


def is_whisper(model: Any) -> bool:
    return model.config.model_type == "whisper" and model.config.is_encoder_decoder


def transcribe(model: Any, features: Any, mask: Any, keywords: dict[str, Any], decode: Decode) -> Any:
    for name in _REFUSED:
        if keywords.get(name) not in (None, False):
            raise ValueError(f"fusee.generate cannot honour {name} for Whisper. Use model.generate, or leave it out.")
    if not isinstance(features, torch.Tensor) or features.dim() != 3 or not features.is_floating_point():
        raise ValueError("fusee.generate: Whisper's input_features must be floats [batch, mel bins, frames].")
    kind: Any = type(model)
    twin: Any = object.__new__(_with_engine(kind))
    vars(twin).update(vars(model), _decode=decode)
    given = {name: value for name, value in keywords.items() if value is not None or name not in ("seed", "streamer")}
    return twin.generate(features, attention_mask=mask, **given)


class _PlainLoop(hf.GenerationMixin):
    """Stands between Whisper's `generate` and the one that it inherits."""

    _decode: Decode

    def generate(self, features: torch.Tensor, **keywords: Any) -> Any:
        # The mask is over the whole audio, and the encoder takes none.
        for name in ("attention_mask", "synced_gpus"):
            keywords.pop(name, None)
        processors = list(keywords.get("logits_processor") or ())
        # The engine does what these do without a call into Python.
        names: dict[type, str | None] = {hf.SuppressTokensLogitsProcessor: "suppress_tokens"}
        names[hf.SuppressTokensAtBeginLogitsProcessor] = "begin_suppress_tokens"
        while processors and (setting := names.pop(type(processors[0]), None)) and keywords.get(setting) is None:
            if getattr(processors[0], "begin_index", None) not in (None, keywords["decoder_input_ids"].shape[1]):
                break
            keywords[setting] = getattr(processors.pop(0), setting).tolist()
        return self._decode(features, keywords | {"logits_processor": processors})


def _detect_language(
    self: Any, input_features: torch.Tensor, generation_config: Any = None, num_segment_frames: int = 3000, **_: Any
) -> torch.Tensor:
    config = generation_config or self.generation_config
    languages = list(config.lang_to_id.values())
    # The likeliest language by the plain logits, whatever the model's settings are.
    keywords: dict[str, Any] = {name: None for name in vars(self.generation_config) if not name.startswith("_")}
    keywords |= {"max_new_tokens": 1, "decoder_start_token_id": config.decoder_start_token_id}
    keywords["prefix_allowed_tokens_fn"] = lambda *_: languages
    return self._decode(input_features[:, :, :num_segment_frames], keywords)[:, -1]


@functools.cache
def _with_engine(kind: type) -> type:
    return type(kind.__name__, (kind, _PlainLoop), {"detect_language": _detect_language, "__module__": kind.__module__})
